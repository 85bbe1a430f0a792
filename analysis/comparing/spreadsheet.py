"""results.csv: a row for each variant."""

import csv
import io
from typing import Any

from common.messages import printable


def as_csv(rows: list[dict[str, Any]]) -> bytes:
    """With a byte order mark, without which Excel does not read it as UTF-8."""
    writer = csv.writer(file := io.StringIO())
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return file.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    """A spreadsheet runs text that begins as a formula does, unless a quote stands before it."""
    if not isinstance(value, str):
        return value
    text = printable(" ".join(value.split()))
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
