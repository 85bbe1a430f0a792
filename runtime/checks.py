"""What a model computes, found by running it: is it causal, does its cache agree, is it a Llama?

Every model is asked in the same way, whether or not it was edited.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.messages import UserError, is_out_of_memory, note_once
from configs.settings import Settings, later_fields
from data.batches import Tokens
from model import Llama, ModelConfig
from runtime import machine, memory

MAX_POSITIONS = 2304  # far enough to meet an attention window of 2,048
NARROW: dict[str, Any] = {"vocab_size": 64, "dim": 16, "heads": 2, "kv_heads": 1, "ffn_dim": 32}
# What transformers means by each hidden_act.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{n: getattr(F, n) for n in ("silu", "gelu", "relu", "mish", "relu6", "leaky_relu", "tanh")},
    "sigmoid": torch.sigmoid,
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], partial(F.gelu, approximate="tanh")),
    "linear": lambda z: z,
    "relu2": lambda z: F.relu(z) ** 2,
}


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def code_of(model: Llama) -> ModuleType:
    """The model.py that a model is from: ours or, with --trust-code, a checkpoint's."""
    return sys.modules[type(model.config).__module__]


def some_tokens(model: Llama, length: int = MAX_POSITIONS, rows: int = 1) -> Tensor:
    """The same ids on every machine. In the middle are the lowest, which mark documents."""
    length = min(length, model.config.context)
    ids = np.random.RandomState(0).randint(model.config.vocab_size, size=(rows, length), dtype="i8")
    marks = ids[:, length // 2 :][:, : min(3, model.config.vocab_size)]
    marks[:] = range(marks.shape[1])
    return torch.from_numpy(ids).to(device_of(model))


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether each row is the same, but for the rounding of fp32."""
    return ours.shape == theirs.shape and not _differs(ours, theirs).any()


def _differs(ours: Tensor, theirs: Tensor) -> Tensor:
    return ~((ours - theirs).norm(dim=-1) <= 2e-4 * theirs.norm(dim=-1))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Random numbers follow from `seed` in this block, and go on as before after it."""
    if device and device.type not in ("cpu", "meta"):
        with torch.random.fork_rng([device], device_type=device.type):
            torch.manual_seed(seed)
            yield
    else:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            yield


@contextmanager
def probing(model: nn.Module, training: bool = False) -> Iterator[None]:
    """In full fp32, leaving no trace in the model or in torch's random numbers."""
    device, modes = device_of(model), {module: module.training for module in model.modules()}
    # On a GPU, matmuls and cuDNN each have a switch for TF32, whose error is about 1e-3.
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    precisions = {switch: switch.fp32_precision for switch in switches}
    # For mixed precision, accelerate replaces `forward` with one that turns autocast on.
    mixed = {}
    if "_original_forward" in vars(model):
        mixed["forward"] = vars(model).pop("forward")
    # Training may update running statistics.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if training}
    kind = "cpu" if device.type == "meta" else device.type
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        model.train(training)
        with torch.no_grad(), seeded(0, device), torch.autocast(kind, enabled=False):
            yield
    finally:
        for switch, precision in precisions.items():
            switch.fp32_precision = precision
        for module, mode in modes.items():
            module.training = mode
        for name, buffer in model.named_buffers():
            if name in buffers:
                buffer.detach().copy_(buffers[name])
        vars(model).update(mixed)


@contextmanager
def random_weights(model: nn.Module, gain: float = 1.0) -> Iterator[None]:
    """A new model's zeros and ones would hide parts of it, so these weights have neither."""
    noise = torch.from_numpy(np.random.RandomState(0).randn(20_011)).float()  # a prime length
    kept = {parameter: parameter.data for parameter in model.parameters()}
    try:
        for number, (parameter, data) in enumerate(kept.items()):
            tiles = noise.roll(97 * number).to(data).repeat(data.numel() // len(noise) + 1)
            x = tiles[: data.numel()].view(data.shape)
            parameter.data = x.mul_(x.shape[-1] ** -0.5) if x.ndim > 1 else gain * (1.3 + 0.2 * x)
        yield
    finally:
        for parameter, data in kept.items():
            parameter.data = data


def narrow(model: Llama) -> Llama:
    """A narrow model of the same code, for which a long text is cheap, or else the model itself."""
    return narrow_of(type(model), model.config) or model


def narrow_of(model_class: type[Llama], config: ModelConfig) -> Llama | None:
    with suppress(Exception), seeded(0), torch.inference_mode(False):  # It may fit one size only.
        config = replace(config, **NARROW)
        if later_fields(config)[0]:
            config = replace(config, head_size=8)
        small = model_class(config, None)
        with probing(small):
            small(some_tokens(small, 8))
        return small
    return None


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    """Dropout leaks nothing. But inside an expert, its mask depends on where later tokens go."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = func in (F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout)
        return args[0] if is_dropout else func(*args, **kwargs or {})


def check_model(model: Llama, settings: Settings, text: Tokens, processes: int) -> None:
    """Try the model on the beginning of its first batch, and then ask whether it is causal.

    So a `print` or a breakpoint in `forward` meets the real model before any narrow copy.
    """
    device = device_of(model)
    rows = slice(memory.micro_batch_size(settings, model.config, processes))
    batch = text.batch(1, settings.batch_size, settings.context, settings.seed, rows)
    inputs = machine.to_device(batch[0], device)
    with probing(model), machine.autocast(device.type, settings.precision):
        shape = tuple(model(inputs).shape)
    if shape[:-1] != inputs.shape:
        raise UserError(
            f"for tokens of shape {tuple(inputs.shape)}, the model must give logits of shape "
            f"(batch, positions, vocabulary), and gives {shape}"
        )
    if not settings.allow_future:  # An edit may let a position see its own target.
        check_causal(narrow(model), settings.context)


def check_causal(model: Llama, context: int) -> None:
    """Change a text from some position on. The logits before it must stay as they are."""

    def logits(tokens: Tensor, training: bool) -> Tensor:
        with probing(model, training), _WithoutDropout():
            return model(tokens)[-1]

    tokens = some_tokens(model, min(context, MAX_POSITIONS), rows=2)
    length = tokens.shape[1]
    # Pooling over blocks leaks only inside a block, so some of these are off every round number.
    cuts = sorted({1, 2, 3, length // 2, length // 2 | 1, length - 1} & set(range(1, length)))
    with random_weights(model):
        for training in False, True:
            before = logits(tokens, training)
            for cut in cuts:
                changed = tokens.clone()
                changed[-1, cut:] = (changed[-1, cut:] + 1) % model.config.vocab_size
                leaks = _differs(logits(changed, training), before) & before.isfinite().all(-1)
                if leaks[:cut].any():
                    mode = " in training mode" if training else ""
                    raise UserError(
                        f"the model sees the future{mode}: the logits at "
                        f"position {int(leaks[:cut].nonzero()[-1])} change with the tokens from "
                        f"position {cut} on (counting from 0). Mend model.py, or train it anyway "
                        "with --allow-future"
                    )


def suits_cache(model: Llama, length: int) -> bool:
    """Whether a text's last tokens get the same logits through a KVCache as without one."""

    def agrees(model: Llama, length: int) -> bool:
        with probing(model), warnings.catch_warnings(action="ignore"), suppress(Exception):
            tokens = some_tokens(model, min(length, MAX_POSITIONS))
            first = max(1, tokens.shape[1] - 2)
            cache = code_of(model).KVCache(model.config, 1, tokens.shape[1], tokens.device)
            found = [model(tokens[:, :first], cache=cache, last_only=True)[:, -1]]
            found += [model(new, cache=cache)[:, -1] for new in tokens[0, first:].view(-1, 1, 1)]
            return close(torch.stack(found, 1), model(tokens)[:, first - 1 :])
        return False  # An edit took away something that caching relies on.

    if agrees(model, 5):
        with random_weights(small := narrow(model)):
            if agrees(small, length):
                return True
    note_once("this model gives other logits with a KVCache, so sampling goes without one")
    return False


def is_llama(model: Llama) -> bool:
    """Whether it computes what transformers and llama.cpp would make of its weights."""

    def agrees(model: Llama, length: int, gain: float) -> bool:
        with probing(model), random_weights(model, gain):
            tokens = some_tokens(model, length)
            return close(model(tokens), _published_logits(model, tokens))

    small = narrow(model)
    trials = (model, 6, 1), (small, 512, 1), (small, MAX_POSITIONS, 1), (small, 1, 100)
    try:  # Gains of 100 reach a clamp.
        return all(agrees(*trial) for trial in trials)
    except Exception as error:  # It has other weights.
        if is_out_of_memory(error):
            raise
        return False


def rope_slowdowns(config: ModelConfig) -> Tensor:
    """By how much `rope_scaling` divides each frequency, in the words of Llama 3's definition."""
    exponents = torch.arange(0, config.head_dim, 2).double() / config.head_dim
    wavelengths = 2 * torch.pi * config.rope_theta**exponents
    if not (scaling := later_fields(config)[2]):
        return torch.ones_like(wavelengths)
    factor, low, high, original = scaling
    smooth = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - smooth) / factor + smooth)


def _published_logits(model: Llama, tokens: Tensor) -> Tensor:
    """The architecture as others read it from a checkpoint. It never trains or samples."""
    config, weights = model.config, dict(model.named_weights())
    activation = ACTIVATIONS[code_of(model).FFNS[config.ffn].hidden_act]
    head_size, qk_norm, _ = later_fields(config)
    if qk_norm and not config.gated:
        raise ValueError("no published architecture has QK norm and a plain FFN")
    size = head_size or config.dim // config.heads
    angles = torch.arange(tokens.shape[1]).double()[:, None]
    angles = angles / config.rope_theta ** (torch.arange(0, size, 2).double() / size)
    angles = angles / rope_slowdowns(config)
    cos, sin = (t.float().to(tokens.device) for t in (angles.cos(), angles.sin()))

    def linear(name: str, x: Tensor, outputs: int) -> Tensor:
        return x @ weights.pop(f"{name}.weight").view(outputs, x.shape[-1]).T

    def norm(name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights.pop(f"{name}.weight"), config.norm_eps)

    def heads(name: str, x: Tensor, count: int) -> Tensor:
        x = linear(name, x, count * size).unflatten(2, (count, size)).transpose(1, 2)
        if not name.endswith("v_proj"):
            a, b = (norm(name.replace("_proj", "_norm"), x) if qk_norm else x).chunk(2, -1)
            x = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        return x.repeat_interleave(config.heads // count, 1)

    table = weights.pop("model.embed_tokens.weight")
    x = table[tokens]
    for number in range(config.layers):
        layer = f"model.layers.{number}"
        h = norm(f"{layer}.input_layernorm", x)
        q = heads(f"{layer}.self_attn.q_proj", h, config.heads)
        k = heads(f"{layer}.self_attn.k_proj", h, config.kv_heads)
        v = heads(f"{layer}.self_attn.v_proj", h, config.kv_heads)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(f"{layer}.self_attn.o_proj", h, config.dim)
        h = norm(f"{layer}.post_attention_layernorm", x)
        up = linear(f"{layer}.mlp.up_proj", h, config.width)
        gate = linear(f"{layer}.mlp.gate_proj", h, config.width) if config.gated else None
        h = activation(up) if gate is None else activation(gate) * up
        x = x + linear(f"{layer}.mlp.down_proj", h, config.dim)
    x = norm("model.norm", x)
    logits = x @ table.T if config.tie_embeddings else linear("lm_head", x, config.vocab_size)
    if weights:
        raise ValueError(f"a Llama has no {next(iter(weights))}")
    return logits
