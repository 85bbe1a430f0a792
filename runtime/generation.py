"""From a model's logits to streamed text."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Annotated
from weakref import WeakKeyDictionary

import torch
import tyro
from torch import Tensor

from data._chat import ends_of
from data.messages import UserError, note
from data.tokenizer import Tokenizer
from model import KVCache, Llama
from runtime import _probes, _prompts
from runtime.fast.decoding import one_token_step


@dataclass(frozen=True)
class Sampling:
    prompt: str = ""
    """The text to continue. Without it, the model starts a document."""
    max_new_tokens: int = 256
    """The most tokens to generate for each sample."""
    temperature: float = 0.8
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw from only this many of the likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Draw from only the likeliest tokens that together reach this probability."""
    num_samples: int = 1
    """Samples, generated as one batch."""
    stop: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """End a sample just before this text, in which \\n is a newline."""
    seed: int | None = None
    """Repeat a draw. Without it, each call gives new text."""

    def check(self) -> None:
        rules = {
            "--max-new-tokens must be 0 or more": self.max_new_tokens >= 0,
            "--temperature must be from 0 to 1e30": 0 <= self.temperature <= 1e30,
            "--top-k must be 0 or more": self.top_k >= 0,
            "--top-p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "--num-samples must be from 1 to 100000": 1 <= self.num_samples <= 100_000,
            "--stop cannot be empty": all(self.stop),
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(rule)


def draw(logits: Tensor, how: Sampling, generator: torch.Generator) -> Tensor:
    """One token for each row of logits: (B, vocabulary) to (B, 1)."""
    if how.temperature < 1e-6:
        return logits.argmax(-1, keepdim=True)
    logits, ids = logits / how.temperature, None
    if how.top_k or how.top_p < 1:
        logits, ids = logits.topk(min(how.top_k or logits.shape[-1], logits.shape[-1]))
    chances = logits.softmax(-1)
    if how.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances < how.top_p)
    # One uniform number a row, where torch.multinomial would draw one for every token.
    bounds = chances.cumsum(-1)
    point = (1 - torch.rand(len(bounds), 1, generator=generator)) * bounds[:, -1:]
    choice = torch.searchsorted(bounds, point).clamp_(max=bounds.shape[-1] - 1)
    return choice if ids is None else ids.gather(-1, choice)


_Reader = Callable[[Tensor], Tensor]  # from all tokens in view (B, S) to the next logits (B, V)
_WAYS = "fast", "cached", "plain"
_ways_left: WeakKeyDictionary[Llama, tuple[str, ...]] = WeakKeyDictionary()


def _reader(model: Llama, way: str, rows: int, capacity: int) -> _Reader:
    """Each call adds tokens to those of the call before, or else starts again with fewer."""
    if way == "plain":
        return lambda tokens: model(tokens)[:, -1]
    cache = KVCache(model.config, rows, capacity, _probes.device_of(model))
    step = one_token_step(model, cache) if way == "fast" else None

    def read(tokens: Tensor) -> Tensor:
        if tokens.shape[1] <= cache.length:
            cache.length = 0
        unseen = tokens[:, cache.length :]
        if step and unseen.shape[1] == 1:
            return step(unseen)
        return model(unseen, cache=cache, last_only=True)[:, -1]

    return read


def _matches(model: Llama, way: str, length: int) -> bool:
    """Whether a way gives the logits of the plain forward pass at the end of a text."""
    tokens = _probes.tokens(model, length)
    length = tokens.shape[1]
    expected = model(tokens)
    try:
        read = _reader(model, way, 1, length)
        ends = range(max(1, length - 2), length + 1)
        return all(_probes.close(read(tokens[:, :end]), expected[:, end - 1]) for end in ends)
    except Exception:  # an edit took away something that this way relies on
        return False


def _quickest_way(model: Llama) -> str:
    """The first way that matches the model: on its own weights, and once over a long text."""
    first_time, ways = model not in _ways_left, _ways_left.get(model, _WAYS)
    with _probes.probing(model), warnings.catch_warnings(action="ignore"):
        with suppress(Exception):  # code that works at one size only has no twin
            if first_time:
                with _probes.scrambled(twin := _probes.narrow_twin(model).eval()):
                    while ways[1:] and not _matches(twin, ways[0], _probes.MAX_POSITIONS):
                        ways = ways[1:]
        while ways[1:] and not _matches(model, ways[0], 3):
            ways = ways[1:]
    if ways != _ways_left.get(model, _WAYS):
        cache = "with" if ways[0] == "cached" else "without"
        note(f"the model is not the stock one, so sampling takes the plain path, {cache} a cache")
    _ways_left[model] = ways
    return ways[0]


def generate(model: Llama, prompt: Sequence[int], how: Sampling) -> Iterator[list[int]]:
    """Yield the next token of every sample, `max_new_tokens` times."""
    return _generate(model, _quickest_way(model), prompt, how, _generator(how))


def _generator(how: Sampling) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if how.seed is None else how.seed % 2**64)


@torch.inference_mode()
def _generate(
    model: Llama,
    way: str,
    prompt: Sequence[int],
    how: Sampling,
    generator: torch.Generator,
    given: Sequence[Sequence[int]] = (),
) -> Iterator[list[int]]:
    """Each sample may be `given` its first tokens."""
    device, context = _probes.device_of(model), model.config.context
    read = _reader(model, way, how.num_samples, min(context, len(prompt) + how.max_new_tokens))
    tokens = torch.tensor(prompt[-context:], device=device).expand(how.num_samples, -1)
    for place in range(how.max_new_tokens):
        if tokens.shape[1] > context:  # full: start again from the later half
            tokens = tokens[:, -max(1, context // 2) :]
        new = draw(read(tokens).cpu(), how, generator)
        for sample, first in enumerate(given):
            if place < len(first):
                new[sample] = first[place]
        tokens = torch.cat([tokens, new.to(device)], 1)
        yield new.flatten().tolist()


class Ending:
    """Passes text on until a stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]):
        self.stops, self.held, self.reached = stops, "", False

    def feed(self, text: str, last: bool) -> str:
        text = self.held + text
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.reached = True
            return text[: min(found)]
        self.reached = last
        starts = range(0 if last else len(text))
        cut = next(
            (i for i in starts if any(s.startswith(text[i:]) for s in self.stops)), len(text)
        )
        self.held = text[cut:]
        return text[:cut]


def stream(model: Llama, tokenizer: Tokenizer, how: Sampling) -> Iterator[tuple[int, str]]:
    """Yield (sample, more of its text) until each has met a stop string or its document's end."""
    if not how.max_new_tokens:
        return
    ids, generator = _prompts.encode(tokenizer, how.prompt), _generator(how)
    given: list[list[int]] = [[]] * how.num_samples
    kept = len(ids)
    if how.prompt and (healing := _prompts.heal(model, tokenizer, ids)):
        ids, kept, ways, chances = healing
        choices = draw(chances.expand(how.num_samples, -1), how, generator)
        given = [ways[choice] for choice in choices.flatten().tolist()]
    yield from _stream(model, tokenizer, how, generator, ids[:kept], ids[kept:], given)


def _stream(
    model: Llama,
    tokenizer: Tokenizer,
    how: Sampling,
    generator: torch.Generator,
    prompt: list[int],
    typed: list[int],
    given: list[list[int]],
) -> Iterator[tuple[int, str]]:
    """The tokens `given` to a sample spell those that were `typed` again, and maybe more."""
    seen = prompt if how.prompt or prompt == [tokenizer.bos] else []
    decoders = [tokenizer.decoder(seen) for _ in given]
    repeated = [len("".join(map(tokenizer.decoder(seen), typed)))] * len(given)  # characters
    lengths = [how.max_new_tokens + len(first) - (first != typed) for first in given]
    endings, ends = [Ending(how.stop) for _ in given], ends_of(tokenizer)
    longest = replace(how, max_new_tokens=max(lengths))
    steps = _generate(model, _quickest_way(model), prompt, longest, generator, given)
    for number, tokens in enumerate(steps, 1):
        for sample, token in enumerate(tokens):
            if not endings[sample].reached:
                text = "" if token in ends else decoders[sample](token)
                text, repeated[sample] = (
                    text[repeated[sample] :],
                    max(0, repeated[sample] - len(text)),
                )
                yield sample, endings[sample].feed(text, token in ends or number == lengths[sample])
        if all(ending.reached for ending in endings):
            return


def print_samples(model: Llama, tokenizer: Tokenizer, how: Sampling) -> None:
    """The first sample appears as it is generated, the others after it."""
    texts = [how.prompt] * how.num_samples
    pieces = stream(model, tokenizer, how)
    first = list(islice(pieces, 1))  # so that a note about the model comes before the text
    print(how.prompt, end="", flush=True)
    for sample, text in chain(first, pieces):
        texts[sample] += text
        if sample == 0:
            print(text, end="", flush=True)
    print("", *texts[1:], sep="\n" + "-" * 40 + "\n", flush=True)
