"""Documents gathered into one file on disk, split into training and held-out text.

A text file here is UTF-8 with the byte 0xFF, which UTF-8 never uses, before each document.
"""

import hashlib
import math
import re
import struct
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from data.batches import Text
from data.messages import UserError, hide_secrets, progress
from data.readers import sources
from data.readers.finding import Source
from data.readers.reading import Reading

BOUNDARY = b"\xff"
LENGTH = struct.Struct("q")  # below zero for a conversation, which is never cut
HELD_OUT = 0.1
MANY_DOCUMENTS = 20
EXCERPT = 16_384  # bytes; a longer document of a large corpus gives only its end
PASSAGE = 4096  # characters that the tokenizer takes at a time
LAST_WORD_END = re.compile(r".*\S(?= )|.*\n|.*", re.DOTALL)


@dataclass
class Gathered:
    """Documents end to end in one file, with their lengths in another."""

    path: Path
    size: int = 0
    documents: int = 0
    skipped: int = 0
    capped: bool = False

    conversations: int = 0
    unread: list[str] = field(default_factory=list)

    def lengths(self) -> Iterator[int]:
        return map(abs, self.signed_lengths())

    def signed_lengths(self) -> Iterator[int]:
        with self.path.with_suffix(".lengths").open("rb") as file:
            while block := file.read(LENGTH.size * 4096):
                yield from (length for (length,) in LENGTH.iter_unpack(block))


def gather(
    found: list[Source],
    field: str | None,
    encoding: str,
    cap: int | None,
    path: Path,
    reading: Reading | None = None,
) -> Gathered:
    """Read every source once, up to `cap` bytes in all."""
    result, length, reading, begun = Gathered(path), 0, reading or Reading(), 0
    chunks = (
        (number, chunk)
        for number, source in enumerate(found, 1)
        for chunk in sources.read(source, field, encoding, reading)
    )
    with (
        closing(chunks),
        path.open("wb") as file,
        path.with_suffix(".lengths").open("wb") as lengths,
        progress("reading", cap, "B", unit_scale=True, delay=1) as bar,
    ):
        for number, (starts, chunk) in chunks:
            if starts and length:
                lengths.write(LENGTH.pack(length))
                length = 0
            result.skipped += not chunk
            talk = chunk[:1] == b"\0"
            if cap is not None and result.size + len(chunk) > cap:
                chunk = b"" if talk else chunk[: cap - result.size].decode(errors="ignore").encode()
                result.capped = True
            begun = number if chunk else begun
            result.documents += bool(chunk) and not length
            result.conversations += bool(chunk) and talk
            result.size += file.write(chunk)
            length += -len(chunk) if talk else len(chunk)
            bar.update(len(chunk))
            if result.capped:
                break
        if length:
            lengths.write(LENGTH.pack(length))
    if result.capped:
        result.unread = [hide_secrets(str(source)) for source in found[begun:]]
    if not result.size:
        names = ", ".join(hide_secrets(str(source)) for source in found[:3])
        within = f"the first {cap:,} bytes of " if result.capped else ""
        raise UserError("; ".join([f"there is no text in {within}{names}", *reading.take_notes()]))
    return result


def held_out_lengths(gathered: Gathered, budget: int) -> Iterator[tuple[int, int]]:
    """Each document's length, and how many bytes at its end are held out.

    A few documents each give their share. Many give whole documents, or the ends of long
    ones, at even distances through the corpus.
    """
    least = min(budget, EXCERPT) if gathered.documents >= MANY_DOCUMENTS else 0
    # A conversation is held out whole or not at all, so a very long one would be nearly all of it.
    longest = max(budget / 4, 2 * gathered.size / max(1, gathered.documents))
    seen = taken = 0
    for signed in gathered.signed_lengths():
        length = abs(signed)
        seen += length
        owed = math.ceil(seen * budget / gathered.size) - taken
        held = min(length, max(owed, least)) if owed > 0 else 0
        if signed < 0:  # One is taken even if it is over the budget.
            fits = length <= longest and (taken + length <= budget or not taken)
            held = length if held and fits else 0
        elif taken + held > budget:
            held = 0 if length <= least else max(0, budget - taken)  # a short row is never cut
        taken += held
        yield length, held


def split(gathered: Gathered, budget: int, kept_path: Path, held_path: Path) -> tuple[Text, Text]:
    """Write two text files, the second with at most `budget` bytes."""
    kept, held = Text(), Text()
    with (
        gathered.path.open("rb") as file,
        kept_path.open("wb") as kept_file,
        held_path.open("wb") as held_file,
    ):
        for length, tail in held_out_lengths(gathered, budget):
            end = file.tell() + length if tail else 0
            if length > tail:
                kept.documents += kept_file.write(BOUNDARY)
                for left in range(length - tail, 0, -sources.CHUNK):
                    kept.size += kept_file.write(file.read(min(left, sources.CHUNK)))
            if tail:
                while file.tell() < end and file.peek(1)[0] & 0xC0 == 0x80:  # inside a character
                    kept.size += kept_file.write(file.read(1))
                if rest := file.read(end - file.tell()):
                    held.documents += held_file.write(BOUNDARY)
                    held.size += held_file.write(rest)
    gathered.path.unlink()
    for text, path in (kept, kept_path), (held, held_path):
        with path.open("rb") as file:
            text.digest = hashlib.file_digest(file, "sha256").hexdigest()
    return kept, held


def passages(path: Path) -> Generator[list[str], None, None]:
    """A text file in short stretches, each split at the document boundaries inside it.

    A stretch ends before a space where it can: no token spans that, so the tokens are those
    of the uncut text.
    """
    boundary = BOUNDARY.decode(errors="surrogateescape")
    rest = ""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        while block := file.read(PASSAGE):
            text = rest + block
            cut = next(LAST_WORD_END.finditer(text)).end() if len(block) == PASSAGE else len(text)
            rest = text[cut:]
            yield text[:cut].split(boundary)
    yield rest.split(boundary)


def spread_sample(path: Path, size: int) -> list[str]:
    """Up to about `size` bytes, in short excerpts at even distances through a text file."""
    excerpt = 4000  # sentencepiece skips items over 4,192 bytes
    total = path.stat().st_size
    items = []
    with path.open("rb") as file:
        for start in range(0, total, max(excerpt, excerpt * total // size)):
            file.seek(start)
            items += [part.decode(errors="ignore") for part in file.read(excerpt).split(BOUNDARY)]
    return items
