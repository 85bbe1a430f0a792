"""What two texts share, whatever their white space, letter case, quotes and other punctuation.

A text is reduced to its letters and digits. It shares a passage with another if WINDOW of those in
a row are the same, and a document if all of that document's are.
"""

import codecs
import hashlib
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.messages import UserError
from data.text import BOUNDARY

WINDOW = 40
SAMPLING = 4  # One window in so many is looked at. Its own first letters decide which.
MOST = 2**16  # hashes of each kind that a sketch keeps, which is half a megabyte
LITTLE = 0.05  # of a text
EVERYTHING = 2**64 - 1
_FACTORS = np.random.RandomState(1).randint(2**63, size=6, dtype=np.uint64) * 2 + 1
_DROPPED, _BOUNDARY = 0, 1  # Every other code stands for a letter.
Hashes = NDArray[np.uint64]


class Sketch(NamedTuple):
    """Sorted hashes of a text's windows and documents. Of a long text, only the lowest MOST."""

    windows: Hashes
    documents: Hashes
    is_whole: bool = False  # It may have any number of hashes, and lacks none that matter.

    def merged(self, other: "Sketch") -> "Sketch":
        windows = _union(self.windows, other.windows)
        return Sketch(windows[:MOST], _union(self.documents, other.documents)[:MOST])

    def limits(self) -> list[int]:
        """For windows and for documents, the highest hash of which it knows whether it occurs."""
        kinds = self.windows, self.documents
        return [EVERYTHING if self.is_whole or len(h) < MOST else int(h[-1]) for h in kinds]

    def to_bytes(self) -> bytes:
        np.savez(file := io.BytesIO(), windows=self.windows, documents=self.documents)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Sketch":
        try:
            with np.load(io.BytesIO(path.read_bytes())) as stored:
                return cls(stored["windows"], stored["documents"])
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged; delete it") from error

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.windows.tobytes() + self.documents.tobytes()).hexdigest()


def _union(first: Hashes, second: Hashes) -> Hashes:
    """What np.union1d gives. That builds a hash table, which takes far longer than a sort."""
    hashes = np.sort(np.concatenate([first, second]))
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))


@cache
def _codes() -> NDArray[np.uint8]:
    """A byte for each character. Beyond ASCII some letters share one, which costs no accuracy."""
    codes = np.zeros(2**16, np.uint8)
    for number in range(2**16):
        kind = unicodedata.category(character := chr(number))
        if kind[0] not in "PZ" and kind not in ("Cc", "Cf", "Cs", "Sk"):
            codes[number] = 2 + ord(character.lower()[0]) % 254
    codes[ord(BOUNDARY.decode(errors="surrogateescape"))] = _BOUNDARY
    return codes


def _points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _windows(letters: bytes, sampling: int) -> tuple[NDArray[np.intp], Hashes]:
    """Where the sampled windows start, and their hashes."""
    shape = max(0, len(letters) - WINDOW + 1), WINDOW // 8
    words = np.ndarray(shape, "<u8", letters + bytes(8), strides=(1, 8))
    starts = np.flatnonzero(words[:, 0] * _FACTORS[5] <= EVERYTHING // sampling)
    hashes = np.zeros(len(starts), np.uint64)
    for number in range(WINDOW // 8):
        hashes = (hashes + words[:, number][starts]) * _FACTORS[number]
        hashes ^= hashes >> 32
    return starts, hashes


def _key(letters: bytes, before: int = 2**32) -> int:
    """A document's hash so far. Its lower half is a CRC and its upper half an Adler sum."""
    return zlib.adler32(letters, before >> 32) << 32 | zlib.crc32(letters, before % 2**32)


def _document_hashes(keys: list[int]) -> Hashes:
    return np.array(keys, np.uint64) * _FACTORS[0]


def _hashed(blocks: Iterable[bytes], sampling: int) -> Iterator[tuple[Hashes, Hashes]]:
    """The windows of each block, and the documents that end in it."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    tail, key = b"", _key(b"")
    for block in chain(blocks, [BOUNDARY]):
        codes = _codes()[_points(decoder.decode(block)).astype(np.uint16)]
        letters = codes.tobytes().replace(bytes([_DROPPED]), b"")
        first, *others = letters.split(bytes([_BOUNDARY]))
        *keys, key = _key(first, key), *map(_key, others)
        letters = b"".join([tail, first, *others])
        tail = letters[-(WINDOW - 1) :]
        yield _windows(letters, sampling)[1], _document_hashes([k for k in keys if k != _key(b"")])


class _Wanted:
    """Some hashes, and which of them have been met."""

    def __init__(self, hashes: Hashes):
        self.hashes = np.unique(hashes)
        self.met, self.may_be = np.zeros(len(self.hashes), bool), np.zeros(2**22, bool)
        self.may_be[self.hashes >> 42] = True  # A first look, which is quicker than a search.

    def meet(self, hashes: Hashes) -> None:
        hashes = hashes[self.may_be[(hashes >> 42).view(np.int64)]]
        self.met[self.hashes.searchsorted(hashes[_among(hashes, self.hashes)])] = True


def _among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    return ordered.searchsorted(hashes, "right") > ordered.searchsorted(hashes)


def scan(
    blocks: Iterable[bytes], wanted: bytes = b"", sampling: int = SAMPLING
) -> tuple[Sketch, Sketch]:
    """Read a text once. It returns all that the text has of `wanted`, and the text's sketch."""
    all_windows, all_documents = zip(*_hashed([wanted], sampling), strict=True)
    windows, documents = (
        _Wanted(np.concatenate(all_windows)),
        _Wanted(np.concatenate(all_documents)),
    )
    sketch = Sketch(np.zeros(0, np.uint64), np.zeros(0, np.uint64))
    for its_windows, its_documents in _hashed(blocks, sampling):
        windows.meet(its_windows)
        documents.meet(its_documents)
        window_limit, document_limit = sketch.limits()
        its_windows = its_windows[its_windows <= window_limit]
        its_documents = its_documents[its_documents <= document_limit]
        sketch = sketch.merged(Sketch(its_windows, its_documents))
    return Sketch(windows.hashes[windows.met], documents.hashes[documents.met], True), sketch


def share_in(blocks: Iterable[bytes], sketch: Sketch) -> float | None:
    """The share of a text's windows that a sketch's text has, or of its documents if that is more.

    It is None if the sketch knows of none of them.
    """
    hits, tried = np.zeros(2), np.zeros(2)
    for found in _hashed(blocks, SAMPLING):
        for kind, known in enumerate([sketch.windows, sketch.documents]):
            hashes = found[kind][found[kind] <= sketch.limits()[kind]]
            hits[kind] += _among(hashes, known).sum()
            tried[kind] += len(hashes)
    return float((hits / tried.clip(min=1)).max()) if tried.any() else None


def shared_bytes(
    text: bytes, sketch: Sketch, passages: bool = True, sampling: int = SAMPLING
) -> NDArray[np.bool_]:
    """For each byte of a text, whether it is in a document or a passage that a sketch has.

    A sketch knows only some windows. So a passage reaches as far as the next window that it knows
    to be absent. If the texts have much in common, a document of which it knows nothing counts too.
    """
    points = _points(text.decode(errors="surrogateescape"))
    codes, shared = _codes()[points.astype(np.uint16)], np.zeros(len(points), bool)
    window_limit, document_limit = sketch.limits()
    is_related = (share_in([text], sketch) or 0) > 0.05
    for start, end in pairwise([0, *(np.flatnonzero(codes == _BOUNDARY) + 1), len(codes) + 1]):
        places = start + np.flatnonzero(codes[start : end - 1])
        if not len(places):
            continue
        letters, document = codes[places].tobytes(), slice(start, end - 1)
        key = _document_hashes([_key(letters)])
        starts, hashes = _windows(letters, sampling)
        is_known = hashes <= window_limit
        starts, hits = starts[is_known], _among(hashes[is_known], sketch.windows)
        if _among(key, sketch.documents)[0]:
            shared[document] = True
        elif not passages or points[start] == 0:  # A conversation counts only as a whole.
            shared[document] = is_related and key[0] > document_limit
        elif not len(starts):
            lacks_its_windows = len(letters) >= WINDOW and window_limit < EVERYTHING
            shared[document] = is_related and (key[0] > document_limit or lacks_its_windows)
        else:
            firsts = np.append(0, starts[:-1] + 1)[hits]
            lasts = np.append(starts[1:] - 1, len(letters) - WINDOW)[hits] + WINDOW - 1
            for first, last in zip(places[firsts], places[lasts], strict=True):
                shared[first : last + 1] = True
    sizes = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, "right")
    sizes[(points >= 0xD800) & (points < 0xE000)] = 1  # It stands for a byte that is no UTF-8.
    return np.repeat(shared, sizes)


def without(text: bytes, shared: NDArray[np.bool_]) -> bytes:
    """A text less each line, or part of a long line, that has a shared byte."""
    kept, start = [], 0
    for document in text.split(BOUNDARY):
        marks, start = shared[start : start + len(document)], start + len(document) + 1
        if marks.any():
            lines = re.finditer(rb"(?s)[^\n]{0,200}\n|.{0,100} |.{1,100}[\x80-\xbf]*", document)
            document = b"".join(m[0] for m in lines if not marks[m.start() : m.end()].any())
        if document.strip():
            kept.append(BOUNDARY + document)
    return b"".join(kept)


def unseen(text: bytes, sketch: Sketch) -> bytes:
    """What is left of a held-out text without that which a sketch has, or nothing if hardly any is.

    Rows that are made from a template all share passages. They are then told apart as wholes.
    """
    left, documents = without(text, shared_bytes(text, sketch)), text.count(BOUNDARY)
    if len(left) < LITTLE * len(text) and documents > 1 and len(text) < 1024 * documents:
        left = without(text, shared_bytes(text, sketch, passages=False))
    return left if len(left) >= min(LITTLE * len(text), 2000) else b""
