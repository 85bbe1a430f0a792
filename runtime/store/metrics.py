"""A run's log: metrics.jsonl, and the same figures for TensorBoard and as loss.png."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from analysis.logs import Line, read_log
from data._layout import BOARD, LOG, PLOT
from data.files import replacing, write_whole
from runtime import hardware
from runtime.store.run import Run

REDRAW_EVERY = 60  # seconds


class Metrics:
    """Every process keeps the time, and the one that writes the run keeps the files."""

    def __init__(self, run: Run):
        self.folder, self.step = run.folder, run.step
        self.tokens_per_step = run.settings.batch_size * run.settings.context
        peak = hardware.peak_flops(run.settings.device)
        self.mfu_per_speed = peak and run.config.flops_per_token / (peak * run.job.size)
        self.lines: list[Line] = []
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
        with (self.folder / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self.lines.append(line)
        self.write_events([line])
        if "val_loss" in line and time.perf_counter() - self.drawn > REDRAW_EVERY:
            self.draw()
        self.since, self.step = time.perf_counter(), step
        return line

    def write_events(self, lines: list[Line]) -> None:
        # Not through SummaryWriter, whose thread would lose lines to a kill or a full disk.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.events.open("ab") as file:
            for line in lines:
                event = Event(step=line["step"], wall_time=time.time())
                for name, value in line.items():
                    if name != "step" and value is not None:
                        event.summary.value.add(tag=name, simple_value=value)
                RecordWriter(file).write(event.SerializeToString())

    def draw(self) -> None:
        from analysis.plots import plot_run

        if self.lines:
            with replacing(self.folder / PLOT) as partial:
                plot_run(self.lines, self.folder.resolve().name, partial)
        self.drawn = time.perf_counter()
