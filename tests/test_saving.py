"""Checkpoints that are written while training goes on, and what else a run keeps or logs."""

import threading
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_same_run, column, finish, refusal, resume, start, train
from safetensors.torch import load_file

import eval as eval_command
import train as train_command
from data import files
from runtime.store import checkpoint, saver
from runtime.store.run import saved_step
from runtime.training.optimizer import Optimizer

FLAGS = "--steps 6 --warmup 0 --decay 0"


@pytest.fixture
def background(monkeypatch):
    monkeypatch.setattr(saver, "BACKGROUND_FROM", 0)


def test_a_save_holds_its_own_step_although_later_ones_run_meanwhile(text, background, monkeypatch):
    whole, short = train(text, "whole", FLAGS), train(text, "short", FLAGS, "--steps 4")
    went_on, step, write = threading.Event(), train_command.Trainer.step, checkpoint.save_tensors

    def telling(self, number, lr):
        if number == 6:
            went_on.set()
        return step(self, number, lr)

    def slow(path, tensors, metadata):
        assert went_on.wait(30)
        if metadata.get("step") == 6 and path.parent.name == "last":
            raise OSError(28, "No space left on device")
        write(path, tensors, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(train_command.Trainer, "step", telling)
        patch.setattr(checkpoint, "save_tensors", slow)
        assert "step 4 is intact" in refusal(
            train, text, "run", FLAGS, "--save-every 4 --keep-every 4"
        )
    for folder in "run/last", "run/step-4":
        saved, expected = (load_file(f"{f}/model.safetensors") for f in (folder, short / "last"))
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    resume("run")
    assert_same_run(whole, "run")


@pytest.mark.parametrize("from_size", [0, 2**24], ids=["in the background", "in the foreground"])
def test_a_disk_that_is_full_for_a_while_is_named_at_once_and_loses_nothing(
    text, from_size, monkeypatch, capsys
):
    flags = "--steps 9 --save-every 2 --eval-every 2"
    whole, open_file, save = train(text, "whole", flags), Path.open, checkpoint.save_tensors
    step, state = train_command.Trainer.step, {"step": 0}

    def counting(self, number, lr):
        self.run.finish_saving()
        state["step"] = number
        if number == 4:
            assert "step 2 is not in run/last" in capsys.readouterr().err
        return step(self, number, lr)

    def refuse_while_full():
        if 2 <= state["step"] < 6:
            raise OSError(28, "No space left on device")

    def opening(path, mode="r", *others, **options):
        if mode[0] in "wa":
            refuse_while_full()
        return open_file(path, mode, *others, **options)

    monkeypatch.setattr(saver, "BACKGROUND_FROM", from_size)
    monkeypatch.setattr(train_command.Trainer, "step", counting)
    monkeypatch.setattr(Path, "open", opening)
    monkeypatch.setattr(checkpoint, "save_tensors", lambda *a: refuse_while_full() or save(*a))
    assert_same_run(whole, train(text, "run", flags))


@pytest.mark.parametrize(("spare", "threads"), [(10**9, 2), (10**5, 1)])
def test_a_save_is_in_the_foreground_if_its_copies_do_not_fit(
    text, background, monkeypatch, spare, threads
):
    writers, save = set(), checkpoint.save_tensors
    monkeypatch.setattr(saver.hardware, "spare_host_memory", lambda: spare)
    monkeypatch.setattr(
        checkpoint, "save_tensors", lambda *a: (writers.add(threading.get_ident()), save(*a))
    )
    train(text, "run", FLAGS, "--save-every 2")
    assert len(writers) == threads


def test_weights_can_be_read_by_whoever_can_read_the_files_beside_them(trained):
    assert len({path.stat().st_mode for path in (trained / "best").iterdir()}) == 1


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


def test_a_plain_number_in_the_optimizers_state_is_saved_and_resumed(text, monkeypatch):
    step, seen = Optimizer.step, []

    def counting(self, closure=None):
        step(self)
        state = self.state[next(iter(self.muon_parts))]
        state["count"], state["scale"] = state.get("count", 0) + 1, state.get("scale", 1.0) * 0.9
        seen.append((state["count"], state["scale"]))

    monkeypatch.setattr(Optimizer, "step", counting)
    resume(train(text, "run", "--steps 2"), "--steps 3")
    assert seen[-1] == (3, 0.9 * 0.9 * 0.9) and type(seen[-1][0]) is int


def test_a_kept_step_scores_on_its_runs_held_out_text(text):
    run = train(text, "run", "--steps 4 --keep-every 2 --eval-every 2")
    scores = eval_command.evaluate(eval_command.Flags("run/step-2"))
    assert scores["val_loss"] == column(run, "val_loss")[0]
