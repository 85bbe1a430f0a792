"""Which parts of some samples stand in the training text."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from common.messages import count, note, wrapped
from data.corpus import Corpus
from data.overlap import WINDOW, scan, shared_bytes
from data.spelling import BLOCK, spelt
from data.text import BOUNDARY
from runtime.generation import Sampling
from runtime.store.checkpoint import Checkpoint
from runtime.store.lineage import corpus_of
from runtime.terminal import RULE

SEARCHED = 128  # blocks of the training text, which are 33M tokens
MARKS = "⟦⟧"


def find_copies(samples: list[str], corpus: Corpus) -> list[NDArray[np.bool_]]:
    """For each byte of each sample, whether it is in a copy: a whole line or document of the
    text, or a passage of WINDOW letters, whatever their case, spacing and punctuation."""
    texts = [sample.encode() for sample in samples]
    wanted = {line.strip() for text in texts for line in text.split(b"\n")} - {b""}
    lines: set[bytes] = set()

    def noting_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
        rest = b""
        for block in chain(blocks, [BOUNDARY]):
            *whole, rest = (rest[:BLOCK] + block).replace(BOUNDARY, b"\n").split(b"\n")
            lines.update(wanted.intersection(map(bytes.strip, whole)))
            yield block

    blocks = noting_lines(spelt(corpus.train, corpus.tokenizer, SEARCHED))
    found, _ = scan(blocks, BOUNDARY.join(texts), sampling=1)
    copies = [shared_bytes(text, found, sampling=1) for text in texts]
    for text, copied in zip(texts, copies, strict=True):
        for line in re.finditer(rb"\S(.*\S)?", text):
            copied[line.start() : line.end()] |= line[0] in lines
    return copies


def describe_copies(samples: list[str], copies: list[NDArray[np.bool_]], corpus: Corpus) -> str:
    text = np.frombuffer("".join(samples).encode(), np.uint8)
    begins_character = text & 0xC0 != 0x80
    is_written = begins_character & (text > ord(" "))
    if not is_written.any():
        return "The samples are empty."
    share = np.concatenate(copies)[is_written].mean()
    part = "a part of " if corpus.train.count > SEARCHED * BLOCK else ""
    return (
        f"{share:.0%} of the characters in {count(len(samples), 'sample')} are copied: they are in "
        f"a whole line of {part}the training text, or in a passage of {WINDOW} of its letters."
    )


def print_copies(pieces: Iterator[tuple[int, str]], how: Sampling, checkpoint: Checkpoint) -> None:
    """sample.py --copies: the samples, with MARKS around what they copy."""
    corpus, samples = corpus_of(checkpoint), [how.prompt] * how.num_samples
    for number, piece in pieces:
        samples[number] += piece
    samples = [sample.encode(errors="replace").decode() for sample in samples]
    copies, marked = find_copies(samples, corpus), []
    for sample, copied in zip(samples, copies, strict=True):
        text = sample.encode()
        edges = [0, *np.flatnonzero(np.diff(copied, prepend=False, append=False)), len(text)]
        parts = [text[start:end].decode() for start, end in pairwise(edges)]
        parts[1::2] = [MARKS[0] + part + MARKS[1] for part in parts[1::2]]
        marked.append("".join(parts))
    print(*marked, sep=RULE, flush=True)
    note(wrapped(describe_copies(samples, copies, corpus)))
