"""Command-line flags and `--help`, derived from dataclasses."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

import tyro

from configs import settings as s
from data.corpus import DataSettings
from data.messages import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Start:
    config: str | None = None
    """A TOML file of settings, or a preset: default, shakespeare, tinystories-15m, gpu-124m,
    compare or finetune. Flags override it."""
    resume: str | None = None
    """Continue the run in this folder."""


@dataclass(frozen=True)
class TrainFlags:
    """Train a LLaMA-style model on your text, or on Python's standard library."""

    start: Start
    data: DataSettings
    model: s.ModelSettings
    optimization: s.OptimizationSettings
    hardware: s.HardwareSettings
    output: s.OutputSettings


def parse_known(kind: type[T], argv: Sequence[str], **options: Any) -> tuple[T, list[str]]:
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff)
    if {"-h", "--help"}.isdisjoint(argv):
        return tyro.cli(kind, args=argv, config=config, return_unknown_args=True, **options)
    # The help leaves out that None can be typed for whatever is optional.
    return tyro.cli(
        kind,
        args=argv,
        config=(*config, tyro.conf.DisallowNone),
        return_unknown_args=True,
        **options,
    )


def parse(kind: type[T], argv: Sequence[str], **options: Any) -> T:
    result, unknown = parse_known(kind, argv, **options)
    if unknown:
        known = map(s.flag, [*s.TYPES, "config", "resume"]) if kind is TrainFlags else ()
        hint = s.suggestion(unknown[0], known) or "; --help lists the flags"
        raise UserError(f"unknown argument {unknown[0]}{hint}")
    return result


def parse_train_flags(argv: Sequence[str], base: s.Settings) -> tuple[Start, s.Settings]:
    """`base` with the flags laid over it."""
    s._check_added()
    groups = [field.type for field in fields(TrainFlags)[1:]]
    defaults = [group(**{f.name: getattr(base, f.name) for f in fields(group)}) for group in groups]  # type: ignore[operator, arg-type]
    flags = parse(TrainFlags, argv, default=TrainFlags(Start(), *defaults))
    _, *values = asdict(flags).values()
    return flags.start, s.Settings(**{name: v for group in values for name, v in group.items()})
