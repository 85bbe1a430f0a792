"""A comparison's loss.png: the differences with their intervals and, for one cell, the curves."""

from itertools import cycle
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analysis.comparing.judge import Judgement, in_order
from analysis.comparing.results import Cell
from analysis.plots import COLOURS, clipped, save_figure, tidy
from runtime.store.metrics import series


def plot(judged: Judgement, cells: list[Cell], path: Path) -> None:
    for axis in reversed(cells[0].labels):
        cells = in_order(cells, axis)
    rows = [(c, v, colour) for c in cells for v, colour in zip(c.variants[1:], cycle(COLOURS[1:]))]
    size = 8 if cells[1:] else 11, min(max(3.4, 1.2 + 0.45 * len(rows)), 100)
    figure = Figure(figsize=size, layout="constrained")
    *curves, axes = figure.subplots(1, 1 if cells[1:] else 2, squeeze=False)[0]
    if curves:
        _plot_curves(judged, cells[0], curves[0])
    for place, (cell, variant, colour) in enumerate(rows):
        gap = judged.gaps[cell.name, variant.name]
        seeds = list(gap.differences.by_seed.values())
        axes.plot(seeds, [place + 0.2] * len(seeds), "|", color=colour, ms=6, alpha=0.8)
        if gap.interval:
            axes.plot(gap.interval, [place, place], color=colour, lw=2.2)
        face = colour if gap.verdict in ("better", "worse", "lower", "higher") else "white"
        axes.plot([gap.mean], [place], "o", color=colour, mfc=face, mew=1.6, ms=7)
        axes.text(1.02, place, gap.verdict, transform=axes.get_yaxis_transform(), va="center")
    x_label = f"{judged.unit}; "
    if judged.best:
        x_label += f"{judged.best} is better; "
    x_label += "bars are 95% intervals, ticks are seeds"
    tidy(axes, f"Final {judged.figure} minus that of {clipped(cells[0].variants[0].name)}", x_label)
    axes.axvline(0, color="0.3", lw=0.8, zorder=1)
    names = [clipped(f"{c.name} {v.name}" if cells[1:] else v.name) for c, v, _ in rows]
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    save_figure(figure, path, 180)


def _plot_curves(judged: Judgement, cell: Cell, axes: Axes) -> None:
    for variant, colour in zip(cell.variants, cycle(COLOURS)):
        logs = [
            series(run.lines, judged.metric) for run in variant.runs.values() if not run.diverged
        ]
        if logs:
            steps = sorted(set.intersection(*(set(steps) for steps, _ in logs)))
            means = [fmean(values[at.index(step)] for at, values in logs) for step in steps]
            tokens = [
                step * variant.first.tokens / variant.first.settings["steps"] for step in steps
            ]
            axes.plot(tokens, means, "o-", color=colour, lw=1.3, ms=3, label=clipped(variant.name))
    tidy(axes, f"Mean {judged.figure} over seeds", "tokens trained on", judged.unit)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.lines:
        columns = 2 if len(cell.variants) > 5 else 1
        for label in axes.legend(frameon=False, ncols=columns).get_texts():
            label.set_parse_math(False)
