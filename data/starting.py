"""A tokenizer.json that begins each prompt as sample.py does, for transformers."""

import json
from contextlib import suppress
from typing import Any

from data.tokenizer import Tokenizer

START = "nanoglu_start"  # what the file calls that token


def with_start(tokenizer: Tokenizer, token: int) -> bytes:
    stored = tokenizer.stored("tokenizer.json")
    start = {"SpecialToken": {"id": START, "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    name = tokenizer.piece(token)
    adding: dict[str, Any] = {
        "type": "TemplateProcessing",
        "single": [start, a],
        "pair": [start, a, b],
    }
    adding["special_tokens"] = {START: {"id": START, "ids": [token], "tokens": [name]}}
    steps = [stored["post_processor"], adding] if stored.get("post_processor") else [adding]
    stored["post_processor"] = {"type": "Sequence", "processors": steps}
    return json.dumps(stored, ensure_ascii=False).encode()


def without_start(file: bytes) -> bytes:
    """As it was before `with_start`, since more training may call for another start."""
    if START.encode() not in file:
        return file
    with suppress(ValueError, LookupError, TypeError):  # Opening a damaged one says so.
        stored = json.loads(file)
        *others, last = stored["post_processor"]["processors"]
        if START in last["special_tokens"]:
            stored["post_processor"] = others[0] if others else None
            return json.dumps(stored, ensure_ascii=False).encode()
    return file
