"""A corpus ready to train on: its tokenizer and token files, built once and cached."""

import json
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from data import overlap, packing, text
from data.batches import Text, Tokens, token_type
from data.cache import CachedText, key
from data.chat import template
from data.messages import UserError, count, note, progress
from data.readers import finding
from data.readers.finding import Source
from data.readers.reading import Reading, describe_unused, few, unescape
from data.settings import DataSettings
from data.tokenizer import OwnTokenizer, Tokenizer
from legacy import old_names

_RESUMABLE = 2**26  # bytes; less is tokenized again in seconds


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens
    notes: list[str]  # for the user: what was left out, skipped or capped
    shapes: str = ""  # the columns or shapes that were read

    @property
    def chats(self) -> bool:
        return isinstance(self.train, packing.Packed)


def prepare(
    settings: DataSettings,
    tokenizer: Tokenizer | None = None,
    *,
    old_reader: bool = False,
    portable: bool = False,
) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached.

    A `portable` result is also found, by its sources' names, where they are missing.
    """
    reading = Reading(unescape(settings.split_on or ""), old_reader)
    with CachedText(settings, reading, find_sources, read_and_split).begun() as files:
        # The documents are read, and split into training and held-out text, only if the cache
        # lacks something. Until then its index stands in for them.
        summary = files.summary()
        texts = {name: Text(**values) for name, values in summary["texts"].items()}

        if tokenizer is None:
            settings = replace(settings, vocab_size=settings.tokens_to_learn(texts["train"].size))
            kind = "chars" if settings.tokenizer == "chars" else settings.vocab_size
            path = files.cached(
                f"{key(texts['train'].digest, kind)}.model",
                lambda to: to.write_bytes(train_tokenizer(files.scratch / "train.txt", settings)),
            )
            tokenizer = OwnTokenizer(path.read_bytes())

        chats = bool(summary["conversations"])
        tokenizer = template.for_conversations(tokenizer) if chats else tokenizer
        train, val = (
            _tokens(files, name, texts[name], tokenizer, chats) for name in ("train", "val")
        )
        files.write_index(portable)
    notes = files.notes + summary["notes"]
    notes += (
        describe_unused(template.ignored(tokenizer, summary.get("messages", {}))) if chats else []
    )
    return Corpus(tokenizer, train, val, notes, summary["shapes"])


def _tokens(
    files: CachedText, name: str, content: Text, tokenizer: Tokenizer, chats: bool
) -> Tokens:
    vocabulary: list[object] = [tokenizer.digest, tokenizer.bos, tokenizer.eos]
    if chats:
        vocabulary += template.template_of(tokenizer), template.ends_of(tokenizer), "in segments"
    file, source = f"{key(content.digest, vocabulary)}.tokens", files.scratch / f"{name}.txt"
    if chats:
        path = files.cached(file, partial(packing.tokenize, source, tokenizer))
        return packing.Packed(path, content)
    path = files.cached(file, partial(tokenize, source, tokenizer, kept=files.kept / file))
    return Tokens(path, tokenizer.size, content)


def find_sources(
    settings: DataSettings, reading: Reading | None = None
) -> tuple[list[Source], list[Source], list[str]]:
    reading = reading or Reading()
    train, _ = finding.find(settings.data, settings.encoding, reading)
    val, _ = finding.find(settings.val_data, settings.encoding, reading)
    notes = reading.take_notes()

    def identity(source: Source) -> object:
        return source.resolve() if isinstance(source, Path) and not reading.old else source

    held = set(map(identity, val))
    if shared := {source for source in train if held and identity(source) in held}:
        train = [source for source in train if source not in shared]
        if not train:
            raise UserError("--val-data is all of --data; held-out text must be other text")
        notes.append(f"not training on {count(len(shared), 'file')} that --val-data also names")
    return train or finding.standard_library(), val, notes


def read_and_split(
    train: list[Source],
    val: list[Source],
    settings: DataSettings,
    scratch: Path,
    reading: Reading | None = None,
) -> dict:
    reading = reading or Reading()

    def gather(found: list[Source], name: str, cap: int | None) -> text.Gathered:
        return text.gather(
            found, settings.text_field, settings.encoding, cap, scratch / name, reading
        )

    given = gather(val, "given.raw", settings.val_bytes) if val else None
    reading.shapes.clear()
    whole = gather(train, "whole.raw", settings.max_bytes)
    tenth = math.ceil(whole.size * text.HELD_OUT)
    budget = 0 if given else min(tenth, settings.val_bytes)
    kept, held = text.split(whole, budget, scratch / "train.txt", scratch / "val.txt")
    if given:
        held, _ = text.split(given, 0, scratch / "val.txt", scratch / "nothing.txt")
    if not kept.size:
        raise UserError("no text is left to train on; give more text")
    notes = reading.take_notes(whole.size)
    if skipped := whole.skipped + (given.skipped if given else 0):
        notes.append(f"skipped {count(skipped, 'empty document')}")
    if whole.capped:
        unread = f"; nothing was read of {few(whole.unread)}" if whole.unread else ""
        notes.append(f"stopped reading at --max-bytes {settings.max_bytes}{unread}")
    if given.capped if given else 0 < budget < tenth:
        notes.append(f"held-out text is capped at --val-bytes {settings.val_bytes}")
    shared, checked = overlap.shared_bytes(scratch / "train.txt", scratch / "val.txt")
    if given and not reading.old and shared > max(checked / 2, 0.99 * checked - overlap.WINDOW):
        raise UserError("--val-data is a copy of text in --data; held-out text must be other text")
    if shared:
        share = f"{shared / checked:.1%}" if shared > checked / 1000 else "under 0.1%"
        notes.append(f"{share} of the held-out text also occurs in the training text")
    return {
        "texts": {"train": asdict(kept), "val": asdict(held)},
        "notes": notes,
        "shapes": reading.describe(),
        "messages": reading.messages,
        "conversations": whole.conversations + (given.conversations if given else 0),
    }


def train_tokenizer(path: Path, settings: DataSettings, sample: int | None = None) -> bytes:
    if settings.tokenizer == "chars":  # items of one character leave nothing to merge
        alphabet = {c for parts in text.passages(path) for part in parts for c in set(part)}
        return OwnTokenizer.train(sorted(alphabet), 0, rare=0).model
    if not sample:
        note("training a tokenizer")
    size = sample or min(max(2_000_000, 500 * settings.vocab_size), 32_000_000)
    return OwnTokenizer.train(text.spread_sample(path, size), settings.vocab_size).model


def tokenize(source: Path, tokenizer: Tokenizer, target: Path, kept: Path | None = None) -> None:
    """With `kept`, the tokens gather in that file, from which an interrupted call goes on."""
    dtype, work = token_type(tokenizer.size), kept or target
    between = list(dict.fromkeys([tokenizer.eos, tokenizer.bos]))
    boundary = [tokenizer.bos]  # nothing ends before the first document
    if source.stat().st_size < _RESUMABLE:
        kept, work = None, target
    mark, done, size = work.with_suffix(".done"), 0, 0
    if kept:
        kept.parent.mkdir(exist_ok=True)
        with suppress(OSError, ValueError, TypeError):
            stored = json.loads(mark.read_bytes())
            done, size = stored if stored[1] <= kept.stat().st_size else (0, 0)
            boundary = between if done else boundary
    with (
        closing(text.passages(source)) as stretches,  # or Windows cannot remove it after Ctrl-C
        work.open("ab") as file,
        progress("tokenizing", source.stat().st_size, "B", unit_scale=True) as bar,
    ):
        file.truncate(size)
        for number, group in enumerate(iter(lambda: list(islice(stretches, 512)), []), 1):
            texts = [part for parts in group for part in parts]
            if number > done:
                encoded = iter(tokenizer.encode_passages(texts))
                runs: list[Sequence[int]] = []
                for parts in group:
                    runs.append(next(encoded))
                    for _ in parts[1:]:
                        runs += boundary, next(encoded)
                        boundary = between
                size += file.write(np.concatenate(runs, dtype=dtype, casting="unsafe").tobytes())
                if kept:
                    file.flush()
                    mark.write_text(json.dumps([number, size]))
            bar.update(len("".join(texts).encode()))
    work.replace(target)


__getattr__ = old_names(__name__)
