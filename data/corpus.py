"""A corpus ready to train on: its tokenizer and token files, built once and cached."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from data import sources, text
from data.batches import Tokens, token_type
from data.files import replacing, write_whole
from data.messages import UserError, count, note, progress
from data.tokenizer import OwnTokenizer, Tokenizer

CACHE_VERSION = 1  # part of every key: raise it when the same input should give other tokens


@dataclass(frozen=True)
class DataSettings:
    data: tuple[str, ...] = ()
    """Files, folders, globs, URLs, or Hub datasets as owner/name[:config[:split]]. Without it,
    the source of Python's standard library."""
    val_data: tuple[str, ...] = ()
    """Held-out text. Without it, 10% of --data is split off."""
    text_field: str | None = None
    """The column of a table that holds the text, if not 'text' or the only text column."""
    encoding: str = "utf-8"
    """The encoding of the text files."""
    max_bytes: int | None = None
    """Read no more than this much of --data."""
    val_bytes: int = 200_000
    """Hold out no more than this much, so that evaluation stays cheap."""
    vocab_size: int = 4096
    """Tokens to learn. A small text gives fewer, a large alphabet more."""

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # a string or a Path is one source, not many letters
            given = getattr(self, name)
            sources = [given] if isinstance(given, str | os.PathLike) else given
            object.__setattr__(self, name, tuple(map(os.fspath, sources)))


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens
    notes: list[str]  # for the user: what was left out, skipped or capped


def prepare(settings: DataSettings, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached."""
    train, val, notes = find_sources(settings)
    folder = Path(os.environ.get("NANOGLU_CACHE") or user_cache_dir("nanoglu"))
    folder.mkdir(parents=True, exist_ok=True)
    stamps, settled = stamp(train + val)
    reading = settings.text_field, settings.encoding, settings.max_bytes, settings.val_bytes
    job = key(stamps, len(train), reading)
    index, scratch = folder / f"{job}.json", folder / f"{job}.scratch"

    @cache
    def read_text() -> dict:
        """Write train.txt and val.txt. It runs only when something is missing from the cache."""
        summary = read_and_split(train, val, settings, scratch)
        if known and known["texts"] != summary["texts"]:
            index.unlink()
            raise UserError("the text has changed since it was cached; run the command again")
        return summary

    with wait_for(folder / f"{job}.lock"):
        scratch.mkdir(exist_ok=True)
        try:
            known = json.loads(index.read_bytes()) if index.exists() else None
            summary = known or read_text()
            texts = {name: text.Text(**values) for name, values in summary["texts"].items()}
            if tokenizer is None:
                path = folder / f"{key(texts['train'].digest, settings.vocab_size)}.model"
                if not path.exists():
                    read_text()
                    write_whole(path, train_tokenizer(scratch / "train.txt", settings), scratch)
                tokenizer = OwnTokenizer(path.read_bytes())
            tokens = {}
            for name, content in texts.items():
                vocabulary = tokenizer.digest, tokenizer.bos, tokenizer.eos
                path = folder / f"{key(content.digest, vocabulary)}.tokens"
                if not path.exists():
                    read_text()
                    with replacing(path, scratch) as partial:
                        tokenize(scratch / f"{name}.txt", tokenizer, partial)
                tokens[name] = Tokens(path, tokenizer.size, content)
            if settled and not known:
                write_whole(index, json.dumps(summary), scratch)
        finally:
            shutil.rmtree(scratch)
    return Corpus(tokenizer, tokens["train"], tokens["val"], notes + summary["notes"])


def find_sources(
    settings: DataSettings,
) -> tuple[list[sources.Source], list[sources.Source], list[str]]:
    train, left_out = sources.find(settings.data, settings.encoding)
    val, more = sources.find(settings.val_data, settings.encoding)
    notes = []
    if left_out := left_out + more:
        names = ", ".join(path.name for path in left_out[:5]) + (", ..." if left_out[5:] else "")
        notes.append(f"left out {count(len(left_out), 'hidden or binary file')}: {names}")
    if shared := set(train) & set(val):
        train = [source for source in train if source not in shared]
        if not train:
            raise UserError("--val-data is all of --data; held-out text must be other text")
        notes.append(f"not training on {count(len(shared), 'file')} that --val-data also names")
    return train or sources.standard_library(), val, notes


def stamp(found: Sequence[sources.Source]) -> tuple[list[object], bool]:
    """What changes when a source does, without reading it, and whether that can be relied on.

    A file written a moment ago may change again within the same tick of its file system's clock.
    """
    stamps: list[object] = []
    newest = 0.0
    for source in found:
        stamps.append(str(source))
        for path in sources.local_files(source):
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            newest = max(newest, status.st_ctime)
    return stamps, time.time() - newest > 2


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, parts]).encode()).hexdigest()[:32]


def wait_for(path: Path) -> FileLock:
    lock = FileLock(path)
    try:
        with lock.acquire(timeout=3):
            pass
    except Timeout:
        note("waiting for another process that is preparing the same text")
    return lock


def read_and_split(
    train: list[sources.Source], val: list[sources.Source], settings: DataSettings, scratch: Path
) -> dict:
    def gather(found: list[sources.Source], name: str, cap: int | None) -> text.Gathered:
        return text.gather(found, settings.text_field, settings.encoding, cap, scratch / name)

    given = gather(val, "given.raw", settings.val_bytes) if val else None
    whole = gather(train, "whole.raw", settings.max_bytes)
    tenth = math.ceil(whole.size * text.HELD_OUT)
    budget = 0 if given else min(tenth, settings.val_bytes)
    kept, held = text.split(whole, budget, scratch / "train.txt", scratch / "val.txt")
    if given:
        held, _ = text.split(given, 0, scratch / "val.txt", scratch / "nothing.txt")
    notes = []
    if skipped := whole.skipped + (given.skipped if given else 0):
        notes.append(f"skipped {count(skipped, 'empty document')}")
    if whole.capped:
        notes.append(f"stopped reading at --max-bytes {settings.max_bytes}")
    if given.capped if given else 0 < budget < tenth:
        notes.append(f"held-out text is capped at --val-bytes {settings.val_bytes}")
    return {"texts": {"train": asdict(kept), "val": asdict(held)}, "notes": notes}


def train_tokenizer(path: Path, settings: DataSettings) -> bytes:
    note("training a tokenizer")
    size = min(max(2_000_000, 500 * settings.vocab_size), 32_000_000)
    return OwnTokenizer.train(text.spread_sample(path, size), settings.vocab_size).model


def tokenize(source: Path, tokenizer: Tokenizer, target: Path) -> None:
    dtype = token_type(tokenizer.size)
    between = list(dict.fromkeys([tokenizer.eos, tokenizer.bos]))
    boundary = [tokenizer.bos]  # nothing ends before the first document
    stretches = text.passages(source)
    with (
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
                    boundary = between
            file.write(np.concatenate(runs, dtype=dtype, casting="unsafe").tobytes())
            bar.update(len("".join(texts).encode()))
