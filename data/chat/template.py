"""Conversations as tokens: the chat template, and which tokens are the answers."""

from __future__ import annotations

import json
import re
import time
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from data.chat.conversations import Message
from data.messages import UserError

if TYPE_CHECKING:
    from data.tokenizer import Tokenizer

TEMPLATE, CONFIG, GENERATION = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "generation_config.json",
)
PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def _stored(tokenizer: Tokenizer, name: str) -> dict[str, Any]:
    return json.loads(tokenizer.files.get(name, "{}"))


def template_of(tokenizer: Tokenizer) -> str:
    stored = _stored(tokenizer, CONFIG).get("chat_template") or ""
    if isinstance(stored, list):
        stored = next((one["template"] for one in stored if one["name"] == "default"), "")
    return tokenizer.files.get(TEMPLATE, b"").decode(errors="replace") or stored


def ends_of(tokenizer: Tokenizer) -> list[int]:
    """Every token that ends a sample, `eos` first."""
    more = _stored(tokenizer, GENERATION).get("eos_token_id")
    more = more if isinstance(more, list) else [more]
    ends = dict.fromkeys([tokenizer.eos, *tokenizer.other_ends, *more])
    return [end for end in ends if isinstance(end, int) and 0 <= end < tokenizer.size]


def for_conversations(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokens, with the files that transformers and llama.cpp need to chat with them."""
    config = _stored(tokenizer, CONFIG) | {"split_special_tokens": False}
    if not template_of(tokenizer):
        config["bos_token"], config["eos_token"] = map(
            tokenizer.piece, (tokenizer.bos, tokenizer.eos)
        )
    files = {CONFIG: json.dumps(config, indent=2), TEMPLATE: template_of(tokenizer) or PLAIN}
    ends = list(dict.fromkeys([*ends_of(tokenizer), *Chat(tokenizer.with_files(files)).closing()]))
    generation = _stored(tokenizer, GENERATION) | {"eos_token_id": ends}
    return tokenizer.with_files(files | {GENERATION: json.dumps(generation, indent=2)})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Chat:
    """Renders as transformers does, in a sandbox, since a checkpoint may run no code."""

    def __init__(self, tokenizer: Tokenizer):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self.tokenizer, self.ends = tokenizer, ends_of(tokenizer)
        stored = _stored(tokenizer, "special_tokens_map.json") | _stored(tokenizer, CONFIG)
        self.names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in stored.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", template_of(tokenizer))
        try:  # transformers' own tag marks the answers, which `spans` finds without it
            self.template = sandbox.from_string(
                re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template is damaged: {error}") from error

    def render(self, messages: list[Message], asking: bool = False) -> str:
        try:
            given = {"add_generation_prompt": asking, "tools": None, "documents": None}
            return self.template.render(messages=messages, **given, **self.names)
        except Exception as error:  # whatever the template's own code raises
            begins = messages[0]["content"][:40]
            raise UserError(
                f"the model's chat template fails on the conversation {begins!r}: {error}"
            ) from error

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.tokenizer.encode_with_spans(self.render(messages, asking=True))[0]

    def around_answers(self, messages: list[Message]) -> list[str]:
        blanked = [m | {"content": "\0"} if m["role"] == "assistant" else m for m in messages]
        return self.render(blanked).split("\0")

    def closing(self) -> list[int]:
        """The special token that the template puts after an answer, if there is one."""
        with suppress(UserError):  # it may insist on a system message
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            ids, _ = self.tokenizer.encode_with_spans(self.around_answers(turns)[-1].strip())
            spellings = self.tokenizer.spellings()
            return [
                i for i in ids[:2] if not spellings[i] and "<0x" not in self.tokenizer.piece(i)
            ][:1]
        return []

    def encode(self, messages: list[Message]) -> tuple[list[int], list[bool], int]:
        """The ids, which of them are answers or end one, and the answers' bytes."""
        text, (first, *others) = self.render(messages), self.around_answers(messages)
        answers = [m["content"].strip() for m in messages if m["role"] == "assistant"]
        ids, spans = self.tokenizer.encode_with_spans(text)
        starts, stops = zip(*spans, strict=True)
        scored, size, start = [False] * len(ids), 0, len(first)
        for number, after in enumerate(others, 1):
            last = number == len(others)
            end = (
                len(text) - len(after)
                if last
                else text.find(after, start + len(answers[number - 1]))
            )
            if len(others) != len(answers) or end <= start:
                raise UserError(
                    f"the model's chat template rewrites the answer {answers[0][:40]!r}"
                )
            low, high = bisect_right(stops, start), bisect_left(starts, end)
            high += next((n for n, i in enumerate(ids[high : high + 2], 1) if i in self.ends), 0)
            scored[low:high] = [True] * (high - low)
            size, start = size + len(text[start:end].encode()), end + len(after)
        return ids, scored, size
