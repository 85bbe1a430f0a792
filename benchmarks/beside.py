"""A training step and a decoded token, in turns with another checkout's.

python -m benchmarks.beside OTHER_CHECKOUT
"""

import statistics
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import Turns, describe_machine, in_turns, table

SHAPES = {
    "default": "",
    "reference": "--dim 288 --layers 6 --heads 6 --context 256 --vocab-size 4096 --negatives 0 "
    "--batch-size 8",
    "context 1024": "--context 1024 --batch-size 2",
}
STRETCHES, STEPS, NEW_TOKENS = 22, 2, 120


def train_in(checkout: Path, flags: str, turns: Turns) -> list[float]:
    sys.path.insert(0, str(checkout))  # So this process imports the project only now.
    from runtime.store.options import read_options
    from train import train

    def on_step(step: int, figures: object) -> None:
        if step % STEPS == 0:
            turns.end_stretch()

    flags += f" --steps {STRETCHES * STEPS + 1} --compile off --val-bytes 2000"
    train(*read_options(flags.split()), on_step=on_step)
    return turns.seconds


def decode_in(checkout: Path, run: Path, turns: Turns) -> list[float]:
    sys.path.insert(0, str(checkout))
    from sample import generate_tokens  # isort: skip  # It has to come before torch.
    import torch

    from runtime.generation import Sampling
    from runtime.store.checkpoint import Checkpoint

    model, how = Checkpoint.open(run).load(), Sampling(max_new_tokens=NEW_TOKENS, seed=0)
    for _ in range(STRETCHES):
        list(generate_tokens(model, torch.tensor([[1]]), how, how.generator()))
        turns.end_stretch()
    return turns.seconds


def row(name: str, seconds: dict[str, list[float]], each: int) -> list[str]:
    """The first two stretches warm up. A ratio is of two stretches that followed each other."""
    ours, theirs = seconds["ours"][2:], seconds["theirs"][2:]
    low, middle, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
    times = (f"{1000 * statistics.median(side) / each:.2f}" for side in (ours, theirs))
    return [name, *times, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"]


def main() -> None:
    sides = {"ours": Path(__file__).parents[1], "theirs": Path(sys.argv[1]).resolve()}
    rows = [["", "our ms", "their ms", "median ratio", "quartiles"]]
    for shape, flags in SHAPES.items():
        with TemporaryDirectory() as folder:
            for precision in "fp32", "bf16":
                start = f"{flags} --precision {precision} --out {folder}/{precision}"
                works = {n: partial(train_in, path, f"{start}-{n}") for n, path in sides.items()}
                rows.append(row(f"{shape}: a step in {precision}", in_turns(works), STEPS))
            run = Path(folder, "fp32-theirs")
            works = {name: partial(decode_in, path, run) for name, path in sides.items()}
            rows.append(row(f"{shape}: a token", in_turns(works), NEW_TOKENS))
    print(f"{describe_machine()}\n\n{table(*rows)}")


if __name__ == "__main__":
    main()
