"""Check the rules of --minutes and --size against their neighbours.

python -m benchmarks.sizing --minutes 1 4 --sizes 0.4M [--name novels --data novels/]

Results gather in sizing.jsonl beside this file, and a run that stands there is not repeated.
Remove a text's lines when the rules or the machine change.
"""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from analysis import sizing
from analysis.sizing import parse_size
from benchmarks.measure import describe_machine, seconds, table
from configs.settings import parse
from data.messages import ROOT, command
from runtime.store.run import read_log, read_record, read_run_settings

RESULTS = Path(__file__).with_name("sizing.jsonl")
Row = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    """Train at half and twice what the rules choose. With no flags, print the results so far."""

    name: str = "default"
    """What the results call the text."""
    data: tuple[str, ...] = ()
    minutes: tuple[float, ...] = ()
    """Check the size that --minutes picks, for each of these."""
    sizes: tuple[str, ...] = ()
    """Check the learning rate that --size picks, for each of these."""
    optimizers: tuple[str, ...] = ("muon", "adamw")
    steps: int = 400
    """Of 2,048 tokens, in those checks."""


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
        # Or the first run of a case would spend some of its time on preparing the text.
        subprocess.run([*call, "--prepare-only"], check=True, stdout=subprocess.DEVNULL)
        took = seconds(lambda: subprocess.run(call, check=True, stdout=subprocess.DEVNULL))
        settings, last = read_run_settings(run), read_log(run)[-1]
        row = key | {
            name: getattr(settings, name)
            for name in ("dim", "layers", "vocab_size", "batch_size", "steps", "lr", "precision")
        }
        row |= {
            "parameters": read_record(run)["parameters"],
            "seconds": round(took, 1),
            **{name: round(last[name], 4) for name in ("val_loss", "val_bpb")},
            "machine": describe_machine(),
        }
    with RESULTS.open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


def report() -> str:
    cases: dict[tuple[str, str], dict[float, Row]] = defaultdict(dict)
    for row in stored():
        cases[row["text"], row["case"]][row["factor"]] = row
    lines = [["text", "case", "chosen", "half", "as chosen", "twice", "took, s"]]
    for (text, case), rows in cases.items():
        timed, own = case.endswith("minutes"), rows[1]
        chosen = f"{own['parameters']:,} parameters" if timed else f"lr {own['lr']:g}"
        score = "val_bpb" if timed else "val_loss"
        losses = [f"{rows[n][score]:.4f}" if n in rows else "" for n in (0.5, 1, 2)]
        took = " ".join(f"{rows[n]['seconds']:.0f}" for n in (0.5, 1, 2) if n in rows)
        lines.append([text, case, chosen, *losses, took])
    return f"{table(*lines)}\n\nSizes are in bits a byte, and learning rates in nats a token."


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    for minutes in flags.minutes:
        case, timed = f"{minutes:g} minutes", f"--minutes {minutes}"
        chosen = measure(flags, case, 1, timed)
        same = f"{timed} --layers {chosen['layers']} --vocab-size {chosen['vocab_size']}"
        for factor in 0.5, 2:  # of the parameters outside the embedding
            measure(
                flags, case, factor, f"{same} --dim {8 * round(chosen['dim'] * factor**0.5 / 8)}"
            )
    for size in flags.sizes:
        batch = max(1, 2048 // sizing.outline(parse_size(size))["context"])
        sized = f"--size {size} --batch-size {batch} --steps {flags.steps} --eval-every 1000000"
        sized += " --negatives 0"
        for optimizer in flags.optimizers:
            case = f"{size} {optimizer}, {flags.steps} steps"
            own = f"{sized} --optimizer {optimizer}"
            lr = measure(flags, case, 1, own)["lr"]
            for factor in 0.5, 2:
                measure(flags, case, factor, f"{own} --lr {factor * lr}")
    print(report())


if __name__ == "__main__":
    main()
