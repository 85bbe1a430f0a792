"""The cache's files. Each has a seal beside it, and is used only while it matches that."""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

from data.files import write_whole
from data.messages import note

ALWAYS_READ = 2**25  # bytes; a larger file is read again only once something has touched it


def folder() -> Path:
    return Path(os.environ.get("NANOGLU_CACHE") or user_cache_dir("nanoglu"))


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _checksum(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
        return [file.tell(), crc]


def seal(path: Path, scratch: Path, checksum: list[int] | None = None) -> None:
    write_whole(_seal_of(path), json.dumps([checksum or _checksum(path), _stamp(path)]), scratch)


def is_sound(path: Path, scratch: Path) -> bool:
    if not (path.exists() and _seal_of(path).exists()):
        return False
    with suppress(ValueError, TypeError):
        checksum, stamp = json.loads(_seal_of(path).read_bytes())
        large = path.stat().st_size > ALWAYS_READ
        if large and stamp == _stamp(path):
            return True
        if checksum == _checksum(path):
            if large:
                seal(path, scratch, checksum)
            return True
    note(f"{path} is damaged, so it is rebuilt")
    return False
