"""A LLaMA-style language model: given some tokens, it scores every candidate for the next one.

This file is the model's one definition. Every command trains, counts, saves and runs whatever
stands here (docs/changing-the-model.md). It needs only torch, so it can be copied out alone.

Read it from the top down to `Llama.generate`. What follows that is plumbing, and can be skipped.

Shapes: B = batch, T = new positions, S = all positions so far, D = dim, H = head_dim,
W = the FFN's width and V = vocab_size.
"""

import copy
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Variant(NamedTuple):
    activation: Any  # a function, or an nn.Module or its class, of which each layer gets its own
    gated: bool  # down(act(gate(x)) * up(x)) if so, else down(act(up(x)))
    hidden_act: str = ""  # its name in Hugging Face's transformers library, if it has one


# What --ffn chooses from. A row may also be a module's class, which then replaces FeedForward.
FFNS: dict[str, Any] = {
    "swiglu": Variant(F.silu, True, "silu"),  # silu(z) = z * sigmoid(z); LLaMA's choice
    "geglu": Variant(F.gelu, True, "gelu"),  # Gemma's
    "reglu": Variant(F.relu, True, "relu"),
    "glu": Variant(torch.sigmoid, True, "sigmoid"),
    "bilinear": Variant(lambda z: z, True, "linear"),  # the product alone makes it nonlinear
    "gelu": Variant(F.gelu, False, "gelu"),  # GPT-2's
    "relu": Variant(F.relu, False, "relu"),  # the first transformer's
    "swish": Variant(F.silu, False, "silu"),
    "relu2": Variant(lambda z: F.relu(z) ** 2, False, "relu2"),
}


def ffn_width(
    dim: int, gated: bool, multiplier: float = 1.0, multiple_of: int | None = None
) -> int:
    """The 8/3 rule, which keeps a comparison of FFNs from being one of sizes.

    A plain FFN has two D x 4D matrices, so 8D² parameters. A gate adds a third matrix, and at a
    width of 8D/3 the three hold the same 8D². `multiplier` scales either, as larger LLaMAs do.
    """
    if multiple_of is None:
        # Round widths multiply faster. Rounding by at most dim / 32 keeps the FFNs within 1%.
        multiple_of = 1
        while 2 * multiple_of <= dim / 32:
            multiple_of *= 2
    width = 8 * dim // 3 if gated else 4 * dim
    width = int(multiplier * width)
    return multiple_of * math.ceil(width / multiple_of)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    dim: int  # of the vector that stands for a position, from the embedding to the output
    layers: int
    heads: int
    kv_heads: int  # as many as heads is classic attention; fewer is grouped-query attention
    context: int  # the most positions that the model sees at once
    ffn: str = "swiglu"
    ffn_dim: int | None = None  # without it, by the 8/3 rule
    dropout: float = 0.0
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    head_size: int | None = None  # The size of a head. Without it, dim / heads.
    qk_norm: bool = False  # Normalise each head's queries and keys, as Qwen3 does.
    rope_scaling: tuple[float, ...] = ()  # Llama 3's four numbers, such as 8 1 4 8192.
    # A field added here, with a default, is also a flag, which compare.py can --vary.

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.heads

    @property
    def gated(self) -> bool:
        # A class in FFNS counts as gated, unless it has `gated = False`.
        return getattr(FFNS[self.ffn], "gated", True)

    @property
    def width(self) -> int:
        return self.ffn_dim or ffn_width(self.dim, self.gated)

    @property
    def parameters(self) -> int:
        return _count_parameters(self)


class Linear(nn.Linear):
    """nn.Linear without a bias, whose outputs have names.

    Linear(D, a=3, b=5) computes two projections in one matmul, which is faster than two. The names
    let the Muon optimizer and checkpoints go on treating them as separate matrices.
    """

    def __init__(self, inputs: int, **outputs: int):
        super().__init__(inputs, sum(outputs.values()), bias=False)
        self.parts = outputs
        # If your own code sets the weight, its sum changes, and `Llama.initialize` leaves it alone.
        self.checksum = self.weight.detach().sum()

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """x @ weight.T: every output, or only those whose numbers are in `rows`."""
        if rows is None:
            return F.linear(x, self.weight)
        return F.linear(x, F.embedding(rows, self.weight))  # F.embedding is weight[rows].

    def extra_repr(self) -> str:  # what print(model) shows
        outputs = ", ".join(f"{name}={size}" for name, size in self.parts.items())
        return f"{self.weight.shape[1]}, {outputs}"


class RMSNorm(nn.Module):
    """Scale each position's vector to a root mean square of 1, then by a learned gain.

    So a layer gets inputs of one size, however large the sum of the layers before it has grown.
    LayerNorm also subtracts the mean and adds a bias, which models turn out not to need.
    """

    def __init__(self, config: ModelConfig, size: int | None = None):
        super().__init__()
        self.eps = config.norm_eps  # It keeps a vector of zeros from dividing by zero.
        self.weight = nn.Parameter(torch.ones(size or config.dim))

    def forward(self, x: Tensor) -> Tensor:
        mean_square = x.square().mean(-1, keepdim=True)
        return x * torch.rsqrt(mean_square + self.eps) * self.weight  # rsqrt is 1 / sqrt.

    def extra_repr(self) -> str:
        return str(len(self.weight))


def rope_table(config: ModelConfig) -> Tensor:
    """Rotary position embedding (RoPE): the cosines and the sines, (2, context, 1, H).

    Nothing is added to a token to mark its place. Its query and key are rotated instead, by
    angles that grow with the position, so that their dot product sees only how far apart they are.
    """
    # A head is H/2 pairs of numbers. The first pair turns one radian a position, which tells
    # neighbours apart; the last turns about 1 / rope_theta, which tells near from far.
    pairs = torch.arange(config.head_dim // 2, dtype=torch.float64)  # so far angles stay exact
    frequencies = config.rope_theta ** (-2 * pairs / config.head_dim)
    if config.rope_scaling:
        # Llama 3 stretches its context by slowing down the pairs that made under `few` turns in
        # the context that it first had. Those that made over `many` stay, and the rest are blended.
        slowdown, few, many, first_context = config.rope_scaling
        turns = frequencies * first_context / (2 * math.pi)
        kept = ((turns - few) / (many - few)).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / slowdown
    positions = torch.arange(config.context).view(-1, 1, 1)
    angles = positions * frequencies  # (context, 1, H/2); the 1 spreads over the heads
    angles = torch.cat([angles, angles], -1)  # Both numbers of a pair get its angle.
    return torch.stack([angles.cos(), angles.sin()]).float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (a, b) = (x[i], x[i + H/2]) by its angle, as a point in a plane.

    It becomes (a cos - b sin, b cos + a sin), which is (a, b) * cos + (-b, a) * sin.
    """
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


class KVCache:
    """The keys and values of the positions so far, which later tokens never change.

    With them kept, generating a token takes one position's work and not the whole text's.
    """

    def __init__(self, config: ModelConfig, batch: int, capacity: int, device: torch.device):
        shape = (2, batch, config.kv_heads, capacity, config.head_dim)  # keys, and then values
        self.layers = [torch.zeros(shape, device=device) for _ in range(config.layers)]
        self.length = 0  # the positions that are filled


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q @ k.T / sqrt(H)) @ v, over the keys that the mask lets each query see.

    q is (B, heads, T, H), as is the result. k and v are (B, kv_heads, S, H).
    """
    T, S = q.shape[2], k.shape[2]
    # mask[t, s] says whether query t sees key s. The queries are the last T of the S positions,
    # and each sees the keys up to its own. In training T = S, so the mask is a lower triangle.
    mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    # torch's kernel computes the formula. docs/how-it-works.md has it written out, to edit.
    return _scaled_dot_product_attention(q, k, v, mask)


class Attention(nn.Module):
    """The only place where positions exchange anything.

    A position's query is matched with the keys up to it, and takes a weighted mean of their values.
    In grouped-query attention (GQA) several query heads share one head of keys and values, which
    shrinks the KVCache by heads / kv_heads and costs little loss.
    """

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        q_dim, kv_dim = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv_proj = Linear(config.dim, q_proj=q_dim, k_proj=kv_dim, v_proj=kv_dim)
        self.o_proj = Linear(q_dim, o_proj=config.dim)
        self.has_qk_norm = config.qk_norm
        if config.qk_norm:
            self.q_norm = RMSNorm(config, config.head_dim)
            self.k_norm = RMSNorm(config, config.head_dim)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Tensor | None) -> Tensor:
        B, T, D = x.shape
        qkv = self.qkv_proj(x).view(B, T, -1, self.head_dim)  # (B, T, heads + 2 kv_heads, H)
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 2)
        if self.has_qk_norm:  # It keeps the scores from growing without bound, and works in fp32.
            q, k = self.q_norm(q.float()).to(v.dtype), self.k_norm(k.float()).to(v.dtype)
        cos, sin = cos.to(v.dtype), sin.to(v.dtype)  # 16 bits, under mixed precision
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)  # Values carry no position.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, its heads, T, H)
        if past is not None:  # This layer's part of the KVCache, whose last T places are empty.
            past_k, past_v = past  # (B, kv_heads, S, H) each
            past_k[:, :, -T:] = k
            past_v[:, :, -T:] = v
            k, v = past_k, past_v
        y = attend(q, k, v).transpose(1, 2).reshape(B, T, -1)  # the heads side by side again
        return self.o_proj(y)


class FeedForward(nn.Module):
    """Works on each position alone, and holds most of a block's parameters.

    A plain hidden unit is a fixed curve of one projection of x. A gated one is the product of two:
    act(gate) decides, for this input, how much of `up` passes.
    """

    def __init__(self, config: ModelConfig):
        super().__init__()
        activation, self.gated, _ = FFNS[config.ffn]
        self.activation = _make_activation(activation, config)
        if self.gated:
            self.gate_up_proj = Linear(config.dim, gate_proj=config.width, up_proj=config.width)
        else:  # There is no gate, so it holds only up_proj.
            self.gate_up_proj = Linear(config.dim, up_proj=config.width)
        self.down_proj = Linear(config.width, down_proj=config.dim)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.down_proj(self.activation(self.gate_up_proj(x)))
        gate, up = self.gate_up_proj(x).chunk(2, -1)  # (B, T, W) each

        # With SiLU for the activation, this is SwiGLU: down(silu(gate(x)) * up(x)).
        return self.down_proj(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)  # the FFN's; the names are transformers'
        if isinstance(FFNS[config.ffn], Variant):
            self.mlp = FeedForward(config)
        else:  # The row is a module's class.
            self.mlp = FFNS[config.ffn](config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Tensor | None) -> Tensor:
        # Each half reads a normalised copy of x and adds its result to x. No block normalises
        # the sum, the residual stream, so gradients reach the first layer undiminished.
        x = x + self.drop(self.self_attn(self.input_layernorm(x), cos, sin, past))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))

    def drop(self, x: Tensor) -> Tensor:
        if self.training and self.dropout > 0:
            return F.dropout(x, self.dropout)
        return x


class Candidates(NamedTuple):
    """For a sampled softmax (--negatives), the C tokens that a step scores in place of all V.

    It is a shortcut for training, which a first reading can skip: the `plain` preset has none.
    """

    ids: Tensor  # (C,): the batch's targets, and a random sample of the other tokens
    log_counts: Tensor  # (C,): the log of how many tokens each one stands for
    places: Tensor  # (V,): for a token's id, its place in `ids`, if it has one

    def places_of(self, targets: Tensor) -> Tensor:
        """The targets as numbers among the C candidates. -100, for "do not learn", stays."""
        return torch.where(targets < 0, targets, self.places[targets])


class Llama(nn.Module):
    rope: Tensor  # `register_buffer` sets it; this line is for type checkers.

    def __init__(self, config: ModelConfig, seed: int | None = 0):
        """`seed=None` skips `initialize`, for a model that a checkpoint is about to fill."""
        super().__init__()
        self.config = config
        # (V, D), a row for each token. It is a Linear so that it can also be the output layer.
        self.embed_tokens = Linear(config.dim, embed_tokens=config.vocab_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config)
        # Tied, the embedding also scores the output, which saves much of a small model's size.
        self.lm_head = None
        if not config.tie_embeddings:
            self.lm_head = Linear(config.dim, lm_head=config.vocab_size)
        self.register_buffer("rope", rope_table(config), persistent=False)  # so it is not saved
        if seed is not None:
            self.initialize(seed)

    @property
    def head(self) -> Linear:
        """The output layer."""
        return self.lm_head or self.embed_tokens

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        cache: KVCache | None = None,
        last_only: bool = False,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """The logits (B, T, V) for tokens (B, T) or, given the tokens that follow, the loss."""
        start = cache.length if cache else 0
        end = start + tokens.shape[1]
        if end > self.config.context:
            raise ValueError(f"{end} tokens do not fit the context of {self.config.context}")
        cos, sin = self.rope[:, start:end]  # (T, 1, H) each
        x = F.embedding(tokens, self.embed_tokens.weight)  # each token's row: (B, T, D)
        for i, layer in enumerate(self.layers):
            # A layer gets its cache up to the new positions, which it is to fill.
            x = layer(x, cos, sin, cache.layers[i][:, :, :, :end] if cache else None)
        if cache:
            cache.length = end
        if last_only:  # Sampling needs only the last position's logits.
            x = x[:, -1:]
        x = self.norm(x)
        logits = self.head(x, candidates.ids) if candidates else self.head(x)  # (B, T, C or V)
        if targets is None:
            return logits
        if candidates:
            logits = logits + candidates.log_counts  # Adding log(n) counts a token n times.
            targets = candidates.places_of(targets)
        # The mean of -log p(target), in nats and in fp32. A target of -100 is left out.
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def initialize(self, seed: int) -> None:
        """Set each `Linear` that its constructor has left alone. Other parameters stay as made.

        Each follows from the seed and its own name, so models with different FFNs share all their
        other weights. That takes noise out of a comparison between them.
        """
        for name, module in self.named_modules():
            if not isinstance(module, Linear):
                continue
            weight = module.weight.detach()
            if weight.sum() != module.checksum:  # A constructor has set it, as with nn.init.
                continue
            if name.endswith((".o_proj", ".down_proj")):
                weight.zero_()  # Every block starts as the identity.
                continue
            # 1 / sqrt(inputs) keeps outputs as large as inputs. Small embeddings make the first
            # prediction nearly uniform, so the first loss is about log(V).
            std = 0.02 if name in ("embed_tokens", "lm_head") else weight.shape[1] ** -0.5
            weight.copy_(std * torch.randn(weight.shape, generator=_generator_for(name, seed)))

    @torch.no_grad()
    def generate(self, tokens: Tensor, max_new_tokens: int, temperature: float = 1.0) -> Tensor:
        """Extend tokens (B, T), one token at a time. sample.py adds the cache, top-k and top-p."""
        for _ in range(max_new_tokens):
            logits = self(tokens[:, -self.config.context :])[:, -1]  # (B, V)
            probabilities = (logits / max(temperature, 1e-6)).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], 1)
        return tokens

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Views of the tensors that a checkpoint holds, named as in transformers."""
        return _named_as_in_transformers(self)


# The model ends here. The rest is plumbing.


def _scaled_dot_product_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """torch's function of this name, given its inputs in the form that suits their device."""
    if not q.is_cpu:
        sharing = q.shape[1] // k.shape[1]
        if sharing > 1:  # Most GPU kernels take no grouped heads.
            k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
        return F.scaled_dot_product_attention(q, k, v, mask)
    # Mixed precision is turned off here, since a CPU's backward pass is slower in 16 bits.
    with torch.autocast("cpu", enabled=False):
        q, k, v = q.float(), k.float(), v.float()
        if _is_lower_triangle(mask):  # Told so, the kernel skips the half that no query sees.
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _is_lower_triangle(mask: Tensor) -> bool:
    # While torch.compile traces the code, the mask has no values. runtime/compiling.py looks then.
    if torch.compiler.is_compiling():
        return False
    is_square = mask.ndim == 2 and mask.shape[0] == mask.shape[1] > 1
    return is_square and mask.dtype == torch.bool and mask.equal(torch.ones_like(mask).tril_())


def _make_activation(activation: Any, config: ModelConfig) -> Callable[[Tensor], Tensor]:
    """A function is used as it is. Of a module or its class, each layer gets its own."""
    if not isinstance(activation, type):
        return copy.deepcopy(activation)  # It copies a module, and returns a function unchanged.
    takes_config = "config" in inspect.signature(activation).parameters
    return activation(config) if takes_config else activation()


def _generator_for(name: str, seed: int) -> torch.Generator:
    """Random numbers that depend only on the seed and the name, hashed to a seed of 32 bits."""
    digest = hashlib.sha256(f"{seed} {name}.weight".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:4]))


def _count_parameters(config: ModelConfig) -> int:
    try:
        with torch.device("meta"):  # Shapes without memory, so that any size can be counted.
            model = Llama(config, seed=None)
    except RuntimeError:  # An edited constructor needs real values.
        model = Llama(config, seed=None)
    return sum(p.numel() for p in model.parameters())


def _named_as_in_transformers(model: Llama) -> Iterator[tuple[str, Tensor]]:
    saved = model.state_dict().keys()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name not in saved:  # such as the RoPE table
            continue
        views = {name: tensor.detach()}
        # transformers has no stacked weights: qkv_proj is stored as q_proj, k_proj and v_proj.
        if name.endswith((".qkv_proj.weight", ".gate_up_proj.weight")):
            parent, stacked, _ = name.rsplit(".", 2)
            parts = getattr(model.get_submodule(f"{parent}.{stacked}"), "parts", {})
            names = [f"{parent}.{part}.weight" for part in parts]
            if names and saved.isdisjoint(names):  # unless an edit has its own layers or names
                views = dict(zip(names, views[name].split([*parts.values()]), strict=True))
        for key, view in views.items():  # transformers keeps all but lm_head under "model.".
            yield key if key.startswith("lm_head.") else f"model.{key}", view
