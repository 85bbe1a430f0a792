import os

import pytest
import torch
from clones import Clone
from helpers import prose, train
from hypothesis import settings

from analysis.watching import Recorder

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# One thread everywhere: tests run side by side, and compare their bits with subprocesses'.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def shared_cache(tmp_path_factory):
    os.environ["NANOGLU_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    """The plot is most of a short run's time. The `trained` run has one."""
    monkeypatch.setattr(Recorder, "plot", lambda self: None)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("data.readers.patience.FIRST_PAUSE", 0)


@pytest.fixture
def clone(text):
    return Clone(text)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("NANOGLU_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(20_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, text, shared_cache):
    """A finished run, for tests that only read it."""
    return train(text, tmp_path_factory.mktemp("trained") / "run", "--steps 120 --eval-every 60")
