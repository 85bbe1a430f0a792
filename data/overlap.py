"""How much of the held-out text also stands in the training text."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from data.text import BOUNDARY

WINDOW = 64  # bytes; a passage of twice this is always found, and a whole document of any length
CHECKED = 2**21  # bytes of held-out text
FACTORS = np.random.RandomState(0).randint(2**63, size=WINDOW // 8, dtype=np.uint64) * 2 + 1


def _hashes(text: bytes, step: int) -> np.ndarray:
    """Of the windows that start every `step` bytes."""
    count = max(0, (len(text) - WINDOW) // step + 1)
    first = np.frombuffer(text + bytes(8), np.uint64, 1)
    return as_strided(first, (count, WINDOW // 8), (step, 8)) @ FACTORS


def shared_bytes(train: Path, held_out: Path) -> tuple[int, int]:
    """The bytes found in the training text, and the bytes that were looked for."""
    with held_out.open("rb") as file:
        held = file.read(CHECKED)
    if not held:
        return 0, 0
    documents, windows = held.split(BOUNDARY), _hashes(held, 1)
    unseen, known = set(documents), np.unique(np.append(windows, np.uint64(0)))
    met, rest, longest = np.zeros(len(known), bool), b"", max(map(len, documents))
    with train.open("rb") as file:
        while block := file.read(2**20):
            *whole, rest = (rest[: longest + 1] + block).split(BOUNDARY)
            unseen.difference_update(whole)
            hashes = np.sort(_hashes(block, WINDOW))
            places = known.searchsorted(hashes) % len(known)
            met[places[known[places] == hashes]] = True
    unseen.discard(rest)
    covered = np.zeros(len(held), bool)
    starts = np.flatnonzero(met[known.searchsorted(windows)])
    for offset in range(WINDOW):
        covered[starts + offset] = True
    found, start = 0, 0
    for document in documents:
        end = start + len(document)
        found += int(covered[start:end].sum()) if document in unseen else len(document)
        start = end + 1
    return found, sum(map(len, documents))
