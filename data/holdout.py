"""Which part of a text is held out, so that the score is of text that was never trained on."""

import heapq
import math
import random
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data.gathering import Gathered
from data.text import BOUNDARY, CHUNK, MANY_DOCUMENTS

HELD_OUT = 0.1
WHOLE, PASSAGE = 4096, 1024  # bytes; a longer document is cut into passages of about the second
WINDOW = 64  # bytes; those before a line's end decide whether a passage ends there
_FACTORS = np.random.RandomState(0).randint(2**63, size=WINDOW // 8, dtype=np.uint64) * 2 + 1
Span = tuple[int, int]  # where some bytes of the gathered text begin and end


def window_hashes(text: bytes, step: int = 1, at: np.ndarray | slice = slice(None)) -> np.ndarray:  # noqa: B008
    """Of the windows that start at each multiple of `step`, or `at` some of those."""
    shape = max(0, (len(text) - WINDOW) // step + 1), WINDOW // 8
    return np.ndarray(shape, np.uint64, text + bytes(8), strides=(step, 8))[at] @ _FACTORS


def _cuts(text: bytes) -> Iterator[int]:
    """Where passages end: at some ends of lines or sentences, as the bytes before them decide."""
    codes = np.frombuffer(text, np.uint8)
    last, before = codes[WINDOW:], codes[WINDOW - 1 : -1]
    is_end = (last == ord("\n")) | (last == ord(" ")) & (before == ord("."))
    ends = np.flatnonzero(is_end) + WINDOW + 1
    hashes = window_hashes(text, at=ends - WINDOW)
    chances = np.diff(ends, prepend=0) / PASSAGE
    start = 0
    for end in *ends[(hashes ^ hashes >> 29) * _FACTORS[0] / 2.0**64 < chances].tolist(), len(text):
        while end - start > 2 * WHOLE:  # There is no such end, so a space has to do.
            start = max(text.rfind(b" ", start, start + PASSAGE), start + PASSAGE // 2)
            yield start
        if end - start >= PASSAGE // 4 or end == len(text):
            yield (start := end)


def _units(gathered: Gathered) -> Iterator[tuple[int, int, int, bool]]:
    """The hash, start and end of each document or passage, and whether it is a conversation."""
    with gathered.path.open("rb") as file:
        start = 0
        for signed in gathered.lengths():
            first, end = start, start + abs(signed)
            if signed <= WHOLE:
                yield zlib.crc32(file.read(abs(signed))), start, end, signed < 0
                start = end
            while start < end:
                file.seek(start)
                block, at = file.read(min(CHUNK, end - start)), 0
                for cut in _cuts(block):
                    if cut < len(block) or start + cut == end:  # Else the next block goes on.
                        # A later passage is known by its start, since more may be appended to it.
                        known_by = block[at : cut if start + at == first else min(cut, at + 256)]
                        yield zlib.crc32(known_by), start + at, start + cut, False
                        at = cut
                start += at


def by_content(gathered: Gathered, cap: int) -> tuple[list[Span], bool]:
    """The documents and passages whose hash is in the lowest tenth, and whether `cap` left some.

    The lowest hashes come first. So more documents, or another order, hold out no trained text.
    """
    budget, size, capped = min(cap, gathered.size // 2), 0, False
    heap: list[tuple[float, int, int]] = []  # The highest hash is on top.
    limit, lowest, copies = HELD_OUT, math.inf, list[tuple[int, int, bool]]()
    for crc, start, end, is_talk in _units(gathered):
        share = (crc * 0x9E3779B97F4A7C15 % 2**64) / 2**64  # A CRC alone keeps patterns of rows.
        if is_talk and end - start > 4 * WHOLE:  # So long a one would be most of the score.
            share += 1
        if share < lowest:
            lowest, copies = share, []
        if share == lowest:
            copies.append((start, end, is_talk))
        if share < limit:
            heapq.heappush(heap, (-share, start, end))
            size += end - start
            while size > budget:
                negative, first, last = heapq.heappop(heap)
                size, limit, capped = size - (last - first), -negative, budget == cap
    if heap:
        return sorted((start, end) for _, start, end in heap), capped
    # A small text, or a small cap, gives its lowest hash alone, or only the end of that.
    if sum(end - start for start, end, _ in copies) <= budget:
        return [(start, end) for start, end, _ in copies], capped
    start, end, is_talk = copies[0]
    most = end - start if is_talk else min(cap, math.ceil(HELD_OUT * gathered.size))
    return [(max(start, end - most), end)], capped


def by_position(gathered: Gathered, cap: int) -> tuple[list[Span], bool]:
    """A few documents each give their last tenth. Many give whole ones, or the last 16 kB of long
    ones, at even distances through the corpus."""
    budget = min(cap, tenth := math.ceil(gathered.size * HELD_OUT))
    least = min(budget, 16_384) if gathered.documents >= MANY_DOCUMENTS else 0
    # A conversation is held out whole or not at all, so a very long one would be nearly all of it.
    longest = max(budget / 4, 2 * gathered.size / max(1, gathered.documents))
    seen, taken, spans = 0, 0, []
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
        if held:
            spans.append((seen - held, seen))
    return spans, budget < tenth


def split(
    gathered: Gathered, spans: list[Span], kept: Path, held: Path, mixing: bool = False
) -> None:
    """Write the spans to one text, and the rest to another.

    With `mixing`, short training documents are shuffled, or a model would learn sorted rows from
    their neighbours.
    """
    waiting, short, flushed, rng = spans[::-1], list[bytes](), 0, random.Random(0)
    with gathered.path.open("rb") as file, kept.open("wb") as train, held.open("wb") as val:
        end = at = 0
        for length in map(abs, gathered.lengths()):
            end, begun = end + length, set()
            while at < end:
                is_held = bool(waiting) and waiting[-1][0] <= at
                limit = min(waiting[-1][0] if waiting else end, end, at + CHUNK)
                stop = waiting.pop()[1] if is_held else limit
                piece = file.read(max(0, stop - at))
                while at + len(piece) < end and file.peek(1)[0] & 0xC0 == 0x80:
                    piece += file.read(1)  # The cut was inside a character.
                if mixing and not is_held and len(piece) == length <= WHOLE:
                    short.append(BOUNDARY + piece)
                elif piece:
                    target = val if is_held else train
                    target.write(piece if is_held in begun else BOUNDARY + piece)
                    begun.add(is_held)
                at += len(piece)
            while waiting and waiting[-1][1] <= at:
                waiting.pop()
            if at - flushed > 2 * CHUNK or at == gathered.size:
                rng.shuffle(short)
                train.writelines(short)
                short, flushed = [], at
