"""Text as earlier releases read it, for a stored run whose tokens are no longer cached.

Each class undoes what the rules after it changed. Never change what they give.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from common.files import is_ids
from common.messages import UserError
from configs.settings import Settings
from data.chat.conversations import shape_of, with_messages
from data.corpus import Corpus, prepare_with
from data.readers import columns, tables
from data.readers.columns import Row
from data.readers.kinds import ARCHIVES, TABLES, kind_of
from data.readers.separated import Csv
from data.readers.sources import Reader
from data.readers.tokens import open_ids
from data.text import MARKER, Chunk, Source
from data.tokenizer import Tokenizer
from runtime.store.earlier import splitting
from runtime.store.earlier import tables as guesses


def prepare_as_then(rules: int, settings: Settings, tokenizer: Tokenizer | None) -> Corpus:
    if rules == Rules4.rules and any(map(is_ids, settings.data + settings.val_data)):
        return Corpus(**open_ids(settings, tokenizer), rules=rules)
    return prepare_with(
        reader_of(rules, settings), splitting.read_and_split, settings, tokenizer, None
    )


def reader_of(rules: int, settings: Settings) -> Reader:
    """`rules` is the `reader` of a run's record."""
    kinds = {kind.rules: kind for kind in (Reader, Rules4, Rules3, Rules2, Rules1)}
    if rules not in kinds:
        raise UserError("this run's text was read by a newer nanoglu; upgrade")
    return kinds[rules](settings)


class Csv4(Csv):
    def has_quoting(self, head: list[str], separator: str) -> bool:
        # In a TSV's first lines, a cell goes on after a quote: "Hi" I said
        return self.usual != "\t" or not re.search(r'(^|\t)"[^"\t]*"[^"\t\n]', "\t".join(head))

    def names_a_conversation(self, names: list[str]) -> bool:
        return bool(shape_of(dict.fromkeys(names, "")))


class Rules4(Reader):
    """d6c28ad, which trained on test splits, and took a table among other text for plain text."""

    rules = 4
    csv: type[Csv] = Csv4
    head_size = math.inf
    PROJECT_FILE = re.compile(r"(package|composer|manifest|.*config|.*lock)([.-].*)?\.json", re.I)

    def meet(self, tokenizer: Tokenizer) -> None:
        pass

    def _splits(self, paths: list[Any]) -> set[Any]:
        return set()

    def _loose(self, sizes: dict[Any, int]) -> set[Any]:
        """All files, where source code or notes outweigh the tables."""
        usual = {path for path in sizes if self.PROJECT_FILE.fullmatch(path.name)}
        balance = 0
        for path, size in sizes.items():
            if path not in usual and not path.name.lower().startswith(("readme", "licen")):
                balance += -size if kind_of(path.name)[0] in TABLES else size
        return set(sizes) if balance > 0 else usual

    def _with_messages(self, rows: tables.Rows) -> Iterator[Row]:
        return map(with_messages, rows)


class Csv2(Csv4):
    rules = 2

    def find_separator(self, head: list[str]) -> tuple[int, str]:
        field = self.field
        if not field or (field.isdecimal() and self.rules > 1):
            field = "text"
        return guesses.find_header(head, self.usual + ",;\t|", field)

    def find_header(self, rows: list[list[str]]) -> tuple[int, list[str]]:
        return guesses.header_of(rows, self.field, self.rules)


class Csv1(Csv2):
    rules = 1


class Rules3(Rules4):
    """Up to 5d23453, which guessed at tables. Each item of a list was a document."""

    rules = 3
    csv: type[Csv] = Csv2

    def __init__(self, settings: Settings):
        super().__init__(settings)
        if self.split_on != MARKER:  # It was text like any other.
            del self.cuts[MARKER]
        elif settings.keep_marker:
            self.cuts[MARKER] = MARKER

    def _is_our_page(self, raw: IO[bytes]) -> bool:
        return False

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
    csv = Csv1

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

    def _rows(self, file: TextIO, kind: str) -> tables.Rows:
        if kind in (".csv", ".tsv"):
            return super()._rows(file, kind)
        return tables.json_rows(file, flatten=True)

    def _with_messages(self, rows: tables.Rows) -> Iterator[Row]:
        return rows
