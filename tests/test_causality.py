"""A model that sees the future is refused, and one that does not is left as it was."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import refusal, train
from torch import nn

from common.messages import UserError
from model import Llama, ModelConfig
from runtime.checks import check_causal

DIM = 48


class Convolution(nn.Conv1d):
    def __init__(self, ahead):
        super().__init__(DIM, DIM, 4, groups=DIM)
        self.ahead = ahead

    def forward(self, x):
        return super().forward(F.pad(x.mT, (3 - self.ahead, self.ahead))).mT


class Experts(nn.Module):
    """Each token goes to two of four experts, which take a limited number in order."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(DIM, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(DIM, DIM), nn.Dropout(0.3)) for _ in range(4)
        )
        self.register_buffer("load", torch.zeros(4))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat) - self.load + self.training * torch.randn(len(flat), 4)
        weights, chosen = scores.softmax(-1).topk(2)
        out = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, places = (index[:30] for index in torch.where(chosen == number))
            out[rows] += weights[rows, places, None] * expert(flat[rows])
            self.load[number] += self.training * 0.01 * len(rows)
        return out.view_as(x)


class Pooling(nn.Module):
    def forward(self, x):
        return x.unflatten(1, (-1, 8)).mean(2).repeat_interleave(8, 1)


def model_with(module):
    """It stands before the FFN, whose output projection starts at zero."""
    model = Llama(ModelConfig(400, DIM, 2, 6, 2, 32, dropout=0.2))
    model.layers[1].mlp = nn.Sequential(module, model.layers[1].mlp)
    return model


@pytest.mark.parametrize("module", [Convolution(0), Experts(), nn.Dropout(0.5)])
def test_a_causal_model_passes_and_is_unchanged(module):
    model = model_with(module)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    check_causal(model, 32)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


@pytest.mark.parametrize("module", [Convolution(1), Pooling()])
def test_a_leak_is_named_by_its_position(module):
    with pytest.raises(UserError, match="position 0 change with the tokens from position 1 on"):
        check_causal(model_with(module), 32)


def test_a_leak_in_the_kernel_or_a_replaced_function_is_refused(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("model.attend", lambda q, k, v: q + v[:, :1].roll(-1, 2))
        assert "sees the future" in refusal(train, text, "a", "--context 600")
    monkeypatch.setattr("model.Block.drop", lambda self, x: x + x.roll(-1, 1))
    assert "the model sees the future" in refusal(train, text, "b")


@pytest.mark.slow
def test_a_leak_behind_a_setting_is_refused_before_any_run_of_a_comparison(clone):
    clone.edit(
        ("norm_eps: float = 1e-5", "norm_eps: float = 1e-5\n    conv: int = 0"),
        ("self.dropout = config.dropout", "self.dropout, self.conv = config.dropout, config.conv"),
        ("self.mlp(self.post_attention_layernorm(x))", "self.mlp(x.roll(-bool(self.conv), 1))"),
    )
    message = clone.refusal("compare", clone.small, "--vary conv=0,4 --out out")
    assert message.startswith("conv=4: the model sees the future") and not Path("out").exists()
    assert "seeing the targets" in clone.compare("--vary conv=0,4 --allow-future").out
