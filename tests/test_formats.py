"""Runs that earlier releases stored. Add a folder for each release, and never edit one.

Its name is the format version and the commit. It holds a text, a run of 10 steps on it, and the
losses that its release logged when the run was extended to 14. It also holds a comparison that was
left half done, with the flags that made it and the losses that its release ended with. From 893bc88
on there are a chat run, a run of an edited model.py and an --across too. Paths are relative.
"""

import hashlib
import json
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
from runtime.store.checkpoint import FORMAT_VERSION

RELEASES = sorted(path.name for path in (ROOT / "tests" / "formats").iterdir())
since_893bc88 = pytest.mark.parametrize(
    "stored", [name for name in RELEASES if name != "1-040a7ee"], indirect=True
)


@pytest.fixture(params=RELEASES, autouse=True)
def stored(request):
    shutil.copytree(ROOT / "tests" / "formats" / request.param, ".", dirs_exist_ok=True)
    text = json.dumps(str(Path("prose.txt").absolute()))
    for plan in Path().rglob("plan.json"):
        plan.write_text(plan.read_text().replace('"prose.txt"', text))
    return request.param


def test_it_scores_as_logged_and_samples(stored, capsys):
    assert any(name.startswith(f"{FORMAT_VERSION}-") for name in RELEASES)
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
    return Path("comparison/plan.json").read_text()


def test_a_half_done_comparison_goes_on_under_the_same_plan(plan, capsys):
    expected, path = json.loads(Path("compared.json").read_text()), Path("comparison/plan.json")
    compare.main(expected["flags"])
    assert path.read_text() == plan  # whose digest names a comparison that has no --out
    out, err = capsys.readouterr()
    assert "swiglu-seed0:" not in err and "an earlier release trained 2 of the runs" in out
    variants = json.loads(Path("comparison/results.json").read_text())["variants"]
    for variant, losses in zip(variants, expected["val_loss"], strict=True):
        assert variant["val_loss"] == pytest.approx(losses, rel=1e-4)


def test_a_half_done_comparison_is_found_without_out(stored, plan, capsys):
    flags = json.loads(Path("compared.json").read_text())["flags"]
    digest = hashlib.sha256(json.dumps(json.loads(plan)).encode()).hexdigest()[:6]
    shutil.move("comparison", f"runs/compare-{digest}")
    place = flags.index("--out")
    compare.main(flags[:place] + flags[place + 2 :])
    assert ("keeps the recipe it began with" in capsys.readouterr().err) == (stored == "1-040a7ee")
    assert [file.parent.name for file in Path("runs").glob("*/results.json")] == [
        f"compare-{digest}"
    ]


@pytest.mark.parametrize("stored", ["1-040a7ee"], indirect=True)
def test_it_resumes_on_its_own_text_although_archives_in_a_folder_are_now_read():
    Path("folder").mkdir()
    shutil.make_archive("folder/backup", "zip", base_dir="prose.txt")
    shutil.copy("prose.txt", "folder")
    for steps in 11, 12:
        resume("run", "--data folder --steps", steps)
    assert column("run", "step") == list(range(1, 13))


@since_893bc88
def test_a_chat_run_resumes_with_a_note_and_answers(capsys):
    resume("chat", "--steps 14")
    assert "an earlier reading of conversations" in capsys.readouterr().err
    expected = json.loads(Path("chat-extended.json").read_text())
    assert column("chat", "train_loss") == pytest.approx(expected, rel=1e-4)
    assert nanoglu.load("chat").chat("What is the sky like?", max_new_tokens=3, seed=0)


@since_893bc88
def test_a_half_done_across_with_a_size_is_found_and_goes_on(capsys):
    expected = json.loads(Path("across.json").read_text())
    (top,) = Path("across").rename("runs").iterdir()
    # Its name is a digest of the flags as they were typed, with the text's relative path.
    compare.main(expected["flags"])
    assert list(Path("runs").iterdir()) == [top]
    assert capsys.readouterr().err.count("swiglu-seed0:") == 1  # of the second cell
    for steps, losses in zip((3, 5), expected["val_loss"], strict=True):
        variants = json.loads((top / f"steps={steps}/results.json").read_text())["variants"]
        assert [v["val_loss"] for v in variants] == [pytest.approx(x, rel=1e-4) for x in losses]


@since_893bc88
def test_an_edited_run_goes_on_under_the_copy_of_model_py_that_it_kept():
    clone = copy_project("clone")
    shutil.copy("edited/model.py", clone)
    scores = json.loads(forked.python(words(clone / "eval.py", "edited --json")).out)
    assert scores["val_loss"] == pytest.approx(column("edited", "val_loss")[-1], rel=1e-4)
    done = forked.python(words(clone / "train.py", "--resume edited --steps 12"))
    assert done.code == 0 and "has changed" not in done.err, done.err
    assert column("edited", "step")[-1] == 12


@since_893bc88
def test_a_run_on_plain_text_does_not_resume_on_conversations():
    assert "has changed" in refusal(resume, "run", "--steps 11 --data talks.jsonl")
