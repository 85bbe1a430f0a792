"""Checksums for the cache. A file there is used only while it matches the one beside it."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from data.files import write_whole
from data.messages import note

ALWAYS_READ = 2**25  # bytes; a larger file is read again only once something has touched it


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")  # Caches that users keep have this suffix.


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _checksum(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
        return [file.tell(), crc]


def store_checksum(path: Path, scratch: Path, checksum: list[int] | None = None) -> None:
    write_whole(
        _checksum_file(path), json.dumps([checksum or _checksum(path), _stamp(path)]), scratch
    )


def is_intact(path: Path, scratch: Path) -> bool:
    if not (path.exists() and _checksum_file(path).exists()):
        return False
    with suppress(ValueError, TypeError):
        checksum, stamp = json.loads(_checksum_file(path).read_bytes())
        large = path.stat().st_size > ALWAYS_READ
        if large and stamp == _stamp(path):
            return True
        if checksum == _checksum(path):
            if large:
                store_checksum(path, scratch, checksum)
            return True
    note(f"{path} is damaged, so it is rebuilt")
    return False
