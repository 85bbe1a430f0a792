"""safetensors files that are written whole or not at all, and have a checksum."""

import json
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from common.files import parsing, replacing


def _checksum(tensors: dict[str, Tensor], metadata: str) -> str:
    crc = zlib.crc32(metadata.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored = json.dumps(metadata)
    header = {"format": "pt", "nanoglu": stored, "crc32": _checksum(tensors, stored)}
    # safetensors writes through a file of a random name. After a kill, the next save removes it.
    (scratch := path.with_name(".writing")).mkdir(exist_ok=True)
    try:
        with replacing(path, scratch) as partial:
            safetensors.torch.save_file(tensors, partial, header)
            partial.chmod(scratch.stat().st_mode & 0o666)  # It was for its owner alone.
    except safetensors.SafetensorError as error:  # It has the system's error only as text.
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else 0, str(error), str(path)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors and metadata from one read, since a trainer may replace the file between two."""
    content = path.read_bytes()
    with parsing(path):
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        entries = {"nanoglu": "{}"} | (header.get("__metadata__") or {})
        if "crc32" in entries and entries["crc32"] != _checksum(tensors, entries["nanoglu"]):
            raise ValueError("its checksum is wrong")
        if "crc32" not in entries and any(t.isnan().any() for t in tensors.values()):
            raise ValueError("some of its values are not numbers")
        return tensors, json.loads(entries["nanoglu"])


def read_metadata(path: Path) -> dict[str, Any]:
    """What `save_tensors` stored beside the tensors, without reading those."""
    with parsing(path), safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("nanoglu", "{}"))
