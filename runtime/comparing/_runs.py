"""Training the runs of a comparison, or those that are left of them."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from analysis import _tuning
from analysis.comparison import TEXT, Comparison, Result, Variant
from configs.settings import Settings
from data._layout import CONFIG
from data.messages import UserError, note, progress
from runtime.comparing._plan import TUNING_SEED, Flags, _setting, _varied, folder_names
from runtime.comparing._results import is_over, read_result
from runtime.job import Job
from runtime.store._code import STOCK, version_of
from runtime.store.record import read_record
from runtime.training import _timing, summary
from train import Diverged, train


def train_once(settings: Settings, folder: Path, job: Job, bar: tqdm) -> Result:
    """Train the run in `folder`, or as much of it as is left."""
    settings = replace(settings, out=str(folder))
    bar.set_postfix_str(folder.name, refresh=False)
    over, resume = job.ask_first(lambda: (is_over(folder, settings), (folder / CONFIG).exists()))
    before = bar.n
    if resume and job.ask_first(lambda: read_record(folder)).get("code", STOCK) != version_of():
        raise UserError(f"{folder} was trained by another model.py; remove it")
    if not over:
        with suppress(Diverged):
            train(settings, resume, on_step=lambda step, figures: bar.update())
    assert bar.total is not None
    bar.total -= settings.steps - (bar.n - before)  # steps not trained now take no time
    result = job.ask_first(lambda: read_result(folder))
    if not over:
        note(
            f"{folder.name}: diverged"
            if result.diverged
            else summary.describe_scores(f"{folder.name}:", result.lines[-1])
        )
    if settings.steps != result.settings["steps"]:
        raise UserError(f"{folder} was extended, so it no longer fits this comparison; remove it")
    return result


def _folders(
    variants: dict[str, Settings], flags: Flags, out: Path
) -> list[tuple[str, Settings, Path]]:
    """The runs to report: seed by seed, so that a busy machine slows all variants alike."""
    stems = folder_names(list(variants))
    return [
        (name, replace(s, seed=s.seed + n), out / f"{stems[name]}-seed{s.seed + n}")
        for n in range(flags.seeds)
        for name, s in variants.items()
    ]


def _trials(flags: Flags) -> int:
    return 3 if "auto" in flags.lrs else len(flags.lrs)  # of auto, the fewest


def train_variants(
    variants: dict[str, Settings], flags: Flags, out: Path, job: Job
) -> tuple[Comparison, list[str]]:
    stems, notes = folder_names(list(variants)), []
    runs: dict[str, dict[int, Result]] = {name: {} for name in variants}
    steps = sum(settings.steps for settings in variants.values()) * flags.seeds
    with progress("comparing", steps, "step", smoothing=0.0) as bar:

        def loss_at(name: str, lr: float) -> float:
            trial = replace(variants[name], lr=lr, seed=variants[name].seed + TUNING_SEED)
            bar.total = (bar.total or 0) + trial.steps
            result = train_once(trial, out / "tuning" / f"{stems[name]}-lr{lr}", job, bar)
            return result.final("val_loss") or math.inf

        for name, settings in variants.items() if flags.lrs else ():
            losses = {lr: loss_at(name, lr) for lr in flags.lrs if lr != "auto"}
            losses = losses or _tuning.search(settings.lr or 0, partial(loss_at, name))
            variants[name] = replace(settings, lr=_tuning.best(losses))
            notes.append(_tuning.describe(name, losses))
        for name, settings, folder in _folders(variants, flags, out):
            runs[name][settings.seed] = train_once(settings, folder, job, bar)
    text_varied = not TEXT.isdisjoint(map(_setting, _varied(flags)))
    return Comparison([Variant(name, runs[name]) for name in variants], text_varied), notes


def seconds_left(variants: dict[str, Settings], flags: Flags, out: Path, processes: int) -> float:
    left = sum(not is_over(folder, s) for _, s, folder in _folders(variants, flags, out))
    left += max(0, _trials(flags) * len(variants) - len(list(out.glob("tuning/*"))))
    if not left:
        return 0
    first = next(iter(variants.values()))
    work = [s.model_config().flops_per_token * s.tokens for s in variants.values()]
    each = _timing.expected_seconds(first, first.model_config(), processes)
    return left * (each * sum(work) / len(work) / work[0] + 1)
