"""Conversations as tokens: the chat template, and which tokens are the answers."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

import numpy as np

from common.messages import UserError
from data.chat.conversations import Message, as_text, describe_unused, is_learnt
from data.published import PublishedTokenizer
from data.tokenizer import CONFIG, GENERATION, TEMPLATE, Tokenizer

# For a model that has no template. The {start} of an answer is a special token where the tokenizer
# has one to spare, so that no program can merge the prompt's last token with the answer's first.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] + ':\\n' }}"
    "{% if message['role'] == 'assistant' %}{start}{{ message['content'] + eos_token }}"
    "{% else %}{{ message['content'] }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{start}{% endif %}"
)
BLANK = "\0"  # It stands for an answer, to show what the template writes around that.
BREAK = "\ud800"  # Inside a user's "</s>", it keeps that from becoming the token. No text holds it.


class Segment(NamedTuple):
    text: str
    learnt: bool = False  # It is an answer that the loss covers.


def special_tokens(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, PublishedTokenizer):
        return tokenizer.special_tokens()
    return [tokenizer.piece(0), tokenizer.piece(1)]


def encode_segments(tokenizer: Tokenizer, texts: list[list[str]]) -> list[list[list[int]]]:
    """The ids of each segment of each text, in which special tokens are spelt out."""
    if isinstance(tokenizer, PublishedTokenizer):
        return tokenizer.encode_segments(texts)
    split = [[re.split("(<unk>|</s>)", segment) for segment in text] for text in texts]
    plain = list({part for text in split for parts in text for part in parts[::2]})
    # sentencepiece starts threads for every list, which a few parts never repay.
    found = map(tokenizer.encode, plain) if len(plain) < 100 else tokenizer.encode_passages(plain)
    ids = {part: np.asarray(i).tolist() for part, i in zip(plain, found, strict=True)}
    ids |= {"<unk>": [0], "</s>": [1]}
    return [[[i for part in parts for i in ids[part]] for parts in text] for text in split]


def for_conversations(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokens, with the files that transformers and llama.cpp need to chat with them."""
    config = tokenizer.stored(CONFIG) | {"split_special_tokens": False}
    if not tokenizer.template:
        config["bos_token"], config["eos_token"] = map(
            tokenizer.piece, (tokenizer.bos, tokenizer.eos)
        )
    plain = PLAIN.replace("{start}", "<unk>" if config.get("trained_by_nanoglu") else "")
    files = {CONFIG: json.dumps(config, indent=2), TEMPLATE: tokenizer.template or plain}
    chatting = tokenizer.with_files({name: text.encode() for name, text in files.items()})
    ends = list(dict.fromkeys([*tokenizer.ends, *Chat(chatting).closing()]))
    generation = tokenizer.stored(GENERATION) | {"eos_token_id": ends}
    return chatting.with_files({GENERATION: json.dumps(generation, indent=2).encode()})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _compile(source: str) -> Any:
    """As transformers does: in a sandbox, since a checkpoint may run no code."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class PublicNamespace(Namespace):
        def __setitem__(self, name: str, value: Any) -> None:
            if name.startswith("_"):
                _refuse(f"the name {name} is unsafe")
            super().__setitem__(name, value)

    def namespace(*pairs: Any, **values: Any) -> Namespace:
        made = PublicNamespace()
        for name, value in dict(*pairs, **values).items():
            made[name] = value
        return made

    def dictionary(*pairs: Any, **values: Any) -> dict:
        return dict(*pairs, **values)

    # The class itself would hand out dict.update and the like, which the sandbox forbids.
    dictionary.fromkeys = dict.fromkeys  # type: ignore[attr-defined]
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    sandbox.globals |= {"dict": dictionary, "namespace": namespace}
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    # transformers' own tag marks the answers, which `Chat.segments` finds without it.
    source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
    try:
        template = sandbox.from_string(re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source))
    except TemplateError as error:
        raise UserError(f"the model's chat template is damaged: {error}") from error
    template.globals = dict(template.globals)  # Each rendering copies it, and a ChainMap is slow.
    return template


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


class Chat:
    """A conversation is tokenized in segments, cut where each answer begins and ends. Training and
    chatting cut alike, so a prompt's tokens are a prefix of those that training saw."""

    def __init__(self, tokenizer: Tokenizer):
        self.tokenizer, self.ends = tokenizer, tokenizer.ends
        self.template = _compile(tokenizer.template)
        self.words = set(re.findall(r"\w+", tokenizer.template))
        stored = tokenizer.stored("special_tokens_map.json") | tokenizer.stored(CONFIG)
        self.names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in stored.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.special = re.compile("|".join(map(re.escape, special_tokens(tokenizer))) or BREAK)
        # What a template writes around an answer, beyond the prompt for it: perhaps a space before.
        self.before_answer, self.after_answer = "", ""
        with suppress(UserError, ValueError):  # It may insist on a system message.
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": BLANK}]
            before, self.after_answer = self.render(turns).split(BLANK)
            if before.startswith(asked := self.render(turns[:1], asking=True)):
                self.before_answer = before.removeprefix(asked)

    def render(self, messages: list[Message], asking: bool = False) -> str:
        try:
            given = {"add_generation_prompt": asking, "tools": messages[0].get("tools")}
            return self.template.render(messages=messages, documents=None, **given, **self.names)
        except Exception as error:  # whatever the template's own code raises
            begins = messages[0]["content"][:40]
            raise UserError(
                f"the model's chat template fails on the conversation {begins!r}: {error}"
            ) from error

    def closing(self) -> list[int]:
        """The special token that the template puts after an answer, if there is one."""
        ids = encode_segments(self.tokenizer, [[self.after_answer.strip()]])[0][0]
        special = special_tokens(self.tokenizer)
        return [token for token in ids[:2] if self.tokenizer.piece(token) in special][:1]

    def _prepared(self, message: Message) -> Message:
        """Tools and calls that the template knows nothing of become part of the text."""
        for key in "tools", "tool_calls":
            if key in message and key not in self.words:
                texts = message["content"], as_text(message[key])
                joined = "\n".join(filter(None, texts if key == "tool_calls" else texts[::-1]))
                message = message | {"content": joined}
        return _each_text(message, partial(self.special.sub, lambda m: m[0][0] + BREAK + m[0][1:]))

    def segments(self, messages: list[Message], asking: bool = False) -> list[Segment]:
        """The rendered text. Every second segment is an answer."""
        messages = [*map(self._prepared, messages)]
        answers = [m for m in messages if m["role"] == "assistant"]
        blank = {"role": "assistant", "content": BLANK}
        blanked = [m if m["role"] != "assistant" else blank for m in messages]
        blanked[0] = blanked[0] | {"tools": messages[0].get("tools")}
        text, frame = self.render(messages, asking), self.render(blanked, asking).split(BLANK)
        segments: list[Segment] = []
        done = at = 0
        for number, answer in enumerate(answers[: len(frame) - 1], 1):
            before, after = frame[number - 1 : number + 1]
            lead = before.removesuffix(self.before_answer)
            start = at + len(lead if text.startswith(lead, at) else commonprefix([text[at:], lead]))
            last = number == len(answers)
            # The answer ends where the text that follows it begins.
            at = (
                len(text) - len(after)
                if last
                else text.find(
                    after.removesuffix(self.before_answer), start + len(answer["content"].strip())
                )
            )
            if at <= start:
                break
            segments += Segment(text[done:start]), Segment(text[start:at], is_learnt(answer))
            done = at
        if len(segments) != 2 * len(answers) or len(frame) != len(answers) + 1:
            begins = answers[0]["content"][:40]
            raise UserError(f"the model's chat template rewrites the answer {begins!r}")
        return [*segments, Segment(text[done:])]

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.encode_all([messages], asking=True)[0][0]

    def encode_all(
        self, conversations: Iterable[list[Message]], asking: bool = False
    ) -> list[tuple[list[int], list[bool], int]]:
        """For each: the ids, which of them are answers or end one, and the answers' bytes."""
        cut = [
            [
                Segment(part, s.learnt)
                for s in self.segments(m, asking)
                for part in s.text.split(BREAK)
            ]
            for m in conversations
        ]
        results = []
        encoded = encode_segments(self.tokenizer, [[s.text for s in segments] for segments in cut])
        for segments, parts in zip(cut, encoded, strict=True):
            ids, scored, closes = [], [], False
            for segment, part in zip(segments, parts, strict=True):
                # The end token that follows an answer is learnt with it.
                ends = [n for n, token in enumerate(part[:2], 1) if closes and token in self.ends]
                count = len(part) if segment.learnt else min(ends, default=0)
                ids += part
                scored += [True] * count + [False] * (len(part) - count)
                closes = segment.learnt
            results.append((ids, scored, sum(len(s.text.encode()) for s in segments if s.learnt)))
        return results


def describe_ignored(tokenizer: Tokenizer, counts: dict[str, int]) -> list[str]:
    """Of the roles and keys that `count_roles` has counted, those that the template drops."""
    chat, found = Chat(tokenizer), Counter[str]()
    for name, times in counts.items():
        role, _, key = name.partition("\0")
        if key and key not in chat.words | {"tools", "tool_calls"}:
            found[f"a message's key {key!r}"] += times
        with suppress(UserError):  # If it fails on a role, tokenizing has said so.
            turns = [{"role": "user", "content": "a"}, {"role": role, "content": BLANK}]
            if not key and BLANK not in chat.render(turns[::-1] if role == "system" else turns):
                found[f"a message of the role {role!r}"] += times
    return describe_unused(found)
