"""What simple methods score on a run's held-out text, and how much of its training text it copies.

Like the model, they learn from the training text alone, and pay for the tokens that end documents.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from data.batches import Tokens
from data.corpus import Corpus

DISCOUNT = 0.75  # the usual one of Kneser-Ney smoothing
BLOCK = 2**20  # tokens that are held at a time
SEARCHED_BLOCKS = 32


def _blocks(text: Tokens, most: int | None = None, overlap: int = 1) -> Iterator[NDArray[np.int64]]:
    """The whole text, or `most` blocks spread over it."""
    apart = max(BLOCK, math.ceil(text.count / most)) if most else BLOCK
    for start in range(0, text.count, apart):
        yield text.read(start, min(BLOCK + overlap, text.count - start))


def _counting_bits(corpus: Corpus) -> tuple[float, float]:
    """By each token's count plus one, and by counts of pairs with Kneser-Ney smoothing."""
    size, ids = corpus.tokenizer.size, corpus.train.spread_sample()
    unigram = (np.bincount(ids, minlength=size) + 1) / (len(ids) + size)
    pairs, counts = np.unique(ids[:-1] * size + ids[1:], return_counts=True)
    totals = np.bincount(ids[:-1], minlength=size)
    followers = np.bincount(pairs // size, minlength=size)
    # What the discount takes from seen pairs goes to the tokens that follow many different ones.
    backoff = (np.bincount(pairs % size, minlength=size) + 1) / (len(pairs) + size)
    by_tokens = by_pairs = 0.0
    for block in _blocks(corpus.val):
        before, after = block[:-1], block[1:]
        wanted = before * size + after
        place = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
        kept = np.where(pairs[place] == wanted, counts[place] - DISCOUNT, 0)
        p = (kept + DISCOUNT * followers[before] * backoff[after]) / totals[before].clip(min=1)
        by_pairs -= np.log2(np.where(totals[before], p, backoff[after])).sum()
        by_tokens -= np.log2(unigram[after]).sum()
    return by_tokens, by_pairs


def yardsticks(corpus: Corpus) -> dict[str, float]:
    """In bits a byte. Conversations have none, since only their answers are scored."""
    if corpus.chats:
        return {}
    bits = zip(("unigram_bpb", "bigram_bpb"), _counting_bits(corpus), strict=True)
    return {name: float(number) / corpus.val.scored_bytes for name, number in bits}


def longest_copy(ids: Sequence[int], text: Tokens) -> list[int]:
    """The longest run of these tokens that the text, or the part of it that is searched, has."""

    def as_string(tokens: Sequence[int] | NDArray[np.int64]) -> str:
        """A character for each token, so that Python's own search does the work."""
        return np.asarray(tokens, "<u4").tobytes().decode("utf-32-le", "surrogatepass")

    sample, longest = as_string(ids), ""
    for block in map(as_string, _blocks(text, SEARCHED_BLOCKS, overlap=len(ids))):
        start = 0
        while (end := start + len(longest) + 1) <= len(sample):
            if sample[start:end] in block:
                longest = sample[start:end]
            else:
                start += 1
    return [ord(character) for character in longest]
