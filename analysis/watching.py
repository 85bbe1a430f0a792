"""What follows a run as it trains: the progress bar, samples.txt, TensorBoard and loss.png."""

import re
import textwrap
import time

import torch

from analysis import summary
from analysis.board import Board
from analysis.plots import plot_run
from analysis.yardsticks import yardsticks
from common.files import BOARD, PLOT, SAMPLES, replacing, write_whole
from common.messages import note, note_once, printable, progress, quoted_line, wrapped
from data.chat.packing import Packed
from data.corpus import Corpus
from model import Llama
from runtime import checks, trackers
from runtime.generation import encode_prompt
from runtime.sizing.pacing import Pacer
from runtime.store.metrics import Line, OnStep, read_log
from runtime.store.run import Run

PLOT_EVERY = 60  # seconds
SAMPLE_TOKENS, PROMPT_TOKENS = 24, 4
SAMPLE_HEADING = re.compile(rb"^--- step (\d{1,18}) ---\n", re.MULTILINE)


def watch(run: Run, on_step: OnStep | None) -> OnStep:
    """The function to call after each step. `on_step` takes the place of the display."""
    watchers: list[OnStep] = []
    if on_step:
        watchers.append(on_step)
    with run.job.together():
        if run.writes:
            watchers.append(recorder := Recorder(run))
            if not on_step:
                watchers.append(Display(run, recorder))
    if run.settings.minutes:
        watchers.append(Pacer(run))

    def report(step: int, line: Line) -> None:
        for watcher in watchers:
            watcher(step, line)

    return report


class Display:
    """What the run chose, its progress bar, and how its score and its writing improve."""

    def __init__(self, run: Run, recorder: "Recorder"):
        self.run, self.recorder = run, recorder
        note(wrapped("\n".join([*run.corpus.notes, summary.describe_run(run)])))
        run.note_down(yardsticks=yardsticks(run.corpus))  # for loss.png
        if not run.step:
            heading = "step 0    before any training, it writes:"
            if run.best:
                heading = summary.describe_scores("before", run.best)
            _show(heading, short_sample(run.model, run.corpus))
        bar = progress("training", run.timetable.steps, "step", initial=run.step)
        self.bar = run.on_exit.enter_context(bar)

    def __call__(self, step: int, line: Line) -> None:
        if line:
            speed = f"{line['tokens_per_s']:,.0f} tokens/s"
            self.bar.set_postfix_str(f"loss {line['train_loss']:.3f}, {speed}", refresh=False)
        self.bar.total = self.run.timetable.steps
        self.bar.update()
        if "val_loss" in line:
            _show(summary.describe_scores(f"step {step}", line), self.recorder.sample)


def _show(heading: str, sample: str) -> None:
    note(wrapped(heading))
    note(quoted_line(" ".join(re.sub(r"\s*\n", " / ", sample.strip()).split())))


def short_sample(model: Llama, corpus: Corpus) -> str:
    """How the model goes on from the text's first tokens, always from the same seed."""
    tokenizer, ends = corpus.tokenizer, corpus.tokenizer.ends
    length = 0 if summary.has_short_documents(corpus) else PROMPT_TOKENS
    prompt = encode_prompt(tokenizer, "") + corpus.train.read(1, length).tolist()
    text = tokenizer.decode(prompt[len(prompt) - length :])
    if isinstance(corpus.val, Packed):
        prompt = corpus.val.first_exchange()[0][-64:]
        text = tokenizer.decode(prompt)
    with checks.probing(model):
        tokens = torch.tensor([prompt], device=checks.device_of(model))
        tokens = Llama.generate(model, tokens, SAMPLE_TOKENS, 0.8)
    decode = tokenizer.decoder([] if corpus.chats else prompt)
    for token in tokens[0, len(prompt) :].tolist():
        if token in ends and corpus.chats:
            break
        text += "\n" if token in ends else decode(token)
    return printable(text.replace("\t", "    "))


class Recorder:
    """Shows metrics.jsonl in other forms, and keeps a sample from each evaluation."""

    def __init__(self, run: Run):
        self.run, self.plotted = run, time.perf_counter()
        self.sample = ""  # the latest, which the display shows too
        trackers.start(run.job.accelerator, run.settings, run.folder, run.on_exit)
        # What a killed run showed beyond its checkpoint goes, so that no step stands twice.
        self.board = Board(run.folder / BOARD, run.step + 1)
        run.on_exit.callback(self.plot)
        path = run.folder / SAMPLES
        samples = path.read_bytes() if path.exists() else b""
        # A file that does not begin as ours do is the user's own.
        self.keeps_samples = not samples or bool(SAMPLE_HEADING.match(samples))
        undone = [m.start() for m in SAMPLE_HEADING.finditer(samples) if int(m[1]) > run.step]
        if self.keeps_samples and undone:
            write_whole(path, samples[: undone[0]])

    def __call__(self, step: int, line: Line) -> None:
        if not line:
            return
        figures = {name: v for name, v in line.items() if name != "step" and v is not None}
        self.run.job.accelerator.log(figures, step)  # to the trackers of --log-with
        self.board.add_figures(figures, step)
        if "val_loss" in line:
            self.sample = sample = short_sample(self.run.model, self.run.corpus)
            # It is indented, or TensorBoard would read it as Markdown.
            self.board.add_text("sample", textwrap.indent(sample, "    "), step)
            if self.keeps_samples:
                with (self.run.folder / SAMPLES).open("ab") as file:
                    file.write(f"--- step {step} ---\n{sample}\n\n".encode())
            if time.perf_counter() - self.plotted > PLOT_EVERY:
                self.plot()

    def plot(self) -> None:
        folder, others = self.run.folder, self.run.record.get("yardsticks", {})
        try:
            if lines := read_log(folder):
                with replacing(folder / PLOT) as partial:
                    plot_run(lines, folder.resolve().name, partial, others)
        except OSError as error:  # On Windows, a viewer may hold the file open.
            note_once(f"cannot write {folder / PLOT}: {error.strerror}")
        self.plotted = time.perf_counter()
