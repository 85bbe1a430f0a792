"""The token file of a corpus with conversations, and batches that keep each one whole.

Its ids have 32 bits, of which two are flags. Two 64-bit counts end it: the tokens that the loss
covers, and their bytes.
"""

import random
import struct
from array import array
from bisect import bisect
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.messages import progress
from data import text
from data.batches import ALL, Ids, Text, Tokens, shuffle
from data.chat.conversations import messages_of
from data.chat.template import Chat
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


def _encoded(
    stretches: Iterator[list[str]], tokenizer: Tokenizer
) -> Iterator[tuple[list[int], int]]:
    """Runs of flagged ids, each with the bytes of it that the loss covers."""
    chat = Chat(tokenizer)
    # A conversation is taken whole. A plain document stays a stream, since it may be huge.
    documents = ((next(parts), parts) for parts in _documents(stretches))
    for talks, group in groupby(documents, lambda document: document[0].startswith("\0")):
        if talks:
            conversations = (messages_of(first + "".join(rest)) for first, rest in group)
            while batch := list(islice(conversations, 256)):  # Many at a time use every core.
                for ids, scored, size in chat.encode_all(batch):
                    ids = [i if s else i | UNSCORED for i, s in zip(ids, scored, strict=True)]
                    yield [ids[0] | STARTS | UNSCORED, *ids[1:]], size
            continue
        for first, rest in group:
            yield [tokenizer.bos | STARTS | UNSCORED], 0
            for part in chain([first], rest):
                yield list(tokenizer.encode_passages([part])[0]), len(part.encode())
            yield [tokenizer.eos], 0


def tokenize(source: Path, tokenizer: Tokenizer, target: Path) -> None:
    """The loss covers a conversation's answers, and all of any plain document among them."""
    scored_tokens = scored_bytes = 0
    with (
        target.open("wb") as file,
        closing(text.passages(source)) as stretches,
        progress("tokenizing", None, "token", unit_scale=True) as bar,
    ):
        runs = _encoded(stretches, tokenizer)
        while batch := list(islice(runs, 256)):
            ids = np.fromiter(chain.from_iterable(ids for ids, _ in batch), "<u4")
            file.write(ids.tobytes())
            scored_tokens += int((ids < UNSCORED).sum())
            scored_bytes += sum(size for _, size in batch)
            bar.update(len(ids))
        file.write(COUNTS.pack(scored_tokens, scored_bytes))


def _windows(exchanges: list[tuple[int, int, int]], context: int) -> Iterator[tuple[int, int]]:
    """Cut a document into (start, end) of at most `context` + 1 tokens, between its exchanges."""
    start = end = 0
    for asked, answered, done in exchanges:
        if done - start > context + 1:
            if end:
                yield start, end
            # If even the exchange does not fit, its answer gets as much of the question as does.
            start = max(asked, min(done - context - 1, answered - max(1, context // 2)))
            while done - start > context + 1:
                yield start, start + context + 1
                start += context
        end = done
    if end:
        yield start, end


class Packed(Tokens):
    """A row begins where a conversation does, and holds as many whole ones as fit."""

    def __init__(self, path: Path, content: Text):
        super().__init__(path, STARTS, content)
        self.count -= COUNTS.size // 4
        self.file.seek(4 * self.count)
        self.scored, self.scored_bytes = COUNTS.unpack(self.file.read())
        self.packings: dict[tuple[int, bool], NDArray[np.int64]] = {}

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

    def documents(self) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
        """The start and length of each, and within it each exchange: where its question begins,
        where its answer begins, and where that ends."""
        start, asked, answered, exchanges = 0, 0, 0, []
        for block in range(0, self.count, 2**16):
            # The flags are 3 at a document's start, 2 in a question and 0 in an answer.
            flags = self.flagged(block, 2**16 + 1) // STARTS
            flags = flags if len(flags) > 2**16 else np.append(flags, 3)  # The file ends here.
            for at in (np.flatnonzero((flags[1:] != flags[:-1]) | (flags[1:] == 3)) + 1).tolist():
                place = block + at - start
                if not flags[at]:
                    answered = place
                elif not flags[at - 1]:
                    exchanges.append((asked, answered, place))
                    asked = place
                if flags[at] == 3:
                    yield start, place, exchanges
                    start, asked, exchanges = block + at, 0, []

    def context_needed(self, share: float = 0.95) -> int:
        """The context in which this share of the answers fit with their questions."""
        lengths = array(
            "q", (d - q - 1 for *_, each in self.documents() for q, a, d in each if a > q + 1)
        )
        return int(np.quantile(lengths, share, method="higher")) if lengths else 0

    def rows(self, context: int, packed: bool = True) -> NDArray[np.int64]:
        """(start, length, targets) of every row. If `packed`, short documents share one."""
        if (context, packed) not in self.packings:
            rows, open_row = array("q"), False
            for start, length, exchanges in self.documents():
                fits = length <= context + 1
                windows = [(0, length)] if fits else _windows(exchanges, context)
                for first, end in windows:
                    inside = exchanges[
                        max(0, bisect(exchanges, (first,)) - 1) : bisect(exchanges, (end,))
                    ]
                    targets = sum(max(0, min(d, end) - max(a, first + 1)) for _, a, d in inside)
                    if open_row and fits and rows[-2] + length <= context + 1:
                        rows[-2], rows[-1] = rows[-2] + length, rows[-1] + targets
                    else:
                        rows.extend((start + first, end - first, targets))
                open_row = packed and fits
            table = np.array(rows, np.int64).reshape(-1, 3)
            self.packings[context, packed] = table[table[:, 2] > 0]
        return self.packings[context, packed]

    def epoch(self, context: int) -> int:
        return max(1, len(self.rows(context))) * context

    def stacked(self, rows: NDArray[np.int64], context: int) -> NDArray[np.int64]:
        inputs, targets = both = np.zeros((2, len(rows), context), np.int64)
        targets[:] = IGNORED
        for number, (start, length, _) in enumerate(rows.tolist()):
            ids = self.flagged(start, length)
            inputs[number, : length - 1] = ids[:-1] % STARTS
            targets[number, : length - 1] = np.where(ids[1:] < UNSCORED, ids[1:], IGNORED)
        return both

    def batch(self, step: int, batch_size: int, context: int, seed: int, part: slice = ALL) -> Ids:
        table, rows = self.rows(context), range((step - 1) * batch_size, step * batch_size)[part]
        places = (divmod(row, len(table)) for row in rows)
        chosen = [shuffle(i, len(table), random.Random(f"{seed} {epoch}")) for epoch, i in places]
        return self.stacked(table[chosen], context)

    def in_order(self, context: int, rows: int, share: slice) -> Iterator[NDArray[np.int64]]:
        """Each conversation has a row to itself, so that its score depends on no other. After
        the inputs and targets comes a number for each target's answer, or else 0.
        """
        table = self.rows(context, packed=False)
        for first in range(0, len(table), rows)[share]:
            batch = table[first : first + rows]
            inputs, targets = self.stacked(batch, batch[:, 1].max() - 1)
            places = batch[:, :1] + 1 + np.arange(targets.shape[1])
            edges = self.answers.searchsorted(places, "right")  # An odd number is inside one.
            yield np.stack([inputs, targets, np.where(targets >= 0, edges % 2 * edges, 0)])

    @cached_property
    def answers(self) -> NDArray[np.int64]:
        """Where each begins and ends, in turn. A plain document has no question, and is none."""
        spans = ((s + a, s + d) for s, _, each in self.documents() for q, a, d in each if a > q + 1)
        return np.fromiter(chain.from_iterable(spans), np.int64)

    def scores(self, nats: float, wrong: set[int]) -> dict[str, float]:
        """`val_exact` is the share of answers whose every token is the model's first choice."""
        total = len(self.answers) // 2
        exact = {"val_exact": (total - len(wrong - {0})) / total} if total else {}
        return super().scores(nats, wrong) | exact
