"""How every layer speaks to the user."""

import os
import sys
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Commands show it as one line, with no traceback."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    """Write a line to stderr, above any progress bar, once for the whole job."""
    if is_first_process():
        tqdm.write(text, file=sys.stderr)


def progress(label: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """A bar that redraws seldom when stderr is a log file."""
    interval = 0.1 if sys.stderr.isatty() else 10
    options = {"mininterval": interval, "disable": not is_first_process(), "leave": False} | options
    return tqdm(desc=label, total=total, unit=unit, dynamic_ncols=True, **options)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
