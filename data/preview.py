"""A quick look at a text, for a dry run: it reads the beginning and caches no tokens."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from common.files import is_ids
from common.messages import UserError
from data import holdout, text
from data.chat.conversations import messages_of
from data.corpus import prepare, train_tokenizer
from data.gathering import gather
from data.readers.sources import Reader
from data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from configs.settings import Settings

LOCAL, REMOTE = 2**26, 2**21  # bytes that are read
SAMPLE = 2**20  # and that are tokenized


class Preview(NamedTuple):
    shapes: str
    first: str  # how the first document begins
    notes: list[str]
    tokens: int  # to train on, estimated
    whole: bool  # or else there are more
    vocab_size: int


def preview(settings: "Settings", tokenizer: Tokenizer | None) -> Preview:
    if any(map(is_ids, settings.data + settings.val_data)):
        corpus = prepare(settings, tokenizer)
        shown = corpus.tokenizer.decode(corpus.train.read(0, min(200, corpus.train.count)))
        return Preview(
            corpus.shapes, shown, corpus.notes, corpus.train.count, True, corpus.tokenizer.size
        )
    reader = Reader(settings)
    found, _, notes = reader.find_all(settings)
    limit = LOCAL if all(map(reader.local_files, found)) else REMOTE
    cap = min(settings.max_bytes or limit, limit)
    with TemporaryDirectory() as folder:
        head, kept = Path(folder, "head"), Path(folder, "kept")
        read = gather(reader, found, cap, head)
        with head.open("rb") as file:
            first = file.read(min(abs(list(read.lengths())[0]), SAMPLE))
        spans: list[holdout.Span] = []
        if not settings.val_data:
            spans, _ = holdout.by_content(read, settings.val_bytes)
        holdout.split(read, spans, kept, Path(folder, "held"))
        size = text.describe(kept).size
        if not size:
            raise UserError("no text is left to train on; give more text")
        whole = not read.capped or cap == settings.max_bytes
        sample = text.spread_sample(kept, SAMPLE)
        vocab_size = settings.vocab_size
        if not tokenizer:
            vocab_size = settings.tokens_to_learn(size) if whole else vocab_size
            kind = "chars" if settings.tokenizer == "chars" else vocab_size
            tokenizer = train_tokenizer(kept, kind, SAMPLE)
            vocab_size = (
                tokenizer.size if size <= SAMPLE or settings.tokenizer != "bpe" else vocab_size
            )
    ids = sum(map(len, tokenizer.encode_passages(sample)))
    tokens = round(ids * size / max(1, len("".join(sample).encode()))) + read.documents
    shown = first.decode(errors="ignore")
    if shown.startswith("\0") and len(first) < SAMPLE:
        shown = "\n".join(f"{m['role']}: {m['content']}" for m in messages_of(shown))
    notes += reader.take_notes()
    return Preview(reader.summary()["shapes"], shown, notes, tokens, whole, vocab_size)
