"""The files of earlier releases' runs, brought to today's form as they are read."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.files import RECORD, read_json
from common.messages import UserError
from data.text import MANY_DOCUMENTS
from data.tokenizer import Tokenizer
from runtime.optimizer import Muon

UNRECORDED = "unrecorded"  # the code of steps that a release trained without a digest of it


def upgrade_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before --hold-out, every run split its text by position. `fast` never changed a result."""
    if "fast" in values or path.with_name(RECORD).exists():
        values = {"hold_out": "by-position"} | values
    return {name: value for name, value in values.items() if name != "fast"}


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """run.json with the fields that its release did not have yet."""
    lacking: dict[str, Any] = {
        "reader": 1,
        "data_code": "",
        "conversations": record.get("reader") == 3,
        "epoch_tokens": record.get("train_tokens"),
        "training_code": UNRECORDED,
        "added_settings": {},
        "optimizer": record.get("settings", {}).get("optimizer"),
        "peak_lr": record.get("settings", {}).get("lr"),
        "trained_by": {},
        "flops_per_token": None,
        "history": [],
    }
    settings = {name: value for name, value in record.get("settings", {}).items() if name != "fast"}
    return lacking | record | {"settings": settings}


def upgrade_optimizer_state(tensors: dict[str, Tensor], rest: dict[str, Any]) -> dict[str, Any]:
    """It used to be tensors alone, named "parameter/key", or "parameter/key/number" for a float."""
    if rest:
        return rest
    state: dict[str, dict[str, Any]] = {}
    for full_name, tensor in tensors.items():
        name, key, *is_number = full_name.split("/")
        state.setdefault(name, {})[key] = tensor.tolist() if is_number else {"tensor": full_name}
    return {"optimizer": "Muon", "state_dict": {"state": state}}


def restore_groups(optimizer: Any, model: Any, rest: dict[str, Any]) -> None:
    """Up to d6c28ad, only a linear layer's weight counted as a block's matrix. A run of that time
    goes on with its bare and stacked matrices in the embedding's group, under AdamW."""
    stored = rest["state_dict"].get("param_groups")
    if not isinstance(optimizer, Muon) or rest["optimizer"] != "Muon":
        return
    matrices, others, *_ = optimizer.param_groups
    if stored and len(stored[0]["params"]) == len(matrices["params"]):
        return
    modules = model.layers.modules()
    linear = {m.weight for m in modules if isinstance(m, nn.Linear) or hasattr(m, "parts")}
    moved = set(matrices["params"]) - linear
    matrices["params"] = [p for p in matrices["params"] if p in linear]
    others["params"] = [p for p in model.parameters() if p in moved | set(others["params"])]
    optimizer.parts = {p: sizes for p, sizes in optimizer.parts.items() if p in linear}


def has_own_qk_norm(values: dict[str, Any]) -> bool:
    """The docs once had `qk_norm` as their example of an edit. That is not model.py's QK norm,
    beside which `head_size` is always stored."""
    return bool(values.get("qk_norm")) and "head_size" not in values


def without_own_qk_norm(values: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """For a model.py with these fields."""
    if has_own_qk_norm(values) and "head_size" in fields:
        return values | {"qk_norm": False}
    return values


def refuse_own_qk_norm(config: Path, fields: Collection[str]) -> None:
    """A stored run's config.toml must not repeat or resume it as another model."""
    if config.with_name(RECORD).exists() and "head_size" in fields:
        added = read_json(config.with_name(RECORD)).get("added_settings", {})
        if has_own_qk_norm(added):
            raise UserError(
                f"the qk_norm of {config} is that of an edit, and not today's --qk-norm; train it "
                f"with its own {config.with_name('model.py')}"
            )


def restore_prompt_start(tokenizer: Tokenizer, stored: dict[str, Any], checkpoint: Path) -> None:
    """The first release did not say how prompts begin, so that follows from the run's text."""
    if "nanoglu_format_version" not in stored or stored.get("nanoglu_prompts"):
        return
    with suppress(OSError, UserError, LookupError, TypeError):
        text = read_json(checkpoint.resolve().parent / RECORD)["texts"]["training"]
        tokenizer.uses_bos = text["documents"] >= MANY_DOCUMENTS
        tokenizer.opening = None if tokenizer.uses_bos else tokenizer.encode("\n")[-1]


def may_have_saved(record: dict[str, Any], logged_step: int, first_save: int) -> bool:
    """Where the record does not say, a log that goes beyond the first save does."""
    return record.get("saved", logged_step > first_save)


def misread_conversations(record: dict[str, Any], has_conversations: bool) -> bool:
    """893bc88 scored conversations otherwise, and without its cache that cannot be repeated."""
    return has_conversations and record["reader"] == 2


def mix_readings_of_conversations(records: list[dict[str, Any]]) -> bool:
    """Whether some of these runs are of that release's reading, and some of a later one."""
    readers = {3 if record["conversations"] else record["reader"] for record in records}
    return {2, 3} <= readers
