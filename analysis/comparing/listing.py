"""`compare.py FOLDER`: the runs under a folder, best first."""

from collections import defaultdict
from pathlib import Path

from analysis.comparing.report import literal, markdown_table
from analysis.comparing.results import Result, differing_settings, read_result
from common.files import CONFIG, RECORD
from common.messages import UserError, count, short
from configs.settings import NEUTRAL


def list_runs(folder: Path) -> str:
    """Scores of different texts do not compare, so each held-out text gets a table of its own."""
    runs = sorted(p.parent for p in folder.rglob(RECORD) if p.with_name(CONFIG).exists())
    if not runs:
        raise UserError(f"there is no run under {folder}")
    by_text, others = defaultdict[str, list[Result]](list), []
    for run in runs:
        try:
            result = read_result(run)
        except (UserError, OSError) as error:
            others.append(f"Left out: {literal(error)}")
            continue
        by_text[result.record["texts"]["held-out"]["digest"]].append(result)
    paragraphs: list[str] = []
    for digest, results in by_text.items():
        heading = f"{count(len(results), 'run')}, by their last score on the text {digest[:8]}:"
        paragraphs += heading, _table(results)
    return "\n\n".join([*paragraphs, *others])


def _table(results: list[Result]) -> str:
    hidden = NEUTRAL - {"allow_future"}
    names = [name for name in differing_settings(results) if name not in hidden]
    rows = [["run", "bits a byte", "nats a token", *map(literal, names)]]
    for run in sorted(results, key=lambda run: (run.diverged, run.final("val_bpb"))):
        scores = ["diverged", ""]
        if not run.diverged:
            scores = [f"{run.final(name):.4f}" for name in ("val_bpb", "val_loss")]
        values = [run.settings.get(name) for name in names]
        shown = ["" if value is None else literal(value) for value in values]
        rows.append([literal(short(run.folder)), *scores, *shown])
    return markdown_table(rows)
