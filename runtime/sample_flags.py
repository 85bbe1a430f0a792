"""The flags of sample.py, and opening the model that they name."""

import os
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated

import tyro

from common.files import BEST, LAST, LOG
from common.messages import UserError, note, typed, unescape
from configs.flags import parse_known, refuse_unknown
from configs.settings import Device
from model import Llama
from runtime import machine, memory
from runtime.generation import Sampling
from runtime.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Flags:
    """Generate text from a model."""

    sampling: Sampling
    model: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A run, a checkpoint folder or a Hub name. Without it, the newest run here or in runs/."""
    device: Device = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    interactive: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue each line of the input, from a terminal or a pipe."""
    chat: tyro.conf.FlagCreatePairsOff[bool] = False
    """Hold a conversation, a line of the input a turn. --prompt is the first turn."""
    system: str | None = None
    """The system message of --chat."""
    copies: tyro.conf.FlagCreatePairsOff[bool] = False
    """Put marks around what the samples copy from the run's training text."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it with the model.py that it carries. That runs its code on this machine."""
    allow_edits: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it even though model.py now gives other logits than when it was saved."""


def read_flags(argv: list[str]) -> Flags:
    flags, others = parse_known(Flags, argv)
    words = list(takewhile(lambda word: not word.startswith("-"), others))
    # A word that names no model is a part of a prompt that lacks its quotes.
    if flags.model and not _may_be_model(flags.model):
        follows_prompt = (flags.sampling.prompt, flags.model) in pairwise(argv)
        if words or follows_prompt or " " in flags.model:
            words.insert(0, flags.model)
    if words:
        prompt = typed(" ".join([flags.sampling.prompt, *words]).strip())
        raise UserError(
            f"{words[0]} is no flag and no model; a prompt needs quotes, as in --prompt {prompt}"
        )
    refuse_unknown(others, Flags)
    flags.sampling.check()
    if flags.chat and flags.sampling.num_samples > 1:
        raise UserError("--chat gives one answer at a time, so it takes no --num-samples")
    if flags.copies and (flags.chat or flags.interactive):
        raise UserError("--copies marks whole samples, so it takes no --chat or --interactive")
    if flags.system and not flags.chat:
        raise UserError("--system needs --chat")
    stops = tuple(map(unescape, flags.sampling.stop))
    return replace(flags, sampling=replace(flags.sampling, stop=stops))


def _may_be_model(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name)) or "/" in name or os.sep in name


def open_model(flags: Flags) -> tuple[Llama, Checkpoint]:
    """It refuses, before the weights are read, samples that cannot fit the memory."""
    device, how = machine.choose_device(flags.device), flags.sampling
    checkpoint = Checkpoint.open(flags.model or _newest_run(), flags.trust_code)
    if flags.chat and not checkpoint.tokenizer.template:
        raise UserError(
            "this model has no chat template; train it on conversations, or use --interactive"
        )
    config = checkpoint.config
    most = len(how.prompt.encode(errors="replace")) + 1 + how.max_new_tokens
    cached = 2 * config.layers * config.kv_heads * config.head_dim * min(most, config.context)
    needed = 4 * how.num_samples * (cached + 4 * config.vocab_size)
    memory.check_fit(needed, device, "lower --num-samples")
    return checkpoint.load(device, allow_edits=flags.allow_edits), checkpoint


def _newest_run() -> Path:
    logs = [*Path().glob(f"*/{LOG}"), *Path("runs").rglob(LOG)]
    saved = [log for log in logs if any(log.with_name(n).is_dir() for n in (BEST, LAST))]
    if not saved:
        raise UserError("there is no run here or in runs/; train one, or name a model")
    run = max(saved, key=lambda log: log.stat().st_mtime_ns).parent
    note(f"sampling from the newest run, {run}")
    return run
