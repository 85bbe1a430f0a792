"""The settings of sampling, and turning a sample's tokens into text that ends where it should."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import torch
import tyro

from data.chat.template import ends_of
from data.messages import UserError
from data.tokenizer import Tokenizer
from legacy import old_names
from runtime.prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    prompt: str = ""
    """The text to continue. Without it, the model starts a document."""
    max_new_tokens: int = 256
    """The most tokens to generate for each sample."""
    temperature: float = 0.8
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int = 0
    """Sample from only this many of the likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Sample from only the likeliest tokens that together reach this probability."""
    num_samples: int = 1
    """Samples, generated as one batch."""
    stop: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """End a sample just before this text, in which \\n is a newline."""
    seed: int | None = None
    """Repeat a sample. Without it, each call gives new text."""
    fast: bool = field(default=True, kw_only=True)
    """--no-fast sends every token through model.py, even while that is unedited."""

    def generator(self) -> torch.Generator:
        generator = torch.Generator()
        return generator.manual_seed(generator.seed() if self.seed is None else self.seed % 2**64)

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


class Continuation:
    """The text that one sample adds to its prompt, as its tokens arrive."""

    def __init__(self, tokenizer: Tokenizer, start: Prompt, how: Sampling):
        settled = start.ids[: len(start.ids) - start.healed]
        # Some tokenizers drop the space before a text's first word, so it matters what is shown.
        self.decode = tokenizer.decoder(settled if how.prompt or settled == [tokenizer.bos] else [])
        # Healed tokens spell the end of the prompt again, and that much of them is not new. The
        # last of them goes on beyond it, and arrives through `add` as the first new token.
        again = "".join(map(self.decode, start.ids[len(settled) : -1]))
        self.skip = start.typed - len(again)
        self.ending, self.end_tokens = Ending(how.stop), ends_of(tokenizer)
        self.tokens_left = how.max_new_tokens

    @property
    def ended(self) -> bool:
        return self.ending.reached or not self.tokens_left

    def add(self, token: int) -> str:
        self.tokens_left -= 1
        text = "" if token in self.end_tokens else self.decode(token)
        text, self.skip = text[self.skip :], max(0, self.skip - len(text))
        return self.ending.feed(text, last=token in self.end_tokens or not self.tokens_left)


__getattr__ = old_names(__name__)
