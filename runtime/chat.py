"""Chatting: a conversation as a prompt, and turn after turn from a terminal."""

import io
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache

from data.chat.conversations import Message
from data.chat.template import Chat
from data.messages import UserError, note
from data.tokenizer import Tokenizer
from runtime.generation import Sampling


def encode_chat(
    tokenizer: Tokenizer, messages: list[Message], context: int, max_new_tokens: int
) -> list[int]:
    """The prompt for the next answer. The oldest turns give way until that has room."""
    if not tokenizer.template:
        raise UserError("this model has no chat template; train it on conversations")
    template = Chat(tokenizer)
    system = [message for message in messages[:1] if message["role"] == "system"]
    if not messages[len(system) :]:
        raise UserError("there is no message to answer")
    starts = [n for n, m in enumerate(messages) if n == len(system) or m["role"] == "user"]
    room = context - min(max_new_tokens, context // 4)

    @cache
    def prompt(turns: int) -> list[int]:
        return template.prompt(system + messages[starts[-turns] :])

    # The search doubles and then halves, so its cost follows the context and not the conversation.
    most = 1
    while most < len(starts) and len(prompt(most)) <= room:
        most = min(2 * most, len(starts))
    fitting = bisect_right(range(1, most + 1), room, key=lambda turns: len(prompt(turns)))
    return prompt(max(1, fitting))


def typed_lines(first: str) -> Iterator[str]:
    """`first` unless it is empty, and then the lines of a terminal or a pipe."""
    if sys.stdin.isatty():
        note("Type a line at a time. Ctrl-C ends it.")
    if first:
        yield first
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def converse(
    answer: Callable[[list[int]], Iterator[str]],
    tokenizer: Tokenizer,
    context: int,
    how: Sampling,
    system: str | None,
) -> None:
    """Print an answer to each line of the input. `answer` continues a prompt's tokens."""
    messages = [{"role": "system", "content": system}] if system else []
    for line in filter(str.strip, typed_lines(how.prompt.encode(errors="replace").decode())):
        messages.append({"role": "user", "content": line})
        said = ""
        for piece in answer(encode_chat(tokenizer, messages, context, how.max_new_tokens)):
            print(piece, end="", flush=True)
            said += piece
        print(flush=True)
        messages.append({"role": "assistant", "content": said})
