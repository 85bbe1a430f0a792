"""Files of a model on the Hugging Face Hub."""

from pathlib import Path

from common.messages import UserError, note_once


def announce(name: str) -> None:
    """A mistyped path can look like a name on the Hub, so no lookup goes unsaid."""
    note_once(f"there is no file or folder {name} here, so it is looked up on the Hugging Face Hub")


def download(name: str, *patterns: str) -> Path:
    import huggingface_hub

    announce(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no file or folder here, and the Hub fails: {reason}") from error
