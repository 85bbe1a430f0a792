"""How the releases up to 5d23453 found a table's header and its text. Never change these rules.

Only their runs come here, when the tokens are no longer cached and the same text is needed.
In the examples, a slash separates the lines of a file.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from common.messages import UserError
from data.chat.conversations import is_turns, shape_of
from data.readers.columns import Row, same_name

NO_SEPARATOR = "\x1f"
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)  # 12, -3.5, 1e9
_DATE_WORD = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_NOT_PROSE = re.compile(
    rf"(?=.*\d)([\d\W_tz]|{_DATE_WORD}|[ap]m|utc|gmt){{1,40}}"  # 42, 3 May 2024, 9:30 pm
    r"|(?=.*\d)[\w.:+/=@#-]+"  # an id, such as a1b2-c3
    r"|\w+://\S+|true|false",
    re.IGNORECASE | re.ASCII,
)
_OTHER_HEADING = re.compile(  # user_id, labels, created_at
    r"(.*[_ .-])?(id|uid|uuid|key|hash|index|label|tag|class|category|sentiment|lang|language|split"
    r"|role|date|time|timestamp|created|updated|at|url|version)s?",
    re.IGNORECASE,
)
_TEXT_HEADING = re.compile(  # body, review_text, names
    r"(\w+[_ ])?(text|name|word|title|body|content|sentence|review|comment|message|description)s?",
    re.IGNORECASE,
)
# It is 40 characters long, or ends as a sentence does, or has five words.
_SENTENCE = re.compile(r".{40}|.*[.!?\"。]$|(\S+ ){4}", re.DOTALL)


def _is_value(cell: str) -> bool:
    """Whether a cell is a number, a date, an id or a link, and not prose."""
    cell = cell.strip()
    return len(cell) < 300 and cell.isascii() and bool(_NOT_PROSE.fullmatch(cell))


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
        # Lines with fewer cells above it are a title: "My posts / id,text / 1,Hello".
        if all(sum(map(bool, cells(head[j], separator))) < len(names) for j in filled if j < i):
            return i, separator if len(names) > 1 else NO_SEPARATOR
    # A first line that is a sentence may hold a ; or | that no other line has.
    usual = [s for s in separators[1:] if 2 * sum(s in head[i] for i in filled) > len(filled)]
    return filled[0], max([separators[0], *usual], key=lambda s: len(cells(head[filled[0]], s)))


def has_header(rows: list[list[str]], field: str | None, numbered: bool) -> bool:
    """Whether the first row names the columns. The first rule that applies decides."""
    first, *rest = rows
    names = [cell.strip() for cell in first]
    # It names the column that we look for, or those of a conversation: "question,answer".
    if any(same_name(n, field or "text") for n in names) or shape_of(dict.fromkeys(names, "")):
        return True
    # It numbers the columns, as pandas does when they have no names: ",0,1".
    if [n for n in names if n] == [str(n) for n in range(sum(map(bool, names)))]:
        return True
    # A later row is longer: "My posts / 1,Hello". The reader then refuses it as a title.
    if any(any(row[len(first) :]) for row in rest):
        return True
    below = [
        [row[i].strip() for row in rest if row[i:] and row[i].strip()] for i in range(len(names))
    ]
    columns = [(name, cells) for name, cells in zip(names, below, strict=True) if name and cells]
    # A word stands above nothing but values: "score / 4 / 5".
    if any(all(map(_is_value, cells)) and not _is_value(name) for name, cells in columns):
        return True
    # It looks like data: a sentence, a cell that comes again ("spam / ham / spam"), or "1 / 2".
    if any(
        _SENTENCE.match(name) or name in cells or (_is_value(name) and _is_value(cells[0]))
        for name, cells in columns
    ):
        return False
    # It has a usual heading: "body", "label".
    if any(_TEXT_HEADING.fullmatch(name) or _OTHER_HEADING.fullmatch(name) for name in names):
        return True
    # An identifier stands above nothing but phrases: "lyric_line / so it goes / on and on".
    if any(re.fullmatch(r"[a-z_]+", n) and all(" " in c for c in cells) for n, cells in columns):
        return True
    if numbered:
        return False
    raise UserError("cannot tell whether its first line is a header")


def may_be_text(path: str, values: list[Any]) -> bool:
    """Whether a column is a candidate for the text. A lone candidate is taken without asking."""
    if not all(isinstance(value, str) for value in values):
        return True  # It holds conversations.
    cells = list(islice(filter(str.strip, values), 1000))
    # At least half are values: "2024-05-01 / 2024-05-02".
    mostly_values = 2 * sum(map(_is_value, cells)) >= len(cells)
    # All are a word or two, and they repeat: "spam / ham / spam / ham".
    short = all(len(cell) < 25 and len(cell.split()) < 3 for cell in cells)
    labels = short and 2 * len(set(cells)) <= len(cells)
    # Its heading says that it is something else, and its cells are short: "category / Home news".
    named = _OTHER_HEADING.fullmatch(path) and sum(map(len, cells)) < 50 * len(cells)
    return not (mostly_values or labels or named)


def header_of(rows: list[list[str]], field: str | None, rules: int) -> tuple[int, list[str]]:
    names, filled = [name.strip() for name in rows[0]], [row for row in rows if any(row)]
    number = int(field) if field and field.isdecimal() and rules > 1 else 0
    if rules > 1 and filled and not has_header(filled, None if number else field, bool(number)):
        return 0, [str(n + 1) for n in range(len(names))]
    if 0 < number <= len(names) and field not in names:
        names[number - 1] = str(field)
    return 1, names


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every string and conversation in a value, with its dotted path."""
    if isinstance(value, str) or is_turns(value) or (isinstance(value, dict) and shape_of(value)):
        yield path, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)


def choose_column(rows: list[Row], field: str | None, rules: int) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    named = [name for name in columns if same_name(name, field or "text")]
    cells = (
        (name, cell.strip()) for row in rows for name, cell in row.items() if isinstance(cell, str)
    )
    worded = named or list({name for name, cell in cells if cell and not NUMBER.fullmatch(cell)})
    if rules == 1 and not field and len(worded) == 1:
        return worded[0]
    found = defaultdict(list)
    for path, leaf in (pair for row in rows for name in row for pair in _leaves(row[name], name)):
        found[path].append(leaf)
    texts = [path for path, values in found.items() if may_be_text(path, values)]
    if field and (named or any(path.casefold().startswith(field.casefold()) for path in found)):
        return field
    if named and not isinstance(rows[0].get(named[0]), dict):
        if rows[1:] or not any(len(found[path]) >= 10 for path in texts if "." in path):
            return "text"
    elif not field and not named and any(map(shape_of, rows)):
        return ""
    elif not field and len(texts) == 1:
        return texts[0]
    raise UserError("cannot tell which column is text")
