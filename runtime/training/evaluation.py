"""The loss on a fixed text, each token scored once."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from data.batches import Tokens
from model import Llama
from runtime._probes import device_of
from runtime.fast import _shortcuts

BATCH_TOKENS = 2048  # fixed, so that the same batches are scored by any number of processes


@torch.no_grad()
def total_loss(
    model: Llama,
    tokens: Tokens,
    context: int,
    share: slice = slice(None),  # noqa: B008
    on_batch: Callable[[int], object] = lambda scored: None,
    rows: int | None = None,
) -> float:
    """The nats summed over consecutive windows of `context` tokens, in a `share` of the batches.

    They come from the model's logits, so a term that model.py adds to its loss is not counted.
    """
    was_training = model.training
    model.eval()
    device = device_of(model)
    sums = []
    for batch in tokens.all_examples(context, rows or max(1, BATCH_TOKENS // context), share):
        inputs, targets = torch.from_numpy(batch).to(device, non_blocking=True)
        with _shortcuts.for_attention(device):
            logits = model(inputs)
        sums.append(
            F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        )
        on_batch(int((batch[1] >= 0).sum()))
    model.train(was_training)
    return math.fsum(torch.stack(sums).tolist()) if sums else 0.0  # the one wait for the device


def scores(nats: float, tokens: Tokens) -> dict[str, float]:
    """Nats a token, and bits a byte, which does not depend on the tokenizer."""
    return {"val_loss": nats / tokens.scored, "val_bpb": nats / math.log(2) / tokens.scored_bytes}
