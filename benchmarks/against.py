"""This checkout's training step and sampler beside another's, taking turns so that a noisy machine
slows both alike.

python -m benchmarks.against OTHER_CHECKOUT [flags of train.py]
"""

import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, table
from benchmarks.speed import REFERENCE
from runtime.command import ROOT

TURNS = 15
# It uses released names only, so that it runs in any checkout.
WORKER = """
import sys, time, train
from runtime import generation
from runtime.options import read_options

def fit(trainer, on_step):
    how = generation.Sampling(max_new_tokens=255, seed=0)
    model = trainer.run.model
    plain = type(model)(model.config).eval()
    for number, work in enumerate(sys.stdin, 1):
        start = time.perf_counter()
        if work.startswith("train"):
            trainer.step(number, 0.001)[0].item()
        else:
            list(generation.generate(plain, [1], how))
        print(time.perf_counter() - start, flush=True)

train.Trainer.fit = fit
train.train(read_options(sys.argv[1:])[0], on_step=print)
"""


def turn(worker: subprocess.Popen, work: str) -> float:
    assert worker.stdin and worker.stdout
    print(work, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    other, *flags = sys.argv[1:]
    rows = [["", "seconds there", "seconds here", "speed here, median", "its quartiles"]]
    with TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, "-c", WORKER, *REFERENCE.split(), *flags, f"--out={folder}/{n}"],
                cwd=checkout,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for n, checkout in enumerate([Path(other), ROOT])
        ]
        for work in "training", "decoding":
            pairs = [[turn(worker, work) for worker in workers] for _ in range(2 + TURNS)][2:]
            low, middle, high = statistics.quantiles(there / here for there, here in pairs)
            times = [f"{statistics.median(side):.3f}" for side in zip(*pairs, strict=True)]
            rows.append([work, *times, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"])
        for worker in workers:
            worker.communicate()
    print(f"{describe_machine()}\n\n{table(*rows)}")


if __name__ == "__main__":
    main()
