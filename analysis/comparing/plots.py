"""A comparison's loss.png: the differences with their intervals and, for one cell, the curves."""

import textwrap
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analysis.comparing.judge import Judgement, in_order
from analysis.comparing.results import SPEEDS, Cell, Variant
from analysis.comparing.statistics import Paired
from analysis.plots import COLOURS, clipped, save_figure, tidy
from runtime.store.metrics import series


def plot(judged: Judgement, cells: list[Cell], path: Path) -> None:
    for axis in reversed(cells[0].labels):
        cells = in_order(cells, axis)
    rows = [(c, v, colour) for c in cells for v, colour in zip(c.variants[1:], cycle(COLOURS[1:]))]
    has_curves = len(cells) == 1 and judged.metric not in SPEEDS
    size = 14 if has_curves else 8, min(max(3.4, 1.2 + 0.45 * len(rows)), 100)
    figure = Figure(figsize=size, layout="constrained")
    *curves, axes = figure.subplots(1, 3 if has_curves else 1, squeeze=False)[0]
    if has_curves:
        _plot_curves(judged, cells[0], curves[0])
        _plot_differences(judged, cells[0], curves[1])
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
    save_figure(figure, path, 180)


def _by_tokens(variant: Variant, metric: str) -> dict[int, Paired]:
    """The figure of each seed, at each count of tokens at which all of its runs have logged it."""
    logs = {
        seed: dict(zip(*series(run.lines, metric), strict=True))
        for seed, run in variant.runs.items()
        if not run.diverged
    }
    steps = set.intersection(*map(set, logs.values())) if logs else set()
    tokens = variant.first.tokens // variant.first.settings["steps"]
    return {
        step * tokens: Paired({seed: log[step] for seed, log in logs.items()})
        for step in sorted(steps)
    }


def _plot_differences(judged: Judgement, cell: Cell, axes: Axes) -> None:
    baseline, *others = cell.variants
    theirs = _by_tokens(baseline, judged.metric)
    for variant, colour in zip(others, cycle(COLOURS[1:])):
        ours = _by_tokens(variant, judged.metric)
        gaps = {tokens: ours[tokens] - theirs[tokens] for tokens in ours if tokens in theirs}
        gaps = {tokens: gap for tokens, gap in gaps.items() if gap}
        axes.plot([*gaps], [gap.mean for gap in gaps.values()], "o-", color=colour, lw=1.3, ms=3)
        if gaps and min(map(len, gaps.values())) > 1:
            lows, highs = zip(*(gap.interval() for gap in gaps.values()), strict=True)
            axes.fill_between([*gaps], lows, highs, color=colour, alpha=0.2, lw=0)
    axes.axhline(0, color="0.3", lw=0.8, zorder=1)
    x_label = "tokens trained on\nbands are 95% intervals over seeds"
    tidy(axes, f"Minus {clipped(baseline.name)}, paired by seed", x_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_curves(judged: Judgement, cell: Cell, axes: Axes) -> None:
    for variant, colour in zip(cell.variants, cycle(COLOURS)):
        if points := _by_tokens(variant, judged.metric):
            means = [seeds.mean for seeds in points.values()]
            axes.plot(
                [*points], means, "o-", color=colour, lw=1.3, ms=3, label=clipped(variant.name)
            )
    tidy(axes, f"Mean {judged.figure} over seeds", "tokens trained on", judged.unit)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.lines:
        columns = 2 if len(cell.variants) > 5 else 1
        for label in axes.legend(frameon=False, ncols=columns).get_texts():
            label.set_parse_math(False)
