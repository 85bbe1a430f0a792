"""The cache of tokenizers and token files. Each is used only while it matches its checksum."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import Timeout

from common.code import code_digest
from common.files import cache_folder, lock_for, read_json, replacing, write_whole
from common.messages import UserError, note
from data import text
from data.overlap import Sketch
from data.readers.sources import Reader
from data.seals import is_intact, seal, stamp

if TYPE_CHECKING:
    from configs.settings import Settings


@cache
def data_code() -> str:
    """The digest of the code in data/. It is in every key, so an edit takes effect."""
    sources = (path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py")))
    # An installed copy has `nanoglu.` before its imports, and must find the same tokens.
    plain = (re.sub(r"from nanoglu\.", "from ", source) for source in sources)
    return key([code_digest(source) for source in plain])


def key(*parts: object) -> str:
    """Stored runs find their tokens by it, so it must stay as it is."""
    return hashlib.sha256(json.dumps([2, parts]).encode()).hexdigest()[:32]


@contextmanager
def _held(scratch: Path) -> Iterator[None]:
    """A scratch folder for this process alone. Those that killed processes have left go first."""
    for other in scratch.parent.glob("*.scratch"):
        with suppress(OSError), lock_for(other.with_suffix(".lock")).acquire(timeout=0):
            shutil.rmtree(other)
    lock = lock_for(scratch.with_suffix(".lock"))
    try:
        lock.acquire(timeout=3)
    except Timeout:
        note(f"waiting for the process that is preparing this text, and holds {lock.lock_file}")
        lock.acquire()
    try:
        scratch.mkdir(exist_ok=True)
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


class CachedText:
    """One text's files in the cache. Its index is a summary of the text, and is found by the
    sources' names and dates. Every other file is found by a digest of what it was made from."""

    def __init__(
        self, settings: "Settings", reader: Reader, split: Callable, parents: Sketch | None
    ):
        self.settings, self.reader, self.folder = settings, reader, cache_folder()
        self.split, self.parents = split, parents
        how = settings.text_field, settings.encoding, settings.max_bytes, settings.val_bytes
        options: list[object] = [*how, settings.split_on, settings.keep_marker, settings.hold_out]
        options += reader.rules, reader.marks, parents and parents.digest, data_code()
        # What --prepare-only made is also found by the sources' paths, absolute or relative.
        whole = [[*settings.data], [*settings.val_data]]
        forms = whole, [[*map(_relative, names)] for names in whole]
        portable = [key("paths", names, options) for names in forms]
        self.missing: text.Missing | None = None
        try:
            self.train, self.val, self.notes = reader.find_all(settings)
            sources, stamps, newest = self.train + self.val, list[object](), 0
            for source in sources:
                stamps.append([str(source), reader.version(source)])
                for path in reader.local_files(source):
                    stamps.append([str(path), *(state := stamp(path))])
                    newest = max(newest, state[-1])
            loose = [source in reader.loose for source in sources]
            self.key = key(stamps, len(self.train), loose, options)
            # A file written a moment ago may change again within a tick of its disk's clock.
            is_settled = time.time() - newest / 1e9 > 2
            self.index_keys = {self.key} if is_settled else set()
        except text.Missing as error:
            if not (found := [k for k in portable if (self.folder / f"{k}.json").exists()]):
                raise
            self.key, self.missing, self.index_keys = found[0], error, {portable[0]}
            self.notes = [f"{error}, so the tokens are those that --prepare-only made"]
        if settings.prepare_only:
            self.index_keys.update(portable)
        self.scratch = self.folder / f"{self.key}.scratch"

    @contextmanager
    def locked(self) -> Iterator["CachedText"]:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{self.key}.json"
        with ExitStack() as stack:
            if os.access(self.folder, os.W_OK):  # A read-only cache serves what it has.
                stack.enter_context(_held(self.scratch))
            self.index = read_json(path) if is_intact(path) else {}
            try:
                yield self
            except OSError as error:
                error.filename = error.filename or (error.errno and str(self.scratch))
                raise

    @cached_property
    def read(self) -> dict[str, Any]:
        if self.missing:
            raise UserError(
                f"{self.missing}, and what --prepare-only made does not fit these flags"
            )
        if not self.scratch.exists():
            raise UserError(
                f"the cache {self.folder} is read-only and lacks this text; name another folder "
                "in NANOGLU_CACHE"
            )
        summary = self.split(
            self.train, self.val, self.settings, self.reader, self.scratch, self.parents
        )
        if self.index and self.index["texts"] != summary["texts"]:
            (self.folder / f"{self.key}.json").unlink()
            raise UserError("the text has changed since it was cached; run the command again")
        return summary

    def get(self, name: str, write: Callable[[Path], object]) -> Path:
        if not is_intact(path := self.folder / name):
            _ = self.read  # `write` needs the texts in the scratch folder.
            with replacing(path, self.scratch) as target:
                write(target)
            seal(path)
        return path

    def write_index(self, summary: dict[str, Any]) -> None:
        if not self.scratch.exists():  # The cache is read-only.
            return
        for name in self.index_keys:
            if name == self.key and self.index:  # It is there already.
                continue
            write_whole(path := self.folder / f"{name}.json", json.dumps(summary), self.scratch)
            seal(path)


def _relative(name: str) -> str:
    with suppress(ValueError):  # On Windows it may be on another drive.
        return Path(os.path.relpath(name)).as_posix() if os.path.isabs(name) else name
    return name
