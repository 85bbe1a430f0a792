"""The lines in which the trainer says what it chose."""

from configs.settings import Settings
from data.messages import count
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
        f"{count(rows, 'sequence')} at a time"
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
        f"{corpus.val.count - 1:,} held out, vocabulary {corpus.tokenizer.size:,}\n"
        f"training  {count(settings.steps, 'step')} of {settings.batch_size} x {settings.context} "
        f"tokens{parts}, "
        f"{settings.tokens / corpus.train.count:.2f} passes, "
        f"{settings.optimizer} at {settings.lr:g}"
    )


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
