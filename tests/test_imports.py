"""The layout: each folder's place, and no circle among the imports."""

import ast
import graphlib

import pytest
from helpers import ROOT

FOLDERS = "analysis", "common", "configs", "data", "nanoglu", "runtime"
FILES = [*ROOT.glob("*.py"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in FILES}


def ours(nodes):
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


def tree(name):
    return ast.parse(MODULES[name].read_text("utf-8"))


def test_no_files_import_each_other_in_a_circle_even_for_their_types():
    graph = {name: ours(ast.walk(tree(name))) for name in MODULES}
    assert "analysis.watching" in graph["train"] and "configs.settings" in graph["data.corpus"]
    graphlib.TopologicalSorter(graph).prepare()


def test_our_modules_are_imported_at_the_top():
    for name in MODULES:
        functions = [node for node in ast.walk(tree(name)) if isinstance(node, ast.FunctionDef)]
        assert not ours(node for function in functions for node in ast.walk(function)), name


@pytest.mark.parametrize(
    ("place", "allowed"),
    [
        ("model", ()),
        ("runtime.optimizer", ()),
        ("common.", ("common.",)),
        ("data.", ("common.", "data.")),
        ("configs.", ("common.", "configs.", "model")),
        ("runtime.", ("common.", "configs.", "data.", "model", "runtime.")),
    ],
)
def test_each_place_needs_only_those_below_it(place, allowed):
    names = [name for name in MODULES if name.startswith(place)]
    assert names
    for name in names:
        assert all(other.startswith(allowed) for other in ours(tree(name).body)), name
