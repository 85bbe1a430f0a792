"""Does a model compute what transformers and llama.cpp would make of its weights?"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Llama
from runtime import probes
from runtime.command import is_out_of_memory
from runtime.fast.edits import is_unedited

Activation = Callable[[Tensor], Tensor]
NARROW: dict[str, Any] = {"vocab_size": 64, "dim": 16, "heads": 2, "kv_heads": 1, "ffn_dim": 32}

# What transformers means by each hidden_act.
ACTIVATIONS: dict[str, Activation] = {
    **{n: getattr(F, n) for n in ("silu", "gelu", "relu", "mish", "relu6", "leaky_relu")},
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], partial(F.gelu, approximate="tanh")),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "linear": lambda z: z,
    "relu2": lambda z: F.relu(z) ** 2,
}


def computes_llama(model: Llama, activation: Activation) -> bool:
    """An edited model may still be a Llama. That is tried on random weights."""

    def agrees(model: Llama, length: int, gain: float) -> bool:
        tokens = probes.tokens(model, length)
        with probes.probing(model), probes.random_weights(model, gain):
            expected = published_logits(model, tokens, activation)
            return probes.close(model(tokens), expected)

    with probes.probing(model):
        if is_unedited(model) and all(b.mlp.activation is activation for b in model.layers):  # type: ignore[union-attr]
            return True
        try:
            # A narrow model of the same code makes a long text cheap. Gains of 100 reach a clamp.
            narrow = type(model)(replace(model.config, **NARROW), None)
            trials = (model, 6, 1), (narrow, probes.MAX_POSITIONS, 1), (narrow, 1, 100)
            return all(agrees(*trial) for trial in trials)
        except Exception as error:  # It has other weights, or works at one size only.
            if is_out_of_memory(error):
                raise
            return False


def published_logits(model: Llama, tokens: Tensor, activation: Activation) -> Tensor:
    """The architecture as others read it from a checkpoint. It never trains or samples."""
    config, weights = model.config, dict(model.named_weights())
    dim, size = config.dim, config.dim // config.heads
    angles = torch.arange(tokens.shape[1]).double()[:, None]
    angles = angles / config.rope_theta ** (torch.arange(0, size, 2).double() / size)
    cos, sin = (t.float().to(tokens.device) for t in (angles.cos(), angles.sin()))

    def take(name: str, *shape: int) -> Tensor:
        return weights.pop(f"{name}.weight").view(shape)

    def norm(name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, [dim], take(name, dim), config.norm_eps)

    def heads(name: str, x: Tensor, count: int, rotated: bool) -> Tensor:
        x = (x @ take(name, count * size, dim).T).unflatten(2, (count, size)).transpose(1, 2)
        a, b = x.chunk(2, -1)
        x = torch.cat([a * cos - b * sin, b * cos + a * sin], -1) if rotated else x
        return x.repeat_interleave(config.heads // count, 1)

    head = take("model.embed_tokens", config.vocab_size, dim)
    x = head[tokens]
    for layer in (f"model.layers.{i}" for i in range(config.layers)):
        h = norm(f"{layer}.input_layernorm", x)
        q = heads(f"{layer}.self_attn.q_proj", h, config.heads, True)
        k = heads(f"{layer}.self_attn.k_proj", h, config.kv_heads, True)
        v = heads(f"{layer}.self_attn.v_proj", h, config.kv_heads, False)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + h @ take(f"{layer}.self_attn.o_proj", dim, dim).T
        h = norm(f"{layer}.post_attention_layernorm", x)
        up = h @ take(f"{layer}.mlp.up_proj", config.width, dim).T
        if config.gated:
            up = up * activation(h @ take(f"{layer}.mlp.gate_proj", config.width, dim).T)
        else:
            up = activation(up)
        x = x + up @ take(f"{layer}.mlp.down_proj", dim, config.width).T
    if not config.tie_embeddings:
        head = take("lm_head", config.vocab_size, dim)
    x = norm("model.norm", x)
    if weights:
        raise ValueError(f"a Llama has no {next(iter(weights))}")
    return x @ head.T
