"""From a run's text settings to its tokenizer and token files, which are built once and cached."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.files import cache_folder, is_ids
from common.messages import UserError, count, few, note, progress
from data import holdout, text
from data.batches import Text, Tokens, token_type
from data.cache import CachedText, data_code, is_intact, key
from data.chat import packing, template
from data.gathering import gather
from data.readers.sources import Reader
from data.readers.tokens import open_ids
from data.tokenizer import OwnTokenizer, Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens
    chats: bool = False  # whether it has conversations
    code: str = ""  # the digest of the code that made the token files
    digest: str = ""  # and of the tokenizer that did
    notes: list[str] = field(default_factory=list)  # what was left out, skipped or capped
    rules: int = Reader.rules  # by which the text was read
    shapes: str = "as the run stored it"  # the files, columns or shapes that were read

    @property
    def texts(self) -> dict[str, Any]:
        return {"training": asdict(self.train.text), "held-out": asdict(self.val.text)}

    def fit(self, settings: "Settings") -> "Settings":
        """Settle --fit-context and --max-epochs."""
        if settings.fit_context and self.chats:  # An answer needs its question in view.
            needed = 32 * math.ceil(self.train.context_needed() / 32)  # type: ignore[attr-defined]
            settings = replace(settings, context=max(settings.context, min(needed, 4096)))
        self.check_enough(settings.context)
        return replace(settings.within(self.train.epoch(settings.context)), fit_context=False)

    def check_enough(self, context: int) -> None:
        if self.train.count <= context:
            raise UserError(
                f"the training text has {count(self.train.count, 'token')}, too few for "
                f"--context {context}; give more text or a shorter context"
            )
        if self.val.scored < 1:
            raise UserError("no text is left to hold out; give more text, or --val-data")


def prepare(
    settings: "Settings", tokenizer: Tokenizer | None = None, reader: Reader | None = None
) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached."""
    reader = reader or Reader(settings)
    if reader.reads_ids and any(map(is_ids, settings.data + settings.val_data)):
        return Corpus(**open_ids(settings, tokenizer))
    with CachedText(settings, reader, find_sources, read_and_split).locked() as cache:
        summary = cache.index or cache.read  # The text is read only if the cache lacks something.
        texts = {name: Text(**values) for name, values in summary["texts"].items()}
        if tokenizer is None:
            size = settings.tokens_to_learn(texts["train"].size)
            kind = "chars" if settings.tokenizer == "chars" else size
            name = f"{key(texts['train'].digest, kind, data_code())}.model"
            source = cache.scratch / "train"
            path = cache.get(name, lambda to: to.write_bytes(train_tokenizer(source, kind).model))
            tokenizer = OwnTokenizer(path.read_bytes())
        notes, write = cache.notes + summary["notes"], tokenize
        if chats := bool(summary["conversations"]):
            tokenizer, write = template.for_conversations(tokenizer), packing.tokenize
        paths = [_token_file(t, tokenizer, chats, data_code()) for t in texts.values()]
        for part, path in zip(texts, paths, strict=True):
            cache.get(path.name, partial(write, cache.scratch / part, tokenizer))
        cache.write_index(summary)
    if chats:
        notes += template.describe_ignored(tokenizer, summary["messages"])
    train, val = map(partial(_open, tokenizer, chats), paths, texts.values())
    origin = data_code(), tokenizer.digest, notes, reader.rules, summary["shapes"]
    return Corpus(tokenizer, train, val, chats, *origin)


def find_cached(tokenizer: Tokenizer, record: dict[str, Any]) -> Corpus | None:
    """The corpus of the run whose run.json is `record`, if the cache still has its tokens."""
    texts = [Text(**values) for values in record["texts"].values()]
    chats, code = record["conversations"], record["data_code"]
    digest = record.get("tokenizer") or tokenizer.digest  # from before a checkpoint added BOS
    paths = [_token_file(content, tokenizer, chats, code, digest) for content in texts]
    if not all(map(is_intact, paths)):
        return None
    train, val = map(partial(_open, tokenizer, chats), paths, texts)
    return Corpus(tokenizer, train, val, chats, code, digest, rules=record["reader"])


def _token_file(
    content: Text, tokenizer: Tokenizer, chats: bool, code: str, digest: str | None = None
) -> Path:
    vocabulary: list[object] = [digest or tokenizer.digest, tokenizer.bos, tokenizer.eos]
    if chats:
        vocabulary += [tokenizer.template, tokenizer.ends, "in segments"]
    parts = [content.digest, vocabulary]
    if code:
        parts.append(code)
    return cache_folder() / f"{key(*parts)}.tokens"


def _open(tokenizer: Tokenizer, chats: bool, path: Path, content: Text) -> Tokens:
    if chats:
        return packing.Packed(path, content)
    return Tokens(path, tokenizer.size, content)


def find_sources(settings: "Settings", reader: Reader) -> tuple[list, list, list[str]]:
    """The sources of the training text, those of --val-data, and notes on them."""
    named, val = reader.find(settings.data), reader.find(settings.val_data)
    reader.check(named + val)
    held, notes = set(map(reader.identity, val)), reader.take_notes()
    train = [source for source in named if not held or reader.identity(source) not in held]
    if named and not train:
        return named, [], [*notes, "--val-data is all of --data, so a part of that is held out"]
    if shared := len(named) - len(train):
        notes.append(f"not training on {count(shared, 'file')} that --val-data also names")
    return train or text.standard_library(), val, notes


def read_and_split(
    train: list, val: list, settings: "Settings", reader: Reader, folder: Path
) -> dict[str, Any]:
    """Write the texts `train` and `val` in a folder, and return a summary of them."""
    kept, held, cap, notes = folder / "train", folder / "val", settings.val_bytes, []
    given = gather(reader, val, cap, folder / "given") if val else None
    reader.shapes.clear()
    whole = gather(reader, train, settings.max_bytes, folder / "whole")
    by_content = settings.hold_out == "by-content"
    if given:
        holdout.split(given, [], held, kept)
        holdout.split(whole, [], kept, folder / "nothing", mixing=by_content)
        capped, unseen = given.capped, holdout.without_shared(held.read_bytes(), kept)
    if given and (by_content or reader.distrusts_val_data) and len(unseen) < 0.05 * given.size:
        given = None
        notes.append("--val-data is a copy of text in --data, so a part of --data is held out")
    if not given:
        choose = holdout.by_content if by_content else holdout.by_position
        spans, capped = choose(whole, cap) if cap else ([], False)
        holdout.split(whole, spans, kept, held, mixing=by_content and cap > 0)
        unseen = holdout.without_shared(held.read_bytes(), kept)
    whole.path.unlink()
    if not kept.stat().st_size:
        raise UserError("no text is left to train on; give more text")
    if shared := held.stat().st_size - len(unseen):
        share = max(0.001, shared / held.stat().st_size)
        fate = "which flatters the held-out loss"
        if by_content and unseen:
            held.write_bytes(unseen)
            fate = "so that part is not scored"
        notes.append(f"{share:.1%} of the held-out text is also in the training text, {fate}")
    skipped, conversations = whole.skipped, whole.conversations
    if given:
        skipped, conversations = skipped + given.skipped, conversations + given.conversations
    remarks = reader.take_notes()
    if skipped:
        remarks.append(f"skipped {count(skipped, 'empty document')}")
    if whole.capped:
        unread = f"; nothing was read of {few(whole.unread)}" if whole.unread else ""
        remarks.append(f"stopped reading at --max-bytes {settings.max_bytes}{unread}")
    if capped:
        remarks.append(f"held-out text is capped at --val-bytes {cap}")
    return reader.summary() | {
        "texts": {path.name: asdict(text.describe(path)) for path in (kept, held)},
        "notes": remarks + notes,
        "conversations": conversations,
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
