"""`import nanoglu`: `fit`, `load`, `compare` and the model. See docs/python.md."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanoglu.api import FFNS, Llama, ModelConfig, UserError, Variant, compare, fit, load

__all__ = ["FFNS", "Llama", "ModelConfig", "UserError", "Variant", "compare", "fit", "load"]

# setup.py puts the project's files inside this folder. In a clone they stand beside it.
CLONE = (
    None if Path(__file__).with_name("model.py").exists() else Path(__file__).resolve().parents[1]
)


def __getattr__(name: str) -> Any:  # So an installed `nanoglu --help` does not wait for torch.
    if name == "model":
        return importlib.import_module("nanoglu.model")
    if name not in __all__:
        raise AttributeError(f"module 'nanoglu' has no attribute {name!r}")
    return getattr(importlib.import_module("nanoglu.api"), name)


def __dir__() -> list[str]:
    return __all__


def _use_clone(root: Path) -> None:
    """Import the clone's files under their plain names, and offer them under `nanoglu.` too."""
    sys.path.append(str(root))
    for name in "model", "train", "sample", "analysis", "common", "configs", "data", "runtime":
        origin = getattr(importlib.util.find_spec(name), "origin", None)
        if origin and root not in Path(origin).resolve().parents[:2]:
            raise ImportError(
                f"{origin} hides {name} of the nanoglu in {root}; rename it, or install nanoglu "
                "without --editable"
            )
    for name in "train", "sample":
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("model", "train", "sample", "data", "runtime"):
            sys.modules[f"nanoglu.{name}"] = module
            if "." not in name:
                globals()[name] = module


if CLONE:
    _use_clone(CLONE)
