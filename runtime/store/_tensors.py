"""safetensors files that carry a few facts, and a checksum of everything."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from data.files import replacing
from data.messages import UserError

KINDS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U", "complex": "C", "bool": "BOOL"}


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: dict[str, Tensor], facts: str) -> str:
    crc = zlib.crc32(facts.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(_bytes(tensor), zlib.crc32(f"{name} {tensor.dtype}".encode(), crc))
    return f"{crc:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    # Not with safetensors' own writer, which copies it all while it keeps other threads waiting.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # aligned
    stored, end = json.dumps(facts), 0
    metadata = {"format": "pt", "nanoglu": stored, "crc32": _checksum(tensors, stored)}
    entries: dict[str, Any] = {"__metadata__": metadata}
    for name, tensor in tensors.items():
        kind = (dtype := str(tensor.dtype).removeprefix("torch.")).rstrip("0123456789")
        offsets = [end, end := end + tensor.nbytes]
        dtype = dtype.replace(kind, KINDS[kind])
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(_bytes(tensor))


def read_both(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors and facts from one read, since a running trainer may replace the file between two."""
    content = path.read_bytes()
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = header.get("__metadata__") or {}
        facts = metadata.get("nanoglu", "{}")
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, facts):
            raise ValueError("its checksum is wrong")
        if "crc32" not in metadata and any(t.isnan().any() for t in tensors.values()):
            raise ValueError("some of its values are not numbers")
        return tensors, json.loads(facts)
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    return read_both(path)[0]


def read_facts(path: Path) -> dict[str, Any]:
    """What `write_tensors` stored beside the tensors, without reading those."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["nanoglu"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error
