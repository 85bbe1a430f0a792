"""A LLaMA-style decoder: RMSNorm, RoPE, grouped-query attention and a switchable FFN.

This file imports only torch, so it can be copied out alone. Shapes are written with
B = batch, T = new positions, S = all positions so far, D = dim and H = head_dim.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Variant(NamedTuple):
    activation: Callable[[Tensor], Tensor]
    gated: bool  # down(act(gate(x)) * up(x)) if so, else down(act(up(x)))
    hidden_act: str  # what transformers calls the activation


FFNS = {
    "swiglu": Variant(F.silu, True, "silu"),
    "geglu": Variant(F.gelu, True, "gelu"),
    "reglu": Variant(F.relu, True, "relu"),
    "glu": Variant(torch.sigmoid, True, "sigmoid"),
    "bilinear": Variant(lambda z: z, True, "linear"),
    "gelu": Variant(F.gelu, False, "gelu"),
    "relu": Variant(F.relu, False, "relu"),
    "swish": Variant(F.silu, False, "silu"),
    "relu2": Variant(lambda z: F.relu(z) ** 2, False, "relu2"),
}


def ffn_width(
    dim: int, gated: bool, multiplier: float = 1.0, multiple_of: int | None = None
) -> int:
    """4d for a plain FFN's two matrices and 8d/3 for a gated one's three: 8d² parameters each."""
    if multiple_of is None:
        # The largest power of two up to dim / 32 keeps the variants within 1% of each other.
        multiple_of = 2 ** max(0, dim.bit_length() - 6)
    width = int(multiplier * (8 * dim // 3 if gated else 4 * dim))
    return -(-width // multiple_of) * multiple_of


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    context: int
    ffn: str = "swiglu"
    ffn_dim: int | None = None
    dropout: float = 0.0
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def width(self) -> int:
        """The FFN's hidden width."""
        return self.ffn_dim or ffn_width(self.dim, FFNS[self.ffn].gated)

    @property
    def parameters(self) -> int:
        attention = 2 * self.dim * (self.heads + self.kv_heads) * self.head_dim
        ffn = (3 if FFNS[self.ffn].gated else 2) * self.dim * self.width
        embeddings = (1 if self.tie_embeddings else 2) * self.vocab_size * self.dim
        return self.layers * (attention + ffn + 2 * self.dim) + embeddings + self.dim

    @property
    def flops_per_token(self) -> int:
        """Forward and backward: 6 for each multiplied weight, plus attention over the context."""
        only_looked_up = 0 if self.tie_embeddings else self.vocab_size * self.dim
        return 6 * (self.parameters - only_looked_up) + 12 * self.layers * self.dim * self.context


class KVCache:
    """Every layer's keys and values for the positions seen so far, allocated once."""

    def __init__(self, config: ModelConfig, batch: int, capacity: int, device: torch.device):
        shape = (2, batch, config.kv_heads, capacity, config.head_dim)
        self.layers = [torch.zeros(shape, device=device) for _ in range(config.layers)]
        self.length = 0


class Linear(nn.Module):
    """One or more bias-free projections of the same input, stacked to run as one matmul."""

    def __init__(self, inputs: int, **outputs: int):
        super().__init__()
        self.parts = outputs
        self.weight = nn.Parameter(torch.empty(sum(outputs.values()), inputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


def rope_table(config: ModelConfig) -> Tensor:
    """The cosine and signed sine of each position's angles: (2, context, 1, H)."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
    angles = torch.arange(config.context)[:, None, None] * config.rope_theta**-exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + H/2]) by its angle."""
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention of q (B, heads, T, H), the last T positions, on k, v (B, kv_heads, S, H)."""
    T, S = q.shape[2], k.shape[2]
    if q.is_cpu and q.dtype == torch.bfloat16:
        # torch's fused CPU kernel has a bf16 backward pass over four times as slow as its fp32 one.
        if S <= 512:
            return attend_by_matmuls(q, k, v)
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float()).bfloat16()
    if q.is_cuda and q.dtype != torch.bfloat16:  # grouped heads would take CUDA's slowest kernel
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    # is_causal lines the first query up with the first key, which is wrong after a cache.
    mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T) if 1 < T < S else None
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=T == S, enable_gqa=True)


def attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The same, spelled out. It stores the T x S scores, so it is for short contexts."""
    (B, heads, T, H), (_, kv_heads, S, _) = q.shape, k.shape
    if T > 128:  # a band of queries can skip the keys after it: 5% of a step at context 256
        bands = zip(q.split(64, 2), range(S - T + 64, S + 64, 64), strict=True)
        return torch.cat([attend_by_matmuls(b, k[:, :, :n], v[:, :, :n]) for b, n in bands], 2)
    future = q.new_full((T, S), -torch.inf).triu(S - T + 1).repeat(heads // kv_heads, 1)
    q = q.reshape(B * kv_heads, -1, H)  # the heads that share keys, one below the other
    scores = torch.baddbmm(future, q, k.flatten(0, 1).mT, alpha=H**-0.5)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(B, heads, T, H)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        kv_dim = config.kv_heads * config.head_dim
        self.qkv_proj = Linear(config.dim, q_proj=config.dim, k_proj=kv_dim, v_proj=kv_dim)
        self.o_proj = Linear(config.dim, o_proj=config.dim)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Tensor | None) -> Tensor:
        B, T, D = x.shape
        qkv = self.qkv_proj(x).view(B, T, -1, self.head_dim)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 2)
        q, k = rotate(qk, cos.to(qk.dtype), sin.to(qk.dtype)).split([self.heads, self.kv_heads], 2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if past is not None:
            past[0, :, :, -T:], past[1, :, :, -T:] = k, v
            k, v = past
        return self.o_proj(attend(q, k, v).transpose(1, 2).reshape(B, T, D))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.activation, self.gated, _ = FFNS[config.ffn]
        names = ["gate_proj", "up_proj"] if self.gated else ["up_proj"]
        self.gate_up_proj = Linear(config.dim, **dict.fromkeys(names, config.width))
        self.down_proj = Linear(config.width, down_proj=config.dim)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.gate_up_proj(x)
        if self.gated:
            gate, up = hidden.chunk(2, -1)
            return self.down_proj(self.activation(gate) * up)
        return self.down_proj(self.activation(hidden))


class Block(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = FeedForward(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Tensor | None) -> Tensor:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), cos, sin, past))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class OutputLoss(torch.autograd.Function):
    """cross_entropy(x @ weight.T, targets) with its gradients, in fewer passes over the logits.

    That takes a fifth off a small model's step on a CPU. torch.compile does the like by itself.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        x_grads, weight_grad, chances = [], torch.zeros_like(weight), []
        for rows, wanted in zip(x.split(512), targets.split(512), strict=True):
            p = F.linear(rows, weight).softmax(-1, dtype=torch.float32)
            right = torch.arange(len(wanted)), wanted
            chances.append(p[right])
            p[right] -= 1  # now the loss's gradient with respect to the logits
            p = p.to(
                torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else p.dtype
            )
            x_grads.append(p @ weight)
            weight_grad += p.T @ rows
        ctx.save_for_backward(torch.cat(x_grads).to(x.dtype), weight_grad)
        return -torch.cat(chances).clamp(min=1e-37).log().mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * (grad / len(x_grad)), weight_grad * (grad / len(x_grad)), None


class Llama(nn.Module):
    rope: Tensor

    def __init__(self, config: ModelConfig, seed: int | None = 0):
        """With `seed=None` the matrices are left unset, for a checkpoint to fill."""
        super().__init__()
        self.config = config
        self.embed_tokens = Linear(config.dim, embed_tokens=config.vocab_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config)
        self.lm_head = (
            None if config.tie_embeddings else Linear(config.dim, lm_head=config.vocab_size)
        )
        self.register_buffer("rope", rope_table(config), persistent=False)
        if seed is not None:
            self.initialize(seed)

    @property
    def head(self) -> Linear:
        return self.lm_head or self.embed_tokens

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        cache: KVCache | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """The logits (B, T, vocabulary) for tokens (B, T) or, given targets, the mean loss."""
        start = cache.length if cache else 0
        end = start + tokens.shape[1]
        cos, sin = self.rope[:, start:end]
        x = F.embedding(tokens, self.embed_tokens.weight)
        for i, layer in enumerate(self.layers):
            x = layer(x, cos, sin, cache.layers[i][:, :, :, :end] if cache else None)
        if cache:
            cache.length = end
        x = self.norm(x[:, -1:] if last_only else x)
        if targets is None:
            return self.head(x)
        x, targets = x.flatten(0, 1), targets.flatten()
        if x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
            return OutputLoss.apply(x, self.head.weight, targets)
        return F.cross_entropy(self.head(x).float(), targets)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Views of the parameters, stacked ones apart, under their names in transformers."""
        for path, module in self.named_modules(prefix="model"):
            if isinstance(module, RMSNorm):
                yield f"{path}.weight", module.weight.detach()
            elif isinstance(module, Linear):
                parent = "" if module is self.lm_head else path[: path.rindex(".") + 1]
                views = module.weight.detach().split(list(module.parts.values()))
                for part, view in zip(module.parts, views, strict=True):
                    yield f"{parent}{part}.weight", view

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draw each matrix from (seed, its name), so models with other FFNs share the rest.

        A plain FFN also starts with a gated one's gate, which makes their difference less noisy.
        """
        for name, weight in self.named_parameters():
            digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:4]))
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.zero_()  # every block starts as the identity
            elif weight.ndim == 2:
                std = weight.shape[1] ** -0.5 if "_proj" in name else 0.02
                weight.copy_(std * torch.randn(weight.shape, generator=generator))
