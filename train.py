"""Train a model. `train` tells the whole story, `Trainer.fit` is its loop and `Trainer.step` one
update. docs/how-it-works.md walks through them."""

if __name__ == "__main__":  # before the slow imports
    from runtime._start import start_quickly

    start_quickly(__file__)

import math
import random
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor

from configs.settings import Settings
from data.messages import UserError, note, progress
from model import Llama
from runtime import _dialogue, hardware
from runtime._sharing import sharing_cores
from runtime.command import command, command_line, short
from runtime.fast import _shortcuts
from runtime.generation import Sampling
from runtime.job import Job
from runtime.store.checkpoint import Checkpoint
from runtime.store.metrics import Metrics
from runtime.store.run import Run, prepare_start
from runtime.training import evaluation, summary
from runtime.training._endings import Stopped, explained
from runtime.training.optimizer import Optimizer, schedule
from runtime.training.options import read_options

OnStep = Callable[[int, dict[str, float]], object]  # told each step, and anything it logged


def train(
    settings: Settings,
    resume: bool = False,
    on_step: OnStep | None = None,
    model_class: type[Llama] = Llama,
) -> Run:
    """Train with settings from `read_options` or `resolve`. `on_step` replaces the display."""
    hardware.tune_process(settings.device)
    job = Job(settings.device, settings.precision)  # this process, and any others of its launch
    with ExitStack() as stack:
        # 1. The text. The run claims a folder, trains a tokenizer and turns the text into ids.
        run = Run(settings, resume, job, stack)
        stack.enter_context(explained(run, quietly=bool(on_step)))
        # 2. The model: the one that is resumed or fine-tuned, or else Llama(config, seed), with
        # a head start from counting the text.
        run.model = run.restore(model_class) or run._new_model(model_class)
        # 3. The optimizer.
        trainer = Trainer(run)
        # 4. The loop, and 5. its checkpoints. Ctrl-C waits for the step's end, and saves.
        with job.deferring_signals(), sharing_cores(settings.device):
            trainer.fit(on_step or display(trainer, stack))
    return run


class Trainer:
    def __init__(self, run: Run):
        self.run, self.settings, self.job = run, run.settings, run.job
        self.accelerator, compiled = run.job.accelerator, run.settings.compile == "on"
        # Muon for the blocks' matrices and AdamW for the rest, found by looking at the model.
        self.optimizer = Optimizer(run.model.to(run.job.device), run.settings)
        run.begin(self.optimizer)  # a resumed run gets its momentum back
        # The same forward pass, with quicker kernels for its attention and its loss.
        self.shortcuts = _shortcuts.for_training(run.model, self.settings.precision, compiled)
        # accelerate wraps both, to add autocast, fp16 loss scaling and, for several processes, DDP.
        self.model = self.accelerator.prepare_model(run.model)
        self.scaled_optimizer = self.accelerator.prepare_optimizer(
            self.optimizer, device_placement=False
        )
        self.forward = self.model
        if compiled:  # evaluation calls run.model, which stays eager
            torch.compiler.reset()  # earlier runs in this process must not use up its cache
            self.forward = torch.compile(self.model, dynamic=False)

    def fit(self, on_step: OnStep) -> None:
        run, settings, job = self.run, self.settings, self.job
        assert settings.lr is not None
        metrics = Metrics(run)
        for step in range(run.step + 1, settings.steps + 1):
            lr = settings.lr * schedule(step, settings)  # up, level, then down
            loss, norm = self.step(step, lr)

            final, stopping = step == settings.steps, job.should_stop()
            evaluating = final or step % settings.eval_every == 0
            logging = evaluating or step % settings.log_every == 0
            saving = final or stopping or step % settings.save_every == 0
            scores, line = {}, {}
            if logging or saving:  # reading the loss waits for the device, so other steps do not
                train_loss = job.sum(loss.item()) / job.size
                self.check_finite(train_loss, step)
            with metrics.paused():  # the logged speed is that of training alone
                scores = self.evaluate() if evaluating else {}
                if evaluating or saving:  # this very update may have ruined the weights
                    self.check_finite(scores["val_loss"] if scores else self.probe(), step)
            if logging and run.writes:
                line = metrics.log(
                    step, train_loss=train_loss, lr=lr, grad_norm=norm.item(), **scores
                )
            with metrics.paused():  # a large model is written while the next steps run
                if evaluating:  # best/, to sample from
                    run.save_if_best(step, scores, wait=final)
                if settings.keep_every and step % settings.keep_every == 0:
                    run.keep(step)
                if saving:  # last/, to resume from
                    run.save_last(step, self.optimizer, metrics.elapsed, wait=final or stopping)
            on_step(step, line)
            if stopping:
                break
        metrics.draw()
        if job.should_stop():
            raise Stopped

    def step(self, step: int, lr: float) -> tuple[Tensor, Tensor]:
        """Update the weights. The loss and gradient norm stay on the device, so nothing waits."""
        settings, job, size = self.settings, self.job, self.run.micro_batch
        # A step's batch depends on (seed, step) alone. Processes and micro-batches only divide it.
        share = settings.batch_size // job.size
        first = (step - 1) * settings.batch_size + job.rank * share
        starts, text = range(first, first + share, size), self.run.corpus.train
        # The loss is a mean over the whole batch's targets. In a conversation only answers count.
        whole = range((step - 1) * settings.batch_size, step * settings.batch_size)
        our_targets = text.count_targets(settings.seed, whole, settings.context) / job.size
        total = torch.zeros((), device=job.device)
        for start in starts:
            rows = settings.seed, range(start, start + size), settings.context
            inputs, targets = job.to_device(text.examples(*rows))  # (size, context) each
            # Dropout follows from the seed too, which leaves no random state to save.
            torch.manual_seed(random.Random(f"dropout {settings.seed} {start}").getrandbits(32))
            with nullcontext() if start == starts[-1] else self.accelerator.no_sync(self.model):
                with self.shortcuts:
                    loss = self.forward(inputs, targets)
                loss = loss / (our_targets / text.count_targets(*rows))
                self.accelerator.backward(loss)  # the last one averages over the processes
            total += loss.detach()
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), settings.clip or math.inf)
        self.optimizer.set_lr(lr)
        self.scaled_optimizer.step()  # self.optimizer.step(), unless fp16 overflowed
        self.optimizer.zero_grad()
        return total, norm

    def evaluate(self) -> dict[str, float]:
        """Score the held-out text, each process taking its share."""
        val, share = self.run.corpus.val, slice(self.job.rank, None, self.job.size)
        rows = self.run.micro_batch if self.job.device.type == "cuda" else None  # to fill a GPU
        with self.accelerator.autocast():
            nats = evaluation.total_loss(
                self.run.model, val, self.settings.context, share, rows=rows
            )
        return evaluation.scores(self.job.sum(nats), val)

    def probe(self) -> float:
        """The loss on a little held-out text, enough to tell whether the weights still work."""
        val, context = self.run.corpus.val, self.settings.context
        with self.accelerator.autocast():
            return evaluation.total_loss(self.run.model, val, context, slice(1))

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
    if run.settings.init_from and not run.step:
        note(summary.describe_scores("before", trainer.evaluate()))
    bar = stack.enter_context(progress("training", run.settings.steps, "step", initial=run.step))

    def on_step(step: int, figures: dict[str, float]) -> None:
        if figures:
            speed = f"{figures['tokens_per_s']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {figures['train_loss']:.3f}, {speed}", refresh=False)
        bar.update()
        if "val_loss" in figures:
            note(summary.describe_scores(f"step {step}", figures))

    return on_step


@command
def main(argv: list[str]) -> None:
    settings, resume = read_options(argv)
    if settings.dry_run:
        print(summary.describe_dry_run(settings))
        return
    if settings.prepare_only:
        print(summary.describe_prepared(prepare_start(settings, settings.init_from, 1)[1]))
        return
    run = train(settings, resume)
    if run.writes:
        best = Checkpoint.open(run.folder)
        note(summary.describe_end(run))
        how = Sampling(max_new_tokens=128, seed=settings.seed)
        print(
            _dialogue.sample_text(best.load(settings.device), best.tokenizer, run.corpus.val, how)
        )
        chat = ["--chat"] if run.corpus.chats else []
        note(f"\nFor more: {command_line('sample', short(run.folder), *chat)}")


if __name__ == "__main__":
    main()
