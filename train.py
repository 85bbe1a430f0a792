"""Train a model. `train` builds the parts, `Trainer.fit` is the loop and `Trainer.step` one update.

docs/how-it-works.md walks through them.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sample
from analysis import summary
from analysis.endings import Stopped, explained
from analysis.metrics import Metrics
from analysis.review import add_yardsticks, review
from configs.settings import Settings
from data.corpus import prepare
from data.messages import UserError, note, printable, progress
from data.packing import Packed
from legacy.run import OldTrainer
from model import Llama
from runtime import hardware
from runtime.causality import check_attention, check_causal
from runtime.command import command, command_line, short
from runtime.fast.attention import attention_kernel
from runtime.fast.edits import has_stock_loss
from runtime.fast.loss import can_fuse_loss, fused_cross_entropy
from runtime.fast.threads import sharing_cores
from runtime.generation import Sampling
from runtime.job import Job
from runtime.store.checkpoint import Checkpoint
from runtime.store.code import STOCK
from runtime.store.options import pretrained_tokenizer, read_options
from runtime.store.run import Run, prepare_start
from runtime.training import evaluation
from runtime.training.embedding import refresh_from_text, start_from_text
from runtime.training.optimizer import Optimizer, schedule
from runtime.training.pacing import remaining_steps
from runtime.training.sampled_softmax import SampledSoftmax

# A function that is called after each step, with its number and any figures that were logged.
OnStep = Callable[[int, dict[str, float]], object]


def train(
    settings: Settings,
    resume: bool = False,
    on_step: OnStep | None = None,
    model_class: type[Llama] = Llama,
) -> Run:
    """Train with settings from `read_options` or `resolve`. `on_step` replaces the display."""
    hardware.tune_process(settings.device)
    job = Job(settings.device, settings.precision)  # This process, and any others of its launch.
    with ExitStack() as stack:  # It unlocks the folder and closes the logs, however the run ends.
        # The run's folder. `run.start` is the checkpoint to resume or fine-tune, if there is one.
        run = Run(settings, resume, job, stack)

        # 1. The text, as token ids. Unless a tokenizer is given, `prepare` trains one on it.
        with job.together():  # If one process fails in this block, all of them stop.
            tokenizer = run.start.tokenizer if run.start else pretrained_tokenizer(settings)
            corpus = prepare(settings, tokenizer, old_reader=run.old_reader)
            run.check_text(corpus)

        # 2. The model: that checkpoint's or, if there is none to restore, a new one.
        model = run.restore(model_class)
        if model is None:
            config = replace(settings.model_config(), vocab_size=corpus.tokenizer.size)
            torch.manual_seed(settings.seed % 2**64)
            model = model_class(config, settings.seed)
            if settings.embed_init:  # Start the embedding from co-occurrence counts of the text.
                start_from_text(model, corpus.train, settings.embed_init, settings.seed)
        model.to(job.device)
        if not (run.step or settings.allow_future):  # An edit may let it see its own targets.
            check_causal(model, settings.context)
            check_attention(settings)

        # 3. The optimizer: Muon for the blocks' matrices, and AdamW for the rest.
        optimizer = Optimizer(model, settings)
        # The run keeps these three, to save them. On a resume, the optimizer gets its state back.
        run.begin(optimizer, model, corpus)

        # 4. The loop.
        with explained(run, quietly=bool(on_step)):  # If it ends early, this says how to go on.
            trainer = Trainer(run)
            on_step = on_step or display(trainer, stack)  # With --init-from, it scores that model.
            if settings.init_from and settings.refresh_embedding and not run.step:
                refresh_from_text(model, corpus.train, settings.tokens, settings.seed)
            # Ctrl-C waits for the step's end. CPU threads sleep when other programs need a core.
            with job.deferring_signals(), sharing_cores(settings.device, settings.fast):
                trainer.fit(on_step)
    return run


class Trainer(OldTrainer):
    """`run.model` is the network, `model` is that wrapped by accelerate, and `forward` calls it."""

    def __init__(self, run: Run):
        self.run, self.optimizer, self.job = run, run.optimizer, run.job
        self.settings, self.accelerator = run.settings, run.job.accelerator
        settings = run.settings

        # Unless --no-fast, two fast paths give the same numbers sooner: a context where attention
        # takes a quicker kernel, and the output layer and the loss computed in one.
        self.fast_attention = attention_kernel(
            settings.device, settings.precision == "bf16", settings.fast
        )
        self.fuse_loss = settings.fast and can_fuse_loss(run.model)
        # With --negatives, the loss is estimated from a part of the vocabulary.
        self.softmax = SampledSoftmax(settings, run.corpus.train, run.config.vocab_size)
        self.sample_loss = settings.negatives and has_stock_loss(run.model)

        # An edited model may leave a parameter out of a step, which DDP must be told to expect.
        self.job.expect_unused_parameters(run.record["code"] != STOCK)
        # accelerate wraps the model for mixed precision and, with several processes, in DDP. It
        # wraps the optimizer for fp16's loss scaling.
        self.model = self.accelerator.prepare_model(run.model)
        self.scaled_optimizer = self.accelerator.prepare_optimizer(
            self.optimizer, device_placement=False
        )
        self.forward = self.build_forward()

    def build_forward(self) -> Callable[..., Tensor]:
        """forward(inputs, targets) gives the loss, and forward(inputs) the logits."""
        forward, compiled = self.model, self.settings.compile == "on"
        if compiled:
            torch.compiler.reset()  # Earlier runs in this process must not use up its cache.
            forward = torch.compile(forward, dynamic=False)
        if self.sample_loss:
            # The sample's size changes from step to step, so its loss is not compiled.
            return partial(forward, fused_loss=torch.compiler.disable(self.softmax.loss))
        if self.fuse_loss and not compiled:
            return partial(forward, fused_loss=fused_cross_entropy)
        return forward

    def fit(self, on_step: OnStep) -> None:
        run, metrics = self.run, Metrics(self.run)
        # These are the steps up to settings.steps, a number that only --minutes changes on the way.
        for step in remaining_steps(run.step, self.settings, run.corpus, self.job, self.replan):
            assert self.settings.lr is not None
            lr = self.settings.lr * schedule(step, self.settings)  # Up, level, and then down.
            loss, grad_norm = self.step(step, lr)
            stopping = self.job.should_stop()  # after Ctrl-C
            on_step(step, self.after_step(step, lr, loss, grad_norm, metrics, stopping))
            if stopping:
                break
        metrics.plot()
        if self.job.should_stop():
            raise Stopped

    def step(self, step: int, lr: float) -> tuple[Tensor, Tensor]:
        """Update the weights. The loss and gradient norm stay on the device, so nothing waits."""
        total = torch.zeros((), device=self.job.device)
        for inputs, targets, weight, is_last in self.micro_batches(step):
            # The gradients add up. Only the last backward pass averages them over the processes.
            with nullcontext() if is_last else self.accelerator.no_sync(self.model):
                with self.fast_attention:
                    loss = self.forward(inputs, targets)
                self.accelerator.backward(loss * weight)
            total += loss.detach() * weight
        max_norm = self.settings.clip or math.inf
        grad_norm = self.accelerator.clip_grad_norm_(self.model.parameters(), max_norm)
        self.optimizer.set_lr(lr)
        self.scaled_optimizer.step()  # This is self.optimizer.step(), unless fp16 has overflowed.
        self.optimizer.zero_grad()
        return total, grad_norm

    def micro_batches(self, step: int) -> Iterator[tuple[Tensor, Tensor, float, bool]]:
        """This process's part of a step's batch, in pieces that fit its memory.

        Each comes with its weight in the step's loss, and with whether it is the last.

        The seed fixes an endless list of windows of the text, and each step takes the next
        `batch_size` of them. So the batch is the same after a resume, and on any hardware.
        """
        settings, job, text = self.settings, self.job, self.run.corpus.train
        seed, context, size = settings.seed, settings.context, self.run.micro_batch
        batch = range((step - 1) * settings.batch_size, step * settings.batch_size)
        if settings.negatives:
            self.softmax.start_step(step, batch, job.device)
        each = len(batch) // job.size
        ours = batch[job.rank * each : (job.rank + 1) * each]
        # The loss is a mean over the batch's targets, and in a conversation only answers count.
        targets_per_process = text.count_targets(seed, batch, context) / job.size
        for first in ours[::size]:
            rows = range(first, first + size)
            # Both are (size, context), and the targets are the inputs moved on by one token.
            inputs, targets = job.to_device(text.examples(seed, rows, context))
            weight = text.count_targets(seed, rows, context) / targets_per_process
            # Dropout follows from the seed too, which leaves no random state to save.
            torch.manual_seed(random.Random(f"dropout {seed} {first}").getrandbits(32))
            yield inputs, targets, weight, rows.stop == ours.stop

    def after_step(
        self, step: int, lr: float, loss: Tensor, norm: Tensor, metrics: Metrics, stopping: bool
    ) -> dict[str, float]:
        """Evaluate, log and save, each when it is due. It returns the figures that were logged."""
        run, settings = self.run, self.settings
        final = step == settings.steps
        evaluating = final or step % settings.eval_every == 0
        logging = evaluating or step % settings.log_every == 0
        saving = final or stopping or step % settings.save_every == 0
        line = {}
        # A model can have more logged, as with self.figures = {"aux_loss": aux_loss.detach()}.
        figures = dict(getattr(run.model, "figures", {}))
        if logging or saving:  # Reading the loss waits for the device, so other steps do not.
            train_loss = self.job.sum(loss.item()) / self.job.size
            self.check_finite(train_loss, step)
        with metrics.paused():  # The logged speed is that of training alone.
            scores = self.evaluate() if evaluating else {}
            if evaluating or saving:  # This very update may have ruined the weights.
                self.check_finite(scores["val_loss"] if scores else self.probe(), step)
        if logging and run.writes:
            figures |= {"train_loss": train_loss, "lr": lr, "grad_norm": norm, **scores}
            line = metrics.log(step, **figures)
        with metrics.paused():  # With wait=False, a large model is saved in the background.
            if evaluating:  # best/ is for sampling.
                run.save_if_best(step, scores, wait=final)
            if settings.keep_every and step % settings.keep_every == 0:
                run.keep(step)
            if saving:  # last/ is for resuming.
                run.save_last(step, self.optimizer, metrics.elapsed, wait=final or stopping)
        return line

    def evaluate(self) -> dict[str, float]:
        """Score the held-out text, each process taking its share."""
        rows = self.run.micro_batch if self.job.device.type == "cuda" else None  # to fill a GPU
        nats = self._held_out_nats(slice(self.job.rank, None, self.job.size), rows)
        return evaluation.scores(self.job.sum(nats), self.run.corpus.val)

    def probe(self) -> float:
        """The loss on a little held-out text, enough to tell whether the weights still work."""
        return self._held_out_nats(slice(1), None)

    def _held_out_nats(self, share: slice, rows: int | None) -> float:
        model, text, settings = self.run.model, self.run.corpus.val, self.settings
        how: dict[str, Any] = {"rows": rows, "fast": settings.fast, "fused": self.fuse_loss}
        with self.accelerator.autocast():  # run.model is the bare one: no DDP, and not compiled.
            return evaluation.total_loss(model, text, settings.context, share, **how)

    def replan(self, settings: Settings) -> None:
        self.settings = settings
        self.run.replan(settings)

    def check_finite(self, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            self.run.mark_diverged(step)
            raise Diverged(summary.describe_divergence(self.run, step))


class Diverged(UserError):
    """The loss is no longer finite."""


def display(trainer: Trainer, stack: ExitStack) -> OnStep:
    """Say what the run chose, and return the function that moves its progress bar."""
    run = trainer.run
    note("\n".join([*run.corpus.notes, summary.describe_run(run)]))
    add_yardsticks(run)
    before = trainer.evaluate() if run.settings.init_from and not run.step else {}
    if before:
        note(summary.describe_scores("before", before))
    bar = stack.enter_context(progress("training", run.settings.steps, "step", initial=run.step))

    def on_step(step: int, figures: dict[str, float]) -> None:
        if figures:
            speed = f"{figures['tokens_per_s']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {figures['train_loss']:.3f}, {speed}", refresh=False)
        bar.total = run.settings.steps
        bar.update()
        if "val_loss" in figures:
            note(summary.describe_scores(f"step {step}", figures))
        if (
            before
            and figures
            and step == run.settings.steps
            and figures["val_loss"] > before["val_loss"]
        ):
            note("warning: it ended worse than it began; try a lower --lr or fewer --steps")

    return on_step


def show_sample(run: Run) -> None:
    """Print what the best checkpoint writes, or how it answers a question, and review the run."""
    best, settings = Checkpoint.open(run.folder), run.settings
    note(summary.describe_end(run))
    model, tokenizer = best.load(settings.device), best.tokenizer
    how = Sampling(max_new_tokens=128, seed=settings.seed, fast=settings.fast)
    if isinstance(run.corpus.val, Packed):
        question, _ = run.corpus.val.first_exchange()
        text = "".join(sample.continue_ids(model, tokenizer, question, how))
    else:
        question, text = [], "".join(piece for _, piece in sample.stream(model, tokenizer, how))
    print(printable((tokenizer.decode(question) + text).expandtabs()), flush=True)
    chat = ["--chat"] if run.corpus.chats else []
    note(f"\nFor more: {command_line('sample', short(run.folder), *chat)}\n\n{review(run, text)}")


def train_or_preview(
    settings: Settings, resume: bool, model_class: type[Llama] = Llama
) -> Run | None:
    """Train, unless --dry-run or --prepare-only asks for less."""
    if settings.dry_run:
        print(summary.describe_dry_run(settings))
    elif settings.prepare_only:
        print(summary.describe_prepared(prepare_start(settings, settings.init_from, 1)[1]))
    else:
        return train(settings, resume, model_class=model_class)
    return None


@command
def main(argv: list[str]) -> None:
    run = train_or_preview(*read_options(argv))
    if run and run.writes:
        show_sample(run)


if __name__ == "__main__":
    main()
