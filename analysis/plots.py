"""loss.png, for one run and for a comparison."""

import textwrap
import warnings
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analysis.yardsticks import NAMES
from data.messages import printable
from runtime.store.logs import Line, series

if TYPE_CHECKING:  # it loads scipy, which a single run has no use for
    from analysis.comparison import Comparison

# Paul Tol's muted scheme, which readers with any common colour blindness can tell apart.
COLOURS = "#332288 #CC6677 #117733 #88CCEE #882255 #44AA99 #999933 #AA4499 #DDCC77".split()  # noqa: SIM905


def clipped(name: str) -> str:
    """A name on two short lines at most, so that it leaves the plot its room."""
    lines = textwrap.wrap(printable(name), 26)
    return "\n".join(lines if len(lines) < 3 else [lines[0], f"…{name[-25:]}"])


def tidy(axes: Axes, title: str, x_label: str, y_label: str = "") -> None:
    axes.set_title(printable(title), loc="left", parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def save_figure(figure: Figure, path: Path, dpi: int) -> None:
    with warnings.catch_warnings():  # a name in a script that the font lacks shows as boxes
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(path, dpi=dpi, format="png")


def plot_run(
    lines: list[Line], name: str, path: Path, yardsticks: dict[str, float] | None = None
) -> None:
    figure = Figure(figsize=(7, 4.7))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.22, top=0.93)
    axes = figure.subplots()
    axes.plot(
        *series(lines, "train_loss"), color=COLOURS[0], lw=1, alpha=0.6, label="training batch"
    )
    axes.plot(*series(lines, "val_loss"), "o-", color=COLOURS[1], ms=4, label="held-out text")
    if scored := [line for line in lines if line.get("val_loss") and line.get("val_bpb")]:
        best = min(scored, key=lambda line: line["val_loss"])
        label = f"best, at step {best['step']:,}: {best['val_bpb']:.2f} bits a byte"
        axes.plot(best["step"], best["val_loss"], "*", color=COLOURS[4], ms=13, label=label)
        for (key, bits), style in zip((yardsticks or {}).items(), cycle([":", "--", "-."])):
            nats = bits * best["val_loss"] / best["val_bpb"]
            axes.axhline(nats, color="0.4", lw=1, ls=style, label=f"{NAMES[key]}: {bits:.2f}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, name, "step", "loss (nats a token)")
    figure.legend(frameon=False, loc="lower center", ncols=3, fontsize=9)
    save_figure(figure, path, 130)


def plot_comparison(comparison: "Comparison", path: Path) -> None:
    """The loss curves, and beside them the differences that are too small to see there."""
    variants = comparison.variants
    figure = Figure(figsize=(11, max(3.8, 1.2 + 0.4 * len(variants))), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    for place, (variant, colour) in enumerate(zip(variants, cycle(COLOURS))):
        logs = [series(r.lines, comparison.metric) for r in variant.runs.values() if not r.diverged]
        if logs:
            steps = sorted(set.intersection(*(set(steps) for steps, _ in logs)))
            means = [fmean(values[at.index(step)] for at, values in logs) for step in steps]
            tokens = [step * variant.first.tokens_per_step for step in steps]
            curves.plot(
                tokens, means, "o-", color=colour, lw=1.3, ms=3, label=clipped(variant.name)
            )
        seeds = variant.differences
        gaps.plot(seeds, [place + 0.22] * len(seeds), "|", color=colour, ms=6, alpha=0.8)
        if variant.interval:
            gaps.plot(variant.interval, [place, place], color=colour, lw=2.2)
        if seeds or variant is comparison.baseline:
            face = colour if variant.verdict in ("better", "worse") else "white"
            gaps.plot(variant.difference or 0, place, "o", color=colour, mfc=face, mew=1.6, ms=7)
        gaps.text(1.02, place, variant.verdict, transform=gaps.get_yaxis_transform(), va="center")

    tidy(curves, "Held-out loss, mean over seeds", "tokens trained on", comparison.unit)
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    if curves.lines:
        for label in curves.legend(frameon=False, ncols=1 + (len(variants) > 5)).get_texts():
            label.set_parse_math(False)
    x_label = f"{comparison.unit}; lower is better; bars are 95% intervals, ticks are seeds"
    tidy(gaps, f"Final loss minus that of {clipped(comparison.baseline.name)}", x_label)
    gaps.axvline(0, color="0.3", lw=0.8, zorder=1)
    gaps.set_yticks(range(len(variants)), [clipped(v.name) for v in variants], parse_math=False)
    gaps.set_ylim(len(variants) - 0.4, -0.6)
    gaps.xaxis.set_major_locator(MaxNLocator(6))
    save_figure(figure, path, 180)
