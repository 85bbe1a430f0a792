"""Who may write to a folder, so that no command replaces a file that it did not write."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from configs.settings import Settings
from data.layout import BEST, BOARD, CONFIG, LAST, LOCK, LOG, PLOT, RECORD, SAMPLES
from data.messages import UserError
from runtime.command import command_line, short
from runtime.store.record import read_record

RUN_FILES = (CONFIG, LOG, BEST, LAST, BOARD, PLOT)


def new_folder(stem: str) -> Path:
    for number in itertools.count(1):
        folder = Path("runs", f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        if not folder.parent.is_dir():
            raise UserError("runs is a file here; name a folder with --out")
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other trainers out of a folder, and remove it again if nothing was written."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / LOCK
    # The lock file is empty. Where there is no flock, it holds its owner's process id and host.
    owner = path.read_bytes() if path.exists() and path.stat().st_size else b""
    if owner and not re.match(rb"\d+\r?\n", owner):
        refuse_to_replace(folder, LOCK)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        stale = f"; if it was killed on another machine, delete {path}" if owner else ""
        raise UserError(f"another process is training in {folder}{stale}") from None
    try:
        yield
    finally:
        lock.release()
        if not any(other.name != LOCK for other in folder.iterdir()):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def refuse_to_replace(folder: Path, *names: str) -> None:
    for name in names:
        if (folder / name).exists() or (folder / name).is_symlink():
            raise UserError(
                f"{folder} already holds {name}, which would be lost; choose another --out"
            )


def claim(settings: Settings, resume: bool, stack: ExitStack) -> Path:
    folder = Path(settings.out).expanduser() if settings.out else new_folder(settings.ffn)
    stack.enter_context(locked(folder))
    if resume:
        return folder
    if (folder / CONFIG).exists() and (folder / RECORD).exists():
        raise UserError(
            f"{folder} already holds a run; choose another --out, or continue it with: "
            + command_line("train", "--resume", short(folder))
        )
    refuse_to_replace(folder, *RUN_FILES, SAMPLES, *(path.name for path in folder.glob("step-*")))
    try:
        read_record(folder)  # ours, from a start that failed before it wrote anything else
    except (UserError, OSError):
        refuse_to_replace(folder, RECORD)
    return folder
