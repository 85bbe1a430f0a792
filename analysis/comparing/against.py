"""--against: other code as the baseline, and how the working tree differs from it."""

import difflib
import re
import shutil
import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.comparing.pool import Pool, Task
from analysis.comparing.variants import as_flags
from common.code import code_digest
from common.messages import ROOT, UserError, listed, note
from configs.settings import TEXT, Settings, Values, flag
from runtime.store import provenance
from runtime.store.metrics import read_log, series

# The baseline takes these from the working tree, so that both train on the same batches.
SHARED = TEXT | {"tokenizer", "vocab_size", "fit_vocab", "context", "batch_size", "steps", "seed"}
SHARED |= {"micro_batch_size", "device", "precision"}
TIMED = {"steps": 40, "log_every": 2, "eval_every": 10**9, "save_every": 10**9, "milestones": ()}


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


def _meaning(name: str, source: str) -> object:
    return (
        re.sub(r"(?m)(^|\s)#.*", "", source).split()
        if name.endswith(".toml")
        else code_digest(source)
    )


def _scoring(sources: dict[str, str]) -> list[str]:
    """The code that scores the held-out text."""
    files = "runtime/evaluation.py", "data/batches.py", "data/chat/packing.py"
    return [code_digest(sources.get(name, "")) for name in files]


class Against:
    def __init__(self, name: str, stack: ExitStack):
        self.name, self.checkout = name, find_checkout(name, stack)
        if not (self.checkout / "runtime/store/options.py").is_file():
            raise UserError(
                f"{name} is too old to train from here; train runs in a checkout of it, and give "
                "their folders to compare.py"
            )
        self.digest = provenance.training_digest(provenance.training_sources(self.checkout))
        theirs, ours = (
            provenance.training_sources(root)
            | {f"configs/{p.name}": p.read_text("utf-8-sig") for p in root.glob("configs/*.toml")}
            for root in (self.checkout, ROOT)
        )
        diffs = {}
        for file in sorted(theirs.keys() | ours.keys()):
            before, now = theirs.get(file, ""), ours.get(file, "")
            if _meaning(file, before) != _meaning(file, now):
                sides = before.splitlines(), now.splitlines(), f"a/{file}", f"b/{file}"
                diffs[file] = "\n".join(difflib.unified_diff(*sides, lineterm=""))
        if not diffs:
            raise UserError(f"the code that trains is as in {name}, so there is nothing to compare")
        self.diff, self.notes = "\n".join(diffs.values()), []
        if _scoring(theirs) != _scoring(ours):
            self.notes.append(
                "Warning: each side scores itself, and the code for that has changed. The verdict "
                "holds only if both still score the same thing."
            )
        if any(file.startswith("configs/") for file in diffs):
            self.notes.append(
                "Both sides take the text, vocabulary, context, batch size and steps from the "
                "working tree, and a file that --config names by its path, whatever the diff says."
            )

    def settings(self, pool: Pool, given: Values, ours: Settings) -> Values:
        """What its code makes of the flags, with its own defaults for the rest."""
        values = given | {name: getattr(ours, name) for name in SHARED}
        flags = {name: as_flags({name: value}) for name, value in values.items() if value != ()}
        (theirs,) = pool.run([Task(self.name, self.checkout, {"flags": flags})])
        if unknown := [
            name for name, value in given.items() if value and name not in {*theirs, "config"}
        ]:
            note(f"{self.name} trains without {listed(map(flag, unknown))}, which it lacks")
        return theirs

    def time_a_step(self, pool: Pool, sides: list[tuple[Path, Values]]) -> tuple[float | None, str]:
        """Ours as a multiple of the baseline's, whose logged speed may be from another day."""
        with TemporaryDirectory() as folder:
            tasks = []
            # In this order, a machine whose speed drifts slows both alike.
            for number in 0, 1, 3, 2:
                checkout, values = sides[number % 2]
                short = {
                    n: TIMED.get(n, v)
                    for n, v in values.items()
                    if n not in ("keep_every", "log_with")
                }
                tasks.append(
                    Task("timing", checkout, {"settings": short | {"out": f"{folder}/{number}"}})
                )
            pool.run(tasks)
            speeds = [
                series(read_log(Path(folder, str(n))), "tokens_per_s")[1][2:] for n in range(4)
            ]
        if not all(speeds):
            return None, "The time of a step is unknown, since a run diverged while it was timed."
        ratio = statistics.median(speeds[0] + speeds[2]) / statistics.median(speeds[1] + speeds[3])
        return ratio, f"Timed together, a step takes {ratio:.2f} times as long as in {self.name}."
