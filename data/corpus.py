"""A corpus ready to train on: its tokenizer and token files, built once and cached."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout

from data import cache, overlap, packing, text
from data.batches import Text, Tokens, token_type
from data.chat import template
from data.files import naming, replacing, write_whole
from data.layout import cache_folder
from data.messages import UserError, count, hide_secrets, note, progress
from data.readers import finding
from data.readers.download import Dropped
from data.readers.finding import Loose, Missing, Source
from data.readers.reading import Reading, few, unescape
from data.settings import DataSettings
from data.tokenizer import OwnTokenizer, Tokenizer

CACHE_VERSION = 2  # part of every key: raise it when the same input should give other tokens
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
    with _Preparation(settings, reading).begun() as job:
        # The documents are read, and split into training and held-out text, only if the cache
        # lacks something. Until then its index stands in for them.
        summary = job.summary()
        texts = {name: Text(**values) for name, values in summary["texts"].items()}

        if tokenizer is None:
            kind = "chars" if settings.tokenizer == "chars" else settings.vocab_size
            path = job.cached(
                f"{key(texts['train'].digest, kind)}.model",
                lambda to: to.write_bytes(train_tokenizer(job.scratch / "train.txt", settings)),
            )
            tokenizer = OwnTokenizer(path.read_bytes())

        chats = bool(summary["conversations"])
        tokenizer = template.for_conversations(tokenizer) if chats else tokenizer
        train, val = (job.tokens(name, texts[name], tokenizer, chats) for name in ("train", "val"))
        job.write_index(portable)
    return Corpus(tokenizer, train, val, job.notes + summary["notes"], summary["shapes"])


def _relative(name: str) -> str:
    with suppress(ValueError):  # On Windows it may be on another drive.
        return Path(os.path.relpath(name)).as_posix() if os.path.isabs(name) else name
    return name


def _file_name(name: str) -> str:
    return Path(name).name


class _Preparation:
    """One text's files in the cache. Its index is a summary of the text, found by the sources'
    names and dates. Every other file is found by a digest of what it was made from."""

    def __init__(self, settings: DataSettings, reading: Reading):
        self.settings, self.reading, self.folder = settings, reading, cache_folder()
        how = settings.text_field, settings.encoding, settings.max_bytes, settings.val_bytes
        options = [*how, settings.split_on, reading.old]
        # What --prepare-only made is found by the sources' paths, absolute or relative.
        # Release 893bc88 stored it by their file names alone.
        given = [[*map(hide_secrets, names)] for names in (settings.data, settings.val_data)]
        whole, relative, bare = (
            [[*map(form, names)] for names in given] for form in (str, _relative, _file_name)
        )
        self.portable = [key("paths", whole, options), key("paths", relative, options)]
        self.missing: Missing | None = None
        try:
            self.train, self.val, self.notes = find_sources(settings, reading)
            found = self.train + self.val
            stamps, self.settled = stamp(found)
            self.key = key(stamps, len(self.train), [isinstance(s, Loose) for s in found], options)
        except Missing as error:
            keys = [*self.portable, key(bare, options)]
            if not (stored := [k for k in keys if (self.folder / f"{k}.json").exists()]):
                raise
            self.key, self.missing, self.settled = stored[0], error, False
            self.notes = [
                f"{error}, so the tokens are those that --prepare-only made under that name"
            ]
        self.index = self.folder / f"{self.key}.json"
        self.scratch = self.folder / f"{self.key}.scratch"  # It is always removed.
        self.kept = reading.downloads = self.folder / f"{self.key}.partial"  # This outlasts Ctrl-C.
        self.indexed: dict | None = None
        self.read: dict | None = None

    @contextmanager
    def begun(self) -> Iterator[Self]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with wait_for(self.folder / f"{self.key}.lock"), _workspace(self.scratch, self.kept):
            if cache.is_intact(self.index, self.scratch):
                self.indexed = json.loads(self.index.read_bytes())
            yield self

    def summary(self) -> dict:
        return self.indexed or self.read_text()

    def read_text(self) -> dict:
        """Write train.txt and val.txt to the scratch folder, once."""
        if self.missing:
            raise UserError(
                f"{self.missing}, and what --prepare-only made does not fit these flags"
            )
        if self.read is None:
            self.read = read_and_split(
                self.train, self.val, self.settings, self.scratch, self.reading
            )
        if self.indexed and self.indexed["texts"] != self.read["texts"]:
            self.index.unlink()
            raise UserError("the text has changed since it was cached; run the command again")
        return self.read

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not cache.is_intact(path, self.scratch):
            self.read_text()
            with replacing(path, self.scratch) as target:
                write(target)
            cache.store_checksum(path, self.scratch)
        return path

    def tokens(self, name: str, content: Text, tokenizer: Tokenizer, chats: bool) -> Tokens:
        vocabulary: list[object] = [tokenizer.digest, tokenizer.bos, tokenizer.eos]
        if chats:
            vocabulary += template.template_of(tokenizer), template.ends_of(tokenizer)
        file, source = f"{key(content.digest, vocabulary)}.tokens", self.scratch / f"{name}.txt"
        if chats:
            return packing.Packed(
                self.cached(file, partial(packing.tokenize, source, tokenizer)), content
            )
        write = partial(tokenize, source, tokenizer, kept=self.kept / file)
        return Tokens(self.cached(file, write), tokenizer.size, content)

    def write_index(self, portable: bool) -> None:
        keys = [self.key] if self.settled and not self.indexed else []
        if portable:
            keys += self.portable
        elif self.missing and self.key != self.portable[0]:  # A resume may start in another folder.
            keys.append(self.portable[0])
        for path in (self.folder / f"{name}.json" for name in keys):
            write_whole(path, json.dumps(self.summary()), self.scratch)
            cache.store_checksum(path, self.scratch)


@contextmanager
def _workspace(scratch: Path, kept: Path) -> Iterator[None]:
    scratch.mkdir(exist_ok=True)
    keeping = False
    try:
        with naming(scratch):
            yield
    except (Dropped, KeyboardInterrupt):
        if keeping := kept.exists() and any(path.stat().st_size for path in kept.iterdir()):
            note(f"the same command goes on from what {kept} holds")
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not keeping:
            shutil.rmtree(kept, ignore_errors=True)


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


def stamp(found: Sequence[Source]) -> tuple[list[object], bool]:
    """What changes when a source does, without reading it, and whether that can be relied on.

    A file written a moment ago may change again within the same tick of its file system's clock.
    """
    stamps: list[object] = []
    newest = 0.0
    for source in found:
        stamps.append(hide_secrets(str(source)))
        for path in finding.local_files(source):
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
        note(f"waiting for another process that is preparing the same text, and holds {path}")
    return lock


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
