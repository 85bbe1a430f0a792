"""What `--data` names: files in a fixed order, URLs and datasets."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from data.files import (
    BEST,
    BOARD,
    CONFIG,
    LAST,
    LOCK,
    LOG,
    PLOT,
    RECORD,
    SAMPLES,
    absolute,
    cache_folder,
    is_hub_name,
    is_url,
)
from data.messages import UserError
from data.readers import kinds
from data.readers.reading import Reading
from data.text import Missing, Source

HIDDEN, OURS = "hidden", "written by nanoglu"
# The files of a run or a comparison, and the sets of them by which its folder is known.
WRITTEN = re.compile(
    "|".join(map(re.escape, [CONFIG, RECORD, LOG, BOARD, PLOT, BEST, LAST, SAMPLES]))
    + r"|model(-\d+)?\.py|code(-\d+)?\.diff|step-\d+|best-damaged"
    + r"|(plan|origin|results)\.json|report\.md"
)
_SIGNS = (
    (RECORD, CONFIG),
    (RECORD, LOCK),
    ("plan.json", LOCK),
    ("report.md", "results.json", PLOT),
    ("config.json", "model.safetensors"),
)


def is_output(names: Collection[str]) -> bool:
    """Whether a folder with these files is a run, a comparison or a checkpoint."""
    return any(all(name in names for name in sign) for sign in _SIGNS)


class Loose(type(Path())):  # type: ignore[misc]
    """A table's file among source code or notes, which may as well be plain text."""

    is_loose = True


def is_dataset(name: str) -> bool:
    return name.startswith("hf:") or is_hub_name(name)


def dataset_parts(name: str) -> tuple[str, str, str]:
    """path[:config[:split]], where a drive letter and a split's slice have colons of their own."""
    found = re.fullmatch(
        r"((?:[A-Za-z]:(?=[\\/]))?[^:]*):?([^:]*):?(.*)", name.removeprefix("hf:"), re.S
    )
    assert found
    return found[1], found[2], found[3]


def find(
    names: Iterable[str], encoding: str, reading: Reading | None = None
) -> tuple[list[Source], list[Path]]:
    """The sources in a fixed order, and what was left out of folders."""
    reading = reading or Reading()
    sources: list[Source] = []
    left_out: list[Path] = []
    for name in map(_saved_split, map(absolute, names)):
        if is_url(name) or is_dataset(name):
            sources.append(name)
        elif os.path.isfile(name):
            sources.append(Path(name))
        else:
            found = [f for path in _matches(name) for f in walk(path, encoding, left_out, reading)]
            if not found:
                raise UserError("; ".join([f"{name} holds no text files", *reading.take_notes()]))
            plain = kinds.is_mostly_plain((f.name, f.stat().st_size) for f in found)
            sources += (Loose(f) if kinds.is_loose(f.name, plain) else f for f in found)
    return list(dict.fromkeys(sources)), list(dict.fromkeys(left_out))


def _saved_split(name: str) -> str:
    """hf:FOLDER::SPLIT as a plain folder, if `save_to_disk` wrote it."""
    path, _, split = dataset_parts(name)
    for folder in Path(path, split or "train"), Path(path):
        if name.startswith("hf:") and (folder / "state.json").is_file():
            return str(folder)
    return name


def _matches(name: str) -> list[Path]:
    if os.path.isdir(name):
        return [Path(name)]
    matches = [Path(match) for match in sorted(glob.glob(name, recursive=True))]
    if not matches:
        raise Missing(f"{name}: no such file or folder")
    # What a wildcard finds inside a run is left out, unless the pattern names that run.
    folders = {up for path in matches for up in (path, *path.parents) if up.is_dir()}
    named = {Path(re.split(r"[*?[]", name)[0] + "x").parent}
    runs = {up for up in folders - named - set(min(named).parents) if is_output(os.listdir(up))}
    return [path for path in matches if runs.isdisjoint([path, *path.parents])]


def why_unwanted(name: str, beside: Collection[str], inside: Collection[str]) -> str:
    """Why an entry of a folder or an archive is none of its text, given the names around it."""
    if name.startswith(".") or name == "__MACOSX":
        return HIDDEN
    if is_output(inside) or (WRITTEN.fullmatch(name) and is_output(beside)):
        return OURS
    if "state.json" in beside and "dataset_info.json" in beside:
        return "" if re.fullmatch(r"(?!cache-).*\.arrow", name) else "not a saved dataset's rows"
    if "dataset_dict.json" in beside and (name == "dataset_dict.json" or "train" in beside):
        return "" if name == "train" else "not the train split"
    return ""


def walk(
    path: Path, encoding: str, left_out: list[Path], reading: Reading | None = None
) -> Iterator[Path]:
    reading = reading or Reading()

    def leave_out(path: Path, reason: str) -> None:
        left_out.append(path)
        reading.left_out[reason].append(path.name)

    if not path.is_dir():
        if reason := why_unreadable(path, encoding, reading.old):
            leave_out(path, reason)
        else:
            yield path
        return
    names = set(os.listdir(path))
    for child in sorted(path / name for name in names):
        opens = child.is_dir() and not child.name.startswith(".")
        if reason := why_unwanted(child.name, names, os.listdir(child) if opens else ()):
            leave_out(child, reason)
        elif opens and child.resolve() == cache_folder().resolve():
            leave_out(child, OURS)
        elif child.is_symlink() and path.resolve().is_relative_to(child.resolve()):
            leave_out(child, "a link to a folder that holds it")
        else:
            yield from walk(child, encoding, left_out, reading)


def why_unreadable(path: Path, encoding: str, old: bool = False) -> str:
    if not path.is_file():
        return "not a regular file"
    kind, packed = kinds.file_kind(path.name)
    if old and (kind in (*kinds.ARCHIVES, ".arrow") or (packed and path.suffix.lower() != ".gz")):
        return kinds.BINARY
    try:
        with path.open("rb") as file:
            return kinds.why_not_text(path.name, file, encoding)
    except Exception:  # each decompressor has errors of its own
        return ""  # reading it will say what is wrong


def local_files(source: Source) -> list[Path]:
    """The files on this machine that a source reads."""
    if isinstance(source, Path):
        return [source]
    folder = Path(dataset_parts(source)[0])
    return sorted(filter(Path.is_file, folder.rglob("*"))) if folder.is_absolute() else []
