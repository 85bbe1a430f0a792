"""Scoring a model on held-out text, during a run or after it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from common.messages import progress
from configs.settings import Settings
from data.batches import Tokens
from model import Llama
from runtime import checks, machine
from runtime.store.run import Run

# It gets the loss at each position of a batch, (B, T), and whether that position is scored.
OnBatch = Callable[[np.ndarray, np.ndarray], object]


def evaluate(run: Run, batches: int | None = None) -> dict[str, float]:
    """Score the held-out text, or its first `batches`. A loss that is not finite ends the run."""
    job, text = run.job, run.corpus.val
    rows = run.micro_batch_size if job.device.type == "cuda" else None  # enough to fill a GPU
    share = slice(job.rank, batches, job.size)  # Each process takes its own.
    nats, wrong = total_loss(run.model, text, run.settings, share, rows)
    scores = text.scores(job.sum(nats), set().union(*job.gather(wrong)))
    run.check_finite(scores["val_loss"])
    return scores


@torch.no_grad()
def total_loss(
    model: Llama,
    text: Tokens,
    settings: Settings,
    share: slice,
    rows: int | None = None,
    on_batch: OnBatch | None = None,
) -> tuple[float, set[int]]:
    """The nats summed over a `share` of a text's batches, and the answers that it gets wrong.

    They come from the logits, so a term that model.py adds to its own loss is not counted.
    """
    was_training, device, sums = model.training, checks.device_of(model), []
    wrong: set[int] = set()
    rows = rows or max(1, min(2048, 2**22 // model.config.vocab_size) // settings.context)
    model.eval()

    def add(batch: np.ndarray) -> None:
        """Its logits are freed as it returns, before the next batch makes its own."""
        inputs, targets, *answers = machine.to_device(batch, device)
        logits, targets = model(inputs).flatten(0, 1).float(), targets.flatten()
        log_probabilities = logits.log_softmax(-1)
        sums.append(F.nll_loss(log_probabilities, targets, reduction="sum").item())
        if answers:  # Conversations say which answer each target is a part of.
            wrong.update(answers[0].flatten()[logits.argmax(-1) != targets].tolist())
        if on_batch:
            losses = F.nll_loss(log_probabilities, targets, reduction="none")
            on_batch(losses.view(inputs.shape).cpu().numpy(), batch[1] >= 0)

    with machine.autocast(device.type, settings.precision):
        for batch in text.in_order(settings.context, rows, share):
            add(batch)
    model.train(was_training)
    return math.fsum(sums), wrong


class ByPosition:
    """An `OnBatch` that adds the losses up by their place in the window."""

    def __init__(self, context: int):
        self.nats, self.counts = np.zeros(context), np.zeros(context, int)

    def __call__(self, losses: np.ndarray, is_scored: np.ndarray) -> None:
        self.nats[: losses.shape[1]] += losses.sum(0)
        self.counts[: losses.shape[1]] += is_scored.sum(0)

    def bands(self) -> list[dict[str, float]]:
        """Positions 1, 2, 3 to 4, 5 to 8 and so on. Position n predicts from n tokens."""
        bands, start = [], 0
        while start < len(self.nats):
            end = min(max(1, 2 * start), len(self.nats))
            if tokens := int(self.counts[start:end].sum()):
                loss = float(self.nats[start:end].sum() / tokens)
                bands.append({"first": start + 1, "last": end, "tokens": tokens, "val_loss": loss})
            start = end
        return bands


def score(
    model: Llama, text: Tokens, settings: Settings, on_batch: OnBatch | None = None
) -> dict[str, Any]:
    """The figures of eval.py and of `lm.score`."""

    def advance(losses: np.ndarray, is_scored: np.ndarray) -> None:
        bar.update(int(is_scored.sum()))
        if on_batch:
            on_batch(losses, is_scored)

    with progress("scoring", text.scored, "token", unit_scale=True, delay=1) as bar:
        scores = text.scores(*total_loss(model, text, settings, slice(None), None, advance))
    perplexity = math.exp(min(scores["val_loss"], 700))  # Beyond that, exp overflows.
    sizes = {"tokens": text.scored, "bytes": text.scored_bytes, "context": settings.context}
    return {"val_loss": scores["val_loss"], "perplexity": perplexity} | scores | sizes
