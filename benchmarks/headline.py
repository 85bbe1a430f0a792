"""The whole training command from empty caches, on unseen seeds, in turns with other checkouts.

python -m benchmarks.headline [OTHER_CHECKOUT ...] [--seeds N] [--score TEXT] [flags of train.py]

It trains the `shakespeare` preset, unless the flags name another, as in --config default.
"""

import math
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, in_own_process, matmul_rate, seconds, table
from common.messages import ROOT
from configs.flags import parse_known
from eval import Flags as EvalFlags
from eval import evaluate
from runtime.store.folder import read_run_settings
from runtime.store.metrics import read_log

FIRST_SEED = 200  # No preset or rule was tuned on a seed from here on.


@dataclass(frozen=True)
class Flags:
    seeds: int = 5
    score: str | None = None
    """Score this text, which no checkout has trained on, in place of their own held-out texts."""


def main() -> None:
    others = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    own, given = parse_known(Flags, sys.argv[1 + len(others) :])
    figures: dict[Path, list[list[float]]] = {path: [] for path in [*map(Path, others), ROOT]}
    for seed, checkout in product(range(FIRST_SEED, FIRST_SEED + own.seeds), figures):
        with TemporaryDirectory() as folder:
            run = Path(folder, "run")
            caches = {
                name: f"{folder}/{name}" for name in ("NANOGLU_CACHE", "TORCHINDUCTOR_CACHE_DIR")
            }
            flags = ["--config", "shakespeare", "--seed", str(seed), "--out", str(run)]
            command = [sys.executable, checkout / "train.py", *flags, *given]
            options = {"env": os.environ | caches, "stdout": sys.stderr, "check": True}
            whole = seconds(partial(subprocess.run, command, **options))
            last, settings = read_log(run)[-1], read_run_settings(run)
            scores = evaluate(EvalFlags(str(run), (own.score,))) if own.score else last
        figures[checkout].append([whole, last["elapsed_s"], scores["val_bpb"]])
    rows = [["checkout", "seed", "seconds", "of them training", "bits a byte", "nats a byte"]]
    for checkout, runs in figures.items():
        labelled = [*enumerate(runs, FIRST_SEED), ("mean", [*map(fmean, zip(*runs, strict=True))])]
        for label, (whole, training, bits) in labelled:
            cells = f"{label} {whole:.1f} {training:.1f} {bits:.4f} {bits * math.log(2):.4f}"
            rows.append([checkout.name, *cells.split()])
    rate = in_own_process(matmul_rate, settings.device, settings.precision)
    print(f"{describe_machine()}; {settings.precision} matmul at {rate / 1e9:,.0f} GFLOP/s\n")
    print(table(*rows))


if __name__ == "__main__":
    main()
