"""Release 893bc88 misread some conversations. What it stored goes on as they are read now."""

from typing import Any

CORRECTED = (
    "this run began under an earlier reading of conversations. Its text, its batches and its "
    "held-out loss may differ from here on, so scores from before and after do not compare"
)


def may_be_misread(index: dict[str, Any]) -> bool:
    """Whether a cached text had conversations, or may have taken some for text or for empty."""
    signs = "'messages'", "'conversations'", "empty document"
    said = f"{index['shapes']} {index['notes']}".lower() if "column" in index["shapes"] else ""
    return "messages" not in index and bool(index["conversations"] or any(s in said for s in signs))
