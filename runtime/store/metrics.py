"""metrics.jsonl: a run's log, with a line of figures for each logged step."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.files import LOG, write_whole
from common.messages import UserError, note_once
from model import Llama

Line = dict[str, Any]
OnStep = Callable[[int, Line], object]  # It gets each step's number, and its line if it logged one.


class Log:
    """It adds the speed to each line, by a clock that stands still for evaluations and saves."""

    def __init__(self, run: Path, step: int, elapsed: float, tokens: int, mfu_a_token: float):
        """`tokens` are a step's, and `mfu_a_token` is the MFU of one a second, or 0 if unknown."""
        self.path, self.tokens, self.mfu_a_token = run / LOG, tokens, mfu_a_token
        self.logged, self.since = step, time.perf_counter()
        self.started, self.pause_began = self.since - elapsed, self.since

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the training speed."""
        self.pause_began = time.perf_counter()
        yield
        self.since += time.perf_counter() - self.pause_began

    def add(self, step: int, figures: dict[str, Any]) -> Line:
        """Write a line. It is called during a pause."""
        line: Line = {"step": step}
        for name, value in figures.items():
            line[name] = float(value) if math.isfinite(value) else None  # JSON has no infinity.
        speed = (step - self.logged) * self.tokens / (self.pause_began - self.since)
        line["tokens_per_s"] = round(speed, 1)
        line["elapsed_s"] = round(self.elapsed, 3)
        if self.mfu_a_token:
            line["mfu"] = round(speed * self.mfu_a_token, 4)
            line["mfu_by_clock"] = round(step * self.tokens / self.elapsed * self.mfu_a_token, 4)
        self.logged, self.since = step, self.pause_began
        with self.path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
        return line


def copy_log(run: Path, target: Path, step: int) -> None:
    """The lines up to a step, in place of the log of `target`, which may be the run itself."""
    lines = [json.dumps(line) + "\n" for line in read_log(run) if line["step"] <= step]
    write_whole(target / LOG, "".join(lines))


def read_log(run: Path, strict: bool = False) -> list[Line]:
    """The lines of metrics.jsonl. A damaged one is left out or, if `strict`, refused."""
    *whole, _cut_off = ((run / LOG).read_bytes() if (run / LOG).exists() else b"").split(b"\n")
    lines: list[Line] = []
    for number, text in enumerate(whole, 1):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            line = json.loads(text)
            is_later = line["step"] > (lines[-1]["step"] if lines else 0)
            if is_later and all(isinstance(value, int | float | None) for value in line.values()):
                lines.append(line)
                continue
        if text.strip() and strict:
            raise UserError(f"line {number} of {run / LOG} is damaged")
        if text.strip():
            note_once(f"line {number} of {run / LOG} is damaged, and is left out")
    return lines


def series(lines: list[Line], name: str) -> tuple[list[int], list[float]]:
    """The steps at which a figure was logged, and its values."""
    having = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in having], [line[name] for line in having]


def figures_of(model: Llama) -> dict[str, Any]:
    """What its modules have in `figures`. A name that several of them set gets their mean."""
    found: dict[str, list[Tensor]] = {}
    for module in model.modules():
        for name, value in getattr(module, "figures", {}).items():
            if (value := torch.as_tensor(value).detach()).numel() != 1:
                raise UserError(f"the model's figure {name} has several numbers; give their mean")
            found.setdefault(name, []).append(value.sum())
    return {name: sum(values) / len(values) for name, values in found.items()}
