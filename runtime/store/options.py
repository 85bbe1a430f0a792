"""A run's settings, from layers of plain dicts. Each layer overrides those before it:

1. the defaults in configs/settings.py
2. the `default` preset or, to fine-tune a published model, `finetune`; and --init-from's shape
3. what --size and --minutes choose
4. the file or preset that --config names, which takes the place of the `default` preset
5. the flags

A resumed run, or a branch, has two layers: its config.toml, and the flags.
"""

import math
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from common.files import CONFIG, LAST, absolute
from common.messages import UserError, listed, short, typed
from configs.flags import asks_for_help, parse
from configs.help import help_text
from configs.settings import (
    CHANGEABLE,
    OPTIMIZING,
    TYPES,
    Settings,
    Values,
    convert_types,
    flag,
    preset_names,
    read_preset,
    read_toml,
)
from data.tokenizer import Tokenizer
from runtime import finetuning, machine, trackers
from runtime.optimizer import default_lr
from runtime.sizing.planner import Planner
from runtime.store.branching import check_kept
from runtime.store.checkpoint import named_tokenizer
from runtime.store.earlier.files import refuse_own_qk_norm, upgrade_config
from runtime.store.folder import read_run_settings

# The flags, for parsing. A TypedDict comes back with only the keys that were typed.
Given = TypedDict("Given", {"config": str, "resume": str} | TYPES, total=False)  # type: ignore[misc]


def parse_given(argv: list[str], preset: str = "default") -> Values:
    """The values of the flags that were typed. --help shows the preset's as the defaults."""
    Settings().check_values()  # An edit may have taken a flag's name.
    if asks_for_help(argv):
        print(help_text(Settings(**read_preset(preset))))
        sys.exit(0)
    return dict(parse(Given, argv))


def read_config(name: str) -> Values:
    """The values in a preset or a TOML file, checked against the settings' names and types."""
    if name in preset_names():
        return read_preset(name)
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is neither a file nor a preset ({listed(preset_names())})")
    refuse_own_qk_norm(path, TYPES)
    return convert_types(upgrade_config(read_toml(path), path), path)


def read_options(argv: list[str], preset: str = "default") -> tuple[Settings, bool]:
    """The checked settings, and whether they resume a run."""
    return choose_settings(parse_given(argv, preset), preset)


def choose_settings(
    given: dict[str, Any], preset: str = "default", free: Collection[str] = ()
) -> tuple[Settings, bool]:
    """The same, from the flags' values. --size may choose the `free` ones, whatever a file says."""
    flags = dict(given)
    config, resume = flags.pop("config", None), flags.pop("resume", None)
    if resume is not None:
        if config:
            raise UserError("--resume takes its settings from the run: no --config")
        return _settings_to_go_on(Path(resume).expanduser(), flags), True
    name = config or preset
    base: Values = {}
    file: Values = {}
    if name == "default":
        base = read_preset(name) | {"origin": "the default preset"}
    else:
        file = read_config(name)
    if name in preset_names() and (flags.get("optimizer") == "adamw" or flags.get("init_from")):
        file.pop("lr", None)  # A preset's rate is for Muon, on a new model.
    if source := (file | flags).get("init_from"):
        base, file = finetuning.layers(
            source, name == "default" == preset, file if config else {}, flags
        )
    if config and name != "default":
        what = f"the {name} preset" if name in preset_names() else name
        base["origin"] = f"{what}, in place of the default preset"
    if "fit_vocab" in base and flags.get("steps", 0) > base["steps"]:  # on the default preset
        base["eval_every"] *= math.isqrt(flags["steps"] // base["steps"])  # Or scoring takes over.
    if "vocab_size" in flags:  # A size that is asked for is meant, whatever a preset would fit.
        flags = {"fit_vocab": False} | flags
    fitting: dict[str, Any] = {
        "max_epochs": None if "steps" in file else 4.0,
        "fit_context": "context" not in file,
        "min_evals": None if "eval_every" in file else 5,
    }
    if "steps" in flags or (file | flags).get("minutes"):
        flags = {"max_epochs": None} | flags
    if "eval_every" in flags:
        flags = {"min_evals": None} | flags
    if "context" in flags:
        flags = {"fit_context": False} | flags
    settings = Settings(**fitting | base | file | flags)
    if typed_flags := [flag(name) for name in given if name != "config"]:
        settings = replace(settings, origin=f"{settings.origin}, and {listed(typed_flags)}")
    if (tokenizer := named_tokenizer(settings)) and not source:
        settings = replace(settings, vocab_size=tokenizer.size)
    # --size and --minutes choose what neither the flags nor the file have fixed. But they do
    # replace the shape of a command's own preset, and as flags, a file's shape and its steps.
    free = set(free)
    if flags.get("size") or not config:
        free |= {"dim", "layers", "heads", "kv_heads"}
    if flags.get("minutes"):
        free.add("steps")
    return resolve(settings, flags.keys() | (file.keys() - free), tokenizer), False


def resolve(settings: Settings, fixed: set[str], tokenizer: Tokenizer | None = None) -> Settings:
    """Check the settings, and fill in what they leave to this machine and working folder."""
    planned = settings.size is not None or settings.minutes is not None
    if planned:  # Its shape is still to be chosen.
        settings.check_values()
    else:
        settings.check()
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
        trackers.check(settings.log_with)
    if planned:
        settings = Planner(settings, fixed, tokenizer).plan()
    settings = replace(settings, lr=settings.lr or default_lr(settings))
    settings.check()
    return settings


def _settings_to_go_on(path: Path, flags: Values) -> Settings:
    """A run, or its last/, is resumed in its folder. A step that it has kept starts a branch."""
    is_in_run = not (path / CONFIG).exists() and (path.absolute().parent / CONFIG).exists()
    if not (is_in_run and path.is_dir()) or path.name == LAST:
        if flags.get("out"):
            raise UserError(
                "--resume goes on in the run's folder: no --out. A branch starts from a step-N/ of "
                "--keep-every"
            )
        run = path.parent if is_in_run and path.name == LAST else path
        return resumed_settings(run, flags, CHANGEABLE)
    check_kept(path)
    if not flags.get("out"):
        raise UserError(f"going on from {short(path)} makes a branch; name its folder with --out")
    trunk = path.absolute().parent
    if flags.get("optimizer") not in (None, read_run_settings(trunk).optimizer):
        flags = {"lr": None} | flags  # The trunk's rate is for its own optimizer.
    settings = resumed_settings(trunk, flags, CHANGEABLE | OPTIMIZING)
    return replace(settings, branch_of=str(path.absolute()))


def resumed_settings(run: Path, flags: Values, changeable: set[str]) -> Settings:
    if flags.get("size") or flags.get("minutes"):
        raise UserError("--resume keeps what --size and --minutes chose; --steps extends a run")
    refuse_own_qk_norm(run / CONFIG, TYPES)
    saved = replace(read_run_settings(run), origin=short(run / CONFIG))
    device = flags.get("device", saved.device if saved.device in machine.devices() else "auto")
    if machine.choose_device(device) != saved.device:  # These were chosen for the saved device.
        flags = {"precision": "auto", "compile": "auto"} | flags
    settings = resolve(replace(saved, **flags | {"device": device}), set())
    if names := [name for name in saved.differences(settings) if name not in changeable]:
        changes = (f"{flag(n)} was {getattr(saved, n)}, not {getattr(settings, n)}" for n in names)
        raise UserError(
            f"cannot resume {run} with other settings: {listed(changes)}. A new run can start "
            f"from its weights, with --init-from {typed(short(run / LAST))}"
        )
    return settings
