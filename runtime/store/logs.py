"""Reading a run's metrics.jsonl."""

from pathlib import Path
from typing import Any

from data.files import json_object
from data.layout import LOG
from data.messages import UserError

Line = dict[str, Any]


def read_log(run: Path) -> list[Line]:
    path = run / LOG
    *whole, _cut_off = (path.read_bytes() if path.exists() else b"").split(b"\n")
    lines: list[Line] = []
    for number, text in enumerate(whole, 1):
        if text.strip():
            line = json_object(text, f"line {number} of {path}")
            numbers = all(isinstance(value, int | float | None) for value in line.values())
            step, before = line.get("step"), lines[-1]["step"] if lines else -1
            if not (numbers and isinstance(step, int) and step > before):
                raise UserError(
                    f"line {number} of {path} is damaged: it is no later step's figures"
                )
            lines.append(line)
    return lines


def series(lines: list[Line], name: str) -> tuple[list[int], list[float]]:
    """The steps at which a figure was logged, and its values."""
    having = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in having], [line[name] for line in having]
