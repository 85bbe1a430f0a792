"""How long a save holds up the training of about 100M parameters, here and in other checkouts.

python -m benchmarks.saving [OTHER_CHECKOUT ...]
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, table
from runtime.command import ROOT

EVERY = 5
FLAGS = (
    "--dim 768 --layers 14 --heads 12 --kv-heads 12 --optimizer adamw --batch-size 1 --context 128 "
    f"--val-bytes 500 --device cpu --compile off --steps {5 * EVERY} --save-every {EVERY}"
)
# It uses released names only, so that it runs in any checkout.
WORKER = """
import json, sys, time, train
from runtime.options import read_options

step, spans = train.Trainer.step, []
def timed(*arguments):
    start = time.perf_counter()
    result = step(*arguments)
    spans.append((start, time.perf_counter()))
    return result

train.Trainer.step = timed
train.train(read_options(sys.argv[1:])[0], on_step=lambda *_: None)
print(json.dumps(spans))
"""


def main() -> None:
    rows = [["", "first stall, s", "later stalls, s", "with slower steps after it, s", "a step, s"]]
    for checkout in *map(Path, sys.argv[1:]), ROOT:
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-c", WORKER, *FLAGS.split(), f"--out={folder}/run"]
            spans = json.loads(subprocess.check_output(command, cwd=checkout))
        saves = range(EVERY, len(spans), EVERY)
        stalls = [spans[n][0] - spans[n - 1][1] for n in saves]
        step = statistics.median(end - start for start, end in spans[1:EVERY])
        costs = [spans[n + EVERY - 1][1] - spans[n - 1][1] - EVERY * step for n in saves[1:]]
        figures = stalls[0], statistics.median(stalls[1:]), statistics.median(costs), step
        rows.append([str(checkout), *(f"{figure:.2f}" for figure in figures)])
    print(f"{describe_machine()}\n\n{table(*rows)}")


if __name__ == "__main__":
    main()
