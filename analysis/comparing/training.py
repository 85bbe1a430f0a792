"""Training the cells of a comparison: first the trials of the learning rate, then the seeds."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis import summary
from analysis.comparing import pool, tuning
from analysis.comparing.against import Against
from analysis.comparing.judge import UNDETECTED, Judgement
from analysis.comparing.planning import Planned, Side, short_digest
from analysis.comparing.results import (
    Cell,
    Result,
    Variant,
    is_over,
    read_result,
)
from analysis.comparing.statistics import LOOKS
from analysis.comparing.variants import (
    WORKING_TREE,
    Flags,
    as_typed,
    setting_of,
    vary_specs,
)
from common.messages import (
    UserError,
    count,
    note,
    progress,
)
from configs.settings import NEUTRAL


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
        """--lrs tunes each variant. Without any word on the rate, the baseline is tuned for all."""
        sides, baseline = planned.sides, cell.variants[0].name
        rates = {name: float(side.settings.lr or 0) for name, side in sides.items()}
        is_given = as_typed(planned.given).lr or "lr" in map(setting_of, vary_specs(self.flags))
        if is_given and not self.flags.lrs:
            return rates
        trials = self.tune(sides if self.flags.lrs else {baseline: sides[baseline]})
        for variant in cell.variants:
            if variant.name in trials:
                variant.trials = trials[variant.name]
                cell.notes.append(tuning.describe(variant.name, variant.trials))
        if self.flags.lrs:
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
            gaps = Judgement([cell], flags.within, flags.metric, self.cells).gaps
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
        given = dict(planned.given)
        if self.flags.ffn:
            given["ffn"] = ours.settings.ffn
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
