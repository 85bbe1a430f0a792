"""Generate text from a checkpoint."""

if __name__ == "__main__":  # before the slow imports
    from runtime._start import start_quickly

    start_quickly(__file__)

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from configs.flags import parse
from configs.settings import one_of
from data._chat import template_of
from data._layout import BEST, LAST, LOG
from data._reading import unescape
from data.messages import UserError, note
from runtime import _dialogue, hardware
from runtime.command import command
from runtime.generation import Sampling, print_samples
from runtime.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Flags:
    """Generate text from a model."""

    sampling: Sampling
    model: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A run, a checkpoint folder or a Hub name. Without it, the newest run here or in runs/."""
    device: Annotated[str, one_of("device")] = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    interactive: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue each line of the input, from a terminal or a pipe."""
    chat: tyro.conf.FlagCreatePairsOff[bool] = False
    """Hold a conversation, a line of the input a turn. --prompt is the first turn."""
    system: str | None = None
    """The system message of --chat."""


def newest_run() -> Path:
    logs = [*Path().glob(f"*/{LOG}"), *Path("runs").rglob(LOG)]
    saved = [log for log in logs if any(log.with_name(n).is_dir() for n in (BEST, LAST))]
    if not saved:
        raise UserError("there is no run here or in runs/; train one, or name a model")
    run = max(saved, key=lambda log: log.stat().st_mtime_ns).parent
    note(f"sampling from the newest run, {run}")
    return run


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    flags.sampling.check()
    device = hardware.choose_device(flags.device)
    checkpoint = Checkpoint.open(flags.model or newest_run())
    config = checkpoint.config
    how = replace(flags.sampling, stop=tuple(map(unescape, flags.sampling.stop)))
    if flags.chat and not template_of(checkpoint.tokenizer):
        raise UserError(
            "this model has no chat template; train it on conversations, or use --interactive"
        )
    if flags.chat and how.num_samples > 1:
        raise UserError("--chat gives one answer at a time, so it takes no --num-samples")
    if flags.system and not flags.chat:
        raise UserError("--system needs --chat")
    positions = min(
        config.context, len(how.prompt.encode(errors="replace")) + how.max_new_tokens + 1
    )
    cache_size = 8 * config.layers * config.kv_heads * config.head_dim * positions
    hardware.check_fit(
        how.num_samples * (cache_size + 16 * config.vocab_size), device, "lower --num-samples"
    )
    model, tokenizer = checkpoint.load(device), checkpoint.tokenizer
    if flags.chat:
        _dialogue.chat(model, tokenizer, how, flags.system)
    elif flags.interactive:
        for prompt in _dialogue.typed_lines(how.prompt):
            print_samples(model, tokenizer, replace(how, prompt=prompt))
    else:
        print_samples(model, tokenizer, how)


if __name__ == "__main__":
    main()
