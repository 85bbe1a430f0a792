"""What simple methods score on a run's held-out text.

Like the model, they learn from the training text alone, and pay for the tokens that end documents.
"""

import numpy as np

from data.corpus import Corpus

DISCOUNT = 0.75  # the usual one of Kneser-Ney smoothing
BLOCK = 2**20  # tokens that are held at a time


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
    for start in range(0, corpus.val.count, BLOCK):
        block = corpus.val.read(start, min(BLOCK + 1, corpus.val.count - start))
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
