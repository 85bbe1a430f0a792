"""A run's settings, from layers of plain dicts. Each layer overrides those before it:

1. the defaults in configs/settings.py
2. the `default` preset or, to fine-tune a published model, `finetune`; and --init-from's shape
3. what --size and --minutes choose
4. the file or preset that --config names, which takes the place of the `default` preset
5. the flags

A resumed run has two layers: its config.toml, and the flags.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, get_type_hints

from configs.settings import CHANGEABLE, TYPES, Settings, flag, parse, read_config
from data.files import absolute
from data.messages import UserError, listed
from data.tokenizer import Tokenizer
from runtime import machine
from runtime.optimizer import default_lr
from runtime.store.checkpoint import named_tokenizer
from runtime.store.run import read_run_settings


@dataclass(frozen=True)
class Start:
    config: str | None = None
    """A TOML file of settings, or a preset: default, stories, shakespeare, tinystories-15m,
    gpu-124m, compare or finetune. Flags override it."""
    resume: str | None = None
    """Continue the run in this folder."""


@dataclass(frozen=True)
class Flags:
    """Train a LLaMA-style model on your text, or on Python's standard library."""

    start: Start
    settings: Settings


# The same flags, for parsing. A TypedDict comes back with only the keys that were typed.
Given = TypedDict("Given", get_type_hints(Start) | TYPES, total=False)  # type: ignore[misc]


def parse_given(argv: list[str], preset: str = "default") -> dict[str, Any]:
    """The values of the flags that were typed. --help shows the preset's as the defaults."""
    Settings().check_values()  # An edit may have taken a flag's name.
    if {"-h", "--help"} & set(argv):
        parse(Flags, argv, default=Flags(Start(), Settings(**read_config(preset))))
    return dict(parse(Given, argv))


def read_options(argv: list[str], preset: str = "default") -> tuple[Settings, bool]:
    """The checked settings, and whether they resume a run."""
    return choose_settings(parse_given(argv, preset), preset)


def choose_settings(given: dict[str, Any], preset: str = "default") -> tuple[Settings, bool]:
    """The same, from the values of the flags that were given."""
    flags = dict(given)
    config, resume = flags.pop("config", None), flags.pop("resume", None)
    if resume is not None:
        if config or flags.get("out"):
            raise UserError(
                "--resume takes its settings and folder from the run: no --config or --out"
            )
        return resumed_settings(Path(resume).expanduser(), flags), True
    name = config or preset
    base, file = (read_config(name), {}) if name == "default" else ({}, read_config(name))
    if source := (file | flags).get("init_from"):
        from runtime import finetuning

        base, file = finetuning.layers(
            source, name == "default" == preset, file if config else {}, flags
        )
    if "fit_vocab" in base and flags.get("steps", 0) > base["steps"]:  # on the default preset
        base["eval_every"] *= math.isqrt(flags["steps"] // base["steps"])  # Or scoring takes over.
    if "vocab_size" in flags:  # A size that is asked for is meant, whatever a preset would fit.
        flags = {"fit_vocab": False} | flags
    fitting: dict[str, Any] = {
        "max_epochs": None if "steps" in file else 4.0,
        "fit_context": "context" not in file,
    }
    if "steps" in flags or (file | flags).get("minutes"):
        flags = {"max_epochs": None} | flags
    if "context" in flags:
        flags = {"fit_context": False} | flags
    settings = Settings(**fitting | base | file | flags)
    if (tokenizer := named_tokenizer(settings)) and not source:
        settings = replace(settings, vocab_size=tokenizer.size)
    # --size and --minutes choose what neither the flags nor the file have fixed. But they do
    # replace the shape of a command's own preset, and as flags, a file's shape and its steps.
    free = {"dim", "layers", "heads", "kv_heads"} if flags.get("size") or not config else set()
    free |= {"steps"} if flags.get("minutes") else set()
    return resolve(settings, flags.keys() | (file.keys() - free), tokenizer), False


def resolve(settings: Settings, fixed: set[str], tokenizer: Tokenizer | None = None) -> Settings:
    """Check the settings, and fill in what they leave to this machine and working folder."""
    planned = settings.size is not None or settings.minutes is not None
    (settings.check_values if planned else settings.check)()
    device, trained = machine.choose_device(settings.device), settings.tokenizer in ("bpe", "chars")
    settings = replace(
        settings,
        data=tuple(map(absolute, settings.data)),
        val_data=tuple(map(absolute, settings.val_data)),
        tokenizer=settings.tokenizer if trained else absolute(settings.tokenizer),
        init_from=settings.init_from and absolute(settings.init_from),
        device=device,
        precision=machine.choose_precision(settings.precision, device),
    )
    if settings.log_with:
        from runtime import trackers

        trackers.check(settings.log_with)
    if planned:
        from analysis.autosize import Planner

        settings = Planner(settings, fixed, tokenizer).plan()
    settings = replace(settings, lr=settings.lr or default_lr(settings))
    settings.check()
    return settings


def resumed_settings(run: Path, flags: dict[str, Any]) -> Settings:
    if flags.get("size") or flags.get("minutes"):
        raise UserError("--resume keeps what --size and --minutes chose; --steps extends a run")
    saved = read_run_settings(run)
    device = flags.get("device", saved.device if saved.device in machine.devices() else "auto")
    if machine.choose_device(device) != saved.device:  # These were chosen for the saved device.
        flags = {"precision": "auto", "compile": "auto"} | flags
    settings = resolve(replace(saved, **flags | {"device": device}), set())
    if names := [name for name in saved.differences(settings) if name not in CHANGEABLE]:
        changes = (f"{flag(n)} was {getattr(saved, n)}, not {getattr(settings, n)}" for n in names)
        raise UserError(f"cannot resume {run} with other settings: {listed(changes)}")
    return settings
