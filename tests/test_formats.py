"""Runs that earlier releases stored. Add a folder for each format version, and never edit one.

A folder holds a text, a run of 10 steps on it, and the losses that its release logged when the run
was extended to 14. It also holds a comparison that was left half done, with the flags that made it
and the losses that its release ended with. Paths in them are relative.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, column, resume

import compare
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


@pytest.fixture
def plan(stored):
    """The stored comparison's plan, with its text in this folder."""
    path = Path("comparison/plan.json")
    plan = path.read_text().replace('"prose.txt"', json.dumps(str(Path("prose.txt").absolute())))
    path.write_text(plan)
    return plan


def test_a_half_done_comparison_goes_on_under_the_same_plan(plan, capsys):
    expected, path = json.loads(Path("compared.json").read_text()), Path("comparison/plan.json")
    compare.main(expected["flags"])
    assert path.read_text() == plan  # whose digest names a comparison that has no --out
    assert "swiglu-seed0:" not in capsys.readouterr().err
    variants = json.loads(Path("comparison/results.json").read_text())["variants"]
    for variant, losses in zip(variants, expected["val_loss"], strict=True):
        assert variant["val_loss"] == pytest.approx(losses, rel=1e-4)


def test_a_half_done_comparison_is_found_without_out(plan, capsys):
    flags = json.loads(Path("compared.json").read_text())["flags"]
    digest = hashlib.sha256(json.dumps(json.loads(plan)).encode()).hexdigest()[:6]
    shutil.move("comparison", f"runs/compare-{digest}")
    place = flags.index("--out")
    compare.main(flags[:place] + flags[place + 2 :])
    assert "keeps the recipe it began with" in capsys.readouterr().err
    assert [file.parent.name for file in Path("runs").glob("*/results.json")] == [
        f"compare-{digest}"
    ]


def test_it_resumes_on_its_own_text_although_archives_in_a_folder_are_now_read():
    Path("folder").mkdir()
    shutil.make_archive("folder/backup", "zip", base_dir="prose.txt")
    shutil.copy("prose.txt", "folder")
    for steps in 11, 12:
        resume("run", "--data folder --steps", steps)
    assert column("run", "step") == list(range(1, 13))
