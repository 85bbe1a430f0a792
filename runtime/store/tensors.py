"""safetensors files that carry metadata, and a checksum of everything."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from data.files import replacing
from data.messages import UserError


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: dict[str, Tensor], metadata: str) -> str:
    crc = zlib.crc32(metadata.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(_bytes(tensor), zlib.crc32(f"{name} {tensor.dtype}".encode(), crc))
    return f"{crc:08x}"


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored = json.dumps(metadata)
    header = {"format": "pt", "nanoglu": stored, "crc32": _checksum(tensors, stored)}
    # safetensors writes through a file of a random name. After a kill, the next save removes it.
    scratch = path.with_name(f".{path.name}.writing")
    scratch.mkdir(exist_ok=True)
    try:
        with replacing(path, scratch) as partial:
            safetensors.torch.save_file(tensors, partial, header)
            partial.chmod(scratch.stat().st_mode & 0o666)  # It was for its owner alone.
    except SafetensorError as error:  # It has the system's error only as text.
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_both(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors and metadata from one read, since a trainer may replace the file between two."""
    content = path.read_bytes()
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        entries = header.get("__metadata__") or {}
        metadata = entries.get("nanoglu", "{}")
        if "crc32" in entries and entries["crc32"] != _checksum(tensors, metadata):
            raise ValueError("its checksum is wrong")
        if "crc32" not in entries and any(t.isnan().any() for t in tensors.values()):
            raise ValueError("some of its values are not numbers")
        return tensors, json.loads(metadata)
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    return read_both(path)[0]


def read_metadata(path: Path) -> dict[str, Any]:
    """What `save_tensors` stored beside the tensors, without reading those."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["nanoglu"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error
