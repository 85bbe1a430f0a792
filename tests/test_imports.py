"""The layout: a small core that runs on its own, and no circle among the imports."""

import ast
import graphlib
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, assert_same_run, finish, start, train

FOLDERS = "analysis", "configs", "data", "nanoglu", "runtime"
FILES = [*ROOT.glob("*.py"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in FILES}
MOST_FILES, MOST_LINES = 20, 4700


def imports(path):
    """Our modules that a file imports, even in a function, other than for type checking."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


@pytest.fixture(scope="module")
def core():
    code = "import sys, train, sample; "
    code += "[print(vars(module).get('__file__')) for module in [*sys.modules.values()]]"
    return {*map(Path, finish(start("-c", [code], cwd=ROOT))[0].splitlines())} & set(FILES)


def test_no_files_import_each_other_in_a_circle():
    graph = {name: imports(path) for name, path in MODULES.items()}
    assert "analysis.watching" in graph["train"]  # which it imports inside a function
    graphlib.TopologicalSorter(graph).prepare()


def test_the_model_needs_nothing_of_ours_and_the_data_nothing_of_the_model():
    assert not imports(MODULES["model"]) and not imports(MODULES["runtime.optimizer"])
    for name in filter(lambda name: name.startswith("data."), MODULES):
        assert all(other.startswith("data.") for other in imports(MODULES[name])), name


def test_the_core_is_small(core):
    assert ROOT / "model.py" in core and len(core) <= MOST_FILES
    assert sum(path.read_bytes().count(b"\n") for path in core) <= MOST_LINES


@pytest.mark.slow
def test_the_core_alone_trains_resumes_and_samples(core, text):
    for path in *core, *ROOT.glob("configs/*.toml"):
        (copy := "core" / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)

    def run(*command, succeeds=True):  # in a new process, whose path has no other checkout
        return "".join(finish(start(*command, env={"PYTHONPATH": ""}), succeeds))

    flags = "--negatives 16 --warmup 0 --decay 0 --eval-every 3"
    assert "val_loss" in run("core/train.py", TINY, flags, "--steps 3 --out run --data", text)
    run("core/train.py --resume run --steps 6")
    assert not Path("run/tensorboard").exists()  # That is the work of analysis/.
    assert_same_run("run", train(text, "whole", flags, "--steps 6"))
    assert len(run("core/sample.py run --prompt The --max-new-tokens 9")) > 12
    assert "beside the core" in run("core/train.py --data a.csv", succeeds=False)
