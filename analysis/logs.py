"""Reading a run's metrics.jsonl."""

import json
from pathlib import Path
from typing import Any

from data._layout import LOG
from data.messages import UserError

Line = dict[str, Any]


def read_log(run: Path) -> list[Line]:
    path = run / LOG
    *whole, _cut_off = (path.read_bytes() if path.exists() else b"").split(b"\n")
    try:
        return [json.loads(line) for line in whole if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def series(lines: list[Line], name: str) -> tuple[list[int], list[float]]:
    """The steps at which a figure was logged, and its values."""
    having = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in having], [line[name] for line in having]
