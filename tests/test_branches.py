"""A branch goes on from a kept step, with the optimizer's state and the batches that follow."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run, column, ctrl_c, refusal, resume, train, words

import compare
from runtime.store.folder import read_record


@pytest.fixture(scope="module")
def trunk(text, tmp_path_factory):
    flags = "--steps 9 --keep-every 4 --eval-every 2 --dropout 0.1"
    return train(text, tmp_path_factory.mktemp("trunk") / "trunk", flags)


def test_with_nothing_changed_it_equals_the_trunk_and_says_that_it_is_a_branch(trunk, capsys):
    before = {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
    resume(trunk / "step-4", "--out branch")
    assert_same_run(trunk, "branch")
    assert before == {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
    assert read_record(Path("branch"))["history"][0]["trunk"] == str(trunk)
    compare.main(words(trunk, "branch --out out"))
    assert "branch was branched at step 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 0.001",
        "--weight-decay 5",
        "--momentum 0",
        "--decay 0.1",
        "--clip 0.001",
        "--embed-lr-share 0",
        "--optimizer adamw",
    ],
)
def test_each_setting_of_the_optimizer_takes_effect_and_outlasts_a_resume(trunk, flags):
    resume(trunk / "step-4", "--out whole", flags)
    ours, theirs = column("whole", "train_loss"), column(trunk, "train_loss")
    assert ours[:5] == theirs[:5] and ours[5] != theirs[5]
    assert flags.split()[0] in read_record(Path("whole"))["history"][0]["event"]
    with ctrl_c(6), pytest.raises(SystemExit):
        resume(trunk / "step-4", "--out broken", flags)
    resume("broken")
    assert_same_run("whole", "broken")


def test_what_cannot_branch_is_refused_and_leaves_nothing(trunk):
    kept = trunk / "step-4"
    assert "--out" in refusal(resume, kept)
    assert "--dim was 48" in refusal(resume, kept, "--out new --dim 96")
    assert "more --steps" in refusal(resume, kept, "--out new --steps 4")
    assert "already holds a run" in refusal(resume, kept, "--out", trunk)
    shutil.rmtree(shutil.copytree(trunk, "earlier") + "/step-4/resume")
    assert "--init-from earlier/step-4" in refusal(resume, "earlier/step-4", "--out new")
    assert not Path("new").exists()


def test_a_branch_of_an_extended_trunk_names_the_length_that_its_steps_were_planned_for(text):
    resume(train(text, "trunk", "--steps 4 --keep-every 2"), "--steps 6")
    resume("trunk/step-2", "--out branch")
    assert read_record(Path("branch"))["history"][0]["event"].endswith("from --steps 4")
