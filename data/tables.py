"""Rows from CSV, TSV, JSON, Parquet, Arrow and datasets.

CSV and JSON go through the standard library, which leaves every cell as it was written.
"""

import csv
import gc
import json
import os
import re
import time
from collections.abc import Generator, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any, TextIO

from data import _download
from data._columns import (  # noqa: F401 (these can be imported from here too)
    NOT_TEXT,
    NUMBER,
    Row,
    choose_column,
    column_texts,
    holds_text,
    is_code,
    same_name,
)
from data._conversations import shape_of
from data.files import replacing
from data.messages import UserError

Rows = Generator[Row, None, None]

MAX_ROW = 64 * 2**20  # characters
NO_SEPARATOR = "\x1f"
_HEADING = re.compile(
    r"(\w+[_ ])?(text|name|word|title|body|content|sentence|review|comment|message|description)s?",
    re.IGNORECASE,
)


def csv_rows(file: TextIO, separators: str, field: str | None, headed: bool = False) -> Rows:
    """Unless it is known to be `headed`, the columns of a file may be just "1", "2" and so on."""

    def read_line() -> str:
        line = file.readline(MAX_ROW + 1)
        if len(line) > MAX_ROW:
            raise UserError(f"a row has over {MAX_ROW:,} characters; save it as a text file")
        return line

    csv.field_size_limit(MAX_ROW)
    lines = iter(read_line, "")
    head = list(islice(lines, 20))
    number = int(field) if field and field.isdecimal() and not headed else 0
    start, separator = find_header(head, separators, "text" if number else field or "text")
    # Many TSV files quote nothing. They show it by a cell that goes on after its closing quote.
    unquoted = separators[0] == "\t" and re.search(r'(^|\t)"[^"\t]*"[^"\t\n]', "\t".join(head))
    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        first = list(islice(((cells, reader.line_num) for cells in reader), 20))
        header = [name.strip() for name in first[0][0]] if first else []
        filled = [cells for cells, _ in first if any(cells)]
        if headed or not filled or _has_header(filled, None if number else field, bool(number)):
            del first[:1]
            if 0 < number <= len(header) and field not in header:
                header[number - 1] = str(field)
            least = 0
        else:
            header, least = [str(n + 1) for n in range(len(header))], len(header)
        for cells, line in chain(first, ((cells, reader.line_num) for cells in reader)):
            if any(cells[len(header) :]) or (len(cells) < least and any(cells)):
                raise UserError(
                    f"line {start + line} has {len(cells)} cells but the first has {len(header)}; "
                    f"remove any title above the header, and quote cells that hold {separator!r}. "
                    'If each line is a text, rename it to .txt and add --split-on "\\n"'
                )
            yield dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"line {start + reader.line_num} is badly quoted: {error}") from error


def _has_header(rows: list[list[str]], field: str | None, numbered: bool) -> bool:
    first, *rest = rows
    names = [cell.strip() for cell in first]
    if any(same_name(n, field or "text") for n in names) or shape_of(dict.fromkeys(names, "")):
        return True
    if [n for n in names if n] == [str(n) for n in range(sum(map(bool, names)))]:  # pandas' own
        return True
    if any(any(row[len(first) :]) for row in rest):  # a title, as the message will say
        return True
    below = [
        [row[i].strip() for row in rest if row[i:] and row[i].strip()] for i in range(len(names))
    ]
    columns = [(name, cells) for name, cells in zip(names, below, strict=True) if name and cells]
    if any(all(map(is_code, cells)) and not is_code(name) for name, cells in columns):
        return True
    sentence = re.compile(r".{40}|.*[.!?\"。]$|(\S+ ){4}", re.DOTALL)
    if any(
        sentence.match(n) or n in cells or (is_code(n) and is_code(cells[0]))
        for n, cells in columns
    ):
        return False
    if any(_HEADING.fullmatch(name) or NOT_TEXT.fullmatch(name) for name in names):
        return True
    if any(re.fullmatch(r"[a-z_]+", n) and all(" " in c for c in cells) for n, cells in columns):
        return True
    if numbered:
        return False
    raise UserError(
        f"cannot tell whether its first line is a header; if so, name a column, as in --text-field "
        f'"{names[-1]}", and if not, give its number, as in --text-field {len(names)}'
    )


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
    # A first line that is a sentence may hold a ; or | that no other line has.
    usual = [s for s in separators[1:] if 2 * sum(s in head[i] for i in filled) > len(filled)]
    return filled[0], max([separators[0], *usual], key=lambda s: len(cells(head[filled[0]], s)))


def json_rows(file: TextIO, flatten: bool = False) -> Rows:
    """The values of JSON Lines or of a JSON array, read one at a time."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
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
            more = file.read(max(2**20, len(text))) if len(text) <= MAX_ROW else ""
            if more:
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
        yield value if isinstance(value, dict) else {} if value is None else {"text": value}


def _arrow_rows(file: IO[bytes], kind: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(256, use_threads=False)
        for batch in batches:
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read it as a table: {error}") from error


def dataset_rows(path: str, kept: Path | None = None, **options: Any) -> Rows:
    """Stream the rows that `datasets.load_dataset(path, **options)` names. What arrives is
    `kept` in a folder, from which a later call goes on."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # else local loads phone home
    first, last = 0, None
    if sliced := re.fullmatch(r"(.*)\[(\d*):(\d*)\]", options.get("split", "")):
        options["split"], first = sliced[1], int(sliced[2] or 0)  # streams take no slices
        last = int(sliced[3]) if sliced[3] else None
    batches = _batches(path, options, kept)
    try:
        yield from islice((row for batch in batches for row in batch.to_pylist()), first, last)
    finally:
        batches.close()
        gc.collect()  # else a Parquet stream that is left early can abort Python at exit


def _batches(path: str, options: dict[str, Any], kept: Path | None) -> Generator[Any, None, None]:
    import datasets
    from pyarrow import feather

    stem = _download.digest(f"{path} {options}")
    files: Iterator[Path] = (Path(kept or "", f"{stem}-{n}.arrow") for n in count())
    file, state, pauses = next(files), None, iter(_download.PAUSES)
    while kept and file.exists():
        batch = feather.read_table(file, memory_map=False)
        file, state = next(files), json.loads(batch.schema.metadata[b"state"])
        yield batch
    while True:
        try:
            dataset = datasets.load_dataset(path, streaming=True, **options).with_format("arrow")
            if state:
                dataset.load_state_dict(state)
            for batch in dataset.iter(batch_size=256):
                state, pauses = dataset.state_dict(), iter(_download.PAUSES)
                if kept:
                    kept.mkdir(exist_ok=True)
                    marked = batch.replace_schema_metadata({"state": json.dumps(state)})
                    with replacing(file) as partial:
                        feather.write_feather(marked, partial)
                    file = next(files)
                yield batch
            return
        except Exception as error:  # the network, Arrow and the Hub each raise their own kinds
            if not (kept and state) or (pause := next(pauses, None)) is None:
                raise _download.Dropped(f"cannot read it as a dataset: {error}") from error
            time.sleep(pause)
