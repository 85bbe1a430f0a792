"""Finding out what a model computes, by running it on made-up tokens and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from model import Llama

MAX_POSITIONS = 2304  # far enough to meet an attention window of 2,048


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
    return bool(((ours - theirs).norm(dim=-1) <= 2e-4 * theirs.norm(dim=-1)).all())


@contextmanager
def probing(model: nn.Module, training: bool = False) -> Iterator[None]:
    """In full fp32, and leaving no trace in the model or in torch's random numbers."""
    modes = {module: module.training for module in model.modules()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers() if training}
    precision = torch.get_float32_matmul_precision()
    mixed = vars(model).pop("forward") if "_original_forward" in vars(model) else None  # accelerate
    with (
        torch.no_grad(),
        torch.random.fork_rng([]),
        torch.autocast(device_of(model).type, enabled=False),
    ):
        try:
            torch.default_generator.manual_seed(0)
            torch.set_float32_matmul_precision("highest")
            model.train(training)
            yield
        finally:
            torch.set_float32_matmul_precision(precision)
            for module, mode in modes.items():
                module.training = mode
            for buffer, value in buffers.items():
                buffer.copy_(value)
            if mixed:
                model.forward = mixed


@contextmanager
def scrambled(model: nn.Module, gain: float = 1.0) -> Iterator[None]:
    """With weights that hide no part of the model, as the zeros and ones of a new one do."""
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


def narrow_twin(model: Llama) -> Llama:
    """The same code, depth and context, so thin that a long text costs next to nothing."""
    shape = {"vocab_size": 64, "dim": 16, "heads": 2, "kv_heads": 1, "ffn_dim": 32}
    return type(model)(replace(model.config, **shape), None)  # type: ignore[arg-type]
