"""Files that appear whole or not at all, and JSON that is checked as it is read."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data.messages import UserError


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, then put it in the place of `path` in one step."""
    partial = (scratch or path.parent) / f".{path.name}.partial"
    try:
        with naming(path, partial):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            rename_patiently(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes, scratch: Path | None = None) -> None:
    with replacing(path, scratch) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def naming(path: Path, instead_of: Path | None = None) -> Iterator[Path]:
    """Give its path to a failed write, which has none."""
    try:
        yield path
    except OSError as error:
        if error.errno and error.filename in (None, str(instead_of)):
            error.filename = str(path)
        raise


def rename_patiently(old: Path, new: Path) -> None:
    """Windows refuses while another program has either open, so wait up to 13 seconds."""
    for tries in range(8):
        try:
            old.replace(new)
            return
        except PermissionError:
            if tries == 7:
                raise
            time.sleep(0.1 * 2**tries)


def json_object(content: bytes, path: object) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object")
    return value
