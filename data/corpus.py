"""From a run's text settings to its tokenizer and token files, which are built once and cached."""

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.files import cache_folder, is_ids
from common.messages import UserError, count, note, progress
from data import text
from data.batches import Text, Tokens, token_type
from data.cache import CachedText, data_code, key
from data.chat import packing, template
from data.overlap import Sketch
from data.readers.sources import Reader
from data.readers.tokens import open_unseen_ids
from data.seals import is_intact
from data.splitting import read_and_split
from data.tokenizer import OwnTokenizer, Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings

MOST_UNKNOWN = 0.01  # of a text's characters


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
    sketch: Sketch | None = None  # of the training text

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
    settings: "Settings", tokenizer: Tokenizer | None = None, parents: Sketch | None = None
) -> Corpus:
    """Tokenize the text with `tokenizer`, or with one trained on it, unless that is cached.

    `parents` is the sketch of what the model has trained on before, which is never held out.
    """
    if any(map(is_ids, settings.data + settings.val_data)):
        return Corpus(**open_unseen_ids(settings, tokenizer, parents))
    return prepare_with(Reader(settings), read_and_split, settings, tokenizer, parents)


def prepare_with(
    reader: Reader,
    split: Callable,
    settings: "Settings",
    tokenizer: Tokenizer | None,
    parents: Sketch | None,
) -> Corpus:
    if tokenizer:
        reader.meet(tokenizer)
    with CachedText(settings, reader, split, parents).locked() as cache:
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

        def write_tokens(source: Path, target: Path) -> None:
            if reader.rules == Reader.rules:  # A stored run goes on as it began.
                _check_known(source, tokenizer)
            write(source, tokenizer, target)

        for part, path in zip(texts, paths, strict=True):
            cache.get(path.name, partial(write_tokens, cache.scratch / part))
        name = f"{key(texts['train'].digest, data_code())}.sketch"
        sketch = Sketch.read(cache.get(name, partial(shutil.copy, cache.scratch / "sketch")))
        cache.write_index(summary)
    if chats:
        notes += template.describe_ignored(tokenizer, summary["messages"])
    train, val = map(partial(_open, tokenizer, chats), paths, texts.values())
    origin = data_code(), tokenizer.digest, notes, reader.rules, summary["shapes"]
    return Corpus(tokenizer, train, val, chats, *origin, sketch)


def _check_known(source: Path, tokenizer: Tokenizer) -> None:
    if (share := tokenizer.unknown_share(text.spread_sample(source, 200_000))) > MOST_UNKNOWN:
        raise UserError(
            f"this tokenizer turns {share:.0%} of the text into <unk>, which a model can neither "
            "learn nor write; take a tokenizer that knows its characters, such as --tokenizer bpe"
        )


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
