"""Two shortcuts to a low loss, which both leave a plain Llama: --negatives and --embed-init."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import model as model_py
from common.messages import note
from configs.settings import Settings
from data.batches import Tokens
from model import Llama, ModelConfig
from runtime import checks, machine
from runtime.job import Job

ROUND = 64  # Matmuls are quicker at round sizes, and their kernels are built once for each size.


class SampledSoftmax:
    """--negatives: estimate the training loss from a part of the vocabulary.

    Scoring every token is most of a small model's work, and nearly all of those scores only add a
    little to the softmax's denominator. A random sample of them estimates that sum well enough.
    """

    def __init__(self, settings: Settings, text: Tokens, model: Llama, job: Job):
        self.settings, self.job = settings, job
        self.is_on = settings.negatives > 0 and takes_candidates(checks.narrow(model))
        if self.is_on:  # Common tokens hold most of the denominator, so they are drawn more often.
            counts = np.bincount(text.spread_sample(), minlength=model.config.vocab_size)
            self.weights = np.float_power(counts + 1, 0.75)
        elif settings.negatives:
            note("this model's loss does not follow `candidates`, so it takes the full softmax")

    def candidates(self, step: int, batch: NDArray[np.int64]) -> Any:
        """The `Candidates` for the model's `forward`, or None if it is to score every token."""
        if not self.is_on:
            return None
        targets = batch[1][batch[1] >= 0]
        counts = self.job.sum(np.bincount(targets, minlength=len(self.weights)))
        drawn = self.draw(step, np.flatnonzero(counts))  # All processes draw the same.
        if not drawn:
            return None
        ids, log_counts, places = (machine.to_device(array, self.job.device) for array in drawn)
        if self.settings.compile == "on":  # One compiled graph serves every length.
            torch._dynamo.mark_dynamic(ids, 0)
            torch._dynamo.mark_dynamic(log_counts, 0)
        return model_py.Candidates(ids, log_counts, places)

    def draw(self, step: int, present: NDArray[np.int64]) -> list[NDArray] | None:
        """The fields of `Candidates`: the `present` tokens and others, unless that is all.

        The others are drawn by their weights (priority sampling). One that is drawn with
        probability p stands for 1 / p tokens, and adding -log p to its logit counts it so often.
        """
        weights = self.weights
        size = ROUND * math.ceil((len(present) + self.settings.negatives) / ROUND)
        if size >= len(weights):
            return None
        rng = np.random.default_rng([self.settings.seed, step])
        priorities = weights / (1 - rng.random(len(weights)))
        priorities[present] = np.inf
        order = np.argpartition(-priorities, size)
        ids, threshold = np.sort(order[:size]), priorities[order[size]]
        p = np.where(np.isin(ids, present), 1, np.minimum(1, weights[ids] / threshold))
        places = np.zeros(len(weights), np.int64)
        places[ids] = range(size)
        return [ids, -np.log(p).astype(np.float32), places]


def takes_candidates(model: Llama) -> bool:
    """The whole vocabulary in another order must give the same loss as no candidates at all."""
    with (
        checks.probing(model),
        checks.random_weights(model),
        suppress(TypeError, AttributeError, IndexError, RuntimeError),
    ):
        inputs, targets = checks.some_tokens(model, 8, rows=2)[:, None]
        ids = torch.arange(model.config.vocab_size, device=inputs.device).roll(1)
        everything = model_py.Candidates(ids, torch.zeros_like(ids).float(), ids.argsort())
        loss = model(inputs, targets, candidates=everything)
        return checks.close(loss[None], model(inputs, targets)[None])
    return False


def as_scored(settings: Settings, vocab_size: int) -> ModelConfig:
    """The model that costs what a step does, with a vocabulary of about that step's candidates."""
    distinct = (settings.batch_size * settings.context) ** 0.87  # of so many tokens of prose
    scored = ROUND * math.ceil((distinct + settings.negatives) / ROUND)
    size = min(scored, vocab_size) if settings.negatives else vocab_size
    return settings.model_config(vocab_size=size)


def _whiten(x: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns. Unlike an SVD, it has no signs to choose."""
    values, axes = torch.linalg.eigh((x.T @ x).double())
    return x @ (axes * (values + 1e-4 * values[-1] + 1e-30).rsqrt() @ axes.T).float()


def _times(matrix: Any, x: Tensor) -> Tensor:
    """A sparse matrix @ x, as weighted sums of x's rows. That is ten times as fast as scipy."""
    columns, starts, values = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    return F.embedding_bag(columns, x, starts[:-1], mode="sum", per_sample_weights=values)


def token_vectors(text: Tokens, vocab_size: int, dim: int, seed: int) -> Tensor:
    """Vectors of about length 1, which are alike for tokens that have like neighbours."""
    from scipy import sparse

    # For each token, count how often each other stands one or two places before or after it.
    ids = text.spread_sample().astype(np.int32)
    counts, blocks = np.bincount(ids, minlength=vocab_size) + 1.0, []
    for gap in 1, 2:
        ones, shape = np.ones_like(ids[gap:], np.float32), (vocab_size, vocab_size)
        if vocab_size <= 2048:  # A full table is then small, and five times as quick to count in.
            table = np.bincount(ids[:-gap] * vocab_size + ids[gap:], minlength=vocab_size**2)
            pairs = sparse.coo_array(table.reshape(shape).astype(np.float32))
        else:  # This adds the repeats up.
            pairs = sparse.csr_array((ones, (ids[:-gap], ids[gap:])), shape).tocoo()
        # They are damped, or the commonest tokens would decide everything.
        pairs.data = (pairs.data / gap / (counts[pairs.row] * counts[pairs.col]) ** 0.5) ** 0.5
        blocks += [pairs, pairs.T]
    matrix = sparse.hstack(blocks, "csr", np.float32)
    transposed = matrix.T.tocsr()
    x = torch.randn(vocab_size, dim, generator=torch.Generator().manual_seed(seed))
    for _ in range(3):  # Each round turns x towards the matrix's largest singular vectors.
        x = _times(matrix, _whiten(_times(transposed, x)))
    x = F.normalize(x)
    # One number says how common a token is, so that common ones are soon predicted first.
    x[:, 0] = 1.5 * torch.from_numpy(counts).float().log() / dim**0.5
    return x - x.mean(0)


@torch.no_grad()
def start_from_text(model: Llama, text: Tokens, length: float, seed: int) -> None:
    """--embed-init: add `token_vectors` to the embedding that model.py has initialised.

    A small model spends hundreds of steps on learning which tokens are alike, and this takes one
    second.
    """
    weights, config = dict(model.named_parameters()), model.config
    table, gain = weights.get("embed_tokens.weight"), weights.get("norm.weight")
    # With gains of one sign, each token would begin by predicting itself, and be sure of it.
    factors = min(1, 1.5 / length) * (-1) ** torch.arange(config.dim)
    fits = table is not None and table.shape == (config.vocab_size, config.dim)
    fits = fits and gain is not None and gain.shape == factors.shape
    if not (fits and _scale(model.norm, weights["norm.weight"], factors)):
        note("model.py has an embedding or a last norm of its own, so --embed-init is left out")
        return
    vectors = length * token_vectors(text, config.vocab_size, config.dim, seed)
    for name in "embed_tokens.weight", "lm_head.weight":
        if name in weights and weights[name].shape == vectors.shape:
            weights[name].add_(vectors)


def _scale(norm: nn.Module, gain: Tensor, factors: Tensor) -> bool:
    """Multiply a norm's outputs by `factors`, whether it takes `gain` as it is or as 1 + gain."""
    with checks.probing(norm):
        x, kept = (-1.0) ** torch.arange(len(gain)).view(1, 1, -1), gain.clone()
        before = norm(x)
        gain += 1
        slope = norm(x) - before
        gain.copy_(kept + ((factors - 1) * before / slope).flatten())
        if not (works := checks.close(norm(x), factors * before)):
            gain.copy_(kept)
    return works
