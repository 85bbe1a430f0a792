"""Choosing a learning rate from trials, whose loss is infinite if they diverged."""

import math
from collections.abc import Callable

MOST_TRIALS = 10


def search(start: float, loss_at: Callable[[float], float]) -> dict[float, float]:
    """Double and halve the learning rate until the best one has a worse one on each side."""
    losses = {start: loss_at(start)}
    while len(losses) < MOST_TRIALS and not is_tuned(losses):
        low, high = min(losses), max(losses)
        upward = losses[high] == losses[best(losses)] < math.inf
        lr = high * 2 if upward else low / 2
        losses[lr] = loss_at(lr)
    return dict(sorted(losses.items()))


def best(losses: dict[float, float]) -> float:
    return min(sorted(losses), key=losses.__getitem__)


def is_tuned(losses: dict[float, float]) -> bool:
    return min(losses[min(losses)], losses[max(losses)]) > losses[best(losses)]


def describe(name: str, losses: dict[float, float]) -> str:
    trials = ", ".join(
        f"{lr:g} " + (f"gave {loss:.4f}" if loss < math.inf else "diverged")
        for lr, loss in sorted(losses.items())
    )
    if min(losses.values()) == math.inf:
        return (
            f"No learning rate worked for {name}, so its runs take the lowest, untuned: {trials}."
        )
    edge = "" if is_tuned(losses) else ", at an end of the list, so it is not tuned"
    return f"The best learning rate for {name} was {best(losses):g}{edge}: {trials}."
