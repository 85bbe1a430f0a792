"""What the commands share: the machine and its processes here, and a folder for each other job."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

# The folder of each module that can also be imported from here, as in `import runtime.checkpoint`.
_FORWARDED = {
    **dict.fromkeys(["checkpoint", "metrics", "record", "run"], "store"),
    **dict.fromkeys(["evaluation", "optimizer", "options", "summary"], "training"),
    "decoding": "fast",
}


class _Forwarder(importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, module = name.rpartition(".")
        forwarded = package == __name__ and module in _FORWARDED
        return importlib.machinery.ModuleSpec(name, self) if forwarded else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.rpartition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(
            f"{__name__}.{_FORWARDED[name]}.{name}"
        )


sys.meta_path.append(_Forwarder())
