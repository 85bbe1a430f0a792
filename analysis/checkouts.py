"""Training in another process, with this checkout's code or, for --against, with another's."""

import difflib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.variants import Values, as_flags
from data.messages import ROOT, UserError
from runtime.machine import Job
from runtime.store import code

_LAUNCHER = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|ACCELERATE_\w+")
TIMED_TURNS, STEPS_A_TURN = 9, 4


def find_checkout(name: str, stack: ExitStack) -> Path:
    """A folder, or a copy of a git revision. Making it touches no tree, index or stash."""
    if ((folder := Path(name).expanduser()) / "train.py").is_file():
        return folder.resolve()
    if not shutil.which("git"):
        raise UserError(f"--against {name} is no checkout's folder, and git is not installed")
    folder = Path(stack.enter_context(TemporaryDirectory()))
    command = ["git", "archive", "--format=zip", f"--output={folder / 'code.zip'}"]
    done = subprocess.run([*command, "--end-of-options", name], cwd=ROOT, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
        raise UserError(f"--against {name} is no checkout's folder, and git says: {reason}")
    shutil.unpack_archive(folder / "code.zip", folder)
    if not (folder / "train.py").is_file():
        raise UserError(f"the revision {name} has no train.py at {ROOT}")
    return folder


def _without_comments(toml: str) -> list[str]:
    return re.sub(r"(?m)(^|\s)#.*", "", toml).split()


def changes_from(other: Path) -> dict[str, str]:
    """The diff of each file of training whose code differs there, comments aside."""
    diffs = {}
    theirs, ours = (
        code.training_sources(root)
        | {f"configs/{p.name}": p.read_text("utf-8-sig") for p in root.glob("configs/*.toml")}
        for root in (other, ROOT)
    )
    for name in sorted(theirs.keys() | ours.keys()):
        before, now = theirs.get(name, ""), ours.get(name, "")
        meaning = _without_comments if name.endswith(".toml") else code.digest
        if meaning(before) != meaning(now):
            sides = before.splitlines(), now.splitlines(), f"a/{name}", f"b/{name}"
            diffs[name] = "\n".join(difflib.unified_diff(*sides, lineterm=""))
    return diffs


class Worker:
    """A process that trains whole runs alone, on this process's device."""

    def __init__(self, name: str, root: Path, job: Job, cache: Path):
        environment = {n: v for n, v in os.environ.items() if not _LAUNCHER.fullmatch(n)}
        environment["NANOGLU_CACHE"] = str(cache)
        if job.device.type == "cuda" and job.size > 1:
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), job.device.index
            environment["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[index] if visible else str(index)
            )
        self.name, self.root = name, root
        self.process = subprocess.Popen(
            [sys.executable, "-B", "-P", Path(__file__).with_name("worker.py"), root],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )

    def close(self) -> None:
        self.process.terminate()  # A run that is under way saves first.
        self.process.communicate()

    def _ask(self, request: Values | None) -> Values:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request) if request else "", file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise UserError(f"the process that trains {self.name} has ended; see its error above")
        if "error" in (answer := json.loads(line)):
            raise UserError(f"{self.name}: {answer['error']}")
        return answer

    def resolve(self, given: Values) -> Values:
        """The settings that its code makes of these flags."""
        return self._ask({"flags": {n: as_flags({n: v}) for n, v in given.items()}})["done"]

    def train(self, settings: Values, resume: bool) -> Iterator[int]:
        """Yield after each step. The next one starts only when it is asked for."""
        answer = self._ask({"settings": settings, "resume": resume})
        while "step" in answer:
            yield answer["step"]
            answer = self._ask(None)


def time_in_turns(runs: list[tuple[Worker, Values]]) -> tuple[float | None, str]:
    """The second run's time a step as a multiple of the first's, and a sentence that says so.

    They take turns, so that a machine whose speed drifts slows both alike. The logged speeds cannot
    do this, since the baseline's may be from another day.
    """
    steps = (2 + TIMED_TURNS) * STEPS_A_TURN  # Two turns warm up, and compile.
    # One step is added, since the last one evaluates and saves. Logging waits for the device.
    short = {
        "steps": steps + 1,
        "log_every": STEPS_A_TURN,
        "eval_every": 10**9,
        "save_every": 10**9,
    }
    times: list[list[float]] = [[], []]
    with TemporaryDirectory() as folder:
        running = []
        for number, (worker, values) in enumerate(runs):
            kept = {n: v for n, v in values.items() if n not in ("keep_every", "log_with")}
            running.append(worker.train(kept | short | {"out": f"{folder}/{number}"}, False))
        for _ in range(2 + TIMED_TURNS):
            for run, taken in zip(running, times, strict=True):
                start = time.perf_counter()
                if len(list(islice(run, STEPS_A_TURN))) == STEPS_A_TURN:
                    taken.append((time.perf_counter() - start) / STEPS_A_TURN)
        for run in running:
            list(run)
    before, after = (taken[2:] for taken in times)
    if min(len(before), len(after)) < TIMED_TURNS:
        return None, "The time of a step is unknown, since a run diverged while it was timed."
    low, middle, high = statistics.quantiles(a / b for a, b in zip(after, before, strict=True))
    milliseconds = 1000 * statistics.median(before)
    return middle, (
        f"Timed in turns, a step takes {middle:.2f} times as long as in {runs[0][0].name} "
        f"(quartiles {low:.2f} to {high:.2f}), where it takes {milliseconds:,.1f} ms."
    )
