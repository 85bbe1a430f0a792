"""What a run shows of its progress: metrics.jsonl, samples.txt, TensorBoard and loss.png."""

import json
import math
import re
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from data.chat.template import ends_of
from data.corpus import Corpus
from data.files import replacing, write_whole
from data.layout import BOARD, LOG, PLOT, SAMPLES
from data.messages import UserError, note, printable
from data.packing import Packed
from legacy.run import OldMetrics
from model import Llama
from runtime import hardware, probes, prompts
from runtime.store.logs import Line, read_log
from runtime.store.run import Run
from runtime.training.sampled_softmax import as_scored

PLOT_EVERY = 60  # seconds
SAMPLE_TOKENS = 32
SAMPLE_HEADING = re.compile(rb"^--- step (\d{1,18}) ---\n", re.MULTILINE)


def _as_logged(name: str, value: float | Tensor) -> float | None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise UserError(
            f"the model's figure {name} has {value.numel():,} numbers; give one, such as their mean"
        )
    # JSON has no infinity, which is the gradient norm of a step that fp16 scaling skipped.
    return float(value) if math.isfinite(value) else None


def _figures(line: Line) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and value is not None}


def _short_sample(model: Llama, corpus: Corpus) -> str:
    """What the model writes unprompted, or to a held-out question, always from the same seed."""
    tokenizer, ends = corpus.tokenizer, ends_of(corpus.tokenizer)
    prompt, text = prompts.encode(tokenizer, ""), ""
    if isinstance(corpus.val, Packed):
        prompt = corpus.val.first_exchange()[0][-64:]
        text = tokenizer.decode(prompt)
    with probes.probing(model):
        tokens = torch.tensor([prompt], device=probes.device_of(model))
        tokens = Llama.generate(model, tokens, SAMPLE_TOKENS, 0.8)
    decode = tokenizer.decoder(prompt if prompt == [tokenizer.bos] else [])
    for token in tokens[0, len(prompt) :].tolist():
        if token in ends and corpus.chats:
            break
        text += "\n" if token in ends else decode(token)
    return printable(text.replace("\t", "    "))


def _append(path: Path, text: str) -> None:
    with path.open("ab") as file:
        file.write(text.encode())


class Metrics(OldMetrics):
    """Every process keeps the time, and the one that writes the run keeps the files."""

    def __init__(self, run: Run):
        self.run, self.folder, self.step = run, run.folder, run.step
        self.tokens_per_step = run.settings.batch_size * run.settings.context
        peak = hardware.peak_flops(run.settings.device)
        flops = as_scored(run.config, run.settings).flops_per_token
        self.mfu_per_speed = peak and flops / (peak * run.job.size)
        self.lines: list[Line] = []
        self.failed: set[str] = set()  # the files whose last write failed
        if run.writes:
            self.rewind()
        self.since = self.plotted = time.perf_counter()
        self.started = self.since - run.metadata.get("elapsed", 0.0)

    def rewind(self) -> None:
        """Drop what a killed run logged beyond its checkpoint, so that no step stands twice."""
        from torch.utils.tensorboard import SummaryWriter

        self.lines = [line for line in read_log(self.folder) if line["step"] <= self.step]
        self._rewrite_log()
        self.board = SummaryWriter(str(self.folder / BOARD), purge_step=self.step + 1)
        self.run.stack.callback(self._close_board)
        path = self.folder / SAMPLES
        samples = path.read_bytes() if path.exists() else b""
        # The first release wrote no such file, so one in its runs may be the user's own.
        self.keeps_samples = not samples or bool(SAMPLE_HEADING.match(samples))
        undone = [m.start() for m in SAMPLE_HEADING.finditer(samples) if int(m[1]) > self.step]
        if self.keeps_samples and undone:
            write_whole(path, samples[: undone[0]])

    def _rewrite_log(self) -> None:
        write_whole(self.folder / LOG, "".join(json.dumps(line) + "\n" for line in self.lines))

    def _close_board(self) -> None:
        with suppress(OSError):
            self.board.close()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the training speed."""
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """A full disk must not end a run here, since there may be room again by its next save."""
        try:
            yield self.folder / name
            self.failed.discard(name)
        except OSError as error:
            if name not in self.failed:
                note(f"cannot write {self.folder / name}, but training goes on: {error.strerror}")
            self.failed.add(name)

    def log(self, step: int, **figures: float | Tensor) -> Line:
        speed = (step - self.step) * self.tokens_per_step / (time.perf_counter() - self.since)
        line: Line = {"step": step}
        line |= {name: _as_logged(name, value) for name, value in figures.items()}
        line |= {"tokens_per_s": round(speed, 1), "elapsed_s": round(self.elapsed, 3)}
        if self.mfu_per_speed:
            line["mfu"] = round(speed * self.mfu_per_speed, 4)
            overall = step * self.tokens_per_step / self.elapsed  # with evaluation and saving
            line["mfu_by_clock"] = round(overall * self.mfu_per_speed, 4)
        self.lines.append(line)
        with self._writing(LOG) as path:
            if LOG in self.failed:
                self._rewrite_log()
            else:
                _append(path, json.dumps(line) + "\n")
        self.run.job.accelerator.log(_figures(line), step)  # to the trackers of --log-with
        sample = _short_sample(self.run.model, self.run.corpus) if "val_loss" in line else None
        self.write_events([line], sample)
        if sample is not None and self.keeps_samples:
            with self._writing(SAMPLES) as path:
                _append(path, f"--- step {step} ---\n{sample}\n\n")
        if "val_loss" in line and time.perf_counter() - self.plotted > PLOT_EVERY:
            self.plot()
        self.since, self.step = time.perf_counter(), step
        return line

    def write_events(self, lines: list[Line], sample: str | None = None) -> None:
        with self._writing(BOARD):
            for line in lines:
                for name, value in _figures(line).items():
                    self.board.add_scalar(name, value, line["step"])
            if sample is not None:  # It is indented, or TensorBoard would read it as Markdown.
                self.board.add_text("sample", textwrap.indent(sample, "    "), lines[-1]["step"])
            self.board.flush()

    def plot(self) -> None:
        from analysis.plots import plot_run

        if self.lines:
            with self._writing(PLOT) as path, replacing(path) as partial:
                others = self.run.record.get("yardsticks", {})
                plot_run(self.lines, self.folder.resolve().name, partial, others)
        self.plotted = time.perf_counter()
