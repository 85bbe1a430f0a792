"""The loss on a fixed text, each token scored once."""

import math
from collections.abc import Callable
from itertools import islice

import torch

from data.batches import Tokens
from model import Llama

BATCH_TOKENS = 2048  # fixed, so that the same batches are scored by any number of processes


@torch.no_grad()
def total_loss(
    model: Llama,
    tokens: Tokens,
    context: int,
    share: slice = slice(None),  # noqa: B008
    on_batch: Callable[[int], object] = lambda scored: None,
) -> float:
    """The nats summed over consecutive windows of `context` tokens, in a `share` of the batches."""
    was_training = model.training
    model.eval()
    device = model.rope.device
    batches = tokens.in_order(context, max(1, BATCH_TOKENS // context))
    total = 0.0
    for start, rows, length in islice(batches, share.start, share.stop, share.step):
        ids = torch.from_numpy(tokens.read(start, rows * length + 1)).to(device)
        total += (
            model(ids[:-1].view(rows, length), ids[1:].view(rows, length)).item() * rows * length
        )
        on_batch(rows * length)
    model.train(was_training)
    return total


def scores(nats: float, tokens: Tokens) -> dict[str, float]:
    """Nats a token, and bits a byte, which does not depend on the tokenizer."""
    return {"val_loss": nats / (tokens.count - 1), "val_bpb": nats / math.log(2) / tokens.text.size}
