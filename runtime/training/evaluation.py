"""The loss on a fixed text, each token scored once."""

import math
from collections.abc import Callable
from itertools import islice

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
) -> float:
    """The nats summed over consecutive windows of `context` tokens, in a `share` of the batches.

    They come from the model's logits, so a term that model.py adds to its loss is not counted.
    """
    was_training = model.training
    model.eval()
    device = device_of(model)
    batches = tokens.in_order(context, max(1, BATCH_TOKENS // context))
    total = 0.0
    for start, rows, length in islice(batches, share.start, share.stop, share.step):
        ids = torch.from_numpy(tokens.read(start, rows * length + 1)).to(device)
        with _shortcuts.for_attention(device):
            logits = model(ids[:-1].view(rows, length))
        total += F.cross_entropy(logits.flatten(0, 1).float(), ids[1:]).item() * rows * length
        on_batch(rows * length)
    model.train(was_training)
    return total


def scores(nats: float, tokens: Tokens) -> dict[str, float]:
    """Nats a token, and bits a byte, which does not depend on the tokenizer."""
    return {"val_loss": nats / (tokens.count - 1), "val_bpb": nats / math.log(2) / tokens.text.size}
