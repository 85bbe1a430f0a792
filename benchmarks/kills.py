"""Kill a run that saves every step, 100 times at random moments, and compare its end to an
unbroken run's.

python -m benchmarks.kills [KILLS]
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import train
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import saved_step
from runtime.store.metrics import read_log
from runtime.store.options import read_options

FLAGS = (
    "--max-bytes 100000 --val-bytes 1000 --vocab-size 512 --dim 96 --layers 2 --context 32 "
    "--batch-size 4 --dropout 0.1 --device cpu --log-every 1 --save-every 1 --eval-every 3"
)


def start_or_resume(run: Path, steps: int) -> None:
    sys.stderr = run.with_suffix(".log").open("a")
    new = [*FLAGS.split(), "--steps", str(steps), "--out", str(run)]
    argv = ["--resume", str(run)] if (run / "config.toml").exists() else new
    train.train(*read_options(argv), on_step=lambda step, figures: None)


def outcome(run: Path) -> tuple[list[object], dict[str, torch.Tensor]]:
    figures = [[x["step"], x["train_loss"], x.get("val_loss")] for x in read_log(run)]
    models = {name: Checkpoint.open(run / name).load() for name in ("best", "last")}
    return [*figures], {f"{n} {k}": w for n, m in models.items() for k, w in m.named_weights()}


def main() -> None:
    kills = int(sys.argv[1]) if sys.argv[1:] else 100
    context = multiprocessing.get_context("forkserver")  # imports once, so that restarts are quick
    context.set_forkserver_preload(["train", "accelerate", "torch._dynamo"])
    steps, moments, in_saves = 10 * kills, random.Random(0), 0
    with TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        for number, run in enumerate([unbroken, *[killed] * (kills + 1)]):
            logged = len(read_log(run))
            process = context.Process(target=start_or_resume, args=(run, steps))
            process.start()
            killing = 0 < number <= kills
            if killing:
                # One kill in five comes during start-up, the others once new steps are logged.
                while number % 5 and process.is_alive() and len(read_log(run)) <= logged:
                    time.sleep(0.005)
                time.sleep(moments.uniform(0, 0.1))
                process.kill()
            process.join()
            if process.exitcode != (-9 if killing else 0):
                sys.exit(f"exit code {process.exitcode}: {run.with_suffix('.log').read_text()}")
            if killing and saved_step(run):
                in_saves += any(run.rglob("*.writing")) or len([*run.glob("last/resume/*")]) > 1
                Checkpoint.open(run).load()
        torch.testing.assert_close(outcome(killed)[1], outcome(unbroken)[1], rtol=0, atol=0)
        if outcome(killed)[0] != outcome(unbroken)[0]:
            sys.exit("the logs differ")
    print(
        f"{kills} kills, {in_saves} leaving a save half done: the same weights and {steps} losses"
    )


if __name__ == "__main__":
    main()
