"""The shapes in which rows hold conversations, and a conversation as a document."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from common.messages import UserError, count, few

Message = dict[str, Any]  # Its role, its content, and any other key that its row gave it.

ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
    "function_call": "assistant",
    "observation": "tool",
}
LISTS = "messages", "conversations"
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    *((asked, "chosen") for asked in ("prompt", "instruction", "question", *LISTS)),
)
# These are read as prompt and completion, in a row that has no other shape and no `text`.
OTHER_PAIRS = ("prompt", "answer"), ("input", "output"), ("question", "response")


class Conversation(str):
    """Roles and contents in turn, each after a NUL, which no other document may hold.

    Where a message has more keys, a JSON object of them all stands in place of its role.
    """


class Number(str):
    """A number in a JSON file, which stays as it was written while it may be text."""


def messages_of(document: str) -> list[Message]:
    _, *parts = document.split("\0")
    return [
        (json.loads(head) if head.startswith("{") else {"role": head}) | {"content": content}
        for head, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def decoded(value: Any) -> Any:
    """A list of objects that was stored as JSON text, whole or item by item. Else the value."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(value, str) and value.startswith("["):
            items = json.loads(value)
            return items if all(isinstance(item, dict) for item in items) else value
        if isinstance(value, list) and all(isinstance(i, str) and i[:1] == "{" for i in value):
            return [*map(json.loads, value)]
    return value


def with_messages(row: dict[str, Any]) -> dict[str, Any]:
    """A row in which messages that were stored as JSON text are messages again."""
    found = {name: decoded(value) for name, value in row.items() if isinstance(value, str | list)}
    return row | {name: value for name, value in found.items() if is_turns(value)}


def renamed(row: dict[str, Any]) -> dict[str, Any]:
    names = {name.strip().casefold(): name for name in row}
    for asked, answered in OTHER_PAIRS:
        if {asked, answered} <= names.keys() and "text" not in names and not shape_of(row):
            new = {names[asked]: "prompt", names[answered]: "completion"}
            other = {new.get(name, name): value for name, value in row.items()}
            return other if shape_of(other) else row
    return row


def count_roles(document: str) -> Iterator[str]:
    """Each message's role, and each of its further keys as "role\\0key"."""
    for message in messages_of(document):
        keys = message.keys() - {"role", "content"}
        if message.get("weight") == 0:  # That one is obeyed.
            keys.remove("weight")
        yield from (message["role"], *(f"{message['role']}\0{key}" for key in keys))


def describe_unused(unused: dict[str, int]) -> list[str]:
    counted = [f"{what} ({count(times, 'time')})" for what, times in unused.items()]
    return [f"not trained on: {few(counted, 30)}"] if unused else []


def _plain(value: Any) -> Any:
    """With its numbers as numbers, and without the nulls that a table's columns fill in."""
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return json.loads(value) if isinstance(value, Number) else value


def as_text(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(_plain(value), ensure_ascii=False, default=str)
    )


def _folded(row: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().casefold(): value for name, value in row.items() if value is not None}


def is_turns(value: Any) -> bool:
    listed = isinstance(value, list) and value and isinstance(value[0], dict)
    keys = _folded(value[0]) if listed else {}
    return ("role" in keys or "from" in keys) and ("content" in keys or "value" in keys)


def shape_of(row: dict[str, Any]) -> tuple[str, ...]:
    """The keys that make a row a conversation, if any do."""
    row = _folded(row)
    for name in LISTS:
        if is_turns(row.get(name)) and "chosen" not in row:
            return (name,)
    for pair in PAIRS:
        values = [row.get(name) for name in pair]
        if all(isinstance(v, str | int | float) or is_turns(v) or is_turns([v]) for v in values):
            return pair
    return next(((name,) for name in (*LISTS, "chosen") if is_turns(row.get(name))), ())


def _content(said: Any, unused: Counter[str]) -> Any:
    if not isinstance(said, list) or not all(isinstance(part, dict | str) for part in said):
        return said
    texts = []
    for part in said:
        if isinstance(part, str):
            part = {"text": part}
        kind = str(part.get("type") or "text")
        found = [part[k] for k in ("text", "value", "content") if isinstance(part.get(k), str)]
        if found and (kind.endswith("text") or "text" in part):
            texts.append(found[0])
        else:
            unused[f"a part of type {kind!r}"] += 1
    return "".join(texts)


def _messages(value: Any, role: str, unused: Counter[str]) -> list[Message]:
    if not isinstance(value, list | dict):
        return [{"role": role, "content": str(value)}]
    if isinstance(value, dict):
        value = [value]
    messages = []
    for turn in value:
        turn = _folded(turn) if isinstance(turn, dict) else {}
        who = turn.pop("role" if "role" in turn else "from", None)
        said = _content(turn.pop("content" if "content" in turn else "value", ""), unused)
        if not isinstance(who, str) or not isinstance(said, str):
            raise UserError("has a message that is not a role and a text")
        if "function_call" in turn:  # OpenAI's earlier form
            turn["tool_calls"] = [{"type": "function", "function": turn.pop("function_call")}]
        others = {name: _plain(decoded(v)) for name, v in turn.items() if v not in ("", [], {})}
        if others.get("weight") == 1:
            del others["weight"]
        who = who.strip().lower()
        messages.append({"role": ROLES.get(who, who), "content": said, **others})
    return messages


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") not in (0, "0")


def conversation(value: dict[str, Any] | list[Any], unused: Counter[str]) -> Conversation:
    """From a row of a known shape, or a list of messages. It is empty if it has nothing to learn.

    Each key is taken out of the row as it is used, and what is left is counted in `unused`.
    """
    row = _folded(value) if isinstance(value, dict) else {"messages": value}
    first, *answer = shape_of(row)
    if (label := str(row.get("label")).lower()) == "false":
        unused["a row whose label is false"] += 1
        return Conversation()
    if label == "true":
        del row["label"]
    messages = _messages(row.pop(first), "user", unused)
    if answer and len(messages) == 1:
        given = (as_text(row.pop(name)) for name in ("input", "context") if name in row)
        messages[0]["content"] = "\n\n".join([messages[0]["content"], *filter(str.strip, given)])
    if answer:
        said = _messages(row.pop(answer[0]), "assistant", unused)
        # Some preference pairs repeat the prompt inside each answer.
        messages = said if answer == ["chosen"] and said[1:] else messages + said
    history = row.get("history")
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in row.pop("history"))
        messages[:0] = [{"role": r, "content": as_text(text)} for turn in turns for r, text in turn]
    name = "system" if "system" in row else "system_prompt"
    if isinstance(row.get(name), str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.pop(name)})
    messages = [m for m in messages if m["content"].strip() or m.get("tool_calls")]
    if not any(map(is_learnt, messages)):
        unused["a conversation with no answer to learn"] += 1
        return Conversation()
    if tools := _plain(decoded(row.pop("tools", None))):
        messages[0]["tools"] = tools
    if row.pop("rejected", None) is not None:
        unused["the rejected answer of a preference pair"] += 1
    unused.update(f"the key {name!r}" for name, left in row.items() if left not in ("", [], {}))
    return _document(messages)


def _document(messages: list[Message]) -> Conversation:
    parts: list[str] = []
    for message in messages:
        keys = {name: value for name, value in message.items() if name != "content"}
        simple = len(keys) == 1 and not message["role"].startswith("{")
        parts += message["role"] if simple else as_text(keys), message["content"]
    if any("\0" in part for part in parts):
        raise UserError("holds a NUL character; remove them")
    return Conversation("\0" + "\0".join(parts))
