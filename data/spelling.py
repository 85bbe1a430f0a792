"""Token ids as text again, in bulk, to search them."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from common.messages import progress
from data.batches import Ids, Text, Tokens
from data.overlap import LITTLE, Sketch, shared_bytes
from data.text import BOUNDARY
from data.tokenizer import Tokenizer

BLOCK = 2**18  # ids at a time


def _table(tokenizer: Tokenizer) -> list[bytes]:
    table = tokenizer.token_bytes()
    for token in tokenizer.bos, *tokenizer.ends:
        table[token] = BOUNDARY
    return table


def spelt(tokens: Tokens, tokenizer: Tokenizer, most: int | None = None) -> Iterator[bytes]:
    """The text in blocks, with BOUNDARY between documents: all of it, or `most` spread over it."""
    table = _table(tokenizer)
    apart = max(BLOCK, math.ceil(tokens.count / most)) if most else BLOCK
    with progress("searching", tokens.count, "token", unit_scale=True, delay=2) as bar:
        for start in range(0, tokens.count, apart):
            ids = tokens.read(start, min(BLOCK, tokens.count - start)).tolist()
            yield b"".join([table[token] for token in ids])
            bar.update(min(apart, tokens.count - start))


def unseen_tokens(tokens: Tokens, tokenizer: Tokenizer, sketch: Sketch) -> Ids:
    """A held-out text's ids, less those that a sketch has. They are none if hardly any are left."""
    table, ids = _table(tokenizer), tokens.read(0, tokens.count)
    pieces = [table[token] for token in ids.tolist()]
    sizes = np.array([len(piece) for piece in pieces])
    before = np.append(0, shared_bytes(b"".join(pieces), sketch).cumsum())
    is_clean = before[sizes.cumsum()] == before[sizes.cumsum() - sizes]
    is_text = np.array([piece != BOUNDARY for piece in pieces])
    # A boundary goes with the text after it.
    is_clean[:-1] &= is_text[:-1] | is_clean[1:]
    if (is_clean & is_text).sum() < max(2, min(LITTLE * len(ids), 500)):
        return ids[:0]
    return ids[is_clean]


class InMemory(Tokens):
    """A few ids that no file holds. Its `text` has a size in ids."""

    def __init__(self, ids: Ids, tokenizer: Tokenizer):
        self.ids, self.count, self.scored = ids, len(ids), len(ids) - 1
        self.scored_bytes = max(1, len(tokenizer.decode(ids[1:]).encode()))
        documents = max(1, int((ids == tokenizer.bos).sum()))
        self.text = Text(len(ids), documents, hashlib.sha256(ids.tobytes()).hexdigest())

    def __del__(self) -> None:
        pass

    def read(self, start: int, count: int) -> Ids:
        return self.ids.take(range(start, start + count), mode="wrap")
