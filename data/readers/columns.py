"""Which part of a table's rows is the text. Nothing is chosen while there is doubt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from data.chat.conversations import (
    Conversation,
    conversation,
    decoded,
    is_turns,
    messages_of,
    shape_of,
)
from data.messages import UserError
from data.readers.guesses import first_release_column, may_be_text, same_name, wraps_records
from data.readers.reading import Reading

Row = dict[str, Any]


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


def choose_column(rows: list[Row], field: str | None) -> str:
    """A dotted path, or "" where the rows are conversations."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    wanted = field or "text"
    named = [wanted] if wanted in columns else [c for c in columns if same_name(c, wanted)]
    if named and (field or len(rows) > 1) and not isinstance(rows[0].get(named[0]), dict):
        return named[0]
    if field and any(cell is not None for row in rows for cell in _at(row, field)):
        return field
    if not field and not named and any(map(shape_of, rows)):
        return ""
    found = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            for path, leaf in _leaves(value, name):
                found[path].append(leaf)
    texts = [path for path, values in found.items() if may_be_text(path, values)]
    if named and not isinstance(rows[0][named[0]], dict):  # a lone row, unless it wraps the records
        if not wraps_records({path: found[path] for path in texts}):
            return named[0]
    elif len(texts) == 1 and not field:
        return texts[0]

    def offer(path: str) -> str:
        numbered = path.isdigit() and path in found
        return f"{path} ({str(found[path][0])[:30]!r})" if numbered else repr(path)

    listed = ", ".join(map(offer, (texts or list(found) or columns)[:30]))
    problem = f"no column is called {field!r}" if field else "cannot tell which column is text"
    if len(rows) == 1 and all(isinstance(c, dict) and "0" in c for c in rows[0].values()):
        raise UserError(
            'it has an object for each column; in pandas, use to_json(orient="records")'
        )
    if columns[0] == "1":
        raise UserError(
            f"{problem}; it has no header, so give a number, as in "
            f"--text-field {(texts or columns)[-1]}: {listed}"
        )
    raise UserError(f"{problem}; name one of {listed} with --text-field")


def is_table(rows: Iterable[Row], field: str | None) -> bool:
    """Whether the first rows of a file among source code or notes clearly are documents."""
    try:
        head = list(rows)
        column = choose_column(head, field) if any(head) else None
    except (UserError, RecursionError):
        return False
    return column is not None and (bool(field) or len(head) > 1 or column.lower() in ("", "text"))


def _at(value: Any, path: str) -> Iterator[Any]:
    """What a dotted path leads to. Lists on the way give their items."""
    if isinstance(value, list):
        for item in value:
            yield from _at(item, path)
    elif isinstance(value, dict):
        if value.get(path) is not None:
            yield value[path]
            return
        for name, inner in value.items():
            if same_name(name, path):
                yield inner
            elif path.casefold().startswith(f"{name.casefold()}."):
                yield from _at(inner, path[len(name) + 1 :])


def _documents(value: Any, column: str, reading: Reading) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_turns(value) or (isinstance(value, dict) and shape_of(value)):
        document = conversation(value, reading.unused)
        for message in messages_of(document):
            keys = message.keys() - {
                "role",
                "content",
                "weight" if message.get("weight") == 0 else "",
            }
            reading.messages.update([message["role"], *(f"{message['role']}\0{k}" for k in keys)])
        yield document
    elif isinstance(value, list):
        for item in value:
            yield from _documents(item, column, reading)
    elif value is not None and column:
        inner = next(_leaves(value, column), None)
        advice = f"such as {inner[0]!r}" if inner else "that is"
        raise UserError(
            f"has a {type(value).__name__} in column {column!r}, not text; "
            f"give --text-field one {advice}"
        )


def _with_messages_decoded(row: Row) -> Row:
    found = {name: decoded(value) for name, value in row.items() if isinstance(value, str | list)}
    return row | {name: value for name, value in found.items() if is_turns(value)}


def column_texts(
    rows: Iterable[Row], field: str | None, reading: Reading | None = None
) -> Iterator[str]:
    """The documents of each row, "" where it is empty or null."""
    rows, reading = iter(rows), reading or Reading()
    rows = rows if reading.old else map(_with_messages_decoded, rows)
    head = list(islice(rows, 2))
    if not any(same_name(name, field or "text") for row in head for name in row):
        head += islice(rows, 998)
    number, column = 1, field or "text"
    try:
        if any(head):
            column = first_release_column(head) if reading.old and not field else ""
            column = column or choose_column(head, field)
            shape = "/".join(next(filter(None, map(shape_of, head)), ()))
            reading.chose(f"column {column!r}" if column else f"the conversations ({shape})")
        for number, row in enumerate(chain(head, rows), 1):  # noqa: B007
            # Unless a column was asked for, a row without its text may be a conversation.
            text, talks = row.get(column), not (field or reading.old) and bool(shape_of(row))
            if column and isinstance(text, str) and (text or not talks):
                if talks:
                    reading.unused[f"a conversation beside the column {column!r}"] += 1
                yield text
                continue
            try:
                values = list(_at(row, column)) if column else [row]
                values = [row] if talks and not any(values) else values
                if not column and not talks and isinstance(row.get("text"), str):
                    values = [row["text"]]
                elif not column and not talks and any(row.values()) and not reading.old:
                    reading.unused["a row that is no conversation"] += 1
                    continue
                texts = [text for value in values for text in _documents(value, column, reading)]
            except UserError as error:
                raise UserError(f"row {number} {error}") from error
            yield from (t for t in texts or [""] if t or not isinstance(t, Conversation))
    except RecursionError as error:
        raise UserError(f"row {number} is nested too deep") from error
