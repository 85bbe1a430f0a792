"""The token file of a corpus with conversations, and batches that keep each one whole.

Its ids have 32 bits, of which two are flags. Two 64-bit counts end it: the tokens that the loss
covers, and their bytes.
"""

import random
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data import text
from data.batches import Tokens, shuffle
from data.chat.conversations import messages_of
from data.chat.template import Chat
from data.messages import progress
from data.tokenizer import Tokenizer

STARTS, UNSCORED = 2**30, 2**31
COUNTS = struct.Struct("<QQ")
IGNORED = -100  # the target that the loss leaves out


def _documents(stretches: Iterator[list[str]]) -> Iterator[Iterator[str]]:
    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        for parts in stretches:
            yield from ((number + n, part) for n, part in enumerate(parts) if part)
            number += len(parts) - 1

    return ((part for _, part in parts) for _, parts in groupby(numbered(), lambda pair: pair[0]))


def tokenize(source: Path, tokenizer: Tokenizer, target: Path) -> None:
    """The loss covers a conversation's answers, and all of any plain document among them."""
    chat, scored_tokens, scored_bytes = Chat(tokenizer), 0, 0
    with (
        target.open("wb") as file,
        closing(text.passages(source)) as stretches,
        progress("tokenizing", source.stat().st_size, "B", unit_scale=True) as bar,
    ):

        def write(
            ids: Sequence[int], scored: Sequence[bool] | bool, size: int, starts: bool
        ) -> None:
            nonlocal scored_tokens, scored_bytes
            flagged = (np.array(ids, "<u4") | np.where(scored, 0, UNSCORED)).astype("<u4")
            if starts:
                flagged[0] |= STARTS | UNSCORED
            file.write(flagged.tobytes())
            scored_tokens += int((flagged < UNSCORED).sum())
            scored_bytes += size

        for parts in _documents(stretches):
            first = next(parts)
            if first.startswith("\0"):
                document = first + "".join(parts)
                write(*chat.encode(messages_of(document)), starts=True)
                bar.update(len(document))
                continue
            write([tokenizer.bos], False, 0, starts=True)
            for part in chain([first], parts):
                write(tokenizer.encode_passages([part])[0], True, len(part.encode()), starts=False)
                bar.update(len(part))
            write([tokenizer.eos], True, 0, starts=False)
        file.write(COUNTS.pack(scored_tokens, scored_bytes))


class Packed(Tokens):
    """A row begins where a conversation does, and holds as many whole ones as fit."""

    def __init__(self, path: Path, content: text.Text):
        super().__init__(path, STARTS, content)
        self.count -= COUNTS.size // 4
        self.file.seek(4 * self.count)
        self.scored, self.scored_bytes = COUNTS.unpack(self.file.read())
        self.packings: dict[int, NDArray[np.int64]] = {}
        self.too_long = 0  # documents that the last packing had to cut

    def flagged(self, start: int, count: int) -> NDArray[np.int64]:
        self.file.seek(4 * start)
        return np.frombuffer(self.file.read(4 * min(count, self.count - start)), "<u4").astype("i8")

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        return self.flagged(start, count) % STARTS

    def first_exchange(self) -> tuple[list[int], list[int]]:
        """The ids before the first answer, and that answer's."""
        runs = groupby(self.flagged(0, 8192).tolist(), lambda token: token < UNSCORED)
        question, answer, *_ = [[token % STARTS for token in run] for _, run in runs] + [[], []]
        return question, answer

    def rows(self, context: int) -> NDArray[np.int64]:
        """(start, length, targets) of every row that has a target."""
        if context not in self.packings:
            blocks = range(0, self.count, 2**20)
            starts = (
                b + i
                for b in blocks
                for i in np.flatnonzero(self.flagged(b, 2**20) & STARTS).tolist()
            )
            rows, first, last, self.too_long = array("q"), 0, 0, 0

            def add(end: int) -> None:
                for start in range(first, end - 1, context):  # several only for a long document
                    ids = self.flagged(start, min(context + 1, end - start))
                    if targets := int((ids[1:] < UNSCORED).sum()):
                        rows.extend((start, len(ids), targets))

            for end in chain(starts, [self.count]):
                self.too_long += end - last > context + 1
                if end - first > context + 1:
                    add(last)
                    first = last
                last = end
            add(last)
            self.packings[context] = np.array(rows, np.int64).reshape(-1, 3)
        return self.packings[context]

    def shuffled(self, seed: int, rows: range, context: int) -> NDArray[np.int64]:
        table = self.rows(context)
        places = (divmod(row, len(table)) for row in rows)
        return table[
            [shuffle(i, len(table), random.Random(f"{seed} {epoch}")) for epoch, i in places]
        ]

    def stacked(self, rows: NDArray[np.int64], context: int) -> NDArray[np.int64]:
        inputs, targets = both = np.zeros((2, len(rows), context), np.int64)
        targets[:] = IGNORED
        for number, (start, length, _) in enumerate(rows.tolist()):
            ids = self.flagged(start, length)
            inputs[number, : length - 1] = ids[:-1] % STARTS
            targets[number, : length - 1] = np.where(ids[1:] < UNSCORED, ids[1:], IGNORED)
        return both

    def examples(self, seed: int, rows: range, context: int) -> NDArray[np.int64]:
        return self.stacked(self.shuffled(seed, rows, context), context)

    def count_targets(self, seed: int, rows: range, context: int) -> int:
        return int(self.shuffled(seed, rows, context)[:, 2].sum())

    def all_examples(self, context: int, rows: int, share: slice) -> Iterator[NDArray[np.int64]]:
        table = self.rows(context)
        for first in range(0, len(table), rows)[share]:
            yield self.stacked(table[first : first + rows], context)
