"""A quick look at a text, for a dry run: it reads the beginning and leaves nothing in the cache."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from data import text
from data.chat.conversations import messages_of
from data.corpus import find_sources, train_tokenizer
from data.messages import UserError
from data.readers.finding import local_files
from data.readers.reading import Reading, unescape
from data.settings import DataSettings
from data.tokenizer import OwnTokenizer, Tokenizer

LOCAL, REMOTE = 2**26, 2**21  # bytes that are read
SAMPLE = 2**20  # and that are tokenized


class Preview(NamedTuple):
    shapes: str
    first: str  # how the first document begins
    notes: list[str]
    tokens: int  # to train on, estimated
    whole: bool  # or else there are more
    vocab_size: int


def preview(settings: DataSettings, tokenizer: Tokenizer | None) -> Preview:
    reading = Reading(unescape(settings.split_on or ""))
    found, _, notes = find_sources(settings, reading)
    limit = LOCAL if all(any(local_files(source)) for source in found) else REMOTE
    cap = min(settings.max_bytes or limit, limit)
    with TemporaryDirectory() as folder:
        head, kept = Path(folder, "head"), Path(folder, "kept")
        read = text.gather(found, settings.text_field, settings.encoding, cap, head, reading)
        with head.open("rb") as file:
            first = file.read(min(list(read.lengths())[0], SAMPLE))
        held = 0 if settings.val_data else min(read.size * text.HELD_OUT, settings.val_bytes)
        size = text.split(read, int(held), kept, Path(folder, "held"))[0].size
        if not size:
            raise UserError("no text is left to train on; give more text")
        whole = not read.capped or cap == settings.max_bytes
        sample = text.spread_sample(kept, SAMPLE)
        vocab_size = settings.vocab_size
        if not tokenizer:
            vocab_size = settings.tokens_to_learn(size) if whole else vocab_size
            sized = replace(settings, vocab_size=vocab_size)
            tokenizer = OwnTokenizer(train_tokenizer(kept, sized, SAMPLE))
            vocab_size = (
                tokenizer.size if size <= SAMPLE or settings.tokenizer != "bpe" else vocab_size
            )
    ids = sum(map(len, tokenizer.encode_passages(sample)))
    tokens = round(ids * size / max(1, len("".join(sample).encode()))) + read.documents
    shown = first.decode(errors="ignore")
    if shown.startswith("\0") and len(first) < SAMPLE:
        shown = "\n".join(f"{m['role']}: {m['content']}" for m in messages_of(shown))
    notes += reading.take_notes(read.size)
    return Preview(reading.describe(), shown, notes, tokens, whole, vocab_size)
