"""Choosing a learning rate from trials, whose loss is infinite if they diverged."""

import math

from analysis.comparing.sides import Side
from configs.settings import Settings
from runtime.optimizer import schedule

SEED = 1_000_000  # It is added to the first seed, so it is never among those that are reported.
CLEARLY = 0.02  # nats a token, or about twice the noise between seeds
NOISE = 0.01  # A rate that gains less than this on one seed may be no better at all.
MOST_TRIALS = 12
# A variant that differs from the baseline in one of these may need another rate.
MOVE_THE_RATE = "optimizer", "momentum", "weight_decay", "embed_lr_share", "clip", "warmup", "decay"
Losses = dict[float, float]  # by learning rate


def first_guess(settings: Settings) -> float:
    """The default rate is for `make train`. A gentler schedule, a larger batch, a narrower model
    and a shorter run each bear a higher one. The rule was fitted to the FFN study's trials."""
    assert settings.lr
    steps = range(1, settings.steps + 1, max(1, settings.steps // 100))
    gentler = 0.7 * len(steps) / sum(schedule(step, settings) for step in steps)
    shape = settings.batch_size * settings.context / 2048 * max(1, 144 / settings.dim)
    factor = gentler * shape**0.5 * (300 / settings.steps) ** 0.25 if not settings.init_from else 1
    return settings.lr * 2 ** round(math.log2(min(max(factor, 1), 4)))


def next_trials(start: float, losses: Losses) -> list[float]:
    """Halve and double the rate until the loss is clearly worse at both ends."""
    if not losses:
        return [start / 2, start, start * 2]
    low, high, lowest = min(losses), max(losses), min(losses.values())
    if ignores_rate(losses):
        return []
    if lowest == math.inf:
        return [low / 2][: MOST_TRIALS - len(losses)]
    further = {low / 2: losses[low], high * 2: losses[high]}
    return [lr for lr, loss in further.items() if loss < lowest + CLEARLY][
        : MOST_TRIALS - len(losses)
    ]


def ignores_rate(losses: Losses) -> bool:
    return len(losses) > 1 and max(losses.values()) == min(losses.values()) < math.inf


def needs_own_search(baseline: Side, side: Side) -> bool:
    """Whether its optimizer, size, batch or length is another than the baseline's."""
    names = *MOVE_THE_RATE, "dim", "layers", "batch_size", "context", "steps"
    if any(getattr(side.settings, name) != getattr(baseline.settings, name) for name in names):
        return True
    growth = side.record["parameters"] / baseline.record["parameters"]
    return side.record["optimizer"] != baseline.record["optimizer"] or abs(growth - 1) > 0.05


def best_unless_tied(losses: Losses, shared: float) -> float:
    """Two variants at rates that only noise has chosen would differ by those rates."""
    if not losses or losses.get(shared, math.inf) < min(losses.values()) + NOISE:
        return shared
    return best(losses)


def best(losses: Losses) -> float:
    return min(sorted(losses), key=losses.__getitem__)


def describe(name: str, losses: Losses) -> str:
    trials = ", ".join(
        f"{lr:g} " + (f"gave {loss:.4f}" if loss < math.inf else "diverged")
        for lr, loss in sorted(losses.items())
    )
    if min(losses.values()) == math.inf:
        return (
            f"No learning rate worked for {name}, so its runs take the lowest, untuned: {trials}."
        )
    if ignores_rate(losses):
        return f"Warning: the optimizer of {name} does not follow --lr, so it is not tuned."
    edge = ""
    if best(losses) in (min(losses), max(losses)):
        edge = ", at an end of the list, so it is not tuned"
    return (
        f"On a seed that is not reported, the best learning rate for {name} was "
        f"{best(losses):g}{edge}: {trials}."
    )
