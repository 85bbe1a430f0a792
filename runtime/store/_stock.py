"""Does a model compute what transformers and llama.cpp would make of its weights?"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Llama
from runtime import _probes

Activation = Callable[[Tensor], Tensor]

# What transformers means by each hidden_act.
ACTIVATIONS: dict[str, Activation] = {
    **{n: getattr(F, n) for n in ("silu", "gelu", "relu", "mish", "relu6", "leaky_relu")},
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], partial(F.gelu, approximate="tanh")),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "linear": lambda z: z,
    "relu2": lambda z: F.relu(z) ** 2,
}


def is_stock(model: Llama, activation: Activation) -> bool:
    def agrees(model: Llama, length: int, gain: float) -> bool:
        tokens = _probes.tokens(model, length)
        with _probes.probing(model), _probes.scrambled(model, gain):
            expected = published_logits(model, tokens, activation)
            return _probes.close(model(tokens), expected)

    try:  # at its own size, over a long text, and with values large enough to meet a clamp
        with _probes.probing(model):
            twin = _probes.narrow_twin(model)
        trials = (model, 6, 1), (twin, _probes.MAX_POSITIONS, 1), (twin, 1, 100)
        return all(agrees(*trial) for trial in trials)
    except Exception:  # other weights than a Llama's, or code that works at one size only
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

    def heads(name: str, x: Tensor, count: int, turned: bool) -> Tensor:
        x = (x @ take(name, count * size, dim).T).unflatten(2, (count, size)).transpose(1, 2)
        a, b = x.chunk(2, -1)
        x = torch.cat([a * cos - b * sin, b * cos + a * sin], -1) if turned else x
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
