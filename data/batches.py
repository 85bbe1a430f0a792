"""Token files, and the batch that each step takes from one."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass
class Text:
    """What a text file holds."""

    size: int = 0  # bytes, boundaries aside
    documents: int = 0
    digest: str = ""


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Tokens:
    """A file of token ids. It is read, not mapped, so memory does not grow with its size."""

    def __init__(self, path: Path, vocab_size: int, text: Text):
        self.text = text
        self.dtype = token_type(vocab_size)
        self.file = path.open("rb", buffering=0)
        self.count = path.stat().st_size // self.dtype.itemsize
        self.scored, self.scored_bytes = self.count - 1, text.size  # what the loss covers

    def __del__(self) -> None:
        self.file.close()

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        """`count` ids from `start` on, going round from the file's end to its beginning."""
        self.file.seek(start % self.count * self.dtype.itemsize)
        data = self.file.read(count * self.dtype.itemsize)
        ids = np.frombuffer(data, self.dtype).astype(np.int64)
        return ids if len(ids) == count else np.concatenate([ids, self.read(0, count - len(ids))])

    def spread_sample(self, pieces: int = 256, length: int = 2**14) -> NDArray[np.int64]:
        """Evenly spaced pieces of the text, or all of a short one, for counting things in."""
        starts = range(0, self.count, max(length, self.count // pieces))[:pieces]
        return np.concatenate([self.read(at, min(length, self.count - at)) for at in starts])

    def batch(self, seed: int, rows: range, context: int) -> NDArray[np.int64]:
        """Rows of the endless sequence of training windows that `seed` stands for.

        Each epoch cuts the text into windows from a new offset and takes them in a new order.
        A window has `context` inputs and one more token, the last target.
        """
        windows = self.count // context
        batch = []
        for row in rows:
            epoch, index = divmod(row, windows)
            keys = random.Random(f"{seed} {epoch}")
            offset = keys.randrange(self.count)
            batch.append(self.read(offset + context * shuffle(index, windows, keys), context + 1))
        return np.stack(batch)

    def examples(self, seed: int, rows: range, context: int) -> NDArray[np.int64]:
        """Inputs and targets, (2, rows, context): each token is to predict the next."""
        batch = self.batch(seed, rows, context)
        return np.stack([batch[:, :-1], batch[:, 1:]])

    def epoch(self, context: int) -> int:
        """How many tokens of batches go once through the text."""
        return self.count

    def count_targets(self, seed: int, rows: range, context: int) -> int:
        return len(rows) * context

    def all_examples(self, context: int, rows: int, share: slice) -> Iterator[NDArray[np.int64]]:
        """A share of the batches that together hold every target once."""
        batches = islice(self.in_order(context, rows), share.start, share.stop, share.step)
        for start, count, length in batches:
            ids = self.read(start, count * length + 1)
            yield np.stack([ids[:-1], ids[1:]]).reshape(2, count, length)

    def in_order(self, context: int, rows: int) -> Iterator[tuple[int, int, int]]:
        """(start, rows, length) of batches that make every token but the first a target once."""
        whole, rest = divmod(self.count - 1, context)
        for first in range(0, whole, rows):
            yield first * context, min(rows, whole - first), context
        if rest:
            yield whole * context, 1, rest


def shuffle(index: int, size: int, keys: random.Random) -> int:
    """Where a random permutation of range(size) sends `index`, found without storing it."""
    bits = size.bit_length()
    rounds = [(keys.getrandbits(bits) | 1, keys.getrandbits(bits)) for _ in range(4)]
    while True:  # each line permutes range(2**bits); repeat until the result is in range
        for multiplier, addend in rounds:
            index = (index * multiplier + addend) % 2**bits
            index ^= index >> (bits + 1) // 2
        if index < size:
            return index
