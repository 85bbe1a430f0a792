"""Prompts from a terminal or a pipe, and samples printed as they are generated."""

import io
import sys
from collections.abc import Iterator
from itertools import chain, islice

from common.messages import note
from runtime.generation import Sampling

RULE = "\n" + "-" * 40 + "\n"  # between two samples


def typed_lines(first: str) -> Iterator[str]:
    """`first` unless it is empty, and then the lines of a terminal or a pipe."""
    if sys.stdin.isatty():
        note("Type a line at a time. Ctrl-C ends it.")
    if first:
        yield first
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def print_samples(pieces: Iterator[tuple[int, str]], how: Sampling) -> None:
    """The first sample appears as it is generated, the others after it."""
    texts = [how.prompt] * how.num_samples
    first = list(islice(pieces, 2))  # So that a note about the model comes before the text.
    print(how.prompt, end="", flush=True)
    for number, text in chain(first, pieces):
        texts[number] += text
        if number == 0:
            print(text, end="", flush=True)
    print("", *texts[1:], sep=RULE, flush=True)
