"""Runs that earlier releases stored. Add a folder for each release, and never edit one.

Its name is the format version and the commit. It holds texts, runs of 10 steps on them, their token
cache, a comparison, and the losses that its release logged when each run was extended to 14 steps.
Paths are relative.
"""

import json
import re
import shutil
from pathlib import Path

import forked
import pytest
from helpers import ROOT, column, copy_project, refusal, resume, words

import compare
import eval as eval_command
import nanoglu
import sample
import train
from runtime.store.architectures import FORMAT_VERSION

RELEASES = sorted(path.name for path in (ROOT / "tests" / "formats").iterdir())
since_893bc88 = pytest.mark.parametrize(
    "stored", [name for name in RELEASES if name != "1-040a7ee"], indirect=True
)


RUNS = [
    (release, name)
    for release in RELEASES
    for name in ("run", "paced", "chat", "table")
    if (ROOT / "tests/formats" / release / name).exists()
]
each_run = pytest.mark.parametrize(("stored", "run"), RUNS, indirect=["stored"])


@pytest.fixture(params=RELEASES)
def stored(request, cache):
    shutil.copytree(ROOT / "tests" / "formats" / request.param, ".", dirs_exist_ok=True)
    for config in Path().rglob("config.toml"):  # A real run has its text's whole path.
        config.write_text(re.sub(r'"(\w+\.(txt|jsonl|csv))"', whole, config.read_text()))
    return request.param


def whole(name):
    return json.dumps(str(Path(name[1]).absolute()))


def extended(run):
    name = "extended.json" if run == "run" else f"{run}-extended.json"
    return pytest.approx(json.loads(Path(name).read_text()), rel=1e-4)


@each_run
@pytest.mark.parametrize("cached", [False, True])
def test_it_scores_samples_and_resumes_as_its_release_did(stored, run, cached, cache, capsys):
    assert any(name.startswith(f"{FORMAT_VERSION}-") for name in RELEASES)
    misread = (stored, run) == ("1-893bc88", "chat")
    if cached:
        Path("cache").rename(cache)
    if cached and stored != "1-040a7ee" and not misread:  # Those two need their text again.
        for name in "prose.txt", "talks.jsonl", "posts.csv":
            Path(name).unlink(missing_ok=True)
    eval_command.main([run, "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["val_bpb"] == pytest.approx(min(column(run, "val_bpb")), rel=1e-4)
    sample.main([run, "--prompt", "A heron", "--max-new-tokens", "3", "--seed", "0"])
    assert capsys.readouterr().out.startswith("A heron")
    resume(run, "--steps 14")
    assert column(run, "train_loss") == extended(run)
    assert ("an earlier reading of conversations" in capsys.readouterr().err) == misread
    assert run != "chat" or nanoglu.load(run).chat(
        "What is the sky like?", max_new_tokens=3, seed=0
    )


@each_run
def test_its_config_repeats_it(stored, run):
    train.main(["--config", f"{run}/config.toml", "--out", "again"])
    # A new run gets today's chat template, which marks where an answer begins.
    error = 0.03 if (stored, run) == ("1-893bc88", "chat") else 1e-3
    assert column("again", "train_loss") == pytest.approx(column(run, "train_loss"), rel=error)


def test_the_runs_of_its_comparison_are_reported(stored):
    runs = sorted(Path("comparison").glob("*-seed0"))
    for run in runs:
        resume(run)  # Some were left half done.
    compare.main(words(*runs, "--out report"))
    variants = json.loads(Path("report/results.json").read_text())["variants"]
    assert [v["val_loss"] for v in variants] == [column(run, "val_loss")[-1:] for run in runs]


@since_893bc88
def test_an_edited_run_goes_on_under_the_copy_of_model_py_that_it_kept(stored):
    clone = copy_project("clone")
    shutil.copy("edited/model.py", clone)
    scores = json.loads(forked.python(words(clone / "eval.py", "edited --json")).out)
    assert scores["val_loss"] == pytest.approx(column("edited", "val_loss")[-1], rel=1e-4)
    done = forked.python(words(clone / "train.py", "--resume edited --steps 14"))
    assert done.code == 0 and column("edited", "step")[-1] == 14, done.err
    assert stored == "1-893bc88" or column("edited", "train_loss") == extended("edited")


@pytest.mark.parametrize("stored", ["1-040a7ee"], indirect=True)
def test_it_resumes_on_its_own_text_although_archives_in_a_folder_are_now_read(stored):
    Path("folder").mkdir()
    shutil.make_archive("folder/backup", "zip", base_dir="prose.txt")
    shutil.copy("prose.txt", "folder")
    for steps in 11, 12:
        resume("run", "--data folder --steps", steps)
    assert column("run", "step") == list(range(1, 13))


@since_893bc88
def test_a_run_on_plain_text_does_not_resume_on_conversations(stored):
    assert "has changed" in refusal(resume, "run", "--steps 11 --data talks.jsonl")
