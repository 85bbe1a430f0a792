"""samples.txt: what the model writes at each evaluation, always from the same seed."""

import re
from pathlib import Path

from data._chat import ends_of
from data._layout import SAMPLES
from data._packing import Packed
from data.corpus import Corpus
from data.messages import _printable
from model import Llama
from runtime import _probes, _prompts
from runtime.generation import Sampling, _generate, _generator

HOW = Sampling(max_new_tokens=32, seed=0)
HEADING = re.compile(r"^--- step (\d{1,18}) ---\n", re.MULTILINE)


def draw(model: Llama, corpus: Corpus) -> str:
    """By the plain forward pass, which for so few tokens costs less than checking a faster way."""
    tokenizer, ends, text = corpus.tokenizer, ends_of(corpus.tokenizer), ""
    prompt = _prompts.encode(tokenizer, "")
    if isinstance(corpus.val, Packed):
        prompt = corpus.val.first_exchange()[0][-64:]
        text = tokenizer.decode(prompt)
    decode = tokenizer.decoder(prompt if prompt == [tokenizer.bos] else [])
    with _probes.probing(model):
        for (token,) in _generate(model, "plain", prompt, HOW, _generator(HOW)):
            if token in ends and corpus.chats:
                break
            text += "\n" if token in ends else decode(token)
    return _printable(text.replace("\t", "    "))


def read(run: Path) -> dict[int, str] | None:
    """The samples by step, or None if the file is the user's own."""
    path = run / SAMPLES
    before, *parts = HEADING.split(path.read_text("utf-8", "replace") if path.exists() else "")
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return None if before else {int(step): text.removesuffix("\n\n") for step, text in pairs}


def entry(step: int, text: str) -> str:
    return f"--- step {step} ---\n{text}\n\n"
