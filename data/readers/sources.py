"""A source read as a stream of documents."""

import codecs
import io
import json
import re
import shutil
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any, BinaryIO, TextIO, cast
from urllib.parse import unquote, urlsplit

from data.chat.conversations import Conversation
from data.files import is_url
from data.messages import UserError, hide_secrets, note, unescape
from data.readers import columns, finding, kinds, tables
from data.readers.download import Download, Dropped
from data.readers.finding import Loose, dataset_parts, why_unwanted
from data.readers.kinds import SEPARATORS, file_kind
from data.readers.reading import Reading, split_at
from data.text import CHUNK, Chunk, Reader, Source, encoded

TIMEOUT = 30  # seconds of silence from a server


class AnyReader(Reader):
    """Reads folders, globs, tables, archives, URLs and datasets, and obeys --split-on."""

    def __init__(self, encoding: str, field: str | None, split_on: str | None, old: bool = False):
        super().__init__(encoding, old)
        self.field = field
        self.reading = Reading(unescape(split_on or ""), old, shapes=self.shapes)

    def find(self, names: Iterable[str]) -> list[Source]:
        return finding.find(names, self.encoding, self.reading)[0]

    def local_files(self, source: Source) -> list[Path]:
        return finding.local_files(source)

    def read(self, source: Source) -> Iterator[Chunk]:
        return read(source, self.field, self.encoding, self.reading)

    @contextmanager
    def downloading_to(self, folder: Path) -> Iterator[None]:
        """What has arrived there outlasts Ctrl-C and a failing network, and nothing else."""
        self.reading.downloads, keeping = folder, False
        try:
            yield
        except (Dropped, KeyboardInterrupt):
            if keeping := any(path.stat().st_size for path in folder.glob("*")):
                note(f"the same command goes on from what {folder} holds")
            raise
        finally:
            if not keeping:
                shutil.rmtree(folder, ignore_errors=True)

    def take_notes(self) -> list[str]:
        return self.reading.take_notes()

    def summary(self) -> dict:
        return super().summary() | {"messages": self.reading.messages}


def read(
    source: Source, field: str | None, encoding: str, reading: Reading | None = None
) -> Generator[Chunk, None, None]:
    """Stream a source's documents. An empty one comes as a single empty chunk."""
    reading = reading or Reading()
    with _blaming(hide_secrets(str(source))):
        if isinstance(source, Path) or is_url(source):
            yield from read_file(source, field, encoding, reading)
            return
        path, config, split = dataset_parts(source)
        reading.name, options = source, {"name": config or None, "split": split or "train"}
        kept = None if Path(path).is_absolute() else reading.downloads
        yield from read_rows(tables.dataset_rows(path, kept, **options), field, reading)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # every decompressor and archive reader has errors of its own
        kind = type(error) if isinstance(error, Dropped) else UserError
        raise kind(f"{name}: {error}") from error


def read_file(
    source: Source, field: str | None, encoding: str, reading: Reading | None = None
) -> Iterator[Chunk]:
    reading, from_web = reading or Reading(), isinstance(source, str)
    name = (
        source.name if isinstance(source, Path) else unquote(urlsplit(source).path).split("/")[-1]
    )
    with open_bytes(source, reading.downloads) as raw:
        if reason := kinds.why_not_text(name, raw, encoding, from_web):
            hint = "; an archive's name must end in its kind, such as .zip or .gz"
            raise UserError(f"it is {reason}{hint if reason == kinds.BINARY else ''}")
        if file_kind(name)[0] not in kinds.ARCHIVES:
            yield from _read(name, raw, field, encoding, reading, isinstance(source, Loose))
            return
        for path, member, loose in _members(name, raw, encoding, reading):
            with _blaming(str(path)):
                yield from _read(path.name, member, field, encoding, reading, loose)


def _members(
    name: str, raw: IO[bytes], encoding: str, reading: Reading
) -> Iterator[tuple[PurePosixPath, IO[bytes], bool]]:
    """An archive's files as a folder's, and whether each is loose."""
    (kind, packed), stream = file_kind(name), kinds.unpacked(name, raw)
    entries: list[tuple[PurePosixPath, int, Any]]
    if kind == ".zip":
        box = zipfile.ZipFile(stream)
        files = (info for info in box.infolist() if not info.is_dir())
        entries = [(PurePosixPath(f.filename), f.file_size, partial(box.open, f)) for f in files]
    else:
        tar = tarfile.TarFile(fileobj=stream)
        entries = [
            (PurePosixPath(f.name), f.size, partial(tar.extractfile, f)) for f in tar if f.isfile()
        ]
    if not packed:  # where going back means decompressing from the start, its own order stays
        entries.sort(key=lambda entry: entry[0])
    names = defaultdict(set)
    for path, _, _ in entries:
        for part in path, *path.parents[:-1]:
            names[part.parent].add(part.name)
    plain = kinds.is_mostly_plain((path.name, size) for path, size, _ in entries)
    for path, size, opener in entries:
        parts = path, *path.parents[:-1]
        reason = max(why_unwanted(p.name, names[p.parent], names[p]) for p in parts)
        if file_kind(path.name)[0] in kinds.ARCHIVES:
            reason = "an archive inside an archive"
        if not reason:  # with a buffer, so that a second look at its start does not go back
            member = (
                io.BufferedReader(opener(), CHUNK)
                if size > 2 * CHUNK
                else io.BytesIO(opener().read())
            )
            reason = kinds.why_not_text(path.name, member, encoding)
        if reason:
            reading.left_out[reason].append(path.name)
        else:
            yield path, member, kinds.is_loose(path.name, plain)


def _read(
    name: str, raw: IO[bytes], field: str | None, encoding: str, reading: Reading, loose: bool
) -> Iterator[Chunk]:
    kind, reading.name = file_kind(name)[0], name
    if kind in kinds.BINARY_TABLES:
        yield from read_rows(tables.arrow_rows(kinds.unpacked(name, raw), kind), field, reading)
        return

    def rows(file: TextIO) -> tables.Rows:
        if kind in SEPARATORS:
            return tables.csv_rows(file, SEPARATORS[kind], field, reading.old)
        return tables.json_rows(file, reading.old)

    if loose and not reading.old:
        with _decoded(name, raw, encoding) as file:
            kind = kind if columns.is_table(islice(rows(file), 100), field) else ""
    with _decoded(name, raw, encoding) as file:
        if kind in kinds.TEXT_TABLES:
            yield from read_rows(rows(file), field, reading)
        elif kind == ".ipynb" and not reading.old:
            reading.chose("the cells")
            yield from _chunks([_cells(file)], reading)
        else:
            reading.chose("the plain text")
            first = file.read(CHUNK).removeprefix("\ufeff")
            yield from _chunks(chain([first], iter(partial(file.read, CHUNK), "")), reading)


@contextmanager
def _decoded(name: str, raw: IO[bytes], encoding: str) -> Iterator[TextIO]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    file = io.TextIOWrapper(kinds.unpacked(name, raw), codec)
    try:
        yield file
    except UnicodeError as error:
        other = kinds.wide_encoding(kinds.unpacked(name, raw).read(4096)) or "cp1252"
        raise UserError(
            f"it is not {encoding} text; name its encoding, such as with --encoding {other}"
        ) from error
    finally:
        file.detach()  # or it would close `raw`


def _cells(file: TextIO) -> str:
    try:
        cells = json.loads(file.read(4 * tables.MAX_ROW))["cells"]
        return "\n\n".join(filter(None, ("".join(cell["source"]) for cell in cells)))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError("it is not a whole notebook; open and save it in Jupyter") from error


def read_rows(
    rows: tables.Rows, field: str | None, reading: Reading | None = None
) -> Iterator[Chunk]:
    reading = reading or Reading()
    with closing(rows):
        for text in columns.column_texts(rows, field, reading):
            if isinstance(text, Conversation):
                yield True, _mended(text, reading).encode()
            else:
                yield from _chunks([text], reading)


def _chunks(blocks: Iterable[str], reading: Reading) -> Iterator[Chunk]:
    """One text, which --split-on may make several documents."""
    whole = ((not number, text) for number, text in enumerate(blocks))
    for starts, text in split_at(reading.split_on, blocks) if reading.split_on else whole:
        yield starts, b"" if starts and text.isspace() else encoded(_mended(text, reading))


def _mended(text: str, reading: Reading) -> str:
    """Without the halves of emojis that are left where something has cut a JSON string."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text, number = re.subn("[\ud800-\udfff]", "\ufffd", text)
        reading.replaced += number
    return text


@contextmanager
def open_bytes(source: Source, downloads: Path | None = None) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        if isinstance(source, Path):
            yield stack.enter_context(source.open("rb"))
        else:
            folder = downloads or Path(stack.enter_context(TemporaryDirectory()))
            download = stack.enter_context(Download(source, folder, TIMEOUT))
            yield cast(BinaryIO, io.BufferedReader(download))
