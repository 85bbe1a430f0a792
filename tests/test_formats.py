"""Runs that earlier releases stored. Add a folder for each format version, and never edit one.

A folder holds a text, a run of 10 steps on it, and the losses that its release logged when the run
was extended to 14.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, column, resume

import eval as eval_command
import sample
import train
from runtime.store.checkpoint import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def stored(request):
    shutil.copytree(ROOT / "tests" / "formats" / str(request.param), ".", dirs_exist_ok=True)


def test_it_scores_as_logged_and_samples(capsys):
    eval_command.main(["run", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["val_bpb"] == pytest.approx(column("run", "val_bpb")[-1], rel=1e-4)
    sample.main(["run", "--prompt", "A heron", "--max-new-tokens", "3", "--seed", "0"])
    assert capsys.readouterr().out.startswith("A heron")


def test_it_resumes_with_its_optimizer_state():
    resume("run", "--steps 14")
    expected = json.loads(Path("extended.json").read_text())
    assert column("run", "train_loss") == pytest.approx(expected, rel=1e-4)


def test_its_config_repeats_it():
    train.main(["--config", "run/config.toml", "--out", "again"])
    assert column("again", "train_loss") == pytest.approx(column("run", "train_loss"), rel=1e-3)
