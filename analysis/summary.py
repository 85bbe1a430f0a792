"""The lines in which the trainer says what it chose."""

import math
from dataclasses import replace
from itertools import takewhile

import psutil

from common.files import cache_folder
from common.messages import ROOT, count, note, printable, quoted_line, short, wrapped
from configs.settings import Settings
from data.chat.packing import Packed
from data.corpus import Corpus, prepare
from data.preview import Preview, preview
from data.readers.download import Unreachable
from model import ModelConfig
from runtime import memory
from runtime.compiling import repays
from runtime.flops import count_without_weights
from runtime.sizing import timing
from runtime.store.checkpoint import Checkpoint, named_tokenizer
from runtime.store.lineage import trained_on
from runtime.store.run import Run


def outside_embedding(config: ModelConfig, parameters: int) -> int:
    """A small model is largely its vocabulary, which takes less to learn and to run."""
    return max(1, parameters - (1 if config.tie_embeddings else 2) * config.vocab_size * config.dim)


def describe_model(config: ModelConfig, parameters: int | None = None) -> str:
    parameters = parameters or config.parameters
    return (
        f"model     {parameters:,} parameters, {outside_embedding(config, parameters):,} without "
        f"the embedding: dim {config.dim}, {count(config.layers, 'layer')}, "
        f"{count(config.heads, 'head')} on {config.kv_heads} KV, "
        f"{config.ffn} of width {config.width:,}"
    )


def describe_without_training(settings: Settings) -> str:
    """What --dry-run or --prepare-only does."""
    if settings.dry_run:
        return wrapped(describe_dry_run(settings))
    parents = trained_on(Checkpoint.open(settings.init_from)) if settings.init_from else None
    corpus = prepare(settings, named_tokenizer(settings), parents)
    corpus.check_enough(settings.context)
    return describe_prepared(corpus)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def describe_dry_run(settings: Settings) -> str:
    seen = _preview(settings)
    if settings.fit_vocab:
        settings = replace(settings, vocab_size=seen.vocab_size)
    settings = settings.within(seen.tokens if seen.whole else math.inf)
    config = settings.model_config()
    tokens, flops = settings.tokens, count_without_weights(settings)
    if settings.compile == "auto":
        settings = replace(settings, compile="on" if repays(settings, flops) else "off")
    fixed, each = memory.memory_needed(settings, config)
    rows, size = memory.micro_batch_size(settings, config, 1, check=False), _gigabytes
    python = psutil.Process().memory_info().rss if settings.device == "cpu" else 0
    with_python = f", {size(python)} for Python and torch" if python else ""
    return (
        f"{_describe_origin(settings)}{describe_model(config)}\n"
        f"compute   {flops:,} FLOPs a token, "
        f"{flops * tokens:.2e} for the run's {tokens:,} tokens\n"
        f"memory    about {size(python + fixed + rows * each)} a process in {settings.precision}: "
        f"{size(fixed)} for weights, gradients and optimizer, {size(rows * each)} for "
        f"{count(rows, 'sequence')} at a time{with_python}\n"
        f"time      about {timing.duration(timing.expected_seconds(settings, config))} in one "
        f"process on this {settings.device}, without compiling\n{_describe_preview(settings, seen)}"
    )


def _quoted(shapes: str, document: str) -> str:
    lines = [line for line in document.splitlines() if line.strip()][:2]
    shown = [quoted_line(printable(line.replace("\t", "    "))) for line in lines]
    return "\n".join([printable(f"text      {shapes}"), *shown])


def _preview(settings: Settings) -> Preview:
    try:
        return preview(settings, named_tokenizer(settings))
    except Unreachable as error:  # A plan may be made where the text is out of reach.
        return Preview(f"not seen: {error}", "", [], 0, False, settings.vocab_size)


def _describe_preview(settings: Settings, seen: Preview) -> str:
    config = settings.model_config()
    epochs = settings.tokens / seen.tokens if seen.tokens else 0
    bound = (
        f"{'about' if seen.whole else 'at most'} {epochs:,.2f} epochs"
        if epochs
        else "unknown epochs"
    )
    if seen.vocab_size != config.vocab_size:
        real = replace(config, vocab_size=seen.vocab_size)
        seen.notes.append(
            f"this text gives a vocabulary of about {real.vocab_size:,}, and with that the model "
            f"has {real.parameters:,} parameters"
        )
    for line in seen.notes:
        note(line)
    return (
        f"{_describe_plan(settings, config.parameters, bound)}, {settings.optimizer} at "
        f"{settings.lr:g}\n{_quoted(seen.shapes, seen.first)}"
    )


def _describe_plan(settings: Settings, parameters: int, epochs: str, parts: str = "") -> str:
    return (
        f"training  {count(settings.steps, 'step')} of {settings.batch_size} x {settings.context} "
        f"tokens{parts}, {settings.tokens / parameters:,.2f} tokens for each parameter, {epochs}"
    )


def has_short_documents(corpus: Corpus) -> bool:
    """Such as names, of which one says little about a model."""
    return not corpus.chats and corpus.train.count < 32 * corpus.train.text.documents


def describe_text(corpus: Corpus) -> str:
    """What was read, and how the first document begins: for a conversation, its first answer."""
    ids = corpus.train.read(0, min(200, corpus.train.count)).tolist()
    if isinstance(corpus.train, Packed):
        question, answer = map(corpus.tokenizer.decode, corpus.train.first_exchange())
        asked = " ".join(question.split())
        if len(asked) > 65:  # Its end is what the answer follows.
            asked = "..." + asked[-65:].split(" ", 1)[-1]
        lines = f"{asked}\n{answer}"
        return _quoted(f"{corpus.shapes}; the loss covers the answers", lines)
    ends = corpus.tokenizer.bos, corpus.tokenizer.eos
    return _quoted(
        corpus.shapes, corpus.tokenizer.decode(takewhile(lambda i: i not in ends, ids[1:]))
    )


def _describe_origin(settings: Settings) -> str:
    if not settings.origin:
        return ""
    return printable(f"settings  {settings.origin}\n")


def describe_run(run: Run) -> str:
    settings, corpus, size = run.settings, run.corpus, run.job.size
    documents = count(corpus.train.text.documents, "document")
    parts = (
        f" ({run.micro_batch_size} at a time)"
        if run.micro_batch_size * size < settings.batch_size
        else ""
    )
    epochs = settings.tokens / corpus.train.epoch(settings.context)
    plan = _describe_plan(settings, run.record["parameters"], f"{epochs:.2f} epochs", parts)
    plan += f", {run.record['optimizer']} at {run.record['peak_lr']:g}"
    return (
        f"run       {short(run.folder)}{f', from step {run.step:,}' if run.step else ''}\n"
        f"{_describe_origin(settings)}"
        f"hardware  {settings.device}, {settings.precision}, compile {settings.compile}, "
        f"{size} {'processes' if size > 1 else 'process'}\n"
        f"{describe_model(run.config, run.record['parameters'])}\n"
        f"data      {corpus.train.count:,} tokens in {documents}"
        f"{'' if settings.data else ' of the Python standard library'}, "
        f"{corpus.val.scored:,} held out, vocabulary {corpus.tokenizer.size:,}\n"
        f"{describe_text(corpus)}\n{_describe_cuts(run)}{plan}\n"
        f"terms     {_glossary()} explains token, nat, epoch and the rest"
    )


def _glossary() -> str:
    page = ROOT / "docs/how-it-works.md"
    return f"the glossary in {short(page) if page.exists() else 'docs/how-it-works.md'}"


def _describe_cuts(run: Run) -> str:
    text, context = run.corpus.train, run.settings.context
    if not isinstance(text, Packed) or (needed := text.context_needed()) <= context:
        return ""
    return (
        f"warning: over 5% of the answers do not fit --context {context} with their questions, so "
        f"they are learnt from a part of them; --context {text.context_needed(1)} fits all, and "
        f"{needed} fits 95%\n"
    )


def describe_scores(label: str, scores: dict[str, float]) -> str:
    return (
        f"{label:9} held-out loss {scores['val_loss']:.4f} nats a token, "
        f"{scores['val_bpb']:.4f} bits a byte"
        + (f", {scores['val_exact']:.1%} of answers exact" if "val_exact" in scores else "")
    )


def describe_prepared(corpus: Corpus) -> str:
    tokens = f"data      {corpus.train.count:,} tokens, {corpus.val.scored:,} held out"
    advice = (
        f"cache     {cache_folder()}\nTo train elsewhere without the text, copy that folder, "
        "name it in NANOGLU_CACHE, and give the same flags without --prepare-only."
    )
    return printable("\n".join([*corpus.notes, tokens, describe_text(corpus), advice]))
