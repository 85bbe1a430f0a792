"""Text files read as documents.

Between the steps, a text is one UTF-8 file with the byte 0xFF, which UTF-8 never uses, before each
document. A document that begins with NUL is a conversation, and is never cut.
"""

import codecs
import glob
import hashlib
import io
import os
import re
import sysconfig
from array import array
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, TextIO

from data.batches import Text
from data.messages import UserError, few, hide_secrets, progress

Source = Path | str  # a local file, or else a URL or a dataset's name
Chunk = tuple[bool, bytes]  # whether it starts a document, and some UTF-8

BOUNDARY, MARKER = b"\xff", "<|endoftext|>"
PLAIN = "the plain text"
# The version of the rules by which text is read. A stored run is read again by its own: 1 is the
# first release's. Up to 3, MARKER is text and each item of a list is a document.
RULES = 4
CHUNK = 2**20  # bytes that are read at a time
MANY_DOCUMENTS = 20
STRETCH = 4096  # characters that the tokenizer takes at a time


class Missing(UserError):
    """A source is not on this machine."""


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Put a source's name before whatever goes wrong. Each decompressor has errors of its own."""
    try:
        yield
    except UserError as error:
        error.args = (f"{name}: {error}",)
        raise
    except Exception as error:
        reason = "it is nested too deep" if isinstance(error, RecursionError) else error
        raise UserError(f"{name}: cannot read it: {reason}") from error


def is_plain(name: str) -> bool:
    """Whether `Reader` can read a source. data/readers/ reads all others, or says why not."""
    if not re.fullmatch(r"(?!hf:|\w+://).*\.(txt|md|py)", name, re.I) or glob.has_magic(name):
        return False
    if not os.path.isfile(name):
        return not os.path.exists(name)
    with open(name, "rb") as file:
        return not re.search(rb"\0|\A(version https://git-lfs|%PDF-|{\\rtf)", file.read(4096))


def standard_library() -> list[Source]:
    """The source of this Python's standard library: real text that every machine has."""
    files: list[Path] = []
    for folder, inner, names in os.walk(sysconfig.get_path("stdlib")):
        inner[:] = set(inner) - {"test", "tests", "idle_test", "site-packages", "dist-packages"}
        files += (Path(folder, name) for name in names if name.endswith(".py"))
    return [*sorted(files)]


@dataclass
class Reader:
    """Reads text files. data/readers/ extends it to every other source."""

    encoding: str = "utf-8"
    text_field: str | None = None
    split_on: str = ""
    keep_marker: bool = False
    rules: int = RULES
    shapes: dict[str, list[str]] = field(default_factory=partial(defaultdict, list))  # and files
    loose: set[Path] = field(default_factory=set)  # files that are tables only if they clearly are

    def find(self, names: Iterable[str]) -> list[Source]:
        for name in filter(lambda name: not os.path.isfile(name), names):
            raise Missing(f"{name}: no such file or folder")
        return list(dict.fromkeys(Path(os.path.abspath(name)) for name in names))

    def check(self, sources: list[Source]) -> None:
        """Refuse flags that none of the sources would use."""

    def local_files(self, source: Source) -> list[Path]:
        return [Path(source)]

    def read(self, source: Source) -> Iterator[Chunk]:
        with blaming(source), open(source, "rb") as raw, self.decoded(raw) as file:
            yield from self.read_plain(Path(source).name, file)

    @contextmanager
    def decoded(self, raw: IO[bytes]) -> Iterator[TextIO]:
        """As text without a BOM, in which CRLF is LF."""
        file = io.TextIOWrapper(raw, self.encoding)
        try:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
        except UnicodeDecodeError as error:
            at = raw.tell() - len(error.object) + error.start
            raw.seek(start := max(0, at - 4096))
            block = raw.read(8192)
            before = block[: at - start].decode(self.encoding, "ignore")[-30:]
            wide = re.sub("[\0-\x7f]", "", block.decode(self.encoding, "replace"))
            other = "utf-16" if block.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "cp1252"
            other = "utf-32" if block.startswith(codecs.BOM_UTF32) else other
            advice = f"if all of the file is in another encoding, name it, as in --encoding {other}"
            if 2 * wide.count("\ufffd") < len(wide) and other == "cp1252":
                advice = "the text around it is, so mend or delete that character"
            problem = f"byte {at:,}, after {before!r}, is not {self.encoding}"
            raise UserError(f"{problem}; {advice}") from error
        finally:
            file.detach()  # Or it would close `raw`.

    def read_plain(self, name: str, file: TextIO) -> Iterator[Chunk]:
        self.shapes[PLAIN].append(name)
        return self.documents(iter(lambda: file.read(CHUNK), ""))

    def documents(self, blocks: Iterable[str]) -> Iterator[Chunk]:
        """One text, cut at MARKER and --split-on. The line ends around a cut are dropped."""
        marker, cut = self.split_on, "\ud800"  # No text holds that.
        rest, starts, ends, kept = "", True, "\n" * bool(marker), 2**16 + len(marker)

        def chunk(text: str, is_last: bool) -> Iterator[Chunk]:
            nonlocal starts
            text = text.lstrip(ends * starts).rstrip(ends * is_last)
            if "\0" in text:
                before = text.partition("\0")[0][-30:]
                raise UserError(f"it holds a NUL character after {before!r}; remove them")
            if text and not (starts and is_last and text.isspace()):
                yield starts, text.encode()
                starts = False
            elif starts and not ends:
                yield True, b""  # It is counted as an empty document.

        for block in blocks:
            rest = (rest + block).replace(MARKER, cut) if self.rules == RULES else rest + block
            rest = rest.replace(marker, cut + marker * self.keep_marker) if marker else rest
            *ended, rest = rest.split(cut)
            for text in ended:
                ends = "\n"
                yield from chunk(text, True)
                starts = True
            if len(rest) > 2 * kept:  # A long document goes on, but a marker may have begun.
                yield from chunk(rest[:-kept], False)
                rest = rest[-kept:]
        yield from chunk(rest, True)

    def take_notes(self) -> list[str]:
        """What the user should know of the sources that were read since the last call."""
        return []

    def summary(self) -> dict:
        shapes = (f"{shape} of {few(names, 1)}" for shape, names in self.shapes.items())
        return {"shapes": "; ".join(shapes), "messages": {}}


@dataclass
class Gathered:
    """Documents end to end in a file. Their lengths are in another, negative for conversations."""

    path: Path
    size: int = 0
    documents: int = 0
    conversations: int = 0
    skipped: int = 0  # empty documents
    capped: bool = False
    unread: list[str] = field(default_factory=list)

    def lengths(self) -> Iterator[int]:
        with self.path.with_suffix(".lengths").open("rb") as file:
            while block := file.read(CHUNK):
                yield from array("q", block)


def gather(reader: Reader, sources: list[Source], cap: int | None, path: Path) -> Gathered:
    """Read every source once, up to `cap` bytes in all."""
    found, length, begun = Gathered(path), 0, 0
    chunks = ((n, *chunk) for n, source in enumerate(sources, 1) for chunk in reader.read(source))
    with (
        closing(chunks),
        path.open("wb") as file,
        path.with_suffix(".lengths").open("wb") as lengths,
        progress("reading", cap, "B", unit_scale=True, delay=1) as bar,
    ):
        for number, starts, chunk in chunks:
            if starts and length:
                lengths.write(array("q", [length]))
                length = 0
            found.skipped += not chunk
            talk = chunk[:1] == b"\0"
            if cap is not None and found.size + len(chunk) > cap:
                chunk = b"" if talk else chunk[: cap - found.size].decode(errors="ignore").encode()
                found.capped = True
            if chunk:
                begun = number
                found.documents += not length
                found.conversations += talk
                found.size += file.write(chunk)
                length += -len(chunk) if talk else len(chunk)
                bar.update(len(chunk))
            if found.capped:
                break
        lengths.write(array("q", [length] * bool(length)))
    names = [hide_secrets(str(source)) for source in sources]
    found.unread = names[begun:] * found.capped
    if not found.size:
        where = f"the first {cap:,} bytes of {few(names, 3)}" if found.capped else few(names, 3)
        raise UserError("; ".join([f"there is no text in {where}", *reader.take_notes()]))
    return found


def describe(path: Path) -> Text:
    documents, digest = 0, hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(CHUNK):
            documents += block.count(BOUNDARY)
            digest.update(block)
        return Text(file.tell() - documents, documents, digest.hexdigest())


def passages(path: Path) -> Generator[list[str], None, None]:
    """A text in short stretches, each split at the documents' boundaries inside it.

    A stretch ends before a space where it can. No token spans that, so the tokens are those of the
    uncut text.
    """
    boundary, rest = BOUNDARY.decode(errors="surrogateescape"), ""
    to_last_word_end = re.compile(r".*\S(?= )|.*\n|.*", re.DOTALL)
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        while block := file.read(STRETCH):
            text = rest + block
            cut = next(to_last_word_end.finditer(text)).end() if len(block) == STRETCH else None
            text, rest = text[:cut], text[cut or len(text) :]
            yield text.split(boundary)
    yield rest.split(boundary)


def spread_sample(path: Path, size: int) -> list[str]:
    """Up to about `size` bytes, in short excerpts at even distances through a text."""
    excerpt, total, items = 4000, path.stat().st_size, []  # sentencepiece skips longer items.
    with path.open("rb") as file:
        for start in range(0, total, max(excerpt, excerpt * total // size)):
            file.seek(start)
            items += [part.decode(errors="ignore") for part in file.read(excerpt).split(BOUNDARY)]
    return items
