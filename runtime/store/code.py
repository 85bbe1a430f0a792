"""A run's code: digests of its code, its commit, and a copy of model.py."""

import ast
import hashlib
import inspect
import itertools
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from data.files import write_whole
from data.layout import CODE
from model import Llama
from runtime.command import ROOT
from runtime.fast import edits

STOCK = "stock"  # It is also the version of runs and comparisons that record none.
UNRECORDED = "unrecorded"  # the code of steps that an earlier release trained
# Training imports these, but they decide no numbers.
REPORTING = {"analysis.summary", "analysis.endings", "analysis.metrics", "analysis.review"}
REPORTING |= {"sample", "legacy"}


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


def _imported(path: str, source: str) -> Iterator[list[str]]:
    """The parts of each name that a file may import, wherever in the file it does."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.split("/")[: -node.level] if node.level else []
            package += node.module.split(".") if node.module else []
            yield from ([*package, alias.name] for alias in node.names)


@cache
def training_sources(root: Path) -> dict[str, str]:
    """train.py, and all that it imports from the checkout or PYTHONPATH, by relative path.

    They are read once, since the user may go on editing while this process trains.
    """
    folders = [root, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    sources: dict[str, str] = {}
    seen: set[str] = set()
    waiting = [["train"]]
    while waiting:
        parts = waiting.pop()
        if {parts[0], ".".join(parts[:2])} & REPORTING:
            continue
        stems = ("/".join(parts[:n]) for n in range(1, len(parts) + 1))
        for name in {stem + end for stem in stems for end in (".py", "/__init__.py")} - seen:
            seen.add(name)
            if path := next((f / name for f in folders if (f / name).is_file()), None):
                sources[name] = path.read_text("utf-8-sig")
                waiting += _imported(name, sources[name])
    return sources


def training_digest(root: Path = ROOT, under: str = "") -> str:
    """Like `version_of`, but of all the code that decides a run's numbers."""
    files = sorted(item for item in training_sources(root).items() if item[0].startswith(under))
    parts = [f"{name} {edits.digest(source)}" for name, source in files]
    return hashlib.sha256(str(parts).encode()).hexdigest()[:12]


@cache
def commit() -> str | None:
    """The one that is checked out. The digests tell whether the code was edited since."""
    with suppress(OSError, subprocess.CalledProcessError):
        if (ROOT / ".git").exists():
            command = ["git", "rev-parse", "HEAD"]
            return subprocess.check_output(
                command, cwd=ROOT, text=True, stderr=subprocess.PIPE
            ).strip()
    return None
