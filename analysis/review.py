"""The lines with which a run ends. Each says what was measured, and none gives advice."""

import math
import os
from dataclasses import replace

from analysis.copying import describe_copies, find_copies
from analysis.summary import has_short_documents
from common.messages import (
    INDENT,
    UserError,
    command_line,
    note,
    printable,
    screen_width,
    short,
    wrapped,
)
from data.chat.packing import Packed
from data.overlap import share_in
from data.spelling import InMemory, spelt, unseen_tokens
from data.tokenizer import Tokenizer
from model import Llama
from runtime.evaluation import score
from runtime.generation import Prompt, Sample, Sampling
from runtime.store.checkpoint import Checkpoint
from runtime.store.lineage import corpus_of, run_of
from runtime.store.metrics import Line, read_log, series
from runtime.store.provenance import weights_digest
from runtime.store.run import Run
from sample import stream, write_samples

LONG_SAMPLES, SHORT_SAMPLES = 4, 12


def show_results(run: Run) -> None:
    """Print what the best checkpoint writes, or how it answers a question, and the figures."""
    if not run.writes:
        return
    run.optimizer.state.clear()  # It is saved, and its memory makes room for the best model.
    best = Checkpoint.open(run.folder)
    model, is_short = best.load(run.settings.device), has_short_documents(run.corpus)
    step = run.best.get("step", run.step)
    note(f"\n{'Samples' if is_short else 'A sample'} from the best checkpoint, of step {step:,}:\n")
    question, samples = _write(
        run, model, best.tokenizer, SHORT_SAMPLES if is_short else LONG_SAMPLES
    )
    shown = "\n".join(samples) if is_short else question + samples[0]
    print(printable(shown.expandtabs()), flush=True)
    more = command_line("sample", short(run.folder))
    note(f"\nFor more: {more} --chat\n" if run.corpus.chats else f"\nFor more: {more}\n")
    lines = {
        "result": _describe_result(run),
        "curve": _describe_curve(read_log(run.folder)),
        "parent": _describe_parent(run, model),
        "copying": describe_copies(samples, find_copies(samples, run.corpus), run.corpus),
    }
    width = min(screen_width() or 100, 100)
    for label, text in lines.items():
        if text:
            note(wrapped(label.ljust(INDENT) + text, width))


def _write(run: Run, model: Llama, tokenizer: Tokenizer, number: int) -> tuple[str, list[str]]:
    """Some samples and, for conversations, the held-out question that they answer."""
    how = Sampling(max_new_tokens=128, seed=run.settings.seed, num_samples=number)
    question: list[int] = []
    if isinstance(run.corpus.val, Packed):
        question, _ = run.corpus.val.first_exchange()
        samples = [Sample(n, tokenizer, Prompt(question), how) for n in range(number)]
        pieces = write_samples(model, samples, how, how.generator())
    else:
        pieces = stream(model, tokenizer, how)
    texts = [""] * number
    for which, piece in pieces:
        texts[which] += piece
    return tokenizer.decode(question), texts


def _describe_result(run: Run) -> str:
    if not run.best:
        return ""
    result = f"{run.best['val_bpb']:.2f} bits a byte on held-out text, where lower is better."
    if pairs := run.record.get("yardsticks", {}).get("bigram_bpb"):
        result += f" Counting which token follows which scores {pairs:.2f}."
    if run.best["val_loss"] > math.log(run.config.vocab_size):
        result += " The model is worse than a uniform guess."
    if not run.best["step"]:
        result += " Fine-tuning never beat the weights that it began with, so best/ holds those."
    return result


def _describe_curve(lines: list[Line]) -> str:
    steps, bits = series(lines, "val_bpb")
    if len(steps) < 2:
        return ""
    lowest = bits.index(min(bits))
    if bits[-1] > bits[lowest]:
        return (
            f"The held-out loss turned up after step {steps[lowest]:,}: from {bits[lowest]:.3f} "
            f"bits a byte there to {bits[-1]:.3f} at step {steps[-1]:,}."
        )
    way = "was still falling" if bits[-1] < bits[-2] else "had stopped falling"
    return (
        f"The held-out loss {way}: {bits[-2]:.3f} bits a byte at step {steps[-2]:,}, and "
        f"{bits[-1]:.3f} at step {steps[-1]:,}."
    )


def _describe_parent(run: Run, model: Llama) -> str:
    """What fine-tuning has gained on its own text, and forgotten of the parent's."""
    before = run.record.get("parent_scores")
    if not (before and run.best and run.settings.init_from):
        return ""
    said = (
        f"On this held-out text the model went from {before['val_bpb']:.2f} to "
        f"{run.best['val_bpb']:.2f} bits a byte."
    )
    try:
        return f"{said} {_describe_forgetting(run, model, run.settings.init_from)}".strip()
    except (UserError, OSError) as error:
        return f"{said} Its parent's own held-out text is not scored, since {error}."


def _describe_forgetting(run: Run, model: Llama, source: str) -> str:
    if not os.path.exists(source) or not run_of(parent := Checkpoint.open(source)):
        return ""
    if weights_digest(parent) != run.record["init_weights"]:
        raise UserError(f"{short(source)} has changed")
    text, tokenizer = corpus_of(parent).val, parent.tokenizer
    if text.text == run.corpus.val.text:
        return "It is also its parent's."
    if not (sketch := run.corpus.sketch):
        return ""
    if not isinstance(text, Packed):
        ids = unseen_tokens(text, tokenizer, sketch)
        if not len(ids):
            raise UserError("this run has trained on it")
        text = InMemory(ids, tokenizer)
    elif share_in(spelt(text, tokenizer), sketch._replace(windows=sketch.windows[:0])):
        raise UserError("this run has trained on some of it")
    settings = replace(run.settings, context=min(parent.config.context, run.settings.context))
    models = parent.load(settings.device), model
    then, now = (score(each, text, settings)["val_bpb"] for each in models)
    return f"On its parent's held-out text it went from {then:.2f} to {now:.2f}."
