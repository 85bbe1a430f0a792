"""Check a run's advice: give it twice the text, twice the steps and twice the size, in turn.

python -m benchmarks.advice [--name novels --data novels/] [--train]

Results gather in advice.jsonl beside this file, and a case that stands there is not repeated.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from analysis import advice
from analysis.logs import series
from analysis.summary import outside_embedding
from benchmarks.measure import table
from configs.settings import Settings, parse
from data import text
from data.corpus import choose_reader, find_sources, read_and_split
from data.messages import command
from runtime.store.options import read_options
from runtime.store.run import Run, read_log
from train import train

RESULTS = Path(__file__).with_name("advice.jsonl")
SMALL = "--heads 2 --kv-heads 1 --context 64 --batch-size 32"
CASES = [  # bytes of text, and flags
    (150_000, ""),
    (600_000, ""),
    (1_500_000, ""),
    (5_000_000, ""),
    (1_000_000, f"{SMALL} --dim 48 --steps 500"),
    (5_000_000, f"{SMALL} --dim 48 --steps 300"),
    (5_000_000, f"{SMALL} --dim 24 --steps 400 --vocab-size 2048"),
    (5_000_000, f"{SMALL} --dim 16 --steps 1000 --vocab-size 1024"),
]
HELD_OUT = 30  # pieces of 4,000 bytes
Row = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    """Print how often the advice was the best of the three."""

    name: str = "default"
    """What the results call the text, which needs 11 MB."""
    data: tuple[str, ...] = ()
    train: bool = False
    """First train the cases that are missing."""


def stored() -> list[Row]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return [json.loads(line) for line in lines]


def shuffled_pieces(data: tuple[str, ...], folder: Path) -> list[str]:
    """So that any part of them is text of one kind, and more of it adds nothing but length."""
    settings = Settings(data=data, val_bytes=0)
    reader = choose_reader(settings)
    read_and_split(find_sources(settings, reader)[0], [], settings, reader, folder)
    pieces = text.spread_sample(folder / "train", 11_000_000)
    random.Random(0).shuffle(pieces)
    return pieces


def try_case(pieces: list[str], size: int, flags: str, folder: Path) -> Row:
    (folder / "held.txt").write_text("\n".join(pieces[:HELD_OUT]), "utf-8")

    def run(name: str, size: int, *more: str) -> Run:
        (file := folder / f"{name}.txt").write_text("\n".join(pieces[HELD_OUT:])[:size], "utf-8")
        places = "--data", file, "--val-data", folder / "held.txt", "--out", folder / name
        settings, _ = read_options([*flags.split(), *map(str, places), *more])
        return train(settings, on_step=lambda *_: None)

    first = run("first", size)
    parameters = outside_embedding(first.config, first.record["parameters"])
    counts = first.settings.tokens, first.record["epoch_tokens"], parameters
    runs = {"as it is": first, advice.TEXT: run("text", 2 * size)}
    for name in advice.STEPS, advice.SIZE:
        runs[name] = run(name, size, *advice.flags_for(name, first.settings))
    scores = {n: round(min(series(read_log(r.folder), "val_bpb")[1]), 4) for n, r in runs.items()}
    return {"signs": advice.read_signs(read_log(first.folder), *counts)._asdict(), "bpb": scores}


def report() -> str:
    options = advice.TEXT, advice.STEPS, advice.SIZE
    lines, right = [["text", "MB", "gap", "epochs", "tokens a parameter", *options, "advice"]], 0
    for row in stored():
        signs, scores = advice.Signs(**row["signs"]), row["bpb"]
        chosen, best = advice.choose(signs), min(options, key=scores.__getitem__)
        right += chosen == best
        figures = row["bytes"] / 1e6, signs.gap, signs.epochs, signs.tokens_a_parameter
        gains = (f"{scores[name] - scores['as it is']:+.3f}" for name in options)
        verdict = chosen + ("" if chosen == best else ", wrongly")
        lines.append([row["text"], *(f"{figure:.2f}" for figure in figures), *gains, verdict])
    return f"{table(*lines)}\n\nIn bits a byte. The advice was best in {right} of {len(lines) - 1}."


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    for size, case in CASES if flags.train else ():
        key = {"text": flags.name, "bytes": size, "flags": case}
        if not any(key.items() <= row.items() for row in stored()):
            with TemporaryDirectory() as name:
                row = try_case(shuffled_pieces(flags.data, Path(name)), size, case, Path(name))
            with RESULTS.open("a") as file:
                file.write(json.dumps(key | row) + "\n")
    print(report())


if __name__ == "__main__":
    main()
