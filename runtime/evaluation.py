"""Scoring a model on held-out text, during a run or after it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from common.messages import progress
from configs.settings import Settings
from data.batches import Tokens
from model import Llama
from runtime import checks, machine
from runtime.store.run import Run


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
    on_batch: Callable[[int], object] = lambda scored: None,
) -> tuple[float, set[int]]:
    """The nats summed over a `share` of a text's batches, and the answers that it gets wrong.

    They come from the logits, so a term that model.py adds to its own loss is not counted.
    """
    was_training, device, sums = model.training, checks.device_of(model), []
    wrong: set[int] = set()
    rows = rows or max(1, min(2048, 2**22 // model.config.vocab_size) // settings.context)
    model.eval()
    with machine.autocast(device.type, settings.precision):
        for batch in text.in_order(settings.context, rows, share):
            inputs, targets, *answers = machine.to_device(batch, device)
            logits, targets = model(inputs).flatten(0, 1).float(), targets.flatten()
            sums.append(F.cross_entropy(logits, targets, reduction="sum").item())
            if answers:  # Conversations say which answer each target is a part of.
                wrong.update(answers[0].flatten()[logits.argmax(-1) != targets].tolist())
            on_batch(int((batch[1] >= 0).sum()))
    model.train(was_training)
    return math.fsum(sums), wrong


def score(model: Llama, text: Tokens, settings: Settings) -> dict[str, float]:
    """The figures of eval.py and of `lm.score`."""
    with progress("scoring", text.scored, "token", unit_scale=True, delay=1) as bar:
        scores = text.scores(*total_loss(model, text, settings, slice(None), None, bar.update))
    perplexity = math.exp(min(scores["val_loss"], 700))  # Beyond that, exp overflows.
    sizes = {"tokens": text.scored, "bytes": text.scored_bytes, "context": settings.context}
    return {"val_loss": scores["val_loss"], "perplexity": perplexity} | scores | sizes
