"""The code that trains a run: its digest, and the copy of model.py and the diff that it keeps."""

import ast
import difflib
import hashlib
import inspect
import itertools
import os
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from data.files import write_whole
from data.messages import ROOT
from model import Llama

UNRECORDED = "unrecorded"  # the code of steps that an earlier release trained
REPORTING = {"analysis.watching", "analysis.review", "analysis.summary"}  # They decide no numbers.


@cache
def training_sources(root: Path = ROOT) -> dict[str, str]:
    """train.py and all that it imports from the clone or PYTHONPATH, libraries aside, by path.

    They are read once, since the user may go on editing while this process trains.
    """
    others = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    folders = [root, *(folder for folder in others if not any(folder.glob("*.dist-info")))]
    sources, waiting, seen = {}, ["train"], set(REPORTING)
    while waiting:
        name = waiting.pop().removeprefix("nanoglu.")
        if name in seen or name.rpartition(".")[0] in REPORTING:
            continue
        seen.add(name)
        waiting += filter(None, [name.rpartition(".")[0]])
        for file in (name.replace(".", "/") + end for end in (".py", "/__init__.py")):
            if path := next(
                (folder / file for folder in folders if (folder / file).is_file()), None
            ):
                sources[file] = path.read_text("utf-8-sig")
                for node in ast.walk(ast.parse(sources[file])):
                    if isinstance(node, ast.ImportFrom):
                        start = file.split("/")[: -node.level or 0] + [*filter(None, [node.module])]
                        waiting += (".".join([*start, alias.name]) for alias in node.names)
                    elif isinstance(node, ast.Import):
                        waiting += (alias.name for alias in node.names)
    if any(
        re.search(r"\b(importlib|__import__|runpy)\b", text)
        for name, text in sources.items()
        if name != "runtime/store/code.py"
    ):
        return _all_sources(root) | sources  # There is no telling what such code loads.
    return sources


def _all_sources(root: Path) -> dict[str, str]:
    sources = {}
    for folder, inner, names in os.walk(root):
        if {"pyvenv.cfg", "run.json", "config.json"} & set(names):  # an environment, or a run
            inner[:], names = [], []
        inner[:] = (name for name in inner if name[0] != "." and name not in ("build", "tests"))
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            sources[path.relative_to(root).as_posix()] = path.read_text("utf-8-sig", "replace")
    return sources


@cache
def digest(source: str) -> str:
    """Of some code, which its comments, docstrings and layout leave alone."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        tree = ast.Module([ast.Return(ast.Constant(source))], [])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                x for x in body if not (type(x) is ast.Expr and type(x.value) is ast.Constant)
            ]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]


def source_of(model_class: type[Llama]) -> str:
    """model.py, followed by the subclasses that lead to `model_class`."""
    parts = [training_sources()["model.py"]]
    for subclass in (c for c in reversed(model_class.__mro__) if c not in Llama.__mro__):
        text = f"class {subclass.__name__}: pass  # Python kept no source for it.\n"
        with suppress(OSError, TypeError):
            text = inspect.getsource(subclass)
        # A class from inside a function is indented, and needs a block around it to parse.
        parts.append(text if text[0].strip() else f"if True:\n{text}")
    return "\n\n".join(parts)


def training_digest(sources: dict[str, str]) -> str:
    parts = [f"{name} {digest(source)}" for name, source in sorted(sources.items())]
    return hashlib.sha256(str(parts).encode()).hexdigest()[:12]


@cache
def commit_and_diff() -> tuple[str | None, str]:
    """The commit that is checked out, and the patch from it to the code that is running."""

    def git(*words: str) -> str:
        done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True)
        return done.stdout.decode(errors="replace")

    with suppress(OSError, subprocess.CalledProcessError):
        if (ROOT / ".git").exists():
            ours = [name for name in training_sources() if (ROOT / name).is_file()]
            diff = git("diff-index", "--patch", "HEAD", "--", *ours)
            for name in sorted(training_sources().keys() - set(git("ls-files", "-z").split("\0"))):
                lines = [f"{line}\n" for line in training_sources()[name].splitlines()]
                diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
            return git("rev-parse", "HEAD").strip(), diff
    return None, ""


def keep(path: Path, content: str) -> None:
    """Other code that a resume brings goes beside the first, as model-2.py and so on."""
    for number in itertools.count(1):
        numbered = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
        if not numbered.exists():
            write_whole(numbered, content)
        if numbered.read_bytes() == content.encode():
            return
