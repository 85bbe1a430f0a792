"""Generate text from a checkpoint.

`generate_tokens` is the loop, and `sample_token` picks each token. The rest turns text into tokens
and back, and reads the flags.
"""

from runtime import machine  # isort: skip  # It has to come before torch.

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import torch
import tyro
from torch import Tensor

from configs.settings import Device, parse
from data.files import BEST, LAST, LOG
from data.messages import UserError, command, note, unescape
from data.tokenizer import Tokenizer
from model import KVCache, Llama
from runtime import checks
from runtime.generation import Continuation, Prompt, Sampling, encode_prompt, heal
from runtime.store.checkpoint import Checkpoint


def sample_token(logits: Tensor, how: Sampling, generator: torch.Generator) -> Tensor:
    """One token for each row of logits: (B, V) to (B, 1)."""
    if how.temperature < 1e-6:  # greedy
        return logits.argmax(-1, keepdim=True)
    # A temperature below 1 makes the likely tokens likelier, and one above 1 evens them out.
    logits, ids = logits / how.temperature, None
    if how.top_k or how.top_p < 1:  # Top-k keeps the k likeliest. It also sorts them for top-p.
        logits, ids = logits.topk(min(how.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = logits.softmax(-1)
    if how.top_p < 1:  # Top-p keeps a token while the likelier ones add up to less than p.
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < how.top_p)
    # Lay the probabilities end to end, and take the token under a random point. This is
    # torch.multinomial, but with one random number for each row and not one for each token.
    ends = probabilities.cumsum(-1)
    # The point is above zero, so it never falls on a first token that has no probability.
    point = (1 - torch.rand(len(ends), 1, generator=generator)) * ends[:, -1:]
    choice = torch.searchsorted(ends, point).clamp_(max=ends.shape[-1] - 1)
    return choice if ids is None else ids.gather(-1, choice)


@torch.inference_mode()
def generate_tokens(
    model: Llama, tokens: Tensor, how: Sampling, generator: torch.Generator
) -> Iterator[list[int]]:
    """Extend the prompts (B, T), and yield each step's B new tokens."""
    device, context = checks.device_of(model), model.config.context
    capacity = min(context, tokens.shape[1] + how.max_new_tokens)
    use_cache = checks.suits_cache(model, capacity)  # An edit may need more than the cache keeps.

    tokens, cache = tokens[:, -context:].to(device), None
    for _ in range(how.max_new_tokens):
        if tokens.shape[1] > context:  # The context is full, so start again from its later half.
            tokens, cache = tokens[:, -max(1, context // 2) :], None
        if use_cache:
            # The model reads what its cache lacks: first the prompt (prefill), then each new token.
            cache = cache or KVCache(model.config, len(tokens), capacity, device)
            logits = model(tokens[:, cache.length :], cache=cache, last_only=True)[:, -1]
        else:
            logits = model(tokens)[:, -1]
        new = sample_token(logits.cpu(), how, generator)
        tokens = torch.cat([tokens, new.to(device)], 1)
        yield new.flatten().tolist()


def stream(model: Llama, tokenizer: Tokenizer, how: Sampling) -> Iterator[tuple[int, str]]:
    """Continue `how.prompt`, and yield (a sample's number, more of its text)."""
    ids, generator = encode_prompt(tokenizer, how.prompt), how.generator()
    starts = [Prompt(ids)] * how.num_samples
    # Token healing: "the lad" may end inside the token " ladder". So each sample first picks one
    # of the token sequences that spell the prompt's end, and maybe more, by their probability.
    if how.prompt and how.max_new_tokens and (healing := heal(model, tokenizer, ids)):
        candidates, logits = healing
        choices = sample_token(logits.expand(how.num_samples, -1), how, generator)
        starts = [candidates[choice] for choice in choices.flatten().tolist()]
    return continue_prompts(model, tokenizer, starts, how, generator)


def continue_prompts(
    model: Llama,
    tokenizer: Tokenizer,
    starts: list[Prompt],
    how: Sampling,
    generator: torch.Generator,
) -> Iterator[tuple[int, str]]:
    """Generate until each sample has met a stop string, an end token or `max_new_tokens`."""
    texts = [Continuation(tokenizer, start, how) for start in starts]
    # Healing may give the prompts different lengths, and each length is one batch.
    for length in sorted({len(start.ids) for start in starts}):
        batch = [n for n, start in enumerate(starts) if len(start.ids) == length]
        # A healed prompt's last token goes beyond what was typed, so it is the first new one.
        yield from ((n, texts[n].add(starts[n].ids[-1])) for n in batch if starts[n].healed)
        steps = generate_tokens(model, torch.tensor([starts[n].ids for n in batch]), how, generator)
        while not all(texts[n].ended for n in batch):
            for n, token in zip(batch, next(steps), strict=True):
                if not texts[n].ended:
                    yield n, texts[n].add(token)


def continue_ids(
    model: Llama, tokenizer: Tokenizer, ids: list[int], how: Sampling
) -> Iterator[str]:
    """One sample that goes on from exactly these tokens, piece by piece."""
    how = replace(how, prompt="")
    return (t for _, t in continue_prompts(model, tokenizer, [Prompt(ids)], how, how.generator()))


def print_samples(model: Llama, tokenizer: Tokenizer, how: Sampling) -> None:
    """The first sample appears as it is generated, the others after it."""
    texts = [how.prompt] * how.num_samples
    pieces = stream(model, tokenizer, how)
    first = list(islice(pieces, 1))  # So that a note about the model comes before the text.
    print(how.prompt, end="", flush=True)
    for sample, text in chain(first, pieces):
        texts[sample] += text
        if sample == 0:
            print(text, end="", flush=True)
    print("", *texts[1:], sep="\n" + "-" * 40 + "\n", flush=True)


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
    allow_edits: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it even though model.py now gives other logits than when it was saved."""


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
    device = machine.choose_device(flags.device)
    checkpoint = Checkpoint.open(flags.model or newest_run())
    how = replace(flags.sampling, stop=tuple(map(unescape, flags.sampling.stop)))
    if flags.chat and not checkpoint.tokenizer.template:
        raise UserError(
            "this model has no chat template; train it on conversations, or use --interactive"
        )
    if flags.chat and how.num_samples > 1:
        raise UserError("--chat gives one answer at a time, so it takes no --num-samples")
    if flags.system and not flags.chat:
        raise UserError("--system needs --chat")
    config = checkpoint.config
    most = len(how.prompt.encode(errors="replace")) + 1 + how.max_new_tokens
    cached = 2 * config.layers * config.kv_heads * config.head_dim * min(most, config.context)
    machine.check_fit(
        4 * how.num_samples * (cached + 4 * config.vocab_size), device, "lower --num-samples"
    )
    model, tokenizer = checkpoint.load(device, allow_edits=flags.allow_edits), checkpoint.tokenizer
    if flags.chat:
        from runtime.chat import converse

        answer = partial(continue_ids, model, tokenizer, how=how)
        converse(answer, tokenizer, config.context, how, flags.system)
    elif flags.interactive:
        from runtime.chat import typed_lines

        for prompt in typed_lines(how.prompt):
            print_samples(model, tokenizer, replace(how, prompt=prompt))
    else:
        print_samples(model, tokenizer, how)


if __name__ == "__main__":
    main()
