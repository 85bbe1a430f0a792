"""Rows from CSV, TSV, JSON, Parquet and datasets, and the column that holds their text.

CSV and JSON go through the standard library, which leaves every cell as it was written.
"""

import csv
import gc
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from data.messages import UserError

Row = dict[str, Any]
Rows = Generator[Row, None, None]

MAX_ROW = 64 * 2**20  # characters
NO_SEPARATOR = "\x1f"
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def csv_rows(file: TextIO, separators: str, field: str | None) -> Rows:
    def read_line() -> str:
        line = file.readline(MAX_ROW + 1)
        if len(line) > MAX_ROW:
            raise UserError(f"a row has over {MAX_ROW:,} characters; save it as a text file")
        return line

    csv.field_size_limit(MAX_ROW)
    lines = iter(read_line, "")
    head = list(islice(lines, 20))
    start, separator = find_header(head, separators, field or "text")
    # Many TSV files quote nothing. They show it by a cell that goes on after its closing quote.
    unquoted = separators[0] == "\t" and re.search(r'(^|\t)"[^"\t]*"[^"\t\n]', "\t".join(head))
    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        header = [name.strip() for name in next(reader, [])]
        for cells in reader:
            if any(cells[len(header) :]):
                raise UserError(
                    f"line {start + reader.line_num} has {len(cells)} cells but the header has "
                    f"{len(header)}; remove any title above the header, and quote cells that "
                    f"hold {separator!r}"
                )
            yield dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"line {start + reader.line_num} is badly quoted: {error}") from error


def find_header(head: list[str], separators: str, field: str) -> tuple[int, str]:
    """The header's line and separator: the line that names `field`, or else the first."""

    def cells(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator))

    filled = [i for i, line in enumerate(head) if line.strip(separators + ' "\n')]
    if not filled:
        return 0, separators[0]
    for i in filled:
        separator = max(separators, key=lambda s: len(cells(head[i], s)))
        names = cells(head[i], separator)
        if not any(same_name(name, field) for name in names):
            continue
        if all(sum(map(bool, cells(head[j], separator))) < len(names) for j in filled if j < i):
            return i, separator if len(names) > 1 else NO_SEPARATOR
        if not any(NUMBER.fullmatch(name) for name in names):  # a title, or a cell that says "text"
            raise UserError(
                f"line {i + 1} looks like the header; remove the title above it, or name the "
                "real column with --text-field"
            )
    return filled[0], max(separators, key=lambda s: len(cells(head[filled[0]], s)))


def json_rows(file: TextIO) -> Rows:
    """The values of JSON Lines or of a JSON array, read one at a time."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    next_value = re.compile(r"[^\s,\[\]\ufeff]|\Z")
    text, at, number = "", 0, 1
    while True:
        at = next(next_value.finditer(text, at)).start()
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            text, at = text[at:], 0
            more = file.read(max(2**20, len(text))) if len(text) <= MAX_ROW else ""
            if more:
                text += more
                continue
            if not text:
                return
            size = f", or has over {MAX_ROW:,} characters" if len(text) > MAX_ROW else ""
            begins = text[:40].partition("\n")[0]
            raise UserError(f"row {number} is not valid JSON{size}: {begins!r}") from error
        number += 1
        yield value if isinstance(value, dict) else {} if value is None else {"text": value}


def dataset_rows(path: str, **options: Any) -> Rows:
    """Stream the rows that `datasets.load_dataset(path, **options)` names."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # else local loads phone home
    import datasets

    batches = None
    try:
        dataset = datasets.load_dataset(path, streaming=True, **options)
        batches = dataset.with_format("arrow").iter(batch_size=256)
        for batch in batches:
            yield from batch.to_pylist()
    except Exception as error:  # the network, Arrow and the Hub each raise their own kinds
        raise UserError(f"cannot read it as a dataset: {error}") from error
    finally:
        # A Parquet stream that is left early can abort Python at exit unless it is collected.
        if batches is not None:
            batches.close()
            del batches
            gc.collect()


def choose_column(rows: list[Row], field: str | None) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    wanted = field or "text"
    named = [wanted] if wanted in columns else [c for c in columns if same_name(c, wanted)]
    if not named and not field:
        named = columns if len(columns) == 1 else [c for c in columns if holds_text(rows, c)]
    if len(named) != 1:
        listed = ", ".join(map(repr, columns[:30]))
        problem = f"no column is called {field!r}" if field else "cannot tell which column is text"
        raise UserError(f"{problem}; name one of {listed} with --text-field")
    return named[0]


def holds_text(rows: list[Row], column: str) -> bool:
    cells = (row.get(column) for row in rows)
    return any(isinstance(c, str) and c.strip() and not NUMBER.fullmatch(c.strip()) for c in cells)


def column_texts(rows: Iterable[Row], field: str | None) -> Iterator[str]:
    """The text of each row, "" where it is empty or null."""
    rows = iter(rows)
    head = []
    for row in islice(rows, 1000):
        head.append(row)
        if any(same_name(name, field or "text") for name in row):
            break
    column = choose_column(head, field) if any(head) else field or "text"
    for number, row in enumerate(chain(head, rows), 1):
        cell = row.get(column)
        if cell is None:
            cell = next((value for name, value in row.items() if same_name(name, column)), None)
        if not isinstance(cell, str | None):
            raise UserError(
                f"row {number} has a {type(cell).__name__} in column {column!r}, not text; "
                "name another column with --text-field"
            )
        yield cell or ""
