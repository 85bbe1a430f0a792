"""Plain text: decoding a file, and cutting its text into documents."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from common.messages import UserError
from data.text import Chunk

CUT = "\ud800"  # It stands where a document ends. No text holds it.


@contextmanager
def decoded(raw: IO[bytes], encoding: str) -> Iterator[TextIO]:
    """As text without a BOM, in which CRLF is LF."""
    file = io.TextIOWrapper(raw, encoding)
    try:
        if file.read(1) != "\ufeff":
            file.seek(0)
        yield file
    except UnicodeDecodeError as error:
        at = raw.tell() - len(error.object) + error.start
        raw.seek(start := max(0, at - 4096))
        block = raw.read(8192)
        before = block[: at - start].decode(encoding, "ignore")[-30:]
        wide = re.sub("[\0-\x7f]", "", block.decode(encoding, "replace"))
        other = "utf-16" if block.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "cp1252"
        other = "utf-32" if block.startswith(codecs.BOM_UTF32) else other
        advice = f"if all of the file is in another encoding, name it, as in --encoding {other}"
        if 2 * wide.count("\ufffd") < len(wide) and other == "cp1252":
            advice = "the text around it is, so mend or delete that character"
        problem = f"byte {at:,}, after {before!r}, is not {encoding}"
        raise UserError(f"{problem}; {advice}") from error
    finally:
        file.detach()  # Or it would close `raw`.


def documents(
    blocks: Iterable[str], cuts: dict[str, str], trims: bool, marks: tuple[str, ...]
) -> Iterator[Chunk]:
    """One text, cut at each key of `cuts`, whose value then begins the next document.

    The line ends around a cut are dropped. With `trims`, so are those around the whole text.
    `marks` are a start and an end that are dropped from each document, if there are any.
    """
    rest, starts, kept = "", True, 2**16 + max(map(len, cuts), default=0)

    def chunk(text: str, is_last: bool) -> Iterator[Chunk]:
        nonlocal starts
        if trims and starts:
            text = text.lstrip("\n")
        if trims and is_last:
            text = text.rstrip("\n")
        if marks and starts:
            text = text.removeprefix(marks[0])
        if marks and is_last and text.rstrip().endswith(marks[1]):
            text = text.rstrip().removesuffix(marks[1])
        if "\0" in text:
            before = text.partition("\0")[0][-30:]
            raise UserError(f"it holds a NUL character after {before!r}; remove them")
        if text and not (starts and is_last and text.isspace()):
            yield starts, text.encode()
            starts = False
        elif starts and not trims:
            yield True, b""  # It is counted as an empty document.

    for block in blocks:
        rest += block
        for marker, beginning in cuts.items():
            rest = rest.replace(marker, CUT + beginning)
        *ended, rest = rest.split(CUT)
        for text in ended:
            trims = True
            yield from chunk(text, True)
            starts = True
        if len(rest) > 2 * kept:  # A long document goes on, but a marker may have begun.
            yield from chunk(rest[:-kept], False)
            rest = rest[-kept:]
    yield from chunk(rest, True)
