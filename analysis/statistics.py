"""Is a difference real? Paired t-intervals, with Holm's correction for several variants."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import nctdtr, stdtr, stdtrit

ALPHA = 0.05
MAX_SEEDS = 1000
LOOKS = 1, 2, 4, 8  # --within judges at these multiples of --seeds, and at no others.


class Within(NamedTuple):
    """The rule of --within. Each interval at each look gets an equal share of the 5% (Bonferroni),
    so all of them hold together with 95%, wherever a variant stops."""

    margin: float
    shares: int  # how many differences share the 5%

    @property
    def alpha(self) -> float:
        return ALPHA / self.shares / len(LOOKS)

    def verdict(self, paired: "Paired") -> str | None:
        return verdict_of(paired.bounds(self.alpha), self.margin)


def verdict_of(interval: tuple[float, float], margin: float) -> str | None:
    low, high = interval
    if -margin < low and high < margin:
        return "equal"
    return "better" if high < 0 else "worse" if low > 0 else None


@dataclass(frozen=True)
class Paired:
    """A variant's losses minus the baseline's, one for each of at least two seeds."""

    differences: Sequence[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.differences)

    @property
    def error(self) -> float:
        return statistics.stdev(self.differences) / math.sqrt(len(self.differences))

    @property
    def interval(self) -> tuple[float, float]:
        return self.bounds(ALPHA)

    def bounds(self, alpha: float) -> tuple[float, float]:
        """An interval that misses the true difference with probability `alpha`."""
        half = float(stdtrit(len(self.differences) - 1, 1 - alpha / 2)) * self.error
        return self.mean - half, self.mean + half

    @property
    def excludes_zero(self) -> bool:
        return self.p_value < ALPHA

    @property
    def p_value(self) -> float:
        if self.error == 0:
            return float(self.mean == 0)
        return 2 * float(stdtr(len(self.differences) - 1, -abs(self.mean) / self.error))

    def seeds_needed(self, comparisons: int) -> int | None:
        """Seeds for a power of 80%, if the mean and spread so far are the true ones."""
        effect = abs(self.mean) / (statistics.stdev(self.differences) or math.inf)
        for seeds in range(len(self.differences) + 1, MAX_SEEDS + 1):
            threshold = stdtrit(seeds - 1, 1 - ALPHA / comparisons / 2)
            if nctdtr(seeds - 1, effect * math.sqrt(seeds), threshold) <= 0.2:
                return seeds
        return None


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which differences are real, with at most a 5% probability that any of them is not."""
    real = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        real[index] = True
    return real
