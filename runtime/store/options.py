"""A run's settings, from layers of plain dicts. Each layer overrides those before it:

1. the defaults in configs/settings.py
2. the `default` preset or, to fine-tune a published model, `finetune`; and --init-from's shape
3. what --size and --minutes choose
4. the file or preset that --config names, which takes the place of the `default` preset
5. the flags

A resumed run has two layers: its config.toml, and the flags.
"""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from configs.flags import parse_given
from configs.settings import (
    ADDED,
    LAYOUT,
    OUTPUT,
    TEXT,
    TYPES,
    Settings,
    convert_types,
    flag,
    read_config,
    read_toml,
)
from data.layout import CONFIG
from data.messages import UserError
from data.readers.finding import absolute
from data.tokenizer import OwnTokenizer, Tokenizer
from legacy import old_names
from model import FFNS, ModelConfig
from runtime import hardware
from runtime.store.checkpoint import Checkpoint
from runtime.store.record import read_record
from runtime.store.tensors import read_metadata
from runtime.training import autosize, trackers
from runtime.training.optimizer import default_lr
from runtime.training.sizing import SHORT_RUN

SHAPE = ("ffn", "dim", "layers", "heads", "kv_heads", "ffn_dim", "tie_embeddings", "rope_theta")
TRAINED_TOKENIZERS = "bpe", "chars"
# A resume may change these. The text's settings are checked through the text that they lead to.
CHANGEABLE = {"steps", "milestones"} | TEXT | LAYOUT | OUTPUT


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
    start = None
    if source := (file | flags).get("init_from"):
        start = Checkpoint.open(source)
        # A model with our tokenizer was trained here, and goes on much as it began.
        is_ours = isinstance(start.tokenizer, OwnTokenizer)
        going_on = is_ours and preset == "default" and config in (None, "default")
        base, file = _starting_layer(start, going_on), file if config else {}
        if file.get("fit_vocab"):  # Its size is only a ceiling, and the model has settled that.
            file["vocab_size"] = start.config.vocab_size
    if "fit_vocab" in base and flags.get("steps", 0) > base["steps"]:  # from the default preset
        base["eval_every"] *= math.isqrt(flags["steps"] // base["steps"])  # or scoring takes over
    if "vocab_size" in flags:  # A size that is asked for is meant, whatever a preset would fit.
        flags = {"fit_vocab": False} | flags
    settings = Settings(**base | file | flags)

    # --size and --minutes choose what neither the flags nor the file have fixed. But they do
    # replace the shape of a command's own preset, and as flags, a file's shape and its steps.
    replaced = autosize.SHAPE if flags.get("size") or not config else set()
    replaced = replaced | ({"steps"} if flags.get("minutes") else set())
    fixed = flags.keys() | (file.keys() - replaced)
    if start:
        _check_finetuning(settings, start.config, flags)
        if going_on and _is_young(start) and not settings.lr:
            settings = replace(settings, lr=default_lr(replace(settings, init_from=None)))
        return resolve(settings, fixed | (autosize.CHOSEN - {"steps"}), start.tokenizer), False
    if tokenizer := pretrained_tokenizer(settings):
        settings, fixed = replace(settings, vocab_size=tokenizer.size), fixed | {"vocab_size"}
    return resolve(settings, fixed, tokenizer), False


def resolve(
    settings: Settings, fixed: set[str] | None = None, tokenizer: Tokenizer | None = None
) -> Settings:
    """Check the settings, and fill in what they leave to this machine and working folder.

    --size and --minutes leave the `fixed` ones alone, or else those that are not at their default.
    """
    automatic = settings.size is not None or settings.minutes is not None
    (settings.check_values if automatic else settings.check)()
    device = hardware.choose_device(settings.device)
    if settings.log_with:
        trackers.check(settings.log_with)
    trained = settings.tokenizer in TRAINED_TOKENIZERS
    settings = replace(
        settings,
        data=tuple(map(absolute, settings.data)),
        val_data=tuple(map(absolute, settings.val_data)),
        tokenizer=settings.tokenizer if trained else absolute(settings.tokenizer),
        init_from=settings.init_from and absolute(settings.init_from),
        device=device,
        precision=hardware.choose_precision(settings.precision, device),
    )
    if automatic:
        fixed = set(settings.differences(Settings())) if fixed is None else fixed
        settings = autosize.Planner(settings, fixed, tokenizer).plan()
    settings = replace(settings, lr=settings.lr or default_lr(settings))
    settings.check()
    return settings


def pretrained_tokenizer(settings: Settings) -> Tokenizer | None:
    """The one that --tokenizer names, unless the run trains its own."""
    if settings.tokenizer in TRAINED_TOKENIZERS:
        return None
    try:
        return Checkpoint.open(settings.tokenizer).tokenizer
    except UserError as error:
        raise UserError(f"--tokenizer takes bpe, chars or a model: {error}") from error


def _is_young(start: Checkpoint) -> bool:
    """Whether it has trained so briefly that it has little to lose by large updates."""
    step = read_metadata(start.weight_files()[0]).get("step")
    return isinstance(step, int) and step <= SHORT_RUN


def _starting_layer(start: Checkpoint, going_on: bool) -> dict[str, Any]:
    values, config = read_config("finetune"), start.config
    context = min(values["context"], config.context)
    if going_on:
        values = read_config("default") | {"embed_init": 0.0, "fit_vocab": False}
        values["refresh_embedding"] = _is_young(start)
    return values | shape_of(config) | {"vocab_size": config.vocab_size, "context": context}


def _check_finetuning(settings: Settings, config: ModelConfig, flags: dict[str, Any]) -> None:
    if settings.tokenizer != "bpe":
        raise UserError("--init-from keeps the model's tokenizer, so it takes no --tokenizer")
    check_shape(settings, config, settings.init_from)
    if flags.get("embed_init"):
        raise UserError("--init-from keeps the model's embedding, so it takes no --embed-init")
    other_width = settings.ffn_multiplier != 1 or settings.multiple_of is not None
    if settings.vocab_size != config.vocab_size or other_width:
        raise UserError("--init-from keeps the model's vocabulary and FFN width")
    if settings.size:
        raise UserError("--init-from keeps the model's size, so it takes no --size")


def shape_of(config: ModelConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in (*SHAPE, *ADDED)}


def check_shape(settings: Settings, config: ModelConfig, source: object) -> None:
    settings.check()
    asked = shape_of(settings.model_config())
    for name, value in shape_of(config).items():
        if asked[name] != value and name not in ADDED:  # Fine-tuning may switch an edit on.
            raise UserError(f"{source} has {flag(name)} {value}, not {asked[name]}")


def resumed_settings(run: Path, flags: dict[str, Any]) -> Settings:
    if flags.get("size") or flags.get("minutes"):
        raise UserError("--resume keeps what --size and --minutes chose; --steps extends a run")
    saved = read_run_settings(run)
    device = flags.get("device", saved.device if saved.device in hardware.devices() else "auto")
    moved = hardware.choose_device(device) != saved.device
    # The saved precision and compile were chosen for the saved device.
    afresh: dict[str, Any] = {"precision": "auto", "compile": "auto"} if moved else {}
    settings = resolve(replace(saved, **afresh | flags | {"device": device}))
    if changes := describe_changes(saved, settings, CHANGEABLE):
        raise UserError(f"cannot resume {run} with other settings: {changes}")
    return settings


def describe_changes(before: Settings, after: Settings, free: set[str]) -> str:
    names = [name for name in before.differences(after) if name not in free]
    return ", ".join(f"{flag(n)} was {getattr(before, n)}, not {getattr(after, n)}" for n in names)


def read_run_settings(run: Path, any_code: bool = False) -> Settings:
    """With `any_code`, for reading its results, a setting that this code lacks is left out."""
    if not (run / CONFIG).is_file():
        raise UserError(f"{run} is not a run: it has no config.toml")
    values, record = read_toml(run / CONFIG), read_record(run)
    recorded = record.get("added_settings", {}) | (record.get("settings", {}) if any_code else {})
    for name in recorded.keys() - TYPES.keys():  # such as a field that model.py no longer has
        values.pop(name, None)
    settings = replace(Settings(**convert_types(values, run / CONFIG)), out=str(run))
    now, before = fixed_settings(settings), record.get("settings", {})
    if edits := [f"{flag(n)} {v}, not {now[n]}" for n, v in before.items() if now.get(n, v) != v]:
        raise UserError(f"{run / CONFIG} was edited or damaged: the run has {'; '.join(edits)}")
    try:  # A comparison can still read a run whose FFN model.py no longer has.
        replace(settings, ffn=settings.ffn if settings.ffn in FFNS else next(iter(FFNS))).check()
    except UserError as error:
        raise UserError(f"{run / CONFIG}: {error}") from error
    return settings


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """The settings that no resume may change, as JSON gives them back."""
    values = {name: getattr(settings, name) for name in TYPES if name not in CHANGEABLE}
    return json.loads(json.dumps(values))


__getattr__ = old_names(__name__)
