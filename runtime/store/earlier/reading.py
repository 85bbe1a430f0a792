"""Text as earlier releases read it, for a stored run whose tokens are no longer cached.

Each class undoes what the rules after it changed. Never change what they give.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, TextIO

from common.messages import UserError
from configs.settings import Settings
from data.readers import columns, tables
from data.readers.columns import Row
from data.readers.kinds import ARCHIVES, kind_of
from data.readers.sources import Reader
from data.text import MARKER, Chunk, Source
from runtime.store.earlier import tables as guesses


def reader_of(rules: int, settings: Settings) -> Reader:
    """`rules` is the `reader` of a run's record."""
    kinds = {kind.rules: kind for kind in (Reader, Rules3, Rules2, Rules1)}
    if rules not in kinds:
        raise UserError("this run's text was read by a newer nanoglu; upgrade")
    return kinds[rules](settings)


class Rules3(Reader):
    """Up to 5d23453, which guessed at tables. Each item of a list was a document."""

    rules = 3
    reads_ids = False
    distrusts_val_data = False

    def __init__(self, settings: Settings):
        super().__init__(settings)
        if self.split_on != MARKER:  # It was text like any other.
            del self.cuts[MARKER]
        elif settings.keep_marker:
            self.cuts[MARKER] = MARKER

    def _is_our_page(self, raw: IO[bytes]) -> bool:
        return False

    def _rows(self, file: TextIO, kind: str) -> tables.Rows:
        if kind not in (".csv", ".tsv"):
            return tables.json_rows(file, flatten=self.rules == 1)
        usual, find_header = (
            "," if kind == ".csv" else "\t",
            partial(guesses.header_of, rules=self.rules),
        )
        return tables.csv_rows(file, usual, self.text_field, self._find_separator, find_header)

    def _find_separator(self, head: list[str], usual: str, field: str | None) -> tuple[int, str]:
        if not field or (field.isdecimal() and self.rules > 1):
            field = "text"
        return guesses.find_header(head, usual + ",;\t|", field)

    def _column(self, head: list[Row]) -> str:
        return guesses.choose_column(head, self.text_field, self.rules)

    def _texts(self, row: Row, column: str) -> list[str]:
        return columns.texts_of(row, column, self.may_chat, self.unused, joins=False)

    def _check_column(self, head: list[Row], column: str) -> None:
        """It refused none of what these three refuse."""

    def _check_elsewhere(self, elsewhere: Counter[str], beside: set[str], rows: int) -> None:
        pass

    def check(self, sources: list[Source]) -> None:
        pass


class Rules2(Rules3):
    """893bc88, and 5d23453 for a text without conversations."""

    rules = 2


class Rules1(Rules2):
    """040a7ee, which knew no conversations, archives or notebooks, and no table among code."""

    rules = 1

    def __init__(self, settings: Settings):
        super().__init__(settings)
        self.may_chat = False

    def identity(self, source: Source) -> object:
        return source

    def _is_wanted_file(self, path: Path) -> bool:
        kind, packing = kind_of(path.name)
        is_newer = kind in (*ARCHIVES, ".arrow") or packing not in ("", ".gz")
        return not is_newer and super()._is_wanted_file(path)

    def _read_file(self, name: str, raw: IO[bytes], is_loose: bool) -> Iterator[Chunk]:
        kind, packing = kind_of(name)
        as_named = f"notebook.txt{packing}" if kind == ".ipynb" else name
        return super()._read_file(as_named, raw, is_loose=False)

    def _with_messages(self, rows: tables.Rows) -> Iterator[Row]:
        return rows
