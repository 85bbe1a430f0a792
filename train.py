"""Train a model. `train` makes the parts and runs the loop. docs/how-it-works.md goes beside it."""

from runtime import startup  # noqa: F401  # isort: skip  # It sets threads up before torch loads.

import torch
from torch import Tensor

from analysis.review import show_results
from analysis.summary import describe_without_training
from analysis.watching import watch
from common.messages import command
from configs.settings import Settings
from data.corpus import Corpus
from model import Llama
from runtime.checks import check_model
from runtime.compiling import compile_model
from runtime.evaluation import evaluate
from runtime.finetuning import begin_fine_tuning
from runtime.job import Job
from runtime.optimizer import make_optimizer, schedule
from runtime.shortcuts import SampledSoftmax, start_from_text
from runtime.stopping import stopping_safely
from runtime.store.metrics import OnStep, figures_of
from runtime.store.options import read_options
from runtime.store.run import Run
from runtime.store.start import Start, open_folder, prepare_text, settle


def train(
    settings: Settings,
    resume: bool = False,
    on_step: OnStep | None = None,
    model_class: type[Llama] = Llama,
) -> Run:
    """Train with settings from `read_options`. `on_step` takes the place of the progress bar."""
    job = Job(settings.device, settings.precision)  # This process, and on several GPUs the others.
    # `start` is the run's folder, with the checkpoint and the step to begin from, if it has any.
    with open_folder(settings, resume, job) as start:
        # 1. The text, as token ids. Unless a tokenizer is given, one is trained on it.
        corpus = prepare_text(settings, start, job)
        settings = settle(settings, corpus, start, job)  # such as the steps that suit the text

        # 2. The model.
        with job.together():  # If one process fails in this block, all of them stop.
            model = make_model(settings, corpus, start, model_class).to(job.device)
            check_model(model, settings, corpus.train, job.size)  # No position may see later ones.

        # 3. The optimizer. Any of torch's can stand here, and is saved and resumed.
        optimizer = make_optimizer(model, settings)
        peak_lrs = [group["lr"] for group in optimizer.param_groups]

        # 4. The run keeps these parts, to log and save them. On a resume, it restores their state.
        run = Run(settings, job, start, corpus, model, optimizer)
        softmax = SampledSoftmax(settings, corpus.train, model, job)  # a shortcut, for --negatives

        # 5. `forward` is the model made faster, as the settings allow: in 16 bits, on every GPU at
        # once, and compiled. The optimizer learns to skip a step that overflows in fp16.
        forward, optimizer = job.wrap(model, optimizer)
        if settings.compile == "on":
            forward = compile_model(forward)

        if settings.init_from and run.step == 0:
            begin_fine_tuning(run)  # It scores the weights as they came, for the run to beat.
        report = watch(run, on_step)  # It shows each step: the progress bar, samples and plots.

        # 6. The loop. Ctrl-C waits for the end of a step, which is then saved.
        rows = job.own_rows(settings.batch_size)  # its part of each batch: all, if it is alone
        with stopping_safely(run, quietly=on_step is not None) as should_stop:
            while run.step < run.timetable.steps:
                run.step += 1
                step, seed = run.step, settings.seed

                # The batch: inputs (B, T), and as their targets the tokens that follow them.
                batch = corpus.train.batch(step, settings.batch_size, settings.context, seed, rows)
                candidates = softmax.candidates(step, batch)  # None is the whole vocabulary.

                # Forward and backward, in micro-batches that fit the memory. Gradients add up.
                # `step` and `seed` decide their dropout.
                step_loss = torch.zeros((), device=job.device)
                micro_batches = job.micro_batches(batch, run.micro_batch_size, step, seed)
                for inputs, targets, share in micro_batches:
                    if candidates is None:
                        loss = forward(inputs, targets)
                    else:
                        loss = forward(inputs, targets, candidates=candidates)
                    loss = share * loss  # A quarter of the batch's targets counts for a quarter.
                    step_loss += loss.detach()
                    loss = job.scale_for_fp16(loss)  # fp16 would round tiny gradients to 0.
                    loss.backward()

                # Shorten a gradient that is too long, set the learning rate, and update.
                grad_norm = job.clip_gradient(model, settings.clip)
                for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
                    group["lr"] = peak_lr * schedule(step, run.timetable)
                optimizer.step()
                optimizer.zero_grad()

                stopping = should_stop()
                after_step(run, step_loss, grad_norm, stopping, report)
                if stopping:
                    break
    return run


def make_model(settings: Settings, corpus: Corpus, start: Start, model_class: type[Llama]) -> Llama:
    """The model of the checkpoint to resume or to fine-tune, or else a new one."""
    if start.checkpoint:
        return start.checkpoint.load_to_train(settings, model_class, resuming=start.step > 0)
    torch.manual_seed(settings.seed)
    model = model_class(settings.model_config(vocab_size=corpus.tokenizer.size), settings.seed)
    if settings.embed_init:  # A shortcut: start the embedding from counts of the text.
        start_from_text(model, corpus.train, settings.embed_init, settings.seed)
    return model


def after_step(run: Run, loss: Tensor, grad_norm: Tensor, stopping: bool, report: OnStep) -> None:
    """Evaluate, log and save, each when it is due."""
    settings, step = run.settings, run.step
    is_last = step == run.timetable.steps
    evaluating = is_last or step % settings.eval_every == 0
    logging = evaluating or step % settings.log_every == 0
    saving = is_last or stopping or step % settings.save_every == 0

    figures, scores, line = {}, {}, {}
    if logging or saving:  # Reading a number makes the CPU wait for the GPU, so other steps do not.
        figures = figures_of(run.model)  # more numbers to log, from any module's `self.figures`
        figures["train_loss"] = run.mean_loss(loss)  # over the processes
        figures["lr"] = run.optimizer.param_groups[0]["lr"]
        figures["grad_norm"] = grad_norm
    with run.log.paused():  # What follows does not count towards the tokens a second.
        if evaluating:
            scores = evaluate(run)
        elif saving:  # This very update may have ruined the weights, so one batch tries them.
            evaluate(run, batches=1)  # A loss that is not finite ends the run before it saves.
        if logging:
            line = run.write_line(figures | scores)
        if evaluating:
            run.save_if_best(scores)  # best/ is for sampling.
        if settings.keep_every and step % settings.keep_every == 0:
            run.save_with_state(f"step-{step}", scores)  # It stays, with the optimizer's state.
        if saving:
            run.save_last(scores)  # last/ is for resuming.
        report(step, line)


@command  # It passes the command line in, and shows a user's mistake as one line.
def main(argv: list[str]) -> None:
    settings, resume = read_options(argv)
    if settings.dry_run or settings.prepare_only:
        print(describe_without_training(settings))
    else:
        show_results(train(settings, resume))


if __name__ == "__main__":
    main()
