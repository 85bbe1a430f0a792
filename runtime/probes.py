"""Finding out what a model computes, by running it on made-up tokens and weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.messages import note_once
from model import KVCache, Llama
from runtime.fast.decoding import one_token_step
from runtime.fast.edits import is_unedited

MAX_POSITIONS = 2304  # far enough to meet an attention window of 2,048
TOLERANCE = 2e-4  # for the rounding of fp32, relative to the size of a position's logits


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def tokens(model: Llama, length: int, rows: int = 1) -> Tensor:
    """The same ids on every machine. In the middle are the lowest, which mark documents."""
    length = min(length, model.config.context)
    ids = np.random.RandomState(0).randint(model.config.vocab_size, size=(rows, length), dtype="i8")
    marks = ids[:, length // 2 :][:, : min(3, model.config.vocab_size)]
    marks[:] = range(marks.shape[1])
    return torch.from_numpy(ids).to(device_of(model))


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether each row is the same, but for the rounding of fp32."""
    if ours.shape != theirs.shape:
        return False
    return bool(((ours - theirs).norm(dim=-1) <= TOLERANCE * theirs.norm(dim=-1)).all())


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Random numbers follow from `seed` in this block, and go on as before after it."""
    gpus = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed % 2**64)
        yield


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """In eval mode and full fp32, leaving no trace in the model or in torch's random numbers."""
    device, modes = device_of(model), {module: module.training for module in model.modules()}
    # On a GPU, matmuls and cuDNN each have a switch for TF32, whose error is about 1e-3.
    precision = torch.get_float32_matmul_precision()
    cudnn: Any = torch.backends.cudnn
    switches = {kind: kind.fp32_precision for kind in (cudnn.conv, cudnn.rnn)}
    # For mixed precision, accelerate replaces `forward` with one that turns autocast on.
    mixed = vars(model).pop("forward") if "_original_forward" in vars(model) else None
    try:
        torch.set_float32_matmul_precision("highest")
        for kind in switches:
            kind.fp32_precision = "ieee"
        model.eval()
        with torch.no_grad(), seeded(0, device), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for kind, value in switches.items():
            kind.fp32_precision = value
        for module, mode in modes.items():
            module.training = mode
        if mixed:
            model.forward = mixed


@contextmanager
def random_weights(model: nn.Module, gain: float = 1.0) -> Iterator[None]:
    """A new model's zeros and ones would hide parts of it, so these weights have neither."""
    noise = torch.from_numpy(np.random.RandomState(0).randn(20_011)).float()  # a prime length
    kept = {parameter: parameter.data for parameter in model.parameters()}
    try:
        for number, (parameter, data) in enumerate(kept.items()):
            tiles = noise.roll(97 * number).to(data).repeat(data.numel() // len(noise) + 1)
            values = tiles[: data.numel()].view(data.shape)
            if data.ndim > 1:
                parameter.data = values.mul_(data.shape[-1] ** -0.5)
            else:
                parameter.data = gain * (1.3 + 0.2 * values)
        yield
    finally:
        for parameter, data in kept.items():
            parameter.data = data


def _decodes_alike(model: Llama, length: int, fast: bool) -> bool:
    """Whether the last tokens of a text get the same logits through a cache as without one."""
    with probing(model), warnings.catch_warnings(action="ignore"):
        text = tokens(model, min(length, MAX_POSITIONS))
        first = max(1, text.shape[1] - 2)
        expected = model(text)[:, first - 1 :]
        try:
            cache = KVCache(model.config, 1, text.shape[1], text.device)
            found = [model(text[:, :first], cache=cache, last_only=True)[:, -1]]
            fast_step = one_token_step(model, cache) if fast else None
            for new in text[0, first:].view(-1, 1, 1):
                found.append(
                    fast_step(new).clone() if fast_step else model(new, cache=cache)[:, -1]
                )
        except Exception:  # An edit took away something that caching relies on.
            return False
    return close(torch.stack(found, 1), expected)


def suits_fast_decoder(model: Llama) -> bool:
    return is_unedited(model) and _decodes_alike(model, 3, fast=True)


def suits_cache(model: Llama, length: int) -> bool:
    """An edit that mixes positions outside attention needs state of its own in the cache."""
    if _decodes_alike(model, length, fast=False):
        return True
    note_once("this model gives other logits with a KVCache, so sampling goes without one")
    return False
