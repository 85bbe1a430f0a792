"""Score a model on its run's held-out text or on any other, or look inside it."""

from runtime import startup  # noqa: F401  # isort: skip  # It has to come before torch.

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from analysis import summary
from analysis.inspection import MAX_TOKENS, inspect
from analysis.page import make_page
from analysis.yardsticks import yardsticks
from common.files import PAGE, is_ids, write_whole
from common.messages import UserError, command, note
from configs.flags import parse
from configs.settings import Device, Precision, Settings
from data.batches import Tokens
from data.corpus import Corpus, prepare
from data.overlap import share_in
from data.spelling import spelt
from model import FFNS, Llama
from runtime import checks, machine
from runtime.evaluation import ByPosition, score
from runtime.memory import check_fit
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import read_run_settings
from runtime.store.lineage import corpus_of, run_of, trained_on


@dataclass(frozen=True)
class Flags:
    """Score a model: nats a token, perplexity and bits a byte."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A run, a checkpoint folder or a Hub name."""
    data: tuple[str, ...] = ()
    """Score all of this text, in any form that training accepts. Without it, the run's held-out
    text."""
    text_field: str | None = None
    """Where a table's text is: a column's name or number, or a dotted path."""
    split_on: str | None = None
    """Start a document at each of these. Without it, as the run did."""
    keep_marker: bool = False
    """Keep the text of --split-on, as the beginning of each document."""
    encoding: str = "utf-8"
    """The encoding of the text files."""
    max_bytes: int | None = None
    """Read no more than this much of --data."""
    context: int | None = None
    """Tokens in a window. Without it, the run's context, or else the model's up to 2,048. It may be
    above the one that the model was trained for."""
    device: Device = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    precision: Precision = "auto"
    """auto is the run's precision for its own held-out text, and otherwise fp32."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON in place of a table, and add the loss by position."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it with the model.py that it carries. That runs its code on this machine."""
    allow_edits: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it even though model.py now gives other logits than when it was saved."""
    explain: Path | None = None
    """In place of the scores, write this HTML page of what the model does with the text's start."""
    text: str | None = None
    """The text for --explain, in place of --data or the held-out text."""
    beside: str | None = None
    """With --explain, another model, to show which of the two predicts each part better."""


def _settings(flags: Flags, opened: Checkpoint) -> Settings:
    """Those of the model's run, or else the flags' own."""
    if run := run_of(opened):
        settings = read_run_settings(run)
    elif flags.data:
        settings = Settings(context=min(opened.config.context, 2048))
    else:
        raise UserError(f"{flags.model} is not in a run, so it has no held-out text; give --data")
    if flags.context is not None:
        settings = replace(settings, context=flags.context)
    if flags.data:
        # Unless the flags say how, text is cut into documents as the run's was.
        cutting: Flags | Settings = flags if flags.split_on or is_ids(flags.data[0]) else settings
        reading = {
            "text_field": flags.text_field,
            "split_on": cutting.split_on,
            "keep_marker": cutting.keep_marker and bool(cutting.split_on),
            "encoding": flags.encoding,
            "max_bytes": flags.max_bytes,
        }
        settings = Settings(data=flags.data, context=settings.context, **reading)  # type: ignore[arg-type]
    replace(
        settings, ffn=next(iter(FFNS))
    ).check()  # Its FFN may be one that only its own code has.
    return settings


def _corpus(flags: Flags, opened: Checkpoint, settings: Settings) -> tuple[Corpus, Tokens]:
    """And the part of it to score."""
    if flags.data:
        corpus = prepare(replace(settings, val_bytes=0), opened.tokenizer)
        for line in *corpus.notes, summary.describe_text(corpus):
            note(line)
        return corpus, corpus.train
    corpus = corpus_of(opened)
    return corpus, corpus.val


def _with_context(model: Llama, context: int) -> Llama:
    """The same model with room for more positions, if its code allows that."""
    config, device = model.config, checks.device_of(model)
    # A window's logits and their logarithms, and attention's mask in its two forms.
    needed = 4 * config.parameters + context * (10 * config.vocab_size + 7 * context)
    check_fit(needed, device.type, "lower --context")
    longer = type(model)(replace(config, context=context), None).to(device).eval()
    with suppress(RuntimeError), checks.probing(model):  # A table of positions has another shape.
        longer.load_state_dict(model.state_dict())
        tokens = checks.some_tokens(model)
        if checks.close(longer(tokens), model(tokens)):
            return longer
    raise UserError(
        f"this model's code depends on its context, so --context can be at most {config.context}"
    )


def evaluate(flags: Flags) -> dict[str, Any]:
    device = machine.choose_device(flags.device)
    opened = Checkpoint.open(flags.model, flags.trust_code)
    settings = _settings(flags, opened)
    own = settings.precision if settings.device == device else "fp32"
    precision = machine.choose_precision(
        own if flags.precision == "auto" else flags.precision, device
    )
    corpus, tokens = _corpus(flags, opened, settings)
    machine.tune_process(device)
    model = opened.load(device, allow_edits=flags.allow_edits)
    if settings.context > model.config.context:
        note(f"the model was trained for {model.config.context:,} positions")
        model = _with_context(model, settings.context)
    by_position = ByPosition(settings.context)
    scores = score(model, tokens, replace(settings, precision=precision), by_position)
    if flags.json:
        scores["by_position"] = by_position.bands()
    if not flags.data:
        scores |= yardsticks(corpus)
    elif sketch := trained_on(opened):
        share = share_in(spelt(tokens, corpus.tokenizer), sketch)
        if share is not None:
            scores["trained_on"] = share
        if share:
            note(f"the model has trained on about {share:.0%} of this text")
    return scores


def explain(flags: Flags, path: Path) -> None:
    if flags.json or (flags.data and flags.text is not None):
        raise UserError("--explain takes no --json, and only one of --text and --data")
    if path.exists() and not path.read_bytes().startswith(PAGE.encode()):
        raise UserError(f"{path} would be lost; choose another name for --explain")
    device = machine.choose_device(flags.device)
    names = [flags.model, *filter(None, [flags.beside])]
    checkpoints, text = [Checkpoint.open(name, flags.trust_code) for name in names], flags.text
    if text is None:
        corpus, tokens = _corpus(flags, checkpoints[0], _settings(flags, checkpoints[0]))
        text = corpus.tokenizer.decode(tokens.read(0, min(tokens.count, 2 * MAX_TOKENS)))
    found, *other = (
        inspect(opened.load(device, allow_edits=flags.allow_edits), opened.tokenizer, text)
        for opened in checkpoints
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, make_page(found, names[0], (other[0], names[1]) if other else None).html)
    note(f"Open {path} in a browser.")


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    if flags.explain:
        explain(flags, flags.explain.expanduser())
        return
    if flags.text is not None or flags.beside:
        raise UserError("--text and --beside need --explain")
    result = evaluate(flags)
    if flags.json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            print(f"{name:11}{value:>12{',' if isinstance(value, int) else ',.4f'}}")


if __name__ == "__main__":
    main()
