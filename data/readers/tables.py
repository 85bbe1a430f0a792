"""Rows from JSON, Parquet, Arrow and datasets.

JSON goes through the standard library, which leaves every value as it was written.
"""

import gc
import json
import os
import re
from collections.abc import Generator
from contextlib import closing
from itertools import chain, islice
from typing import IO, Any, TextIO

from common.messages import UserError
from data.chat.conversations import Number
from data.readers.columns import Row
from data.readers.download import Unreachable
from data.readers.patience import BUSY, MANY, Patience

Rows = Generator[Row, None, None]
MAX_ROW = 64 * 2**20  # characters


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
    """A stream from the Hub or a folder."""
    first, last = 0, None
    if sliced := re.fullmatch(r"(.*)\[(\d*):(\d*)\]", split):  # A stream takes no slice.
        split, first, last = sliced[1], int(sliced[2] or 0), int(sliced[3]) if sliced[3] else None
    with closing(_batches(path, config, split)) as batches:
        yield from islice(chain.from_iterable(batches), first, last)


def _batches(path: str, config: str, split: str) -> Generator[list[Row], None, None]:
    """`datasets` retries a cut connection for a while, but not 502 or 503. This goes on from the
    row that it had reached."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or a local load phones home.
    import datasets

    dataset, state, rows, patience = None, None, 0, Patience(path)
    while True:
        batches = None
        try:
            if dataset is None:  # It is loaded once, so that every row is of the same commit.
                dataset = datasets.load_dataset(path, config or None, split=split, streaming=True)
            stream = dataset.with_format("arrow")
            if state:
                stream.load_state_dict(state)
            batches = stream.iter(batch_size=256)
            for batch in batches:
                state, rows = stream.state_dict(), rows + len(batch)
                yield _rows_of(batch)
            return
        except Exception as error:  # The network, Arrow and the Hub each raise their own kinds.
            problem = _passing_problem(error, is_under_way=rows > 0)
            if not (problem and patience.wait(problem, rows, MANY)):
                raise Unreachable(f"cannot read it as a dataset: {error}") from error
        finally:  # Or a Parquet stream that is left early can abort Python at its exit.
            del batches
            gc.collect()


def _passing_problem(error: BaseException | None, is_under_way: bool) -> str:
    """What went wrong, if waiting may mend it. With no network from the start, it will not."""
    while error:
        if (status := getattr(getattr(error, "response", None), "status_code", None)) in BUSY:
            return f"HTTP Error {status}"
        if is_under_way and isinstance(error, ConnectionError | TimeoutError):
            return "the connection failed"
        error = error.__cause__ or error.__context__
    return ""
