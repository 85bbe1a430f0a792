"""Train a model. `Trainer.step` is one update, and `Trainer.fit` is the loop around it."""

import errno
import math
import random
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor

from configs.settings import Settings
from data.messages import UserError, note, progress
from runtime import hardware
from runtime.command import command, command_line, short
from runtime.generation import Sampling, print_samples
from runtime.job import Job
from runtime.store.checkpoint import Checkpoint
from runtime.store.metrics import Metrics
from runtime.store.run import Run
from runtime.training import evaluation, summary
from runtime.training.optimizer import Optimizer, schedule
from runtime.training.options import read_options

OnStep = Callable[[int, dict[str, float]], object]  # told each step, and anything it logged


class Diverged(UserError):
    """The loss is no longer finite."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run, which can be resumed."""


class Trainer:
    def __init__(self, run: Run):
        self.run, self.settings, self.job = run, run.settings, run.job
        self.accelerator = run.job.accelerator
        self.optimizer = Optimizer(run.model.to(run.job.device), run.settings)
        # accelerate adds autocast, fp16 loss scaling and, for several processes, DDP.
        self.model, self.scaled_optimizer = self.accelerator.prepare(run.model, self.optimizer)
        self.forward = self.model
        if self.settings.compile == "on":  # evaluation calls run.model, which stays eager
            torch.compiler.reset()  # earlier runs in this process must not use up its cache
            self.forward = torch.compile(self.model, dynamic=False)
        run.begin(self.optimizer)

    def step(self, step: int, lr: float) -> tuple[Tensor, Tensor]:
        """Update the weights. The loss and gradient norm stay on the device, so nothing waits."""
        settings, job, size = self.settings, self.job, self.run.micro_batch
        # A step's batch depends on (seed, step) alone. Processes and micro-batches only divide it.
        share = settings.batch_size // job.size
        first = (step - 1) * settings.batch_size + job.rank * share
        starts = range(first, first + share, size)
        total = torch.zeros((), device=job.device)
        for start in starts:
            rows = range(start, start + size)
            batch = torch.from_numpy(
                self.run.corpus.train.batch(settings.seed, rows, settings.context)
            )
            if job.device.type == "cuda":
                batch = batch.pin_memory().to(job.device, non_blocking=True)
            batch = batch.to(job.device)  # (size, context + 1)
            if settings.dropout:  # so does the dropout, which leaves no random state to save
                torch.manual_seed(random.Random(f"dropout {settings.seed} {start}").getrandbits(32))
            with nullcontext() if start == starts[-1] else self.accelerator.no_sync(self.model):
                loss = self.forward(batch[:, :-1], batch[:, 1:]) / len(starts)
                self.accelerator.backward(loss)  # the last one averages over the processes
            total += loss.detach()
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), settings.clip or math.inf)
        self.optimizer.set_lr(lr)
        self.scaled_optimizer.step()
        self.optimizer.zero_grad()
        return total, norm

    def evaluate(self) -> dict[str, float]:
        """Score the held-out text, each process taking its share."""
        val, share = self.run.corpus.val, slice(self.job.rank, None, self.job.size)
        nats = evaluation.total_loss(self.run.model, val, self.settings.context, share)
        return evaluation.scores(self.job.sum(nats), val)

    def check_finite(self, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            self.run.mark_diverged(step)
            kept = f"; {short(self.run.last)} still holds step {self.run.step}" * bool(
                self.run.step
            )
            precision = " or --precision fp32" * (self.settings.precision == "fp16")
            raise Diverged(
                f"the loss is not finite at step {step}{kept}. Train again with a lower --lr than "
                f"{self.settings.lr:g} or a longer --warmup{precision}"
            )

    def fit(self, on_step: OnStep) -> None:
        run, settings, job = self.run, self.settings, self.job
        assert settings.lr is not None
        metrics = Metrics(run)
        for step in range(run.step + 1, settings.steps + 1):
            lr = settings.lr * schedule(step, settings)
            loss, norm = self.step(step, lr)

            final, stopping = step == settings.steps, job.should_stop()
            evaluating = final or step % settings.eval_every == 0
            logging = evaluating or step % settings.log_every == 0
            saving = final or stopping or step % settings.save_every == 0
            figures = {}
            if logging or saving:  # reading the loss waits for the device, so other steps do not
                train_loss = job.sum(loss.item()) / job.size
                self.check_finite(train_loss, step)
                with metrics.paused():
                    scores = self.evaluate() if evaluating else {}
                    if evaluating or saving:  # this very update may have ruined the weights
                        self.check_finite(scores["val_loss"] if scores else self.probe(), step)
                with job.together() if evaluating or saving else nullcontext():
                    if logging and run.writes:
                        figures = metrics.log(
                            step, train_loss=train_loss, lr=lr, grad_norm=norm.item(), **scores
                        )
                    with metrics.paused():
                        if evaluating:
                            run.save_if_best(step, scores)
                        if saving:
                            run.save_last(step, self.optimizer, metrics.elapsed)
            on_step(step, figures)
            if stopping:
                break
        metrics.draw()
        if job.should_stop():
            raise Stopped

    def probe(self) -> float:
        """The loss on a little held-out text, enough to tell whether the weights still work."""
        val, context = self.run.corpus.val, self.settings.context
        return evaluation.total_loss(self.run.model, val, context, slice(1))


def train(settings: Settings, resume: bool = False, on_step: OnStep | None = None) -> Run:
    """Train with settings from `read_options` or `resolve`. `on_step` replaces the display."""
    hardware.tune_process(settings.device)
    job = Job(settings.device, settings.precision)
    with ExitStack() as stack:
        run = Run(settings, resume, job, stack)
        resume_line = command_line("train", "--resume", short(run.folder))
        try:
            trainer = Trainer(run)
            with job.deferring_signals():
                trainer.fit(on_step or display(trainer, stack))
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"out of memory with --micro-batch-size {run.micro_batch}; "
                f"add a smaller one, which leaves the result as it is, to: {resume_line}"
            ) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"cannot write to {run.folder}: {error.strerror}. The earlier checkpoint is "
                f"intact; free some disk space, then: {resume_line}"
            ) from error
        except (Stopped, RuntimeError) as error:
            if not (job.signal or isinstance(error, Stopped)):
                raise  # else Ctrl-C also reached a compiler that torch had started
            if not on_step:
                launcher = " (under the same launcher)" * (job.size > 1)
                note(f"stopped at step {run.step:,}; continue{launcher} with: {resume_line}")
            raise Stopped from None
    return run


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
    run = train(settings, resume)
    if run.writes:
        best = Checkpoint.open(run.folder)
        note(f"\nA sample from the best checkpoint, of step {run.best_facts['step']:,}:\n")
        how = Sampling(max_new_tokens=128, seed=settings.seed)
        print_samples(best.load(settings.device), best.tokenizer, how)
        note(f"\nFor more: {command_line('sample', short(run.folder))}")


if __name__ == "__main__":
    main()
