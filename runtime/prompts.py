"""A prompt as people type it, turned into the tokens that the model has learnt to go on from."""

from bisect import bisect_right
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.chat.conversations import Message
from data.chat.template import Chat, template_of
from data.corpus import Corpus
from data.files import json_object
from data.layout import RECORD
from data.messages import UserError
from data.text import MANY_DOCUMENTS
from data.tokenizer import Tokenizer
from model import Llama
from runtime.probes import device_of

HEALED_TOKENS = 16  # the most that token healing takes back
HEALING_CONTEXT = 256  # and the most that it reads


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
    elif knows_bos or corpus.chats:
        tokenizer.uses_bos, tokenizer.opening = True, None
    else:  # The commonest end of a line, or else of a sentence, or else the commonest token.
        ids, counts = np.unique(text.read(1, min(text.count - 1, 50_000)), return_counts=True)
        common = ids[np.argsort(-counts, kind="stable")].tolist()
        ending = (i for end in "\n." for i in common if tokenizer.decode([i]).endswith(end))
        tokenizer.uses_bos, tokenizer.opening = False, next(ending, common[0])


def restore_start(tokenizer: Tokenizer, config: dict[str, Any], run: Path) -> None:
    """Read the choice of `choose_start` from a checkpoint's config.json."""
    if isinstance(stored := config.get("nanoglu_prompts"), dict):
        tokenizer.uses_bos, tokenizer.opening = bool(stored.get("begins")), stored.get("opening")
    elif "nanoglu_format_version" in config:  # an older checkpoint, whose run may tell
        with suppress(OSError, UserError, LookupError, TypeError):
            record = json_object((run / RECORD).read_bytes(), run)
            tokenizer.uses_bos = record["texts"]["training"]["documents"] >= MANY_DOCUMENTS
            tokenizer.opening = None if tokenizer.uses_bos else tokenizer.encode("\n")[-1]


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids = tokenizer.encode(prompt.encode(errors="replace").decode())
    if tokenizer.uses_bos and ids[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *ids]
    if not prompt and tokenizer.opening is not None:
        return [tokenizer.opening]
    return ids or [tokenizer.bos]


def encode_chat(
    tokenizer: Tokenizer, messages: list[Message], context: int, max_new_tokens: int
) -> list[int]:
    """The prompt for the next answer. The oldest turns give way until that has room."""
    if not template_of(tokenizer):
        raise UserError("this model has no chat template; train it on conversations")
    template = Chat(tokenizer)
    system = [message for message in messages[:1] if message["role"] == "system"]
    if not messages[len(system) :]:
        raise UserError("there is no message to answer")
    starts = [n for n, m in enumerate(messages) if n == len(system) or m["role"] == "user"]
    room = context - min(max_new_tokens, context // 4)

    @cache
    def prompt(turns: int) -> list[int]:
        return template.prompt(system + messages[starts[-turns] :])

    # The search doubles and then halves, so its cost follows the context and not the conversation.
    most = 1
    while most < len(starts) and len(prompt(most)) <= room:
        most = min(2 * most, len(starts))
    fitting = bisect_right(range(1, most + 1), room, key=lambda turns: len(prompt(turns)))
    return prompt(max(1, fitting))


def _longer_tokens(spellings: list[str], ids: list[int]) -> dict[int, list[int]]:
    """For each count of last tokens, the single tokens that spell their text and more."""
    longer, text = {}, ""
    for back, token in enumerate(reversed(ids), 1):
        if not spellings[token]:
            break
        text = spellings[token] + text
        if found := [i for i, s in enumerate(spellings) if s.startswith(text) and s != text]:
            longer[back] = found
    return longer


@torch.no_grad()
def heal(model: Llama, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[Prompt], Tensor] | None:
    """Token healing: a prompt may end inside what the model knows as one token, as "the " does.

    It returns the candidates and the log probability of each, or None if there is nothing to heal.
    The last candidate is the prompt as it is. Each of the others ends in a longer token.
    """
    spellings, context = tokenizer.spellings(), model.config.context
    reach = min(HEALED_TOKENS, context - 1)
    longer = _longer_tokens(spellings, ids[-reach:]) if spellings and reach else {}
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
