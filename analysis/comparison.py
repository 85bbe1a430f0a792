"""Runs grouped into variants, each judged against the first."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from analysis.logs import series
from analysis.statistics import MAX_SEEDS, Paired, Within, holm
from configs.settings import NEUTRAL, TRAINING_TEXT
from runtime.store.code import UNRECORDED
from runtime.store.run import Line

UNITS = {"val_loss": "nats a token", "val_bpb": "bits a byte"}
UNDETECTED = "no detectable difference"
# Beside a run's settings stand the digests of its code and of the weights that it started from.
CODE, TRAINING_CODE, INIT_WEIGHTS = "model.py", "the code", "the --init-from weights"
MANY_EPOCHS = 4  # from about here on, small models begin to learn the text by heart
EARLY = 10  # tokens for each parameter, below which a comparison is about who starts faster


@dataclass
class Result:
    """One run, finished or diverged."""

    folder: Path
    settings: dict[str, Any]
    record: dict[str, Any]  # its run.json
    lines: list[Line]
    reused: bool = field(default=False, compare=False)  # It was over before this command began.

    @property
    def diverged(self) -> bool:
        """Its loss stopped being finite, or ended far above that of a uniform guess."""
        limit = 2 * math.log(self.record["vocab_size"])
        return "diverged" in self.record or self.lines[-1]["val_loss"] > limit

    @property
    def tokens_per_step(self) -> int:
        return self.settings["batch_size"] * self.settings["context"]

    @property
    def tokens(self) -> int:
        return self.settings["steps"] * self.tokens_per_step

    @property
    def tokens_per_parameter(self) -> float:
        return self.tokens / self.record["parameters"]

    @property
    def epochs(self) -> float:
        return self.tokens / self.record.get("epoch_tokens", self.record["train_tokens"])

    def final(self, metric: str) -> float | None:
        return None if self.diverged else self.lines[-1][metric]


@dataclass
class Variant:
    name: str
    runs: dict[int, Result]  # by seed, in order
    differences: list[float] = field(default_factory=list)
    interval: tuple[float, float] | None = None
    verdict: str = "baseline"
    remark: str = ""
    trials: dict[float, float] = field(default_factory=dict)  # the loss at each of --lrs
    step_time: float | None = None  # as a multiple of the baseline's, for --against

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    @property
    def difference(self) -> float | None:
        return statistics.fmean(self.differences) if self.differences else None

    @property
    def tokens_per_s(self) -> float | None:
        speeds = [v for run in self.runs.values() for v in series(run.lines, "tokens_per_s")[1]]
        return statistics.median(speeds) if speeds else None

    def losses(self, metric: str) -> dict[int, float]:
        finals = {seed: run.final(metric) for seed, run in self.runs.items()}
        return {seed: loss for seed, loss in finals.items() if loss is not None}

    def held_out(self) -> set[str]:
        return {run.record["texts"]["held-out"]["digest"] for run in self.runs.values()}

    def trained_on(self) -> set[str]:
        return {run.record["texts"]["training"]["digest"] for run in self.runs.values()}


def _versions(run: Result, name: str) -> list[str]:
    return (run.settings.get(name) or UNRECORDED).split(" then ")


class Comparison:
    def __init__(
        self, variants: list[Variant], text_varied: bool = False, within: Within | None = None
    ):
        self.variants, self._text_varied, self.within = variants, text_varied, within
        self.baseline, *self.others = variants
        self.runs = [run for variant in variants for run in variant.runs.values()]
        one_tokenizer = len({run.record["tokenizer"] for run in self.runs}) == 1
        self.metric = "val_loss" if one_tokenizer else "val_bpb"
        self.unit = UNITS[self.metric]
        self.judge()

    def judge(self) -> None:
        base = self.baseline.losses(self.metric)
        tests: list[Paired | None] = []
        for variant in self.others:
            losses = variant.losses(self.metric)
            variant.differences = [
                loss - base[seed] for seed, loss in losses.items() if seed in base
            ]
            variant.verdict, variant.remark = "cannot tell", self.obstacle(variant)
            paired = Paired(variant.differences) if len(variant.differences) > 1 else None
            variant.interval = paired.interval if paired and not variant.remark else None
            tests.append(None if variant.remark else paired)
        real = holm([test.p_value if test else 1.0 for test in tests])
        for variant, test, is_real in zip(self.others, tests, real, strict=True):
            if test and self.within:
                variant.interval = test.bounds(self.within.alpha)
                variant.verdict = self.within.verdict(test) or UNDETECTED
                look = f"at {len(test.differences)} seeds"
                remarks = {"equal": f"within {self.within.margin:g}, ", UNDETECTED: "unsettled "}
                variant.remark = remarks.get(variant.verdict, "") + look
            elif test and is_real:
                variant.verdict = "better" if test.mean < 0 else "worse"
                variant.remark = (
                    "early training" if variant.first.tokens_per_parameter < EARLY else ""
                )
            elif test and test.excludes_zero:
                variant.verdict, variant.remark = UNDETECTED, after_correction(len(tests))
            elif test:
                seeds = test.seeds_needed(len(self.others))
                variant.verdict = UNDETECTED
                variant.remark = (
                    f"if it is as large as it looks, about {seeds} new seeds would settle it"
                    if seeds
                    else f"{MAX_SEEDS:,} seeds would not settle it"
                )
        for variant in self.variants:
            if failed := sum(run.diverged for run in variant.runs.values()):
                variant.verdict, variant.remark = (
                    "diverged",
                    f"{failed} of {len(variant.runs)} runs",
                )

    def obstacle(self, variant: Variant) -> str:
        """Why a variant can get no verdict, if it cannot."""
        if len(variant.held_out() | self.baseline.held_out()) > 1:
            return "the held-out texts differ"
        differing = (
            differing_settings([variant.first, self.baseline.first]).keys()
            - NEUTRAL
            - {"seed", "val_data"}
        )
        varied = self._text_varied or (bool(differing) and differing <= TRAINING_TEXT)
        ours, theirs = variant.trained_on(), self.baseline.trained_on()
        if len(ours) > 1 or len(theirs) > 1 or (ours != theirs and not varied):
            return "the training texts differ"
        if {2, 3} <= {
            r.record.get("reader") for v in (variant, self.baseline) for r in v.runs.values()
        }:
            return "an earlier release scored the conversations of some runs otherwise"
        for name, runs in product(
            (TRAINING_CODE, INIT_WEIGHTS), (variant.runs, self.baseline.runs)
        ):
            found = {v for run in runs.values() for v in _versions(run, name)} - {UNRECORDED}
            if len(found) > 1:
                return f"{name} changed between or during the runs"
        if any(run.diverged for run in self.baseline.runs.values()):
            return "the baseline diverged"
        if any(run.diverged for run in variant.runs.values()):
            return "it diverged"
        return {0: "no seed in common", 1: "one seed"}.get(len(variant.differences), "")

    def differing_settings(self) -> dict[str, list[Any]]:
        return differing_settings(self.runs)

    def warnings(self) -> list[str]:
        sizes = [variant.first.record["parameters"] for variant in self.variants]
        epochs = max(run.epochs for run in self.runs)
        stored = (run.record["texts"]["training"] for run in self.runs)
        texts = dict.fromkeys(f"{t['size']:,} bytes with digest {t['digest'][:8]}" for t in stored)
        other = (
            [f"the runs trained on different texts: {'; '.join(texts)}"] if len(texts) > 1 else []
        )
        if old := sum(UNRECORDED in _versions(run, TRAINING_CODE) for run in self.runs):
            other.append(
                f"an earlier release trained {old} of the runs, and recorded no code but model.py"
            )
        if any(v.differences and not any(v.differences) for v in self.others):
            other.append(
                "a variant has exactly the baseline's losses, so its change took no effect"
            )
        if any(run.settings.get("allow_future") for run in self.runs):
            other.append("with --allow-future, a lower loss may come from seeing the targets")
        return unfairness(sizes, epochs) + other


def after_correction(tests: int) -> str:
    return f"the interval excludes zero, but not once corrected for {tests} tests"


def differing_settings(runs: list[Result]) -> dict[str, list[Any]]:
    """Every setting that is not the same in all runs, with its values."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {n: list(dict.fromkeys(run.settings.get(n) for run in runs)) for n in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def unfairness(parameters: list[int], epochs: float) -> list[str]:
    warnings = []
    if (spread := max(parameters) / min(parameters) - 1) > 0.01:
        warnings.append(
            f"the variants' parameters differ by {spread:.1%}, so this also compares size"
        )
    if epochs > MANY_EPOCHS:
        warnings.append(
            f"the runs train for {epochs:.1f} epochs, so this compares overfitting; "
            "give more text or fewer --steps"
        )
    return warnings
