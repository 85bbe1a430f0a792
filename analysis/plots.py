"""loss.png, for one run and for a comparison."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.logs import Line, series

# Paul Tol's muted scheme, which readers with any common colour blindness can tell apart.
COLOURS = "#332288 #CC6677 #117733 #88CCEE #882255 #44AA99 #999933 #AA4499 #DDCC77".split()  # noqa: SIM905


def tidy(axes: Axes, title: str, x_label: str, y_label: str = "") -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def plot_run(lines: list[Line], name: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()
    axes.plot(
        *series(lines, "train_loss"), color=COLOURS[0], lw=1, alpha=0.6, label="training batch"
    )
    axes.plot(*series(lines, "val_loss"), "o-", color=COLOURS[1], ms=4, label="held-out text")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, name, "step", "loss (nats a token)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130, format="png")
