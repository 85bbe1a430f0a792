"""A branch: a new run that goes on from a step which another has kept."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from common.files import BEST, CONFIG, LAST, LOG, PARENTS, write_whole
from common.messages import UserError, listed, short, typed
from configs.settings import OPTIMIZING, Settings, flag
from runtime.store.checkpoint import WEIGHTS
from runtime.store.folder import read_record, read_run_settings, write_record
from runtime.store.metrics import copy_log
from runtime.store.tensors import read_metadata


def check_kept(kept: Path) -> None:
    if not any(kept.glob("resume/*.safetensors")):
        raise UserError(
            f"{short(kept)} has no state of the optimizer to go on with; to start a new run from "
            f"its weights, give --init-from {typed(short(kept))}"
        )


def copy_trunk(settings: Settings, folder: Path) -> None:
    """Fill an empty folder as if its run had stopped at the kept step, so that it resumes there."""
    kept = Path(settings.branch_of)
    trunk, step = kept.parent, read_metadata(kept / WEIGHTS)["step"]
    if step >= settings.steps:
        raise UserError(f"{short(kept)} is at step {step:,}; a branch needs more --steps than that")
    before, record = read_run_settings(trunk), read_record(trunk)
    for later in reversed(record["history"]):  # Up to this step, the trunk had its earlier length.
        if later["step"] >= step and "steps" in later:
            before = replace(before, steps=later["steps"])
    event = f"branched at step {step}"
    if changed := [name for name in before.differences(settings) if name in OPTIMIZING]:
        event += f" from {listed(f'{flag(name)} {getattr(before, name)}' for name in changed)}"
    # What happened to the trunk at this step or later is no part of the branch.
    history = [earlier for earlier in record["history"] if earlier["step"] < step]
    record["history"] = [*history, {"step": step, "event": event, "trunk": str(trunk)}]
    record.pop("diverged", None)

    try:
        shutil.copytree(kept, folder / LAST)
        with suppress(UserError, FileNotFoundError):  # Like a resume, it can do without best/.
            if read_metadata(trunk / BEST / WEIGHTS)["step"] <= step:
                shutil.copytree(trunk / BEST, folder / BEST)
        for path in *trunk.glob(PARENTS), *trunk.glob("model*.py"):
            if not (folder / path.name).exists():  # It would be the user's own.
                shutil.copy(path, folder)
        copy_log(trunk, folder, step)
        write_record(folder, record | {"settings": settings.fixed(), "saved": True})
        write_whole(folder / CONFIG, settings.to_toml())
    except BaseException:  # What is half copied would stand in the way of the same command.
        for name in LAST, BEST:
            shutil.rmtree(folder / name, ignore_errors=True)
        (folder / LOG).unlink(missing_ok=True)
        raise
