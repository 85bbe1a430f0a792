"""What a difference in loss is worth, as a multiple of the baseline's compute.

The baseline is also trained to its end at half or twice its steps, and so on. Between those runs,
its loss is taken as a straight line in the logarithm of the steps.
"""

import math
from typing import NamedTuple

import numpy as np

from analysis.comparing.results import Variant

SEEDS = 4  # for each other length
SHORTEST, LONGEST = 1 / 8, 4  # multiples of the baseline's steps
BEYOND = math.log(1.2)  # how far the line may go on past the last length


class Multiplier(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"worth {self.value:.2f} times the compute ({self.low:.2f} to {self.high:.2f})"


class Curve:
    """The loss at each length minus that at the baseline's own, as far as more steps lower it."""

    def __init__(self, baseline: Variant, metric: str):
        self.steps = baseline.first.settings["steps"]
        self.gaps = {self.steps: 0.0}
        self.errors = {self.steps: 0.0}  # half of each gap's 95% interval
        own = baseline.finals(metric)
        for steps in sorted(baseline.lengths, key=lambda n: abs(math.log(n / self.steps))):
            inner = min(self.gaps) if steps < self.steps else max(self.gaps)
            gap = baseline.lengths[steps].finals(metric) - own
            if len(gap) < 2:
                continue
            error = gap.interval()[1] - gap.mean
            change = gap.mean - self.gaps[inner]
            is_clear = change > error if steps < inner else change < -error
            if is_clear:
                self.gaps[steps], self.errors[steps] = gap.mean, error

    def lengths_to_reach(self, interval: tuple[float, float]) -> list[float]:
        """The multiples of the steps at which the baseline may have a difference in `interval`:
        the likeliest, the least and the most. They are NaN where the curve ends too soon."""
        steps = sorted(self.gaps)
        if len(steps) < 2:
            return [math.nan] * 3
        known = np.log(np.array(steps) / self.steps)
        places = np.linspace(known[0] - BEYOND, known[-1] + BEYOND, 4001)
        # Each place lies on a segment, or on the continuation of the first or the last one.
        right = np.searchsorted(known, places).clip(1, len(known) - 1)
        share = (places - known[right - 1]) / (known[right] - known[right - 1])
        gaps, errors = (np.array([of[n] for n in steps]) for of in (self.gaps, self.errors))
        gap = (1 - share) * gaps[right - 1] + share * gaps[right]
        error = abs(1 - share) * errors[right - 1] + abs(share) * errors[right]
        middle, half = sum(interval) / 2, (interval[1] - interval[0]) / 2
        likeliest = int(abs(gap - middle).argmin())
        # As in Fieller's interval, a length is possible if the two errors together allow for it.
        possible = [likeliest, *np.flatnonzero(abs(gap - middle) <= np.hypot(half, error))]
        found = likeliest, min(possible), max(possible)
        return [math.exp(places[n]) if 0 < n < len(places) - 1 else math.nan for n in found]

    def next_lengths(self, intervals: list[tuple[float, float]]) -> set[int]:
        """The steps at which to train the baseline, so that the curve covers these differences."""
        wanted = set()
        for interval in intervals:
            likeliest, least, most = self.lengths_to_reach(interval)
            if math.isnan(likeliest):  # The side of the baseline on which it lies says which way.
                wanted.add(min(self.gaps) // 2 if sum(interval) >= 0 else 2 * max(self.gaps))
            elif math.isnan(least):
                wanted.add(min(self.gaps) // 2)
            elif math.isnan(most):
                wanted.add(2 * max(self.gaps))
        least_steps = max(1, int(SHORTEST * self.steps))
        return {steps for steps in wanted if least_steps <= steps <= LONGEST * self.steps}


def multiplier_of(
    variant: Variant, baseline: Variant, interval: tuple[float, float], metric: str
) -> Multiplier | None:
    """The compute that the baseline needs to reach the variant's loss, over the variant's own."""
    lengths = Curve(baseline, metric).lengths_to_reach(interval)
    if any(map(math.isnan, lengths)) or not (variant.first.flops and baseline.first.flops):
        return None
    return Multiplier(*(length * baseline.first.flops / variant.first.flops for length in lengths))


def course(first: Multiplier, last: Multiplier) -> str:
    """What becomes of a gain or a loss. It has changed only if the two intervals lie apart."""
    before, after = (_sign(each) for each in (first, last))
    if before * after < 0:
        return "reverses"
    if last.low > first.high or last.high < first.low:
        away_from_1 = (after or before) * (last.value - first.value)
        return "grows" if away_from_1 > 0 else "fades"
    if before and after:
        return "holds"
    return "cannot tell"


def _sign(multiplier: Multiplier) -> int:
    if multiplier.low > 1:
        return 1
    return -1 if multiplier.high < 1 else 0
