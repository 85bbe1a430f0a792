"""Train variants on the same seeds, or read runs that exist, and say which is better.

A comparison is cells x variants x seeds. Without --across it has one cell.
"""

from runtime import machine  # isort: skip  # It has to come before torch.

import gc
import math
import operator
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from analysis import across_report, summary, timing, tuning
from analysis.across import Across, Cell
from analysis.comparison import (
    CODE,
    INIT_WEIGHTS,
    TRAINING_CODE,
    UNDETECTED,
    Comparison,
    Result,
    Variant,
)
from analysis.planning import PLAN, PlannedCell, cell_name, claim, plan_comparison, trains_apart
from analysis.report import REPORT, RESULTS, Commands, write_report
from analysis.results import check_same_code, group_runs, is_over, read_result
from analysis.sites import Against, Site, own_worker, sites_in
from analysis.statistics import LOOKS, Within
from analysis.variants import (
    TUNING_SEED,
    Flags,
    Values,
    across_specs,
    as_flags,
    as_typed,
    setting_of,
    vary_specs,
)
from configs.settings import NEUTRAL, TEXT, TRAINING_TEXT, Settings, parse_known
from data.files import CONFIG, PLOT, read_json
from data.messages import (
    UserError,
    command,
    command_line,
    count,
    hide_secrets,
    note,
    printable,
    progress,
    short,
)
from runtime.machine import Job
from runtime.store.options import parse_given
from runtime.store.run import Diverged, new_folder, refuse_to_replace
from train import train

T = TypeVar("T")


def train_once(
    settings: Settings, folder: Path, job: Job, bar: tqdm, site: Site | None = None
) -> Result:
    """Train the run in `folder`, or as much of it as is left."""
    settings, worker = replace(settings, out=str(folder)), site and site.worker
    ask = operator.call if worker else job.ask_first  # A worker's run is this process's alone.
    bar.set_postfix_str(folder.name, refresh=False)
    over, resume = ask(lambda: (is_over(folder, settings), (folder / CONFIG).exists()))
    if resume and not (site and site.theirs):
        ask(lambda: check_same_code(folder))
    before = bar.n
    if site and worker and not over:
        for _ in worker.train(site.values(settings), resume):
            bar.update()
    elif not over:
        with suppress(Diverged):
            train(settings, resume, on_step=lambda step, figures: bar.update())
        gc.collect()  # A finished model is part of reference cycles, which would keep its memory.
    assert bar.total is not None
    bar.total -= settings.steps - (bar.n - before)  # Steps that are not trained now take no time.
    result = ask(lambda: read_result(folder))
    result.reused = over
    if not over and result.diverged:
        note(f"{folder.name}: diverged")
    elif not over:
        note(summary.describe_scores(f"{folder.name}:", result.lines[-1]))
    if settings.steps != result.settings["steps"]:
        raise UserError(f"{folder} was extended, so it no longer fits this comparison; remove it")
    return result


def train_variants(
    variants: dict[str, Settings],
    flags: Flags,
    out: Path,
    job: Job,
    sites: dict[str, Site] | None = None,
    cells: int = 1,
) -> tuple[Comparison, list[str]]:
    """One cell: tune each variant's learning rate if --lrs asks for it, then train the seeds."""
    places, notes = sites or sites_in(out, list(variants)), []
    runs: dict[str, dict[int, Result]] = {name: {} for name in variants}
    text_varied = not TRAINING_TEXT.isdisjoint(map(setting_of, vary_specs(flags)))
    # Under --across, half of the 5% of false verdicts is kept for the trends.
    shares = (len(variants) - 1) * cells * (2 if flags.across else 1)
    within = Within(flags.within, shares) if flags.within else None
    apart = any(site.worker for site in places.values())

    def each(work: Callable[..., T], tasks: list[tuple]) -> list[T]:
        """The processes do every task together or, if they have workers, deal the tasks out."""
        if not apart:
            return [work(*task) for task in tasks]
        with job.together():
            ours = [work(*task) for task in tasks[job.rank :: job.size]]
        everyones = job.gather(ours)
        return [everyones[n % job.size][n // job.size] for n in range(len(tasks))]

    def loss_at(name: str, lr: float) -> float:
        trial = replace(variants[name], lr=lr, seed=variants[name].seed + TUNING_SEED)
        bar.total += trial.steps
        result = train_once(trial, places[name].trial(lr), job, bar, places[name])
        return result.final("val_loss") or math.inf

    def tune(name: str) -> dict[float, float]:
        losses = {lr: loss_at(name, lr) for lr in flags.lrs if lr != "auto"}
        return losses or tuning.search(variants[name].lr or 0, partial(loss_at, name))

    def run(name: str, seed: int) -> Result:
        settings = replace(variants[name], seed=seed)
        return train_once(settings, places[name].run(seed), job, bar, places[name])

    bar: Any
    with progress("comparing", 0, "step", smoothing=0.0) as bar:
        tuned = [name for name in variants if flags.lrs]
        trials = dict(zip(tuned, each(tune, [(name,) for name in tuned]), strict=True))
        for name, losses in trials.items():
            variants[name] = replace(variants[name], lr=tuning.best(losses))
            notes.append(tuning.describe(name, losses))
        (baseline, *unsettled), done = variants, 0
        for seeds in (look * flags.seeds for look in (LOOKS if within else [1])):
            # Seed by seed, so that a busy machine slows all variants alike.
            names = baseline, *unsettled
            tasks = [(n, variants[n].seed + k) for k in range(done, seeds) for n in names]
            shown = tasks[:: job.size] if apart else tasks  # The bar is the first process's.
            bar.total += sum(variants[name].steps for name, _ in shown)
            for (name, seed), result in zip(tasks, each(run, tasks), strict=True):
                runs[name][seed] = result
            so_far = [Variant(name, runs[name], trials=trials.get(name, {})) for name in variants]
            comparison = Comparison(so_far, text_varied, within)
            done, unsettled = seeds, [v.name for v in comparison.others if v.verdict == UNDETECTED]
            if not unsettled:
                break
    if reused := sum(result.reused for result in comparison.runs):
        notes.append(f"Reused {reused} of {count(len(comparison.runs), 'run')}, trained earlier.")
    return comparison, notes


def seconds_left(
    variants: dict[str, Settings],
    flags: Flags,
    out: Path,
    processes: int,
    sites: dict[str, Site] | None = None,
) -> float:
    trials, left = 3 if "auto" in flags.lrs else len(flags.lrs), 0  # A search takes three or more.
    for name, site in (sites or sites_in(out, list(variants))).items():
        settings = variants[name]
        left += sum(not is_over(site.run(settings.seed + n), settings) for n in range(flags.seeds))
        left += max(0, trials - len(list(site.folder.glob(f"tuning/{site.stem}-lr*"))))
    if not left:
        return 0
    first = next(iter(variants.values()))
    work = [s.model_config().flops_per_token * s.tokens for s in variants.values()]
    each = timing.expected_seconds(first, first.model_config(), processes)
    return left * (each * sum(work) / len(work) / work[0] + 1)


def _begin(
    cells: list[PlannedCell],
    sites: list[dict[str, Site]],
    flags: Flags,
    out: Path,
    job: Job,
    stack: ExitStack,
) -> None:
    """Claim the folders, and say what is to come."""
    if flags.across:
        claim(out, {"--across": list(cells[0].choice.labels)}, stack)
    for cell in cells:
        claim(cell.folder, cell.plan, stack, cell.origin)
    where = f"{count(len(cells), 'cell')} of {short(out)}" if flags.across else short(out)
    most = f", and at most {LOOKS[-1] * flags.seeds}," if flags.within else ""
    note(f"comparing {', '.join(sites[0])} over {count(flags.seeds, 'seed')}{most} in {where}")
    pairs = zip(cells, sites, strict=True)
    if seconds := sum(seconds_left(c.variants, flags, c.folder, job.size, s) for c, s in pairs):
        more = ", or more" if "auto" in flags.lrs or flags.within else ""
        note(f"expect about {timing.duration(seconds)}{more}")


def _show(text: str, out: Path) -> None:
    print(text)
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


def report(
    comparison: Comparison, notes: list[str], out: Path, commands: Commands | None = None
) -> None:
    _show(write_report(comparison, notes, out, commands), out)


def _commands(typed: list[str], longer: list[str] | None, diff: str = "") -> Commands:
    """`longer` are flags to which `--across steps=...` can be added, if there are such."""
    repeat, start = (command_line("compare", *map(hide_secrets, a)) for a in (typed, longer or []))
    return Commands(repeat, "" if longer is None else start, diff)


def _without_length(flags: Flags, given: Values) -> list[str] | None:
    """The flags of the same comparison with nothing said of its steps, unless it is about them."""
    across, varied = across_specs(flags), vary_specs(flags)
    if "minutes" in map(setting_of, across) or "steps" in map(setting_of, varied):
        return None
    own: Values = {"vary": tuple(varied), "seeds": flags.seeds, "lrs": flags.lrs}
    own |= {"against": flags.against, "within": flags.within}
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
    plain = len(specs) == 1 and differing.keys().isdisjoint(
        {CODE, TRAINING_CODE, INIT_WEIGHTS, "steps", "device", *TEXT}
    )
    report(comparison, [], out, _commands(argv, longer if plain else None))


def _compare(
    cells: list[PlannedCell],
    flags: Flags,
    out: Path,
    job: Job,
    against: Against | None,
    commands: Commands,
    stack: ExitStack,
) -> None:
    """Train and report each cell, and then what holds across them."""
    if against:
        sites = [against.add_baseline(cell, flags, out) for cell in cells]
    else:
        worker = own_worker(job, stack) if trains_apart(cells, flags, job.size) else None
        sites = [sites_in(cell.folder, list(cell.variants), worker) for cell in cells]
    job.ask_first(lambda: _begin(cells, sites, flags, out, job, stack))
    done, times = [], []
    for cell, places in zip(cells, sites, strict=True):
        try:
            comparison, notes = train_variants(
                cell.variants, flags, cell.folder, job, places, len(cells)
            )
        except KeyboardInterrupt:
            note("stopped; the same command continues the comparison")
            raise
        if against:
            notes.insert(0, job.ask_first(partial(against.time, cell, places, comparison)))
            times.append(f"{cell_name(cell.choice)}: {notes[0]}")
            notes += against.notes
        text = job.ask_first(partial(write_report, comparison, notes, cell.folder, commands))
        done.append(Cell(cell.choice.values, cell.choice.labels, cell.folder.name, comparison))
        if flags.across:
            note("\n".join([*notes, f"{short(cell.folder)} is done"]))
    if flags.across:
        times += against.notes if against else []
        text = job.ask_first(lambda: across_report.write_report(Across(done), out, commands, times))
    job.ask_first(lambda: _show(text, out))


@command
def main(argv: list[str]) -> None:
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        _report_on_runs(rest, flags, argv)
        return
    given = parse_given(rest, preset="compare")
    if flags.against:  # An edited loss, or older code, would do without these on one side only.
        given = {"negatives": 0, "fit_vocab": False} | given
    typed = as_typed(given)
    device = machine.choose_device(typed.device)
    job = Job(device, machine.choose_precision(typed.precision, device))
    with ExitStack() as stack:
        against = Against(flags.against, job, stack) if flags.against else None
        out, cells = plan_comparison(flags, given, job, against.digest if against else None)
        for cell in cells if typed.dry_run else ():
            for name, settings in cell.variants.items():
                title = printable(f"{cell_name(cell.choice)} {name}".strip())
                print(title, summary.describe_dry_run(settings), "", sep="\n")
        if not (typed.dry_run or typed.prepare_only):
            commands = _commands(
                argv, _without_length(flags, given), against.diff if against else ""
            )
            _compare(cells, flags, out, job, against, commands, stack)


if __name__ == "__main__":
    main()
