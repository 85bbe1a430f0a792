"""Token ids made elsewhere: nanoGPT's .bin, llm.c's shards and .npy. They are read in place."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from common.files import absolute, cache_folder, is_ids, is_url, parsing, write_whole
from common.messages import UserError, count, few, progress
from data.batches import Ids, Text, Tokens
from data.cache import data_code, key
from data.holdout import HELD_OUT
from data.overlap import Sketch, scan
from data.readers.download import download
from data.readers.finding import matches
from data.seals import is_intact, seal, stamp
from data.spelling import InMemory, spelt, unseen_tokens
from data.splitting import ALL_SEEN
from data.text import CHUNK
from data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings

CHARACTERS = "For the characters of nanoGPT, give the text itself, with --tokenizer chars"
SHARD, HEADER = 20240520, 1024  # how a shard of llm.c begins, and the bytes of its header


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # in bytes
    length: int  # in ids

    def read(self, start: int, length: int) -> Ids:
        length, offset = min(length, self.length - start), self.offset + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, length, offset=offset).astype("i8")


def _open(path: Path, vocab_size: int) -> Shard:
    size = path.stat().st_size
    if np.fromfile(path, "S6", 1).tolist() == [b"\x93NUMPY"]:
        with parsing(path):
            array = np.load(path, mmap_mode="r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise UserError(f"{path} must hold integers in C order, and has {array.dtype}")
        return Shard(path, array.dtype, array.offset, array.size)
    header, offset = np.fromfile(path, "<i4", 3).tolist(), 0
    if header[:1] == [SHARD]:
        if header[1:2] != [1]:
            raise UserError(f"{path} is a shard of another version than 1")
        offset, length = HEADER, header[-1]
    else:
        length = math.ceil(size / 2)
    if size != offset + 2 * length:
        raise UserError(
            f"{path} is cut off or damaged: it has {size:,} bytes, "
            f"where {length:,} ids take {offset + 2 * length:,}"
        )
    shard = Shard(path, np.dtype("<u2"), offset, length)
    if vocab_size > 2**16 or (length > 99 and not shard.read(0, 999)[1::2].any()):
        raise UserError(
            f"a .bin holds uint16, which {path} or its tokenizer does not fit; save the ids as .npy"
        )
    return shard


def _scan(shard: Shard, tokenizer: Tokenizer) -> Text:
    """Check every id, once for each state of the file."""
    name = key(str(shard.path), stamp(shard.path), tokenizer.size, tokenizer.bos)
    if not (known := cache_folder() / f"{name}.ids").exists():
        found, digest = Text(shard.length), hashlib.sha256()
        with progress(f"checking {shard.path.name}", shard.length, "token", unit_scale=True) as bar:
            for start in range(0, shard.length, CHUNK):
                ids = shard.read(start, CHUNK)
                if ids.min() < 0 or ids.max() >= tokenizer.size:
                    at = np.flatnonzero((ids < 0) | (ids >= tokenizer.size))[0]
                    raise UserError(
                        f"{shard.path} has the id {ids[at]} at position {start + at:,}, beyond the "
                        f"vocabulary of {tokenizer.size:,}; give the --tokenizer that made it"
                    )
                found.documents += int((ids == tokenizer.bos).sum())
                digest.update(ids.astype("<u4").data)
                bar.update(len(ids))
        known.parent.mkdir(parents=True, exist_ok=True)
        write_whole(known, json.dumps([found.size, found.documents, digest.hexdigest()]))
    with parsing(known):
        return Text(*json.loads(known.read_bytes()))


class Shards(Tokens):
    """Files end to end, from id `first` on. Its `text` has a size in ids."""

    def __init__(self, shards: dict[Shard, Text], tokenizer: Tokenizer):
        self.shards, self.texts, self.tokenizer = [*shards], [*shards.values()], tokenizer
        self.starts = [0, *accumulate(shard.length for shard in shards)]
        self.keep(0, self.starts[-1])

    def keep(self, first: int, length: int) -> None:
        self.first, self.count, self.scored = first, length, length - 1
        documents = max(1, sum(text.documents for text in self.texts) * length // self.starts[-1])
        self.text = Text(length, documents, key([text.digest for text in self.texts], first))

    def __del__(self) -> None:
        pass

    def read(self, start: int, count: int) -> Ids:
        pieces = [np.zeros(0, "i8")]
        while count:
            start %= self.count
            number = bisect_right(self.starts, self.first + start) - 1
            length = min(count, self.count - start)
            pieces.append(
                self.shards[number].read(self.first + start - self.starts[number], length)
            )
            if not len(pieces[-1]):
                raise UserError(f"{self.shards[number].path} was cut off while it was in use")
            start, count = start + len(pieces[-1]), count - len(pieces[-1])
        return np.concatenate(pieces)

    def bytes_of(self, length: int) -> int:
        blocks = (self.read(at, min(CHUNK, length - at)) for at in range(1, length, CHUNK))
        return max(1, sum(len(self.tokenizer.decode(ids).encode()) for ids in blocks))

    @cached_property
    def scored_bytes(self) -> int:  # type: ignore[override]
        return self.bytes_of(self.count)

    def ids_in(self, size: int | None) -> int:
        """About how many ids make this many bytes, judging by the first ones."""
        sample = min(self.count, 50_000)
        return (
            self.count if size is None else min(self.count, size * sample // self.bytes_of(sample))
        )


def open_ids(settings: "Settings", tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The fields of a `Corpus`. Without --val-data, the last tenth is held out."""
    if others := [name for name in settings.data + settings.val_data if not is_ids(name)]:
        raise UserError(
            f"--data and --val-data must be all token files or all text, unlike {few(others, 1)}"
        )
    if not settings.data or not tokenizer:
        raise UserError(
            "token files need --data, and the --tokenizer that made them. For GPT-2's ids that is "
            f"openai-community/gpt2. {CHARACTERS}"
        )
    if settings.text_field or settings.split_on:
        raise UserError("--text-field and --split-on are for text, not for token files")

    def scanned(names: Iterable[str]) -> dict[Shard, Text]:
        found = ([download(n)] if is_url(n) else matches(absolute(n)) for n in names)
        shards = [_open(path, tokenizer.size) for paths in found for path in paths]
        for shard in shards:
            if not shard.length:
                raise UserError(f"{shard.path} is empty")
        return {shard: _scan(shard, tokenizer) for shard in shards}

    named, held = scanned(settings.data), scanned(settings.val_data)
    kept = {shard: text for shard, text in named.items() if text not in held.values()}
    notes = []
    if not kept:
        kept, held = named, {}
        notes.append("--val-data is all of --data, so a part of that is held out")
    elif len(kept) < len(named):
        notes = [
            f"not training on {count(len(named) - len(kept), 'file')} that --val-data also has"
        ]
    train, val = Shards(kept, tokenizer), Shards(held or kept, tokenizer)
    length = train.ids_in(settings.max_bytes)
    whole = val.count if held else int(HELD_OUT * length)
    scored = min(whole, val.ids_in(settings.val_bytes))
    if length < train.count:
        notes.append(f"stopped reading at --max-bytes {settings.max_bytes}")
    if 0 < scored < whole:
        notes.append(f"held-out text is capped at --val-bytes {settings.val_bytes}")
    train.keep(0, length if held else length - scored)
    val.keep(0 if held else length - scored, scored)
    shapes = f"the token ids of {few([shard.path.name for shard in kept], 1)}"
    return {
        "tokenizer": tokenizer,
        "train": train,
        "val": val,
        "digest": tokenizer.digest,
        "notes": notes,
        "shapes": shapes,
    }


def open_unseen_ids(
    settings: "Settings", tokenizer: Tokenizer | None, parents: Sketch | None
) -> dict[str, Any]:
    """As `open_ids`, less the held-out ids that the model trains on or has trained on."""
    found = open_ids(settings, tokenizer)
    train, val, tokenizer = found["train"], found["val"], found["tokenizer"]
    assert tokenizer
    highest = int(train.spread_sample(16).max())
    if highest < 256 and tokenizer.size > 5000:
        raise UserError(
            f"these ids go up to {highest}, so the tokenizer of {tokenizer.size:,} did not make "
            f"them. {CHARACTERS}"
        )
    if val.scored < 1:
        return found
    shared, found["sketch"] = _search(train, val, tokenizer)
    ids = unseen_tokens(val, tokenizer, shared)
    if not len(ids) and settings.val_data:
        found = open_unseen_ids(replace(settings, val_data=()), tokenizer, parents)
        found["notes"].append(
            "--val-data is a copy of ids in --data, so a part of --data is held out"
        )
        return found
    if len(ids) < val.count:
        fate = "which flatters the held-out loss"
        if settings.hold_out == "by-content" and len(ids):
            found["val"], fate = InMemory(ids, tokenizer), "so that part is not scored"
        share = max(0.001, 1 - len(ids) / val.count)
        found["notes"].append(f"{share:.1%} of the held-out ids are also trained on, {fate}")
    if parents and len(ids):
        ids = unseen_tokens(val := found["val"], tokenizer, parents)
        if not len(ids):
            raise UserError(ALL_SEEN)
        if len(ids) < val.count:
            found["val"], share = InMemory(ids, tokenizer), max(0.001, 1 - len(ids) / val.count)
            found["notes"].append(
                f"the model has trained on {share:.1%} of the held-out ids, which is not scored"
            )
    return found


def _search(train: Tokens, val: Tokens, tokenizer: Tokenizer) -> tuple[Sketch, Sketch]:
    """What the training ids have of the held-out ones, and their sketch. Both are cached."""
    name = key(asdict(train.text), asdict(val.text), tokenizer.digest, data_code())
    paths = [cache_folder() / f"{name}.{kind}" for kind in ("shared", "sketch")]
    if all(map(is_intact, paths)):
        return Sketch.read(paths[0])._replace(is_whole=True), Sketch.read(paths[1])
    sketches = scan(spelt(train, tokenizer), b"".join(spelt(val, tokenizer)))
    with suppress(PermissionError):  # A read-only cache costs only time.
        for path, sketch in zip(paths, sketches, strict=True):
            write_whole(path, sketch.to_bytes())
            seal(path)
    return sketches
