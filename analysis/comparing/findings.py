"""What a report says in words: of trends, of what a difference is worth, and of a sweep's best."""

from analysis.comparing.judge import Judgement, Trend, divergences
from analysis.comparing.multiplier import course
from analysis.comparing.results import Cell, Variant
from analysis.comparing.statistics import ALPHA
from common.messages import few, listed


def sentence(trend: Trend) -> str:
    first, last, change = trend.first, trend.last, trend.change
    fixed = "".join(f", at {n}={v}" for n, v in first.labels.items() if n != trend.axis)
    start = f"Across {trend.axis}{fixed}, {trend.variant} minus {first.variants[0].name}"
    if not change.interval:
        return f"{start} cannot be judged: {change.remark}."
    finding = "changes" if change.verdict == "changes" else "shows no detectable change"
    span = f"from {first.labels[trend.axis]} to {last.labels[trend.axis]}"
    moved = "{:+.4f} (95% interval {:+.4f} to {:+.4f})".format(
        change.differences.mean, *change.interval
    )
    return f"{start} {finding}: {span} it moves by {moved}."


def describe_course(trend: Trend) -> str:
    """Whether a gain, or a loss, grows, holds or fades."""
    if not trend.multipliers:
        return ""
    before, after = trend.multipliers
    first, last = (cell.labels[trend.axis] for cell in (trend.first, trend.last))
    finding = f"the effect of {trend.variant} {course(before, after)}"
    if course(before, after) == "cannot tell":
        finding = f"these seeds cannot tell whether the effect of {trend.variant} holds"
    return (
        f"From {trend.axis} {first} to {last}, {finding}: it is {before}, and then {after}. "
        "Nothing beyond these was run."
    )


def describe_worth(judged: Judgement, cells: list[Cell]) -> list[str]:
    lines = []
    for cell in cells:
        baseline, *others = cell.variants
        for variant in others:
            gap = judged.gaps[cell.name, variant.name]
            name = f"At {cell.name}, {variant.name}" if cells[1:] else variant.name
            if gap.multiplier:
                lines.append(f"{name} is {gap.multiplier}.")
            elif gap.interval and baseline.lengths:
                steps = listed(sorted([*baseline.lengths, baseline.first.settings["steps"]]))
                lines.append(f"{name} has no multiplier: {steps} steps of the baseline bound none.")
    return lines


def best_of(judged: Judgement, cell: Cell) -> Variant | None:
    """The variant with the best mean, if all that did not diverge can be compared."""
    kept = [variant for variant in cell.variants if not divergences(variant)]
    if not (judged.best and kept) or any(judged.obstacle(kept[0], other) for other in kept[1:]):
        return None
    choose = min if judged.best == "lower" else max
    return choose(kept, key=lambda variant: variant.finals(judged.metric).mean)


def describe_best(judged: Judgement, cell: Cell) -> str:
    """For a sweep, which is three variants or more."""
    if len(cell.variants) < 3 or not (best := best_of(judged, cell)):
        return ""
    said = f"The best mean{f' at {cell.name}' if cell.labels else ''} is that of {best.name}."
    close = []
    for other in cell.variants:
        gap = other.finals(judged.metric) - best.finals(judged.metric)
        if other is not best and gap and (len(gap) < 2 or gap.p_value() > ALPHA):
            close.append(other.name)
    if close:
        said += f" These seeds do not tell it from {few(close)}."
    return said
