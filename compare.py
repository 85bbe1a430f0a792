"""Train variants on the same seeds, or read runs that exist, and say which is better.

A comparison is cells x variants x seeds of ordinary runs. Without --across it has one cell.
"""

from runtime import machine  # noqa: F401  # isort: skip  # It has to come before torch.

import math
import os
import re
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis import summary
from analysis.comparing import pool, tuning
from analysis.comparing.against import Against
from analysis.comparing.judge import UNDETECTED, Judgement
from analysis.comparing.planning import Planned, Side, plan, short_digest
from analysis.comparing.report import Commands, check_folder, write_report
from analysis.comparing.results import (
    Cell,
    Result,
    Variant,
    differing_settings,
    group_runs,
    is_over,
    read_result,
)
from analysis.comparing.statistics import LOOKS
from analysis.comparing.variants import (
    WORKING_TREE,
    Flags,
    Values,
    across_specs,
    as_flags,
    as_typed,
    setting_of,
    vary_specs,
)
from configs.settings import NEUTRAL, TEXT, TYPES, parse_known
from data.files import CONFIG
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
from runtime.store.options import parse_given
from runtime.store.run import locked, new_folder

LAUNCHER = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|ACCELERATE_\w+")


class Trainer:
    """Trains the cells of one comparison in a pool of processes."""

    def __init__(self, flags: Flags, processes: pool.Pool, cells: int, stack: ExitStack):
        self.flags, self.pool, self.cells = flags, processes, cells
        self.bar: Any = stack.enter_context(progress("comparing", 0, "step"))
        self.reused: set[Path] = set()

    def train(self, runs: list[tuple[Side, int, float]], trial: bool = False) -> list[Result]:
        """Each (side, seed, learning rate), or as much of it as is left."""
        folders, tasks = [side.place(seed, lr, trial) for side, seed, lr in runs], []
        for (side, seed, lr), folder in zip(runs, folders, strict=True):
            if conflict := side.conflict(folder, seed=seed, lr=lr):
                raise UserError(
                    f"{side.folder} holds another comparison: {conflict}; choose another --out"
                )
            if is_over(folder, side.settings.steps):
                self.reused.add(folder)
                continue
            values = side.values(seed=seed, lr=lr, out=str(folder))
            tasks.append(pool.Task(folder.name, side.checkout, {"settings": values}))
            self.bar.total += side.settings.steps
        self.pool.run(tasks, self.bar.update)
        self.bar.total = self.bar.n  # Some runs may have gone on from the middle, or diverged.
        results = [*map(read_result, folders)]
        for result in (result for result in results if result.folder not in self.reused):
            name = f"{result.folder.name}:"
            note(
                f"{name} diverged"
                if result.diverged
                else summary.describe_scores(name, result.lines[-1])
            )
        return results

    def tune(self, sides: dict[str, Side]) -> dict[str, tuning.Losses]:
        """Each side's losses at the rates of --lrs, or else at those that a search tries."""
        losses: dict[str, tuning.Losses] = {name: {} for name in sides}
        listed = [float(lr) for lr in self.flags.lrs if lr != "auto"]

        def wanted(name: str) -> list[float]:
            if listed:
                return [lr for lr in dict.fromkeys(listed) if lr not in losses[name]]
            return tuning.next_trials(tuning.first_guess(sides[name].settings), losses[name])

        while trials := [(name, lr) for name in sides for lr in wanted(name)]:
            runs = [(sides[n], sides[n].settings.seed + tuning.SEED, lr) for n, lr in trials]
            for (name, lr), result in zip(trials, self.train(runs, trial=True), strict=True):
                losses[name][lr] = result.final("val_loss") or math.inf
        return losses

    def choose_rates(self, planned: Planned, cell: Cell) -> dict[str, float]:
        """--lrs tunes each variant. Without any word on the rate, the baseline is tuned for all."""
        sides, baseline = planned.sides, cell.variants[0].name
        rates = {name: float(side.settings.lr or 0) for name, side in sides.items()}
        is_given = as_typed(planned.given).lr or "lr" in map(setting_of, vary_specs(self.flags))
        tuned = sides if self.flags.lrs else {} if is_given else {baseline: sides[baseline]}
        trials = self.tune(tuned)
        for variant in (variant for variant in cell.variants if variant.name in trials):
            variant.trials = trials[variant.name]
            cell.notes.append(tuning.describe(variant.name, variant.trials))
        if self.flags.lrs or is_given:
            return rates | {name: tuning.best(losses) for name, losses in trials.items()}
        factor = tuning.best(trials[baseline]) / rates[baseline]
        cell.notes.append(
            f"So every variant takes {factor:g} times its default rate. "
            "--lrs auto tunes each on its own."
        )
        return {name: factor * rate for name, rate in rates.items()}

    def train_cell(self, planned: Planned) -> Cell:
        flags, sides = self.flags, planned.sides
        variants = [Variant(name) for name in sides]
        cell = Cell(variants, planned.choice.values, planned.choice.labels, planned.folder)
        rates, unsettled = self.choose_rates(planned, cell), variants[1:]
        for look in LOOKS if flags.within else [1]:
            # Seed by seed, so that a busy machine slows all variants alike.
            numbers = range(len(variants[0].runs), look * flags.seeds)
            todo = [
                (v, sides[v.name].settings.seed + n)
                for n in numbers
                for v in (variants[0], *unsettled)
            ]
            results = self.train([(sides[v.name], seed, rates[v.name]) for v, seed in todo])
            for (variant, seed), result in zip(todo, results, strict=True):
                variant.runs[seed] = result
            gaps = Judgement([cell], flags.within, self.cells).gaps
            if not (
                unsettled := [v for v in unsettled if gaps[cell.name, v.name].verdict == UNDETECTED]
            ):
                break
        if reused := sum(run.folder in self.reused for run in cell.runs):
            cell.notes.append(
                f"Reused {reused} of {count(len(cell.runs), 'run')}, trained earlier."
            )
        return cell

    def train_against(self, planned: Planned, against: Against, out: Path) -> Cell:
        ours = planned.sides[WORKING_TREE]
        given = planned.given | ({"ffn": ours.settings.ffn} if self.flags.ffn else {})
        theirs = against.settings(self.pool, given, ours.settings)
        # The baseline's runs stand beside the comparison's folder, where the next edit finds them.
        deciding = {name: value for name, value in theirs.items() if name not in NEUTRAL}
        inputs = (
            ours.origin["texts"],
            ours.origin["init_weights"],
            self.flags.lrs,
            as_typed(given).lr,
        )
        folder = out.parent / f"baseline-{short_digest(against.digest, deciding, inputs)}"
        baseline = Side(
            replace(ours.settings, lr=theirs["lr"]), folder, "baseline", against.checkout, theirs
        )
        cell = self.train_cell(replace(planned, sides={against.name: baseline, WORKING_TREE: ours}))
        timed = [
            (
                side.checkout,
                side.values(**{n: variant.first.settings[n] for n in ("lr", "compile")}),
            )
            for side, variant in zip((baseline, ours), cell.variants, strict=True)
        ]
        cell.variants[1].step_time, sentence = against.time_a_step(self.pool, timed)
        cell.notes += sentence, *against.notes
        return cell


def report(judged: Judgement, out: Path, commands: Commands) -> None:
    for cell in (cell for cell in judged.cells if cell.labels):
        write_report(judged, cell.folder, commands, only=cell)
    print(write_report(judged, out, commands))
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


def _command(words: list[str]) -> str:
    return command_line("compare", *map(hide_secrets, words))


def _without_length(flags: Flags, given: Values) -> str:
    """The same command with nothing said of its steps, unless it is about them."""
    across, varied = across_specs(flags), vary_specs(flags)
    if "minutes" in map(setting_of, across) or "steps" in map(setting_of, varied):
        return ""
    own: Values = {
        name: getattr(flags, name) for name in ("seeds", "lrs", "against", "within", "processes")
    }
    own |= {"vary": tuple(varied), "across": tuple(s for s in across if setting_of(s) != "steps")}
    shared = {name: value for name, value in given.items() if name != "steps"}
    return _command(as_flags(shared | {name: value for name, value in own.items() if value}))


def report_on_runs(folders: list[str], flags: Flags, argv: list[str]) -> None:
    if flags != Flags(out=flags.out) or any(word.startswith("-") for word in folders):
        raise UserError("runs that exist take no flag but --out")
    cell, out = group_runs(folders), flags.out or new_folder("report")
    check_folder(out)
    differing = {
        n: v for n, v in differing_settings(cell.runs).items() if n not in NEUTRAL | {"seed"}
    }
    specs = [f"{name}={','.join(map(str, values))}" for name, values in differing.items()]
    longer = _command(["--config", short(cell.runs[0].folder / CONFIG), "--vary", *specs])
    can_vary = len(specs) == 1 and differing.keys() <= TYPES.keys() - TEXT - {"steps", "device"}
    report(Judgement([cell]), out, Commands(_command(argv), longer * can_vary))


@command
def main(argv: list[str]) -> None:
    if os.environ.get("RANK", "0") != "0":  # Under a launcher, the first process has the pool.
        return
    for name in list(filter(LAUNCHER.fullmatch, os.environ)):
        del os.environ[name]
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        report_on_runs(rest, flags, argv)
        return
    given = parse_given(rest, preset="compare")
    with ExitStack() as stack:
        against = Against(flags.against, stack) if flags.against else None
        given = (against.flags if against else {}) | given
        out, planned = plan(flags, given, against.digest if against else None)
        variants = [(p, name, side.settings) for p in planned for name, side in p.sides.items()]
        for each, name, settings in variants if as_typed(given).dry_run else ():
            title = printable(f"{each.folder.name * bool(flags.across)} {name}".strip())
            print(title, summary.describe_dry_run(settings), "", sep="\n")
        if as_typed(given).dry_run or as_typed(given).prepare_only:
            return
        for folder in {out, *(each.folder for each in planned)}:
            check_folder(folder)
        stack.enter_context(locked(out))
        most = flags.seeds * (len(planned[0].sides) + bool(against))
        size = flags.processes or min(
            most, pool.usual_size([settings for *_, settings in variants])
        )
        processes = stack.enter_context(closing(pool.Pool(size, variants[0][2].device)))
        names = ", ".join([against.name, WORKING_TREE] if against else planned[0].sides)
        note(
            f"comparing {names} over {count(flags.seeds, 'seed')} in {short(out)}, {size} at a time"
        )
        trainer = Trainer(flags, processes, len(planned), stack)
        try:
            cells = [
                trainer.train_against(p, against, out) if against else trainer.train_cell(p)
                for p in planned
            ]
        except KeyboardInterrupt:
            note("stopped; the same command continues the comparison")
            raise
        trainer.bar.close()
        commands = Commands(
            _command(argv), _without_length(flags, given), against.diff if against else ""
        )
        report(Judgement(cells, flags.within), out, commands)


if __name__ == "__main__":
    main()
