"""--equal: the steps with which each variant spends what the baseline does."""

import glob
import json
import math
import statistics
from pathlib import Path

from analysis.comparing.planning import Planned, short_digest
from analysis.comparing.pool import Pool
from analysis.comparing.sides import Side
from analysis.comparing.statistics import Paired
from analysis.comparing.turns import ROUNDS, time_in_turns
from common.files import parsing, read_json, write_whole
from common.messages import UserError
from configs.settings import NEUTRAL

UNITS = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}


def equalize(cell: Planned, budget: str, pool: Pool, out: Path) -> None:
    if budget == "seconds":
        cell.timings = _timings_name(cell), _speeds(cell, pool, out)
    (first, baseline), *others = cell.sides.items()
    for name, side in cell.sides.items():
        cell.spent[name] = 1
        if budget == "flops":
            if not side.record["flops_per_token"]:
                raise UserError(f"the code of {name} does not count FLOPs; take another --equal")
            cell.spent[name] = side.record["flops_per_token"]
        if cell.timings:
            cell.spent[name] = _seconds_a_token(cell, cell.timings[1], name)
    for name, side in others:
        ratio = cell.spent[first] / cell.spent[name] * _step_tokens(baseline) / _step_tokens(side)
        steps = max(1, round(ratio * baseline.settings.steps))
        side.change(steps=steps, eval_every=max(1, round(ratio * baseline.settings.eval_every)))
        cell.notes.append(
            f"For equal {UNITS[budget]}, {name} takes {steps:,} steps to the baseline's "
            f"{baseline.settings.steps:,}."
        )


def _step_tokens(side: Side) -> int:
    return side.settings.batch_size * side.settings.context


def _seconds_a_token(cell: Planned, speeds: dict[str, list[float]], name: str) -> float:
    """A difference that the timings cannot tell from none must not become one in steps."""
    first = next(iter(cell.sides))
    usual = 1 / statistics.median(speeds[first])
    if name == first:
        return usual
    # A round's ratio is free of the machine's slow spells.
    ratios = [theirs / ours for theirs, ours in zip(speeds[first], speeds[name], strict=True)]
    logs = Paired(dict(enumerate(map(math.log, ratios))))
    ratio, low, high = map(math.exp, (logs.mean, *logs.interval()))
    said = f"A token of {name} takes {ratio:.2f} times as long"
    said += f" (95% interval {low:.2f} to {high:.2f})"
    if low <= 1 <= high:
        cell.notes.append(f"{said}, which counts as equal.")
        return usual
    cell.notes.append(f"{said}. The verdict does not allow for that interval.")
    return usual * ratio


def _timings_name(cell: Planned) -> str:
    def identity(side: Side) -> object:
        deciding = {n: v for n, v in side.values().items() if n not in NEUTRAL | {"origin", "seed"}}
        return deciding, side.record["training_code"], side.mark

    identities = {name: identity(side) for name, side in cell.sides.items()}
    return f"seconds-{short_digest(identities)}.json"


def _speeds(cell: Planned, pool: Pool, out: Path) -> dict[str, list[float]]:
    """Tokens a second in each round. Timing again would give other steps, so stored ones count."""
    for folder in out, *out.parent.glob(f"{glob.escape(out.name)}-*"):
        if (path := folder / _timings_name(cell)).exists():
            with parsing(path):
                return {name: [*map(float, read_json(path)[name])] for name in cell.sides}
    timed: dict[str, dict[str, dict[int, float]]] = {name: {} for name in cell.sides}
    time_in_turns(pool, cell.sides, timed, ROUNDS)
    return {name: [*figures["tokens_per_s"].values()] for name, figures in timed.items()}


def store_timings(cell: Planned, out: Path) -> None:
    if cell.timings:
        name, speeds = cell.timings
        write_whole(out / name, json.dumps(speeds, indent=2) + "\n")
