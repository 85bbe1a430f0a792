"""Chatting: a conversation as a prompt, and turn after turn from a terminal."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache

from common.messages import UserError, note
from data.chat.conversations import Message
from data.chat.template import Chat
from data.tokenizer import Tokenizer
from runtime.generation import Sampling
from runtime.terminal import typed_lines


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


def converse(
    answer: Callable[[list[int]], Iterator[str]],
    tokenizer: Tokenizer,
    context: int,
    how: Sampling,
    system: str | None,
) -> None:
    """Print an answer to each line of the input. `answer` continues a prompt's tokens."""
    if sys.stdin.isatty():
        note("/reset starts a new conversation, and /quit ends it.")
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    for line in typed_lines(how.prompt.encode(errors="replace").decode()):
        if line.strip() == "/quit":
            return
        if line.strip() == "/reset":
            messages = [message for message in messages if message["role"] == "system"]
        if line.strip() in ("", "/reset"):
            continue
        messages.append({"role": "user", "content": line})
        said = ""
        for piece in answer(encode_chat(tokenizer, messages, context, how.max_new_tokens)):
            print(piece, end="", flush=True)
            said += piece
        print(flush=True)
        messages.append({"role": "assistant", "content": said})
