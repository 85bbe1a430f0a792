"""Check the rules of --minutes and --size against their neighbours, and refit the best size.

python -m benchmarks.sizing --minutes 1 4 --sizes 0.4M [--name novels --data novels/]

Results gather in sizing.jsonl beside this file, and a run that stands there is not repeated.
Remove a text's lines when the rules or the machine change.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from analysis.logs import read_log
from benchmarks.measure import describe_machine, seconds, table
from configs.flags import parse
from configs.settings import _count
from runtime.command import ROOT, command
from runtime.store.record import read_record
from runtime.training import _sizing
from runtime.training.options import read_run_settings

RESULTS = Path(__file__).with_name("sizing.jsonl")
FITTED_ON = "default"
Row = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    """Train at half and twice what the rules choose. With no flags, print the results so far."""

    name: str = FITTED_ON
    """What the results call the text."""
    data: tuple[str, ...] = ()
    minutes: tuple[float, ...] = ()
    """Check the size that --minutes picks, for each of these."""
    sizes: tuple[str, ...] = ()
    """Check the rate that --size picks, for each of these and both optimizers."""
    tokens: float = 2.5
    """For each parameter, in those checks: about what --minutes gives at such sizes."""


def stored() -> list[Row]:
    return (
        [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []
    )


def measure(flags: Flags, case: str, factor: float, argv: str) -> Row:
    key = {"text": flags.name, "case": case, "factor": factor}
    for row in stored():
        if key.items() <= row.items():
            return row
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        call = [sys.executable, str(ROOT / "train.py"), *argv.split(), "--out", str(run)]
        call += ["--data", *flags.data]
        took = seconds(lambda: subprocess.run(call, check=True, stdout=subprocess.DEVNULL))
        settings, last = read_run_settings(run), read_log(run)[-1]
        row = key | {
            name: getattr(settings, name)
            for name in ("dim", "layers", "vocab_size", "batch_size", "steps", "lr", "precision")
        }
        row |= {
            "parameters": read_record(run)["parameters"],
            "flops": settings.tokens * settings.model_config().flops_per_token,
            "seconds": round(took, 1),
            **{name: round(last[name], 4) for name in ("val_loss", "val_bpb")},
            "machine": describe_machine(),
        }
    with RESULTS.open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


def best_size(rows: list[Row]) -> float:
    """The lowest point of a parabola in the logarithm of the size, within those that were run."""
    sizes = np.log([row["parameters"] for row in rows])
    grid = np.linspace(sizes.min(), sizes.max(), 200)
    curve = np.polyval(np.polyfit(sizes, [row["val_bpb"] for row in rows], 2), grid)
    return float(np.exp(grid[curve.argmin()]))


def report() -> str:
    lines, points = [["text", "case", "half", "as chosen", "twice", "chosen", "took, s"]], []
    for (text, case), group in groupby(stored(), lambda row: (row["text"], row["case"])):
        if len(rows := sorted(group, key=lambda row: row["factor"])) == 3:
            timed, own = case.endswith("minutes"), rows[1]
            losses = [f"{row['val_bpb' if timed else 'val_loss']:.4f}" for row in rows]
            chosen = f"{own['parameters']:,} parameters" if timed else f"rate {own['lr']:g}"
            lines.append(
                [text, case, *losses, chosen, " ".join(f"{r['seconds']:.0f}" for r in rows)]
            )
            if timed and text == FITTED_ON:
                points.append((np.log(own["flops"] / 1e13), np.log(best_size(rows))))
    fit = "too few times to fit"
    if len(points) > 1:
        flops, sizes = np.array(points).T
        power, level = np.polyfit(flops, sizes, 1)
        held = np.exp(np.mean(sizes - _sizing.BEST_SIZE[1] * flops))
        fit = f"BEST_SIZE fits as {np.exp(level):.3g}, {power:.2f}; with its own power, {held:.3g}"
    return f"{table(*lines)}\n\nSizes are in bits a byte, and rates in nats a token.\n{fit}"


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    for minutes in flags.minutes:
        case, timed = f"{minutes:g} minutes", f"--minutes {minutes}"
        size = measure(flags, case, 1, timed)["parameters"]
        for factor in 0.5, 2:
            measure(flags, case, factor, f"{timed} --size {factor * size}")
    for size in flags.sizes:
        tokens, context = flags.tokens * _count(size), _sizing.outline(_count(size))["context"]
        batch = _sizing.batch_size(tokens, context, 1)
        sized = f"--size {size} --batch-size {batch} --steps {round(tokens / batch / context)}"
        for optimizer in "muon", "adamw":
            case, own = f"{size} {optimizer}", f"{sized} --optimizer {optimizer}"
            rate = measure(flags, case, 1, own)["lr"]
            for factor in 0.5, 2:
                measure(flags, case, factor, f"{own} --lr {factor * rate}")
    print(report())


if __name__ == "__main__":
    main()
