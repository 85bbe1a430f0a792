"""Saving checkpoints, and what else a run keeps or logs."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_same_run, column, finish, refusal, resume, start, train
from safetensors.torch import load_file

import eval as eval_command
from common import files
from runtime.store import checkpoint
from runtime.store.folder import saved_step

FLAGS = "--steps 6 --warmup 0 --decay 0"


def test_a_failed_save_ends_the_run_and_leaves_the_last_good_one(text, monkeypatch):
    whole, short = train(text, "whole", FLAGS), train(text, "short", FLAGS, "--steps 4")
    write = checkpoint.save_tensors

    def full(path, tensors, metadata):
        if metadata.get("step") == 6 and path.parent.name == "last":
            raise OSError(28, "No space left on device")
        write(path, tensors, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_tensors", full)
        flags = FLAGS, "--save-every 4 --keep-every 4"
        assert "Step 4 is intact" in refusal(train, text, "run", *flags)
    for folder in "run/last", "run/step-4":
        saved, expected = (load_file(f"{f}/model.safetensors") for f in (folder, short / "last"))
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    resume("run")
    assert_same_run(whole, "run")


def test_weights_can_be_read_by_whoever_can_read_the_files_beside_them(trained):
    assert len({path.stat().st_mode for path in (trained / "best").iterdir()}) == 1


def test_a_rename_that_is_refused_for_a_while_loses_nothing(text, monkeypatch):
    replace, refusals = Path.replace, {"model.safetensors": 5}

    def as_on_windows(old, new):
        if new.exists() and refusals.get(new.name, 0):
            refusals[new.name] -= 1
            raise PermissionError(13, "Access is denied", str(new))
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    resume(train(text, "run", FLAGS, "--save-every 2"), "--steps 7")
    assert saved_step(Path("run")) == 7 and not refusals["model.safetensors"]


@pytest.mark.slow
def test_wandb_gets_the_logged_figures(text):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    flags = TINY, FLAGS, "--log-with wandb --out run --data", text
    finish(start(ROOT / "train.py", *flags, env=env))
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in column("run", "train_loss"))
    assert list(Path("run/tensorboard").iterdir())
    assert "is not one of" in refusal(train, text, "other", "--log-with paper")


def test_a_kept_step_scores_on_its_runs_held_out_text(text):
    run = train(text, "run", "--steps 4 --keep-every 2 --eval-every 2")
    scores = eval_command.evaluate(eval_command.Flags("run/step-2"))
    assert scores["val_loss"] == column(run, "val_loss")[0]
