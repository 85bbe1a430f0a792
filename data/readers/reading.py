"""One pass over the sources: how to read them, and what to tell the user afterwards."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from data.messages import count, few


@dataclass
class Reading:
    split_on: str = ""
    old: bool = False  # as for a run of the first release, which must get its own text again
    downloads: Path | None = None  # where a download waits for the next try

    name: str = ""  # of the file in hand
    shapes: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason
    replaced: int = 0
    unused: Counter[str] = field(default_factory=Counter)  # what conversations' rows also held
    # How many messages have each role, as "role", and each further key, as "role\\0key".
    messages: Counter[str] = field(default_factory=Counter)

    def chose(self, shape: str) -> None:
        self.shapes.setdefault(shape, []).append(self.name)

    def take_notes(self) -> list[str]:
        """What has come up since the last call."""
        notes = [f"left out {few(names)}: {reason}" for reason, names in self.left_out.items()]
        if self.replaced:
            notes.append(f"replaced {count(self.replaced, 'lone surrogate')} by U+FFFD")
        notes += describe_unused(self.unused)
        self.unused.clear()
        self.left_out.clear()
        self.replaced = 0
        return notes


def describe_unused(unused: dict[str, int]) -> list[str]:
    counted = [f"{what} ({count(times, 'time')})" for what, times in unused.items()]
    return [f"not trained on: {few(counted, 30)}"] if unused else []


def split_at(marker: str, blocks: Iterable[str]) -> Iterable[tuple[bool, str]]:
    """(whether it starts a document, some text), without the markers and the newlines by them."""
    rest, starts, kept = "", True, 2**16 + len(marker)

    def ending(text: str) -> Iterable[tuple[bool, str]]:
        text = text.strip("\n") if starts else text.rstrip("\n")
        return [(starts, text)] if (text.strip() if starts else text) else []

    for block in blocks:
        *ended, rest = (rest + block).split(marker)
        for text in ended:
            yield from ending(text)
            starts = True
        if len(rest) > 2 * kept:  # a long document goes on, but a marker may have begun
            if text := rest[:-kept].lstrip("\n" if starts else ""):
                yield starts, text
                starts = False
            rest = rest[-kept:]
    yield from ending(rest)
