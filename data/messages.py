"""How every layer speaks to the user."""

import functools
import hashlib
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# A URL's secrets are its password, and each parameter whose name has one of these words.
_SECRET_WORD = (
    r"(?:token|key|secret|jwt|sig(?:nature)?|(?<![a-z])sign|pass(?:word|wd|phrase)?"
    r"|auth(?:orization|entication)?|cred(?:ential)?)(?:s|id|code)?(?-i:(?![a-z]))"
)
SECRET = re.compile(
    rf"([?&][\w.-]*{_SECRET_WORD}[\w.-]*=|(?<=://)[^/:@]*:(?=[^/]*@))(?!HIDDEN-)([^&#@]+)",
    re.IGNORECASE,
)


class UserError(Exception):
    """A fault that the user can mend. Commands show it as one line, with no traceback."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    """Write a line to stderr, above any progress bar, once for the whole job."""
    if is_first_process():
        with _surviving_closed_stderr():
            tqdm.write(printable(text), file=sys.stderr)


note_once = functools.cache(note)


@contextmanager
def _surviving_closed_stderr() -> Iterator[None]:
    """Ctrl-C also ends the `tee` in `train.py 2>&1 | tee log`, and the run has yet to save."""
    try:
        yield
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def printable(text: str) -> str:
    """With control characters spelt out, so that no name can drive the terminal."""
    unsafe = "[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def hide_secrets(name: str) -> str:
    """A source's name as it is stored and shown. Digests keep different URLs apart."""
    if "://" not in name:
        return name
    return SECRET.sub(lambda found: f"{found[1]}HIDDEN-{digest(found[2])[:6]}", name)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class _Lines(tqdm):
    """A bar for a log file: a whole line every ten seconds."""

    shown = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self.shown = self.shown or time.monotonic()
        if msg is None and time.monotonic() - self.shown > 10:
            self.shown = time.monotonic()
            with _surviving_closed_stderr():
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
