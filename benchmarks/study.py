"""Does the gate pay in a longer run? Train the cells that docs/study/ lacks, and plot them all.

python -m benchmarks.study [--data novels/] [--optimizers muon] [--steps 300 1000]

A cell is an ordinary comparison, so the same command continues it. Without --data nothing trains.
"""

import json
import re
import statistics
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import compare
from analysis import across_report
from analysis.across import Across, Cell
from analysis.comparison import Comparison, Result, Variant
from analysis.report import markdown_table
from configs.flags import parse
from configs.settings import flag
from data.layout import RESULTS
from data.messages import UserError
from runtime.command import ROOT, command

STEPS, OPTIMIZERS = (300, 1000, 3000), ("muon", "adamw")  # 3, 11 and 33 tokens a parameter
SHAPE = {"vocab_size": 1024, "dim": 72, "layers": 2, "heads": 2, "kv_heads": 1}
BATCH = {"batch_size": 32, "context": 64}
PLAN = (
    "--ffn swiglu gelu --lrs auto --seed 300 --seeds 5 --momentum 0.9 --warmup 0.1 --decay 0.6 "
    "--embed-init 0 --val-bytes 400000 --eval-every 1000 --save-every 250"
)


@dataclass(frozen=True)
class Flags:
    """Train the study's missing cells, and write its tables and plot from all that are stored."""

    data: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = OPTIMIZERS
    """Train only these cells, so that several processes can share the work."""
    steps: tuple[int, ...] = STEPS
    store: Path = ROOT / "docs" / "study"
    page: Path = ROOT / "docs" / "ffn-study.md"


def train_cell(steps: int, optimizer: str, data: tuple[str, ...], stored: Path) -> None:
    out = Path("runs", "study", stored.stem)
    values = SHAPE | BATCH | {"steps": steps, "optimizer": optimizer, "out": out}
    flags = [f"{flag(name)}={value}" for name, value in values.items()]
    compare.main([*PLAN.split(), *flags, "--data", *data])
    stored.parent.mkdir(parents=True, exist_ok=True)
    stored.write_text((out / RESULTS).read_text().replace(f"{Path.cwd()}/", ""))


def read_cell(steps: int, optimizer: str, stored: Path) -> Cell:
    """As much of each run as the tests across cells need."""
    results, variants = json.loads(stored.read_text()), []
    text = {"digest": results["setup"]["text"]}
    shared = SHAPE | {"tokenizer": text["digest"], "texts": {"training": text, "held-out": text}}
    for entry in results["variants"]:
        settings = BATCH | {"steps": steps, "ffn": entry["name"], "lr": entry["lr"]}
        record, runs = shared | {"parameters": entry["parameters"]}, {}
        for seed, loss in zip(entry["seeds"], entry["val_loss"], strict=True):
            line = {"step": steps, "val_loss": loss, "tokens_per_s": entry["tokens_per_s"]}
            ending = {"diverged": steps} if loss is None else {}
            runs[seed] = Result(stored, settings, record | ending, [line])
        variants.append(Variant(entry["name"], runs))
    values = {"steps": steps, "optimizer": optimizer}
    return Cell(values, {n: str(v) for n, v in values.items()}, stored.name, Comparison(variants))


def losses(across: Across) -> str:
    rows = {steps: [str(steps)] for steps in STEPS}
    for cell in across.cells:
        for variant in cell.comparison.variants:
            mean = statistics.fmean(variant.losses("val_loss").values())
            rows[cell.settings["steps"]].append(f"{mean:.3f}")
    names = [f"{o}, {v.name}" for o in OPTIMIZERS for v in across.cells[0].comparison.variants]
    return markdown_table([["steps", *names], *rows.values()])


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    paths = {(s, o): flags.store / f"{o}-{s}.json" for s, o in product(STEPS, OPTIMIZERS)}
    for (steps, optimizer), path in paths.items():
        wanted = flags.data and steps in flags.steps and optimizer in flags.optimizers
        if wanted and not path.exists():
            train_cell(steps, optimizer, flags.data, path)
    if missing := [path.stem for path in paths.values() if not path.exists()]:
        raise UserError(f"these cells are still to train, with --data: {', '.join(missing)}")
    across = Across([read_cell(*cell, path) for cell, path in paths.items()])
    trends = "\n".join(f"- {trend.sentence}" for trend in across.trends if trend.axis == "steps")
    made = "\n\n".join([across_report.table(across), trends, losses(across)])
    between = r"(?s)(?<=<!-- made -->).*(?=<!-- end -->)"
    page = re.sub(between, lambda _: f"\n\n{made}\n\n", flags.page.read_text("utf-8"))
    flags.page.write_text(page, "utf-8")
    print(made, "", *map(across_report.describe_worth, across_report.worths(across)), sep="\n")
    across_report.plot(across, flags.store / "difference.png")


if __name__ == "__main__":
    main()
