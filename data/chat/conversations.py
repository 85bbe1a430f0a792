"""The shapes in which rows hold conversations, and a conversation as a document."""

from typing import Any

from data.messages import UserError

Message = dict[str, str]  # its role and its content

ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
}
LISTS = "messages", "conversations"
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)


class Conversation(str):
    """Roles and contents in turn, each after a NUL, which no other document may hold."""


def messages_of(document: str) -> list[Message]:
    _, *parts = document.split("\0")
    return [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]


def _folded(row: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().casefold(): value for name, value in row.items() if value is not None}


def is_turns(value: Any) -> bool:
    keys = (
        _folded(value[0])
        if isinstance(value, list) and value and isinstance(value[0], dict)
        else {}
    )
    return ("role" in keys or "from" in keys) and ("content" in keys or "value" in keys)


def shape_of(row: dict[str, Any]) -> tuple[str, ...]:
    """The keys that make a row a conversation, if any do."""
    row = _folded(row)
    for name in LISTS:
        if is_turns(row.get(name)):
            return (name,)
    for pair in PAIRS:
        if all(isinstance(row.get(n), str | int | float) or is_turns(row.get(n)) for n in pair):
            return pair
    return ()


def _turns(value: Any, role: str) -> list[tuple[str, str]]:
    if not isinstance(value, list):
        return [(role, str(value))]
    turns = []
    for turn in value:
        turn = _folded(turn) if isinstance(turn, dict) else {}
        who, said = turn.get("role", turn.get("from")), turn.get("content", turn.get("value", ""))
        if isinstance(said, list) and all(isinstance(part, dict) for part in said):
            said = "".join(part.get("text") or "" for part in said)
        if not isinstance(who, str) or not isinstance(said, str):
            raise UserError("has a message that is not a role and a text")
        turns.append((ROLES.get(who.strip().lower(), who.strip().lower()), said))
    return turns


def conversation(value: dict[str, Any] | list[Any]) -> Conversation:
    """From a row of a known shape, or a list of messages. It is empty if it has no answer."""
    row = _folded(value) if isinstance(value, dict) else {"messages": value}
    first, *answer = shape_of(row)
    turns = _turns(row[first], "user")
    if answer and len(turns) == 1:
        given = (row.get(name) for name in ("input", "context"))
        extra = [text for text in given if isinstance(text, str) and text.strip()]
        turns = [(turns[0][0], "\n\n".join([turns[0][1], *extra]))]
    turns += _turns(row[answer[0]], "assistant") if answer else []
    if (
        isinstance(system := row.get("system", row.get("system_prompt")), str)
        and turns[0][0] != "system"
    ):
        turns.insert(0, ("system", system))
    if any("\0" in role + said for role, said in turns):
        raise UserError("holds a NUL character; remove them")
    turns = [(role, said) for role, said in turns if said.strip()]
    if all(role != "assistant" for role, _ in turns):
        return Conversation()
    return Conversation("".join(f"\0{role}\0{said}" for role, said in turns))
