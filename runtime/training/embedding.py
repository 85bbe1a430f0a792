"""--embed-init: start the embedding from which tokens stand near which in the training text.

A small model spends its first hundreds of steps on learning that, and counting it takes a second.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.batches import Tokens
from data.messages import note
from model import Llama

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def cooccurrences(text: Tokens, vocab_size: int) -> tuple["csr_array", Tensor]:
    """For each token, how often each other stands one or two before or after it; and its count."""
    from scipy import sparse

    ids = text.spread_sample().astype(np.int32)
    counts, blocks = np.bincount(ids, minlength=vocab_size) + 1.0, []
    for gap in 1, 2:
        ones, shape = np.ones_like(ids[gap:], np.float32), (vocab_size, vocab_size)
        pairs = sparse.csr_array((ones, (ids[:-gap], ids[gap:])), shape).tocoo()  # adds repeats up
        # Damped, or the commonest tokens would decide everything.
        pairs.data = (pairs.data / gap / (counts[pairs.row] * counts[pairs.col]) ** 0.5) ** 0.5
        blocks += [pairs, pairs.T]
    return sparse.hstack(blocks, "csr", np.float32), torch.from_numpy(counts).float()


def whiten(x: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns. Unlike an SVD, it has no signs to choose."""
    values, axes = torch.linalg.eigh((x.T @ x).double())
    return x @ (axes * (values + 1e-4 * values[-1] + 1e-30).rsqrt() @ axes.T).float()


def token_vectors(text: Tokens, vocab_size: int, dim: int, seed: int) -> Tensor:
    """Of length about 1, and alike for tokens that have like neighbours."""
    matrix, counts = cooccurrences(text, vocab_size)
    x = torch.randn(vocab_size, dim, generator=torch.Generator().manual_seed(seed % 2**64))
    for _ in range(3):  # each round turns x towards the matrix's largest singular vectors
        x = torch.from_numpy(matrix @ whiten(torch.from_numpy(matrix.T @ x.numpy())).numpy())
    x = F.normalize(x)
    x[:, 0] = 1.5 * counts.log() / dim**0.5  # So common tokens are soon predicted first.
    return x - x.mean(0)


@torch.no_grad()
def start_from_text(model: Llama, text: Tokens, length: float, seed: int) -> None:
    """Add the vectors to the embedding that model.py has initialised."""
    weights, config = dict(model.named_parameters()), model.config
    table, gain = weights.get("embed_tokens.weight"), weights.get("norm.weight")
    if table is None or gain is None or table.shape != (config.vocab_size, *gain.shape):
        note("model.py has an embedding or a last norm of its own, so --embed-init is left out")
        return
    vectors = length * token_vectors(text, config.vocab_size, len(gain), seed)
    for name in "embed_tokens.weight", "lm_head.weight":
        if name in weights and weights[name].shape == vectors.shape:
            weights[name].add_(vectors)
    # With gains of one sign, each token would begin by predicting itself, and be sure of it.
    gain.mul_(min(1, 1.5 / length) * (-1) ** torch.arange(len(gain)))


@torch.no_grad()
def refresh_from_text(model: Llama, text: Tokens, tokens: int, seed: int) -> None:
    """Give a briefly trained model the same head start on new text, for a run of `tokens`."""
    if text.count < 2 * tokens:  # It would learn a smaller text by heart, and forget the old one.
        return
    tables = [
        table
        for name, table in model.named_parameters()
        if name in ("embed_tokens.weight", "lm_head.weight")
    ]
    for table in tables:
        old = table.cpu()
        vectors = token_vectors(text, len(old), old.shape[1], seed)
        # Their axes mean nothing, so turn them to lie closest to the embedding (Procrustes).
        u, _, vh = torch.linalg.svd(vectors.T @ old)
        new = vectors @ u @ vh * (old.norm() / vectors.norm())
        occurs = torch.from_numpy(np.bincount(text.spread_sample(), minlength=len(old)) > 0)
        table.copy_(old.lerp(new, 0.5 * occurs[:, None].to(old)))
