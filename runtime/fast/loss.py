"""The output layer and its cross-entropy in one, for `Llama.forward(..., fused_loss=)`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Llama
from runtime.fast import edits

IGNORED = -100  # the target that F.cross_entropy leaves out


def can_fuse_loss(model: Llama) -> bool:
    """It is for CPUs, where it takes a fifth off a small model's eager step."""
    return edits.has_stock_loss(model) and model.head.weight.is_cpu


def fused_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """cross_entropy(x @ weight.T, targets), for x (B, T, D) and targets (B, T)."""
    return OutputLoss.apply(x.flatten(0, 1), weight, targets.flatten())


def summed_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The sum in place of the mean, for evaluation. It takes 512 of the vocabulary at a time."""
    x, targets = x[targets != IGNORED], targets[targets != IGNORED]
    wanted = torch.zeros(len(x))
    log_sum = torch.full([len(x)], -torch.inf)
    for part, rows in enumerate(weight.split(512)):
        logits, here = F.linear(x, rows).float(), targets // 512 == part
        wanted[here] = logits[here, targets[here] % 512]
        log_sum = log_sum.logaddexp(logits.logsumexp(-1))
    return (log_sum - wanted).sum()


class OutputLoss(torch.autograd.Function):
    """Computes the gradients along with the loss, 512 rows at a time, while their logits are
    still in the processor's cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        kept = targets != IGNORED
        x_grads, weight_grad, losses = [], torch.zeros_like(weight), []
        for rows, wanted in zip(x[kept].split(512), targets[kept].split(512), strict=True):
            logits = F.linear(rows, weight, offsets)
            p = logits.softmax(-1)  # sums in fp32 whatever the type, so only its result is rounded
            loss = -p.gather(1, wanted[:, None])[:, 0].float().log()
            if (loss > 80).any():  # such probabilities are too small for fp32
                loss = F.cross_entropy(logits.float(), wanted, reduction="none")
            losses.append(loss)
            p[torch.arange(len(wanted)), wanted] -= 1  # now the loss's gradient at the logits
            x_grads.append(p @ weight)
            weight_grad += p.T @ rows
        x_grad = torch.zeros_like(x).index_put_([kept], torch.cat(x_grads).to(x.dtype))
        ctx.save_for_backward(x_grad, weight_grad)
        ctx.count = max(1, int(kept.sum()))
        return torch.cat(losses).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * (grad / ctx.count), weight_grad * (grad / ctx.count), None, None
