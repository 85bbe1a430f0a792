"""The files of a folder, a glob or an archive, less those that are no part of its text."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePath
from typing import TypeVar

from common.files import BEST, BOARD, CONFIG, LAST, LOCK, LOG, PLOT, RECORD, SAMPLES, cache_folder
from data.readers.kinds import OURS, TABLES, kind_of
from data.text import Missing

# The files of a run or a comparison, and the sets of them by which its folder is known.
WRITTEN = re.compile(
    "|".join(map(re.escape, [CONFIG, RECORD, LOG, BOARD, PLOT, BEST, LAST, SAMPLES]))
    + r"|model(-\d+)?\.py|code(-\d+)?\.diff|step-\d+|best-(damaged|undone)|parents\.sketch"
    + r"|(plan|origin)\.json|results(-.+)?\.json|report(-.+)?\.md|loss-.+\.png|code-in-memory\.txt"
)
SIGNS = (
    {RECORD, CONFIG},
    {RECORD, LOCK},
    {"plan.json", LOCK},
    {"report.md", "results.json", PLOT},
    {"config.json", "model.safetensors"},
)
PROJECT_FILE = re.compile(r"(package|composer|manifest|([jt]s)?config)([.-].*)?\.json", re.I)
SPLIT = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval)(?![a-z])")
PathT = TypeVar("PathT", bound=PurePath)


def is_output(names: Collection[str]) -> bool:
    """Whether a folder with these files is a run, a comparison or a checkpoint."""
    return any(all(name in names for name in sign) for sign in SIGNS)


def why_unwanted(name: str, beside: Collection[str], inside: Collection[str]) -> str:
    """Why an entry of a folder or an archive is none of its text, given the names around it."""
    if name.startswith(".") or name == "__MACOSX":
        return "hidden"
    if is_output(inside) or (WRITTEN.fullmatch(name) and is_output(beside)):
        return OURS
    if "state.json" in beside and "dataset_info.json" in beside:
        return "" if re.fullmatch(r"(?!cache-).*\.arrow", name) else "not a saved dataset's rows"
    if "dataset_dict.json" in beside and (name == "dataset_dict.json" or "train" in beside):
        return "" if name == "train" else "not the train split"
    return ""


def matches(name: str) -> list[Path]:
    """What a wildcard finds inside a run is left out, unless the pattern names that run."""
    if os.path.exists(name):
        return [Path(name)]
    if not (found := [Path(match) for match in sorted(glob.glob(name, recursive=True))]):
        raise Missing(f"{name}: no such file or folder")
    folders = {up for path in found for up in (path, *path.parents) if up.is_dir()}
    named = Path(re.split(r"[*?[]", name)[0] + "x").parents
    runs = {folder for folder in folders - set(named) if is_output(os.listdir(folder))}
    return [path for path in found if runs.isdisjoint([path, *path.parents])]


def walk(path: Path, leave_out: Callable[[str, str], object]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    names = set(os.listdir(path))
    for child in sorted(path / name for name in names):
        opens = child.is_dir() and not child.name.startswith(".")
        if reason := why_unwanted(child.name, names, os.listdir(child) if opens else ()):
            leave_out(child.name, reason)
        elif opens and child.resolve() == cache_folder().resolve():
            leave_out(child.name, OURS)
        elif child.is_symlink() and path.resolve().is_relative_to(child.resolve()):
            leave_out(child.name, "a link to a folder that holds it")
        else:
            yield from walk(child, leave_out)


def test_splits(paths: list[PathT]) -> set[PathT]:
    """The files that are named as a test or a validation split, unless those are all.

    Such a file has that word for its whole name, as test.jsonl, or has a twin with `train` in
    that place, as wiki.valid.txt and test/a.txt may have. So test_model.py is none.
    """

    def shape(path: PurePath) -> str:
        return re.sub(r"\d+", "0", str(path).lower().replace("training", "train"))

    shapes, found = set(map(shape, paths)), set()
    for path in paths:
        name, words = shape(path), SPLIT.finditer(shape(path))
        twins = (name[: word.start()] + "train" + name[word.end() :] for word in words)
        is_named = SPLIT.fullmatch(path.name.partition(".")[0].lower())
        is_data = kind_of(path.name)[0] in TABLES | {".txt"}
        has_twin = not shapes.isdisjoint(twins) and path.suffix not in (".py", ".ipynb", ".sh")
        if (is_named and is_data) or has_twin:
            found.add(path)
    return found if len(found) < len(paths) else set()
