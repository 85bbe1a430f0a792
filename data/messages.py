"""How every layer speaks to the user."""

import os
import re
import sys
import time
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Commands show it as one line, with no traceback."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    """Write a line to stderr, above any progress bar, once for the whole job."""
    if is_first_process():
        tqdm.write(_printable(text), file=sys.stderr)


def _printable(text: str) -> str:
    """With control characters spelt out, so that no name can drive the terminal."""
    unsafe = "[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


class _Lines(tqdm):
    """A bar for a log file: a whole line every ten seconds."""

    shown = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self.shown = self.shown or time.monotonic()
        if msg is None and time.monotonic() - self.shown > 10:
            self.shown = time.monotonic()
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass


def progress(label: str, total: int | None, unit: str, **options: Any) -> tqdm:
    options = {"disable": not is_first_process(), "leave": False} | options
    if sys.stderr.isatty():
        return tqdm(desc=label, total=total, unit=unit, dynamic_ncols=True, **options)
    return _Lines(desc=label, total=total, unit=unit, ncols=0, **options)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
