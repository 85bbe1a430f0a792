"""The learning-rate schedule, and Muon with AdamW as one optimizer. This file needs only torch."""

from collections import defaultdict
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


def schedule(step: int, settings: "Settings") -> float:
    """The share of the peak learning rate at a step, from 1 to `steps`: up, level, then down."""
    before, after = settings.share_done(step - 1), settings.share_done(step)  # from 0 to 1
    rising = after / settings.warmup if settings.warmup else 1.0
    falling = (1 - before) / settings.decay if settings.decay else 1.0
    return min(rising, 1.0, falling)


def default_lr(settings: "Settings") -> float:
    narrow = min(1.0, 144 / settings.dim)
    lr = 0.02 * narrow**0.5 if settings.optimizer == "muon" else 0.003 * narrow
    if settings.embed_init and not settings.init_from:  # It was fitted up to 6M parameters.
        if settings.optimizer == "adamw":
            lr = min(0.02, 2.1 / (settings.dim * settings.layers))
        lr *= min(1.0, 4 / settings.layers)
    return float(f"{lr / 5 if settings.init_from else lr:.2g}")


def make_optimizer(model: Any, settings: "Settings") -> torch.optim.Optimizer:
    """Muon for the matrices of `model.layers`, and AdamW for the rest, or else for everything."""
    # A Linear of model.py may stack several projections, and `parts` has the rows of each.
    parts = {
        module.weight: list(getattr(module, "parts", {"all": len(module.weight)}).values())
        for module in model.layers.modules()
        if isinstance(module, nn.Linear) or hasattr(module, "parts")
    }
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
            for weight, part in zip(parameter.split(sizes), direction.split(sizes), strict=True):
                by_shape[weight.shape].append((weight, part))
        for (rows, columns), pairs in by_shape.items():  # Equal shapes go as one batch.
            stacked = torch.stack([part for _, part in pairs])
            updates = orthogonalize(stacked.mT).mT if rows > columns else orthogonalize(stacked)
            scale = (max(rows, columns) / self.dim) ** 0.5  # the same RMS for every shape
            for (weight, _), update in zip(pairs, updates, strict=True):
                weight.add_(update, alpha=-lr * scale)


def pack_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> tuple[dict, dict]:
    """Any optimizer's state as named tensors, and the rest of it as JSON. It needs no pickles."""
    tensors, whole, names = {}, optimizer.state_dict(), _names(optimizer, model)

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.to("cpu", copy=True)
            return {"tensor": name}
        if isinstance(value, dict):
            return {key: pack(inner, f"{name}/{key}") for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [pack(inner, f"{name}/{i}") for i, inner in enumerate(value)]
        return value

    state = {names.get(i, i): pack(value, names.get(i, i)) for i, value in whole["state"].items()}
    rest = pack(whole | {"state": {}}, "") | {"state": state}
    return tensors, {"optimizer": type(optimizer).__name__, "state_dict": rest}


def unpack_state(
    optimizer: torch.optim.Optimizer, model: nn.Module, tensors: dict, rest: dict
) -> bool:
    """Restore what `pack_state` gave, unless it is another optimizer's."""

    def unpack(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"tensor"}:
            return tensors[value["tensor"]]
        if isinstance(value, dict):
            return {key: unpack(inner) for key, inner in value.items()}
        return [*map(unpack, value)] if isinstance(value, list) else value

    if rest.get("optimizer", "Muon") != type(optimizer).__name__:
        return False
    whole = unpack(rest["state_dict"]) if rest else optimizer.state_dict()
    for full_name, tensor in () if rest else tensors.items():  # Earlier runs have only tensors.
        name, key, *is_number = full_name.split("/")
        whole["state"].setdefault(name, {})[key] = tensor.tolist() if is_number else tensor
    numbers = {name: number for number, name in _names(optimizer, model).items()}
    whole["state"] = {numbers.get(name, name): value for name, value in whole["state"].items()}
    optimizer.load_state_dict(whole)
    return True


def _names(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[int, str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return dict(enumerate(names[p] for group in optimizer.param_groups for p in group["params"]))
