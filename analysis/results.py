"""Finished runs, read for a comparison."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.comparison import (
    CODE,
    INIT_WEIGHTS,
    TRAINING_CODE,
    Comparison,
    Result,
    Variant,
    differing_settings,
)
from configs.settings import ADDED, NEUTRAL, Settings
from data.files import BEST, CONFIG, LAST, LOG
from data.messages import UserError, command_line, note, short
from runtime.store.checkpoint import WEIGHTS, read_metadata
from runtime.store.code import UNRECORDED, digest, training_digest, training_sources
from runtime.store.run import read_log, read_record, read_run_settings, saved_step


def is_over(folder: Path, settings: Settings) -> bool:
    started = (folder / CONFIG).exists()
    return started and ("diverged" in read_record(folder) or saved_step(folder) >= settings.steps)


def check_same_code(folder: Path) -> None:
    if read_record(folder).get("training_code") != training_digest(training_sources()):
        raise UserError(f"{folder} was trained by another model.py or other code; remove it")


def read_result(folder: Path) -> Result:
    settings = read_run_settings(folder)
    record, lines = read_record(folder), read_log(folder)
    if record.get("saved") and not (folder / LAST).exists():
        raise UserError(f"{folder / LAST} is gone, so nothing shows that the run finished")
    if not is_over(folder, settings):
        resume = command_line("train", "--resume", short(folder))
        raise UserError(f"{folder} has not finished: {resume}")
    if "diverged" not in record:
        _check_log(folder, lines, settings.steps)
    code = UNRECORDED
    with suppress(OSError, ValueError, SyntaxError):  # The first release kept no copy.
        code = digest((folder / CODE).read_text("utf-8"))
    values = {CODE: code} | settings.shown() | dict.fromkeys(ADDED)
    # The run's code may have had other settings than this code has.
    theirs = {n: v for n, v in record.get("settings", {}).items() if n not in (*values, "fast")}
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
