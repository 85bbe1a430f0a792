"""Files of a model on the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

from data.messages import UserError


def download(name: str, *patterns: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no folder here, and the Hub fails: {reason}") from error
