"""loss.png, for one run and for a comparison."""

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from common.messages import printable
from runtime.store.metrics import Line, series

if TYPE_CHECKING:  # matplotlib takes half a second to load, so only a plot does that.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Paul Tol's muted scheme, which readers with any common colour blindness can tell apart.
COLOURS = "#332288 #CC6677 #117733 #88CCEE #882255 #44AA99 #999933 #AA4499 #DDCC77".split()  # noqa: SIM905


def clipped(name: str) -> str:
    """A name on two short lines at most, so that it leaves the plot its room."""
    lines = textwrap.wrap(printable(name), 26)
    return "\n".join(lines if len(lines) < 3 else [lines[0], f"…{name[-25:]}"])


def tidy(axes: "Axes", title: str, x_label: str, y_label: str = "") -> None:
    axes.set_title(printable(title), loc="left", parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def save_figure(figure: "Figure", path: Path, dpi: int, kind: str = "png") -> None:
    with warnings.catch_warnings():  # a name in a script that the font lacks shows as boxes
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(path, dpi=dpi, format=kind)


def plot_run(
    lines: list[Line],
    name: str,
    path: Path,
    yardsticks: dict[str, float],
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4.7))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.22, top=0.93)
    axes = figure.subplots()
    axes.plot(
        *series(lines, "train_loss"), color=COLOURS[0], lw=1, alpha=0.6, label="training batch"
    )
    axes.plot(*series(lines, "val_loss"), "o-", color=COLOURS[1], ms=4, label="held-out text")
    if scored := [line for line in lines if line.get("val_loss") and line.get("val_bpb")]:
        best = min(scored, key=lambda line: line["val_loss"])
        label = f"best, at step {best['step']:,}: {best['val_loss']:.2f}"
        axes.plot(best["step"], best["val_loss"], "*", color=COLOURS[4], ms=13, label=label)
        if bits := yardsticks.get("bigram_bpb"):
            nats = bits * best["val_loss"] / best["val_bpb"]
            axes.axhline(
                nats, color="0.4", lw=1, ls="--", label=f"counting token pairs: {nats:.2f}"
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, name, "step", "loss (nats a token)")
    figure.legend(frameon=False, loc="lower center", ncols=3, fontsize=8)
    save_figure(figure, path, 130)
