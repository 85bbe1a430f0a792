"""What follows a run as it trains: the progress bar, samples.txt, TensorBoard and loss.png."""

import re
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from analysis import summary
from analysis.pacing import Pacer
from analysis.yardsticks import yardsticks
from data.chat.packing import Packed
from data.corpus import Corpus
from data.files import BOARD, PLOT, SAMPLES, replacing, write_whole
from data.messages import note, note_once, printable, progress
from model import Llama
from runtime import checks, trackers
from runtime.generation import encode_prompt
from runtime.store.run import Line, Run, read_log

OnStep = Callable[[int, Line], object]
PLOT_EVERY = 60  # seconds
SAMPLE_TOKENS = 32
SAMPLE_HEADING = re.compile(rb"^--- step (\d{1,18}) ---\n", re.MULTILINE)


def watch(run: Run, on_step: OnStep | None) -> OnStep:
    """The function to call after each step. `on_step` takes the place of the display."""
    watchers = [on_step or display(run)]
    with run.job.together():
        watchers += [Recorder(run)] if run.writes else []
    watchers += [Pacer(run)] if run.settings.minutes else []
    return lambda step, line: [watcher(step, line) for watcher in watchers]


def display(run: Run) -> OnStep:
    """Say what the run chose, and return the function that moves its progress bar."""
    note("\n".join([*run.corpus.notes, summary.describe_run(run)]))
    if run.writes:  # They come before training, so that loss.png can show them from the start.
        run.note_down(yardsticks=yardsticks(run.corpus))
    if run.best and not run.step:
        note(summary.describe_scores("before", run.best))
    bar = run.stack.enter_context(
        progress("training", run.settings.steps, "step", initial=run.step)
    )

    def on_step(step: int, line: Line) -> None:
        if line:
            speed = f"{line['tokens_per_s']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {line['train_loss']:.3f}, {speed}", refresh=False)
        bar.total = run.settings.steps
        bar.update()
        if "val_loss" in line:
            note(summary.describe_scores(f"step {step}", line))

    return on_step


def short_sample(model: Llama, corpus: Corpus) -> str:
    """What the model writes unprompted, or to a held-out question, always from the same seed."""
    tokenizer, ends = corpus.tokenizer, corpus.tokenizer.ends
    prompt, text = encode_prompt(tokenizer, ""), ""
    if isinstance(corpus.val, Packed):
        prompt = corpus.val.first_exchange()[0][-64:]
        text = tokenizer.decode(prompt)
    with checks.probing(model):
        tokens = torch.tensor([prompt], device=checks.device_of(model))
        tokens = Llama.generate(model, tokens, SAMPLE_TOKENS, 0.8)
    decode = tokenizer.decoder(prompt if prompt == [tokenizer.bos] else [])
    for token in tokens[0, len(prompt) :].tolist():
        if token in ends and corpus.chats:
            break
        text += "\n" if token in ends else decode(token)
    return printable(text.replace("\t", "    "))


class Recorder:
    """Shows metrics.jsonl in other forms, and keeps a sample from each evaluation."""

    def __init__(self, run: Run):
        from torch.utils.tensorboard import SummaryWriter

        self.run, self.plotted = run, time.perf_counter()
        trackers.start(run.job.accelerator, run.settings, run.folder, run.stack)
        # What a killed run showed beyond its checkpoint goes, so that no step stands twice.
        self.board = SummaryWriter(str(run.folder / BOARD), purge_step=run.step + 1)
        run.stack.callback(self.close)
        path = run.folder / SAMPLES
        samples = path.read_bytes() if path.exists() else b""
        # The first release wrote no such file, so one in its runs may be the user's own.
        self.keeps_samples = not samples or bool(SAMPLE_HEADING.match(samples))
        undone = [m.start() for m in SAMPLE_HEADING.finditer(samples) if int(m[1]) > run.step]
        if self.keeps_samples and undone:
            write_whole(path, samples[: undone[0]])

    def close(self) -> None:
        with suppress(OSError):
            self.board.close()
        self.plot()

    def __call__(self, step: int, line: Line) -> None:
        if not line:
            return
        figures = {name: v for name, v in line.items() if name != "step" and v is not None}
        self.run.job.accelerator.log(figures, step)  # to the trackers of --log-with
        for name, value in figures.items():
            self.board.add_scalar(name, value, step)
        if "val_loss" in line:
            sample = short_sample(self.run.model, self.run.corpus)
            # It is indented, or TensorBoard would read it as Markdown.
            self.board.add_text("sample", textwrap.indent(sample, "    "), step)
            if self.keeps_samples:
                with (self.run.folder / SAMPLES).open("ab") as file:
                    file.write(f"--- step {step} ---\n{sample}\n\n".encode())
            if time.perf_counter() - self.plotted > PLOT_EVERY:
                self.plot()
        self.board.flush()

    def plot(self) -> None:
        from analysis.plots import plot_run

        folder, others = self.run.folder, self.run.record.get("yardsticks", {})
        try:
            if lines := read_log(folder):
                with replacing(folder / PLOT) as partial:
                    plot_run(lines, folder.resolve().name, partial, others)
        except OSError as error:  # On Windows, a viewer may hold the file open.
            note_once(f"cannot write {folder / PLOT}: {error.strerror}")
        self.plotted = time.perf_counter()
