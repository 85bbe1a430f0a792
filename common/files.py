"""Files: their names, writing them whole or not at all, and one message for a damaged one."""

import glob
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir
from safetensors import SafetensorError

from common.messages import UserError

# What a run's folder holds.
CONFIG, RECORD, LOG, SAMPLES = "config.toml", "run.json", "metrics.jsonl", "samples.txt"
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
    partial = (scratch or path.parent) / f".{path.name}.{os.urandom(4).hex()}.partial"
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # A failed write has no name.
            error.filename = str(path)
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


def keep(path: Path, content: str) -> None:
    """Other code that a resume brings goes beside the first, as model-2.py and so on."""
    for number in itertools.count(1):
        numbered = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
        if not numbered.exists():
            write_whole(numbered, content)
        if numbered.read_bytes() == content.encode():
            return
