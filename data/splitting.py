"""From sources to a training text, and a held-out text that the model has never trained on."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.messages import UserError, count, few
from data import holdout, text
from data.gathering import Gathered, gather
from data.overlap import MOST, Sketch, scan, unseen
from data.readers.sources import Reader

if TYPE_CHECKING:
    from configs.settings import Settings

ALL_SEEN = (
    "the model of --init-from has already trained on the text that would be held out, so no score "
    "would be fair; give --val-data some text that it has not seen"
)


def read_and_split(
    train: list,
    val: list,
    settings: "Settings",
    reader: Reader,
    folder: Path,
    parents: Sketch | None = None,
) -> dict[str, Any]:
    """Write `train`, `val` and the training text's `sketch` in a folder, and return a summary.

    `parents` is the sketch of what the model has trained on before.
    """
    kept, held, cap, notes = folder / "train", folder / "val", settings.val_bytes, []
    given = gather(reader, val, cap, folder / "given") if val else None
    reader.shapes.clear()
    whole = gather(reader, train, settings.max_bytes, folder / "whole")
    by_content = settings.hold_out == "by-content"
    if given:
        holdout.split(given, [], held, kept)
        holdout.split(whole, [], kept, folder / "nothing", mixing=by_content)
        found, sketch = scan(text.blocks_of(kept), held.read_bytes())
        capped, left = given.capped, unseen(held.read_bytes(), found)
        if not left:
            given = None
            notes.append("--val-data is a copy of text in --data, so a part of --data is held out")
    if not given:
        choose = holdout.by_content if by_content else holdout.by_position
        spans, capped = choose(whole, cap) if cap else ([], False)
        holdout.split(whole, spans, kept, held, mixing=by_content and cap > 0)
        found, sketch = scan(text.blocks_of(kept), held.read_bytes())
        left = unseen(held.read_bytes(), found)
        if by_content:
            notes += _describe_repeats(held.read_bytes(), sketch)
    whole.path.unlink()
    if not kept.stat().st_size:
        raise UserError("no text is left to train on; give more text")
    (folder / "sketch").write_bytes(sketch.to_bytes())

    if capped:
        notes.insert(0, f"held-out text is capped at --val-bytes {cap}")
    if share := _share_gone(held, left):
        fate = "which flatters the held-out loss"
        if by_content and left:
            held.write_bytes(left)
            fate = "so that part is not scored"
        notes.append(f"{share} of the held-out text is also in the training text, {fate}")
    if parents and left:
        left = unseen(held.read_bytes(), parents)
        if not left:
            raise UserError(ALL_SEEN)
        if share := _share_gone(held, left):
            held.write_bytes(left)
            notes.append(
                f"the model has trained on {share} of the held-out text, which is not scored"
            )
    if whole.capped:
        unread = f"; nothing was read of {few(whole.unread)}" if whole.unread else ""
        notes.insert(0, f"stopped reading at --max-bytes {settings.max_bytes}{unread}")
    return summary_of(folder, reader, [whole, given] if given else [whole], notes)


def _share_gone(held: Path, left: bytes) -> str:
    size = held.stat().st_size
    return f"{max(0.001, 1 - len(left) / size):.1%}" if len(left) < size else ""


def _describe_repeats(held: bytes, sketch: Sketch) -> list[str]:
    """All copies of a document fall on one side, which matters where there are only a few."""
    documents = held.split(text.BOUNDARY)[1:]
    out = len(set(documents))
    if not out or 2 * out > len(documents) or len(sketch.documents) >= MOST:
        return []
    return [
        f"the text repeats {count(out + len(sketch.documents), 'distinct document')}, and holding "
        f"out {out:,} leaves that unlearnt; to train on all, give --hold-out by-position"
    ]


def summary_of(
    folder: Path, reader: Reader, read: list[Gathered], notes: list[str]
) -> dict[str, Any]:
    if skipped := sum(part.skipped for part in read):
        notes = [f"skipped {count(skipped, 'empty document')}", *notes]
    return reader.summary() | {
        "texts": {name: asdict(text.describe(folder / name)) for name in ("train", "val")},
        "notes": reader.take_notes() + notes,
        "conversations": sum(part.conversations for part in read),
    }
