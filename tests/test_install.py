"""The package as pip installs it, in a new environment that borrows this one's libraries."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import TINY, column, copy_project, torchrun, words

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="uses POSIX paths")]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = "--no-deps --no-index --no-build-isolation"

BESIDE_OWN_FILES = """
import sys, model, nanoglu, torch
class Scaled(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        self.scale = torch.nn.Parameter(torch.tensor(1.0))
        self.norm.register_forward_hook(lambda module, inputs, output: self.scale * output)
run = nanoglu.fit(data=sys.argv[1], model=Scaled, steps=3, dim=48, vocab_size=400, device="cpu")
text = nanoglu.load(run.folder, model=Scaled).generate("The", 5)
import data, train
print(run.metrics[-1]["step"], text.startswith("The"), model.OWN and data.OWN, train.OWN)
"""


def run(*command, **options):
    done = subprocess.run(words(*command), capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def clone():
    return copy_project("clone")


def install(source, clone, monkeypatch):
    """The environment's site-packages, with its commands first on PATH and the clone gone."""
    venv.create("env", symlinks=True)
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(PIP, "--python env install --ignore-installed", OFFLINE, [source])
    shutil.rmtree(clone)
    monkeypatch.setenv("PATH", str(Path("env/bin").absolute()), prepend=os.pathsep)
    return packages


def test_from_a_wheel_it_trains_and_samples_and_adds_only_its_own_name(clone, text, monkeypatch):
    run(PIP, "wheel", OFFLINE, clone)
    packages = install(next(Path().glob("*.whl")), clone, monkeypatch)
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "nanoglu"}
    for name in "model.py", "train.py", "data.py":  # a user's own files must not be taken for ours
        Path(name).write_text("raise SystemExit(1)")
    done = run("nanoglu train --config shakespeare", TINY, "--data", text, "--steps 3")
    assert "nanoglu sample runs/swiglu-1" in done.stderr
    assert run("nanoglu sample --prompt The --max-new-tokens 5").stdout.startswith("The")
    code = "import nanoglu.model as m; print(m.ffn_width(4096, True, multiple_of=256))"
    assert run("python -c", [code]).stdout == "11008\n"
    run("python -c", ["from nanoglu.runtime.store.options import read_options"])
    for name in "model", "train", "data":
        Path(f"{name}.py").write_text("OWN = True")
    assert run("python -c", [BESIDE_OWN_FILES], text).stdout == "3 True True True\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url_it_trains_on_two_processes(clone, text, monkeypatch):
    for step in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test":
        run("git", step, cwd=clone)
    install(f"git+{clone.as_uri()}", clone, monkeypatch)
    flags = TINY, "--data", text, "--steps 3 --out two"
    assert "2 processes" in run("python", torchrun(), "-m nanoglu train", *flags).stderr
    assert column("two", "step") == [1, 2, 3]


def test_make_refuses_an_old_python_and_replaces_a_venv_that_one_made(clone):
    old = clone / ".venv/bin/python"
    old.parent.mkdir(parents=True)
    old.write_text("#!/bin/sh\nexit 1\n")  # as an old one answers the question
    old.chmod(0o755)
    (clone / ".venv/installed").touch()
    refused = subprocess.run(["make", f"PYTHON={old}"], cwd=clone, capture_output=True, text=True)
    assert refused.returncode and "Python 3.11 or later" in refused.stdout
    run("make .venv/made", [f"PYTHON={sys.executable}"], cwd=clone)
    assert (
        run(old, "-V").stdout.startswith("Python 3.") and not (clone / ".venv/installed").exists()
    )
