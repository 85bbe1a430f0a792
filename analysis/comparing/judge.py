"""The verdicts: each variant against its cell's baseline, and whether that gap changes by cell."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from analysis.comparing.multiplier import Multiplier, multiplier_of
from analysis.comparing.results import (
    INIT_WEIGHTS,
    SPEEDS,
    TRAINING_CODE,
    Cell,
    Result,
    Variant,
    differing_settings,
)
from analysis.comparing.statistics import ALPHA, LOOKS, Paired, holm, verdict_of
from common.messages import UserError, few, listed, short
from configs.settings import NEUTRAL, TRAINING_TEXT
from runtime.store.earlier.files import UNRECORDED, mix_readings_of_conversations

UNITS = {"val_loss": "nats a token", "val_bpb": "bits a byte"}
# Which way is better, by a figure's name. For any other, a verdict only says which way it went.
BEST = {"lower": "loss|bpb|error|elapsed_s", "higher": "exact|accuracy|tokens_per_s|mfu"}
UNDETECTED = "no detectable difference"
MANY_EPOCHS = 4  # From about here on, small models begin to learn the text by heart.
EARLY = 10  # tokens for each parameter, below which a comparison is about who starts faster
UNEQUAL = 0.05  # of the tokens or the compute
ROUNDING = 0.001  # Two ways to write one function end about this far apart.


@dataclass
class Gap:
    """A variant's figures minus the baseline's, or one such gap minus another."""

    differences: Paired
    remark: str = ""  # Before the judging, it is why there can be no verdict.
    verdict: str = "cannot tell"
    interval: tuple[float, float] | None = None
    cost: str = ""  # such as "with 2.00 times the tokens"
    multiplier: Multiplier | None = None

    @property
    def in_words(self) -> str:
        return f"{self.verdict} {self.cost}".strip()

    @property
    def mean(self) -> float | None:
        return self.differences.mean if self.differences else None


@dataclass
class Trend:
    variant: str
    axis: str
    first: Cell
    last: Cell
    change: Gap
    multipliers: tuple[Multiplier, Multiplier] | None = None  # in the first cell and in the last


class Judgement:
    """One correction covers every test, so with no true difference 5% of reports claim any."""

    def __init__(
        self,
        cells: list[Cell],
        margin: float | None = None,
        metric: str | None = None,
        planned_cells: int = 0,
    ):
        self.cells, self.margin = cells, margin
        self.runs = [run for cell in cells for run in cell.runs]
        one_tokenizer = len({run.record["tokenizer"] for run in self.runs}) == 1
        self.metric = metric or ("val_loss" if one_tokenizer else "val_bpb")
        check_metric(
            self.metric, {name for run in self.runs for line in run.lines[-1:] for name in line}
        )
        self.is_loss, self.unit = self.metric in UNITS, UNITS.get(self.metric, self.metric)
        self.figure = "held-out loss" if self.is_loss else self.metric
        self.best = next((way for way, names in BEST.items() if re.search(names, self.metric)), "")
        pairs = [(cell, variant) for cell in cells for variant in cell.variants[1:]]
        self.gaps = {(cell.name, v.name): self._gap(cell.variants[0], v) for cell, v in pairs}
        self.trends = list(self._trends())
        gaps, changes = list(self.gaps.values()), [trend.change for trend in self.trends]
        rounding = ROUNDING if self.is_loss else 0.0
        if margin:  # Each gap at each look gets an equal share of the 5%, and the trends get half.
            shares = len(cells[0].variants[1:]) * (planned_cells or len(cells)) * len(LOOKS)
            if cells[0].labels:
                shares *= 2
            for gap in gaps:
                if not gap.remark:
                    _judge_within(gap, margin, ALPHA / shares)
            _judge(changes, rounding, 2 * len(LOOKS))
        else:
            _judge(gaps + changes, rounding)
        for cell, variant in pairs:
            gap = self.gaps[cell.name, variant.name]
            if gap.verdict in BEST and self.best:
                gap.verdict = "better" if gap.verdict == self.best else "worse"
            if failed := divergences(variant):
                gap.verdict, gap.remark = "diverged", failed
            elif not gap.remark and self.is_early(variant.first):
                gap.remark = "early training"
            if gap.interval:
                gap.cost = _unequal_cost(cell.variants[0].first, variant.first)
            if gap.interval and self.is_loss and not failed:
                gap.multiplier = multiplier_of(variant, cell.variants[0], gap.interval, self.metric)
        for trend in self.trends:
            ends = (self.gaps[c.name, trend.variant].multiplier for c in (trend.first, trend.last))
            before, after = ends
            if before and after:
                trend.multipliers = before, after
        for change in changes:
            names = {"lower": "changes", "higher": "changes", UNDETECTED: "no detectable change"}
            change.verdict = names.get(change.verdict, change.verdict)

    def is_early(self, run: Result) -> bool:
        """A speed is the same late in training, but any other figure may not be."""
        return run.tokens_per_parameter < EARLY and self.metric not in SPEEDS

    def obstacle(self, baseline: Variant, variant: Variant) -> str:
        """Why the figures of two variants do not compare, if they do not."""
        if self.metric in SPEEDS and not variant.timed:
            return "these runs were not timed in turns, as --vary and --ffn do"
        tokenizers = {v.first.record["tokenizer"] for v in (baseline, variant)}
        if self.metric in ("val_loss", "train_loss") and len(tokenizers) > 1:
            return "the tokenizers differ, so only val_bpb compares"
        lacking = [v.name for v in (baseline, variant) if not v.finals(self.metric)]
        unlogged = f"{listed(lacking)} logs no {self.metric}" if lacking else ""
        return _obstacle(baseline, variant) or unlogged

    def _gap(self, baseline: Variant, variant: Variant) -> Gap:
        differences = variant.finals(self.metric) - baseline.finals(self.metric)
        too_few = {0: "no seed in common", 1: "one seed"}.get(len(differences), "")
        return Gap(differences, self.obstacle(baseline, variant) or too_few)

    def _trends(self) -> Iterator[Trend]:
        """A number's largest value is set against its smallest, other values against the first."""
        for axis in self.cells[0].labels:
            lines = defaultdict(list)  # of the cells that differ in this setting alone
            for cell in in_order(self.cells, axis):
                lines[tuple(v for name, v in cell.labels.items() if name != axis)].append(cell)
            for first, *others in lines.values():
                if place(first, axis) is not None:
                    others = others[-1:]
                for last in others:
                    for variant in first.variants[1:]:
                        before, after = (self.gaps[c.name, variant.name] for c in (first, last))
                        change = Gap(
                            after.differences - before.differences, before.remark or after.remark
                        )
                        yield Trend(variant.name, axis, first, last, change)

    def warnings(self, cell: Cell) -> list[str]:
        runs, (baseline, *others) = cell.runs, cell.variants
        sizes = [variant.first.record["parameters"] for variant in cell.variants]
        stored = (run.record["texts"]["training"] for run in runs)
        texts = dict.fromkeys(f"{t['size']:,} bytes with digest {t['digest'][:8]}" for t in stored)
        old = sum(UNRECORDED in run.versions(TRAINING_CODE) for run in runs)
        gaps = [variant.finals("val_loss") - baseline.finals("val_loss") for variant in others]
        found = unfairness(sizes, max(run.epochs for run in runs))
        if len(texts) > 1:
            found.append(f"the runs trained on different texts: {'; '.join(texts)}")
        if old:
            found.append(
                f"an earlier release trained {old} of the runs, and did not record its code"
            )
        if any(gap and not any(gap.by_seed.values()) for gap in gaps):
            found.append(
                "a variant has exactly the baseline's losses, so its change took no effect"
            )
        for run in runs:
            if run.record["history"]:
                found.append(f"{short(run.folder)} was {run.settings['history']}")
        if any(run.settings.get("allow_future") for run in runs):
            found.append("with --allow-future, a lower loss may come from seeing the targets")
        for variant in others:
            found += filter(
                None, [_other_start(baseline, variant), _other_rules(baseline, variant)]
            )
        return found


def check_metric(metric: str, logged: set[str]) -> None:
    if metric not in (names := logged - {"step"} | UNITS.keys()):
        raise UserError(f"--metric {metric} is not logged; it can be {listed(sorted(names))}")


def _judge(gaps: list[Gap], rounding: float, stricter: int = 1) -> None:
    """A difference is real if the test finds it larger than `rounding` alone could make it."""
    p_values = [1.0 if gap.remark else gap.differences.p_value(rounding) for gap in gaps]
    real = holm([stricter * p_value for p_value in p_values])
    for gap, p_value, is_real in zip(gaps, p_values, real, strict=True):
        if gap.remark:
            continue
        gap.verdict, gap.interval = UNDETECTED, gap.differences.interval()
        low, high = gap.interval
        if is_real:
            gap.verdict = "lower" if gap.differences.mean < 0 else "higher"
        elif p_value < ALPHA:
            gap.remark = f"the interval excludes zero, but not once corrected for {len(gaps)} tests"
        elif -rounding < low and high < rounding:
            gap.remark = f"within {rounding:g}, as for rounding"
        elif low > 0 or high < 0:
            gap.remark = f"the interval excludes zero, but not the {rounding:g} of rounding"
        elif seeds := gap.differences.seeds_needed(len(gaps), rounding):
            gap.remark = f"if it is as large as it looks, about {seeds} new seeds would settle it"
        else:
            gap.remark = f"the interval allows up to {max(-low, high):.2g}"


def _judge_within(gap: Gap, margin: float, alpha: float) -> None:
    gap.interval = gap.differences.interval(alpha)
    gap.verdict = verdict_of(gap.interval, margin) or UNDETECTED
    how = {"equal": f"within {margin:g}, ", UNDETECTED: "unsettled "}.get(gap.verdict, "")
    gap.remark = f"{how}at {len(gap.differences)} seeds"


def _unequal_cost(baseline: Result, run: Result) -> str:
    """How much more, or less, a variant has had to spend, if that is over 5%."""
    tokens = run.tokens / baseline.tokens
    parts = []
    if abs(tokens - 1) > UNEQUAL:
        parts.append(f"{tokens:.2f} times the tokens")
    if run.flops and baseline.flops:
        compute = run.flops / baseline.flops
        if abs(compute - 1) > UNEQUAL and abs(compute / tokens - 1) > 0.005:
            parts.append(f"{compute:.2f} times the compute")
    elif abs((size := run.record["parameters"] / baseline.record["parameters"]) - 1) > UNEQUAL:
        parts.append(f"{size:.2f} times the parameters")  # An earlier release counted no FLOPs.
    return f"with {' and '.join(parts)}" if parts else ""


def divergences(variant: Variant) -> str:
    failed = sum(run.diverged for run in variant.runs.values())
    return f"{failed} of {len(variant.runs)} runs" if failed else ""


def _obstacle(baseline: Variant, variant: Variant) -> str:
    """Why a variant can get no verdict, if it cannot."""
    if len(variant.texts("held-out") | baseline.texts("held-out")) > 1:
        return "the held-out texts differ"
    # Other training text is fair if the settings that name it are what differs.
    differing = differing_settings([variant.first, baseline.first]).keys() - NEUTRAL
    ours, theirs = variant.texts("training"), baseline.texts("training")
    if len(ours) > 1 or len(theirs) > 1 or (ours != theirs and not differing & TRAINING_TEXT):
        return "the training texts differ"
    records = [run.record for v in (variant, baseline) for run in v.runs.values()]
    if mix_readings_of_conversations(records):
        return "an earlier release scored the conversations of some runs otherwise"
    for name in TRAINING_CODE, INIT_WEIGHTS:
        for runs in variant.runs.values(), baseline.runs.values():
            if len({version for run in runs for version in run.versions(name)} - {UNRECORDED}) > 1:
                return f"{name} changed between or during the runs"
    return "the baseline diverged" if divergences(baseline) else divergences(variant)


def _other_start(baseline: Variant, variant: Variant) -> str:
    """How a variant's first weights differ in size from the baseline's, for the first layer."""
    ours, theirs = (v.first.record.get("initial_rms", {}) for v in (variant, baseline))
    if not theirs:
        return ""
    found: dict[str, str] = {}
    for name, rms in ours.items():
        part = _short(name)
        if name not in theirs and not part.endswith("gate_proj"):
            found.setdefault(part, f"{part} is its own, with RMS {rms:g}")
        elif abs(rms - theirs.get(name, rms)) > 0.1 * max(rms, theirs.get(name, rms)):
            found.setdefault(part, f"{part} has RMS {rms:g}, not {theirs[name]:g}")
    for name, rms in theirs.items():
        if rms == 0 and name not in ours:
            found.setdefault(_short(name), f"it has no {_short(name)}, which starts at zero")
    if not found:
        return ""
    return f"{variant.name} starts from other weights: {few([*found.values()], 6)}"


def _other_rules(baseline: Variant, variant: Variant) -> str:
    """Under one optimizer, the weights that it trains otherwise than the baseline's."""
    ours, theirs = (v.first.record["trained_by"] for v in (variant, baseline))
    usual = variant.first.settings["optimizer"]
    if not (ours and theirs) or usual != baseline.first.settings["optimizer"]:
        return ""
    found: dict[str, str] = {}
    for name, rule in ours.items():
        if rule != theirs.get(name, usual):
            found.setdefault(_short(name), f"{rule} trains {_short(name)}")
    if not found:
        return ""
    return f"in {variant.name}, unlike the baseline, {few([*found.values()], 6)}"


def _short(name: str) -> str:
    """A weight's name, which is the same in every layer."""
    return re.sub(r"^(model\.)?(layers\.\d+\.)?|\.weight$", "", name)


def unfairness(parameters: list[int], epochs: float) -> list[str]:
    spread = max(parameters) / min(parameters) - 1
    found = []
    if spread > 0.01:
        found.append(f"the variants' parameters differ by {spread:.1%}, so this also compares size")
    if epochs > 1.25 * MANY_EPOCHS:
        found.append(
            f"the runs train for {epochs:.1f} epochs, so this compares overfitting; give more "
            "text or fewer --steps"
        )
    return found


def place(cell: Cell, axis: str) -> float | None:
    """Where a cell stands along a setting that has an order."""
    if axis == "size":
        return cell.variants[0].first.record["parameters"]
    return cell.settings[axis] if type(cell.settings[axis]) in (int, float) else None


def in_order(cells: list[Cell], axis: str) -> list[Cell]:
    return sorted(cells, key=lambda cell: place(cell, axis) or 0)
