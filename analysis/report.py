"""A comparison as report.md, results.json and loss.png."""

import json
import math
import os
import re
import statistics
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analysis.comparison import EARLY, Comparison, Result, Variant
from analysis.logs import series
from analysis.plots import COLOURS, clipped, save_figure, tidy
from analysis.setup import describe_setup, longer_steps, stored_setup
from analysis.statistics import Within
from data.files import PLOT, replacing, write_whole
from data.messages import printable

REPORT, RESULTS = "report.md", "results.json"
DIFF_LINES = 400  # the most that a report shows


class Commands(NamedTuple):
    repeat: str
    longer: str  # to which `--across steps=...` can be added, or ""
    diff: str = ""  # of the code, for --against


def correction(within: Within | None, tests: str) -> str:
    if within:
        return f"The table's intervals and the verdicts are corrected for all {tests} and looks."
    return (
        f"Each interval stands alone; the verdicts are corrected for the number of {tests}.\n"
        "They do not allow for raising --seeds after a look. --within MARGIN does."
    )


def literal(value: object) -> str:
    """Markdown that shows a user's text as it is."""
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return re.sub(
        r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(" ".join(text.split()))
    )


def row(variant: Variant, metric: str) -> list[str]:
    losses, record = list(variant.losses(metric).values()), variant.first.record
    loss = f"{statistics.fmean(losses):.4f}" if losses else ""
    return [
        literal(variant.name),
        f"{record['ffn_width']:,}",
        f"{record['parameters']:,}",
        f"{variant.tokens_per_s:,.0f}" if variant.tokens_per_s else "",
        f"{loss} ± {statistics.stdev(losses):.4f}" if len(losses) > 1 else loss,
        "" if variant.difference is None else f"{variant.difference:+.4f}",
        "{:+.4f} to {:+.4f}".format(*variant.interval) if variant.interval else "",
        f"{variant.verdict} ({variant.remark})" if variant.remark else variant.verdict,
    ]


def table(comparison: Comparison) -> str:
    header = ["variant", "FFN width", "parameters", "tokens/s", "held-out loss", "difference"]
    rows = [[*header, "95% interval", "verdict"]]
    rows += [row(variant, comparison.metric) for variant in comparison.variants]
    return markdown_table(rows)


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)


def closing_paragraphs(runs: list[Result], commands: Commands | None) -> list[str]:
    """Whether it is all early training, and what the runs were."""
    paragraphs = []
    if steps := longer_steps(runs):
        early = f"Under {EARLY} tokens for each parameter, a verdict is about early training."
        if commands and commands.longer:
            early += (
                f" To check:\n\n    {commands.longer} --across steps={','.join(map(str, steps))}"
            )
        else:
            early += f" To check, compare at about {steps[-1]:,} steps too."
        paragraphs.append(early)
    paragraphs.append(
        "\n".join(f"- {name}: {literal(value)}" for name, value in describe_setup(runs).items())
    )
    if commands and commands.diff:
        lines = printable(commands.diff.expandtabs()).splitlines()
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", commands.diff))])
        more = f"\n\nIt has {len(lines) - DIFF_LINES:,} more lines." if lines[DIFF_LINES:] else ""
        paragraphs.append(
            "\n".join(["The edit:\n", f"{fence}diff", *lines[:DIFF_LINES], fence]) + more
        )
    return paragraphs + ([f"To repeat it:\n\n    {commands.repeat}"] if commands else [])


def text(comparison: Comparison, notes: list[str], commands: Commands | None = None) -> str:
    differing = comparison.differing_settings().items()
    listed = "; ".join(f"{name} ({', '.join(map(literal, values))})" for name, values in differing)
    paragraphs = [
        table(comparison),
        f"Loss is in {comparison.unit} at the last step, as mean ± deviation over seeds.\n"
        f"A difference is the variant minus {literal(comparison.baseline.name)}, paired by seed; "
        "below zero is better.\n" + correction(comparison.within, "variants"),
        f"The runs differ in: {listed or 'no setting'}.",
        *map(literal, notes),
        *(f"Warning: {warning}." for warning in comparison.warnings()),
        *closing_paragraphs(comparison.runs, commands),
    ]
    return "\n\n".join(paragraphs)


def results(comparison: Comparison, out: Path) -> dict[str, Any]:
    def entry(variant: Variant) -> dict[str, Any]:
        runs = variant.runs.values()
        common = {
            "name": variant.name,
            "parameters": variant.first.record["parameters"],
            "ffn_width": variant.first.record["ffn_width"],
            "lr": variant.first.settings["lr"],
            "trials": {lr: x if x < math.inf else None for lr, x in variant.trials.items()},
            "tokens_per_s": variant.tokens_per_s,
            "seeds": list(variant.runs),
            "runs": [
                Path(os.path.relpath(r.folder.resolve(), out.resolve())).as_posix() for r in runs
            ],
            "val_loss": [run.final("val_loss") for run in runs],
            "val_bpb": [run.final("val_bpb") for run in runs],
        }
        if variant is comparison.baseline:
            return common
        judged = "difference", "interval", "verdict", "remark", "step_time"
        return common | {name: getattr(variant, name) for name in judged}

    return {
        "baseline": comparison.baseline.name,
        "metric": comparison.metric,
        "variants": [entry(variant) for variant in comparison.variants],
        "differing_settings": comparison.differing_settings(),
        "warnings": comparison.warnings(),
        "setup": stored_setup(comparison.runs, None),
    }


def plot_comparison(comparison: Comparison, path: Path) -> None:
    """The loss curves, and beside them the differences that are too small to see there."""
    variants = comparison.variants
    figure = Figure(figsize=(11, max(3.8, 1.2 + 0.4 * len(variants))), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    for place, (variant, colour) in enumerate(zip(variants, cycle(COLOURS))):
        logs = [series(r.lines, comparison.metric) for r in variant.runs.values() if not r.diverged]
        if logs:
            steps = sorted(set.intersection(*(set(steps) for steps, _ in logs)))
            means = [
                statistics.fmean(values[at.index(step)] for at, values in logs) for step in steps
            ]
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


def write_report(
    comparison: Comparison, notes: list[str], out: Path, commands: Commands | None = None
) -> str:
    """Write the three files, and return the report's text."""
    body, figures = text(comparison, notes, commands), results(comparison, out)
    figures["notes"] = notes
    figures["setup"]["command"] = commands and commands.repeat
    write_files(out, body, figures, "Held-out loss", partial(plot_comparison, comparison))
    return body


def write_files(
    out: Path, body: str, figures: dict[str, Any], caption: str, plot: Callable[[Path], None]
) -> None:
    write_whole(out / REPORT, f"# Comparison\n\n{body}\n\n![{caption}]({PLOT})\n")
    write_whole(out / RESULTS, json.dumps(figures, indent=2) + "\n")
    with replacing(out / PLOT) as path:
        plot(path)
