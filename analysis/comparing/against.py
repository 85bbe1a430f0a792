"""--against: other code as the baseline, and how the working tree differs from it."""

import difflib
import re
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.comparing.pool import Pool, Task
from analysis.comparing.sides import Side
from analysis.comparing.variants import as_flags
from common.code import code_digest
from common.messages import ROOT, UserError, listed, note
from configs.settings import TEXT, TYPES, Values, flag, preset_names
from runtime.store import provenance
from runtime.store.options import read_config

# The baseline takes these from the working tree, so that both train on the same batches.
SHARED = TEXT | {"tokenizer", "vocab_size", "fit_vocab", "context", "batch_size", "steps", "seed"}
SHARED |= {"micro_batch_size", "device", "precision", "eval_every"}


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
        self.empty_config = Path(stack.enter_context(TemporaryDirectory()), "empty.toml")
        self.empty_config.touch()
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
        # An edit of any other file may change the optimizer, or how it is used.
        self.may_move_rate = diffs.keys() != {"model.py"}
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

    def side(self, pool: Pool, given: Values, ours: Side) -> Side:
        """The baseline: what its code makes of the flags, with its own defaults for the rest."""
        if given.get("config") not in (None, *preset_names()):
            # The file may have a new setting too, so its values go as flags, over an empty one.
            given = read_config(given["config"]) | given | {"config": str(self.empty_config)}
        values = given | {name: getattr(ours.settings, name) for name in SHARED}
        flags = {name: as_flags({name: value}) for name, value in values.items() if value != ()}
        (theirs,) = pool.run([Task(self.name, self.checkout, {"flags": flags})])
        lacking = [flag(n) for n, value in given.items() if value and n not in {*theirs, "config"}]
        if theirs["ffn"] != given.get("ffn", theirs["ffn"]):
            lacking.append(f"--ffn {given['ffn']}")
        if lacking:
            self.notes.append(f"{self.name} trains without {listed(lacking)}, which it lacks.")
            note(self.notes[-1])
        theirs = {n: tuple(v) if isinstance(v, list) else v for n, v in theirs.items()}
        known = {name: value for name, value in theirs.items() if name in TYPES}
        settings = replace(ours.settings, **known)
        return Side(settings, "baseline", checkout=self.checkout, theirs=theirs)
