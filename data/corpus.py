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

from data import holdout, text
from data.batches import Text, Tokens, token_type
from data.cache import CachedText, code_digest, is_intact, key
from data.files import cache_folder, is_ids
from data.messages import UserError, count, few, hide_secrets, note, progress, unescape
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
    rules: int = text.RULES  # by which the text was read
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
    settings: "Settings", tokenizer: Tokenizer | None = None, rules: int = text.RULES
) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached."""
    if rules == text.RULES and any(map(is_ids, settings.data + settings.val_data)):
        from data.readers.tokens import open_ids

        return Corpus(**open_ids(settings, tokenizer))
    reader = choose_reader(settings, rules)
    with CachedText(settings, reader, find_sources, read_and_split).locked() as cache:
        summary = cache.index or cache.read  # The text is read only if the cache lacks something.
        texts = {name: Text(**values) for name, values in summary["texts"].items()}
        if tokenizer is None:
            size = settings.tokens_to_learn(texts["train"].size)
            kind = "chars" if settings.tokenizer == "chars" else size
            name = f"{key(texts['train'].digest, kind, code_digest())}.model"
            source = cache.scratch / "train"
            path = cache.get(name, lambda to: to.write_bytes(train_tokenizer(source, kind).model))
            tokenizer = OwnTokenizer(path.read_bytes())
        notes, write = cache.notes + summary["notes"], tokenize
        if chats := bool(summary["conversations"]):
            from data.chat import packing, template

            tokenizer, write = template.for_conversations(tokenizer), packing.tokenize
        paths = [_token_file(t, tokenizer, chats, code_digest()) for t in texts.values()]
        for part, path in zip(texts, paths, strict=True):
            cache.get(path.name, partial(write, cache.scratch / part, tokenizer))
        cache.write_index(summary)
    notes += template.describe_ignored(tokenizer, summary["messages"]) if chats else []
    train, val = map(partial(_open, tokenizer, chats), paths, texts.values())
    origin = code_digest(), tokenizer.digest, notes, rules, summary["shapes"]
    return Corpus(tokenizer, train, val, chats, *origin)


def prepare_again(
    settings: "Settings", tokenizer: Tokenizer | None, record: dict[str, Any], reread: bool = False
) -> Corpus:
    """The corpus of the run whose run.json is `record`. While it is cached, no text is read."""
    rules, code = record.get("reader", 1), record.get("data_code", "")
    texts = [Text(**values) for values in record["texts"].values()]
    chats = record.get("conversations", rules == 3)
    if tokenizer and not reread:  # The record has its digest from before a checkpoint added BOS.
        digest = record.get("tokenizer") or tokenizer.digest
        paths = [_token_file(t, tokenizer, chats, code, digest) for t in texts]
        if all(map(is_intact, paths)):
            train, val = map(partial(_open, tokenizer, chats), paths, texts)
            return Corpus(tokenizer, train, val, chats, code, digest, rules=rules)
    corpus = prepare(settings, tokenizer, rules)
    if corpus.chats and rules == 2 and (not tokenizer or tokenizer.template):
        note("this run began under an earlier reading of conversations, so its scores may shift")
        return corpus
    for name, before in record["texts"].items():
        if before != (now := corpus.texts[name]):
            names = settings.val_data if name == "held-out" and settings.val_data else settings.data
            origin = few([*map(hide_secrets, names)]) or "the standard library"
            form = "of size {size:,} in {documents:,} documents (hash {digest:.8})"
            raise UserError(
                f"the {name} text from {origin} has changed: it was {form.format(**before)} and is "
                f"{form.format(**now)}; to train on other text, start a new run with --init-from"
            )
    return corpus


def _token_file(
    content: Text, tokenizer: Tokenizer, chats: bool, code: str, digest: str | None = None
) -> Path:
    vocabulary: list[object] = [digest or tokenizer.digest, tokenizer.bos, tokenizer.eos]
    vocabulary += [tokenizer.template, tokenizer.ends, "in segments"] * chats
    return cache_folder() / f"{key(content.digest, vocabulary, *filter(None, [code]))}.tokens"


def _open(tokenizer: Tokenizer, chats: bool, path: Path, content: Text) -> Tokens:
    if chats:
        from data.chat.packing import Packed

        return Packed(path, content)
    return Tokens(path, tokenizer.size, content)


def choose_reader(settings: "Settings", rules: int = text.RULES) -> text.Reader:
    marker = unescape(settings.split_on or "")
    how = settings.encoding, settings.text_field, marker, settings.keep_marker, rules
    if all(map(text.is_plain, settings.data + settings.val_data)) and not settings.text_field:
        return text.Reader(*how)
    from data.readers.sources import AnyReader

    return AnyReader(*how)


def find_sources(settings: "Settings", reader: text.Reader) -> tuple[list, list, list[str]]:
    """The sources of the training text, those of --val-data, and notes on them."""

    def identity(source: text.Source) -> object:
        return source.resolve() if isinstance(source, Path) and reader.rules > 1 else source

    named, val = reader.find(settings.data), reader.find(settings.val_data)
    reader.check(named + val)
    held, notes = set(map(identity, val)), reader.take_notes()
    train = [source for source in named if not held or identity(source) not in held]
    if named and not train:
        return named, [], [*notes, "--val-data is all of --data, so a part of that is held out"]
    if shared := len(named) - len(train):
        notes.append(f"not training on {count(shared, 'file')} that --val-data also names")
    return train or text.standard_library(), val, notes


def read_and_split(
    train: list, val: list, settings: "Settings", reader: text.Reader, folder: Path
) -> dict[str, Any]:
    """Write the texts `train` and `val` in a folder, and return a summary of them."""
    kept, held, cap, notes = folder / "train", folder / "val", settings.val_bytes, []
    given = text.gather(reader, val, cap, folder / "given") if val else None
    reader.shapes.clear()
    whole = text.gather(reader, train, settings.max_bytes, folder / "whole")
    by_content = settings.hold_out == "by-content"
    if given:
        holdout.split(given, [], held, kept)
        holdout.split(whole, [], kept, folder / "nothing", mixing=by_content)
        capped, unseen = given.capped, holdout.without_shared(held.read_bytes(), kept)
    if given and (by_content or reader.rules == text.RULES) and len(unseen) < 0.05 * given.size:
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
    skipped = whole.skipped + (given.skipped if given else 0)
    unread = f"; nothing was read of {few(whole.unread)}" * bool(whole.unread)
    remarks = {
        f"skipped {count(skipped, 'empty document')}": skipped,
        f"stopped reading at --max-bytes {settings.max_bytes}{unread}": whole.capped,
        f"held-out text is capped at --val-bytes {cap}": capped,
    }
    return reader.summary() | {
        "texts": {path.name: asdict(text.describe(path)) for path in (kept, held)},
        "notes": [*reader.take_notes(), *filter(remarks.get, remarks), *notes],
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
