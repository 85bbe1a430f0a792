"""Which part of a table's rows is the text: --text-field, `text`, a conversation, or else the only
column of words. Nothing is chosen while there is doubt."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from common.messages import UserError
from data.chat.conversations import Conversation, Number, conversation, is_turns, shape_of

Row = dict[str, Any]
IDS = "holds numbers, not text; to train on token ids, save them as one .npy and give --tokenizer"


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def is_words(text: str) -> bool:
    """Unlike numbers, dates, ids and links, which are mostly parts with digits or ://."""
    parts = text[:300].split()
    codes = sum(part.isascii() and bool(re.search(r"\d|://", part)) for part in parts)
    return bool(parts) and 2 * codes <= len(parts)


def _is_chat(value: Any) -> bool:
    return is_turns(value) or (isinstance(value, dict) and bool(shape_of(value)))


def _joined(value: Any) -> str | None:
    """A text, or a list of its lines, or of its parts such as {"type": "bold", "text": "Hi"}."""
    if not isinstance(value, list):
        return value if isinstance(value, str) else None
    items = [item for item in value if item is not None]
    if any(isinstance(item, Number) for item in items):
        return None
    if all(isinstance(item, str) for item in items):
        return "".join(s if s.endswith("\n") else f"{s}\n" for s in items[:-1]) + "".join(
            items[-1:]
        )
    is_part = [isinstance(i, dict) and "type" in i and len(i) <= 3 for i in items]
    texts = [item.get("text") if part else item for item, part in zip(items, is_part, strict=True)]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every text and conversation in a value, with its dotted path."""
    if _is_chat(value):
        yield path, value
    elif (text := _joined(value)) is not None:
        yield path, text
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)


def _at(value: Any, path: str) -> Iterator[Any]:
    """What a dotted path leads to. Lists on the way give their items."""
    if isinstance(value, list):
        for item in value:
            yield from _at(item, path)
    elif isinstance(value, dict) and value.get(path) is not None:
        yield value[path]
    elif isinstance(value, dict):
        for name, inner in value.items():
            if same_name(name, path) and inner is not None:
                yield inner
            elif path.casefold().startswith(f"{name.casefold()}."):
                yield from _at(inner, path[len(name) + 1 :])


def _holds_words(values: list[Any]) -> bool:
    if not all(isinstance(value, str) for value in values):
        return True  # They are conversations.
    cells = [*filter(str.strip, values[:1000])]
    are_labels = 2 * len(set(cells)) <= len(cells) and all(len(cell) < 25 for cell in cells)
    return not are_labels and 2 * sum(map(is_words, cells)) > len(cells)


def has_words(value: Any) -> bool:
    return any(not isinstance(leaf, str) or is_words(leaf) for _, leaf in _leaves(value, ""))


def choose_column(rows: list[Row], field: str | None) -> str:
    """A dotted path, or "" where the rows are conversations."""
    found = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            for path, leaf in _leaves(value, name):
                found[path].append(leaf)
    texts = [path for path, values in found.items() if _holds_words(values)]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    named = [name for name in columns if same_name(name, field or "text")]
    if field and (named or any(True for row in rows for _ in _at(row, field))):
        return field
    # A lone row may wrap the records, as in {"text": "About this file", "data": [...]}.
    records = [path for path in found if len(rows) == 1 and len(found[path]) >= 10]
    is_wrapper = bool(named and records)
    if named and not is_wrapper and not isinstance(rows[0].get(named[0]), dict):
        return "text"
    if not field and any(map(shape_of, rows)):
        return ""
    if not field and not is_wrapper and len(texts) == 1:
        return texts[0]
    if len(rows) == 1 and all(isinstance(cell, dict) and "0" in cell for cell in rows[0].values()):
        raise UserError('it has an object for each column; save it with to_json(orient="records")')
    if is_wrapper:
        texts += records
    choices = list(dict.fromkeys(texts or found or columns))[:30]
    shown = (
        f"{c} ({str(found[c][0])[:30]!r})" if c.isdigit() and c in found else repr(c)
        for c in choices
    )
    problem = f"no column is called {field!r}" if field else "cannot tell which column is text"
    example = f", as in --text-field {choices[-1]}" if columns[0] == "1" else ""
    advice = f"name one of {', '.join(shown)} with --text-field{example}"
    if not field and len(texts) > 1:
        advice += ". For questions and answers, call the two columns prompt and completion"
    raise UserError(f"{problem}; {advice}")


def check_not_ids(rows: list[Row], column: str) -> None:
    """A CSV holds token ids as text, such as "[5, 9]", or "5 9" in a column called input_ids."""
    pattern = r"\[[\d,\s]+\]"
    if re.search("(ids|tokens)$", column):
        pattern = r"[\[\]\d,.\s]+"
    elif column != "text":
        pattern += r"|\d+(,? \d+){3,}"
    cells = [cell for row in rows for cell in _at(row, column) if cell]
    if cells and all(isinstance(cell, str) and re.fullmatch(pattern, cell) for cell in cells):
        raise UserError(f"column {column!r} {IDS}")


def _documents(value: Any, column: str, unused: Counter[str], joins: bool) -> Iterator[str]:
    if _is_chat(value):
        yield conversation(value, unused)
    elif (text := _joined(value)) is not None and (joins or isinstance(value, str)):
        yield text
    elif isinstance(value, list):
        for item in value:
            if item is None:
                continue
            if joins and isinstance(item, Number | int):
                raise UserError(f"in column {column!r} {IDS}")
            yield from _documents(item, column, unused, joins)
    else:
        inner = next(_leaves(value, column), None)
        advice = f"give --text-field one {f'such as {inner[0]!r}' if inner else 'that is'}"
        raise UserError(f"has a {type(value).__name__} in column {column!r}, not text; {advice}")


def texts_of(row: Row, column: str, may_chat: bool, unused: Counter[str], joins: bool) -> list[str]:
    """A row's documents. Unless it `joins` them, the items of a list are one each."""
    values = [value for value in _at(row, column or "text") if value != ""]
    if may_chat and shape_of(row):
        if column and values:
            unused[f"a conversation beside the column {column!r}"] += 1
        else:
            values = [row]
    found = (text for value in values for text in _documents(value, column, unused, joins))
    return [text for text in found if text or not isinstance(text, Conversation)]
