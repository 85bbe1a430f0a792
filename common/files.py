"""Files: their names, writing them whole or not at all, and one message for a damaged one."""

import errno
import glob
import itertools
import json
import math
import os
import re
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_dir
from safetensors import SafetensorError

from common.messages import UserError

# What a run's folder holds.
CONFIG, RECORD, LOG, SAMPLES = "config.toml", "run.json", "metrics.jsonl", "samples.txt"
PARENTS, SKETCH = "parents.sketch", "trained-on.sketch"  # the second is in its checkpoints
BEST, LAST, BOARD, PLOT, LOCK = "best", "last", "tensorboard", "loss.png", ".lock"
# How a page of eval.py --explain begins.
PAGE = '<!doctype html><html lang="en"><meta charset="utf-8">'
PAGE += '<meta name="generator" content="nanoglu">'
CGROUP = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    return Path(os.environ.get("NANOGLU_CACHE") or user_cache_dir("nanoglu"))


def cores() -> int:
    """Those that a scheduler such as Slurm has left this process, within a container's quota."""
    found = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            quota, period = map(int, " ".join((CGROUP / n).read_text() for n in names).split())
            found = min(found, math.ceil(quota / period)) if quota > 0 else found
    return found


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_ids(name: str) -> bool:
    """Whether a source is token ids that were made elsewhere."""
    return (name.partition("?")[0] if is_url(name) else name).lower().endswith((".bin", ".npy"))


def is_hub_name(name: str) -> bool:
    """`owner/name` is on the Hub unless it ends like a file or `owner` is a folder here."""
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(:.*)?", name)
    return bool(match and not os.path.exists(match[1]) and not re.search(r"\.[A-Za-z]+$", match[2]))


def absolute(name: str) -> str:
    """The same source, named so that any working folder finds it."""
    if dataset := re.fullmatch(r"hf:([^:]*)(.*)", name, re.DOTALL):
        path, rest = dataset.groups()
        return f"hf:{os.path.abspath(path)}{rest}" if os.path.isdir(path) else name
    if is_url(name) or is_hub_name(name):
        return name
    name = os.path.expanduser(name)
    if os.path.exists(name) or not glob.has_magic(name):
        return os.path.abspath(name)
    return os.path.join(glob.escape(os.getcwd()), name)


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, then put it in the place of `path` in one step."""
    folder = scratch or path.parent
    # The name says who writes it, so that what a killed process has left can go.
    ours = f".{path.name}.{zlib.crc32(socket.gethostname().encode()):08x}-"
    for other in folder.glob(f"{glob.escape(ours)}*.partial"):
        process = other.name.removeprefix(ours).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            other.unlink(missing_ok=True)
    partial = folder / f"{ours}{os.getpid()}-{os.urandom(4).hex()}.partial"
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # A failed write has no name.
            error.filename = str(path)
        if type(error) is OSError and not error.errno and partial.exists():  # numpy gives no cause.
            free = shutil.disk_usage(folder).free / 1e6
            raise UserError(
                f"cannot write all of {path}; its disk has {free:,.0f} MB free"
            ) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes, scratch: Path | None = None) -> None:
    with replacing(path, scratch) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def rename(old: Path, new: Path) -> Path:
    """Windows refuses while another program has either open, so this waits up to 13 seconds."""
    for tries in range(7):
        with suppress(PermissionError):
            return old.replace(new)
        time.sleep(0.1 * 2**tries)
    return old.replace(new)


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Whatever is wrong with a file's content, the user gets its path and no traceback."""
    wrong = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError
    try:
        yield
    except (*wrong, SafetensorError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged: {reason}") from error


def read_json(path: Path) -> dict[str, Any]:
    with parsing(path):
        return {**json.loads(path.read_bytes())}


def lock_for(path: Path) -> BaseFileLock:
    """A drive without flock takes the file's presence for the lock, with its owner written in it.
    An empty one is what flock leaves behind, and would there keep everyone out for ever."""
    if sys.platform != "win32" and path.exists() and not path.stat().st_size:
        import fcntl

        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            if error.errno == errno.ENOSYS:
                path.unlink(missing_ok=True)
    return FileLock(path)


def keep(path: Path, content: str) -> None:
    """Other code that a resume brings goes beside the first, as model-2.py and so on."""
    for number in itertools.count(1):
        numbered = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
        if not numbered.exists():
            write_whole(numbered, content)
        if numbered.read_bytes() == content.encode():
            return
