"""A comparison's plot: the differences with their intervals, beside its curves or its ladder."""

import textwrap
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from analysis.comparing.judge import Judgement, in_order
from analysis.comparing.results import SPEEDS, Cell, Variant
from analysis.comparing.statistics import Paired
from analysis.plots import COLOURS, clipped, tidy
from runtime.store.metrics import series

NEAR = 0.025  # of the budget


def plot(judged: Judgement, cells: list[Cell]) -> Figure:
    for axis in reversed(cells[0].labels):
        cells = in_order(cells, axis)
    rows = [(c, v, colour) for c in cells for v, colour in zip(c.variants[1:], cycle(COLOURS[1:]))]
    has_curves = len(cells) == 1 and judged.metric not in SPEEDS
    computes = {cell.variants[0].first.flops for cell in cells} - {None}
    is_ladder = judged.is_loss and len(cells[0].labels) == 1 and 1 < len(cells) == len(computes)
    size = 14 if has_curves or is_ladder else 8, min(max(3.4, 1.2 + 0.45 * len(rows)), 100)
    figure = Figure(figsize=size, layout="constrained")
    *curves, axes = figure.subplots(1, 3 if has_curves or is_ladder else 1, squeeze=False)[0]
    if has_curves:
        _plot_curves(judged, cells[0], curves[0])
        _plot_differences(judged, cells[0], curves[1])
    if is_ladder:
        _plot_ladder(judged, cells, *curves)
    for place, (cell, variant, colour) in enumerate(rows):
        gap = judged.gaps[cell.name, variant.name]
        seeds = list(gap.differences.by_seed.values())
        axes.plot(seeds, [place + 0.2] * len(seeds), "|", color=colour, ms=6, alpha=0.8)
        if gap.interval:
            axes.plot(gap.interval, [place, place], color=colour, lw=2.2)
        face = colour if gap.verdict in ("better", "worse", "lower", "higher") else "white"
        axes.plot([gap.mean], [place], "o", color=colour, mfc=face, mew=1.6, ms=7)
        verdict = textwrap.fill(gap.in_words, 24)
        axes.text(1.02, place, verdict, transform=axes.get_yaxis_transform(), va="center")
    x_label = judged.unit
    if judged.best:
        x_label += f"; {judged.best} is better"
    x_label += "\nbars are 95% intervals, ticks are seeds"
    tidy(axes, f"Final {judged.figure} minus that of {clipped(cells[0].variants[0].name)}", x_label)
    axes.axvline(0, color="0.3", lw=0.8, zorder=1)
    names = [clipped(f"{c.name} {v.name}" if cells[1:] else v.name) for c, v, _ in rows]
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    return figure


def _plot_ladder(judged: Judgement, cells: list[Cell], losses: Axes, worth: Axes) -> None:
    for place, colour in zip(range(len(cells[0].variants)), cycle(COLOURS)):
        rungs = [(cell, cell.variants[place]) for cell in cells]
        rungs = [(cell, variant) for cell, variant in rungs if variant.finals(judged.metric)]
        computes = np.array([variant.first.flops for _, variant in rungs], float)
        means = [variant.finals(judged.metric).mean for _, variant in rungs]
        name = clipped(cells[0].variants[place].name)
        losses.plot(computes, means, "o-", color=colour, lw=1.3, ms=4, label=name)
        if not place:
            continue
        found = [judged.gaps[cell.name, variant.name].multiplier for cell, variant in rungs]
        values, lows, highs = np.reshape([each or [np.nan] * 3 for each in found], (-1, 3)).T
        worth.plot(computes, values, "o-", color=colour, lw=1.3, ms=4)
        worth.vlines(computes, lows, highs, color=colour, lw=2.2)
    worth.axhline(1, color="0.3", lw=0.8, zorder=1)
    baseline = clipped(cells[0].variants[0].name)
    tidy(losses, f"Final {judged.figure}", "FLOPs of a run", judged.unit)
    x_label = "FLOPs of a run\nbars are 95% intervals"
    tidy(worth, f"Worth, in the compute of {baseline}", x_label, "multiplier")
    worth.sharex(losses)
    losses.set_xscale("log")
    losses.minorticks_off()  # On a short ladder they get labels, which run into each other.
    losses.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    losses.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(losses)


def _by_budget(cell: Cell, variant: Variant, metric: str) -> dict[float, Paired]:
    """The figure of each seed, by what had been spent where all of its runs have logged it."""
    logs = {
        seed: dict(zip(*series(run.lines, metric), strict=True))
        for seed, run in variant.runs.items()
        if not run.diverged
    }
    steps = set.intersection(*map(set, logs.values())) if logs else set()
    tokens = variant.first.tokens // variant.first.settings["steps"]
    cost = tokens * cell.spent.get(variant.name, 1)
    return {
        step * cost: Paired({seed: log[step] for seed, log in logs.items()})
        for step in sorted(steps)
    }


def _interpolated(curve: dict[float, Paired], place: float) -> Paired:
    """Whole steps cannot spend exactly alike. Far from any point of the curve, it has nothing."""
    if not any(abs(place - known) <= NEAR * max(curve) for known in curve):
        return Paired({})
    seeds = next(iter(curve.values())).by_seed
    by_seed = {seed: [point.by_seed[seed] for point in curve.values()] for seed in seeds}
    return Paired({s: float(np.interp(place, [*curve], values)) for s, values in by_seed.items()})


def _plot_differences(judged: Judgement, cell: Cell, axes: Axes) -> None:
    baseline, *others = cell.variants
    theirs = _by_budget(cell, baseline, judged.metric)
    for variant, colour in zip(others, cycle(COLOURS[1:])):
        ours = _by_budget(cell, variant, judged.metric)
        gaps = {spent: ours[spent] - _interpolated(theirs, spent) for spent in ours}
        gaps = {spent: gap for spent, gap in gaps.items() if gap}
        axes.plot([*gaps], [gap.mean for gap in gaps.values()], "o-", color=colour, lw=1.3, ms=3)
        if gaps and min(map(len, gaps.values())) > 1:
            lows, highs = zip(*(gap.interval() for gap in gaps.values()), strict=True)
            axes.fill_between([*gaps], lows, highs, color=colour, alpha=0.2, lw=0)
    axes.axhline(0, color="0.3", lw=0.8, zorder=1)
    x_label = f"{cell.budget} of training\nbands are 95% intervals over seeds"
    tidy(axes, f"Minus {clipped(baseline.name)}, paired by seed", x_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_curves(judged: Judgement, cell: Cell, axes: Axes) -> None:
    for variant, colour in zip(cell.variants, cycle(COLOURS)):
        if points := _by_budget(cell, variant, judged.metric):
            means = [seeds.mean for seeds in points.values()]
            axes.plot(
                [*points], means, "o-", color=colour, lw=1.3, ms=3, label=clipped(variant.name)
            )
    tidy(axes, f"Mean {judged.figure} over seeds", f"{cell.budget} of training", judged.unit)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    if axes.lines:
        for label in axes.legend(frameon=False, ncols=2 if axes.lines[5:] else 1).get_texts():
            label.set_parse_math(False)
