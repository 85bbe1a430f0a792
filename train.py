"""Train a model. `train` makes the parts and runs the loop. docs/how-it-works.md goes beside it."""

from runtime import machine  # isort: skip  # It has to come before torch.

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from configs.settings import Settings
from data.batches import Tokens
from data.messages import HAS_ANALYSIS, command, note
from model import Llama
from runtime import checks
from runtime.optimizer import make_optimizer, schedule
from runtime.shortcuts import SampledSoftmax, start_from_text
from runtime.store.options import read_options
from runtime.store.run import OnStep, Run, figures_of


def train(
    settings: Settings,
    resume: bool = False,
    on_step: OnStep | None = None,
    model_class: type[Llama] = Llama,
) -> Run:
    """Train with settings from `read_options`. `on_step` takes the place of the progress bar."""
    job = machine.Job(settings.device, settings.precision)  # this process, and any others
    accelerator, seed = job.accelerator, settings.seed
    with ExitStack() as stack:  # It unlocks the run's folder, however the run ends.
        run = Run(settings, resume, job, stack)

        with job.together():  # If one process fails in this block, all of them stop.
            # 1. The text, as token ids. Unless a tokenizer is given, one is trained on it.
            corpus = run.prepare_text()
            settings = run.settings  # Its steps and context now fit the text.

            # 2. The model: from the checkpoint to resume or fine-tune, or else a new one.
            if run.start:
                model = run.start.load_to_train(settings, model_class, resuming=run.step > 0)
            else:
                torch.manual_seed(seed % 2**64)
                model = model_class(settings.model_config(vocab_size=corpus.tokenizer.size), seed)
                if settings.embed_init:  # Start the embedding from counts of the text.
                    start_from_text(model, corpus.train, settings.embed_init, seed)
            model.to(job.device)
            if not settings.allow_future:  # An edit may let a position see its own target.
                checks.check_causal(checks.narrow(model), settings.context)
                checks.check_attention(model, settings.context)

        # 3. The optimizer. Any of torch's can stand here, and is saved and resumed.
        optimizer = make_optimizer(model, settings)
        peak_lrs = [group["lr"] for group in optimizer.param_groups]
        run.begin(corpus, model, optimizer)  # On a resume, the optimizer gets its state back.

        # 4. Mixed precision, DDP if there are several processes, and torch.compile.
        softmax = SampledSoftmax(run.settings, corpus.train, model)  # for --negatives
        wrapped, optimizer = job.wrap(model, optimizer, partial(checks.is_llama, model))
        forward = torch.compile(wrapped) if run.settings.compile == "on" else wrapped

        if settings.init_from and not run.step:
            run.save_if_best(evaluate(run))  # Fine-tuning has to beat the weights that it is given.
            if settings.refresh_embedding:
                from runtime.finetuning import refresh_from_text

                refresh_from_text(model, corpus.train, settings.tokens, seed)
        report = watch(run, on_step)

        # 5. The loop. Ctrl-C waits for the end of a step, which is then saved.
        stopping = False
        with run.interruptible(quietly=bool(on_step)):
            while run.step < run.settings.steps and not stopping:  # --minutes moves the last step.
                step = run.step = run.step + 1

                # The batch: inputs (B, T), and as their targets the tokens that follow them.
                batch = corpus.train.batch(step, settings.batch_size, settings.context, seed)
                candidates = softmax.candidates(step, batch[1])  # Without --negatives it is empty.

                # Forward and backward, in pieces that fit the memory. Their gradients add up, and
                # only the last backward pass averages them over the processes.
                total = torch.zeros((), device=job.device)
                for x, y, weight, is_last in job.micro_batches(
                    batch, run.micro_batch_size, step, seed
                ):
                    with nullcontext() if is_last else accelerator.no_sync(wrapped):
                        loss = forward(x, y, **candidates)
                        accelerator.backward(weight * loss)  # loss.backward(), scaled for fp16
                    total += weight * loss.detach()

                # Clip the gradient, set the learning rate, and update the weights.
                norm = accelerator.clip_grad_norm_(model.parameters(), settings.clip or math.inf)
                for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
                    group["lr"] = peak_lr * schedule(step, run.settings)
                optimizer.step()  # If fp16 has overflowed, accelerate skips it.
                optimizer.zero_grad()

                stopping = run.should_stop()
                after_step(run, total, norm, stopping, report)
    return run


def after_step(run: Run, loss: Tensor, grad_norm: Tensor, stopping: bool, on_step: OnStep) -> None:
    """Evaluate, log and save, each when it is due."""
    settings, step, line = run.settings, run.step, {}
    evaluating = step == settings.steps or step % settings.eval_every == 0
    saving = step == settings.steps or step % settings.save_every == 0 or stopping
    logging = evaluating or step % settings.log_every == 0
    # Any module can have more logged, as with self.figures = {"aux_loss": aux_loss}.
    figures = figures_of(run.model) if logging else {}
    if logging or saving:  # Reading the loss waits for the device, so other steps do not.
        run.check_finite(train_loss := run.job.sum(loss.item()) / run.job.size)
    with run.paused():
        if evaluating or saving:  # This very update may have ruined the weights, so a save checks.
            scores = evaluate(run, None if evaluating else 1)
            run.check_finite(scores["val_loss"])
        if logging and run.writes:
            lr = run.optimizer.param_groups[0]["lr"]
            figures |= {"train_loss": train_loss, "lr": lr, "grad_norm": grad_norm}
            line = run.log(**figures | (scores if evaluating else {}))
        if evaluating:
            run.save_if_best(scores)  # best/ is for sampling.
        if settings.keep_every and step % settings.keep_every == 0:
            run.save(f"step-{step}", {})
        if saving:
            run.save_last(scores if evaluating else {})  # last/ is for resuming.
        on_step(step, line)


def evaluate(run: Run, batches: int | None = None) -> dict[str, float]:
    """Score the held-out text, or its first `batches`. Each process takes its share."""
    job, text = run.job, run.corpus.val
    rows = run.micro_batch_size if job.device.type == "cuda" else None  # enough to fill a GPU
    share = slice(job.rank, batches, job.size)
    nats, wrong = total_loss(run.model, text, run.settings, share, rows)
    return text.scores(job.sum(nats), set().union(*job.gather(wrong)))


@torch.no_grad()
def total_loss(
    model: Llama,
    text: Tokens,
    settings: Settings,
    share: slice,
    rows: int | None = None,
    on_batch: Callable[[int], object] = lambda scored: None,
) -> tuple[float, set[int]]:
    """The nats summed over a `share` of a text's batches, and the answers that it gets wrong.

    They come from the logits, so a term that model.py adds to its own loss is not counted.
    """
    was_training, device, sums = model.training, checks.device_of(model), []
    wrong: set[int] = set()
    rows = rows or max(1, min(2048, 2**22 // model.config.vocab_size) // settings.context)
    model.eval()
    with machine.autocast(device.type, settings.precision):
        for batch in text.in_order(settings.context, rows, share):
            inputs, targets, *answers = machine.to_device(batch, device)
            logits, targets = model(inputs).flatten(0, 1).float(), targets.flatten()
            sums.append(F.cross_entropy(logits, targets, reduction="sum").item())
            for numbers in answers:  # Conversations say which answer each target is a part of.
                wrong.update(numbers.flatten()[logits.argmax(-1) != targets].tolist())
            on_batch(int((batch[1] >= 0).sum()))
    model.train(was_training)
    return math.fsum(sums), wrong


def watch(run: Run, on_step: OnStep | None) -> OnStep:
    """What follows the run: the progress bar, TensorBoard and loss.png, or else plain lines."""
    if not HAS_ANALYSIS:
        return on_step or (lambda step, figures: note(str(figures)) if figures else None)
    from analysis import watching

    return watching.watch(run, on_step, partial(total_loss, run.model, run.corpus.val))


@command
def main(argv: list[str]) -> None:
    settings, resume = read_options(argv)
    if settings.dry_run or settings.prepare_only:
        from analysis.summary import describe_without_training

        print(describe_without_training(settings))
    elif (run := train(settings, resume)).writes and HAS_ANALYSIS:
        from analysis.review import show_last_lines

        show_last_lines(run)


if __name__ == "__main__":
    main()
