"""`import nanoglu`: `fit`, `load` and the model's classes, as docs/python.md describes them.

The project's files import each other plainly, as in `from model import Llama`. Where those names
lead to them, as in a clone, `nanoglu.model` is that same module. Anywhere else the names may be
the user's own, so the files are loaded under `nanoglu.`, with their imports redirected there.
"""

import builtins
import importlib
import importlib.util
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanoglu.api import FFNS, Llama, ModelConfig, UserError, Variant, fit, load

__all__ = ["FFNS", "Llama", "ModelConfig", "UserError", "Variant", "fit", "load"]

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE / "_source" if (_HERE / "_source").is_dir() else _HERE.parent  # installed, or a clone
_OURS = {"model", "train", "sample", "eval", "compare", "export"}
_OURS |= {"analysis", "configs", "data", "legacy", "runtime"}
__path__.append(str(_ROOT))


def __getattr__(name: str) -> Any:  # so that `nanoglu --help` does not wait for torch
    if name == "model":
        return importlib.import_module("nanoglu.model")
    if name not in __all__:
        raise AttributeError(f"module 'nanoglu' has no attribute {name!r}")
    return getattr(importlib.import_module("nanoglu.api"), name)


def __dir__() -> list[str]:
    return __all__


@cache
def _plain_names_are_ours() -> bool:
    origins = [getattr(importlib.util.find_spec(name), "origin", None) for name in _OURS]
    return all(path and _ROOT in Path(path).resolve().parents[:2] for path in origins)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    top = name.partition(".")[0]
    if level or top not in _OURS:
        return __import__(name, globals, locals, fromlist, level)
    module = __import__(f"nanoglu.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"nanoglu.{top}"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        plain = module.__name__.removeprefix("nanoglu.")
        if not _plain_names_are_ours():
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        elif plain != "api":
            sys.modules[module.__name__] = importlib.import_module(plain)
            return
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, top, *_ = *name.split("."), ""
        ours = package == "nanoglu" and top in {*_OURS, "api"}
        spec = PathFinder.find_spec(name, path) if ours else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
