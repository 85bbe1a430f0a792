"""The text of a stored run, and all that a model and the models before it have trained on."""

import os
import re
from functools import reduce
from pathlib import Path

from common.files import BEST, CONFIG, LAST, PARENTS, SKETCH
from common.messages import UserError, few, note, note_once
from configs.settings import Settings
from data.corpus import Corpus, find_cached, prepare
from data.overlap import Sketch, scan
from data.readers.sources import Reader
from data.spelling import spelt
from data.tokenizer import Tokenizer
from runtime.store.checkpoint import Checkpoint
from runtime.store.earlier.files import misread_conversations
from runtime.store.earlier.reading import prepare_as_then
from runtime.store.folder import read_record, read_run_settings


def prepare_again(
    run: Path, settings: Settings, tokenizer: Tokenizer | None, reread: bool = False
) -> Corpus:
    """The corpus of a stored run. While it is cached, no text is read."""
    record = read_record(run)
    if tokenizer and not reread and (corpus := find_cached(tokenizer, record)):
        return corpus
    if record["reader"] == Reader.rules:
        corpus = prepare(settings, tokenizer, stored_sketch(run / PARENTS))
    else:
        corpus = prepare_as_then(record["reader"], settings, tokenizer)
    if misread_conversations(record, corpus.chats) and (not tokenizer or tokenizer.template):
        note("this run began under an earlier reading of conversations, so its scores may shift")
        return corpus
    for name, before in record["texts"].items():
        if before != (now := corpus.texts[name]):
            names = settings.val_data if name == "held-out" and settings.val_data else settings.data
            origin = few(names) or "the standard library"
            form = "of size {size:,} in {documents:,} documents (hash {digest:.8})"
            raise UserError(
                f"the {name} text from {origin} has changed: it was {form.format(**before)} and is "
                f"{form.format(**now)}; to train on other text, start a new run with --init-from"
            )
    return corpus


def run_of(checkpoint: Checkpoint) -> Path | None:
    """The run that holds a checkpoint, if one does."""
    folder = checkpoint.folder.resolve()
    is_named = re.fullmatch(rf"{BEST}(-\w+)?|{LAST}|step-\d+", folder.name)
    return folder.parent if is_named and (folder.parent / CONFIG).exists() else None


def corpus_of(checkpoint: Checkpoint) -> Corpus:
    if not (run := run_of(checkpoint)):
        raise UserError(f"{checkpoint.folder} is not in a run, so its text is not known")
    return prepare_again(run, read_run_settings(run), checkpoint.tokenizer)


def stored_sketch(path: Path) -> Sketch | None:
    return Sketch.read(path) if path.exists() else None


def trained_on(checkpoint: Checkpoint, generations: int = 20) -> Sketch | None:
    """The sketch that a checkpoint carries, or else one of its run's text and of its parents'."""
    if sketch := stored_sketch(checkpoint.folder / SKETCH):
        return sketch
    if "nanoglu_format_version" not in checkpoint.stored:  # It is a published model.
        return None
    try:
        corpus = corpus_of(checkpoint)
        sketch = corpus.sketch or scan(spelt(corpus.train, corpus.tokenizer))[1]
        parent = read_run_settings(checkpoint.folder.resolve().parent).init_from
        if parent and generations and os.path.exists(parent):
            return merged(sketch, trained_on(Checkpoint.open(parent), generations - 1))
    except (UserError, OSError) as error:
        note_once(f"warning: the score may be of text that the model has trained on, since {error}")
    return sketch


def merged(*sketches: Sketch | None) -> Sketch | None:
    given = [sketch for sketch in sketches if sketch]
    return reduce(Sketch.merged, given) if given else None
