"""Rows from CSV and TSV. The standard library reads them, and leaves each cell as it stands."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

from common.messages import UserError, listed
from data.chat.conversations import renamed, shape_of
from data.readers import tables
from data.readers.columns import is_words, same_name


@dataclass
class Csv:
    file: TextIO
    usual: str  # the separator that its name suggests
    field: str | None

    def lines(self) -> Iterator[str]:
        while line := self.file.readline(tables.MAX_ROW + 1):
            if len(line) > tables.MAX_ROW:
                raise UserError(
                    f"a row has over {tables.MAX_ROW:,} characters; save it as a text file"
                )
            yield line

    def rows(self) -> tables.Rows:
        csv.field_size_limit(tables.MAX_ROW)
        head, reader = list(islice(self.lines(), 50)), None
        try:
            title, separator = self.find_separator(head)
            del head[:title]
            quoting: Any = (
                csv.QUOTE_MINIMAL if self.has_quoting(head, separator) else csv.QUOTE_NONE
            )
            lines = chain(head, self.lines())
            reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True)
            first = list(islice(reader, 20))
            if not first:
                return
            start, header = self.find_header(first)
            for number, cells in enumerate(chain(first[start:], reader), start + 1):
                is_short = not start and len(cells) < len(header) and any(cells)
                if is_short or any(cells[len(header) :]):
                    raise UserError(
                        f"row {number} has {len(cells)} cells and others have {len(header)}; "
                        f"remove any title above the header, and quote cells that hold "
                        f"{separator!r}. If each line is a text, rename it to .txt and add "
                        '--split-on "\\n"'
                    )
                yield dict(zip(header, cells, strict=False))
        except csv.Error as error:
            where = f"at line {reader.line_num:,}" if reader else "near its start"
            raise UserError(
                f"it is badly quoted {where} ({error}); inside a quoted cell, a quote is doubled"
            ) from error

    def has_quoting(self, head: list[str], separator: str) -> bool:
        """Many TSV files quote nothing, and may still have a cell that begins with a quote.

        Read as if it quoted, such a file is faulty, or has a cell that swallows whole rows.
        """
        if "\t" not in (self.usual, separator):
            return True
        start, size = self.file.tell(), 0
        try:
            for cells in csv.reader(chain(head, self.lines()), delimiter=separator, strict=True):
                lines = separator.join(cells).split("\n")
                widths = {line.count(separator) + 1 for line in lines if line}
                if len(lines) > 1 and len(cells) > 1 and widths == {len(cells)}:
                    return False
                size += sum(map(len, lines))
                if size > tables.MAX_ROW:  # So much must do, or a small --max-bytes would be slow.
                    break
        except csv.Error:
            return False
        finally:
            self.file.seek(start)
        return True

    def names_a_conversation(self, names: list[str]) -> bool:
        return bool(shape_of(renamed(dict.fromkeys(names, ""))))

    def find_separator(self, head: list[str]) -> tuple[int, str]:
        """The lines to skip, which are none, and the separator: the one that cuts the header, and
        the largest share of the rows, into as many cells."""

        def share_alike(separator: str) -> float:
            rows = [row for row in csv.reader(head, delimiter=separator) if any(row)]
            width, number = (Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
            headers = rows[:1] + [
                row for row in rows[:9] if all(map(_is_name, map(str.strip, row)))
            ]
            fits = width > 1 and 2 * number >= len(rows) and width in map(len, headers)
            return number / len(rows) if fits else 0

        if same_name(next(filter(str.strip, head), "").strip('"\n'), self.field or "text"):
            return 0, "\x1f"  # It has one column, so nothing separates.
        return 0, max([self.usual, *",;\t|"], key=share_alike)

    def find_header(self, rows: list[list[str]]) -> tuple[int, list[str]]:
        """How many of the first rows are no data, and the columns' names, or else their numbers."""
        rows, field = [[cell.strip() for cell in row] for row in rows], self.field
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
                    raise UserError(
                        f"row {number + 1} looks like the header; remove the title above"
                    )
        is_counted = filled[first] > 1 and "".join(names) == "".join(map(str, range(filled[first])))
        under = [
            (name, [c for row in below for c in row[n : n + 1] if c])
            for n, name in enumerate(names)
        ]
        heads_numbers = any(
            is_words(n) and cells and not any(map(is_words, cells)) for n, cells in under
        )
        if heads_numbers or is_counted or self.names_a_conversation(names):  # pandas counts: ",0,1"
            return first + 1, numbers if field in numbers and not is_counted else names
        if field in numbers or not all(
            _is_name(name) and name not in cells for name, cells in under
        ):
            return 0, numbers
        if field or (" " not in "".join(names) and not all(map(_is_name, chain(*below)))):
            return first + 1, names
        raise UserError(
            "cannot tell whether its first line is a header; if so, name one of "
            f"{listed(map(repr, names))} with --text-field, and if not, give a number, as in "
            f"--text-field {len(names)}"
        )


def _is_name(cell: str) -> bool:
    """Up to four words, which are no sentence and begin with no digit."""
    return (
        not cell or len(cell) < 40 and bool(re.fullmatch(r"[^\W\d](\S+ ){,3}\S*(?<![.!?。])", cell))
    )
