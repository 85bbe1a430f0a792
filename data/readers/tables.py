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

from data.chat.conversations import Number
from data.files import replacing
from data.messages import UserError, digest
from data.readers import download
from data.readers.columns import Row
from data.readers.guesses import find_header, has_header, is_unquoted

Rows = Generator[Row, None, None]

MAX_ROW = 64 * 2**20  # characters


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
    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_unquoted(head, separators) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        first = list(islice(((cells, reader.line_num) for cells in reader), 20))
        header = [name.strip() for name in first[0][0]] if first else []
        filled = [cells for cells, _ in first if any(cells)]
        if headed or not filled or has_header(filled, None if number else field, bool(number)):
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


def _rows_of(batch: Any) -> list[Row]:
    """`datasets` stores objects whose keys differ as JSON text, of the Arrow type arrow.json."""

    def decode(value: Any, kind: Any) -> Any:
        if value is None or "arrow.json" not in str(kind):
            return value
        if getattr(kind, "extension_name", ""):
            return json.loads(value)
        if isinstance(value, dict):
            return {name: decode(inner, kind.field(name).type) for name, inner in value.items()}
        return [decode(inner, kind.value_type) for inner in value]

    rows = batch.to_pylist()
    for column in (column for column in batch.schema if "arrow.json" in str(column.type)):
        for row in rows:
            row[column.name] = decode(row[column.name], column.type)
    return rows


def arrow_rows(file: IO[bytes], kind: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(256, use_threads=False)
        for batch in batches:
            yield from _rows_of(batch)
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
        yield from islice((row for batch in batches for row in _rows_of(batch)), first, last)
    finally:
        batches.close()
        gc.collect()  # else a Parquet stream that is left early can abort Python at exit


def _batches(path: str, options: dict[str, Any], kept: Path | None) -> Generator[Any, None, None]:
    import datasets
    from pyarrow import feather

    stem = digest(f"{path} {options}")
    files: Iterator[Path] = (Path(kept or "", f"{stem}-{n}.arrow") for n in count())
    file, state, pauses = next(files), None, iter(download.PAUSES)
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
                state, pauses = dataset.state_dict(), iter(download.PAUSES)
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
                raise download.Dropped(f"cannot read it as a dataset: {error}") from error
            time.sleep(pause)
