"""A run's settings, laid together from defaults, a file or an earlier run, and flags."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from configs.flags import Start, parse_train_flags
from configs.settings import (
    _ADDED,
    TYPES,
    Settings,
    _read_toml,
    _typed,
    check_number,
    flag,
    read_config,
)
from data._layout import CONFIG
from data.messages import UserError
from data.sources import absolute
from data.tokenizer import Tokenizer
from model import FFNS, ModelConfig
from runtime import hardware
from runtime.store.checkpoint import Checkpoint
from runtime.store.record import read_record
from runtime.training import _dials, _trackers
from runtime.training.optimizer import default_lr

SHAPE = (
    "ffn",
    "dim",
    "layers",
    "heads",
    "kv_heads",
    "ffn_dim",
    "tie_embeddings",
    "rope_theta",
    *_ADDED,
)
_LEARNT = "bpe", "chars"  # tokenizers
# What leaves the result alone, or is checked through the text that it leads to.
TEXT = {"data", "val_data", "text_field", "split_on", "encoding", "max_bytes", "val_bytes"}
LAYOUT = {"micro_batch_size", "device", "precision", "compile"}
OUTPUT = {
    "out",
    "log_every",
    "eval_every",
    "save_every",
    "dry_run",
    "prepare_only",
    "keep_every",
    "log_with",
}


def read_options(argv: list[str], preset: str = "default") -> tuple[Settings, bool]:
    """The checked settings, and whether they resume a run."""
    start = parse_train_flags(argv, Settings(**read_config(preset)))[0]  # for --help's defaults
    return _settle(start, lambda base: parse_train_flags(argv, base)[1], preset)


def _settle(
    start: Start, overlay: Callable[[Settings], Settings], preset: str = "default"
) -> tuple[Settings, bool]:
    """`overlay` lays what the user gave, as flags or as keywords, over other settings."""
    flags = overlay(Settings())
    if start.resume is not None:
        if flags.size or flags.minutes:
            raise UserError("--resume keeps what --size and --minutes chose; --steps extends a run")
        if start.config or flags.out:
            raise UserError(
                "--resume takes its settings and folder from the run: no --config or --out"
            )
        return _resumed(overlay, Path(start.resume).expanduser()), True
    values = read_config(start.config or preset)
    # The default preset yields to a dial, and to a model that is fine-tuned.
    own = {} if (start.config or preset) == "default" else values
    given = _given(overlay, flags, own, bool(start.config))
    if source := flags.init_from or values.get("init_from"):
        config = Checkpoint.open(source).config
        defaults = read_config("finetune") | shape_of(config) | {"vocab_size": config.vocab_size}
        defaults["context"] = min(defaults["context"], config.context)
        values = defaults | (own if start.config else {})
    settings = overlay(Settings(**values))
    if source and settings.tokenizer != "bpe":
        raise UserError("--init-from keeps the model's tokenizer, so it takes no --tokenizer")
    if lent := _lent_tokenizer(settings):
        settings = replace(settings, vocab_size=lent.size)
    if source:
        check_shape(settings, config, source)
        if flags.embed_init:
            raise UserError("--init-from keeps the model's embedding, so it takes no --embed-init")
        if (settings.vocab_size, settings.ffn_multiplier, settings.multiple_of) != (
            config.vocab_size,
            1,
            None,
        ):
            raise UserError("--init-from keeps the model's vocabulary and FFN width")
        if settings.size:
            raise UserError("--init-from keeps the model's size, so it takes no --size")
        lent, given = Checkpoint.open(source).tokenizer, given | _dials.CHOSEN - {"steps"}
    return _resolve(settings, given | ({"vocab_size"} if lent else set()), lent), False


def _given(
    overlay: Callable[[Settings], Settings], flags: Settings, values: dict[str, Any], named: bool
) -> set[str]:
    """What --size and --minutes leave alone: flags, and the rest of what a file sets."""
    if not (flags.size or flags.minutes or values.keys() & {"size", "minutes"}):
        return set()
    other = overlay(replace(Settings(), **{n: getattr(Settings, n) + 1 for n in _dials.CHOSEN}))
    replaced = _dials.SHAPE if flags.size or not named else set()
    replaced = replaced | ({"steps"} if flags.minutes else set())
    typed = {name for name in _dials.CHOSEN if getattr(other, name) == getattr(flags, name)}
    return typed | values.keys() & _dials.CHOSEN - replaced


def _lent_tokenizer(settings: Settings) -> Tokenizer | None:
    if settings.tokenizer in _LEARNT:
        return None
    try:
        return Checkpoint.open(settings.tokenizer).tokenizer
    except UserError as error:
        raise UserError(f"--tokenizer takes bpe, chars or a model: {error}") from error


def shape_of(config: ModelConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in SHAPE}


def check_shape(settings: Settings, config: ModelConfig, source: object) -> None:
    settings.check()
    asked = shape_of(settings.model_config())
    for name, value in shape_of(config).items():
        if asked[name] != value:
            raise UserError(f"{source} has {flag(name)} {value}, not {asked[name]}")


def describe_changes(before: Settings, after: Settings, free: set[str]) -> str:
    names = [name for name in before.differences(after) if name not in free]
    return ", ".join(f"{flag(n)} was {getattr(before, n)}, not {getattr(after, n)}" for n in names)


def read_run_settings(run: Path) -> Settings:
    if not (run / CONFIG).is_file():
        raise UserError(f"{run} is not a run: it has no config.toml")
    values = _read_toml(run / CONFIG)
    if unknown := values.keys() - TYPES.keys():  # such as fields that model.py no longer has
        for name in unknown & read_record(run).get("added_settings", {}).keys():
            del values[name]
    settings = replace(Settings(**_typed(values, run / CONFIG)), out=str(run))
    now, before = _fixed(settings), read_record(run).get("settings", {})
    if edits := [f"{flag(n)} {v}, not {now[n]}" for n, v in before.items() if now.get(n, v) != v]:
        raise UserError(f"{run / CONFIG} was edited or damaged: the run has {'; '.join(edits)}")
    try:
        replace(settings, ffn=settings.ffn if settings.ffn in FFNS else next(iter(FFNS))).check()
    except UserError as error:
        raise UserError(f"{run / CONFIG}: {error}") from error
    return settings


def _fixed(settings: Settings) -> dict[str, Any]:
    """The settings that no resume may change, as JSON gives them back."""
    free = {"steps"} | TEXT | LAYOUT | OUTPUT
    return json.loads(json.dumps({n: v for n, v in asdict(settings).items() if n not in free}))


def resumed(argv: list[str], run: Path) -> Settings:
    return _resumed(lambda base: parse_train_flags(argv, base)[1], run)


def _resumed(overlay: Callable[[Settings], Settings], run: Path) -> Settings:
    base = saved = read_run_settings(run)
    if saved.device not in hardware.devices():
        base = replace(base, device="auto")
    if hardware.choose_device(overlay(base).device) != saved.device:
        base = replace(base, precision="auto", compile="auto")  # chosen for the other device
    settings = resolve(overlay(base))
    if changes := describe_changes(saved, settings, {"steps"} | TEXT | LAYOUT | OUTPUT):
        raise UserError(f"cannot resume {run} with other settings: {changes}")
    return settings


def resolve(settings: Settings) -> Settings:
    """Check the settings, and fill in what they leave to this machine and working folder."""
    return _resolve(settings, _dials.CHOSEN & set(settings.differences(Settings())), None)


def _resolve(settings: Settings, given: set[str], tokenizer: Tokenizer | None) -> Settings:
    dialled = settings.size is not None or settings.minutes is not None
    # The heads may not fit a width that is still to be chosen.
    (replace(settings, dim=2, heads=1, kv_heads=1) if dialled else settings).check()
    for name in given:
        check_number(name, getattr(settings, name))
    device = hardware.choose_device(settings.device)
    if settings.log_with:
        _trackers.check(settings.log_with)
    resolved = replace(
        settings,
        data=tuple(map(absolute, settings.data)),
        val_data=tuple(map(absolute, settings.val_data)),
        tokenizer=settings.tokenizer
        if settings.tokenizer in _LEARNT
        else absolute(settings.tokenizer),
        init_from=settings.init_from and absolute(settings.init_from),
        device=device,
        precision=hardware.choose_precision(settings.precision, device),
    )
    if dialled:
        resolved = _dials.Dials(resolved, given, tokenizer).turn()
    resolved = replace(resolved, lr=settings.lr or default_lr(resolved))
    resolved.check()  # the working folder is part of its paths now
    return resolved
