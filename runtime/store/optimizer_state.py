"""Any optimizer's state as named tensors and JSON, so that saving it needs no pickles."""

from typing import Any

import torch
from torch import Tensor, nn


def pack_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> tuple[dict, dict]:
    """The state's tensors by name, and the rest of it."""
    tensors, whole, names = {}, optimizer.state_dict(), _names(optimizer, model)
    places: set[int] = set()

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            # A copy would add to the peak memory, but a file cannot hold one tensor twice.
            is_shared = value.untyped_storage().data_ptr() in places
            places.add(value.untyped_storage().data_ptr())
            tensors[name] = value.to("cpu", copy=is_shared)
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

    if rest["optimizer"] != type(optimizer).__name__:
        return False
    whole = optimizer.state_dict() | unpack(rest["state_dict"])
    numbers = {name: number for number, name in _names(optimizer, model).items()}
    whole["state"] = {numbers.get(name, name): value for name, value in whole["state"].items()}
    optimizer.load_state_dict(whole)
    return True


def _names(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[int, str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return dict(enumerate(names[p] for group in optimizer.param_groups for p in group["params"]))
