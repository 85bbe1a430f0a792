"""The cache of tokenizers and token files. Each is used only while it matches its checksum."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from data.files import naming, replacing, write_whole
from data.layout import cache_folder
from data.messages import UserError, hide_secrets, note
from data.readers.download import Dropped
from data.readers.finding import Loose, Missing, Source, local_files
from data.readers.reading import Reading
from data.settings import DataSettings
from legacy.conversations import may_be_misread

CACHE_VERSION = 2  # part of every key: raise it when the same input should give other tokens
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


def stamp(found: Sequence[Source]) -> tuple[list[object], bool]:
    """What changes when a source does, without reading it, and whether that can be relied on.

    A file written a moment ago may change again within the same tick of its file system's clock.
    """
    stamps: list[object] = []
    newest = 0.0
    for source in found:
        stamps.append(hide_secrets(str(source)))
        for path in local_files(source):
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            newest = max(newest, status.st_ctime)
    return stamps, time.time() - newest > 2


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, parts]).encode()).hexdigest()[:32]


def wait_for(path: Path) -> FileLock:
    lock = FileLock(path)
    try:
        with lock.acquire(timeout=3):
            pass
    except Timeout:
        note(f"waiting for another process that is preparing the same text, and holds {path}")
    return lock


def _relative(name: str) -> str:
    with suppress(ValueError):  # On Windows it may be on another drive.
        return Path(os.path.relpath(name)).as_posix() if os.path.isabs(name) else name
    return name


def _file_name(name: str) -> str:
    return Path(name).name


class CachedText:
    """One text's files in the cache. Its index is a summary of the text, found by the sources'
    names and dates. Every other file is found by a digest of what it was made from."""

    def __init__(
        self,
        settings: DataSettings,
        reading: Reading,
        find: Callable[[DataSettings, Reading], tuple[list[Source], list[Source], list[str]]],
        read: Callable[[list[Source], list[Source], DataSettings, Path, Reading], dict],
    ):
        self.settings, self.reading, self.folder = settings, reading, cache_folder()
        self.read_and_split = read
        how = settings.text_field, settings.encoding, settings.max_bytes, settings.val_bytes
        options = [*how, settings.split_on, reading.old]
        # What --prepare-only made is found by the sources' paths, absolute or relative.
        # Release 893bc88 stored it by their file names alone.
        given = [[*map(hide_secrets, names)] for names in (settings.data, settings.val_data)]
        whole, relative, bare = (
            [[*map(form, names)] for names in given] for form in (str, _relative, _file_name)
        )
        self.portable = [key("paths", whole, options), key("paths", relative, options)]
        self.missing: Missing | None = None
        try:
            self.train, self.val, self.notes = find(settings, reading)
            found = self.train + self.val
            stamps, self.settled = stamp(found)
            self.key = key(stamps, len(self.train), [isinstance(s, Loose) for s in found], options)
        except Missing as error:
            keys = [*self.portable, key(bare, options)]
            if not (stored := [k for k in keys if (self.folder / f"{k}.json").exists()]):
                raise
            self.key, self.missing, self.settled = stored[0], error, False
            self.notes = [
                f"{error}, so the tokens are those that --prepare-only made under that name"
            ]
        self.index = self.folder / f"{self.key}.json"
        self.scratch = self.folder / f"{self.key}.scratch"  # It is always removed.
        self.kept = reading.downloads = self.folder / f"{self.key}.partial"  # This outlasts Ctrl-C.
        self.indexed: dict | None = None
        self.read: dict | None = None

    @contextmanager
    def begun(self) -> Iterator[Self]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with wait_for(self.folder / f"{self.key}.lock"), _workspace(self.scratch, self.kept):
            if is_intact(self.index, self.scratch):
                stored = json.loads(self.index.read_bytes())
                self.indexed = None if may_be_misread(stored) and not self.missing else stored
            yield self

    def summary(self) -> dict:
        return self.indexed or self.read_text()

    def read_text(self) -> dict:
        """Write train.txt and val.txt to the scratch folder, once."""
        if self.missing:
            raise UserError(
                f"{self.missing}, and what --prepare-only made does not fit these flags"
            )
        if self.read is None:
            self.read = self.read_and_split(
                self.train, self.val, self.settings, self.scratch, self.reading
            )
        if self.indexed and self.indexed["texts"] != self.read["texts"]:
            self.index.unlink()
            raise UserError("the text has changed since it was cached; run the command again")
        return self.read

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not is_intact(path, self.scratch):
            self.read_text()
            with replacing(path, self.scratch) as target:
                write(target)
            store_checksum(path, self.scratch)
        return path

    def write_index(self, portable: bool) -> None:
        keys = [self.key] if self.settled and not self.indexed else []
        if portable:
            keys += self.portable
        elif self.missing and self.key != self.portable[0]:  # A resume may start in another folder.
            keys.append(self.portable[0])
        for path in (self.folder / f"{name}.json" for name in keys):
            write_whole(path, json.dumps(self.summary()), self.scratch)
            store_checksum(path, self.scratch)


@contextmanager
def _workspace(scratch: Path, kept: Path) -> Iterator[None]:
    scratch.mkdir(exist_ok=True)
    keeping = False
    try:
        with naming(scratch):
            yield
    except (Dropped, KeyboardInterrupt):
        if keeping := kept.exists() and any(path.stat().st_size for path in kept.iterdir()):
            note(f"the same command goes on from what {kept} holds")
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not keeping:
            shutil.rmtree(kept, ignore_errors=True)
