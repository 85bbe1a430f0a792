"""Training speed alone and beside one busy process, here and in other checkouts, in turns.

python -m benchmarks.busy [OTHER_CHECKOUT ...]
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.logs import read_log, series
from benchmarks.measure import describe_machine, table
from runtime.command import ROOT

TURNS = 3
FLAGS = "--layers 3 --log-every 5 --val-bytes 2000"  # the same model in every checkout


def speed(checkout: Path, busy: bool) -> float:
    other = subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"])
    try:
        with TemporaryDirectory() as folder:
            flags = f"{FLAGS} --steps {20 if busy else 40} --out {folder}/run"
            command = [sys.executable, "train.py", *flags.split()]
            subprocess.run(command, cwd=checkout, check=True, capture_output=True)
            return statistics.median(series(read_log(Path(folder, "run")), "tokens_per_s")[1][1:])
    finally:
        other.kill()
        other.wait()


def main() -> None:
    checkouts, speeds = [*map(Path, sys.argv[1:]), ROOT], defaultdict(list)
    for busy in [False, True] * TURNS:
        for checkout in checkouts:
            speeds[checkout, busy].append(f"{speed(checkout, busy):,.0f}")
    rows = [[str(c), *(" ".join(speeds[c, busy]) for busy in (False, True))] for c in checkouts]
    print(describe_machine(), table(["tokens a second", "alone", "busy"], *rows), sep="\n\n")


if __name__ == "__main__":
    main()
