"""Whether the code in this process is still that of its files. A Python program may change it."""

import re
import sys
from types import FunctionType, ModuleType
from typing import Any

from model import FFNS, Llama
from runtime.store import provenance

ADDRESS = " at 0x[0-9a-fA-F]+"


def is_as_in_files(model: type[Llama], ffn: str) -> bool:
    """Each file that trains is run afresh, and what it defines is set beside what is in use."""
    if model is not Llama:
        return False
    prefix = Llama.__module__.removesuffix("model")  # An installed copy has one.
    for file, source in provenance.training_sources().items():
        name = prefix + file.removesuffix(".py").replace("/", ".")
        if name not in sys.modules:
            continue
        fresh: dict[str, Any] = {"__name__": name, "__file__": sys.modules[name].__file__}
        exec(compile(source, file, "exec"), fresh)
        ours = dict(vars(sys.modules[name]))
        if "FFNS" in fresh and fresh["FFNS"] is not FFNS:  # Only the row in use counts.
            fresh["FFNS"], ours["FFNS"] = fresh["FFNS"].get(ffn), ours["FFNS"].get(ffn)
        if not all(_same(ours.get(n), value) for n, value in fresh.items() if n[:2] != "__"):
            return False
    return True


def _without_torchs_wrappers(value: Any) -> Any:
    """torch wraps an optimizer's `step` when it is first used."""
    while isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        if not value.__globals__["__name__"].startswith("torch."):
            break
        value = value.__wrapped__
    return value


def _same(ours: Any, fresh: Any) -> bool:
    ours, fresh = _without_torchs_wrappers(ours), _without_torchs_wrappers(fresh)
    if ours is fresh:
        return True
    if type(ours).__name__ != type(fresh).__name__:
        return False
    if isinstance(fresh, type):
        # Only what the class's own text defines. A library adds more as a class is used.
        names = [n for n in vars(fresh) if n[:2] != "__" or callable(getattr(fresh, n, None))]
        added = [n for n in vars(ours) if n not in vars(fresh) and callable(getattr(ours, n))]
        return not added and all(_same(vars(ours).get(n), vars(fresh)[n]) for n in names)
    if isinstance(fresh, FunctionType) and ours.__code__ != fresh.__code__:
        return False
    for inner in "__wrapped__", "fget", "func":  # as under a decorator
        if hasattr(fresh, inner) and not isinstance(fresh, ModuleType):
            return _same(getattr(ours, inner, None), getattr(fresh, inner))
    if isinstance(fresh, FunctionType):
        return _same(ours.__defaults__, fresh.__defaults__)
    if isinstance(fresh, dict):  # One that starts empty holds a process's state, and no code.
        return not fresh or _same([*ours.items()], [*fresh.items()])
    if isinstance(fresh, list | tuple):
        return len(ours) == len(fresh) and all(map(_same, ours, fresh))
    if isinstance(fresh, set):
        return ours == fresh
    return re.sub(ADDRESS, "", repr(ours)) == re.sub(ADDRESS, "", repr(fresh))
