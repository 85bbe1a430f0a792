"""How long a run will take here, from timing a few steps on made-up text."""

import math
import statistics
import time
from dataclasses import replace

import torch

from configs.settings import Settings, divisors
from model import Llama, ModelConfig
from runtime import checks, machine
from runtime.flops import estimate_flops
from runtime.optimizer import make_optimizer
from runtime.shortcuts import as_scored


def evaluation_cost(settings: Settings) -> float:
    """Of a held-out token, in training tokens: it has no backward pass, but the full softmax."""
    scored = as_scored(settings, settings.vocab_size)
    return estimate_flops(settings.model_config()) / estimate_flops(scored) / 3


def step_parts(settings: Settings, config: ModelConfig, rows: int) -> tuple[float, float]:
    """The seconds of a token's forward and backward pass, and of an update, without compiling."""
    machine.tune_process(device := settings.device)
    most = (1e14 if device == "cuda" else 1e11) / estimate_flops(config) / config.context
    rows = max(n for n in divisors(rows) if n == 1 or n <= most)
    with checks.random_weights(model := Llama(config, None).to(device)):
        optimizer, ids = make_optimizer(model, settings), checks.some_tokens(model, 2**11, rows)

        def now() -> float:
            next(model.parameters()).sum().item()  # waits for the device
            return time.perf_counter()

        gradients: list[float] = []
        updates: list[float] = []
        for _ in range(3):
            start = now()
            with machine.autocast(device, settings.precision):
                loss = model(ids, ids.flip(1))
            loss.backward()
            gradients.append((middle := now()) - start)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            updates.append(now() - middle)
    return statistics.mean(gradients[1:]) / ids.numel(), statistics.mean(updates[1:])


def expected_seconds(settings: Settings, config: ModelConfig, processes: int = 1) -> float:
    """For eager training. A large model is timed as a small one, and scaled by its FLOPs."""
    scored = as_scored(settings, config.vocab_size)
    small = replace(scored, context=min(config.context, 1024))
    if scored.parameters > 10**7:
        small = replace(small, dim=384, heads=6, kv_heads=6, ffn_dim=None, layers=2)
        small = replace(small, vocab_size=min(scored.vocab_size, 4096))
    tokens = 32_768 if settings.device == "cuda" else 4096
    rows = min(settings.batch_size, max(1, tokens // small.context))
    token, update = step_parts(settings, small, rows)
    flop = token / estimate_flops(small)
    update *= config.parameters / small.parameters
    evaluations = math.ceil(settings.steps / settings.eval_every)
    held_out = min(settings.val_bytes / 3.5, settings.tokens) * evaluations
    flops = settings.tokens * estimate_flops(scored) + held_out * estimate_flops(config) / 3
    return flops * flop / processes + settings.steps * update


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
