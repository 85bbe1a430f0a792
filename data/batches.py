"""Token files, and the batch that each step takes from one."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
ALL = slice(None)


@dataclass
class Text:
    """What a text file holds."""

    size: int = 0  # in bytes
    documents: int = 0
    digest: str = ""


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Tokens:
    """A file of token ids. It is read, not mapped, so memory does not grow with its size."""

    def __init__(self, path: Path, vocab_size: int, text: Text):
        self.text, self.dtype = text, token_type(vocab_size)
        self.file = path.open("rb", buffering=0)
        self.count = path.stat().st_size // self.dtype.itemsize
        self.scored, self.scored_bytes = self.count - 1, text.size  # what the loss covers

    def __del__(self) -> None:
        self.file.close()

    def __getstate__(self) -> dict[str, Any]:
        """Sent to another process of this machine, it opens its file again."""
        state = dict(vars(self))
        if "file" in state:
            state["file"] = Path(self.file.name)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "file" in state:
            self.file = state["file"].open("rb", buffering=0)

    def read(self, start: int, count: int) -> Ids:
        """`count` ids from `start` on, going round from the file's end to its beginning."""
        self.file.seek(start % self.count * self.dtype.itemsize)
        ids = np.frombuffer(self.file.read(count * self.dtype.itemsize), self.dtype).astype("i8")
        return ids if len(ids) == count else np.concatenate([ids, self.read(0, count - len(ids))])

    def batch(self, step: int, batch_size: int, context: int, seed: int, part: slice = ALL) -> Ids:
        """A step's inputs and targets, (2, batch_size, context), or a `part` of their rows.

        Each epoch cuts the text into windows from a new offset, and takes them in a new order. All
        of that follows from the seed, so a step's batch is the same on any hardware, and after a
        resume.
        """
        windows, rows = self.count // context, []
        for row in range((step - 1) * batch_size, step * batch_size)[part]:
            epoch, index = divmod(row, windows)
            rng = random.Random(f"{seed} {epoch}")
            start = rng.randrange(self.count) + context * shuffle(index, windows, rng)
            rows.append(self.read(start, context + 1))
        ids = np.stack(rows)
        return np.stack([ids[:, :-1], ids[:, 1:]])

    def in_order(self, context: int, rows: int, share: slice) -> Iterator[Ids]:
        """A share of the batches that together make every token but the first a target once."""
        whole, rest = divmod(self.count - 1, context)
        firsts = list(range(0, whole, rows))
        if rest:  # The text's end is a shorter batch of its own.
            firsts.append(whole)
        for first in firsts[share]:
            shape = (min(rows, whole - first), context) if first < whole else (1, rest)
            ids = self.read(first * context, math.prod(shape) + 1)
            yield np.stack([ids[:-1], ids[1:]]).reshape(2, *shape)

    def scores(self, nats: float, wrong: set[int]) -> dict[str, float]:
        """A summed loss in nats a token, and in bits a byte, which compare across tokenizers."""
        return {"val_loss": nats / self.scored, "val_bpb": nats / math.log(2) / self.scored_bytes}

    def epoch(self, context: int) -> int:
        """How many tokens of batches go once through the text."""
        return self.count

    def spread_sample(self, pieces: int = 256, length: int = 2**14) -> Ids:
        """Evenly spaced pieces of the text, or all of a short one, for counting things in."""
        starts = range(0, self.count, max(length, self.count // pieces))[:pieces]
        return np.concatenate([self.read(at, min(length, self.count - at)) for at in starts])


def shuffle(index: int, size: int, rng: random.Random) -> int:
    """Where a random permutation of range(size) sends `index`, found without storing it."""
    bits = size.bit_length()
    rounds = [(rng.getrandbits(bits) | 1, rng.getrandbits(bits)) for _ in range(4)]
    while True:  # Each line permutes range(2**bits). They repeat until the result is in range.
        for multiplier, addend in rounds:
            index = (index * multiplier + addend) % 2**bits
            index ^= index >> (bits + 1) // 2
        if index < size:
            return index
