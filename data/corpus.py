"""From a run's text settings to its tokenizer and token files, which are built once and cached."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from data import text
from data.batches import Text, Tokens, token_type
from data.cache import CachedText, is_intact, key
from data.files import cache_folder
from data.messages import UserError, count, few, hide_secrets, note, progress
from data.tokenizer import OwnTokenizer, Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens
    chats: bool = False  # whether it has conversations
    notes: list[str] = field(default_factory=list)  # what was left out, skipped or capped
    shapes: str = "as the run stored it"  # the files, columns or shapes that were read

    @property
    def texts(self) -> dict[str, Any]:
        return {"training": asdict(self.train.text), "held-out": asdict(self.val.text)}

    def check_enough(self, context: int) -> None:
        if self.train.count <= context:
            raise UserError(
                f"the training text has {count(self.train.count, 'token')}, too few for "
                f"--context {context}; give more text or a shorter context"
            )
        if self.val.scored < 1:
            raise UserError("no text is left to hold out; give more text, or --val-data")


def prepare(
    settings: "Settings", tokenizer: Tokenizer | None = None, *, old_reader: bool = False
) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached."""
    reader = choose_reader(settings, old_reader)
    with CachedText(settings, reader, find_sources, read_and_split).locked() as cache:
        summary = cache.index or cache.read  # The text is read only if the cache lacks something.
        texts = {name: Text(**values) for name, values in summary["texts"].items()}
        if tokenizer is None:
            size = settings.tokens_to_learn(texts["train"].size)
            kind = "chars" if settings.tokenizer == "chars" else size
            name, source = f"{key(texts['train'].digest, kind)}.model", cache.scratch / "train"
            path = cache.get(name, lambda to: to.write_bytes(train_tokenizer(source, kind).model))
            tokenizer = OwnTokenizer(path.read_bytes())
        notes, write = cache.notes + summary["notes"], tokenize
        if chats := bool(summary["conversations"]):
            from data.chat import packing, template

            tokenizer, write = template.for_conversations(tokenizer), packing.tokenize
        for part, content in texts.items():
            name = _token_file(content, tokenizer, chats).name
            cache.get(name, partial(write, cache.scratch / part, tokenizer))
        cache.write_index(summary)
    notes += template.describe_ignored(tokenizer, summary["messages"]) if chats else []
    train, val = (_open(content, tokenizer, chats) for content in texts.values())
    return Corpus(tokenizer, train, val, chats, notes, summary["shapes"])


def prepare_again(
    settings: "Settings", tokenizer: Tokenizer | None, record: dict[str, Any], reread: bool = False
) -> Corpus:
    """The corpus of the run whose run.json is `record`. While it is cached, no text is read."""
    reader = record.get("reader", 1)  # 1 is the first release's, and 3 is for conversations.
    texts, chats = [Text(**values) for values in record["texts"].values()], reader == 3
    if tokenizer and not reread and all(is_intact(_token_file(t, tokenizer, chats)) for t in texts):
        train, val = (_open(content, tokenizer, chats) for content in texts)
        return Corpus(tokenizer, train, val, chats)
    corpus = prepare(settings, tokenizer, old_reader=reader == 1)
    if corpus.chats and reader == 2 and (not tokenizer or tokenizer.template):
        note("this run began under an earlier reading of conversations, so its scores may shift")
        return corpus
    for name, before in record["texts"].items():
        if before != (now := corpus.texts[name]):
            names = settings.val_data if name == "held-out" and settings.val_data else settings.data
            origin = few([*map(hide_secrets, names)]) or "the standard library"
            form = "{size:,} bytes in {documents:,} documents (hash {digest:.8})"
            raise UserError(
                f"the {name} text from {origin} has changed: it was {form.format(**before)} and is "
                f"{form.format(**now)}; to train on other text, start a new run with --init-from"
            )
    return corpus


def _token_file(content: Text, tokenizer: Tokenizer, chats: bool) -> Path:
    vocabulary: list[object] = [tokenizer.digest, tokenizer.bos, tokenizer.eos]
    vocabulary += [tokenizer.template, tokenizer.ends, "in segments"] * chats
    return cache_folder() / f"{key(content.digest, vocabulary)}.tokens"


def _open(content: Text, tokenizer: Tokenizer, chats: bool) -> Tokens:
    if chats:
        from data.chat.packing import Packed

        return Packed(_token_file(content, tokenizer, chats), content)
    return Tokens(_token_file(content, tokenizer, chats), tokenizer.size, content)


def choose_reader(settings: "Settings", old: bool = False) -> text.Reader:
    if all(map(text.is_plain, settings.data + settings.val_data)) and not settings.split_on:
        return text.Reader(settings.encoding, old)
    from data.readers.sources import AnyReader

    return AnyReader(settings.encoding, settings.text_field, settings.split_on, old)


def find_sources(settings: "Settings", reader: text.Reader) -> tuple[list, list, list[str]]:
    """The sources of the training text, those of --val-data, and notes on them."""

    def identity(source: text.Source) -> object:
        return source.resolve() if isinstance(source, Path) and not reader.old else source

    named, val = reader.find(settings.data), reader.find(settings.val_data)
    held, notes = set(map(identity, val)), reader.take_notes()
    train = [source for source in named if not held or identity(source) not in held]
    if named and not train:
        raise UserError("--val-data is all of --data; held-out text must be other text")
    if shared := len(named) - len(train):
        notes.append(f"not training on {count(shared, 'file')} that --val-data also names")
    return train or text.standard_library(), val, notes


def read_and_split(
    train: list, val: list, settings: "Settings", reader: text.Reader, folder: Path
) -> dict[str, Any]:
    """Write the texts `train` and `val` in a folder, and return a summary of them."""
    given = text.gather(reader, val, settings.val_bytes, folder / "given") if val else None
    reader.shapes.clear()
    whole = text.gather(reader, train, settings.max_bytes, folder / "whole")
    tenth = math.ceil(whole.size * text.HELD_OUT)
    budget = 0 if given else min(tenth, settings.val_bytes)
    kept, held = text.split(whole, budget, folder / "train", folder / "val")
    if given:
        held, _ = text.split(given, 0, folder / "val", folder / "nothing")
    if not kept.size:
        raise UserError("no text is left to train on; give more text")
    shared, checked = text.shared_bytes(folder / "train", folder / "val")
    is_copy = shared > max(checked / 2, 0.99 * checked - text.WINDOW)
    if given and is_copy and not reader.old:
        raise UserError("--val-data is a copy of text in --data; held-out text must be other text")
    skipped = whole.skipped + (given.skipped if given else 0)
    share = f"{shared / checked:.1%}" if shared > checked / 1000 else "under 0.1%"
    unread = f"; nothing was read of {few(whole.unread)}" * bool(whole.unread)
    remarks = {
        f"skipped {count(skipped, 'empty document')}": skipped,
        f"stopped reading at --max-bytes {settings.max_bytes}{unread}": whole.capped,
        f"held-out text is capped at --val-bytes {settings.val_bytes}": (
            given.capped if given else 0 < budget < tenth
        ),
        f"{share} of the held-out text also occurs in the training text": shared,
    }
    return reader.summary() | {
        "texts": {"train": asdict(kept), "val": asdict(held)},
        "notes": [*reader.take_notes(), *whole.remarks, *filter(remarks.get, remarks)],
        "conversations": whole.conversations + (given.conversations if given else 0),
    }


def train_tokenizer(path: Path, size: int | str, sample: int | None = None) -> OwnTokenizer:
    """One of `size` tokens, or for "chars" one with a token for each character."""
    if isinstance(size, str):  # Items of one character leave nothing to merge.
        alphabet = {c for parts in text.passages(path) for part in parts for c in set(part)}
        return OwnTokenizer.train(sorted(alphabet), 0, rare=0)
    if not sample:
        note("training a tokenizer")
    sample = sample or min(max(2_000_000, 500 * size), 32_000_000)
    return OwnTokenizer.train(text.spread_sample(path, sample), size)


def tokenize(source: Path, tokenizer: Tokenizer, target: Path) -> None:
    boundary, dtype = [tokenizer.bos], token_type(tokenizer.size)  # Nothing ends before the first.
    with (
        closing(text.passages(source)) as stretches,  # Or Windows cannot remove it after Ctrl-C.
        target.open("wb") as file,
        progress("tokenizing", source.stat().st_size, "B", unit_scale=True) as bar,
    ):
        while group := list(islice(stretches, 512)):
            texts = [part for parts in group for part in parts]
            encoded = iter(tokenizer.encode_passages(texts))
            runs: list[Sequence[int]] = []
            for parts in group:
                runs.append(next(encoded))
                for _ in parts[1:]:
                    runs += boundary, next(encoded)
                    boundary = list(dict.fromkeys([tokenizer.eos, tokenizer.bos]))
            file.write(np.concatenate(runs, dtype=dtype, casting="unsafe").tobytes())
            bar.update(len("".join(texts).encode()))
