"""The layout: imports point only down, and reach nothing private or moved."""

import ast
import importlib
from pathlib import Path

import pytest
from helpers import ROOT

# From the top down. A module belongs to the longest of these names that it begins with.
LAYERS = [
    ["nanoglu", "__main__"],
    ["compare"],
    ["train", "sample", "eval", "export"],
    ["analysis"],
    ["runtime.store"],
    ["runtime.training"],
    ["runtime"],
    ["runtime.fast"],
    ["configs"],
    ["data"],
    ["data.readers", "data.chat"],
    ["data.messages", "data.files", "data.layout"],  # what every layer needs
    ["model"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
OURS = {name.partition(".")[0] for name in DEPTH}
FILES = sorted([*ROOT.glob("*.py"), *(p for top in OURS for p in (ROOT / top).rglob("*.py"))])


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def layer(name):
    return max((n for n in DEPTH if f"{name}.".startswith(f"{n}.")), key=len, default=None)


def imports(path):
    """The dotted names of ours that a file imports, other than for type checking."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(layer, (start + alias.name for alias in node.names))


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_file_imports_only_public_names_from_its_own_layer_or_below(path):
    own = layer(name_of(path))
    assert own, "a new top-level file needs its place in LAYERS"
    for name in imports(path):
        assert DEPTH[layer(name)] >= DEPTH[own], name
        assert "._" not in f".{name}", name
        assert own != "runtime.fast" or layer(name) in (own, "model"), name
        assert not own.startswith("data") or layer(name) != "model", name
        module, _, last = name.rpartition(".")
        is_module = any(Path(ROOT, name.replace(".", "/") + end).exists() for end in ("", ".py"))
        assert is_module or last in vars(importlib.import_module(module)), f"{name} has moved"
