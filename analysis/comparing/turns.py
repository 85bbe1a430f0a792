"""Timing variants in turns, so that a machine whose speed changes slows them all alike."""

import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.comparing.pool import Pool
from analysis.comparing.results import Cell
from analysis.comparing.sides import Side
from runtime.store.metrics import read_log, series

ROUNDS, STEPS, WARM_UP = 6, 16, 3
SHORT_RUN = {"steps": STEPS, "milestones": (), "log_every": 1, "keep_every": None, "log_with": ()}
SHORT_RUN |= {"eval_every": STEPS, "save_every": STEPS, "lr": 1e-6}


def time_in_turns(pool: Pool, sides: dict[str, Side], cell: Cell, rounds: int) -> None:
    """Give each variant its `timed` figures: one short run of each in a round, one at a time."""
    for number in range(len(cell.variants[0].timed.get("tokens_per_s", ())), rounds):
        order = cell.variants[::-1] if number % 2 else cell.variants
        for variant in order:
            compiled = variant.first.settings["compile"]
            with TemporaryDirectory() as folder:
                task = sides[variant.name].task("timing", **SHORT_RUN, compile=compiled, out=folder)
                pool.run([task])
                lines = read_log(Path(folder))[WARM_UP:]
            for name in "tokens_per_s", "mfu":
                if values := series(lines, name)[1]:
                    variant.timed.setdefault(name, {})[number] = statistics.median(values)
