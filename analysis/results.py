"""Finished runs, read for a comparison."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.comparison import (
    INIT_WEIGHTS,
    TRAINING_CODE,
    Comparison,
    Result,
    Variant,
    differing_settings,
)
from configs.settings import ADDED, NEUTRAL, Settings
from data.layout import BEST, CODE, CONFIG, LAST, LOG
from data.messages import UserError, note
from runtime.command import command_line, short
from runtime.store.checkpoint import WEIGHTS
from runtime.store.code import STOCK, UNRECORDED, training_digest, version_of
from runtime.store.logs import read_log
from runtime.store.options import read_run_settings
from runtime.store.record import read_record
from runtime.store.run import saved_step
from runtime.store.tensors import read_metadata


def is_over(folder: Path, settings: Settings) -> bool:
    started = (folder / CONFIG).exists()
    return started and ("diverged" in read_record(folder) or saved_step(folder) >= settings.steps)


def check_same_code(folder: Path) -> None:
    record = read_record(folder)
    versions = set(record.get("training_code", UNRECORDED).split(" then "))
    if record.get("code", STOCK) != version_of() or versions - {UNRECORDED, training_digest()}:
        raise UserError(f"{folder} was trained by another model.py or other code; remove it")


def read_result(folder: Path) -> Result:
    settings = read_run_settings(folder, any_code=True)
    record, lines = read_record(folder), read_log(folder)
    if record.get("saved") and not (folder / LAST).exists():
        raise UserError(f"{folder / LAST} is gone, so nothing shows that the run finished")
    if not is_over(folder, settings):
        resume = command_line("train", "--resume", short(folder))
        raise UserError(f"{folder} has not finished: {resume}")
    if "diverged" not in record:
        _check_log(folder, lines, settings.steps)
    values = {CODE: record.get("code", STOCK)} | settings.shown() | dict.fromkeys(ADDED)
    # The run's code may have had other settings than this code has.
    theirs = {n: v for n, v in record.get("settings", {}).items() if n not in values}
    for name, value in (theirs | record.get("added_settings", {})).items():
        values[name] = tuple(value) if isinstance(value, list) else value
    values[TRAINING_CODE] = record.get("training_code", UNRECORDED)
    values[INIT_WEIGHTS] = record.get("init_weights")
    del values["out"]
    return Result(folder, values, record, lines)


def _check_log(folder: Path, lines: list[dict[str, Any]], steps: int) -> None:
    last = lines[-1] if lines else {"step": 0}
    if last["step"] < steps:
        raise UserError(f"{folder / LOG} ends early, at step {last['step']:,} of {steps:,}")
    if last["step"] > steps or None in map(last.get, ("val_loss", "val_bpb", "tokens_per_s")):
        raise UserError(
            f"{folder / LOG} is damaged: its last line is not the end of {steps:,} steps"
        )
    with suppress(UserError, OSError, KeyError):  # a comparison can do without best/
        best = read_metadata(folder / BEST / WEIGHTS)
        if any(x["step"] == best["step"] and x.get("val_loss") != best["val_loss"] for x in lines):
            note(f"warning: {folder / LOG} is damaged or edited: {BEST}/ has another loss")


def group_runs(folders: list[str]) -> Comparison:
    """Runs that differ only in their seed make one variant."""
    results = [read_result(Path(folder)) for folder in folders]
    if len({result.folder.resolve() for result in results}) < max(2, len(results)):
        raise UserError("name two runs or more, each of them once")
    names = [name for name in differing_settings(results) if name not in NEUTRAL | {"seed"}]
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        values = {n: " ".join(v) if isinstance(v, tuple) else v for n, v in result.settings.items()}
        name = " ".join(values[n] if n == "ffn" else f"{n}={values.get(n)}" for n in names)
        seed = result.settings["seed"]
        if not name or seed in groups.get(name, ()):  # the settings do not tell it apart
            name = str(result.folder)
        groups.setdefault(name, {})[seed] = result
    return Comparison([Variant(name, dict(sorted(runs.items()))) for name, runs in groups.items()])
