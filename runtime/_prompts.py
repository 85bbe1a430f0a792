"""A prompt as people type it, turned into the tokens that the model has learnt to go on from."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data._layout import RECORD
from data.corpus import Corpus
from data.files import _json_object
from data.messages import UserError
from data.text import MANY_DOCUMENTS
from data.tokenizer import Tokenizer
from model import Llama
from runtime._probes import device_of

REACH = 16  # the most tokens that healing takes back
VIEW = 256  # and the most that it looks at


def learn(corpus: Corpus, trained_tokens: int, base: Tokenizer | None) -> None:
    """Note whether a run meets enough beginnings of documents, or else what it can start from."""
    tokenizer, text = corpus.tokenizer, corpus.train
    begins = text.text.documents * min(1, trained_tokens / text.count) >= MANY_DOCUMENTS
    if base and not (begins and not corpus.chats):
        tokenizer._begins, tokenizer._opening = base._begins, base._opening
    elif begins or corpus.chats:
        tokenizer._begins, tokenizer._opening = True, None
    else:  # the commonest end of a line, or else of a sentence, or else the commonest token
        ids, counts = np.unique(text.read(1, min(text.count - 1, 50_000)), return_counts=True)
        common = ids[np.argsort(-counts, kind="stable")].tolist()
        ending = (i for end in "\n." for i in common if tokenizer.decode([i]).endswith(end))
        tokenizer._begins, tokenizer._opening = False, next(ending, common[0])


def recall(tokenizer: Tokenizer, config: dict[str, Any], run: Path) -> None:
    if isinstance(stored := config.get("nanoglu_prompts"), dict):
        tokenizer._begins, tokenizer._opening = bool(stored.get("begins")), stored.get("opening")
    elif "nanoglu_format_version" in config:  # an older checkpoint, whose run may tell
        with suppress(OSError, UserError, LookupError, TypeError):
            record = _json_object((run / RECORD).read_bytes(), run)
            tokenizer._begins = record["texts"]["training"]["documents"] >= MANY_DOCUMENTS
            tokenizer._opening = None if tokenizer._begins else tokenizer.encode("\n")[-1]


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids = tokenizer.encode(prompt.encode(errors="replace").decode())
    if tokenizer._begins and ids[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *ids]
    if not prompt and tokenizer._opening is not None:
        return [tokenizer._opening]
    return ids or [tokenizer.bos]


@torch.no_grad()
def heal(
    model: Llama, tokenizer: Tokenizer, ids: list[int]
) -> tuple[list[int], int, list[list[int]], Tensor] | None:
    """Token healing: a prompt may end inside what the model knows as one token, as "the " does.

    Gives the ids, how many of them are settled, every way to spell the rest, and each way's log
    chance. One way is the rest as it is; each other ends in a longer token.
    """
    spellings, longer, rest = tokenizer._spellings(), {}, ""
    if not spellings:
        return None
    reach = min(REACH, len(ids), model.config.context - 1)
    for back in range(1, reach + 1):
        if not spellings[ids[-back]]:
            break
        rest = spellings[ids[-back]] + rest
        if found := [i for i, s in enumerate(spellings) if s.startswith(rest) and s != rest]:
            longer[back] = found
    if len(ids) in longer:  # nothing comes before it to predict it from
        if tokenizer._opening is None:
            del longer[len(ids)]
        else:
            ids = [tokenizer._opening, *ids]
    if not longer:
        return None
    most, view = max(longer), ids[-min(VIEW, model.config.context) : -1]
    logits = model(torch.tensor([view], device=device_of(model)))[0, -most:]
    ways, chances, so_far = [], [], torch.zeros(1)
    for back, row in zip(range(most, 0, -1), logits.float().log_softmax(-1).cpu(), strict=True):
        ways += [[*ids[-most:-back], token] for token in longer.get(back, ())]
        chances.append(so_far + row[longer.get(back, [])])
        so_far = so_far + row[ids[-back]]
    return ids, len(ids) - most, [*ways, ids[-most:]], torch.cat([*chances, so_far])
