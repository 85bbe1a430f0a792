"""An edit to attention's mask is obeyed at every length, however the model is run.

NANOGLU_TEST_DEVICE names another device than the CPU.
"""

import os
import sys
import types

import pytest
import torch
from helpers import ROOT, random_model, random_tokens

from runtime.compiling import mark_causal_attention

DEVICE = os.environ.get("NANOGLU_TEST_DEVICE", "cpu")
END = ".tril(S - T)\n"
# Each lets a position see itself and the 7 before it.
WINDOWS = {
    "on its line": [(END, ".tril(S - T).triu(S - T - 7)\n")],
    "in place": [(END, END + "    mask &= torch.ones_like(mask).triu(S - T - 7)\n")],
    "through a view": [(END, END + "    mask[None].triu_(S - T - 7)\n")],
    "as a bias": [(END, END + "    mask = mask.triu(S - T - 7).float().log()\n")],
    "as an argument": [
        ("v: Tensor) -> Tensor:", "v: Tensor, window: int) -> Tensor:"),
        (END, END + "    mask = mask & ~mask.tril(S - T - window)\n"),
        ("attend(q, k, v).", "attend(q, k, v, 8)."),
    ],
}


def edited(edits, monkeypatch, context):
    source = (ROOT / "model.py").read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
    exec(source, vars(module))
    stock = random_model(layers=1, context=context)
    model = module.Llama(stock.config)
    model.load_state_dict(stock.state_dict())
    return module, model.to(DEVICE), stock


def compiled(model, kernels):
    """As training simplifies it. `kernels` gets whether each call of attention is is_causal."""

    def backend(traced, inputs):
        mark_causal_attention(traced)
        calls = (node for node in traced.graph.nodes if "dot_product" in str(node.target))
        kernels.extend(node.kwargs.get("is_causal", False) for node in calls)
        return traced

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("length", [24, 160, 1100])
@pytest.mark.parametrize("window", WINDOWS)
def test_a_sliding_window_is_obeyed_in_training_and_in_decoding(window, length, monkeypatch):
    module, model, stock = edited(WINDOWS[window], monkeypatch, length)
    tokens = random_tokens(1, length)
    # With one layer, and positions that count only as distances, a window is a text of 8 tokens.
    expected = stock(tokens[:, -8:])[0, -1]
    assert not torch.allclose(stock(tokens)[0, -1], expected, atol=0.05)
    tokens = tokens.to(DEVICE)
    found = [model.train()(tokens)]
    for pieces in [length - 1, 1], [3, length - 3]:
        cache = module.KVCache(model.config, 1, length, tokens.device)
        with torch.inference_mode():
            found.append([model(piece, cache=cache) for piece in tokens.split(pieces, 1)][-1])
    for logits in found:
        torch.testing.assert_close(logits[0, -1].cpu(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("window", [None, *WINDOWS])
def test_compiling_takes_the_causal_kernel_for_the_stock_mask_alone(window, monkeypatch):
    _, model, _ = edited(WINDOWS.get(window, []), monkeypatch, 24)
    tokens, kernels = random_tokens(2, 24).to(DEVICE), []
    torch.testing.assert_close(compiled(model, kernels)(tokens), model(tokens), atol=0.01, rtol=0)
    assert kernels == [window is None]
