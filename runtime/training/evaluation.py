"""The loss on a fixed text, each token scored once."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from data.batches import Tokens
from model import Llama
from runtime.fast.attention import attention_kernel
from runtime.job import to_device
from runtime.probes import device_of

BATCH_TOKENS = 2048  # fixed, so that the same batches are scored by any number of processes


@torch.no_grad()
def total_loss(
    model: Llama,
    tokens: Tokens,
    context: int,
    share: slice = slice(None),  # noqa: B008
    on_batch: Callable[[int], object] = lambda scored: None,
    rows: int | None = None,
    fast: bool = True,
) -> float:
    """The nats summed over consecutive windows of `context` tokens, in a `share` of the batches.

    They come from the model's logits, so a term that model.py adds to its loss is not counted.
    """
    was_training = model.training
    model.eval()
    device = device_of(model)
    mixed = torch.is_autocast_enabled(device.type)
    bf16, sums = mixed and torch.get_autocast_dtype(device.type) == torch.bfloat16, []
    for batch in tokens.all_examples(context, rows or max(1, BATCH_TOKENS // context), share):
        inputs, targets = to_device(batch, device)
        with attention_kernel(device.type, bf16, fast):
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
