"""run.json: what a run's settings led to, for resuming, scoring and comparing it."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from configs.settings import ADDED, Settings
from data.corpus import Corpus
from data.files import write_whole
from data.layout import RECORD
from data.messages import UserError, count, hide_secrets, note
from legacy.conversations import CORRECTED
from model import ModelConfig
from runtime.store.checkpoint import read_json

Record = dict[str, Any]
_FORM = {
    **dict.fromkeys(["parameters", "ffn_width", "vocab_size", "train_tokens"], int),
    "tokenizer": str,
    "texts": dict.fromkeys(
        ["training", "held-out"], {"size": int, "documents": int, "digest": str}
    ),
}


def make_record(config: ModelConfig, corpus: Corpus) -> Record:
    return {
        "parameters": config.parameters,
        "ffn_width": config.width,
        "vocab_size": config.vocab_size,
        "tokenizer": corpus.tokenizer.digest,
        "train_tokens": corpus.train.count,
        "epoch_tokens": corpus.train.epoch(config.context),
        "texts": texts_of(corpus),
        "added_settings": {name: getattr(config, name) for name in ADDED},
    }


def texts_of(corpus: Corpus) -> dict[str, Any]:
    return {"training": asdict(corpus.train.text), "held-out": asdict(corpus.val.text)}


def read_record(run: Path) -> Record:
    record = read_json(run / RECORD)
    if not _fits(record, _FORM):
        raise UserError(f"{run / RECORD} is damaged: it lacks some of {', '.join(_FORM)}")
    if record.pop("crc32", None) not in (None, _checksum(record)):
        raise UserError(f"{run / RECORD} is damaged or edited: its checksum is wrong")
    return record


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and all(_fits(value.get(k), v) for k, v in form.items())
    return isinstance(value, form) and (form is not int or value > 0)


def _checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record).encode())


def has_old_reader(record: Record) -> bool:
    """Whether the run took a CSV's first line for its header, a notebook for text, and so on."""
    return record.get("reader", 1) == 1


def write_record(run: Path, record: Record) -> None:
    write_whole(run / RECORD, json.dumps(record | {"crc32": _checksum(record)}, indent=2) + "\n")


def check_same_text(record: Record, corpus: Corpus, settings: Settings) -> None:
    def amount(text: dict[str, Any]) -> str:
        size, documents = count(text["size"], "byte"), count(text["documents"], "document")
        return f"{size} in {documents} (hash {text['digest'][:8]})"

    if corpus.chats and record.get("reader") == 2:  # Its digests may be of the misread text.
        note(CORRECTED)
        return
    for name, now in texts_of(corpus).items():
        if now != record["texts"][name]:
            names = settings.val_data if name == "held-out" and settings.val_data else settings.data
            origin = ", ".join(map(hide_secrets, names)) or "the standard library"
            raise UserError(
                f"the {name} text from {origin} has changed: "
                f"it was {amount(record['texts'][name])} and is {amount(now)}; to train the model "
                "further on other text, start a new run with --init-from"
            )
