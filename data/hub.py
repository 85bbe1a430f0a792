"""The Hugging Face Hub: a model's files, and the version of a dataset."""

from contextlib import suppress
from pathlib import Path

from common.files import cache_folder, write_whole
from common.messages import UserError, digest, note_once


def announce(name: str) -> None:
    """A mistyped path can look like a name on the Hub, so no lookup goes unsaid."""
    note_once(f"there is no file or folder {name} here, so it is looked up on the Hugging Face Hub")


def dataset_version(name: str) -> str:
    """Its newest commit or, where the Hub cannot be asked, the one that it had the last time."""
    import huggingface_hub

    known = cache_folder() / "downloads" / f"{digest(name)}.version"
    try:
        version = str(huggingface_hub.dataset_info(name, timeout=10).sha)
    except Exception:  # The Hub's client and its HTTP library raise many kinds.
        if not known.exists():
            return ""
        note_once(
            f"the Hub does not say whether {name} has changed, so an earlier copy may be used"
        )
        return known.read_text()
    with suppress(OSError):  # A read-only cache serves what it has.
        known.parent.mkdir(parents=True, exist_ok=True)
        write_whole(known, version)
    return version


def download(name: str, *patterns: str) -> Path:
    import huggingface_hub

    announce(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no file or folder here, and the Hub fails: {reason}") from error
