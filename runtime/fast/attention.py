"""Quicker kernels for F.scaled_dot_product_attention, where torch's own choice is a slow one."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def attention_kernel(device: str, bf16: bool, fast: bool = True) -> AbstractContextManager:
    """Inside this context, `attention` below answers the model's call of torch's function.

    It computes the same for any arguments, so it serves an edited model too.
    """
    if device == "cuda":
        # Of CUDA's quick kernels only flash attention takes grouped heads. Windows builds lack it.
        flash = torch.backends.cuda.is_flash_attention_available()
        needed = not (bf16 and flash and torch.cuda.get_device_capability() >= (8, 0))
    else:
        needed = bf16 and device == "cpu"
    return QuickAttention() if fast and needed else nullcontext()


class QuickAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = attention if func is F.scaled_dot_product_attention else func
        return func(*args, **kwargs or {})


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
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
