"""Where each variant of a comparison trains: in which folder, process and checkout."""

import ast
import os
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from analysis.checkouts import Worker, changes_from, find_checkout, time_in_turns
from analysis.comparison import Comparison
from analysis.planning import PlannedCell, folder_names, short_digest, weights_digest
from analysis.variants import WORKING_TREE, Flags, Values
from configs.settings import NEUTRAL, TEXT, Settings, flag
from data.files import cache_folder
from data.messages import ROOT, UserError, note
from runtime.machine import Job
from runtime.store import code

# The baseline takes these from the working tree, so that both train on the same batches.
SHARED = TEXT | {"tokenizer", "vocab_size", "context", "batch_size", "steps", "seed"}
SHARED |= {"fit_vocab", "device", "precision"}
SCORING = {"data/batches.py", "data/chat/packing.py"}


class Site(NamedTuple):
    folder: Path
    stem: str  # of its runs' names
    worker: Worker | None = None  # Without one, all the job's processes train each run together.
    theirs: Values | None = None  # the settings as another checkout has resolved them

    def run(self, seed: int) -> Path:
        return self.folder / f"{self.stem}-seed{seed}"

    def trial(self, lr: float) -> Path:
        return self.folder / "tuning" / f"{self.stem}-lr{lr}"

    def values(self, settings: Settings) -> Values:
        own = {"lr": settings.lr, "seed": settings.seed, "out": settings.out}
        return (self.theirs or asdict(settings)) | own


def sites_in(out: Path, names: list[str], worker: Worker | None = None) -> dict[str, Site]:
    return {name: Site(out, stem, worker) for name, stem in folder_names(names).items()}


def own_worker(job: Job, stack: ExitStack) -> Worker:
    return stack.enter_context(closing(Worker("a run", ROOT, job, cache_folder())))


def _data_digest(root: Path) -> str:
    sources = code.training_sources(root).items()
    return code.training_digest({name: text for name, text in sources if name.startswith("data/")})


def _scoring(root: Path) -> list[str]:
    """The functions of train.py that score the held-out text."""
    body = ast.parse(code.training_sources(root)["train.py"]).body
    return [ast.dump(f) for f in body if getattr(f, "name", "") in ("evaluate", "total_loss")]


class Against:
    """The other code of --against, and a worker for each side."""

    def __init__(self, name: str, job: Job, stack: ExitStack):
        self.name, root = name, find_checkout(name, stack)
        changes = changes_from(root)
        if not changes:
            raise UserError(
                f"the code that trains is the same as in {name}, comments aside, so there is "
                "nothing to compare"
            )
        self.digest, self.diff = (
            code.training_digest(code.training_sources(root)),
            "\n".join(changes.values()),
        )

        self.notes = []
        if scoring := SCORING & changes.keys() | (
            {"train.py"} if _scoring(root) != _scoring(ROOT) else set()
        ):
            self.notes.append(
                f"Warning: each side scores itself, and {', '.join(sorted(scoring))} has changed. "
                "The verdict holds only if both still score the same thing."
            )
        if any(file.startswith("configs/") for file in changes):
            self.notes.append(
                "Both sides take the text, vocabulary, context, batch size and steps from the "
                "working tree, and a file that --config names by its path, whatever the diff says."
            )

        # The cache knows nothing of the code that filled it, so an edit to that needs its own.
        caches = [cache_folder()] * 2
        if any(file.startswith("data/") for file in changes):
            caches = [cache_folder() / _data_digest(r) for r in (root, ROOT)]
            stack.callback(os.environ.update, NANOGLU_CACHE=str(cache_folder()))
            os.environ["NANOGLU_CACHE"] = str(caches[1])  # This process prepares the text too.
        self.theirs = stack.enter_context(closing(Worker(name, root, job, caches[0])))
        self.ours = stack.enter_context(closing(Worker(WORKING_TREE, ROOT, job, caches[1])))

    def add_baseline(self, cell: PlannedCell, flags: Flags, out: Path) -> dict[str, Site]:
        """Its runs stand beside the comparison's folder, where that of the next edit finds them."""
        settings = cell.variants[WORKING_TREE]
        shared = SHARED | ({"ffn"} if flags.ffn else set())
        theirs = self.theirs.resolve(cell.given | {n: getattr(settings, n) for n in shared})
        if unknown := [n for n, v in cell.given.items() if v and n not in {*theirs, "config"}]:
            note(f"{self.name} trains without {', '.join(map(flag, unknown))}, which it lacks")
        deciding = {name: value for name, value in theirs.items() if name not in NEUTRAL}
        inputs = cell.plan[f"the text of {WORKING_TREE}"], weights_digest(settings.init_from)
        folder = out.parent / f"baseline-{short_digest([self.digest, deciding, inputs, flags.lrs])}"
        cell.variants = {self.name: replace(settings, lr=theirs["lr"])} | cell.variants
        baseline = Site(folder, "baseline", self.theirs, theirs)
        return {self.name: baseline} | sites_in(cell.folder, [WORKING_TREE], self.ours)

    def time(self, cell: PlannedCell, sites: dict[str, Site], comparison: Comparison) -> str:
        """Give the working tree's variant its `step_time`, and return that as a sentence."""
        runs = []
        for variant, worker in zip(comparison.variants, (self.theirs, self.ours), strict=True):
            values = sites[variant.name].values(cell.variants[variant.name])
            runs.append((worker, values | {"compile": variant.first.settings["compile"]}))
        comparison.others[0].step_time, sentence = time_in_turns(runs)
        return sentence
