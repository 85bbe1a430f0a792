"""The text between the steps of its preparation.

It is one UTF-8 file with the byte 0xFF, which UTF-8 never uses, before each
document. A document that begins with NUL is a conversation, and is never cut.
"""

import hashlib
import os
import re
import sysconfig
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from common.messages import UserError
from data.batches import Text

Source = Path | str  # a local file, or else a URL or a dataset's name
Chunk = tuple[bool, bytes]  # whether it starts a document, and some UTF-8

BOUNDARY, MARKER = b"\xff", "<|endoftext|>"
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


def standard_library() -> list[Source]:
    """The source of this Python's standard library: real text that every machine has."""
    files: list[Path] = []
    for folder, inner, names in os.walk(sysconfig.get_path("stdlib")):
        inner[:] = set(inner) - {"test", "tests", "idle_test", "site-packages", "dist-packages"}
        files += (Path(folder, name) for name in names if name.endswith(".py"))
    return [*sorted(files)]


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")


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
