"""Is a difference real? Paired t-intervals, with Holm's correction for several tests."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import nctdtr, stdtr, stdtrit

ALPHA = 0.05
MAX_SEEDS = 1000
LOOKS = 1, 2, 4, 8  # --within judges at these multiples of --seeds, and at no others.


@dataclass(frozen=True)
class Paired:
    """A figure for each seed. Subtracting two of these pairs them by seed."""

    by_seed: dict[int, float]

    def __sub__(self, other: "Paired") -> "Paired":
        return Paired(
            {s: v - other.by_seed[s] for s, v in self.by_seed.items() if s in other.by_seed}
        )

    def __len__(self) -> int:
        return len(self.by_seed)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.by_seed.values())

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """One that misses the true mean with probability `alpha`."""
        half = float(stdtrit(len(self) - 1, 1 - alpha / 2)) * self.deviation / math.sqrt(len(self))
        return self.mean - half, self.mean + half

    def p_value(self, ignored: float = 0.0) -> float:
        """That the true mean is no further from zero than `ignored`."""
        beyond = max(0.0, abs(self.mean) - ignored)
        if self.deviation == 0:
            return float(beyond == 0)
        return 2 * float(stdtr(len(self) - 1, -beyond / self.deviation * len(self) ** 0.5))

    def seeds_needed(self, tests: int, ignored: float = 0.0) -> int | None:
        """Seeds for a power of 80%, if the mean and spread so far are the true ones."""
        effect = max(0.0, abs(self.mean) - ignored) / (self.deviation or math.inf)
        for seeds in range(len(self) + 1, MAX_SEEDS + 1):
            threshold = stdtrit(seeds - 1, 1 - ALPHA / tests / 2)
            if nctdtr(seeds - 1, effect * math.sqrt(seeds), threshold) <= 0.2:
                return seeds
        return None


def verdict_of(interval: tuple[float, float], margin: float) -> str | None:
    low, high = interval
    if -margin < low and high < margin:
        return "equal"
    if high < 0:
        return "lower"
    return "higher" if low > 0 else None


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which differences are real, with at most a 5% probability that any of them is not."""
    real = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        real[index] = True
    return real
