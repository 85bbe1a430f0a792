"""Has model.py been edited? A fast path that skips some of its code must know.

Comparing outputs cannot tell: a `print` changes none, and a small term in the loss hides in their
rounding. So the code itself is compared with that of the release, by a digest.
"""

import ast
import hashlib
from functools import cache, reduce
from pathlib import Path

from torch import nn

import model as definition
from model import Linear, Llama

# It is read once, since the file may be edited while this process runs.
SOURCE = Path(definition.__file__).read_text("utf-8-sig")
_FILE = definition.ffn_width.__code__.co_filename
# A release that changes model.py's code changes these too. .ci/run prints the new values.
STOCK_DIGEST = "8216693144ed"
STOCK_LOSS_DIGEST = "0a3f79b47940"


def _parse(source: str) -> ast.Module:
    """Without the docstrings. The parser itself drops comments and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line
                for line in body
                if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return tree


@cache
def digest(source: str, function: str = "") -> str:
    """Of all the code, or of the methods of this name in `Linear` and `Llama`."""
    nodes: list[ast.AST] = [tree := _parse(source)]
    if function:
        classes = [c for c in tree.body if isinstance(c, ast.ClassDef)]
        lines = [line for c in classes if c.name in ("Linear", "Llama") for line in c.body]
        nodes = [line for line in lines if getattr(line, "name", "") == function]
    return hashlib.sha256("".join(map(ast.unparse, nodes)).encode()).hexdigest()[:12]


def _is_from_model_py(function: object) -> bool:
    """False for a subclass's method, and for a function that a program has put in its place."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == _FILE


@cache
def _functions() -> list[list[str]]:
    """The path to each plain function and method in model.py, as in ["Block", "drop"]."""
    body = ast.parse(SOURCE).body
    scopes = [([], body), *(([c.name], c.body) for c in body if isinstance(c, ast.ClassDef))]
    return [
        [*scope, line.name]
        for scope, lines in scopes
        for line in lines
        if isinstance(line, ast.FunctionDef) and not line.decorator_list
    ]


def _runs_as_written(module: nn.Module) -> bool:
    hooks = [
        getattr(owner, f"{prefix}_{kind}_hooks")
        for owner, prefix in ((module, ""), (nn.modules.module, "_global"))
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    ]
    replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return not (any(hooks) or replaced) and (
        type(module) is nn.ModuleList or _is_from_model_py(module.forward)
    )


def is_unedited(model: Llama) -> bool:
    """Whether this is the released model, with no hook on any part of it."""
    return (
        digest(SOURCE) == STOCK_DIGEST
        and type(model) is Llama
        and all(_is_from_model_py(reduce(getattr, path, definition)) for path in _functions())
        and all(map(_runs_as_written, model.modules()))
    )


def has_stock_loss(model: Llama) -> bool:
    """Whether the output layer and the loss are the released ones, whatever the blocks are."""
    return (
        digest(SOURCE, "forward") == STOCK_LOSS_DIGEST
        and _runs_as_written(model)
        and type(model.head) is Linear
        and _runs_as_written(model.head)
    )
