"""A file for TensorBoard. It is written at once, so that a full disk shows where it can be said."""

import time
from pathlib import Path
from typing import Any


class Board:
    def __init__(self, folder: Path, first_step: int):
        """TensorBoard drops what earlier files hold from `first_step` on."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder.mkdir(exist_ok=True)
        # TensorBoard reads its files in the order of their names.
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_figures(self, figures: dict[str, float], step: int) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._write(step=step, summary={"value": values})

    def add_text(self, name: str, text: str, step: int) -> None:
        value: dict[str, Any] = {"tag": f"{name}/text_summary"}
        value["metadata"] = {"plugin_data": {"plugin_name": "text"}}
        value["tensor"] = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        self._write(step=step, summary={"value": [value]})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
