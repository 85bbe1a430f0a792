"""The documents of all sources, end to end in one file."""

from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from common.messages import UserError, few, progress
from data.readers.sources import Reader
from data.text import CHUNK, Source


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
            if not chunk:
                found.skipped += 1
            talk = chunk[:1] == b"\0"
            if cap is not None and found.size + len(chunk) > cap:
                chunk = b"" if talk else chunk[: cap - found.size].decode(errors="ignore").encode()
                found.capped = True
            if chunk:
                begun = number
                if not length:
                    found.documents += 1
                if talk:
                    found.conversations += 1
                found.size += file.write(chunk)
                length += -len(chunk) if talk else len(chunk)
                bar.update(len(chunk))
            if found.capped:
                break
        if length:
            lengths.write(array("q", [length]))
    names = [str(source) for source in sources]
    if found.capped:
        found.unread = names[begun:]
    if not found.size:
        where = f"the first {cap:,} bytes of {few(names, 3)}" if found.capped else few(names, 3)
        raise UserError("; ".join([f"there is no text in {where}", *reader.take_notes()]))
    return found
