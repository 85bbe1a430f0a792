"""Text files read as documents, and split into training and held-out text.

Between the steps, a text is one UTF-8 file with the byte 0xFF, which UTF-8 never uses, before each
document. A document that begins with NUL is a conversation, and is never cut.
"""

import glob
import hashlib
import math
import os
import re
import sysconfig
from array import array
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from data.batches import Text
from data.messages import UserError, few, hide_secrets, progress

Source = Path | str  # a local file, or else a URL or a dataset's name
Chunk = tuple[bool, bytes]  # whether it starts a document, and some UTF-8

BOUNDARY, MARKER = b"\xff", "<|endoftext|>"
CHUNK = 2**20  # bytes that are read at a time
HELD_OUT, MANY_DOCUMENTS = 0.1, 20
EXCERPT = 16_384  # bytes; of a longer document in a large corpus, only the end is held out
PASSAGE = 4096  # characters that the tokenizer takes at a time
WINDOW = 64  # bytes; a repeated passage of twice this is always found


class Missing(UserError):
    """A source is not on this machine."""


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


def encoded(text: str) -> bytes:
    if "\0" in text:
        before = text.partition("\0")[0][-30:]
        raise UserError(f"it holds a NUL character after {before!r}; remove them")
    return text.encode()


@dataclass
class Reader:
    """Reads each text file as one document. data/readers/ extends it to every other source."""

    encoding: str = "utf-8"
    old: bool = False  # whether to read as the first release did, whose runs need their own text
    shapes: dict[str, list[str]] = field(default_factory=dict)  # the files read in each way

    def find(self, names: Iterable[str]) -> list[Source]:
        for name in filter(lambda name: not os.path.isfile(name), names):
            raise Missing(f"{name}: no such file or folder")
        return list(dict.fromkeys(Path(os.path.abspath(name)) for name in names))

    def local_files(self, source: Source) -> list[Path]:
        return [Path(source)]

    def read(self, source: Source) -> Iterator[Chunk]:
        self.shapes.setdefault("the plain text", []).append(Path(source).name)
        try:
            with open(source, encoding=self.encoding) as file:  # This turns CRLF into LF.
                first = file.read(CHUNK).removeprefix("\ufeff")
                yield True, b"" if first.isspace() else encoded(first)
                yield from ((False, encoded(text)) for text in iter(lambda: file.read(CHUNK), ""))
        except UnicodeError as error:
            advice = "name its encoding, such as with --encoding cp1252"
            raise UserError(f"{source}: it is not {self.encoding} text; {advice}") from error
        except UserError as error:
            raise UserError(f"{source}: {error}") from error

    def downloading_to(self, folder: Path) -> AbstractContextManager:
        return nullcontext()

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
    markers: int = 0
    capped: bool = False
    unread: list[str] = field(default_factory=list)

    @property
    def remarks(self) -> list[str]:
        advice = f'to start a document at each, add --split-on "{MARKER}"'
        many = self.markers > 2 + self.size // 100_000
        return [f"the text holds {MARKER} {self.markers:,} times; {advice}"] * many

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
                found.markers += 0 if talk else chunk.count(MARKER.encode())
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


def held_out_lengths(gathered: Gathered, budget: int) -> Iterator[tuple[int, int]]:
    """Each document's length, and how many bytes at its end are held out.

    A few documents each give their share. Many give whole documents, or the ends of long ones, at
    even distances through the corpus.
    """
    least = min(budget, EXCERPT) if gathered.documents >= MANY_DOCUMENTS else 0
    # A conversation is held out whole or not at all, so a very long one would be nearly all of it.
    longest = max(budget / 4, 2 * gathered.size / max(1, gathered.documents))
    seen = taken = 0
    for signed in gathered.lengths():
        seen += (length := abs(signed))
        owed = math.ceil(seen * budget / gathered.size) - taken
        held = min(length, max(owed, least)) if owed > 0 else 0
        if signed < 0:  # One conversation is taken even if it is over the budget.
            fits = length <= longest and (taken + length <= budget or not taken)
            held = length if held and fits else 0
        elif taken + held > budget:  # A short document is never cut.
            held = 0 if length <= least else max(0, budget - taken)
        taken += held
        yield length, held


def split(gathered: Gathered, budget: int, kept_path: Path, held_path: Path) -> tuple[Text, Text]:
    """Write the training text, and at most `budget` bytes of held-out text."""
    kept, held = Text(), Text()
    with (
        gathered.path.open("rb") as file,
        kept_path.open("wb") as kept_file,
        held_path.open("wb") as held_file,
    ):
        for length, tail in held_out_lengths(gathered, budget):
            end = file.tell() + length if tail else 0
            kept.documents += kept_file.write(BOUNDARY * (length > tail))
            for left in range(length - tail, 0, -CHUNK):
                kept.size += kept_file.write(file.read(min(left, CHUNK)))
            while tail and file.tell() < end and file.peek(1)[0] & 0xC0 == 0x80:
                kept.size += kept_file.write(file.read(1))  # The cut was inside a character.
            if tail and (rest := file.read(end - file.tell())):
                held.documents += held_file.write(BOUNDARY)
                held.size += held_file.write(rest)
    gathered.path.unlink()
    for text, path in (kept, kept_path), (held, held_path):
        with path.open("rb") as file:
            text.digest = hashlib.file_digest(file, "sha256").hexdigest()
    return kept, held


def shared_bytes(train: Path, held_out: Path) -> tuple[int, int]:
    """How many bytes of the held-out text's start are in the training text too, and of how many."""
    factors = np.random.RandomState(0).randint(2**63, size=WINDOW // 8, dtype=np.uint64) * 2 + 1

    def hashes(text: bytes, step: int) -> np.ndarray:
        """One for each window that starts at a multiple of `step`."""
        shape = max(0, (len(text) - WINDOW) // step + 1), WINDOW // 8
        return np.ndarray(shape, np.uint64, text + bytes(8), strides=(step, 8)) @ factors

    with held_out.open("rb") as file:
        held = file.read(2 * CHUNK)
    documents, windows = held.split(BOUNDARY), hashes(held, 1)
    unseen, known = set(documents), np.unique(np.append(windows, np.uint64(0)))
    met, rest, longest = np.zeros(len(known), bool), b"", max(map(len, documents))
    with train.open("rb") as file:
        while held and (block := file.read(CHUNK)):
            *whole, rest = (rest[: longest + 1] + block).split(BOUNDARY)
            unseen.difference_update(whole)
            places = known.searchsorted(found := np.sort(hashes(block, WINDOW))) % len(known)
            met[places[known[places] == found]] = True
    unseen.discard(rest)
    covered = np.convolve(np.append(met[known.searchsorted(windows)], 0), np.ones(WINDOW)) > 0
    shared = start = 0
    for document in documents:
        end = start + len(document)
        shared += int(covered[start:end].sum()) if document in unseen else len(document)
        start = end + 1
    return shared, sum(map(len, documents))


def passages(path: Path) -> Generator[list[str], None, None]:
    """A text in short stretches, each split at the documents' boundaries inside it.

    A stretch ends before a space where it can. No token spans that, so the tokens are those of the
    uncut text.
    """
    boundary, rest = BOUNDARY.decode(errors="surrogateescape"), ""
    to_last_word_end = re.compile(r".*\S(?= )|.*\n|.*", re.DOTALL)
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        while block := file.read(PASSAGE):
            text = rest + block
            cut = next(to_last_word_end.finditer(text)).end() if len(block) == PASSAGE else None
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
