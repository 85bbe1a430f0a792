"""A checksum beside each file of the cache."""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from common.files import write_whole
from common.messages import note


def stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _checksum(path: Path) -> list[int]:
    with path.open("rb") as file:
        crc = 0
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
        return [file.tell(), crc]


def seal(path: Path, checksum: list[int] | None = None) -> None:
    checksum = checksum or _checksum(path)
    write_whole(Path(f"{path}.seal"), json.dumps([checksum, stamp(path)]))


def is_intact(path: Path) -> bool:
    """Whether a cached file has its checksum. A large one is read only if something touched it."""
    if not (path.exists() and Path(f"{path}.seal").exists()):
        return False
    with suppress(ValueError, TypeError):
        checksum, before = json.loads(Path(f"{path}.seal").read_bytes())
        if (large := path.stat().st_size > 2**25) and before == stamp(path):
            return True
        if checksum == _checksum(path):
            if large and os.access(path.parent, os.W_OK):
                seal(path, checksum)
            return True
    note(f"{path} is damaged, so it is rebuilt")
    return False
