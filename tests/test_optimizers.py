"""The edits that researchers make first, each of one line: an optimizer, a schedule, a setting."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, column, copy_project, refusal, resume, train
from safetensors.torch import load_file

STEADY = "--warmup 0 --decay 0 --eval-every 3"


class Lion(torch.optim.Optimizer):
    """Its state also has what other optimizers keep: numbers, lists, and figures in a group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3, "betas": (0.9, 0.99), "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["steps"] += 1
        for p in group["params"]:
            state = self.state[p] or {"means": [torch.zeros_like(p)], "scale": 1.0, "none": None}
            (mean,), self.state[p] = state["means"], state | {"scale": state["scale"] * 0.9}
            size = group["lr"] * (state["scale"] + 1 / group["steps"])
            p.sub_(p.grad.lerp(mean, group["betas"][0]).sign(), alpha=size)
            mean.lerp_(p.grad, 1 - group["betas"][1])


OPTIMIZERS = {
    "Lion": Lion,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "Adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_trains_and_resumes_bit_identically(text, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("train.make_optimizer", lambda model, _: OPTIMIZERS[name](model.parameters()))
        whole, run = (
            train(text, "whole", STEADY, "--steps 6"),
            train(text, "run", STEADY, "--steps 3"),
        )
        resume(run, "--steps 6")
    assert_same_run(whole, run)
    assert column(run, "val_loss")[1] < column(run, "val_loss")[0]
    assert "another optimizer" in refusal(resume, run, "--steps 7")


def test_the_embedding_takes_its_share_of_the_learning_rate(text):
    def embedding(share, steps):
        run = train(
            text, f"run{share}-{steps}", STEADY, "--steps", steps, "--embed-lr-share", share
        )
        return load_file(run / "last/model.safetensors")["model.embed_tokens.weight"]

    still = embedding(0, 1)
    assert torch.equal(still, embedding(0, 2))
    torch.testing.assert_close(embedding(0.5, 1) - still, 2 * (embedding(0.25, 1) - still))


def test_minutes_obey_an_edit_to_the_schedule(text, monkeypatch):
    monkeypatch.setattr("train.schedule", lambda step, settings: 1 / step)
    run = train(text, "run", "--minutes 0.01 --lr 0.01")
    assert "milestones = [\n" in (run / "config.toml").read_text()
    assert column(run, "lr") == pytest.approx([0.01 / step for step in column(run, "step")])


@pytest.mark.slow
def test_a_new_setting_is_one_line_and_its_run_outlives_it(clone):
    line = "    z_loss: float = limited(0.0, least=0, most=1)\n    seed: int"
    clone.edit(("    seed: int", line), file="configs/settings.py")
    assert "--z-loss must be at most 1" in clone.refusal("train", clone.small, "--z-loss 2")
    clone.train("--steps 1 --z-loss 0.0 --out zero")
    clone.train("--steps 2 --z-loss 0.5 --out run")
    assert "z_loss = 0.5" in Path("run/config.toml").read_text()
    clone.edit((line, "    seed: int"), file="configs/settings.py")
    scores = json.loads(clone.run("eval", "run --json").out)
    assert scores["val_loss"] == column("run", "val_loss")[-1]
    assert clone.run("sample", "run --max-new-tokens 5").out


@pytest.mark.slow
def test_a_run_keeps_the_diff_that_repeats_it(clone):
    clone.commit()
    clone.train("--steps 3 --out plain")
    assert not Path("plain/code.diff").exists()
    (clone.root / "mine.py").write_text("SCALE = 0.5")
    edits = ("import torch\n", "import mine\nimport torch\n"), ("1.0, falling)", "mine.SCALE)")
    clone.edit(*edits, file="runtime/optimizer.py")
    clone.train("--steps 3 --out run")
    assert column("run", "lr") != column("plain", "lr")

    clone.root = copy_project("fresh")
    for command in ["init", "-q"], ["apply", Path("run/code.diff").absolute()]:
        subprocess.run(["git", *command], cwd=clone.root, check=True)
    clone.run("train", "--config run/config.toml --out again")
    assert_same_run("run", "again")
