"""The package as pip installs it, in a new environment that borrows this one's libraries."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, TINY, column, torchrun, words

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX paths")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = "--no-deps --no-index --no-build-isolation"


def run(*command, **options):
    done = subprocess.run(words(*command), capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def clone():
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "*.gguf")
    return Path(shutil.copytree(ROOT, "clone", ignore=left_out)).absolute()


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


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url_it_trains_on_two_processes(clone, text, monkeypatch):
    for step in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test":
        run("git", step, cwd=clone)
    install(f"git+{clone.as_uri()}", clone, monkeypatch)
    flags = TINY, "--data", text, "--steps 3 --out two"
    assert "2 processes" in run("python", torchrun(), "-m nanoglu train", *flags).stderr
    assert column("two", "step") == [1, 2, 3]
