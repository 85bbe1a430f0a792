"""Choosing a learning rate from trials, whose loss is infinite if they diverged."""

import math

from configs.settings import Settings
from runtime.optimizer import schedule

SEED = 1_000_000  # It is added to the first seed, so it is never among those that are reported.
CLEARLY = 0.02  # nats a token, or about twice the noise between seeds
MOST_TRIALS = 12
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
    if lowest == math.inf:
        return [low / 2][: MOST_TRIALS - len(losses)]
    further = {low / 2: losses[low], high * 2: losses[high]}
    return [lr for lr, loss in further.items() if loss < lowest + CLEARLY][
        : MOST_TRIALS - len(losses)
    ]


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
    edge = ""
    if best(losses) in (min(losses), max(losses)):
        edge = ", at an end of the list, so it is not tuned"
    return (
        f"On a seed that is not reported, the best learning rate for {name} was "
        f"{best(losses):g}{edge}: {trials}."
    )
