"""The reader of files, folders, globs, tables, archives, URLs and datasets."""

import io
import json
import re
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, TextIO
from urllib.parse import unquote, urlsplit

from common.files import PAGE, absolute, is_hub_name, is_url
from common.messages import UserError, count, few, unescape
from common.urls import hide_secrets
from data import hub
from data.chat.conversations import (
    Conversation,
    count_roles,
    describe_unused,
    renamed,
    with_messages,
)
from data.readers import columns, finding, kinds, plain, tables
from data.readers.download import download
from data.readers.kinds import ARCHIVES, ARROW, TABLES, kind_of
from data.readers.separated import Csv
from data.text import CHUNK, MARKER, Chunk, Source, blaming, standard_library
from data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings

PLAIN = "the plain text"
HEAD = 1000  # rows from which the column is chosen


def dataset_parts(name: str) -> list[str]:
    """path[:config[:split]], where a drive letter and a split's slice have colons of their own."""
    parts = r"(?s)((?:[A-Za-z]:(?=[\\/]))?[^:]*):?([^:]*):?(.*)"
    path, config, split = re.findall(parts, name.removeprefix("hf:"))[0]
    return [path, config, split or "train"]


class Reader:
    """It turns sources into documents, and notes what it has read and what it has left out."""

    # The version of these rules, which a run records. To change what any source gives, raise it
    # and keep the old behaviour in runtime/store/earlier/reading.py, for stored runs.
    rules = 5
    csv = Csv
    head_size: float = 2**23  # characters, of the rows from which the column is chosen

    def __init__(self, settings: "Settings"):
        self.encoding, self.text_field = settings.encoding, settings.text_field
        self.may_chat = not settings.text_field
        self.split_on = unescape(settings.split_on or "")
        self.cuts = {MARKER: ""}
        if self.split_on:
            self.cuts.setdefault(self.split_on, self.split_on if settings.keep_marker else "")
        self.downloads: dict[str, Path] = {}
        self.loose: set[Path] = set()  # files that are tables only if they clearly are
        self.shapes = defaultdict[str, list[str]](list)  # what was read, and of which files
        self.left_out = defaultdict[str, list[str]](list)  # by reason
        self.unused = Counter[str]()  # what rows held beside their text
        self.roles = Counter[str]()
        self.marks: tuple[str, ...] = ()  # a tokenizer's start and end, which it adds by itself
        self.training: set[Source] = set()
        self.surrogates = 0

    def identity(self, source: Source) -> object:
        """It is the same for two names of one file."""
        return source.resolve() if isinstance(source, Path) else source

    def meet(self, tokenizer: Tokenizer) -> None:
        """A document that spells out its own start and end tokens must not get them twice."""
        names = tokenizer.piece(tokenizer.bos), tokenizer.piece(tokenizer.eos)
        if all(map(tokenizer.is_token, names)):
            self.marks = names

    def version(self, source: Source) -> str:
        """Of a dataset on the Hub. Any other source has files, whose dates tell."""
        if self.local_files(source):
            return ""
        return hub.dataset_version(dataset_parts(str(source))[0])

    def find_all(self, settings: "Settings") -> tuple[list[Source], list[Source], list[str]]:
        """The sources of the training text, those of --val-data, and notes on them."""
        # With nothing to hold out, the text is only scored.
        named, val = self.find(settings.data, settings.val_bytes > 0), self.find(settings.val_data)
        self.check(named + val)
        held, notes = set(map(self.identity, val)), self.take_notes()
        train = [source for source in named if not held or self.identity(source) not in held]
        if named and not train:
            return named, [], [*notes, "--val-data is all of --data, so a part of that is held out"]
        if shared := len(named) - len(train):
            notes.append(f"not training on {count(shared, 'file')} that --val-data also names")
        if settings.val_bytes:
            self.training = set(train)
        return train or standard_library(), val, notes

    def find(self, names: Iterable[str], training: bool = False) -> list[Source]:
        found = (self._find(absolute(hide_secrets(name)), training) for name in names)
        return list(dict.fromkeys(chain.from_iterable(found)))

    def _find(self, name: str, training: bool) -> list[Source]:
        if is_url(name):
            self.downloads[name] = download(name)
            return [name]
        if name.startswith("hf:") or is_hub_name(name):
            path, _, split = dataset_parts(name)
            if is_hub_name(name):
                hub.announce(path)
            saved = [f for f in (Path(path, split), Path(path)) if (f / "state.json").is_file()]
            return self._find(str(saved[0]), training) if saved else [name]  # by save_to_disk
        if Path(name).is_file():
            return [Path(name)]
        walks = (finding.walk(path, self._leave_out) for path in finding.matches(name))
        if not (files := [*filter(self._is_wanted_file, chain.from_iterable(walks))]):
            raise UserError("; ".join([f"{name} holds no text files", *self.take_notes()]))
        self.loose |= self._loose({file: file.stat().st_size for file in files})
        splits = self._splits(files) if training else set()
        return [file for file in files if file not in splits]

    def _loose(self, sizes: dict[Any, int]) -> set[Any]:
        """Of a folder's or an archive's files, those that are tables only if they clearly are."""
        return {path for path in sizes if finding.PROJECT_FILE.fullmatch(path.name)}

    def _splits(self, paths: list[Any]) -> set[Any]:
        splits = finding.test_splits(paths)
        for path in sorted(splits):
            self._leave_out(path.name, "a test or validation split; to score it, give --val-data")
        return splits

    def _leave_out(self, name: str, reason: str) -> None:
        self.left_out[reason].append(name)

    def _is_wanted_file(self, path: Path) -> bool:
        if not path.is_file():
            self._leave_out(path.name, "not a regular file")
            return False
        with suppress(Exception), path.open("rb") as raw:  # Reading it will say what is wrong.
            return self._is_wanted(path.name, raw)
        return True

    def _is_wanted(self, name: str, raw: IO[bytes]) -> bool:
        is_ours = self._is_our_page(raw)
        raw.seek(0)
        if reason := kinds.OURS if is_ours else kinds.why_not_text(name, raw, self.encoding):
            self._leave_out(name, reason)
        return not reason

    def _is_our_page(self, raw: IO[bytes]) -> bool:
        return raw.read(len(PAGE)) == PAGE.encode()

    def local_files(self, source: Source) -> list[Path]:
        if isinstance(source, Path):
            return [source]
        if is_url(source):
            return [self.downloads[source]]
        folder = Path(dataset_parts(source)[0])
        if not folder.is_absolute():  # It is on the Hub.
            return []
        return sorted(filter(Path.is_file, folder.rglob("*")))

    def read(self, source: Source) -> Iterator[Chunk]:
        with blaming(source):
            if isinstance(source, str) and not is_url(source):
                yield from self._read_rows(source, tables.dataset_rows(*dataset_parts(source)))
                return
            name = Path(unquote(urlsplit(source).path) if isinstance(source, str) else source).name
            with self.local_files(source)[0].open("rb") as raw:
                if isinstance(source, str):
                    name = self._name_of_download(name, raw.peek(512)[:512])
                if reason := kinds.why_not_text(name, raw, self.encoding):
                    raise UserError(f"it is {reason}")
                if kind_of(name)[0] in ARCHIVES:
                    yield from self._read_archive(name, raw, source in self.training)
                else:
                    yield from self._read_file(name, raw, source in self.loose)

    def _name_of_download(self, name: str, head: bytes) -> str:
        if kinds.WEB_PAGE.match(head) and kind_of(name)[0] not in (".html", ".htm"):
            raise UserError("it is a web page; give the address of its Raw or Download link")
        if kind_of(name)[1] == ".gz" and not head.startswith(b"\x1f\x8b"):
            return f"download{kind_of(name)[0]}"  # The server marked it for HTTP to decompress.
        return name

    def _read_archive(self, name: str, raw: IO[bytes], training: bool) -> Iterator[Chunk]:
        (kind, packing), stream = kind_of(name), kinds.unpacked(name, raw)
        files: list[tuple[str, int, Any]]
        if kind == ".zip":
            box = zipfile.ZipFile(stream)
            files = [
                (f.filename, f.file_size, partial(box.open, f))
                for f in box.infolist()
                if not f.is_dir()
            ]
        else:
            tar = tarfile.TarFile(fileobj=stream)
            files = [(f.name, f.size, partial(tar.extractfile, f)) for f in tar if f.isfile()]
        entries = [(PurePosixPath(path), size, opener) for path, size, opener in files]
        if not packing:  # Going back in a compressed one means decompressing from its start.
            entries.sort(key=lambda entry: entry[0])
        names = defaultdict(set)  # of each folder
        for path, *_ in entries:
            for part in path, *path.parents[:-1]:
                names[part.parent].add(part.name)
        loose = self._loose({path: size for path, size, _ in entries})
        splits = self._splits([path for path, *_ in entries]) if training else set()
        for path, size, opener in entries:
            if path in splits:
                continue
            parts = path, *path.parents[:-1]
            reason = max(finding.why_unwanted(p.name, names[p.parent], names[p]) for p in parts)
            if reason or kind_of(path.name)[0] in ARCHIVES:
                self._leave_out(path.name, reason or "an archive inside an archive")
                continue
            # With a buffer, a second look at its start does not go back in the archive.
            member = (
                io.BufferedReader(opener(), CHUNK)
                if size > 2 * CHUNK
                else io.BytesIO(opener().read())
            )
            with blaming(str(path)):
                if self._is_wanted(path.name, member):
                    yield from self._read_file(path.name, member, path in loose)

    def _read_file(self, name: str, raw: IO[bytes], is_loose: bool) -> Iterator[Chunk]:
        if (kind := kind_of(name)[0]) in ARROW:
            yield from self._read_rows(name, tables.arrow_rows(kinds.unpacked(name, raw), kind))
            return
        if kind in TABLES and is_loose:
            with plain.decoded(kinds.unpacked(name, raw), self.encoding) as file:
                kind = kind if self._is_table(self._rows(file, kind)) else ""
        with plain.decoded(kinds.unpacked(name, raw), self.encoding) as file:
            if kind in TABLES:
                yield from self._read_rows(name, self._rows(file, kind))
            elif kind == ".ipynb":
                self.shapes["the cells"].append(name)
                yield from self.documents([self._mended(_cells(file))])
            else:
                self.shapes[PLAIN].append(name)
                yield from self.documents(iter(lambda: file.read(CHUNK), ""))

    def documents(self, blocks: Iterable[str]) -> Iterator[Chunk]:
        return plain.documents(blocks, self.cuts, bool(self.split_on), self.marks)

    def _rows(self, file: TextIO, kind: str) -> tables.Rows:
        if kind in (".csv", ".tsv"):
            return self.csv(file, "," if kind == ".csv" else "\t", self.text_field).rows()
        return tables.json_rows(file)

    def _column(self, head: list[columns.Row]) -> str:
        return columns.choose_column(head, self.text_field)

    def _check_column(self, head: list[columns.Row], column: str) -> None:
        columns.check_not_ids(head, column)

    def _with_messages(self, rows: tables.Rows) -> Iterator[columns.Row]:
        if not self.text_field:
            return (with_messages(renamed(row)) for row in rows)
        return map(with_messages, rows)

    def _texts(self, row: columns.Row, column: str) -> list[str]:
        return columns.texts_of(row, column, self.may_chat, self.unused, joins=True)

    def _is_table(self, rows: tables.Rows) -> bool:
        """A file such as package.json is one only if its rows clearly are documents."""
        with suppress(UserError, RecursionError):
            if any(head := list(islice(rows, 100))):
                column = self._column(head)
                return bool(self.text_field or head[1:] or column in ("", "text"))
        return False

    def _read_rows(self, name: str, rows: tables.Rows) -> Iterator[Chunk]:
        with closing(rows):
            each = self._with_messages(rows)
            head = list(islice(each, 2))
            if not any(columns.same_name(key, self.text_field or "text") for key in chain(*head)):
                size = 0
                for row in islice(each, HEAD - 2):
                    head.append(row)
                    size += len(str(row))
                    if size > self.head_size:
                        break
            column = self._column(head) if any(head) else "text"
            self._check_column(head, column)
            self.shapes[f"column {column!r}" if column else "the conversations"].append(name)
            beside, elsewhere, number = set[str](), Counter[str](), 0
            for number, row in enumerate(chain(head, each), 1):
                try:
                    texts = self._texts(row, column)
                except UserError as error:
                    raise UserError(f"row {number} {error}") from error
                filled = (key for key, value in row.items() if value)
                if texts:
                    beside.update(filled)
                elif self.may_chat and columns.shape_of(row):
                    continue  # Its note says why it has nothing to learn.
                else:
                    elsewhere.update(key for key in filled if columns.has_words(row[key]))
                for text in texts or [""]:
                    if isinstance(text, Conversation):
                        self.roles.update(count_roles(text))
                        yield True, self._mended(text).encode()
                    else:
                        yield from self.documents([self._mended(text)])
                if number % HEAD == 0:
                    self._check_elsewhere(elsewhere, beside, number)
            self._check_elsewhere(elsewhere, beside, number)
            self.unused.update(
                {f"the key {k!r}": n for k, n in elsewhere.items() if k not in beside}
            )

    def _check_elsewhere(self, elsewhere: Counter[str], beside: set[str], rows: int) -> None:
        """Rows without the text may have it under another key."""
        if self.text_field:
            return
        for key in elsewhere:
            if elsewhere[key] > max(2, rows / (2 if key in beside else 10)):
                raise UserError(
                    f"{elsewhere[key]:,} of {rows:,} rows have their text under {key!r}; give "
                    "all rows the same key, or choose one with --text-field"
                )

    def _mended(self, text: str) -> str:
        """Without the halves of emojis that are left where something has cut a JSON string."""
        if not text.isascii():
            text, number = re.subn("[\ud800-\udfff]", "\ufffd", text)
            self.surrogates += number
        return text

    def check(self, sources: list[Source]) -> None:
        """Refuse flags that none of the sources would use."""
        names = [urlsplit(s).path if isinstance(s, str) else s.name for s in sources]
        has_rows = any(kind_of(name)[0] in TABLES | ARCHIVES for name in names)
        has_rows |= any(isinstance(source, str) and not is_url(source) for source in sources)
        if self.text_field and not has_rows:
            raise UserError(
                f"--text-field needs a table, and {few([Path(n).name for n in names], 3)} would be "
                f"read as plain text; a table's name ends in one of {', '.join(sorted(TABLES))}"
            )

    def take_notes(self) -> list[str]:
        """What the user should know of the sources that were read since the last call."""
        notes = [f"left out {few(names)}: {reason}" for reason, names in self.left_out.items()]
        notes += describe_unused(self.unused)
        if self.surrogates:
            notes.append(f"replaced {count(self.surrogates, 'lone surrogate')} by U+FFFD")
        if self.text_field and PLAIN in self.shapes:
            notes.append(f"--text-field does not apply to {PLAIN} of {few(self.shapes[PLAIN])}")
        self.left_out, self.unused, self.surrogates = defaultdict(list), Counter(), 0
        return notes

    def summary(self) -> dict:
        shapes = (f"{shape} of {few(names, 1)}" for shape, names in self.shapes.items())
        return {"shapes": "; ".join(shapes), "messages": self.roles}


def _cells(file: TextIO) -> str:
    try:
        cells = json.loads(file.read(4 * tables.MAX_ROW))["cells"]
        return "\n\n".join(filter(None, ("".join(cell["source"]) for cell in cells)))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError("it is not a whole notebook; open and save it in Jupyter") from error
