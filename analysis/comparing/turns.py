"""Timing variants in turns, so that a machine whose speed changes slows them all alike."""

import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.comparing.pool import Pool
from analysis.comparing.sides import Side
from runtime.compiling import choose_compile
from runtime.flops import estimate_flops
from runtime.shortcuts import as_scored
from runtime.store.metrics import read_log, series

ROUNDS, STEPS, WARM_UP = 6, 16, 3
SHORT_RUN = {"steps": STEPS, "milestones": (), "log_every": 1, "keep_every": None, "log_with": ()}
SHORT_RUN |= {"eval_every": STEPS, "save_every": STEPS, "lr": 1e-6}


def time_in_turns(
    pool: Pool, sides: dict[str, Side], timed: dict[str, dict[str, dict[int, float]]], rounds: int
) -> None:
    """Fill in each side's figures by round: one short run of each in a round, one at a time."""
    # A short run would not compile by itself.
    compiled = {}
    for name, side in sides.items():
        flops = estimate_flops(as_scored(side.settings, side.record["vocab_size"]))
        compiled[name] = choose_compile(side.settings, flops)
    for number in range(len(next(iter(timed.values())).get("tokens_per_s", ())), rounds):
        for name in reversed(sides) if number % 2 else sides:
            with TemporaryDirectory() as out:
                pool.run([sides[name].task("timing", **SHORT_RUN, compile=compiled[name], out=out)])
                lines = read_log(Path(out))[WARM_UP:]
            for figure in "tokens_per_s", "mfu":
                if values := series(lines, figure)[1]:
                    timed[name].setdefault(figure, {})[number] = statistics.median(values)
