"""The lines with which a run ends: how good its loss is, whether it copies, and what to try."""

import os
import textwrap
from contextlib import suppress

from analysis import advice
from analysis.summary import outside_embedding
from analysis.yardsticks import BLOCK, NAMES, SEARCHED_BLOCKS, longest_copy, yardsticks
from data.layout import CONFIG
from data.messages import UserError, count, printable
from runtime.command import command_line, short
from runtime.store.folders import locked
from runtime.store.logs import read_log
from runtime.store.record import write_record
from runtime.store.run import Run

COPYING = 32  # tokens in a row, from which a shared passage is no common phrase


def add_yardsticks(run: Run) -> None:
    """Before training, so that loss.png can show them from the start."""
    if run.writes:
        run.record["yardsticks"] = yardsticks(run.corpus)
        write_record(run.folder, run.record)


def _describe_result(run: Run) -> str:
    best, others = run.best_scores["val_bpb"], run.record.get("yardsticks", {})
    result = f"{best:.2f} bits a byte on held-out text, where lower is better."
    if not others:
        return result
    scores = ", ".join(f"{NAMES[name]} {score:.2f}" for name, score in others.items())
    if unbeaten := [NAMES[name] for name, score in others.items() if score <= best]:
        return f"{result} That is weak: it does not beat {unbeaten[-1]} ({scores})."
    return f"{result} That is good: it beats all the simple methods ({scores})."


def _describe_copy(run: Run, tokens: int, passage: str) -> str:
    part = "a part of " if run.corpus.train.count > SEARCHED_BLOCKS * BLOCK else ""
    verdict = "The sample copies" if tokens >= COPYING else "The sample is its own"
    shown = " ".join(passage.split())
    return (
        f"{verdict}. The longest passage that it shares with {part}the training text has "
        f'{count(tokens, "token")}: "{shown[:60]}{"..." if shown[60:] else ""}"'
    )


def _describe_advice(run: Run, chosen: str, signs: advice.Signs) -> tuple[str, str]:
    """The reason, and the command."""
    if chosen == advice.TEXT:
        reason = (
            f"After {signs.epochs:.1f} epochs it does {signs.gap:.1f} nats a token better on its "
            "training text than on held-out text, so it is learning that by heart."
        )
        sources = (short(s) if os.path.isabs(s) else s for s in run.settings.shown()["data"])
        flags = ["--data", *sources, "MORE_TEXT"]
    else:
        verdict = "few" if chosen == advice.STEPS else "plenty"
        reason = (
            f"It has trained on {signs.tokens_a_parameter:,.1f} tokens for each parameter outside "
            f"the embedding, which is {verdict}."
        )
        flags = advice.flags_for(chosen, run.settings)
    command = command_line("train", "--config", short(run.folder / CONFIG), *flags)
    return f"{chosen.capitalize()} would help most. {reason}", command


def review(run: Run, sample: str) -> str:
    """It also adds its findings to run.json."""
    copied = longest_copy(run.corpus.tokenizer.encode_passages([sample])[0], run.corpus.train)
    passage = run.corpus.tokenizer.decode(copied)
    parameters = outside_embedding(run.config, run.record["parameters"])
    counts = run.settings.tokens, run.record["epoch_tokens"], parameters
    signs = advice.read_signs(read_log(run.folder), *counts)
    chosen = advice.choose(signs)
    if run.settings.init_from and chosen == advice.SIZE:  # --init-from fixes the size.
        chosen = advice.STEPS
    run.record |= {"longest_copy": {"tokens": len(copied), "text": passage}, "advice": chosen}
    with suppress(OSError, UserError), locked(run.folder):  # A full disk costs only the figures.
        write_record(run.folder, run.record)
    reason, command = _describe_advice(run, chosen, signs)
    parts = {
        "result": _describe_result(run),
        "copying": _describe_copy(run, len(copied), passage),
        "next": reason,
    }
    lines = [
        textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10)
        for label, text in parts.items()
    ]
    return printable("\n".join([*lines, f"{'':10}{command}"]))
