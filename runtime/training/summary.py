"""The lines in which the trainer says what it chose."""

from itertools import takewhile
from urllib.error import HTTPError

from configs.settings import Settings
from data import _cache
from data._download import Dropped
from data._packing import Packed
from data.corpus import Corpus, _preview
from data.messages import _printable, count, note
from model import ModelConfig
from runtime import hardware
from runtime.command import short
from runtime.store.run import Run


def describe_model(config: ModelConfig, parameters: int | None = None) -> str:
    return (
        f"model     {parameters or config.parameters:,} parameters: dim {config.dim}, "
        f"{count(config.layers, 'layer')}, {count(config.heads, 'head')} on {config.kv_heads} KV, "
        f"{config.ffn} of width {config.width:,}"
    )


def describe_dry_run(settings: Settings) -> str:
    config = settings.model_config()
    tokens = settings.tokens
    fixed, each = hardware.memory_needed(settings, config)
    rows, size = hardware.micro_batch(settings, config, 1), hardware.gigabytes
    return (
        f"{describe_model(config)}\n"
        f"compute   {config.flops_per_token:,} FLOPs a token, "
        f"{config.flops_per_token * tokens:.2e} for the run's {tokens:,} tokens\n"
        f"memory    about {size(fixed + rows * each)} a process in {settings.precision}: "
        f"{size(fixed)} for weights, gradients and optimizer, {size(rows * each)} for "
        f"{count(rows, 'sequence')} at a time\n{_describe_preview(settings)}"
    )


def _quoted(shapes: str, document: str) -> str:
    lines = [line for line in document.splitlines() if line.strip()][:2]
    shown = [f"        | {line[:88]}{'...' if line[88:] else ''}" for line in lines]
    return _printable("\n".join([f"text      {shapes}", *shown]).replace("\t", "    "))


def _describe_preview(settings: Settings) -> str:
    try:
        shapes, document, notes = _preview(settings)
    except Dropped as error:  # a plan may be made where the text is out of reach
        if isinstance(error.__cause__ and error.__cause__.__cause__, HTTPError):
            raise
        return _quoted(f"not seen: {error}", "")
    for line in notes:
        note(line)
    return _quoted(shapes, document)


def describe_text(corpus: Corpus) -> str:
    """What was read, and how the first document begins: for a conversation, its first answer."""
    ids = corpus.train.read(0, min(200, corpus.train.count)).tolist()
    if isinstance(corpus.train, Packed):
        question, answer = map(corpus.tokenizer.decode, corpus.train.first_exchange())
        asked = " ".join(question.split())
        lines = f"{'...' if asked[85:] else ''}{asked[-85:]}\n{answer}"
        return _quoted(f"{corpus.shapes}; the loss covers the answers", lines)
    ends = corpus.tokenizer.bos, corpus.tokenizer.eos
    return _quoted(
        corpus.shapes, corpus.tokenizer.decode(takewhile(lambda i: i not in ends, ids[1:]))
    )


def describe_run(run: Run) -> str:
    settings, corpus, size = run.settings, run.corpus, run.job.size
    documents = count(corpus.train.text.documents, "document")
    parts = (
        f" ({run.micro_batch} at a time)" if run.micro_batch * size < settings.batch_size else ""
    )
    return (
        f"run       {short(run.folder)}{f', from step {run.step:,}' if run.step else ''}\n"
        f"hardware  {settings.device}, {settings.precision}, compile {settings.compile}, "
        f"{size} {'processes' if size > 1 else 'process'}\n"
        f"{describe_model(run.config, run.record['parameters'])}\n"
        f"data      {corpus.train.count:,} tokens in {documents}"
        f"{'' if settings.data else ' of the Python standard library'}, "
        f"{corpus.val.scored:,} held out, vocabulary {corpus.tokenizer.size:,}\n"
        f"{describe_text(corpus)}\n{_describe_cuts(run)}"
        f"training  {count(settings.steps, 'step')} of {settings.batch_size} x {settings.context} "
        f"tokens{parts}, "
        f"{settings.tokens / corpus.train.count:.2f} passes, "
        f"{settings.optimizer} at {settings.lr:g}"
    )


def _describe_cuts(run: Run) -> str:
    text, context = run.corpus.train, run.settings.context
    if not (isinstance(text, Packed) and text.rows(context).size and text.too_long):
        return ""
    share = text.too_long / text.text.documents
    return f"          {share:.0%} are longer than --context {context}, and are learnt in pieces\n"


def describe_scores(label: str, scores: dict[str, float]) -> str:
    return (
        f"{label:9} held-out loss {scores['val_loss']:.4f} nats a token, "
        f"{scores['val_bpb']:.4f} bits a byte"
    )


def describe_divergence(run: Run, step: int) -> str:
    kept = f"; {short(run.last)} still holds step {run.step}" if run.step else ""
    precision = " or --precision fp32" if run.settings.precision == "fp16" else ""
    return (
        f"the loss is not finite at step {step}{kept}. Train again with a lower --lr than "
        f"{run.settings.lr:g} or a longer --warmup{precision}"
    )


def describe_prepared(corpus: Corpus) -> str:
    tokens = f"data      {corpus.train.count:,} tokens, {corpus.val.scored:,} held out"
    advice = (
        f"cache     {_cache.folder()}\nTo train elsewhere without the text, copy that folder, "
        "name it in NANOGLU_CACHE, and give the same flags without --prepare-only."
    )
    return _printable("\n".join([*corpus.notes, tokens, describe_text(corpus), advice]))
