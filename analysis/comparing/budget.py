"""--equal: the steps with which each variant spends what the baseline does."""

import glob
import json
import statistics
from pathlib import Path

from analysis.comparing.planning import Planned, short_digest
from analysis.comparing.pool import Pool
from analysis.comparing.sides import Side
from analysis.comparing.turns import ROUNDS, time_in_turns
from common.files import parsing, read_json, write_whole
from configs.settings import NEUTRAL

UNITS = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}


def equalize(cell: Planned, budget: str, pool: Pool, out: Path) -> None:
    if budget == "seconds":
        cell.timings = _timings_name(cell), _seconds_a_token(cell, pool, out)
    costs: dict[str, float] = {}  # of a step
    for name, side in cell.sides.items():
        costs[name] = side.settings.batch_size * side.settings.context
        if budget == "flops":
            costs[name] *= side.record["flops_per_token"]
        if cell.timings:
            costs[name] *= cell.timings[1][name]
    (first, baseline), *others = cell.sides.items()
    for name, side in others:
        ratio = costs[first] / costs[name]
        steps = max(1, round(ratio * baseline.settings.steps))
        side.change(steps=steps, eval_every=max(1, round(ratio * baseline.settings.eval_every)))
        cell.notes.append(
            f"For equal {UNITS[budget]}, {name} takes {steps:,} steps to the baseline's "
            f"{baseline.settings.steps:,}."
        )


def _timings_name(cell: Planned) -> str:
    def identity(side: Side) -> object:
        deciding = {n: v for n, v in side.values().items() if n not in NEUTRAL | {"origin", "seed"}}
        return deciding, side.record["training_code"], side.mark

    identities = {name: identity(side) for name, side in cell.sides.items()}
    return f"seconds-{short_digest(identities)}.json"


def _seconds_a_token(cell: Planned, pool: Pool, out: Path) -> dict[str, float]:
    """As an earlier call stored them, since timing again would give other steps."""
    for folder in out, *out.parent.glob(f"{glob.escape(out.name)}-*"):
        if (path := folder / _timings_name(cell)).exists():
            with parsing(path):
                return {name: float(read_json(path)[name]) for name in cell.sides}
    timed: dict[str, dict[str, dict[int, float]]] = {name: {} for name in cell.sides}
    time_in_turns(pool, cell.sides, timed, ROUNDS)
    first = next(iter(timed.values()))["tokens_per_s"]
    seconds = {}
    for name, figures in timed.items():  # A round's ratio is free of the machine's slow spells.
        ratios = [first[number] / speed for number, speed in figures["tokens_per_s"].items()]
        seconds[name] = statistics.median(ratios) / statistics.median(first.values())
    return seconds


def store_timings(cell: Planned, out: Path) -> None:
    if cell.timings:
        name, seconds = cell.timings
        write_whole(out / name, json.dumps(seconds, indent=2) + "\n")
