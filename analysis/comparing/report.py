"""A comparison, or one cell of it, as report.md, results.json, results.csv and its plot."""

import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from analysis.comparing.findings import (
    best_of,
    describe_best,
    describe_course,
    describe_worth,
    sentence,
)
from analysis.comparing.judge import EARLY, UNITS, Judgement, divergences
from analysis.comparing.multiplier import course
from analysis.comparing.planning import folder_names
from analysis.comparing.plots import plot
from analysis.comparing.results import SPEEDS, Cell, Result, Variant, differing_settings
from analysis.comparing.spreadsheet import as_csv
from analysis.comparing.statistics import Paired
from analysis.plots import save_figure
from common.files import PLOT, read_json, replacing, write_whole
from common.messages import UserError, few, printable
from runtime.store.folder import RUN_FILES, refuse_to_replace

REPORT, RESULTS, TITLE = "report.md", "results.json", "# Comparison\n"
DIFF_LINES = 400  # the most that a report shows


class Commands(NamedTuple):
    repeat: str
    longer: str = ""  # one to which `--across steps=...` can be added
    diff: str = ""  # of the code, for --against


class FileNames(NamedTuple):
    report: str = REPORT
    results: str = RESULTS
    plot: str = PLOT
    spreadsheet: str = "results.csv"
    drawing: str = "loss.svg"


def file_names(out: Path, metric: str) -> FileNames:
    """The usual ones, unless they are of a report on another metric."""
    with suppress(OSError, UserError):
        if read_json(out / RESULTS).get("metric", metric) != metric:
            (name,) = folder_names([metric])
            return FileNames(*(usual.replace(".", f"-{name}.") for usual in FileNames()))
    return FileNames()


def check_folder(out: Path) -> None:
    """A report may replace only another report."""
    refuse_to_replace(out, *(set(RUN_FILES) - {PLOT}))
    _check_names(out, FileNames())


def _check_names(out: Path, names: FileNames) -> None:
    ours = []
    with suppress(OSError, UserError):
        begins = (out / names.report).read_bytes().startswith(TITLE.encode())
        if begins and "baseline" in (results := read_json(out / names.results)):
            ours = results.get("files", names[:3])  # Earlier releases wrote only those.
    refuse_to_replace(out, *(name for name in names if name not in ours))


def literal(value: object) -> str:
    """Markdown that shows a user's text as it is."""
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    special = r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)"
    return re.sub(special, r"\\\g<0>", printable(" ".join(text.split())))


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)


def entry(judged: Judgement, cell: Cell, variant: Variant, out: Path) -> dict[str, Any]:
    """A variant's figures, for results.json and for its row of the table."""
    runs, record = variant.runs.values(), variant.first.record
    figures = {
        "name": variant.name,
        "parameters": record["parameters"],
        "ffn_width": record["ffn_width"],
        "lr": variant.first.lr,
        "optimizer": variant.first.settings["optimizer"],
        "trials": {lr: x if x < math.inf else None for lr, x in sorted(variant.trials.items())},
        "steps": variant.first.settings["steps"],
        "tokens": variant.first.tokens,
        "flops": variant.first.flops,
        "seconds": variant.seconds,
        "tokens_per_s": variant.tokens_per_s,
        "seeds": list(variant.runs),
        "runs": [Path(os.path.relpath(r.folder.resolve(), out.resolve())).as_posix() for r in runs],
    }
    for name in *UNITS, judged.metric:
        figures.setdefault(name, [run.final(name) for run in runs])
    if gap := variant is not cell.variants[0] and judged.gaps[cell.name, variant.name]:
        times = variant.step_times(cell.variants[0])
        figures |= {"difference": gap.mean, "interval": gap.interval, "verdict": gap.in_words}
        figures |= {"remark": gap.remark, "step_time": times.mean if times else None}
        figures["multiplier"] = gap.multiplier.value if gap.multiplier else None
        figures["multiplier_interval"] = gap.multiplier[1:] if gap.multiplier else None
    return figures


def table(judged: Judgement, cells: list[Cell], out: Path) -> str:
    header = (
        "variant",
        "parameters",
        "FLOPs",
        "seconds",
        "optimizer",
        "learning rate",
        literal(judged.figure),
        "difference",
    )
    rows = [[*cells[0].labels, *header, "95% interval", "verdict"]]
    for cell in cells:
        for variant in cell.variants:
            figures, losses = entry(judged, cell, variant, out), variant.finals(judged.metric)
            verdict = figures.get("verdict", "diverged" if divergences(variant) else "baseline")
            remark = figures.get("remark", divergences(variant))
            row = [
                *map(literal, [*cell.labels.values(), variant.name]),
                f"{figures['parameters']:,}",
                f"{figures['flops']:.2e}" if figures["flops"] else "",
                f"{figures['seconds']:,.1f}" if figures["seconds"] else "",
                literal(figures["optimizer"]),
                f"{figures['lr']:g}",
                _mean_and_deviation(losses),
                "" if figures.get("difference") is None else f"{figures['difference']:+.4f}",
                "{:+.4f} to {:+.4f}".format(*figures["interval"])
                if figures.get("interval")
                else "",
                f"{verdict} ({remark})" if remark else verdict,
            ]
            rows.append(row)
    return markdown_table(rows)


def _mean_and_deviation(values: Paired) -> str:
    if len(values) > 1:
        return f"{values.mean:.4f} ± {values.deviation:.4f}"
    return f"{values.mean:.4f}" if values else ""


def spreadsheet_rows(judged: Judgement, cells: list[Cell], out: Path) -> list[dict[str, Any]]:
    rows = []
    for cell in cells:
        for variant in cell.variants:
            figures, finals = entry(judged, cell, variant, out), variant.finals(judged.metric)
            row: dict[str, Any] = {f"across {name}": label for name, label in cell.labels.items()}
            for name in "name", "parameters", "flops", "seconds", "steps", "optimizer", "lr":
                row[name] = figures[name]
            row |= {"seeds": len(variant.runs), judged.metric: finals.mean if finals else None}
            for name, key in ("difference", "interval"), ("multiplier", "multiplier_interval"):
                row[name] = figures.get(name)
                row[f"{name}_low"], row[f"{name}_high"] = figures.get(key) or (None, None)
            rows.append(row | {name: figures.get(name) for name in ("verdict", "remark")})
    return rows


def describe_setup(runs: list[Result]) -> dict[str, str]:
    """What the runs were, so that the report stands alone."""

    def each(values: Iterable[object]) -> str:
        return ", ".join(dict.fromkeys(str(value or "not recorded") for value in values))

    def span(values: list[float], form: str) -> str:
        return " to ".join(
            dict.fromkeys(format(value, form) for value in (min(values), max(values)))
        )

    def text(run: Result) -> str:
        names = few(run.settings["data"], 3) or "the standard library of Python"
        form = "{training[size]:,} bytes, digest {training[digest]:.8}; {held-out[size]:,} held out"
        return f"{names} ({form.format(**run.record['texts'])})"

    return {
        "text": each(map(text, runs)),
        "tokens": span([run.tokens for run in runs], ","),
        "tokens for each parameter": span([run.tokens_per_parameter for run in runs], ".1f"),
        "epochs": span([run.epochs for run in runs], ".2f"),
        **{name: each(run.settings[name] for run in runs) for name in ("optimizer", "precision")},
        **{name: each(run.record.get(name) for run in runs) for name in ("hardware", "version")},
        "commit": each((run.record.get("commit") or "")[:12] for run in runs),
    }


def _if_early(judged: Judgement, runs: list[Result], commands: Commands) -> str:
    longest = max(runs, key=lambda run: run.tokens_per_parameter)
    if not judged.is_early(longest):
        return ""
    factor = max(4, 1.05 * EARLY / longest.tokens_per_parameter)
    steps = longest.settings["steps"]
    more = [int(float(f"{steps * factor**power:.2g}")) for power in (0.5, 1)]
    early = f"Under {EARLY} tokens for each parameter, a verdict is about early training. To check"
    if commands.longer:
        return f"{early}:\n\n    {commands.longer} --across steps={steps},{more[0]},{more[1]}"
    return f"{early}, compare at about {more[1]:,} steps too."


def _quoted_diff(diff: str) -> str:
    lines = printable(diff.expandtabs()).splitlines()
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", diff))])
    more = f"\n\nIt has {len(lines) - DIFF_LINES:,} more lines." if lines[DIFF_LINES:] else ""
    return "\n".join(["The edit:\n", f"{fence}diff", *lines[:DIFF_LINES], fence]) + more


def _how_to_read(judged: Judgement, baseline: str) -> str:
    subject = (
        f"Loss is in {judged.unit}" if judged.is_loss else f"{literal(judged.metric)} is taken"
    )
    lines, unit = [f"{subject} at the last step, as mean ± deviation over seeds."], "seed"
    if judged.metric in SPEEDS:
        lines, unit = (
            [f"{subject} from short runs in turns, as mean ± deviation over rounds."],
            "round",
        )
    way = {"lower": "; below zero is better", "higher": "; above zero is better", "": ""}
    lines.append(
        f"A difference is the variant minus {literal(baseline)}, "
        f"paired by {unit}{way[judged.best]}."
    )
    if not all(variant.timed for cell in judged.cells for variant in cell.variants):
        lines.append("The seconds are from the runs' logs, and were not taken in turns.")
    if judged.margin:
        lines.append("The intervals and the verdicts are corrected for all tests and looks.")
    else:
        lines.append(
            "Each interval stands alone; the verdicts are corrected for the number of tests."
        )
        lines.append("They do not allow for raising --seeds after a look. --within MARGIN does.")
    return "\n".join(lines)


def write_report(judged: Judgement, out: Path, commands: Commands, only: Cell | None = None) -> str:
    """Write its files, for all cells or `only` one, and return the report's text."""
    cells, trends = ([only], []) if only else (judged.cells, judged.trends)
    runs, baseline = [run for cell in cells for run in cell.runs], cells[0].variants[0].name
    differing, setup = differing_settings(runs), describe_setup(runs)
    notes = cells[0].notes
    if len(cells) > 1:
        notes = [f"{cell.name}: {note}" for cell in cells for note in cell.notes]
    warnings = list(dict.fromkeys(line for cell in cells for line in judged.warnings(cell)))
    differences = (
        f"{name} ({', '.join(map(literal, values))})" for name, values in differing.items()
    )
    paragraphs = [
        table(judged, cells, out),
        "\n".join(f"- {literal(line)}" for line in describe_worth(judged, cells)),
        *(literal(describe_best(judged, cell)) for cell in cells),
        *(literal(f"{sentence(trend)} {describe_course(trend)}") for trend in trends),
        _how_to_read(judged, baseline),
        f"The runs differ in: {'; '.join(differences) or 'no setting'}.",
        *map(literal, notes),
        *(f"Warning: {literal(warning)}." for warning in warnings),
        _if_early(judged, runs, commands),
        "\n".join(f"- {name}: {literal(value)}" for name, value in setup.items()),
        commands.diff and _quoted_diff(commands.diff),
        commands.repeat and f"To repeat it:\n\n    {commands.repeat}",
    ]
    results: dict[str, Any] = {"baseline": baseline, "metric": judged.metric}
    entries = [[entry(judged, cell, variant, out) for variant in cell.variants] for cell in cells]
    if only or not cells[0].labels:
        results["variants"] = entries[0]
        best = best_of(judged, cells[0])
        results["best"] = best.name if best else None
    else:
        results["cells"] = [
            {"settings": cell.settings, "folder": cell.folder.name, "variants": variants[1:]}
            for cell, variants in zip(cells, entries, strict=True)
        ]
        results["trends"] = [
            {
                "variant": t.variant,
                "across": t.axis,
                "finding": t.change.verdict,
                "sentence": sentence(t),
                "course": course(*t.multipliers) if t.multipliers else None,
            }
            for t in trends
        ]
    results |= {"differing_settings": differing, "warnings": warnings, "notes": notes}
    results["setup"] = setup | {"command": commands.repeat}
    body = "\n\n".join(filter(None, paragraphs))
    out.mkdir(parents=True, exist_ok=True)
    _check_names(out, names := file_names(out, judged.metric))
    results["files"] = names
    write_whole(out / names.results, json.dumps(results, indent=2) + "\n")
    write_whole(out / names.report, f"{TITLE}\n{body}\n\n![The differences]({names.plot})\n")
    write_whole(out / names.spreadsheet, as_csv(spreadsheet_rows(judged, cells, out)))
    figure = plot(judged, cells)
    for name, kind in (names.plot, "png"), (names.drawing, "svg"):
        with replacing(out / name) as path:
            save_figure(figure, path, 180, kind)
    return body
