"""The model's code: telling one version from another, and a run's copy of it."""

import inspect
import itertools
from contextlib import suppress
from pathlib import Path

from data.files import write_whole
from data.layout import CODE
from model import Llama
from runtime.fast import edits

STOCK = "stock"  # It is also the version of runs and comparisons that record none.


def source_of(model_class: type[Llama]) -> str:
    """model.py, followed by the subclasses that lead to `model_class`."""
    parts = [edits.SOURCE]
    for subclass in (c for c in reversed(model_class.__mro__) if c not in Llama.__mro__):
        text = f"class {subclass.__name__}: ...  # Python kept no source for it\n"
        with suppress(OSError, TypeError):
            text = inspect.getsource(subclass)
        # A class from inside a function is indented, and needs a block around it to parse.
        parts.append(text if text[0].strip() else f"if True:\n{text}")
    return "\n\n".join(parts)


def version_of(model_class: type[Llama] = Llama) -> str:
    """A digest of the code, which its comments, docstrings and layout leave alone."""
    digest = edits.digest(source_of(model_class))
    return STOCK if digest == edits.STOCK_DIGEST else digest


def keep_copy(run: Path, model_class: type[Llama]) -> None:
    """For people to read. Code that a resume brings goes beside it, as model-2.py and so on."""
    source = source_of(model_class).encode()
    for number in itertools.count(1):
        path = run / (CODE if number == 1 else CODE.replace(".", f"-{number}."))
        if not path.exists():
            write_whole(path, source)
        if path.read_bytes() == source:
            return
