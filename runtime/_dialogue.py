"""Talking to a model: prompt after prompt, or a conversation."""

import io
import sys
from collections.abc import Iterator
from dataclasses import replace

from data._chat import Chat, template_of
from data._conversations import Message
from data._packing import Packed
from data.batches import Tokens
from data.messages import UserError, note
from data.tokenizer import Tokenizer
from model import Llama
from runtime.generation import Sampling, _generator, _stream, stream


def typed_lines(first: str) -> Iterator[str]:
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


def _continued(model: Llama, tokenizer: Tokenizer, ids: list[int], how: Sampling) -> Iterator[str]:
    pieces = _stream(model, tokenizer, replace(how, prompt=""), _generator(how), ids, [], [[]])
    return (text for _, text in pieces)


def answer(
    model: Llama, tokenizer: Tokenizer, messages: list[Message], how: Sampling
) -> Iterator[str]:
    """The next answer, piece by piece. The oldest turns give way until it has room."""
    if not template_of(tokenizer):
        raise UserError("this model has no chat template; train it on conversations")
    template, context = Chat(tokenizer), model.config.context
    system = [message for message in messages[:1] if message["role"] == "system"]
    for first in range(len(system), len(messages)):
        if messages[first]["role"] == "user" or first == len(system):
            ids = template.prompt(system + messages[first:])
            if len(ids) <= context - min(how.max_new_tokens, context // 4):
                break
    if not messages[len(system) :]:
        raise UserError("there is no message to answer")
    return _continued(model, tokenizer, ids, how)


def chat(model: Llama, tokenizer: Tokenizer, how: Sampling, system: str | None) -> None:
    messages = [{"role": "system", "content": system}] if system else []
    if sys.stdin.isatty():
        note("Type a message a line. Ctrl-C ends the conversation.")
    for line in filter(str.strip, typed_lines(how.prompt.encode(errors="replace").decode())):
        messages.append({"role": "user", "content": line})
        said = ""
        for piece in answer(model, tokenizer, messages, how):
            print(piece, end="", flush=True)
            said += piece
        print(flush=True)
        messages.append({"role": "assistant", "content": said})


def sample_text(model: Llama, tokenizer: Tokenizer, held_out: Tokens, how: Sampling) -> str:
    """What the model writes unprompted, or its answer to the first held-out question."""
    if not isinstance(held_out, Packed):
        return "".join(text for _, text in stream(model, tokenizer, how))
    question, _ = held_out.first_exchange()
    return tokenizer.decode(question) + "".join(_continued(model, tokenizer, question, how))
