"""A quick start for the commands: `--help` at once, and imports without garbage collection."""

import atexit
import gc
import importlib
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

SLOW = {"torch", "numpy", "scipy", "safetensors", "sentencepiece", "matplotlib", "filelock"}
_paused = False


class StandIn(ModuleType):
    """For a slow library, and for anything in it that a file meets while it is imported."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self

    __or__ = __ror__ = __getitem__ = __mul__ = __add__ = __call__
    __iter__ = None  # or Python would loop over __getitem__ for ever

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (object,)


class Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in SLOW else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def answer_help(script: str) -> None:
    """Exit with a command's help if that is all that is asked. If an edit needs more, return.

    The flags come from model.py, but listing them needs none of its libraries.
    """
    if sys.argv[1:] in (["-h"], ["--help"]) and "torch" not in sys.modules:
        loaded, finder = set(sys.modules), Finder()
        sys.meta_path.insert(0, finder)
        with suppress(Exception):
            importlib.import_module(Path(script).stem).main(sys.argv[1:])
        sys.meta_path.remove(finder)
        for name in sys.modules.keys() - loaded:
            del sys.modules[name]


def start_quickly(script: str) -> None:
    """Torch's imports make many objects and no garbage, and searching them for it takes seconds."""
    global _paused
    answer_help(script)
    _paused = gc.isenabled()
    gc.disable()


def imports_done() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # or the exit would search what was imported since
