"""Run the model's own forward pass, and hand the torch calls that it makes to quicker kernels."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from data.messages import note
from model import Llama
from runtime import _probes
from runtime.fast._kernels import IGNORED, OutputLoss, attention

PLAIN_LOSS = {"ignore_index": IGNORED, "reduction": "mean", "label_smoothing": 0}


@dataclass
class Logits:
    """x @ weight.T, left for the loss to compute. It is no tensor, so any other use of it fails."""

    x: Tensor
    weight: Tensor

    def flatten(self, start_dim: int, end_dim: int) -> "Logits":
        return Logits(self.x.flatten(start_dim, end_dim), self.weight)

    def float(self) -> "Logits":
        return self


class Shortcuts(TorchFunctionMode):
    def __init__(self, head: Tensor | None = None):
        super().__init__()
        self.head = head  # the output layer's weight, if its product can wait for the loss

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return attention(*args, **kwargs)
        if self.head is not None:
            given = {name: value for name, value in kwargs.items() if value is not None}
            if func is F.linear and len(args) == 2 and args[1] is self.head and not given:
                return Logits(*args)
            if func is F.cross_entropy and isinstance(args[0], Logits) and given == PLAIN_LOSS:
                return OutputLoss.apply(args[0].x, self.head, args[1])
        return func(*args, **kwargs)


def for_attention(device: torch.device) -> AbstractContextManager:
    """Inside autocast, if that is used. Nothing comes between torch and its good kernels."""
    kind = device.type
    bf16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
    return Shortcuts() if needs_attention(kind, bf16) else nullcontext()


def needs_attention(device: str, bf16: bool) -> bool:
    if device != "cuda":
        return bf16 and device == "cpu"
    # Of CUDA's quick kernels only flash attention takes grouped heads. Windows builds lack it.
    flash = torch.backends.cuda.is_flash_attention_available()
    return not (bf16 and flash and torch.cuda.get_device_capability() >= (8, 0))


def for_training(
    model: Llama, precision: str, compiled: bool, quietly: bool = False
) -> AbstractContextManager:
    device = _probes.device_of(model).type
    if device == "cpu" and not compiled:
        tokens = _probes.tokens(model, 4)
        with _probes.probing(model, training=True), _probes.scrambled(model):
            try:
                with torch.random.fork_rng([]):  # the same dropout both times
                    plain = model(tokens, tokens.flip(1))
                with Shortcuts(model.head.weight) as shortcuts:
                    if _probes.close(model(tokens, tokens.flip(1)), plain):
                        return shortcuts
            except Exception:  # whatever an edit does with the logits
                pass
        if not quietly:
            note("model.py has a loss of its own, so the loss takes the plain path")
    return Shortcuts() if needs_attention(device, precision == "bf16") else nullcontext()
