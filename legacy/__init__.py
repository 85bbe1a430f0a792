"""What programs written for earlier releases still import. New code has no need to read it.

The table below is the one list of moved names. `wrappers.py` has the functions that only those
programs call, and `run.py` their attributes of a run. `plans.py` and `conversations.py` keep what
earlier releases stored working.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# "module" or "module:name", and where it is now. A name is listed under its module's new place.
MOVED = {
    "analysis.logs": "runtime.store.logs",
    "data.sources": "data.readers.sources",
    "data.tables": "data.readers.tables",
    "runtime.checkpoint": "runtime.store.checkpoint",
    "runtime.decoding": "runtime.fast.decoding",
    "runtime.evaluation": "runtime.training.evaluation",
    "runtime.metrics": "analysis.metrics",
    "runtime.optimizer": "runtime.training.optimizer",
    "runtime.options": "runtime.store.options",
    "runtime.record": "runtime.store.record",
    "runtime.run": "runtime.store.run",
    "runtime.store.metrics": "analysis.metrics",
    "runtime.summary": "analysis.summary",
    "runtime.training.options": "runtime.store.options",
    "runtime.training.summary": "analysis.summary",
    "analysis.comparison:fairness_warnings": "legacy.wrappers",
    "compare:MAX_VARIANTS": "analysis.variants",
    "compare:choices": "legacy.wrappers",
    "compare:describe_plan": "legacy.wrappers",
    "compare:folder_names": "analysis.planning",
    "compare:plan_variants": "legacy.wrappers",
    "compare:read_options": "runtime.store.options",
    "compare:read_run_settings": "runtime.store.options",
    "configs.flags:parse_train_flags": "legacy.wrappers",
    "data.corpus:CACHE_VERSION": "data.cache",
    "data.corpus:stamp": "data.cache",
    "data.corpus:wait_for": "data.cache",
    "data.readers.sources:NOT_LIBRARY": "data.readers.finding",
    "data.readers.sources:absolute": "data.readers.finding",
    "data.readers.sources:find": "data.readers.finding",
    "data.readers.sources:is_binary": "legacy.wrappers",
    "data.readers.sources:is_dataset": "data.readers.finding",
    "data.readers.sources:is_hub_name": "data.readers.finding",
    "data.readers.sources:local_files": "data.readers.finding",
    "data.readers.sources:read_parquet": "legacy.wrappers",
    "data.readers.sources:standard_library": "data.readers.finding",
    "data.readers.sources:walk": "data.readers.finding",
    "data.readers.tables:NUMBER": "data.readers.guesses",
    "data.readers.tables:choose_column": "data.readers.columns",
    "data.readers.tables:column_texts": "data.readers.columns",
    "data.readers.tables:holds_text": "data.readers.guesses",
    "data.readers.tables:same_name": "data.readers.guesses",
    "model:OutputLoss": "runtime.fast.loss",
    "model:attend_by_matmuls": "runtime.fast.attention",
    "runtime.generation:draw": "sample:sample_token",
    "runtime.generation:generate": "legacy.wrappers",
    "runtime.generation:print_samples": "sample",
    "runtime.generation:stream": "sample",
    "runtime.store.checkpoint:read_facts": "runtime.store.tensors:read_metadata",
    "runtime.store.checkpoint:read_tensors": "runtime.store.tensors",
    "runtime.store.checkpoint:save": "legacy.wrappers",
    "runtime.store.checkpoint:write_tensors": "legacy.wrappers",
    "runtime.store.options:resumed": "legacy.wrappers",
    "runtime.store.run:RUN_FILES": "runtime.store.folders",
    "runtime.store.run:locked": "runtime.store.folders",
    "runtime.store.run:new_folder": "runtime.store.folders",
}
# Installed, the modules are called nanoglu.data and so on, and a plain `data` is not ours.
_PREFIX = __name__.removesuffix("legacy")


def _load(module: str) -> ModuleType:
    return __import__(module, fromlist=["*"])  # As an import statement, which an install redirects.


def old_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` for a module that some names have left."""
    rows = (old.partition(":") for old in MOVED)
    names = [name for home, _, name in rows if name and home == module.removeprefix(_PREFIX)]

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [*(n for n in vars(sys.modules[module]) if not n.startswith("_")), *names]
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = MOVED[f"{module.removeprefix(_PREFIX)}:{name}"].partition(":")
        return getattr(_load(home), new_name or name)

    return find


class _MovedModules(importlib.abc.Loader):
    """Python asks this last, for a module that it cannot find. The old name gets the new module."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix("nanoglu.") in MOVED
        return importlib.machinery.ModuleSpec(name, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _load(MOVED[module.__name__.removeprefix("nanoglu.")])


sys.meta_path.append(_MovedModules())
