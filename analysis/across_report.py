"""The report.md, results.json and loss.png above the cells of `--across`."""

from collections import defaultdict
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from analysis.across import Across
from analysis.plots import COLOURS, clipped, save_figure, tidy
from analysis.report import (
    Commands,
    closing_paragraphs,
    correction,
    literal,
    markdown_table,
    write_files,
)
from analysis.setup import stored_setup
from analysis.statistics import ALPHA


def table(across: Across) -> str:
    header = (
        "variant",
        "tokens a parameter",
        "learning rates",
        "difference",
        "95% interval",
        "verdict",
    )
    rows = [[*across.axes, *header]]
    for cell in across.cells:
        for variant in cell.comparison.others:
            gap, runs = across.gaps[cell.name, variant.name], (cell.comparison.baseline, variant)
            interval = across.interval(cell, variant)
            rows.append(
                [
                    *map(literal, [*cell.labels.values(), variant.name]),
                    f"{variant.first.tokens_per_parameter:.1f}",
                    ", ".join(f"{v.first.settings['lr']:g}" for v in runs),
                    f"{gap.mean:+.4f}" if gap.paired else "",
                    "{:+.4f} to {:+.4f}".format(*interval) if interval else "",
                    across.verdict(cell, variant),
                ]
            )
    return markdown_table(rows)


def worths(across: Across) -> list[dict[str, Any]]:
    return [
        {
            "variant": trend.variant,
            "settings": cell.settings,
            "cell": cell.name,
            "shares": across.worth(trend, place),
        }
        for trend in across.trends
        for place, cell in enumerate(trend.cells)
        if trend.axis == "steps" and trend.finding != "cannot tell"
    ]


def describe_worth(worth: dict[str, Any]) -> str:
    start = literal(f"For the baseline's loss at {worth['cell']}, {worth['variant']} needs")
    if not worth["shares"]:
        return f"- {start} a length that these cells cannot tell without extrapolating."
    tokens, time = (
        "{:.0%} ({:.0%} to {:.0%})".format(*share) for share in worth["shares"].values()
    )
    return f"- {start} {tokens} of its tokens and {time} of its training time."


def plot(across: Across, path: Path) -> None:
    axis = max(across.axes, key=lambda name: (name == "steps", across.is_ordered(name)))
    ordered = across.is_ordered(axis)
    cells = across.in_order(across.cells, axis)
    labels = list(dict.fromkeys(cell.labels[axis] for cell in cells))
    lines = defaultdict(list)
    for cell in cells:
        for name in across.names:
            fixed = [f"{n}={label}" for n, label in cell.labels.items() if n != axis]
            lines[" ".join([name, *fixed])].append(
                (labels.index(cell.labels[axis]), across.gaps[cell.name, name])
            )
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, ((name, points), colour) in enumerate(zip(lines.items(), cycle(COLOURS))):
        shift = 0.2 * (number - (len(lines) - 1) / 2) / len(lines)
        shown = [(place + shift, gap, gap.paired) for place, gap in points if gap.paired]
        style = "-" if ordered else ":"
        axes.plot(
            [p[0] for p in shown],
            [p[1].mean for p in shown],
            style,
            color=colour,
            label=clipped(name),
        )
        for x, gap, paired in shown:
            alpha = across.within.alpha if across.within else ALPHA
            axes.plot([x, x], paired.bounds(alpha), color=colour, lw=2.2)
            axes.plot(x, gap.mean, "o", color=colour, mfc=colour if gap.real else "white", mew=1.6)
    axes.axhline(0, color="0.3", lw=0.8, zorder=1)
    axes.set_xticks(range(len(labels)), [clipped(label) for label in labels], parse_math=False)
    axes.set_xlim(-0.4, len(labels) - 0.6)
    baseline = " ".join(clipped(across.cells[0].comparison.baseline.name).split())
    x_label = f"{axis}; bars are 95% intervals, and a filled point has a verdict"
    tidy(axes, f"Final loss minus that of {baseline}", x_label, f"{across.unit}; lower is better")
    for label in axes.legend(frameon=False).get_texts():
        label.set_parse_math(False)
    save_figure(figure, path, 180)


def write_report(across: Across, out: Path, commands: Commands, notes: list[str]) -> str:
    warnings = list(dict.fromkeys(w for cell in across.cells for w in cell.comparison.warnings()))
    paragraphs = [
        table(across),
        *(literal(trend.sentence) for trend in across.trends),
        "\n".join(map(describe_worth, worths(across))),
        f"A difference is the variant minus its cell's baseline, in {across.unit} at the last "
        "step, paired by seed;\nbelow zero is better. The learning rates are the baseline's "
        "and the variant's. Each cell's folder has its own report.\n"
        + correction(across.within, "cells and trends"),
        *map(literal, notes),
        *(f"Warning: {warning}." for warning in warnings),
        *closing_paragraphs(across.runs, commands),
    ]
    body = "\n\n".join(filter(None, paragraphs))

    def judged(cell: Any, variant: Any) -> dict[str, Any]:
        paired = across.gaps[cell.name, variant.name].paired
        figures = {"difference": paired and paired.mean, "interval": across.interval(cell, variant)}
        return {
            "name": variant.name,
            **figures,
            "verdict": across.verdict(cell, variant).partition(" (")[0],
        }

    results = {
        "baseline": across.cells[0].comparison.baseline.name,
        "metric": across.metric,
        "cells": [
            {
                "settings": c.settings,
                "folder": c.folder,
                "variants": [judged(c, v) for v in c.comparison.others],
            }
            for c in across.cells
        ],
        "trends": [
            {"variant": t.variant, "across": t.axis, "finding": t.finding, "sentence": t.sentence}
            for t in across.trends
        ],
        "worth": worths(across),
        "warnings": warnings,
        "setup": stored_setup(across.runs, commands.repeat),
    }
    write_files(out, body, results, "The differences", partial(plot, across))
    return body
