"""Where a run came from: the digest and the diff of its code, its first weights, its machine."""

import ast
import difflib
import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from common.code import code_digest
from common.messages import ROOT, UserError, count, note
from model import Llama
from runtime.job import Job
from runtime.store.carried import source_of
from runtime.store.checkpoint import Checkpoint
from runtime.store.earlier.files import UNRECORDED
from runtime.store.start import Start

VERSION = "0.1.0"
REPORTING = {"analysis.watching", "analysis.review", "analysis.summary"}  # They decide no numbers.


@cache
def training_sources(root: Path = ROOT) -> dict[str, str]:
    """train.py and all that it imports from the clone or PYTHONPATH, libraries aside, by path.

    They are read once, since the user may go on editing while this process trains.
    """
    others = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    folders = [root, *(folder for folder in others if not any(folder.glob("*.dist-info")))]
    sources: dict[str, str] = {}
    waiting, seen = ["train"], {"", *REPORTING}
    while waiting:
        name = waiting.pop().removeprefix("nanoglu.")
        if name in seen or name.rpartition(".")[0] in REPORTING:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])  # its package
        stem = name.replace(".", "/")
        for file in f"{stem}.py", f"{stem}/__init__.py":
            if paths := [folder / file for folder in folders if (folder / file).is_file()]:
                sources[file] = paths[0].read_text("utf-8-sig")
                waiting += _imports(file, sources[file])
    for file, source in sources.items():
        is_this_file = file == "runtime/store/provenance.py"
        if not is_this_file and re.search(r"\b(importlib|__import__|runpy)\b", source):
            return _all_sources(root) | sources  # There is no telling what such code loads.
    return sources


def _imports(file: str, source: str) -> Iterator[str]:
    """The dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = file.split("/")[: -node.level] if node.level else []
            if node.module:
                parts.append(node.module)
            yield from (".".join([*parts, alias.name]) for alias in node.names)


def _all_sources(root: Path) -> dict[str, str]:
    sources = {}
    for folder, inner, names in os.walk(root):
        if {"pyvenv.cfg", "run.json", "config.json"} & set(names):  # an environment, or a run
            inner[:], names = [], []
        inner[:] = (name for name in inner if name[0] != "." and name not in ("build", "tests"))
        for name in names:
            if name.endswith(".py"):
                path = Path(folder, name)
                sources[path.relative_to(root).as_posix()] = path.read_text("utf-8-sig", "replace")
    return sources


def training_digest(sources: dict[str, str]) -> str:
    parts = [f"{name} {code_digest(source)}" for name, source in sorted(sources.items())]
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
    name = names.get(device) or torch.cuda.get_device_name()
    if processes > 1:
        name = f"{processes} x {name}"
    return {"hardware": name, "version": f"nanoglu {VERSION}, torch {torch.__version__}"}


def describe(model: Llama, start: Start, job: Job) -> dict[str, Any]:
    """What a comparison needs in a run's record, to tell which runs belong together."""
    now = training_digest(training_sources() | {"model.py": source_of(type(model))})
    if len(set(job.gather(now))) > 1:
        raise UserError("the processes differ in their code; give every machine the same files")
    versions = start.record["training_code"] if start.step else now
    if not versions.endswith((now, UNRECORDED)):
        note(f"warning: the code that trains has changed since step {start.step:,}")
    facts = {
        "training_code": versions if versions.endswith(now) else f"{versions} then {now}",
        "init_weights": start.record.get("init_weights"),
        "initial_rms": start.record.get("initial_rms", {}),
    }
    if job.rank > 0:
        return facts
    if not start.step:
        sizes = {name: w.float().square().mean().sqrt() for name, w in model.named_weights()}
        facts["initial_rms"] = {name: float(f"{rms:.3g}") for name, rms in sizes.items()}
        facts["init_weights"] = start.checkpoint and weights_digest(start.checkpoint)
    facts["commit"] = commit_and_diff()[0]
    return facts | describe_machine(job.device.type, job.size)
