"""Muon and AdamW as one optimizer, and the learning-rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from configs.settings import OptimizationSettings, Settings
from model import Linear, Llama
from runtime.training.pacing import paced_schedule

# Each row (a, b, c) is the polynomial ax + bx³ + cx⁵ that is closest to 1, at its worst point, on
# the interval that the rows before leave of [0.01, 1]. Each interval is 2% wider, for rounding.
POLYNOMIALS = (
    (7.9425, -22.2875, 15.8240),
    (3.5875, -2.5845, 0.4893),
    (2.6604, -1.9134, 0.4194),
    (1.9501, -1.3062, 0.3620),
)


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each wide matrix in a batch close to 1 (Newton-Schulz)."""
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for i, (a, b, c) in enumerate(POLYNOMIALS):
        gram = x @ x.mT
        if i == 0:  # its norm bounds the largest singular value more tightly, which saves a round
            size = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            gram, x = gram / size, x * size.rsqrt()
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def default_lr(settings: Settings) -> float:
    narrow = min(1.0, 144 / settings.dim)
    lr = 0.02 * narrow**0.5 if settings.optimizer == "muon" else 0.003 * narrow
    if settings.embed_init and not settings.init_from:  # fitted with benchmarks/sizing.py
        if settings.optimizer == "adamw":
            lr = min(0.02, 2.1 / (settings.dim * settings.layers))
        lr *= min(1.0, 4 / settings.layers)
    return float(f"{lr / 5 if settings.init_from else lr:.2g}")


def schedule(step: int, settings: OptimizationSettings) -> float:
    """The share of the peak learning rate at a step, from 1 to `steps`: up, level, then down."""
    if settings.milestones:  # --minutes has stretched parts of it, to end on time.
        return paced_schedule(step, settings)
    rising = step / max(1, settings.warmup * settings.steps)
    falling = (settings.steps - step + 1) / max(1, settings.decay * settings.steps)
    return min(rising, 1.0, falling)


class Optimizer(torch.optim.AdamW):
    """AdamW that can leave the blocks' matrices to Muon. One object, so fp16 unscales once."""

    def __init__(self, model: Llama, settings: Settings):
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        parts: dict[Tensor, list[int]] = {}  # the blocks' matrices, and the rows of their parts
        for module in model.layers.modules():
            if isinstance(module, Linear) and module.weight in self.names:
                parts[module.weight] = list(module.parts.values())
            elif isinstance(module, nn.Linear) and module.weight in self.names:
                parts[module.weight] = [module.out_features]
        muon, decay = settings.optimizer == "muon", settings.weight_decay
        embeddings = [p for p in self.names if p.ndim > 1 and p not in parts]  # and other tables
        gains = [p for p in self.names if p.ndim < 2]
        ratio = 0.5 if muon else 1.0
        groups = [
            {"params": list(parts), "ratio": 1.0, "weight_decay": decay},
            {"params": embeddings, "ratio": ratio, "weight_decay": decay},
            {"params": gains, "ratio": ratio, "weight_decay": 0.0},
        ]
        super().__init__(groups, betas=(0.8, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # so the scaler skips all of an overflowed step
        self.muon_parts = parts if muon else {}
        self.momentum, self.dim = settings.momentum, model.config.dim
        self.muon_dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr * group["ratio"]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.muon_step(self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"])
        super().step()  # AdamW skips the parameters whose gradients Muon has taken.

    def muon_step(self, lr: float, weight_decay: float) -> None:
        """Step along Nesterov momentum made orthogonal, for each projection on its own."""
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for parameter, sizes in self.muon_parts.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:  # frozen, or not used in this step
                continue
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            momentum = self.state[parameter]["momentum"].lerp_(gradient, 1 - self.momentum)
            direction = gradient.lerp_(momentum, self.momentum).to(self.muon_dtype)
            parameter.mul_(1 - lr * weight_decay)
            for weight, part in zip(parameter.split(sizes), direction.split(sizes), strict=True):
                by_shape[weight.shape].append((weight, part))
        for (rows, columns), pairs in by_shape.items():  # equal shapes go as one batch
            stacked = torch.stack([part for _, part in pairs])
            updates = orthogonalize(stacked.mT).mT if rows > columns else orthogonalize(stacked)
            scale = (max(rows, columns) / self.dim) ** 0.5  # the same RMS for every shape
            for (weight, _), update in zip(pairs, updates, strict=True):
                weight.add_(update, alpha=-lr * scale)

    def named_state(self) -> dict[str, Tensor]:
        """A checkpoint holds only tensors, so a plain number is stored as one, and marked."""
        tensors = {}
        for parameter, state in self.state.items():
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    key, value = f"{key}/number", torch.from_numpy(np.array(value))
                tensors[f"{self.names[parameter]}/{key}"] = value
        return tensors

    def load_named_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        parameters = {name: parameter for parameter, name in self.names.items()}
        for full_name, tensor in tensors:
            name, key, *is_number = full_name.split("/")
            value = tensor.tolist() if is_number else tensor.to(parameters[name].device, copy=True)
            self.state[parameters[name]][key] = value
