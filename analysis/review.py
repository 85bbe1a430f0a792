"""The lines with which a run ends: its loss, whether it copies, and what to try."""

import os
import textwrap
from contextlib import suppress
from dataclasses import replace

from analysis import advice
from analysis.summary import describe_end, has_short_documents, outside_embedding
from analysis.yardsticks import BLOCK, SEARCHED_BLOCKS, longest_copy
from common.files import CONFIG
from common.messages import UserError, command_line, count, note, printable, short
from configs.settings import Settings
from data.chat.packing import Packed
from runtime.generation import Sampling
from runtime.optimizer import default_lr
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import locked
from runtime.store.metrics import Line, read_log, series
from runtime.store.run import Run
from sample import continue_ids, stream

COPYING = 32  # tokens in a row, from which a shared passage is no common phrase


def _describe_result(run: Run) -> str:
    result = f"{run.best['val_bpb']:.2f} bits a byte on held-out text, where lower is better."
    if pairs := run.record.get("yardsticks", {}).get("bigram_bpb"):
        result += f" Counting which token follows which scores {pairs:.2f}."
    if not run.best["step"]:
        result += " Fine-tuning never beat the weights that it began with, so best/ holds those."
    return result


def _describe_copy(run: Run, tokens: int, passage: str, is_document: bool) -> str:
    part = "a part of " if run.corpus.train.count > SEARCHED_BLOCKS * BLOCK else ""
    if is_document:
        return "The sample copies a whole document of the training text."
    verdict = "The sample copies" if tokens >= COPYING else "The sample is its own"
    shown = " ".join(passage.split())
    return (
        f"{verdict}. The longest passage that it shares with {part}the training text has "
        f'{count(tokens, "token")}: "{shown[:60]}{"..." if shown[60:] else ""}"'
    )


def _reason(chosen: str, signs: advice.Signs, settings: Settings) -> str:
    if chosen == advice.TEXT:
        cause = ""
        if signs.epochs > 1:
            cause = ": it is starting to learn that by heart"
            if settings.val_data:
                cause += ", unless the held-out text is of another kind"
        return (
            f"After {signs.epochs:.1f} epochs its loss is {signs.gap:.1f} nats lower on its "
            f"training text than on held-out text{cause}. More text changes the held-out part, so "
            "its figure will not compare with this one."
        )
    if chosen in (advice.FASTER, advice.SLOWER):
        return f"It trained at {settings.lr:g}, where the default is {default_lr(settings):g}."
    if settings.init_from:
        return "It shows no sign of running out of text."
    return (
        f"It has trained on {signs.tokens_a_parameter:,.1f} tokens for each parameter outside the "
        f"embedding, which is {'few' if chosen == advice.STEPS else 'plenty'}."
    )


def _flags_for_more_text(run: Run) -> list[str]:
    settings = run.settings
    if any("--max-bytes" in line for line in run.corpus.notes) and settings.max_bytes:
        return ["--max-bytes", str(2 * settings.max_bytes)]
    sources = [short(s) if os.path.isabs(s) else s for s in settings.shown()["data"]]
    uncapped = ["--max-bytes", "None"] if settings.max_bytes else []
    return ["--data", *sources, "MORE_TEXT" if sources else "A_LARGER_TEXT", *uncapped]


def _advise(run: Run, lines: list[Line]) -> tuple[str, str]:
    """What would help most and why, and the command."""
    settings = replace(run.settings, steps=run.step)
    parameters = outside_embedding(run.config, run.record["parameters"])
    signs = advice.read_signs(lines, settings.tokens, run.record["epoch_tokens"], parameters)
    chosen = advice.choose(signs)
    if settings.init_from and chosen == advice.SIZE:  # --init-from fixes the size.
        chosen = advice.STEPS
    if chosen != advice.TEXT and not run.best.get("step", 1):
        chosen = advice.SLOWER
    elif chosen != advice.TEXT and (settings.lr or 0) < default_lr(settings) / 4:
        chosen = advice.FASTER
    run.record["advice"] = chosen
    flags = (
        _flags_for_more_text(run) if chosen == advice.TEXT else advice.flags_for(chosen, settings)
    )
    command = command_line("train", "--config", short(run.folder / CONFIG), *flags)
    return f"{chosen.capitalize()} would help most. {_reason(chosen, signs, settings)}", command


def review(run: Run, samples: list[str]) -> str:
    """It also adds its findings to run.json."""
    tokenizer, text, lines, command = (
        run.corpus.tokenizer,
        run.corpus.train,
        read_log(run.folder),
        "",
    )
    documents = [[tokenizer.bos, *ids, tokenizer.eos] for ids in tokenizer.encode_passages(samples)]
    passage = tokenizer.decode(copied := longest_copy(documents[0][1:-1], text))
    may_be_whole = documents if samples[1:] or len(copied) == len(documents[0]) - 2 else []
    whole = sum(len(ids) > 2 and longest_copy(ids, text) == ids for ids in may_be_whole)
    run.record["longest_copy"] = {"tokens": len(copied), "text": passage}
    parts = {"result": _describe_result(run)} if run.best else {}
    parts["copying"] = _describe_copy(run, len(copied), passage, whole > 0)
    if samples[1:]:
        verdict = f"Of these {len(samples)}, the training text has {whole} as whole documents."
        parts["copying"] = verdict
    if series(lines, "val_loss")[1]:  # The log may have been deleted.
        parts["next"], command = _advise(run, lines)
    with suppress(OSError, UserError), locked(run.folder):  # A full disk costs only the figures.
        run.note_down()
    paragraphs = (
        textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10)
        for label, text in parts.items()
    )
    return "\n".join([*paragraphs, f"{'':10}{command}"])


def show_last_lines(run: Run) -> None:
    """Print what the best checkpoint writes, or how it answers a question, and review the run."""
    if not run.writes:
        return
    best, settings = Checkpoint.open(run.folder), run.settings
    note(describe_end(run))
    model, tokenizer = best.load(settings.device), best.tokenizer
    how = Sampling(max_new_tokens=128, seed=settings.seed)
    question, texts = list[int](), [""] * (12 if has_short_documents(run.corpus) else 1)
    if isinstance(run.corpus.val, Packed):
        question, _ = run.corpus.val.first_exchange()
        texts = ["".join(continue_ids(model, tokenizer, question, how))]
    else:
        for number, piece in stream(model, tokenizer, replace(how, num_samples=len(texts))):
            texts[number] += piece
    print(printable((tokenizer.decode(question) + "\n".join(texts)).expandtabs()), flush=True)
    chat = ["--chat"] if run.corpus.chats else []
    note(f"\nFor more: {command_line('sample', short(run.folder), *chat)}\n\n{review(run, texts)}")
