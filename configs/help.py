"""train.py --help: the flags that most people need, and then the others in groups."""

import argparse
import ast
import inspect
import re
import typing
from itertools import pairwise
from typing import Any, Literal

from common.messages import listed
from configs.settings import ADDED, TYPES, Settings, as_tuple, flag, preset_names
from model import FFNS, ModelConfig

FIRST = "data", "ffn", "out", "resume", "config", "minutes", "size", "steps", "lr", "dry_run"
# Each group begins at this field of `Settings`.
GROUPS = {
    "vocab_size": "the model",
    "data": "the text",
    "steps": "the optimization",
    "device": "the hardware",
    "out": "the output",
}


def help_text(defaults: Settings) -> str:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--data TEXT ...] [FLAG ...]",
        description="Train a LLaMA-style model on your text, or on Python's standard library.",
        add_help=False,
    )
    meanings = _docstrings() | {
        "resume": "Continue the run in this folder.",
        "config": f"A TOML file of settings, or a preset: {listed(preset_names())}. It replaces "
        "the default preset, whose values are the defaults here, and flags override it.",
    }
    groups: dict[str, list[str]] = {"what most runs need": [*FIRST]}
    for name in Settings.__annotations__:
        if name in GROUPS:
            names = groups[GROUPS[name]] = []
        if name in TYPES and name not in FIRST:
            names.append(name)
    groups["the model"] += ADDED
    for title, names in groups.items():
        group = parser.add_argument_group(title)
        for name in names:
            _add(group, name, meanings.get(name, ""), getattr(defaults, name, None))
    return parser.format_help()


def _add(group: Any, name: str, meaning: str, default: Any) -> None:
    kind = TYPES.get(name, str)
    if default not in (None, ()):
        meaning += f" (default: {' '.join(map(str, as_tuple(default)))})"
    options: dict[str, Any] = {"help": meaning.replace("%", "%%")}
    if kind is bool and default:
        options["action"] = argparse.BooleanOptionalAction
    elif kind is bool:
        options["action"] = "store_true"
    elif name == "ffn":
        options["choices"] = [*FFNS]
    elif typing.get_origin(kind) is Literal:
        options["choices"] = typing.get_args(kind)
    elif typing.get_origin(kind) is tuple:
        options["nargs"] = "+"
    elif {int, float} & {kind, *typing.get_args(kind)}:
        options["metavar"] = "N"
    group.add_argument(flag(name), **options)


def _docstrings() -> dict[str, str]:
    """The comment after each field of `ModelConfig`, or the text under it in `Settings`."""
    tree: Any = ast.parse(inspect.getsource(Settings))
    found = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)", inspect.getsource(ModelConfig)))
    for field, below in pairwise(tree.body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
            found[ast.unparse(field.target)] = ast.literal_eval(below.value)
    return found
