"""From a command's arguments to a dataclass, with a hint for each that it does not know."""

import os
import typing
from collections.abc import Collection
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common.files import CONFIG
from common.messages import UserError, typed
from configs.settings import flag, preset_names, suggestion

T = TypeVar("T")
LISTS = "--data", "--val-data", "--log-with", "--lrs"  # flags whose repeats add up
MAY_BE_EMPTY = "--prompt", "--system"
# What nanoGPT, llama2.c and transformers call our flags.
OTHER_NAMES = {
    "batch_size": "per_device_train_batch_size train_batch_size",
    "clip": "grad_clip max_grad_norm",
    "compile": "torch_compile",
    "context": "block_size max_seq_len max_seq_length max_position_embeddings n_positions n_ctx",
    "data": "dataset dataset_name train_file",
    "decay": "lr_decay_iters decay_lr min_lr lr_scheduler_type",
    "dim": "n_embd hidden_size d_model",
    "eval_every": "eval_interval eval_steps",
    "ffn": "hidden_act activation_function",
    "ffn_dim": "intermediate_size hidden_dim n_inner",
    "heads": "n_head n_heads num_attention_heads",
    "init_from": "model_name_or_path",
    "kv_heads": "n_kv_heads num_key_value_heads",
    "layers": "n_layer n_layers num_hidden_layers",
    "log_every": "log_interval logging_steps",
    "log_with": "wandb_log report_to",
    "lr": "learning_rate",
    "max_epochs": "num_train_epochs epochs",
    "max_new_tokens": "max_length",
    "micro_batch_size": "gradient_accumulation_steps",
    "num_samples": "num_return_sequences",
    "optimizer": "optim",
    "out": "out_dir output_dir",
    "precision": "dtype bf16 fp16",
    "prompt": "start",
    "resume": "resume_from_checkpoint",
    "save_every": "save_steps",
    "steps": "max_iters max_steps",
    "tie_embeddings": "tie_word_embeddings",
    "tokenizer": "tokenizer_name",
    "val_bytes": "eval_iters",
    "val_data": "validation_file",
    "warmup": "warmup_iters warmup_steps warmup_ratio",
}
# Where our flag's value is another one than theirs.
MEANINGS = {
    "batch_size": "the sequences of a step over all processes",
    "decay": "the share of the steps over which the rate falls",
    "micro_batch_size": "the sequences at a time; --batch-size is the whole step's",
    "val_bytes": "the size of the held-out text, all of which is scored",
    "warmup": "a share of the steps, such as 0.03",
}


def parse(kind: type[T], argv: list[str]) -> T:
    result, unknown = parse_known(kind, argv)
    refuse_unknown(unknown, kind)
    return result


def refuse_unknown(unknown: list[str], kind: type) -> None:
    if unknown:
        raise UserError(f"unknown argument {unknown[0]}{_hint(unknown[0], _names(kind))}")


def parse_known(kind: type[T], argv: list[str]) -> tuple[T, list[str]]:
    """A dataclass from a command's flags, and the arguments that are left over."""
    config = [tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff]
    if asks_for_help(argv):  # The help leaves out that None can be typed.
        config.append(tyro.conf.DisallowNone)
    return tyro.cli(kind, args=_gathered(argv), config=config, return_unknown_args=True)


def asks_for_help(argv: list[str]) -> bool:
    return "-h" in argv or "--help" in argv


def _hint(word: str, names: Collection[str]) -> str:
    """What was probably meant by an argument that is none of these flags."""
    if not word.startswith("-"):
        name = _flag_for(word)
        if name in names:
            return f"; did you mean {flag(name)} {typed(word)}?"
        return "; --help lists the flags"
    word = word.partition("=")[0]
    for name in names:
        if word.lstrip("-").replace("-", "_") in OTHER_NAMES.get(name, "").split():
            meaning = f", which is {MEANINGS[name]}" if name in MEANINGS else ""
            return f"; here that is {flag(name)}{meaning}"
    return suggestion(word, map(flag, names)) or "; --help lists the flags"


def _flag_for(word: str) -> str:
    """The flag that was left out before a word."""
    if word in preset_names() or word.endswith(".toml"):
        return "config"
    if os.path.exists(Path(word, CONFIG)):
        return "resume"
    return "data"


def _names(kind: Any) -> list[str]:
    """Of a dataclass's fields, and of those of the dataclasses inside it."""
    names = []
    for name, inner in typing.get_type_hints(kind).items():
        if is_dataclass(inner):
            names += _names(inner)
        else:
            names.append(name)
    return names


def _gathered(argv: list[str]) -> list[str]:
    """`--data a --data b` is `--data a b`. An empty value comes from an unset variable."""
    groups: list[list[str]] = [[]]  # each flag with its values, after the words before any flag
    lists: dict[str, list[str]] = {}
    group = groups[0]
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if name not in LISTS:
                groups.append(group := [word])
            else:
                if name not in lists:
                    lists[name] = [name]
                    groups.append(lists[name])
                group = lists[name]
                if equals:
                    group.append(value)
            is_empty = bool(equals) and not value
        else:
            group.append(word)
            is_empty = not word
        if is_empty and not group[0].startswith(MAY_BE_EMPTY):
            raise UserError(f"{group[0].rstrip('=') or 'an argument'} cannot be empty")
    if lists.get("--data") == ["--data"]:
        raise UserError("--data cannot be empty")
    return [word for group in groups for word in group]
