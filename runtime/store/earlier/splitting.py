"""How the releases up to d6c28ad chose the held-out text. Never change what this gives."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from configs.settings import Settings
from data import holdout
from data.gathering import gather
from data.holdout import WINDOW, window_hashes
from data.overlap import scan
from data.readers.sources import Reader
from data.splitting import summary_of
from data.text import BOUNDARY, CHUNK, blocks_of


def read_and_split(
    train: list, val: list, settings: Settings, reader: Reader, folder: Path, parents: object
) -> dict[str, Any]:
    """As in data/splitting.py, but only text that is repeated to the byte counts as shared."""
    kept, held, cap = folder / "train", folder / "val", settings.val_bytes
    given = gather(reader, val, cap, folder / "given") if val else None
    whole = gather(reader, train, settings.max_bytes, folder / "whole")
    by_content = settings.hold_out == "by-content"
    if given:
        holdout.split(given, [], held, kept)
        holdout.split(whole, [], kept, folder / "nothing", mixing=by_content)
        unseen = _without_shared(held.read_bytes(), kept)
        if (by_content or reader.rules == 4) and len(unseen) < 0.05 * given.size:
            given = None
    if not given:
        choose = holdout.by_content if by_content else holdout.by_position
        holdout.split(whole, choose(whole, cap)[0], kept, held, mixing=by_content)
        unseen = _without_shared(held.read_bytes(), kept)
    if by_content and unseen:
        held.write_bytes(unseen)
    (folder / "sketch").write_bytes(scan(blocks_of(kept))[1].to_bytes())
    return summary_of(folder, reader, [whole, given] if given else [whole], [])


def _without_shared(held: bytes, train: Path) -> bytes:
    """A held-out text less the documents, and the long passages, that the training text has too."""
    documents, windows = held.split(BOUNDARY), window_hashes(held)
    unseen, known = set(documents) - {b""}, np.unique(np.append(windows, np.uint64(0)))
    met, rest, longest = np.zeros(len(known), bool), b"", max(map(len, documents))
    with train.open("rb") as file:
        while held and (block := file.read(CHUNK)):
            *whole, rest = (rest[: longest + 1] + block).split(BOUNDARY)
            unseen.difference_update(whole)
            places = known.searchsorted(found := np.sort(window_hashes(block, WINDOW))) % len(known)
            met[places[known[places] == found]] = True
    unseen.discard(rest)
    starts = np.flatnonzero(met[known.searchsorted(windows)])  # of the windows that were met

    def is_clean(start: int, end: int) -> bool:
        return starts.searchsorted(start - WINDOW, "right") == starts.searchsorted(end)

    kept, start = [], 0
    for document in documents:
        text = document if document in unseen else b""
        is_talk = text[:1] == b"\0"  # A conversation stays whole.
        if not is_talk and not is_clean(start, start + len(text)):
            lines = re.finditer(rb"(?s)[^\n]{0,200}\n|.{0,100} |.{1,100}[\x80-\xbf]*", text)
            text = b"".join(
                line[0] for line in lines if is_clean(start + line.start(), start + line.end())
            )
        if text.strip():
            kept.append(BOUNDARY + text)
        start += len(document) + 1
    return b"".join(kept)
