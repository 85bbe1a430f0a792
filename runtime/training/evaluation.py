"""The loss on a fixed text, each token scored once."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from data.batches import Tokens
from model import Llama
from runtime.fast.attention import attention_kernel
from runtime.fast.loss import can_fuse_loss, summed_cross_entropy
from runtime.job import to_device
from runtime.probes import device_of

# A batch's most. They are fixed, so that any number of processes scores the same batches.
BATCH_TOKENS, BATCH_LOGITS = 2048, 2**23


@torch.no_grad()
def total_loss(
    model: Llama,
    tokens: Tokens,
    context: int,
    share: slice = slice(None),  # noqa: B008
    on_batch: Callable[[int], object] = lambda scored: None,
    rows: int | None = None,
    fast: bool = True,
    fused: bool | None = None,
) -> float:
    """The nats summed over consecutive windows of `context` tokens, in a `share` of the batches.

    They come from the model's logits, so a term that model.py adds to its loss is not counted.
    """
    was_training = model.training
    model.eval()
    device = device_of(model)
    mixed = torch.is_autocast_enabled(device.type)
    bf16, sums = mixed and torch.get_autocast_dtype(device.type) == torch.bfloat16, []
    if fused is None:  # The trainer says so itself, since accelerate has wrapped its model.
        fused = fast and can_fuse_loss(model)
    size = BATCH_TOKENS if fused else min(BATCH_TOKENS, BATCH_LOGITS // model.config.vocab_size)
    for batch in tokens.all_examples(context, rows or max(1, size // context), share):
        inputs, targets = to_device(batch, device)
        with attention_kernel(device.type, bf16, fast):
            if fused:  # the same as below, without holding all the logits
                nats = model(inputs, targets, fused_loss=summed_cross_entropy)
            else:
                logits = model(inputs).flatten(0, 1).float()
                nats = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        # A kept tensor, however small, would keep the heap from reusing the logits' memory.
        sums.append(nats.item())
        on_batch(int((batch[1] >= 0).sum()))
    model.train(was_training)
    return math.fsum(sums)


def scores(nats: float, tokens: Tokens) -> dict[str, float]:
    """Nats a token, and bits a byte, which does not depend on the tokenizer."""
    return {"val_loss": nats / tokens.scored, "val_bpb": nats / math.log(2) / tokens.scored_bytes}
