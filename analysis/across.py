"""One comparison at each value of a setting: does a difference hold, shrink or change sign?"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.comparison import UNDETECTED, UNITS, Comparison, Variant, after_correction
from analysis.logs import series
from analysis.statistics import ALPHA, LOOKS, Paired, holm


@dataclass
class Cell:
    settings: dict[str, Any]  # the values that --across gave it
    labels: dict[str, str]  # and as they were typed
    folder: str
    comparison: Comparison

    def number(self, axis: str) -> float | None:
        """Its place along a setting that has an order."""
        if axis == "size":
            return self.comparison.baseline.first.record["parameters"]
        return self.settings[axis] if type(self.settings[axis]) in (int, float) else None

    @property
    def name(self) -> str:
        return " ".join(f"{name}={label}" for name, label in self.labels.items())


@dataclass
class Test:
    """Differences by seed, which are `real` if they survive the correction for every test."""

    by_seed: dict[int, float]
    real: bool = False

    @property
    def paired(self) -> Paired | None:
        return Paired(list(self.by_seed.values())) if len(self.by_seed) > 1 else None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    def __sub__(self, other: "Test") -> "Test":
        return Test(
            {s: v - other.by_seed[s] for s, v in self.by_seed.items() if s in other.by_seed}
        )

    def __str__(self) -> str:
        assert self.paired
        return "{:+.4f} (95% interval {:+.4f} to {:+.4f})".format(self.mean, *self.paired.interval)


@dataclass
class Trend:
    """A variant's difference from the baseline, along one setting with any others fixed."""

    variant: str
    axis: str
    cells: list[Cell]
    gaps: list[Test]
    changes: dict[int, Test]  # from the first cell, by the other cell's place

    @property
    def finding(self) -> str:
        if not all(test.paired for test in (*self.gaps, *self.changes.values())):
            return "cannot tell"
        signs = [math.copysign(1, gap.mean) for gap in self.gaps if gap.real]
        if changed := [place for place, change in self.changes.items() if change.real]:
            if len(set(signs)) > 1:
                return "changes sign"
            first, last = self.gaps[0], self.gaps[changed[-1]]
            if abs(last.mean) < abs(first.mean) and not (last.real and first.mean * last.mean < 0):
                return "shrinks"
            return "grows" if first.mean * last.mean > 0 else "changes"
        if len(signs) == len(self.gaps) and len(set(signs)) == 1:
            return "holds"
        return "unsettled" if signs else "no detectable difference"

    @property
    def sentence(self) -> str:
        fixed = "".join(f", at {n}={v}" for n, v in self.cells[0].labels.items() if n != self.axis)
        baseline, labels = (
            self.cells[0].comparison.baseline.name,
            [c.labels[self.axis] for c in self.cells],
        )
        start = f"Across {self.axis}{fixed}, {self.variant} minus {baseline}"
        if self.finding == "cannot tell":
            return f"{start} cannot be judged, since some cell has no verdict."
        place = max(self.changes, key=lambda n: (self.changes[n].real, n))
        change = f"from {labels[0]} to {labels[place]} it moves by {self.changes[place]}"
        if (paired := self.changes[place].paired) and paired.excludes_zero:
            change += "" if self.changes[place].real else ", which the correction does not confirm"
        found = ", ".join(label for label, gap in zip(labels, self.gaps, strict=True) if gap.real)
        verb = {
            "grows": "grows away from zero",
            "holds": "holds: it is found at every value, with no detectable change",
            "unsettled": f"is unsettled: it is found only at {found}, with no detectable change",
            "no detectable difference": "shows no detectable difference and no detectable trend",
        }.get(self.finding, self.finding)
        return f"{start} {verb}; {change}."


class Across:
    def __init__(self, cells: list[Cell]):
        self.cells, self.axes = cells, list(cells[0].settings)
        self.runs = [run for cell in cells for run in cell.comparison.runs]
        one_tokenizer = len({run.record["tokenizer"] for run in self.runs}) == 1
        self.metric = "val_loss" if one_tokenizer else "val_bpb"
        self.unit, self.names = UNITS[self.metric], [v.name for v in cells[0].comparison.others]
        self.gaps = {(c.name, v.name): self.gap(c, v) for c in cells for v in c.comparison.others}
        self.trends = [
            self.trend(name, axis, line)
            for name in self.names
            for axis in self.axes
            for line in self.lines(axis)
        ]
        self.within = cells[0].comparison.within
        changes = [test for trend in self.trends for test in trend.changes.values()]
        # Under --within the cells have their verdicts, from half of the 5%. The rest is for the
        # trends, at any of the looks.
        self.tests = changes if self.within else [*self.gaps.values(), *changes]
        factor = 2 * len(LOOKS) if self.within else 1
        real = holm([factor * test.paired.p_value if test.paired else 1.0 for test in self.tests])
        for test, is_real in zip(self.tests, real, strict=True):
            test.real = is_real

    def gap(self, cell: Cell, variant: Variant) -> Test:
        if variant.verdict in ("cannot tell", "diverged"):
            return Test({})
        gap = Test(variant.losses(self.metric)) - Test(cell.comparison.baseline.losses(self.metric))
        gap.real = variant.verdict in ("better", "worse")
        return gap

    def interval(self, cell: Cell, variant: Variant) -> tuple[float, float] | None:
        paired = self.gaps[cell.name, variant.name].paired
        return paired.bounds(self.within.alpha if self.within else ALPHA) if paired else None

    def verdict(self, cell: Cell, variant: Variant) -> str:
        gap = self.gaps[cell.name, variant.name]
        if not gap.paired or self.within:
            return f"{variant.verdict} ({variant.remark})"
        if gap.real:
            return "better" if gap.mean < 0 else "worse"
        excluded = gap.paired.excludes_zero
        return f"{UNDETECTED} ({after_correction(len(self.tests))})" if excluded else UNDETECTED

    def is_ordered(self, axis: str) -> bool:
        return all(cell.number(axis) is not None for cell in self.cells)

    def lines(self, axis: str) -> list[list[Cell]]:
        """The groups of cells that differ in this setting alone."""
        lines = defaultdict(list)
        for cell in self.cells:
            lines[tuple(v for name, v in cell.labels.items() if name != axis)].append(cell)
        return [self.in_order(line, axis) for line in lines.values() if len(line) > 1]

    def in_order(self, cells: list[Cell], axis: str) -> list[Cell]:
        return sorted(cells, key=lambda c: c.number(axis) or 0) if self.is_ordered(axis) else cells

    def trend(self, variant: str, axis: str, line: list[Cell]) -> Trend:
        """A number's largest value is set against its smallest, other values against the first."""
        gaps = [self.gaps[cell.name, variant] for cell in line]
        places = [len(line) - 1] if self.is_ordered(axis) else range(1, len(line))
        return Trend(variant, axis, line, gaps, {n: gaps[n] - gaps[0] for n in places})

    def worth(self, trend: Trend, place: int) -> dict[str, list[float]] | None:
        """The shares of the baseline's tokens and time that the variant needs for a cell's loss,
        each as an estimate and its interval. None where some seed would leave the cells."""
        if trend.axis != "steps" or trend.finding == "cannot tell":
            return None
        index, base = self.names.index(trend.variant), trend.cells[place].comparison.baseline
        logs: dict[str, list[float]] = {"tokens": [], "time": []}
        # Under --within, the cells may have stopped at different numbers of seeds.
        seeds = set.intersection(*(set(gap.by_seed) for gap in trend.gaps))
        for seed, target in base.losses(self.metric).items():
            if seed not in seeds:
                continue
            runs = [cell.comparison.others[index].runs[seed] for cell in trend.cells]
            gains = [-run.lines[-1][self.metric] for run in runs]
            if gains != sorted(gains) or not gains[0] <= -target <= gains[-1]:
                return None
            tokens = np.interp(-target, gains, [math.log(run.tokens) for run in runs])
            speeds = [
                statistics.median(series(r.lines, "tokens_per_s")[1])
                for r in (base.runs[seed], runs[place])
            ]
            logs["tokens"].append(float(tokens) - math.log(base.runs[seed].tokens))
            logs["time"].append(logs["tokens"][-1] + math.log(speeds[0] / speeds[1]))
        pairs = {name: Paired(values) for name, values in logs.items()}
        return {name: [*map(math.exp, (p.mean, *p.interval))] for name, p in pairs.items()}
