"""Rows from CSV, TSV, JSON, Parquet, Arrow and datasets.

CSV and JSON go through the standard library, which leaves every cell as it was written.
"""

import csv
import gc
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Generator
from itertools import chain, islice
from typing import IO, Any, TextIO

from common.messages import UserError, listed
from data.chat.conversations import Number, shape_of
from data.readers.columns import Row, is_words, same_name
from data.readers.download import Unreachable

Rows = Generator[Row, None, None]
MAX_ROW = 64 * 2**20  # characters


def _find_separator(head: list[str], usual: str, field: str | None) -> tuple[int, str]:
    """The lines to skip, which are none, and the separator: the one that cuts the header, and the
    largest share of the rows, into as many cells."""

    def share_alike(separator: str) -> float:
        rows = [row for row in csv.reader(head, delimiter=separator) if any(row)]
        width, number = (Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
        headers = rows[:1] + [row for row in rows[:9] if all(map(_is_name, map(str.strip, row)))]
        fits = width > 1 and 2 * number >= len(rows) and width in map(len, headers)
        return number / len(rows) if fits else 0

    if same_name(next(filter(str.strip, head), "").strip('"\n'), field or "text"):
        return 0, "\x1f"  # It has one column, so nothing separates.
    return 0, max([usual, *",;\t|"], key=share_alike)


def _is_name(cell: str) -> bool:
    """Up to four words, which are no sentence and begin with no digit."""
    return (
        not cell or len(cell) < 40 and bool(re.fullmatch(r"[^\W\d](\S+ ){,3}\S*(?<![.!?。])", cell))
    )


def _find_header(rows: list[list[str]], field: str | None) -> tuple[int, list[str]]:
    """How many of the first rows are no data, and the columns' names, or else their numbers."""
    rows = [[cell.strip() for cell in row] for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    full = max(filled)
    if full > 2:  # An index column may have no name.
        full -= 1
    first = next(n for n, cells in enumerate(filled) if cells >= full)
    names, below = rows[first], rows[first + 1 :]  # Emptier rows above them are a title.
    numbers = [str(n + 1) for n in range(len(names))]
    for number, row in enumerate(rows):
        if field not in numbers and any(same_name(cell, field or "text") for cell in row):
            if number <= first or max(filled[:number]) < filled[number]:
                return number + 1, row
            if all(map(_is_name, row)):
                raise UserError(f"row {number + 1} looks like the header; remove the title above")
    is_counted = filled[first] > 1 and "".join(names) == "".join(map(str, range(filled[first])))
    under = [
        (name, [c for row in below for c in row[n : n + 1] if c]) for n, name in enumerate(names)
    ]
    heads_numbers = any(
        is_words(n) and cells and not any(map(is_words, cells)) for n, cells in under
    )
    if heads_numbers or is_counted or shape_of(dict.fromkeys(names, "")):  # pandas counts: ",0,1"
        return first + 1, numbers if field in numbers and not is_counted else names
    if field in numbers or not all(_is_name(name) and name not in cells for name, cells in under):
        return 0, numbers
    if field or (" " not in "".join(names) and not all(map(_is_name, chain(*below)))):
        return first + 1, names
    raise UserError(
        "cannot tell whether its first line is a header; if so, name one of "
        f"{listed(map(repr, names))} with --text-field, and if not, give a number, as in "
        f"--text-field {len(names)}"
    )


def csv_rows(
    file: TextIO,
    usual_separator: str,
    field: str | None,
    find_separator: Callable[..., tuple[int, str]] = _find_separator,
    find_header: Callable[..., tuple[int, list[str]]] = _find_header,
) -> Rows:
    def read_line() -> str:
        if len(line := file.readline(MAX_ROW + 1)) > MAX_ROW:
            raise UserError(f"a row has over {MAX_ROW:,} characters; save it as a text file")
        return line

    csv.field_size_limit(MAX_ROW)
    lines = iter(read_line, "")
    head = list(islice(lines, 50))
    try:
        title, separator = find_separator(head, usual_separator, field)
        del head[:title]
        # Many TSV files quote nothing. It shows in a cell that goes on after a quote: "Hi" I said
        bare = usual_separator == "\t" and re.search(r'(^|\t)"[^"\t]*"[^"\t\n]', "\t".join(head))
        quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        reader = csv.reader(chain(head, lines), delimiter=separator, quoting=quoting, strict=True)
        first = list(islice(reader, 20))
        if not first:
            return
        start, header = find_header(first, field)
        for number, cells in enumerate(chain(first[start:], reader), start + 1):
            is_short = not start and len(cells) < len(header) and any(cells)
            if is_short or any(cells[len(header) :]):
                raise UserError(
                    f"row {number} has {len(cells)} cells and others have {len(header)}; remove "
                    f"any title above the header, and quote cells that hold {separator!r}. If "
                    'each line is a text, rename it to .txt and add --split-on "\\n"'
                )
            yield dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"it is badly quoted: {error}") from error


def json_rows(file: TextIO, flatten: bool = False) -> Rows:
    """The values of JSON Lines or of a JSON array, read one at a time."""
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number)
    next_value = re.compile(r"[^\s,\[\]\ufeff]|\Z" if flatten else r"[^\s,\ufeff]|\Z")
    text, at, number, brackets = "", 0, 1, ""
    array = 'is an array; make each row an object, such as {"text": ...} or {"messages": [...]}'
    while True:
        at = next(next_value.finditer(text, at)).start()
        sign = text[at : at + 1]
        if (brackets, sign) == ("[", "]") or (number, brackets, sign) == (1, "", "["):
            brackets, at = brackets + sign, at + 1
            continue
        if sign == "[" or (sign and brackets == "[]"):
            raise UserError(f"row {1 if brackets == '[]' else number} {array}")
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError as error:
            raise UserError(f"row {number} is nested too deep") from error
        except json.JSONDecodeError as error:
            text, at = text[at:], 0
            if len(text) <= MAX_ROW and (more := file.read(max(2**20, len(text)))):
                text += more
                continue
            if not text and brackets == "[":
                raise UserError(f"the array is cut off after row {number - 1}") from error
            if not text:
                return
            size = f"has over {MAX_ROW:,} characters" if len(text) > MAX_ROW else "is cut off"
            begins = text[:40].partition("\n")[0]
            raise UserError(f"row {number} is not valid JSON: {begins!r}, or {size}") from error
        number += 1
        if value is None:
            yield {}
        else:
            yield value if isinstance(value, dict) else {"text": value}


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys differ as JSON text, of the Arrow type arrow.json."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if getattr(kind, "extension_name", ""):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _decoded(inner, kind.field(name).type) for name, inner in value.items()}
    return [_decoded(inner, kind.value_type) for inner in value]


def _rows_of(batch: Any) -> list[Row]:
    kinds = {
        column.name: column.type for column in batch.schema if "arrow.json" in str(column.type)
    }
    return [row | {n: _decoded(row[n], kinds[n]) for n in kinds} for row in batch.to_pylist()]


def arrow_rows(file: IO[bytes], kind: str) -> Rows:
    import pyarrow.parquet

    if kind == ".arrow":
        batches = pyarrow.ipc.open_stream(file)
    else:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(256, use_threads=False)
    for batch in batches:
        yield from _rows_of(batch)


def dataset_rows(path: str, config: str, split: str) -> Rows:
    """A stream from the Hub or a folder. `datasets` itself retries a read that fails."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or a local load phones home.
    import datasets

    first, last, batches = 0, None, None
    if sliced := re.fullmatch(r"(.*)\[(\d*):(\d*)\]", split):  # A stream takes no slice.
        split, first, last = sliced[1], int(sliced[2] or 0), int(sliced[3]) if sliced[3] else None
    try:
        dataset = datasets.load_dataset(path, config or None, split=split, streaming=True)
        batches = dataset.with_format("arrow").iter(batch_size=256)
        yield from islice(chain.from_iterable(map(_rows_of, batches)), first, last)
    except Exception as error:  # The network, Arrow and the Hub each raise their own kinds.
        raise Unreachable(f"cannot read it as a dataset: {error}") from error
    finally:  # Or a Parquet stream that is left early can abort Python at its exit.
        del batches
        gc.collect()
