"""Runs that are over, read from their folders and grouped into variants."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from analysis.comparing.sides import MARK
from analysis.comparing.statistics import Paired
from common.code import code_digest
from common.files import BEST, CONFIG, LAST, LOG
from common.messages import UserError, command_line, short
from configs.settings import ADDED, NEUTRAL, Settings
from runtime.store.checkpoint import WEIGHTS
from runtime.store.earlier.files import UNRECORDED, has_own_qk_norm
from runtime.store.folder import read_record, read_run_settings, saved_step
from runtime.store.metrics import Line, read_log, series
from runtime.store.tensors import read_metadata

# Beside a run's settings stand the digests of its code and of the weights that it started from.
MODEL_CODE, TRAINING_CODE, INIT_WEIGHTS = "model.py", "the code", "the --init-from weights"
SPEEDS = "tokens_per_s", "elapsed_s", "mfu", "mfu_by_clock"


@dataclass
class Result:
    """One run, finished or diverged."""

    folder: Path
    settings: dict[str, Any]
    record: dict[str, Any]  # its run.json
    lines: list[Line]

    @property
    def diverged(self) -> bool:
        """Its loss stopped being finite, or ended far above that of a uniform guess."""
        limit = 2 * math.log(self.record["vocab_size"])
        return "diverged" in self.record or self.lines[-1]["val_loss"] > limit

    @property
    def tokens(self) -> int:
        return self.settings["steps"] * self.settings["batch_size"] * self.settings["context"]

    @property
    def flops(self) -> int | None:
        """A run of an earlier release did not count them."""
        return self.record["flops_per_token"] and self.tokens * self.record["flops_per_token"]

    @property
    def tokens_per_parameter(self) -> float:
        return self.tokens / self.record["parameters"]

    @property
    def epochs(self) -> float:
        return self.tokens / self.record["epoch_tokens"]

    @property
    def lr(self) -> float:
        """The optimizer's own, which an edit may have set."""
        return self.record["peak_lr"] or self.settings["lr"]

    def final(self, metric: str) -> float | None:
        return None if self.diverged else self.lines[-1].get(metric)

    def versions(self, name: str) -> set[str]:
        return set((self.settings.get(name) or UNRECORDED).split(" then "))


@dataclass
class Variant:
    name: str
    runs: dict[int, Result] = field(default_factory=dict)  # by seed, in order
    trials: dict[float, float] = field(default_factory=dict)  # the loss at each learning rate
    timed: dict[str, dict[int, float]] = field(default_factory=dict)  # speeds, by round of turns
    lengths: dict[int, "Variant"] = field(default_factory=dict)  # a baseline's, at other steps

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    @property
    def tokens_per_s(self) -> float | None:
        if self.timed:
            return self.finals("tokens_per_s").mean
        speeds = [v for run in self.runs.values() for v in series(run.lines, "tokens_per_s")[1]]
        return statistics.median(speeds) if speeds else None

    @property
    def seconds(self) -> float | None:
        """Of a run's steps, without its evaluations and saves."""
        return self.first.tokens / self.tokens_per_s if self.tokens_per_s else None

    def step_times(self, baseline: "Variant") -> Paired:
        """As multiples of the baseline's, in each round."""
        ours, theirs = (v.finals("elapsed_s").by_seed for v in (self, baseline))
        steps = baseline.first.settings["steps"] / self.first.settings["steps"]
        return Paired({n: ours[n] / theirs[n] * steps for n in ours if n in theirs})

    def finals(self, metric: str) -> Paired:
        """By seed. A speed is by round, since a log's own may be from a busier day."""
        if metric == "elapsed_s":
            speeds = self.timed.get("tokens_per_s", {})
            return Paired({number: self.first.tokens / speed for number, speed in speeds.items()})
        if metric in SPEEDS:
            return Paired(self.timed.get(metric.removesuffix("_by_clock"), {}))
        return Paired(
            {s: x for s, run in self.runs.items() if (x := run.final(metric)) is not None}
        )

    def texts(self, part: str) -> set[str]:
        return {run.record["texts"][part]["digest"] for run in self.runs.values()}


@dataclass
class Cell:
    """A baseline, which comes first, and its variants. --across gives a comparison several."""

    variants: list[Variant]
    settings: dict[str, Any] = field(default_factory=dict)  # the values that --across gave it
    labels: dict[str, str] = field(default_factory=dict)  # and as they were typed
    folder: Path = Path()
    notes: list[str] = field(default_factory=list)
    budget: str = "tokens"  # what the curves are plotted against
    spent: dict[str, float] = field(default_factory=dict)  # of that, by each variant on a token

    @property
    def name(self) -> str:
        return " ".join(f"{name}={label}" for name, label in self.labels.items())

    @property
    def runs(self) -> list[Result]:
        return [run for variant in self.variants for run in variant.runs.values()]


def is_over(folder: Path, steps: int) -> bool:
    started = (folder / CONFIG).exists()
    return started and ("diverged" in read_record(folder) or saved_step(folder) >= steps)


def read_result(folder: Path) -> Result:
    settings, record, lines = (
        read_run_settings(folder),
        read_record(folder),
        read_log(folder, strict=True),
    )
    if record.get("saved") and not (folder / LAST).exists():
        raise UserError(f"{folder / LAST} is gone, so nothing shows that the run finished")
    if not is_over(folder, settings.steps):
        raise UserError(
            f"{folder} has not finished: {command_line('train', '--resume', short(folder))}"
        )
    if "diverged" not in record:
        _check_log(folder, lines, settings.steps)
    values = {MODEL_CODE: UNRECORDED} | settings.shown()
    values |= {name: getattr(Settings, name) for name in ADDED}  # unless its record has them
    with suppress(OSError, ValueError):  # The run may have no copy of it.
        values[MODEL_CODE] = code_digest((folder / MODEL_CODE).read_text("utf-8"))
    # The run's code may have had other settings than this code has.
    theirs = {name: value for name, value in record["settings"].items() if name not in values}
    for name, value in (theirs | record["added_settings"]).items():
        values[name] = tuple(value) if isinstance(value, list) else value
    if has_own_qk_norm(record["added_settings"]):
        values["qk_norm"] = "an edit's own"
    values[TRAINING_CODE] = record["training_code"]
    values[INIT_WEIGHTS] = record.get("init_weights")
    values["optimizer"] = record["optimizer"] or values["optimizer"]  # An edit may have its own.
    if (folder / MARK).exists():
        values[TRAINING_CODE] = f"{record['training_code']} and {(folder / MARK).read_text()}"
    values["history"] = ", then ".join(past["event"] for past in record["history"]) or "unbroken"
    del values["out"]
    return Result(folder, values, record, lines)


def _check_log(folder: Path, lines: list[Line], steps: int) -> None:
    """A verdict rests on the log's last line. The checkpoints have a copy of its scores."""
    last = lines[-1] if lines else {"step": 0}
    if last["step"] < steps:
        raise UserError(f"{folder / LOG} ends early, at step {last['step']:,} of {steps:,}")
    copies = [read_metadata(folder / LAST / WEIGHTS)]
    with suppress(UserError, OSError):  # A comparison can do without best/.
        copies.append(read_metadata(folder / BEST / WEIGHTS))
    copies = [copy for copy in copies if copy.get("step")]  # The log has no step 0.
    by_step, names = {line["step"]: line for line in lines}, ("val_loss", "val_bpb")
    differs = any(
        c[n] != by_step.get(c["step"], {}).get(n) for c in copies for n in names if n in c
    )
    if differs or last["step"] > steps or None in map(last.get, (*names, "tokens_per_s")):
        raise UserError(f"{folder / LOG} is damaged or edited: it is not what the run logged")


def differing_settings(runs: list[Result]) -> dict[str, list[Any]]:
    """Every setting that is not the same in all runs, with its values."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {n: list(dict.fromkeys(run.settings.get(n) for run in runs)) for n in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def group_runs(folders: list[str]) -> Cell:
    """Runs that differ only in their seed make one variant."""
    results = [read_result(Path(folder)) for folder in folders]
    if len({result.folder.resolve() for result in results}) < max(2, len(results)):
        raise UserError("name two runs or more, each of them once")
    names = [name for name in differing_settings(results) if name not in NEUTRAL | {"seed"}]
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        values = {
            n: " ".join(map(str, v)) if isinstance(v, tuple) else v
            for n, v in result.settings.items()
        }
        name = " ".join(values[n] if n == "ffn" else f"{n}={values.get(n)}" for n in names)
        if not name or result.settings["seed"] in groups.get(name, ()):  # Nothing tells it apart.
            name = str(result.folder)
        groups.setdefault(name, {})[result.settings["seed"]] = result
    return Cell([Variant(name, dict(sorted(runs.items()))) for name, runs in groups.items()])
