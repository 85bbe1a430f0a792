"""The stock model for one new token a sample, in as few torch calls as it can be.

This is a second copy of the forward pass, so sample.py uses it only while model.py is unedited, no
hook is on the model, and it gives the model's own logits.

A step of a small model is mostly the cost of making calls, so this works in buffers whose views
are made once. Activations are columns: (features, B). docs/performance.md has the gain.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Block, KVCache, Linear, Llama, RMSNorm

Call = Callable[[], object]


def product(linear: Linear, x: Tensor, out: Tensor, add: bool = False) -> Call:
    """`out` becomes, or gains, weight @ x. In slices, since some CPUs' BLAS gives a whole
    matrix-vector product to one thread."""
    slices = math.gcd(len(out), 8 if x.shape[1] == 1 else 32)
    weight, out = (t.detach().unflatten(0, (slices, -1)) for t in (linear.weight, out))
    x = x.expand(slices, -1, -1)
    return lambda: out.baddbmm_(weight, x, beta=add)


def normalizing(norm: RMSNorm, x: Tensor, out: Tensor) -> Call:
    gain, floor = norm.weight[:, None] * len(x) ** 0.5, x.new_tensor(norm.eps * len(x)).sqrt()
    return lambda: torch.div(x, torch.linalg.vector_norm(x, dim=0).hypot_(floor), out=out).mul_(
        gain
    )


def one_token_step(model: Llama, cache: KVCache) -> Callable[[Tensor], Tensor]:
    """A function from tokens (B, 1) to logits (B, vocabulary), which its next call overwrites."""
    config, batch, new = model.config, cache.layers[0].shape[1], model.rope.new_zeros
    heads, kv_heads, half = config.heads, config.kv_heads, config.head_dim // 2
    gated = config.gated
    sizes = config.dim, 2 * half * (heads + 2 * kv_heads), (2 if gated else 1) * config.width
    x, qkv, hidden, logits = (new(size, batch) for size in (*sizes, config.vocab_size))
    # What a product reads is stored sample by sample, which BLAS takes several times as fast.
    h, inner = new(batch, config.dim).T, new(batch, config.width).T
    # As an activation expects them, (B, W). Without a gate these two are the same numbers.
    gate, up, gated_out = hidden[: config.width].T, hidden[-config.width :].T, inner.T

    # RoPE as first * (cos, sin) + second * (-sin, cos). Values take the angle 0.
    first, second = qkv.T.view(batch, -1, 2, half).split(1, 2)
    rotated, factors = (
        new(batch, heads + 2 * kv_heads, 2, half),
        new(2, heads + 2 * kv_heads, 2, half),
    )
    factors[0, :, 0] = factors[1, :, 1] = 1
    first_factor, second_factor = factors
    q = rotated[:, :heads].view(batch, kv_heads, -1, 2 * half)  # a group's heads act as positions
    kv = rotated[:, heads:].view(batch, 2, kv_heads, -1).transpose(0, 1)
    attended = h.T.view(q.shape)

    def attending(past: Tensor) -> Call:
        def call() -> None:
            torch.mul(first, first_factor, out=rotated).addcmul_(second, second_factor)
            past.select(3, cache.length - 1).copy_(kv)
            keys, values = past.narrow(3, 0, cache.length).unbind()
            attended.copy_(F.scaled_dot_product_attention(q, keys, values))

        return call

    def activating(activation: Callable[[Tensor], Tensor]) -> Call:
        return lambda: torch.mul(activation(gate), up if gated else 1, out=gated_out)

    calls: list[Call] = []
    for layer, past in zip(model.layers, cache.layers, strict=True):
        assert isinstance(layer, Block)
        calls += [
            normalizing(layer.input_layernorm, x, h),
            product(layer.self_attn.qkv_proj, h, qkv),
            attending(past),
            product(layer.self_attn.o_proj, h, x, add=True),
            normalizing(layer.post_attention_layernorm, x, h),
            product(layer.mlp.gate_up_proj, h, hidden),
            activating(layer.mlp.activation),
            product(layer.mlp.down_proj, inner, x, add=True),
        ]
    calls += normalizing(model.norm, x, h), product(model.head, h, logits)

    def step(tokens: Tensor) -> Tensor:
        cos, sin = model.rope[:, cache.length, 0, half:]
        factors[:, : heads + kv_heads] = torch.stack([cos, sin, -sin, cos]).view(2, 1, 2, half)
        cache.length += 1
        x.T.copy_(F.embedding(tokens[:, 0], model.embed_tokens.weight))
        for call in calls:
            call()
        return logits.T

    return step
