"""Command-line flags and `--help`, derived from dataclasses."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict, TypeVar, get_type_hints

import tyro

from configs import settings as s
from data.messages import UserError
from data.settings import DataSettings
from legacy import old_names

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


# The same flags for parsing. A TypedDict comes back with only the keys that were typed.
_Given = TypedDict("_Given", get_type_hints(Start) | s.TYPES, total=False)  # type: ignore[misc]


def _asks_for_help(argv: Sequence[str]) -> bool:
    return not {"-h", "--help"}.isdisjoint(argv)


def parse_known(kind: type[T], argv: Sequence[str], **options: Any) -> tuple[T, list[str]]:
    config = [tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff]
    if _asks_for_help(argv):  # The help leaves out that None can be typed for what is optional.
        config.append(tyro.conf.DisallowNone)
    return tyro.cli(kind, args=argv, config=config, return_unknown_args=True, **options)


def parse(kind: type[T], argv: Sequence[str], **options: Any) -> T:
    result, unknown = parse_known(kind, argv, **options)
    if unknown:
        known = map(s.flag, _Given.__annotations__) if kind in (TrainFlags, _Given) else ()
        hint = s.suggestion(unknown[0], known) or "; --help lists the flags"
        raise UserError(f"unknown argument {unknown[0]}{hint}")
    return result


def parse_given(argv: Sequence[str], preset: str = "default") -> dict[str, Any]:
    """The values of the training flags that were typed. `--help` shows the preset's as defaults."""
    s.check_added()
    if _asks_for_help(argv):
        values = vars(s.Settings(**s.read_config(preset)))
        groups: list[Any] = [field.type for field in fields(TrainFlags)[1:]]
        defaults = [group(**{f.name: values[f.name] for f in fields(group)}) for group in groups]
        parse(TrainFlags, argv, default=TrainFlags(Start(), *defaults))
    return dict(parse(_Given, argv))


def parse_value(name: str, text: str) -> Any:
    """A setting's value from its text, as its flag would read it."""
    if s.TYPES[name] is bool:
        return {"true": True, "false": False}[text.lower()]
    return parse_given([s.flag(name), text])[name]


def as_flags(values: dict[str, Any]) -> list[str]:
    """What to type for these values, in a command that is shown to the user."""
    words = []
    for name, value in values.items():
        if value is True or value is False:
            words.append(s.flag(name if value else f"no_{name}"))
        elif isinstance(value, str) and value.startswith("-"):
            words.append(f"{s.flag(name)}={value}")
        else:
            words += s.flag(name), *map(str, value if isinstance(value, tuple) else [value])
    return words


__getattr__ = old_names(__name__)
