"""A run's folder: claiming it, its lock, and reading its settings and its record."""

import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from common.files import (
    BEST,
    BOARD,
    CONFIG,
    LAST,
    LOCK,
    LOG,
    PLOT,
    RECORD,
    SAMPLES,
    lock_for,
    parsing,
    read_json,
    write_whole,
)
from common.messages import UserError, command_line, listed, note, short, typed
from configs.settings import TYPES, Settings, convert_types, flag, read_toml
from model import FFNS
from runtime.store.checkpoint import WEIGHTS
from runtime.store.earlier.files import upgrade_config, upgrade_record
from runtime.store.tensors import read_metadata

RUN_FILES = CONFIG, LOG, BEST, LAST, BOARD, PLOT


def saved_step(run: Path) -> int:
    with parsing(path := run / LAST / WEIGHTS):
        return int(read_metadata(path)["step"]) if path.parent.exists() else 0


def read_record(run: Path) -> dict[str, Any]:
    record = read_json(run / RECORD)
    with parsing(run / RECORD):
        if record.pop("crc32", None) not in (None, zlib.crc32(json.dumps(record).encode())):
            raise ValueError("its checksum is wrong")
        _ = record["parameters"], record["texts"]["training"], record["texts"]["held-out"]
        return upgrade_record(record)


def write_record(run: Path, record: dict[str, Any]) -> None:
    checked = record | {"crc32": zlib.crc32(json.dumps(record).encode())}
    write_whole(run / RECORD, json.dumps(checked, indent=2) + "\n")


def read_run_settings(run: Path) -> Settings:
    if not (path := run / CONFIG).is_file():
        hint = f"; did you mean --data {typed(str(run))}?" if run.is_file() else ""
        raise UserError(f"{run} is not a run: it has no config.toml{hint}")
    values, before = upgrade_config(read_toml(path), path), read_record(run)["settings"]
    if unknown := values.keys() - TYPES.keys() - before.keys():
        note(f"{path} is damaged or from other code; these are left out: {listed(unknown)}")
    known = {name: value for name, value in values.items() if name in TYPES}
    settings = replace(Settings(**convert_types(known, path)), out=str(run))
    now = settings.fixed()
    if edits := [f"{flag(n)} {v}, not {now[n]}" for n, v in before.items() if now.get(n, v) != v]:
        raise UserError(f"{path} was edited or damaged: the run has {'; '.join(edits)}")
    try:  # A comparison can still read a run whose FFN model.py no longer has.
        replace(settings, ffn=settings.ffn if settings.ffn in FFNS else next(iter(FFNS))).check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return settings


def new_folder(stem: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", f"{stem}-{number}")).mkdir()
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other trainers out of a folder, and remove it again if nothing was written."""
    folder.mkdir(parents=True, exist_ok=True)
    # The lock file is empty. Where there is no flock, it holds its owner's process id and host.
    owner = (path := folder / LOCK).exists() and path.stat().st_size and path.read_bytes()
    if owner and not re.match(rb"\d+\r?\n", owner):
        refuse_to_replace(folder, LOCK)
    try:
        (lock := lock_for(path)).acquire(timeout=0)
    except Timeout:
        stale = f"; if it was killed on another machine, delete {path}" if owner else ""
        raise UserError(f"another process is training in {folder}{stale}") from None
    try:
        yield
    finally:
        lock.release()
        if all(other.name == LOCK for other in folder.iterdir()):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def refuse_to_replace(folder: Path, *names: str) -> None:
    for name in names:
        if (folder / name).exists() or (folder / name).is_symlink():
            raise UserError(
                f"{folder} already holds {name}, which would be lost; choose another --out"
            )


def claim(settings: Settings, is_new: bool, stack: ExitStack) -> Path:
    folder = Path(settings.out).expanduser() if settings.out else new_folder(settings.ffn)
    stack.enter_context(locked(folder))
    if not is_new:
        return folder
    if (folder / CONFIG).exists() and (folder / RECORD).exists():
        again = command_line("train", "--resume", short(folder))
        raise UserError(f"{folder} already holds a run; choose another --out, or continue: {again}")
    refuse_to_replace(folder, *RUN_FILES, SAMPLES, *(path.name for path in folder.glob("step-*")))
    try:
        read_record(folder)  # It is ours, from a start that failed before it wrote anything else.
    except (UserError, OSError):
        refuse_to_replace(folder, RECORD)
    return folder
