"""Train variants on the same seeds, or read runs that exist, and say which is better.

A comparison is cells x variants x seeds. Without --across it has one cell.
"""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from analysis import across_report, summary, tuning
from analysis.across import Across, Cell
from analysis.comparison import Comparison, Result, Variant
from analysis.planning import PlannedCell, cell_name, claim, folder_names, plan_comparison
from analysis.report import Commands, write_report
from analysis.results import group_runs, is_over, read_result
from analysis.variants import (
    TUNING_SEED,
    Flags,
    Values,
    across_specs,
    as_typed,
    setting_of,
    vary_specs,
)
from configs.flags import as_flags, parse_given, parse_known
from configs.settings import NEUTRAL, TEXT, TRAINING_TEXT, Settings
from data.layout import CODE, CONFIG, PLAN, PLOT, REPORT, RESULTS
from data.messages import UserError, count, hide_secrets, note, printable, progress
from legacy import old_names
from runtime import hardware
from runtime.command import command, command_line, short
from runtime.job import Job
from runtime.store.checkpoint import read_json
from runtime.store.code import STOCK, version_of
from runtime.store.folders import new_folder, refuse_to_replace
from runtime.store.record import read_record
from runtime.training import timing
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
    bar.total -= settings.steps - (bar.n - before)  # Steps that are not trained now take no time.
    result = job.ask_first(lambda: read_result(folder))
    if not over and result.diverged:
        note(f"{folder.name}: diverged")
    elif not over:
        note(summary.describe_scores(f"{folder.name}:", result.lines[-1]))
    if settings.steps != result.settings["steps"]:
        raise UserError(f"{folder} was extended, so it no longer fits this comparison; remove it")
    return result


def _runs(variants: dict[str, Settings], seeds: int, out: Path) -> list[tuple[str, Settings, Path]]:
    """Seed by seed, so that a busy machine slows all variants alike."""
    stems = folder_names(list(variants))
    return [
        (name, replace(s, seed=s.seed + n), out / f"{stems[name]}-seed{s.seed + n}")
        for n in range(seeds)
        for name, s in variants.items()
    ]


def train_variants(
    variants: dict[str, Settings], flags: Flags, out: Path, job: Job
) -> tuple[Comparison, list[str]]:
    """One cell: tune each variant's learning rate if --lrs asks for it, then train every seed."""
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
            losses = losses or tuning.search(settings.lr or 0, partial(loss_at, name))
            variants[name] = replace(settings, lr=tuning.best(losses))
            notes.append(tuning.describe(name, losses))
        for name, settings, folder in _runs(variants, flags.seeds, out):
            runs[name][settings.seed] = train_once(settings, folder, job, bar)
    text_varied = not TRAINING_TEXT.isdisjoint(map(setting_of, vary_specs(flags)))
    return Comparison([Variant(name, runs[name]) for name in variants], text_varied), notes


def seconds_left(variants: dict[str, Settings], flags: Flags, out: Path, processes: int) -> float:
    trials = 3 if "auto" in flags.lrs else len(flags.lrs)  # A search takes at least three.
    left = sum(not is_over(folder, s) for _, s, folder in _runs(variants, flags.seeds, out))
    left += max(0, trials * len(variants) - len(list(out.glob("tuning/*"))))
    if not left:
        return 0
    first = next(iter(variants.values()))
    work = [s.model_config().flops_per_token * s.tokens for s in variants.values()]
    each = timing.expected_seconds(first, first.model_config(), processes)
    return left * (each * sum(work) / len(work) / work[0] + 1)


def _begin(cells: list[PlannedCell], flags: Flags, out: Path, job: Job, stack: ExitStack) -> None:
    """Claim the folders, and say what is to come."""
    if flags.across:
        claim(out, {"--across": list(cells[0].choice.labels)}, stack)
    for cell in cells:
        claim(cell.folder, cell.plan, stack)
    where = f"{count(len(cells), 'cell')} of {short(out)}" if flags.across else short(out)
    note(f"comparing {', '.join(cells[0].variants)} over {count(flags.seeds, 'seed')} in {where}")
    if seconds := sum(seconds_left(c.variants, flags, c.folder, job.size) for c in cells):
        more = ", or more for the search" if "auto" in flags.lrs else ""
        note(f"expect about {timing.duration(seconds)}{more}")


def _show(text: str, out: Path) -> None:
    print(text)
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


def report(
    comparison: Comparison, notes: list[str], out: Path, commands: Commands | None = None
) -> None:
    _show(write_report(comparison, notes, out, commands), out)


def _commands(typed: list[str], longer: list[str] | None) -> Commands:
    """`longer` are flags to which `--across steps=...` can be added, if there are such."""
    repeat, start = (command_line("compare", *map(hide_secrets, a)) for a in (typed, longer or []))
    return Commands(repeat, "" if longer is None else start)


def _without_length(flags: Flags, given: Values) -> list[str] | None:
    """The flags of the same comparison with nothing said of its steps, unless it is about them."""
    across, varied = across_specs(flags), vary_specs(flags)
    if "minutes" in map(setting_of, across) or "steps" in map(setting_of, varied):
        return None
    own = {"vary": tuple(varied), "seeds": flags.seeds, "lrs": flags.lrs}
    own["across"] = tuple(spec for spec in across if setting_of(spec) != "steps")
    shared = {name: value for name, value in given.items() if name != "steps"}
    return as_flags(shared | {name: value for name, value in own.items() if value})


def _report_on_runs(folders: list[str], flags: Flags, argv: list[str]) -> None:
    if flags != Flags(out=flags.out) or any(word.startswith("-") for word in folders):
        raise UserError("runs that exist take no flag but --out")
    comparison, out = group_runs(folders), flags.out or new_folder("report")
    if any((out / name).exists() for name in (CONFIG, PLAN)):
        raise UserError(f"{out} holds a run or a comparison; choose another --out")
    ours = False
    with suppress(OSError, UserError):
        ours = "differing_settings" in read_json(out / RESULTS)
        ours = ours and (out / REPORT).read_bytes().startswith(b"# Comparison\n")
    refuse_to_replace(out, *(() if ours else (REPORT, RESULTS, PLOT)))
    out.mkdir(parents=True, exist_ok=True)
    differing = {
        n: v for n, v in comparison.differing_settings().items() if n not in NEUTRAL | {"seed"}
    }
    specs = [f"{name}={','.join(map(str, values))}" for name, values in differing.items()]
    longer = ["--config", short(comparison.baseline.first.folder / CONFIG), "--vary", *specs]
    plain = len(specs) == 1 and differing.keys().isdisjoint({CODE, "steps", "device", *TEXT})
    report(comparison, [], out, _commands(argv, longer if plain else None))


@command
def main(argv: list[str]) -> None:
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        _report_on_runs(rest, flags, argv)
        return
    given = parse_given(rest, preset="compare")
    typed = as_typed(given)
    device = hardware.choose_device(typed.device)
    job = Job(device, hardware.choose_precision(typed.precision, device))
    out, cells = plan_comparison(flags, given, job)
    for cell in cells if typed.dry_run else ():
        for name, settings in cell.variants.items():
            title = f"{cell_name(cell.choice)} {name}".strip()
            print(printable(title), summary.describe_dry_run(settings), "", sep="\n")
    if typed.dry_run or typed.prepare_only:
        return

    commands, done = _commands(argv, _without_length(flags, given)), []
    with ExitStack() as stack:
        job.ask_first(lambda: _begin(cells, flags, out, job, stack))
        for cell in cells:
            try:
                comparison, notes = train_variants(cell.variants, flags, cell.folder, job)
            except KeyboardInterrupt:
                note("stopped; the same command continues the comparison")
                raise
            text = job.ask_first(partial(write_report, comparison, notes, cell.folder, commands))
            done.append(Cell(cell.choice.values, cell.choice.labels, cell.folder.name, comparison))
            if flags.across:
                note("\n".join([*notes, f"{short(cell.folder)} is done"]))
        if flags.across:
            text = job.ask_first(lambda: across_report.write_report(Across(done), out, commands))
        job.ask_first(lambda: _show(text, out))


__getattr__ = old_names(__name__)

if __name__ == "__main__":
    main()
