"""The whole `shakespeare` command from empty caches, on five seeds, in turns with other checkouts.

python -m benchmarks.headline [OTHER_CHECKOUT ...] [--data tinyshakespeare.txt] [other flags]
"""

import math
import os
import subprocess
import sys
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, in_own_process, matmul_rate, seconds, table
from runtime.command import ROOT
from runtime.store.logs import read_log
from runtime.store.options import read_run_settings

SEEDS = range(200, 205)  # none that the preset was tuned on


def main() -> None:
    others = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    rows = [["checkout", "seed", "seconds", "of them training", "bits a byte", "nats a character"]]
    for seed, checkout in product(SEEDS, [*map(Path, others), ROOT]):
        with TemporaryDirectory() as folder:
            run = Path(folder, "run")
            caches = {
                name: f"{folder}/{name}" for name in ("NANOGLU_CACHE", "TORCHINDUCTOR_CACHE_DIR")
            }
            flags = ["--config", "shakespeare", "--seed", str(seed), "--out", str(run)]
            command = [sys.executable, checkout / "train.py", *flags, *sys.argv[1 + len(others) :]]
            options = {"env": os.environ | caches, "stdout": sys.stderr, "check": True}
            whole = seconds(partial(subprocess.run, command, **options))
            last, settings = read_log(run)[-1], read_run_settings(run)
        nats = last["val_bpb"] * math.log(2)  # the text is ASCII, so a byte is a character
        figures = (
            f"{whole:.1f}",
            f"{last['elapsed_s']:.1f}",
            f"{last['val_bpb']:.4f}",
            f"{nats:.4f}",
        )
        rows.append([checkout.name, str(seed), *figures])
    rate = in_own_process(matmul_rate, settings.device, settings.precision)
    print(f"{describe_machine()}; {settings.precision} matmul at {rate / 1e9:,.0f} GFLOP/s\n")
    print(table(*rows))


if __name__ == "__main__":
    main()
