"""Checkpoints that are written while training goes on, and what else a run keeps or logs."""

import threading
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_same_run, column, finish, refusal, resume, start, train
from safetensors.torch import load_file

import train as train_command
from data import files
from runtime.store import _saver, checkpoint
from runtime.store.run import saved_step

FLAGS = "--steps 6 --warmup 0 --decay 0"


@pytest.fixture
def behind(monkeypatch):
    monkeypatch.setattr(_saver, "BACKGROUND_FROM", 0)


def test_a_save_holds_its_own_step_although_later_ones_run_meanwhile(text, behind, monkeypatch):
    whole, short = train(text, "whole", FLAGS), train(text, "short", FLAGS, "--steps 4")
    went_on, step, write = threading.Event(), train_command.Trainer.step, checkpoint.write_tensors

    def telling(self, number, lr):
        if number == 6:
            went_on.set()
        return step(self, number, lr)

    def slow(path, tensors, facts):
        assert went_on.wait(30)
        if facts.get("step") == 6 and path.parent.name == "last":
            raise OSError(28, "No space left on device")
        write(path, tensors, facts)

    with monkeypatch.context() as patch:
        patch.setattr(train_command.Trainer, "step", telling)
        patch.setattr(checkpoint, "write_tensors", slow)
        assert "step 4 is intact" in refusal(
            train, text, "run", FLAGS, "--save-every 4 --keep-every 4"
        )
    for folder in "run/last", "run/step-4":
        saved, expected = (load_file(f"{f}/model.safetensors") for f in (folder, short / "last"))
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    resume("run")
    assert_same_run(whole, "run")


def test_a_failure_behind_the_scenes_ends_the_run(text, behind, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint, "write_tensors", full)
    assert "No space left" in refusal(train, text, "run", "--steps 99 --save-every 2")
    assert column("run", "step")[-1] <= 4


def test_a_rename_that_is_refused_for_a_while_loses_nothing(text, monkeypatch, capsys):
    replace, refusals = Path.replace, {"model.safetensors": 11, "loss.png": 99}

    def as_on_windows(old, new):
        if new.exists() and refusals.get(new.name, 0):
            refusals[new.name] -= 1
            raise PermissionError(13, "Access is denied", str(new))
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    resume(train(text, "run", FLAGS, "--save-every 2"), "--steps 7")
    assert saved_step(Path("run")) == 7 and "training goes on" in capsys.readouterr().err


def test_wandb_gets_the_logged_figures(text):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    flags = TINY, FLAGS, "--log-with wandb --out run --data", text
    finish(start(ROOT / "train.py", *flags, env=env))
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in column("run", "train_loss"))
    assert list(Path("run/tensorboard").iterdir())
    assert "is not one of" in refusal(train, text, "other", "--log-with paper")
