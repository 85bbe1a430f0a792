"""Around the sampling loop: its settings, a prompt's tokens, and where a sample's text ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
import tyro
from torch import Tensor

from common.messages import UserError
from configs.settings import check_limits, limited
from data.corpus import Corpus
from data.text import MANY_DOCUMENTS, MARKER
from data.tokenizer import Tokenizer
from model import Llama
from runtime.checks import device_of

HEALED_TOKENS = 16  # the most that token healing takes back
HEALING_CONTEXT = 256  # and the most that it reads


@dataclass(frozen=True)
class Sampling:
    prompt: str = ""
    """The text to continue, as the beginning of a line. In bash, $'a\\nb' has a newline."""
    max_new_tokens: int = limited(256, least=0)
    """The most tokens to generate for each sample."""
    temperature: float = limited(0.8, least=0, most=1e30)
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int = limited(0, least=0)
    """Sample from only this many of the likeliest tokens; 0 is all."""
    top_p: float = limited(1.0, above=0, most=1)
    """Sample from only the likeliest tokens that together reach this probability."""
    num_samples: int = limited(1, least=1, most=100_000)
    """Samples, generated as one batch."""
    stop: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """End a sample just before this text, in which \\n is a newline."""
    seed: int | None = limited(None, least=0)
    """Repeat a sample. Without it, each call gives new text."""

    def generator(self) -> torch.Generator:
        generator = torch.Generator()
        return generator.manual_seed(generator.seed() if self.seed is None else self.seed % 2**64)

    def check(self) -> None:
        check_limits(self)
        if not all(self.stop):
            raise UserError("--stop cannot be empty")


class Prompt(NamedTuple):
    ids: list[int]
    healed: int = 0  # how many of them, at the end, token healing has chosen
    typed: int = 0  # how many characters of those were in the prompt already


def choose_start(corpus: Corpus, trained_tokens: int, base: Tokenizer | None) -> None:
    """Record in the tokenizer how this run's prompts should begin.

    A model that has met few beginnings of documents writes noise after the BOS token. Its prompts
    go without one, and an empty prompt becomes a token after which text usually starts afresh.
    """
    tokenizer, text = corpus.tokenizer, corpus.train
    knows_bos = text.text.documents * min(1, trained_tokens / text.count) >= MANY_DOCUMENTS
    if base and (corpus.chats or not knows_bos):  # Fine-tuning has taught it nothing new of this.
        tokenizer.uses_bos, tokenizer.opening = base.uses_bos, base.opening
    elif corpus.chats:  # Other programs would put BOS before a template that does not write it.
        begins = text.read(0, 1)[0] == tokenizer.bos
        tokenizer.uses_bos, tokenizer.opening = bool(begins), None
    elif knows_bos:
        tokenizer.uses_bos, tokenizer.opening = True, None
    else:  # The commonest end of a line, or else of a sentence, or else the commonest token.
        ids, counts = np.unique(text.read(1, min(text.count - 1, 50_000)), return_counts=True)
        common = ids[np.argsort(-counts, kind="stable")].tolist()
        ending = (i for end in "\n." for i in common if tokenizer.decode([i]).endswith(end))
        tokenizer.uses_bos, tokenizer.opening = False, next(ending, common[0])


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A prompt's tokens, after the one that begins a document or a line."""
    prompt = prompt.encode(errors="replace").decode()
    if MARKER in prompt and not tokenizer.is_token(MARKER):
        return _encode_documents(tokenizer, prompt.split(MARKER))
    ids, start = tokenizer.encode(prompt), tokenizer.before_prompts
    if start is not None and not (tokenizer.uses_bos and ids[:1] == [start]):
        return [start, *ids]  # Without a line's end, "3+1=" might be the end of "23+1=".
    if not prompt and tokenizer.opening is not None:
        return [tokenizer.opening]
    return ids or [tokenizer.bos]


def _encode_documents(tokenizer: Tokenizer, documents: list[str]) -> list[int]:
    """As training reads them: the marker is a boundary, and takes the line ends around it."""
    first, *middle, last = documents
    ids = []
    if first.strip():
        ids = encode_prompt(tokenizer, first.rstrip("\n"))
    for text in *(text.strip("\n") for text in middle), last.lstrip("\n"):
        if ids and tokenizer.eos != tokenizer.bos:
            ids.append(tokenizer.eos)
        ids += tokenizer.bos, *map(int, tokenizer.encode_passages([text])[0])
    return ids


def ways_to_begin(model: Llama, tokenizer: Tokenizer, how: Sampling) -> tuple[list[Prompt], Tensor]:
    """The tokens that a sample may begin with, and the log probability of each choice."""
    ids = encode_prompt(tokenizer, how.prompt)
    if how.prompt and how.max_new_tokens and (healing := _heal(model, tokenizer, ids)):
        return healing
    return [Prompt(ids)], torch.zeros(1)


@torch.no_grad()
def _heal(model: Llama, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[Prompt], Tensor] | None:
    """Token healing: a prompt may end inside what the model knows as one token, as "the " does.

    It returns the candidates and the log probability of each, or None if there is nothing to heal.
    The last candidate is the prompt as it is. Each of the others ends in a longer token.
    """
    spellings, context = tokenizer.spellings(), model.config.context
    reach = min(HEALED_TOKENS, context - 1)
    longer, text = {}, ""  # For each count of last tokens, the tokens that spell them and more.
    for back, token in enumerate(ids[::-1][:reach], 1):
        if not spellings[token]:
            break
        text = spellings[token] + text
        if found := [i for i, s in enumerate(spellings) if s.startswith(text) and s != text]:
            longer[back] = found
    if len(ids) in longer:  # Replacing the whole prompt needs a token before it to predict from.
        if tokenizer.opening is None:
            del longer[len(ids)]
        else:
            ids = [tokenizer.opening, *ids]
    if not longer:
        return None
    most, seen = max(longer), ids[-min(HEALING_CONTEXT, context) : -1]
    logits = model(torch.tensor([seen], device=device_of(model)))[0, -most:]
    typed = len("".join(map(tokenizer.decoder(ids[:-most]), ids[-most:])))
    candidates, scores, so_far = [], [], torch.zeros(1)
    for back, row in zip(range(most, 0, -1), logits.float().log_softmax(-1).cpu(), strict=True):
        tokens = longer.get(back, [])
        candidates += [Prompt([*ids[:-back], token], most - back + 1, typed) for token in tokens]
        scores.append(so_far + row[tokens])
        so_far = so_far + row[ids[-back]]
    return [*candidates, Prompt(ids)], torch.cat([*scores, so_far])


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
        possible = (i for i in starts if any(s.startswith(text[i:]) for s in self.stops))
        cut = next(possible, len(text))
        self.held = text[cut:]
        return text[:cut]


class Sample:
    """The text that one sample adds to its prompt, as its tokens arrive."""

    def __init__(self, number: int, tokenizer: Tokenizer, start: Prompt, how: Sampling):
        self.number, self.prompt_ids = number, start.ids
        settled = start.ids[: len(start.ids) - start.healed]
        # Some tokenizers drop the space before a text's first word, so it matters what is shown.
        is_shown = bool(how.prompt) or settled == [tokenizer.bos]
        self.decode = tokenizer.decoder(settled if is_shown else [])
        # Healed tokens spell the end of the prompt again, and that much of them is not new.
        again = "".join(map(self.decode, start.ids[len(settled) : -1]))
        self.skip = start.typed - len(again)
        self.ending, self.end_tokens = Ending(how.stop), tokenizer.ends
        self.tokens_left = how.max_new_tokens
        # The last of them goes on beyond the prompt, so it is the first new token.
        self.first_text = self.add(start.ids[-1]) if start.healed else ""

    @property
    def ended(self) -> bool:
        """Whether it has met a stop string, an end token or `max_new_tokens`."""
        return self.ending.reached or not self.tokens_left

    def add(self, token: int) -> str:
        self.tokens_left -= 1
        text = "" if token in self.end_tokens else self.decode(token)
        text, self.skip = text[self.skip :], max(0, self.skip - len(text))
        return self.ending.feed(text, last=token in self.end_tokens or not self.tokens_left)


def grouped_by_length(samples: list[Sample]) -> list[list[Sample]]:
    """Token healing may give the prompts different lengths, and a batch needs one."""
    lengths = sorted({len(sample.prompt_ids) for sample in samples})
    return [[s for s in samples if len(s.prompt_ids) == length] for length in lengths]
