"""Training the cells of a comparison: first the trials of the learning rate, then the seeds."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from analysis import summary
from analysis.comparing import multiplier, pool, tuning
from analysis.comparing.against import Against
from analysis.comparing.budget import UNITS
from analysis.comparing.judge import UNDETECTED, Judgement
from analysis.comparing.planning import Planned
from analysis.comparing.results import (
    SPEEDS,
    Cell,
    Result,
    Variant,
    is_over,
    read_result,
)
from analysis.comparing.reuse import Finished
from analysis.comparing.sides import MARK, Side
from analysis.comparing.statistics import LOOKS
from analysis.comparing.turns import ROUNDS, time_in_turns
from analysis.comparing.variants import (
    Flags,
    as_typed,
    setting_of,
    vary_specs,
)
from common.files import write_whole
from common.messages import (
    UserError,
    count,
    listed,
    note,
    progress,
)
from configs.settings import Values, preset_names


class Trainer:
    """Trains the cells of one comparison in a pool of processes."""

    def __init__(
        self,
        flags: Flags,
        processes: pool.Pool,
        finished: Finished,
        against: Against | None,
        cells: int,
        stack: ExitStack,
    ):
        self.flags, self.pool, self.finished = flags, processes, finished
        self.against, self.cells = against, cells
        self.bar: Any = stack.enter_context(progress("comparing", 0, "step"))
        self.reused: set[Path] = set()

    def train(self, runs: list[tuple[Side, int, float]], trial: bool = False) -> list[Result]:
        """Each (side, seed, learning rate), or as much of it as is left."""
        folders, tasks = [side.place(seed, lr, trial) for side, seed, lr in runs], []
        for (side, seed, lr), folder in zip(runs, folders, strict=True):
            changes: Values = {"seed": seed, "lr": lr}
            if trial:  # Only its last loss counts.
                changes["eval_every"] = side.settings.steps
            self.finished.copy_to(folder, side, **changes)
            if conflict := side.conflict(folder, **changes):
                raise UserError(
                    f"{side.folder} holds another comparison: {conflict}; choose another --out"
                )
            if is_over(folder, side.settings.steps):
                self.reused.add(folder)
                continue
            if side.mark:
                folder.mkdir(parents=True, exist_ok=True)
                write_whole(folder / MARK, side.mark)
            tasks.append(side.task(folder.name, **changes, out=str(folder)))
            self.bar.total += side.settings.steps
        self.pool.run(tasks, self.bar.update)
        self.bar.total = self.bar.n  # Some runs may have gone on from the middle, or diverged.
        results = [*map(read_result, folders)]
        for result in results:
            if result.folder in self.reused:
                continue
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
        """--lrs tunes each variant. Without any word on the rate, those that need it are tuned."""
        sides, (first, *others) = planned.sides, planned.sides
        rates = {name: float(side.settings.lr or 0) for name, side in sides.items()}
        is_given = "lr" in {*planned.given, *map(setting_of, vary_specs(self.flags))}
        if planned.given.get("config") not in preset_names():  # A preset's only starts the search.
            is_given = is_given or bool(as_typed(planned.given).lr)
        if is_given and not self.flags.lrs:
            return rates
        tunes_all = self.flags.lrs or (self.against and self.against.may_move_rate)
        tuned = [n for n in others if tunes_all or tuning.needs_own_search(sides[first], sides[n])]
        trials = self.tune({name: sides[name] for name in (first, *tuned)})
        for variant in cell.variants:
            if variant.name in trials:
                variant.trials = trials[variant.name]
                cell.notes.append(tuning.describe(variant.name, variant.trials))
        if self.flags.lrs:
            return {name: tuning.best(losses) for name, losses in trials.items()}
        shared = tuning.best(trials[first])
        rates = {name: tuning.best_unless_tied(trials.get(name, {}), shared) for name in sides}
        if untuned := [name for name in others if name not in tuned]:
            cell.notes.append(f"{listed(untuned)}: the baseline's rate. --lrs auto tunes each.")
        if tied := [name for name in tuned if rates[name] != tuning.best(trials[name])]:
            cell.notes.append(
                f"{listed(tied)}: the baseline's rate, within {tuning.NOISE:g} of its own best."
            )
        return rates

    def train_cell(self, planned: Planned) -> Cell:
        flags, sides = self.flags, planned.sides
        variants = [Variant(name) for name in sides]
        choice = planned.choice
        cell = Cell(variants, choice.values, choice.labels, planned.folder, planned.notes)
        rates, unsettled = self.choose_rates(planned, cell), variants[1:]
        looks = LOOKS if flags.within else LOOKS[:1]
        for look in looks:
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
            if flags.metric in SPEEDS or (self.against and look == 1):
                time_in_turns(self.pool, sides, {v.name: v.timed for v in variants}, look * ROUNDS)
            gaps = Judgement([cell], flags.within, flags.metric, self.cells).gaps
            if not (
                unsettled := [v for v in unsettled if gaps[cell.name, v.name].verdict == UNDETECTED]
            ):
                break
        if flags.multiplier:
            self.train_other_lengths(cell, sides[variants[0].name], rates[variants[0].name])
        if flags.equal:
            cell.budget, cell.spent = UNITS[flags.equal], planned.spent
        if reused := sum(run.folder in self.reused for run in cell.runs):
            cell.notes.append(
                f"Reused {reused} of {count(len(cell.runs), 'run')}, trained earlier."
            )
        if self.against:
            cell.notes += _describe_step_time(*variants), *self.against.notes
        return cell

    def train_other_lengths(self, cell: Cell, side: Side, lr: float) -> None:
        """The baseline at half or twice its steps, and so on until every variant's loss is met."""
        judged = Judgement([cell], self.flags.within, self.flags.metric, self.cells)
        if not judged.is_loss:
            return
        intervals = [gap.interval for gap in judged.gaps.values() if gap.interval]
        baseline = cell.variants[0]
        seeds = list(baseline.runs)[: multiplier.SEEDS]
        while True:
            wanted = multiplier.Curve(baseline, judged.metric).next_lengths(intervals)
            if not (lengths := sorted(wanted - baseline.lengths.keys())):
                return
            for steps in lengths:
                runs = self.train([(side.at_length(steps), seed, lr) for seed in seeds])
                baseline.lengths[steps] = Variant(
                    baseline.name, dict(zip(seeds, runs, strict=True))
                )


def _describe_step_time(baseline: Variant, variant: Variant) -> str:
    if not (ratios := variant.step_times(baseline)) or len(ratios) < 2:
        return "The time of a step is unknown, since a run diverged while it was timed."
    low, high = ratios.interval()
    return (
        f"Timed in turns, a step takes {ratios.mean:.2f} times as long as in {baseline.name} "
        f"(95% interval {low:.2f} to {high:.2f})."
    )
