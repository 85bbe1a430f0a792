"""The rules behind --size and --minutes.

They were fitted on code and on novels, from 0.25M to 6M parameters and up to 1,300 steps. Beyond
that they are extrapolated towards nanochat's shapes and Hoffmann et al. (2022).
"""

import math
import re
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from common.messages import UserError
from configs.settings import Settings, divisors

BEST_SIZE = 1.05e6, 0.42  # parameters that end lowest after 1e13 FLOPs, and their power of FLOPs
TOKENS_A_PARAMETER = 20  # for --size alone, as in Hoffmann et al. (2022)
FRESH_EPOCHS = 4  # up to here, repeated text is about as good as new text
MAX_EPOCHS = 16  # and beyond this, more of it only overfits
SHORT_RUN = 2000  # steps; --embed-init has not been measured on long runs
SMALLEST = 10**5
NEGATIVES = 512


def parse_size(size: str) -> float:
    number = size.strip().lower().replace("_", "")
    number = number.replace(",", "") if re.fullmatch(r"\d+(,\d{3})+", number) else number
    with suppress(ValueError):
        unit = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}.get(number[-1:])
        if 1e5 <= (count := float(number[:-1]) * unit if unit else float(number)) <= 1e10:
            return count
    raise UserError(f"--size must be from 0.1M to 10B, written like 500k or 20M, not {size}")


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(value)), least), most)


def best_size(flops: float, text_tokens: float) -> float:
    """For so much compute. A model much larger than its text only learns that by heart."""
    size, power = BEST_SIZE
    return max(SMALLEST, min(size * (flops / 1e13) ** power, 3 * text_tokens))


def outline(size: float) -> dict[str, int]:
    """What grows with a model but does not have to meet its size exactly."""
    scale = size / 1.3e6
    return {
        "layers": max(3, round(3 * scale**0.3)),
        "vocab_size": _power_of_two(4096 * scale**0.42, 4096, 65_536),
        "context": _power_of_two(128 * scale**0.42, 128, 2048),
    }


def _usual_head_dim(dim: int) -> int:
    if dim < 384:
        return 48
    return 64 if dim < 1536 else 128


def shape(size: float, settings: Settings, given: dict[str, Any]) -> dict[str, int]:
    """The width, depth and heads nearest to a size, as the model itself counts its parameters."""

    def at(dim: int, layers: int) -> dict[str, int]:
        fitting = [n for n in divisors(dim // 2) if n % given.get("kv_heads", 1) == 0] or [1]
        head_dim = _usual_head_dim(dim)
        heads = given.get("heads") or min(fitting, key=lambda n: abs(math.log(dim / n / head_dim)))
        kv_heads = given.get("kv_heads") or min(divisors(heads), key=lambda n: abs(n - heads / 2.5))
        return {"dim": dim, "layers": layers, "heads": heads, "kv_heads": kv_heads}

    def miss(values: dict[str, Any]) -> float:
        return math.log(replace(settings, **values).model_config().parameters / size)

    def nearest(options: Sequence[int], make: Callable[[int], dict[str, int]]) -> dict[str, int]:
        place = bisect(options, 0.0, key=lambda option: miss(make(option)))
        return min(map(make, options[max(0, place - 1) : place + 1]), key=lambda v: abs(miss(v)))

    usual = given.get("layers", outline(size)["layers"])
    if "dim" in given:
        return nearest([usual] if "layers" in given else range(1, 257), partial(at, given["dim"]))
    # At a multiple of 3 all FFNs are equally large, and round sizes multiply faster.
    finest = math.lcm(2 * given.get("heads", given.get("kv_heads", 1)), 4)
    unit = math.lcm(finest, 3)
    round_sizes = (384, 192, 96, 48, 24) if size > 1e7 else (96, 48, 24)
    steps = [n for n in round_sizes if n % unit == 0]
    depths = sorted(range(1, 1025), key=lambda layers: abs(math.log(layers / usual)))
    tried = []
    for step in sorted({*steps, unit, finest}, reverse=True):
        leeway = usual // 3 if step > unit else max(2, usual // 3)
        for layers in depths[: 1 if "layers" in given else 1 + leeway]:
            tried.append(nearest(range(step, 16_385, step), partial(at, layers=layers)))
            if abs(miss(tried[-1])) < 0.1:
                return tried[-1]
    return min(tried, key=lambda values: abs(miss(values)))


def sampled_vocabulary(tokens: float) -> int:
    """Under a sampled softmax a larger vocabulary costs little, but takes more tokens to learn."""
    return 1000 * min(max(round(0.03 * tokens**0.5), 4), 32)


def batch_size(tokens: float, context: int, processes: int) -> int:
    """A longer run does best with a larger batch."""
    sequences = _power_of_two(2048 * (tokens / 1e6) ** 0.5 / context, 8, 4096)
    return math.ceil(sequences / processes) * processes


def recipe(steps: int, epochs: float) -> dict[str, float]:
    """A short run needs a short memory and --embed-init; a text that repeats, regularising."""
    values = {"momentum": round(min(max(1 - 3 / steps**0.5, 0.8), 0.95), 2), "embed_init": 0.0}
    if steps <= SHORT_RUN:
        values["embed_init"] = 4.5 if epochs < 1 else 1.0
    if epochs > FRESH_EPOCHS:
        values |= {"dropout": 0.1, "weight_decay": 0.3}
    return values


def intervals(steps: int, tokens: int, evaluation: float) -> dict[str, int]:
    """From 5 to 20 evaluations, as fit about 3% of the time. The last interval is half as long, so
    that a run which --minutes lengthens a little gets no more of them."""
    every = math.ceil(steps / (int(min(max(0.03 * tokens / evaluation, 5), 20)) - 0.5))
    return {"eval_every": every, "save_every": every}
