"""A run's log: metrics.jsonl, samples.txt, and the same for TensorBoard and as loss.png."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from analysis.logs import Line, read_log
from data._layout import BOARD, LOG, PLOT, SAMPLES
from data.files import _naming, replacing, write_whole
from runtime import hardware
from runtime.store import _samples
from runtime.store.run import Run

REDRAW_EVERY = 60  # seconds


def _figures(line: Line) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and value is not None}


class Metrics:
    """Every process keeps the time, and the one that writes the run keeps the files."""

    def __init__(self, run: Run):
        self.folder, self.step, self.accelerator = run.folder, run.step, run.job.accelerator
        self.tokens_per_step = run.settings.batch_size * run.settings.context
        peak = hardware.peak_flops(run.settings.device)
        self.mfu_per_speed = peak and run.config.flops_per_token / (peak * run.job.size)
        self.lines: list[Line] = []
        self.run = run
        if run.writes:
            self.rewind()
        self.since = self.drawn = time.perf_counter()
        self.started = self.since - run.facts.get("elapsed", 0.0)

    def rewind(self) -> None:
        """Drop what a killed run logged beyond its checkpoint, so that no step stands twice."""
        self.lines = [line for line in read_log(self.folder) if line["step"] <= self.step]
        write_whole(self.folder / LOG, "".join(json.dumps(x) + "\n" for x in self.lines))
        board = self.folder / BOARD
        board.mkdir(exist_ok=True)
        for old in board.glob("events.out.tfevents.*"):
            old.unlink()
        self.events = board / f"events.out.tfevents.{int(time.time())}.nanoglu"
        self.write_events(self.lines)
        samples = _samples.read(self.folder)
        self.keeps_samples = samples is not None
        if samples:
            write_whole(self.folder / SAMPLES, "")
            for step in filter(lambda step: step <= self.step, samples):
                self._write_sample(step, samples[step])

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the training speed."""
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    def log(self, step: int, **figures: float) -> Line:
        speed = (step - self.step) * self.tokens_per_step / (time.perf_counter() - self.since)
        # JSON has no infinity, which is the gradient norm of a step that fp16 scaling skipped.
        line: Line = {"step": step} | {
            k: v if math.isfinite(v) else None for k, v in figures.items()
        }
        line |= {"tokens_per_s": round(speed, 1), "elapsed_s": round(self.elapsed, 3)}
        if self.mfu_per_speed:
            line["mfu"] = round(speed * self.mfu_per_speed, 4)
            overall = step * self.tokens_per_step / self.elapsed  # with evaluation and saving
            line["mfu_by_clock"] = round(overall * self.mfu_per_speed, 4)
        self._append(LOG, json.dumps(line) + "\n")
        self.lines.append(line)
        self.accelerator.log(_figures(line), step)
        self.write_events([line])
        if "val_loss" in line:
            self._write_sample(step, _samples.draw(self.run.model, self.run.corpus))
        if "val_loss" in line and time.perf_counter() - self.drawn > REDRAW_EVERY:
            self.draw()
        self.since, self.step = time.perf_counter(), step
        return line

    def _write_sample(self, step: int, text: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        if self.keeps_samples:
            self._append(SAMPLES, _samples.entry(step, text))
        as_code = "".join(f"    {line}\n" for line in text.split("\n"))  # or it would be Markdown
        self._write_summaries([(step, text_pb("sample", as_code))])

    def _append(self, name: str, text: str) -> None:
        with _naming(self.folder / name) as path, path.open("ab") as file:
            file.write(text.encode())

    def write_events(self, lines: list[Line]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        def summary(line: Line) -> Any:
            figures = _figures(line).items()
            return Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in figures])

        self._write_summaries((line["step"], summary(line)) for line in lines)

    def _write_summaries(self, summaries: Iterable[tuple[int, Any]]) -> None:
        # Not through SummaryWriter, whose thread would lose lines to a kill or a full disk.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with _naming(self.events) as path, path.open("ab") as file:
            for step, summary in summaries:
                event = Event(step=step, wall_time=time.time(), summary=summary)
                RecordWriter(file).write(event.SerializeToString())

    def draw(self) -> None:
        from analysis.plots import plot_run

        if self.lines:
            # On Windows, a viewer that has the file open keeps it as it is.
            with suppress(PermissionError), replacing(self.folder / PLOT) as partial:
                plot_run(self.lines, self.folder.resolve().name, partial)
        self.drawn = time.perf_counter()
