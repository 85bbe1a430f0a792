"""A corpus ready to train on: its tokenizer and token files, built once and cached."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from data import _cache, _chat, _overlap, _packing, sources, text
from data._download import Dropped, hide_secrets
from data._finding import Loose, Missing
from data._reading import Reading, few, unescape
from data.batches import Tokens, token_type
from data.files import _naming, replacing, write_whole
from data.messages import UserError, count, note, progress
from data.tokenizer import OwnTokenizer, Tokenizer

CACHE_VERSION = 2  # part of every key: raise it when the same input should give other tokens
_RESUMABLE = 2**26  # bytes; less is tokenized again in seconds


@dataclass(frozen=True)
class DataSettings:
    data: tuple[str, ...] = ()
    """Files, folders, archives, globs, URLs, or Hub datasets as owner/name[:config[:split]].
    Without it, the source of Python's standard library."""
    val_data: tuple[str, ...] = ()
    """Held-out text. Without it, 10% of --data is split off."""
    text_field: str | None = None
    """Where a table's text is: a column's name or number, or a dotted path such as data.text."""
    split_on: str | None = field(default=None, kw_only=True)
    """Start a document at each of these, such as a newline (\\n) or <|endoftext|>."""
    encoding: str = "utf-8"
    """The encoding of the text files."""
    max_bytes: int | None = None
    """Read no more than this much of --data."""
    val_bytes: int = 200_000
    """Hold out no more than this much, so that evaluation stays cheap."""
    vocab_size: int = 4096
    """Tokens to learn. A small text gives fewer, a large alphabet more."""
    tokenizer: str = field(default="bpe", kw_only=True)
    """bpe learns --vocab-size tokens, chars has one for each character, and a run, checkpoint
    folder or Hub name lends its own."""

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
    shapes: str = ""  # the columns or shapes that were read

    @property
    def chats(self) -> bool:
        return isinstance(self.train, _packing.Packed)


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
    folder, reading = _cache.folder(), Reading(unescape(settings.split_on or ""), old_reader)
    how = settings.text_field, settings.encoding, settings.max_bytes, settings.val_bytes
    options = [*how, settings.split_on, old_reader]
    names = [
        [Path(hide_secrets(n)).name for n in given] for given in (settings.data, settings.val_data)
    ]
    by_name, missing = key(names, options), None
    try:
        train, val, notes = find_sources(settings, reading)
        stamps, settled = stamp(train + val)
        job = key(stamps, len(train), [isinstance(s, Loose) for s in train + val], options)
    except Missing as error:
        if not (folder / f"{by_name}.json").exists():
            raise
        job, missing, settled = by_name, error, False
        notes = [f"{error}, so the tokens are those that --prepare-only made under that name"]

    folder.mkdir(parents=True, exist_ok=True)
    with wait_for(folder / f"{job}.lock"), _workspace(folder, job) as (scratch, reading.downloads):
        index = folder / f"{job}.json"
        known = json.loads(index.read_bytes()) if _cache.is_sound(index, scratch) else None

        @cache
        def read_text() -> dict:
            """Write train.txt and val.txt. It runs only when the cache lacks something."""
            if missing:
                raise UserError(f"{missing}, and what --prepare-only made does not fit these flags")
            summary = read_and_split(train, val, settings, scratch, reading)
            if known and known["texts"] != summary["texts"]:
                index.unlink()
                raise UserError("the text has changed since it was cached; run the command again")
            return summary

        def cached(name: str, write: Callable[[Path], object]) -> Path:
            if not _cache.is_sound(folder / name, scratch):
                read_text()
                with replacing(folder / name, scratch) as target:
                    write(target)
                _cache.seal(folder / name, scratch)
            return folder / name

        summary = known or read_text()
        texts = {name: text.Text(**values) for name, values in summary["texts"].items()}
        if tokenizer is None:
            kind = "chars" if settings.tokenizer == "chars" else settings.vocab_size
            learn = partial(train_tokenizer, scratch / "train.txt", settings)
            path = cached(
                f"{key(texts['train'].digest, kind)}.model", lambda p: p.write_bytes(learn())
            )
            tokenizer = OwnTokenizer(path.read_bytes())
        vocabulary: list[object] = [tokenizer.digest, tokenizer.bos, tokenizer.eos]
        if summary["conversations"]:
            tokenizer = _chat.for_conversations(tokenizer)
            vocabulary += _chat.template_of(tokenizer), _chat.ends_of(tokenizer)
        tokens: dict[str, Tokens] = {}
        for name, content in texts.items():
            file, source = f"{key(content.digest, vocabulary)}.tokens", scratch / f"{name}.txt"
            if summary["conversations"]:
                path = cached(file, partial(_packing.tokenize, source, tokenizer))
                tokens[name] = _packing.Packed(path, content)
            else:
                path = cached(
                    file, partial(tokenize, source, tokenizer, kept=reading.downloads / file)
                )
                tokens[name] = Tokens(path, tokenizer.size, content)
        for name, wanted in (job, settled and not known), (by_name, portable):
            if wanted:
                write_whole(folder / f"{name}.json", json.dumps(summary), scratch)
                _cache.seal(folder / f"{name}.json", scratch)
    return Corpus(
        tokenizer, tokens["train"], tokens["val"], notes + summary["notes"], summary["shapes"]
    )


@contextmanager
def _workspace(folder: Path, job: str) -> Iterator[tuple[Path, Path]]:
    """A folder that is always removed, and one that outlasts an interruption."""
    scratch, kept = folder / f"{job}.scratch", folder / f"{job}.partial"
    scratch.mkdir(exist_ok=True)
    keeping = False
    try:
        with _naming(scratch):
            yield scratch, kept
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
) -> tuple[list[sources.Source], list[sources.Source], list[str]]:
    reading = reading or Reading()
    train, _ = sources.find(settings.data, settings.encoding, reading)
    val, _ = sources.find(settings.val_data, settings.encoding, reading)
    notes = reading.take_notes()

    def identity(source: sources.Source) -> object:
        return source.resolve() if isinstance(source, Path) and not reading.old else source

    held = set(map(identity, val))
    if shared := {source for source in train if held and identity(source) in held}:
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
        stamps.append(hide_secrets(str(source)))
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
    train: list[sources.Source],
    val: list[sources.Source],
    settings: DataSettings,
    scratch: Path,
    reading: Reading | None = None,
) -> dict:
    reading = reading or Reading()

    def gather(found: list[sources.Source], name: str, cap: int | None) -> text.Gathered:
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
    shared, checked = _overlap.shared_bytes(scratch / "train.txt", scratch / "val.txt")
    if given and not reading.old and shared > max(checked / 2, 0.99 * checked - _overlap.WINDOW):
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
