"""Make the tables of docs/ffn-study.md and its plot from the results in docs/study/.

python -m benchmarks.study                        # trains nothing
python -m benchmarks.study --train small canon    # first trains these cells, on novels/

It trains the code of the last commit, and the same command continues a cell that was interrupted.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from analysis.comparing.report import markdown_table
from analysis.comparing.statistics import ALPHA, Paired, verdict_of
from analysis.plots import COLOURS, save_figure, tidy
from benchmarks import study_cells
from benchmarks.study_cells import CELLS, FFN_CELLS, IDEA_CELLS, MARGIN, Cell
from common.files import write_whole
from common.messages import ROOT, UserError, command
from configs.flags import parse

NAMES = {"swiglu": "SwiGLU", "geglu": "GeGLU", "gelu": "GELU", "relu2": "ReLU²"}
# A table's intervals share the 5% (Bonferroni), whether or not all of its cells have been trained.
GAPS = len(FFN_CELLS) * (len(NAMES) - 1)
UNSETTLED, UNTRAINED = "unsettled", "not trained yet"

Entry = dict[str, Any]  # a variant, as results.json has it
Results = dict[Cell, list[Entry]]  # The baseline comes first.


@dataclass(frozen=True)
class Flags:
    """Write the study's tables and plot, after training any cells that are named."""

    train: tuple[str, ...] = ()
    processes: int = 2
    """How many runs train side by side, with one thread each."""
    docs: Path = ROOT / "docs"


@dataclass(frozen=True)
class Gap:
    """Differences by seed, with an interval that holds together with those of its table."""

    differences: Paired
    tests: int

    @property
    def interval(self) -> tuple[float, float]:
        return self.differences.interval(ALPHA / self.tests)

    @property
    def verdict(self) -> str:
        way = verdict_of(self.interval, MARGIN) or UNSETTLED
        return {"lower": "better", "higher": "worse"}.get(way, way)

    @property
    def figures(self) -> list[str]:
        return [f"{self.differences.mean:+.4f}", "{:+.4f} to {:+.4f}".format(*self.interval)]


def gap(entry: Entry, baseline: Entry, tests: int) -> Gap:
    ours, theirs = (dict(zip(e["seeds"], e["val_loss"], strict=True)) for e in (entry, baseline))
    if None in (*ours.values(), *theirs.values()):
        raise UserError(f"a run of {entry['name']} or of its baseline diverged")
    return Gap(Paired(ours) - Paired(theirs), tests)


def left_by_tuning(entry: Entry) -> float:
    """What a rate between the trials might gain, by a parabola through the best three."""
    losses = [entry["trials"][str(entry["lr"] * factor)] for factor in (0.5, 1, 2)]
    curvature, slope, _ = np.polyfit([-1, 0, 1], losses, 2)
    return slope**2 / (4 * curvature)


def ffn_table(results: Results) -> str:
    rows = [["Cell", "FFN", "Loss", "Minus SwiGLU", "Interval", "Verdict"]]
    for cell in FFN_CELLS:
        if cell not in results:
            rows.append([cell.title, "", "", "", "", UNTRAINED])
            continue
        baseline, *others = results[cell]
        loss = f"{fmean(baseline['val_loss']):.3f}"
        rows.append([cell.title, NAMES[baseline["name"]], loss, "", "", ""])
        for entry in others:
            found, loss = gap(entry, baseline, GAPS), f"{fmean(entry['val_loss']):.3f}"
            rows.append(["", NAMES[entry["name"]], loss, *found.figures, found.verdict])
    return markdown_table(rows)


def idea_table(results: Results) -> str:
    rows = [["Patch", "Reported", "Here", "Interval", "Verdict", "Time"]]
    for cell in IDEA_CELLS:
        row = [f"[{cell.title}]({cell.patch.removeprefix('docs/')})", cell.reported]
        if cell not in results:
            rows.append([*row, "", "", UNTRAINED, ""])
            continue
        baseline, entry = results[cell]
        found = gap(entry, baseline, len(IDEA_CELLS))
        rows.append([*row, *found.figures, found.verdict, f"{entry['step_time']:.2f}"])
    return markdown_table(rows)


def rate_table(results: Results) -> str:
    rows = [["Cell", "Learning rates", "Left by tuning"]]
    for cell, entries in results.items():
        rates = ", ".join(f"{entry['lr']:g}" for entry in entries)
        rows.append([cell.title, rates, ", ".join(f"{left_by_tuning(e):.3f}" for e in entries)])
    return markdown_table(rows)


def plot(results: Results, path: Path) -> None:
    cells = [cell for cell in FFN_CELLS if cell in results]
    figure = Figure(figsize=(7.5, 1.1 + 0.85 * len(cells)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(-MARGIN, MARGIN, color="0.92")
    axes.axvline(0, color="0.3", lw=0.8)
    for row, cell in enumerate(cells):
        baseline, *others = results[cell]
        for place, (entry, colour) in enumerate(zip(others, COLOURS, strict=False)):
            found, y = gap(entry, baseline, GAPS), row + 0.26 * (place - 1)
            axes.plot(found.interval, [y, y], color=colour, lw=2.2)
            axes.plot(found.differences.mean, y, "o", color=colour)
            label = f"{NAMES[entry['name']]}: {found.verdict}"
            axes.text(
                1.02, y, label, color=colour, transform=axes.get_yaxis_transform(), va="center"
            )
    axes.set_yticks(range(len(cells)), [cell.title for cell in cells])
    axes.set_ylim(len(cells) - 0.5, -0.5)
    x_label = f"nats a token; right of 0, SwiGLU is ahead; the band is ±{MARGIN:g}"
    tidy(axes, "Held-out loss minus SwiGLU's, with 95% intervals", x_label)
    axes.grid(False, axis="y")
    save_figure(figure, path, 180)


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    if unknown := [name for name in flags.train if name not in CELLS]:
        raise UserError(f"{unknown[0]} is no cell; the cells are {', '.join(CELLS)}")
    stored = {cell: flags.docs / "study" / f"{name}.json" for name, cell in CELLS.items()}
    for cell in map(CELLS.__getitem__, flags.train):
        write_whole(stored[cell], study_cells.train(cell, flags.processes))
    results = {
        cell: json.loads(path.read_text("utf-8"))["variants"]
        for cell, path in stored.items()
        if path.exists()
    }
    made = {"ffns": ffn_table(results), "ideas": idea_table(results)}
    page = flags.docs / "ffn-study.md"
    slot = r"(?s)(<!-- made: (\w+) -->).*?(<!-- end -->)"
    text = re.sub(slot, lambda m: f"{m[1]}\n\n{made[m[2]]}\n\n{m[3]}", page.read_text("utf-8"))
    write_whole(page, text)
    plot(results, flags.docs / "study" / "difference.png")
    print(*made.values(), rate_table(results), sep="\n\n")


if __name__ == "__main__":
    main()
