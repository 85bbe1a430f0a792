"""The learning-rate schedule, and Muon with AdamW as one optimizer. This file needs only torch."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from configs.settings import Settings

# Each row (a, b, c) is the polynomial ax + bx³ + cx⁵ that is closest to 1, at its worst point, on
# the interval that the rows before leave of [0.01, 1]. Each interval is 2% wider, for rounding.
POLYNOMIALS = (
    (7.9425, -22.2875, 15.8240),
    (3.5875, -2.5845, 0.4893),
    (2.6604, -1.9134, 0.4194),
    (1.9501, -1.3062, 0.3620),
)


@dataclass
class Timetable:
    """What `schedule` needs of the settings. A run has its own, since --minutes moves its end."""

    steps: int
    warmup: float
    decay: float
    milestones: tuple[int, ...] = ()  # the steps at which equal parts of the schedule end


def schedule(step: int, plan: "Settings | Timetable") -> float:
    """The share of the peak learning rate at a step, from 1 to `steps`: up, level, then down."""
    rising = _share_done(step, plan) / plan.warmup if plan.warmup else 1.0
    falling = (1 - _share_done(step - 1, plan)) / plan.decay if plan.decay else 1.0
    return min(rising, 1.0, falling)


def _share_done(step: int, plan: "Settings | Timetable") -> float:
    """How far a run is after a step, from 0 to 1. Without milestones it is step / steps."""
    ends = [0, *(plan.milestones or [plan.steps])]
    stretched = step * ends[-1] / plan.steps  # A resume may have raised --steps.
    if stretched >= ends[-1]:
        return 1.0
    part, each = bisect_right(ends, stretched) - 1, 1 / (len(ends) - 1)
    return each / (ends[part + 1] - ends[part]) * (stretched - ends[part]) + part * each


def default_lr(settings: "Settings") -> float:
    narrow = min(1.0, 144 / settings.dim)
    lr = 0.02 * narrow**0.5 if settings.optimizer == "muon" else 0.003 * narrow
    if settings.embed_init and not settings.init_from:  # It was fitted up to 6M parameters.
        if settings.optimizer == "adamw":
            lr = min(0.02, 2.1 / (settings.dim * settings.layers))
        lr *= min(1.0, 4 / settings.layers)
    return float(f"{lr / 5 if settings.init_from else lr:.2g}")


def block_matrices(model: Any) -> dict[Tensor, list[int]]:
    """The weight matrices in the blocks, however they are held, with the rows of their parts.

    A stack of matrices, as a mixture of experts has, counts too. A table that is only looked up
    does not, and nor does a convolution's kernel.
    """
    found = {}
    for module in model.layers.modules():
        if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if name == "weight" and hasattr(module, "parts"):  # A Linear stacks its projections.
                found[weight] = list(module.parts.values())
            elif name == "weight" and isinstance(module, nn.Linear):
                found[weight] = [len(weight)]
            elif weight.ndim > 1 and min(weight.shape[-2:]) > 1:
                found[weight] = [weight.shape[-2]]
    return found


def who_trains(optimizer: torch.optim.Optimizer, parameter: Tensor) -> str:
    """The name of the rule by which an optimizer updates a parameter."""
    held = any(parameter is p for group in optimizer.param_groups for p in group["params"])
    if not held or not parameter.requires_grad:
        return "nothing"
    if isinstance(optimizer, Muon):
        return "muon" if parameter in optimizer.parts else "adamw"
    return type(optimizer).__name__


def name_of(optimizer: torch.optim.Optimizer) -> str:
    if isinstance(optimizer, Muon):
        return "muon" if optimizer.parts else "adamw"
    return type(optimizer).__name__


def make_optimizer(model: Any, settings: "Settings") -> torch.optim.Optimizer:
    """Muon for the matrices of `model.layers`, and AdamW for the rest, or else for everything."""
    parts = block_matrices(model)
    matrices = [p for p in model.parameters() if p in parts]
    embeddings = [p for p in model.parameters() if p.ndim > 1 and p not in parts]
    gains = [p for p in model.parameters() if p.ndim < 2]
    muon, lr = settings.optimizer == "muon", settings.lr or default_lr(settings)
    share = 0.5 if muon else 1.0
    embed_share = share if settings.embed_lr_share is None else settings.embed_lr_share
    groups = [
        {"params": matrices, "lr": lr, "weight_decay": settings.weight_decay},
        {"params": embeddings, "lr": lr * embed_share, "weight_decay": settings.weight_decay},
        {"params": gains, "lr": lr * share, "weight_decay": 0.0},
    ]
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    return Muon(
        groups, {p: parts[p] for p in matrices if muon}, settings.momentum, settings.dim, dtype
    )


def take_new_settings(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> None:
    """For a branch, once the trunk's state is loaded. `groups` are as they were before that."""
    for group, own in zip(optimizer.param_groups, groups, strict=True):
        group.update({name: own[name] for name in ("weight_decay", "momentum") if name in own})
    if isinstance(optimizer, Muon):  # A matrix that changes its optimizer starts a new state.
        for parameter, state in optimizer.state.items():
            if ("momentum" in state) != (parameter in optimizer.parts):
                state.clear()


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each wide matrix in a batch close to 1 (Newton-Schulz)."""
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for i, (a, b, c) in enumerate(POLYNOMIALS):
        gram = x @ x.mT
        if i == 0:  # Its norm bounds the largest singular value more tightly, which saves a round.
            size = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            gram, x = gram / size, x * size.rsqrt()
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _matrices(weight: Tensor, sizes: list[int]) -> list[Tensor]:
    """Views of each projection of a weight, or of each matrix in a stack of them."""
    if weight.ndim == 2:
        return list(weight.split(sizes))
    return [matrix for inner in weight for matrix in _matrices(inner, sizes)]


class Muon(torch.optim.AdamW):
    """Muon for the matrices in `parts`, which are the first group, and AdamW for all else.

    They are one object, because fp16's loss scaling must unscale a step's gradients only once.
    """

    def __init__(
        self, groups: Any, parts: dict[Tensor, list[int]], momentum: float, dim: int, dtype: Any
    ):
        super().__init__(groups, betas=(0.8, 0.99), fused=True)
        self.parts, self.momentum, self.dim, self.dtype = parts, momentum, dim, dtype
        self._step_supports_amp_scaling = False  # So the scaler skips all of an overflowed step.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading a state dict ends here, where AdamW would ask Muon's state for a `step`."""
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.muon_step(self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"])
        super().step()  # AdamW skips the parameters whose gradients Muon has taken.

    def muon_step(self, lr: float, weight_decay: float) -> None:
        """Step along Nesterov momentum made orthogonal, for each projection on its own."""
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for parameter, sizes in self.parts.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:  # It is frozen, or was not used in this step.
                continue
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            momentum = self.state[parameter]["momentum"].lerp_(gradient, 1 - self.momentum)
            direction = gradient.lerp_(momentum, self.momentum).to(self.dtype)
            parameter.mul_(1 - lr * weight_decay)
            pairs = zip(_matrices(parameter, sizes), _matrices(direction, sizes), strict=True)
            for weight, part in pairs:
                by_shape[weight.shape].append((weight, part))
        for (rows, columns), alike in by_shape.items():  # Equal shapes go as one batch.
            stacked = torch.stack([part for _, part in alike])
            updates = orthogonalize(stacked.mT).mT if rows > columns else orthogonalize(stacked)
            scale = (max(rows, columns) / self.dim) ** 0.5  # the same RMS for every shape
            for (weight, _), update in zip(alike, updates, strict=True):
                weight.add_(update, alpha=-lr * scale)
