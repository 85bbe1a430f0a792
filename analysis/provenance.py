"""Where a run came from: the digest and the diff of its code, its first weights, its machine."""

import ast
import difflib
import hashlib
import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from data.messages import ROOT, UserError, count, note
from runtime.store.checkpoint import Checkpoint, source_of

if TYPE_CHECKING:
    from runtime.store.run import Run

VERSION = "0.1.0"
UNRECORDED = "unrecorded"  # the code of steps that an earlier release trained
REPORTING = {"analysis.watching", "analysis.review", "analysis.summary"}  # They decide no numbers.


@cache
def training_sources(root: Path = ROOT) -> dict[str, str]:
    """train.py and all that it imports from the clone or PYTHONPATH, libraries aside, by path.

    They are read once, since the user may go on editing while this process trains.
    """
    others = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    folders = [root, *(folder for folder in others if not any(folder.glob("*.dist-info")))]
    sources, waiting, seen = {}, ["train"], set(REPORTING)
    while waiting:
        name = waiting.pop().removeprefix("nanoglu.")
        if name in seen or name.rpartition(".")[0] in REPORTING:
            continue
        seen.add(name)
        waiting += filter(None, [name.rpartition(".")[0]])
        for file in (name.replace(".", "/") + end for end in (".py", "/__init__.py")):
            if path := next(
                (folder / file for folder in folders if (folder / file).is_file()), None
            ):
                sources[file] = path.read_text("utf-8-sig")
                for node in ast.walk(ast.parse(sources[file])):
                    if isinstance(node, ast.ImportFrom):
                        start = file.split("/")[: -node.level or 0] + [*filter(None, [node.module])]
                        waiting += (".".join([*start, alias.name]) for alias in node.names)
                    elif isinstance(node, ast.Import):
                        waiting += (alias.name for alias in node.names)
    if any(
        re.search(r"\b(importlib|__import__|runpy)\b", text)
        for name, text in sources.items()
        if name != "analysis/provenance.py"
    ):
        return _all_sources(root) | sources  # There is no telling what such code loads.
    return sources


def _all_sources(root: Path) -> dict[str, str]:
    sources = {}
    for folder, inner, names in os.walk(root):
        if {"pyvenv.cfg", "run.json", "config.json"} & set(names):  # an environment, or a run
            inner[:], names = [], []
        inner[:] = (name for name in inner if name[0] != "." and name not in ("build", "tests"))
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            sources[path.relative_to(root).as_posix()] = path.read_text("utf-8-sig", "replace")
    return sources


@cache
def digest(source: str) -> str:
    """Of some code, which its comments, docstrings and layout leave alone."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        tree = ast.Module([ast.Return(ast.Constant(source))], [])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                x for x in body if not (type(x) is ast.Expr and type(x.value) is ast.Constant)
            ]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]


def training_digest(sources: dict[str, str]) -> str:
    parts = [f"{name} {digest(source)}" for name, source in sorted(sources.items())]
    return hashlib.sha256(str(parts).encode()).hexdigest()[:12]


@cache
def commit_and_diff() -> tuple[str | None, str]:
    """The commit that is checked out, and the patch from it to the code that is running."""

    def git(*words: str) -> str:
        done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True)
        return done.stdout.decode(errors="replace")

    with suppress(OSError, subprocess.CalledProcessError):
        if (ROOT / ".git").exists():
            ours = [name for name in training_sources() if (ROOT / name).is_file()]
            diff = git("diff-index", "--patch", "HEAD", "--", *ours)
            for name in sorted(training_sources().keys() - set(git("ls-files", "-z").split("\0"))):
                lines = [f"{line}\n" for line in training_sources()[name].splitlines()]
                diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
            return git("rev-parse", "HEAD").strip(), diff
    return None, ""


def weights_digest(checkpoint: Checkpoint) -> str:
    """A model may train further under the same name."""
    whole = hashlib.sha256()
    for path in checkpoint.weight_files():
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:12]


def describe_machine(device: str, processes: int) -> dict[str, str]:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    names = {"cpu": f"{cpu}, {count(torch.get_num_threads(), 'thread')}", "mps": "Apple GPU"}
    name = f"{processes} x " * (processes > 1) + (names.get(device) or torch.cuda.get_device_name())
    return {"hardware": name, "version": f"nanoglu {VERSION}, torch {torch.__version__}"}


def record(run: "Run") -> None:
    """Add to a run's record what a comparison needs, to tell which runs belong together."""
    now = training_digest(training_sources() | {"model.py": source_of(type(run.model))})
    if len(set(run.job.gather(now))) > 1:
        raise UserError("the processes differ in their code; give every machine the same files")
    versions = run.earlier.get("training_code", UNRECORDED) if run.step else now
    if not versions.endswith((now, UNRECORDED)):
        note(f"warning: the code that trains has changed since step {run.step:,}")
    run.record["training_code"] = versions if versions.endswith(now) else f"{versions} then {now}"
    run.record["init_weights"] = run.earlier.get("init_weights")
    run.record["initial_rms"] = run.earlier.get("initial_rms", {})
    if not run.writes:
        return
    if not run.step:
        sizes = {name: w.float().square().mean().sqrt() for name, w in run.model.named_weights()}
        run.record["initial_rms"] = {name: float(f"{rms:.3g}") for name, rms in sizes.items()}
        run.record["init_weights"] = run.start and weights_digest(run.start)
    run.record["commit"], run.diff = commit_and_diff()
    run.record |= describe_machine(run.settings.device, run.job.size)
