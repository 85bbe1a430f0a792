"""torch.compile: whether it repays its time, and one simplification that torch does not make."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule, Node

from common.messages import UserError, note
from configs.settings import Settings


def repays(settings: Settings, flops_per_token: int) -> bool:
    """Compiling takes up to a minute, so it is for runs of about five minutes and more."""
    flops = flops_per_token * settings.tokens
    if settings.device == "cuda":
        return flops > 1e16 or settings.steps >= 10_000
    return settings.device == "cpu" and flops > 1e14


def choose_compile(settings: Settings, flops_per_token: int) -> Any:
    is_too_short = settings.compile == "auto" and not repays(settings, flops_per_token)
    if settings.compile == "off" or is_too_short:
        return "off"
    try:  # A missing compiler shows only when compiled code first runs.
        torch.compile(lambda x: x + 1)(torch.ones(8, device=settings.device))
    except RuntimeError as error:
        problem = f"torch.compile does not work here ({str(error).strip().splitlines()[0]})"
        if settings.compile == "on":
            needs = "Triton and a C compiler" if settings.device == "cuda" else "a C++ compiler"
            raise UserError(f"{problem}; install {needs} or use --compile off") from error
        note(f"{problem}, so training is eager")
        return "off"
    torch.compiler.reset()  # Earlier runs in this process must not use up its cache.
    return "on"


def compile_model(model: nn.Module) -> Callable[..., Any]:
    return torch.compile(model, backend=_backend)


def _backend(traced: GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    mark_causal_attention(traced)
    return compile_fx(traced, inputs)


def mark_causal_attention(traced: GraphModule) -> None:
    """Tell attention's kernel where its mask is the lower triangle, so that it skips the rest.

    The result is the same. Any other mask stays as model.py makes it.
    """
    for node in traced.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if len(node.args) == 4 and _is_lower_triangle(node.args[3]):
            node.args = node.args[:3]
            node.update_kwarg("is_causal", True)
    traced.recompile()


def _is_lower_triangle(mask: Any) -> bool:
    """Whether it is torch.ones(T, T, dtype=torch.bool).tril(0), which no other code touches."""
    if not isinstance(mask, Node) or mask.target != "tril" or mask.args[1:] != (0,):
        return False
    ones: Any = mask.args[0]
    if ones.target is not torch.ones or ones.kwargs.get("dtype") != torch.bool:
        return False
    is_square = len(ones.args) == 2 and ones.args[0] == ones.args[1] != 1
    return is_square and len(ones.users) == len(mask.users) == 1
