import inspect
import math
import random
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, finish, greedy_tokens, random_model, random_tokens, start

from model import (
    FFNS,
    FeedForward,
    KVCache,
    Llama,
    ModelConfig,
    attend,
    ffn_width,
    rope_table,
    rotate,
)
from runtime.checks import is_llama, suits_cache
from runtime.flops import estimate_flops

REFERENCE = ModelConfig(vocab_size=4096, dim=288, layers=6, heads=6, kv_heads=2, context=256)


@pytest.mark.parametrize(
    ("dim", "multiplier", "multiple_of", "width"),
    [
        (4096, 1, 256, 11_008),
        (5120, 1, 256, 13_824),
        (8192, 1.3, 4096, 28_672),
        (4096, 1.3, 1024, 14_336),
        (2048, 1, 256, 5_632),
        (64, 1, 4, 172),
    ],
)
def test_gated_widths_are_llamas(dim, multiplier, multiple_of, width):
    assert ffn_width(dim, True, multiplier, multiple_of) == width


def test_ffn_sizes_at_llama_7b():
    def size(ffn):
        with torch.device("meta"):
            module = FeedForward(replace(REFERENCE, dim=4096, ffn=ffn))
        return sum(p.numel() for p in module.parameters())

    assert (size("swiglu"), size("gelu")) == (135_266_304, 134_217_728)


def test_flipping_the_ffn_moves_parameters_by_under_one_percent():
    for dim in range(96, 8200, 2):
        # No embedding to speak of and little attention: the worst case.
        gated, plain = (2 * dim + n * ffn_width(dim, n == 3) for n in (3, 2))
        assert gated == pytest.approx(plain, rel=0.01)


def test_worked_swiglu_example():
    ffn = FeedForward(replace(REFERENCE, dim=3, ffn_dim=3))
    ffn.gate_up_proj.weight.data = torch.tensor([2, -1, 0, 0.5, 3, 4])[:, None].repeat(1, 3) / 3
    ffn.down_proj.weight.data = torch.eye(3)
    assert ffn(torch.ones(3)).tolist() == pytest.approx([0.881, -0.807, 0], abs=5e-4)


def test_counts_at_the_reference_shape():
    assert REFERENCE.parameters == 6_491_808
    assert estimate_flops(REFERENCE) == 6 * 6_491_808 + 12 * 6 * 288 * 256


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("ffn", ["swiglu", "gelu"])
def test_counted_parameters_are_the_allocated_ones(ffn, tied):
    model = random_model(ffn, tie_embeddings=tied)
    assert model.config.parameters == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize("ffn", FFNS)
@torch.no_grad()
def test_cached_logits_equal_uncached(ffn, kv_heads):
    model, tokens = random_model(ffn, kv_heads=kv_heads), random_tokens(2, 70)
    cache = KVCache(model.config, 2, 70, torch.device("cpu"))
    pieces = [model(part, cache=cache) for part in tokens.split([20, 1, 1, 40, *[1] * 8], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("ffn", FFNS)
def test_no_position_sees_a_later_one(ffn, bf16):
    model, tokens = random_model(ffn), random_tokens(1, 64)
    changed = torch.cat([tokens[:, :40], (tokens[:, 40:] + 1) % 400], 1)
    with torch.autocast("cpu", enabled=bf16):
        before, after = model(tokens), model(changed)
    assert torch.equal(before[:, :40], after[:, :40])
    assert not torch.equal(before[:, 40], after[:, 40])


@pytest.mark.parametrize(("new", "seen"), [(48, 48), (5, 48), (256, 256), (150, 301), (520, 520)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_attention_and_its_gradients_are_those_of_the_formula(new, seen, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(2, h, n, 16).bfloat16() for h, n in [(6, new), (2, seen), (2, seen)]]
    weights = torch.randn(2, 6, new, 16)

    def results(function, dtype):
        q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        out = function(q, k, v)
        return [x.float() for x in (out, *torch.autograd.grad((out * weights).sum(), (q, k, v)))]

    formula = results(written_out(), torch.float64)
    for ours, theirs in zip(results(attend, dtype), formula, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def written_out():
    """`attend` with the replacement that docs/how-it-works.md shows."""
    page = (ROOT / "docs/how-it-works.md").read_text("utf-8")
    diff = page.partition("## Attention written out")[2].split("```")[3].splitlines(True)[1:]
    old, new = ("".join(line[1:] for line in diff if line[0] != out) for out in "+-")
    assert old in inspect.getsource(attend)
    names = dict(attend.__globals__)
    exec(inspect.getsource(attend).replace(old, new), names)
    return names["attend"]


def test_rope_at_position_2047_matches_float64_under_autocast():
    with torch.autocast("cpu"):
        cos, sin = random_model(context=2048).rope[:, 2047, 0]
        turned = rotate(torch.ones(16), cos, sin)
    angles = [2047 * 10_000 ** (-i / 8) for i in range(8)]
    expected = [math.cos(a) + sign * math.sin(a) for sign in (-1, 1) for a in angles]
    assert turned.tolist() == pytest.approx(expected, abs=1e-6)


def test_models_with_other_ffns_share_every_other_weight():
    config = random_model().config
    gated, plain, reseeded = (
        dict(Llama(replace(config, ffn=ffn), seed).named_weights())
        for ffn, seed in [("swiglu", 3), ("gelu", 3), ("swiglu", 4)]
    )
    assert all(torch.equal(gated[name], plain[name]) for name in gated if ".mlp." not in name)
    gate = gated["model.layers.1.mlp.gate_proj.weight"]
    assert torch.equal(gate, plain["model.layers.1.mlp.up_proj.weight"][: len(gate)])
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(gated[name], reseeded[name])
    assert not torch.equal(gated[name], gated[name.replace("0", "1")])


def test_dropout_acts_only_in_training():
    model, tokens = random_model(dropout=0.5), random_tokens(1, 8)
    assert torch.equal(model(tokens), random_model()(tokens))
    assert not torch.equal(model.train()(tokens), model(tokens))


def test_the_file_works_when_copied_out_alone():
    shutil.copy(ROOT / "model.py", "alone.py")
    code = "from alone import *; Llama(ModelConfig(9, 8, 1, 2, 1, 4))(torch.tensor([[1]]))"
    finish(start("-c", [code]))


def test_the_short_generate_gives_the_samplers_greedy_tokens():
    model = random_model()
    assert model.generate(torch.tensor([[5, 6]]), 9, 0)[0, 2:].tolist() == greedy_tokens(
        model, [5, 6], 9
    )


@pytest.mark.parametrize("ffn", FFNS)
def test_the_stock_model_takes_the_cache_and_is_known_for_a_llama(ffn):
    rng = random.Random(ffn)
    heads = rng.choice([1, 2, 6])
    shape = {"heads": heads, "kv_heads": rng.choice([1, heads]), "context": rng.choice([1, 9, 300])}
    shape |= {"layers": rng.choice([1, 12]), "dropout": 0.1, "tie_embeddings": rng.random() < 0.5}
    model = random_model(ffn, **shape)
    assert suits_cache(model, 300) and is_llama(model)


def test_printing_a_model_shows_its_shapes():
    shown = str(random_model())
    assert "Linear(96, q_proj=96, k_proj=32, v_proj=32)" in shown and "RMSNorm(96" in shown


@pytest.mark.parametrize("ffn", FFNS)
def test_an_ffn_on_its_own_gives_sane_numbers(ffn):
    assert 0.01 < FeedForward(replace(REFERENCE, ffn=ffn))(torch.randn(50, 288)).std() < 2


def test_too_many_tokens_name_the_context():
    model = random_model(context=16)
    with pytest.raises(ValueError, match="17 tokens do not fit the context of 16"):
        model(random_tokens(1, 17))


def test_running_out_of_memory_is_not_taken_for_an_edit():
    def fail(*_):
        raise torch.OutOfMemoryError

    model = random_model()
    model.norm.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        is_llama(model)


def test_a_model_with_a_replaced_function_is_not_taken_for_a_llama(monkeypatch):
    monkeypatch.setattr("model.rope_table", lambda c: rope_table(replace(c, rope_theta=9.0)))
    assert not is_llama(random_model())
