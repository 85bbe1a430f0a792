"""Faster stand-ins for two of torch's own operations: attention, and the output layer's loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # the target that F.cross_entropy leaves out


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """F.scaled_dot_product_attention, by a quicker way where there is one."""
    q, k, v = query, key, value
    grouped = options.get("enable_gqa") and q.ndim == 4 and k.shape == v.shape
    if q.is_cpu and v.dtype == torch.bfloat16 and attn_mask is None:
        # torch's fused CPU kernel has a bf16 backward pass over four times as slow as its fp32 one.
        usual = grouped and is_causal and not dropout_p and options.get("scale") is None
        if usual and q.shape[2] == k.shape[2] <= 512:
            return attend_by_matmuls(q.bfloat16(), k.bfloat16(), v)
        with torch.autocast("cpu", enabled=False):
            q, k, v = q.float(), k.float(), v.float()
            return attention(q, k, v, None, dropout_p, is_causal, **options).bfloat16()
    if q.is_cuda and grouped:  # without flash attention, they would take CUDA's slowest kernel
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)


def attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, spelled out. It stores the T x S scores, so it is for short contexts."""
    (B, heads, T, H), (_, kv_heads, S, _) = q.shape, k.shape
    if T > 128:  # a band of queries can skip the keys after it: 5% of a step at context 256
        bands = zip(q.split(64, 2), range(S - T + 64, S + 64, 64), strict=True)
        return torch.cat([attend_by_matmuls(b, k[:, :, :n], v[:, :, :n]) for b, n in bands], 2)
    future = q.new_full((T, S), -torch.inf).triu(S - T + 1).repeat(heads // kv_heads, 1)
    q = q.reshape(B * kv_heads, -1, H)  # the heads that share keys, one below the other
    scores = torch.baddbmm(future, q, k.flatten(0, 1).mT, alpha=H**-0.5)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(B, heads, T, H)


class OutputLoss(torch.autograd.Function):
    """cross_entropy(x @ weight.T, targets) with its gradients, in fewer passes over the logits.

    That takes a fifth off a small model's step on a CPU. torch.compile does the like by itself.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        kept = targets != IGNORED
        x_grads, weight_grad, losses = [], torch.zeros_like(weight), []
        for rows, wanted in zip(x[kept].split(512), targets[kept].split(512), strict=True):
            logits = F.linear(rows, weight)
            p = logits.softmax(-1)  # sums in fp32 whatever the type, so only its result is rounded
            loss = -p.gather(1, wanted[:, None])[:, 0].float().log()
            if (loss > 80).any():  # such chances are too small for fp32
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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * (grad / ctx.count), weight_grad * (grad / ctx.count), None
