"""The arithmetic of training on a token: counted on a model, or estimated from its shape."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from configs.settings import Settings
from model import Llama, ModelConfig
from runtime import checks, machine, shortcuts


def estimate_flops(config: ModelConfig) -> int:
    """For choosing among shapes. It takes each weight to be used once, as a Llama's is."""
    weights = config.parameters
    if not config.tie_embeddings:  # The embedding is then only looked up, which is free.
        weights -= config.vocab_size * config.dim
    # In each layer, each head of a token also meets every position's key and value.
    products = weights + 2 * config.layers * config.heads * config.context * config.head_dim
    return 6 * products  # Each takes 2 operations forward and 4 backward.


def _attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * q[:-1].numel() * k[-2] * (q[-1] + v[-1])


def _attention_backward(gradient: torch.Size, *shapes: Any, **_: Any) -> int:
    return 2 * _attention(*shapes[:3])


# torch's counter lacks the CPU's kernel. For the others it adds the scores that they compute again
# in the backward pass, which is the kernel's choice and no cost of the model.
ATTENTION = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{suffix}"): formula
    for kernel in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    for suffix, formula in (("", _attention), ("_backward", _attention_backward))
}


def count_flops(model: Llama, settings: Settings, is_sampled: bool) -> int:
    """A token's share of the forward and backward pass of one sequence, by torch's counter.

    It counts matmuls, convolutions and attention, the masked half included. It leaves no trace.
    """
    tokens, options = checks.some_tokens(model, settings.context), {}
    scored = shortcuts.as_scored(settings, model.config.vocab_size).vocab_size
    if is_sampled and scored < model.config.vocab_size:
        ids = torch.arange(scored, device=tokens.device)
        tokens = tokens % scored
        options["candidates"] = checks.code_of(model).Candidates(ids, torch.zeros_like(ids), ids)
    with (
        checks.probing(model, training=True),
        torch.enable_grad(),
        FlopCounterMode(display=False, custom_mapping=ATTENTION) as counter,
    ):
        with machine.autocast("cpu" if tokens.is_meta else tokens.device.type, settings.precision):
            loss = model(tokens, tokens, **options)
        loss.backward()
    model.zero_grad()
    return counter.get_total_flops() // tokens.numel()


def count_for_run(model: Llama, settings: Settings, is_sampled: bool) -> int:
    """The count is eager, so it may not fit a GPU on which the compiled run does."""
    with suppress(torch.OutOfMemoryError):
        return count_flops(model, settings, is_sampled)
    model.zero_grad()
    with torch.device("meta"):
        shapes = type(model)(model.config, None)
    return count_flops(shapes, settings, is_sampled)


def count_without_weights(settings: Settings) -> int:
    """For a dry run, which must not need the model's memory unless an edit leaves no other way."""
    config = settings.model_config()
    small = checks.narrow_of(Llama, config)
    is_sampled = settings.negatives > 0 and shortcuts.takes_candidates(small or Llama(config, None))
    with suppress(RuntimeError):  # Routing to experts, for one, needs real values.
        with torch.device("meta"):
            shapes = Llama(config, None)
        return count_flops(shapes, settings, is_sampled)
    return count_flops(Llama(config), settings, is_sampled)
