"""The study's cells, as they were fixed before any of them ran, and how to train one.

A cell is one command of compare.py. Every variant gets its own learning rate, tuned on a seed that
is not reported, and then all of the cell's seeds. No look at the results adds or drops one.
"""

import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from analysis.checkouts import find_checkout
from data.layout import RESULTS
from data.messages import UserError
from runtime.command import ROOT

MARGIN = 0.01  # nats a token, within which two variants count as equal

RECIPE = "--lrs auto --seed 400 --vocab-size 1024 --precision fp32 --compile off --eval-every 1000"
FFNS = "--ffn swiglu geglu gelu relu2"
# Both sizes train on just over 20 tokens for each parameter outside the embedding.
SMALL = "--dim 48 --layers 3 --heads 3 --kv-heads 1 --batch-size 32 --steps 750"
LARGE = "--dim 96 --layers 3 --heads 4 --kv-heads 2 --batch-size 64 --steps 1500"
NOVELS = "--data novels/ --val-bytes 400000"
# The text is E. Nesbit's The Red House, and her The Story of the Amulet is held out.
ONE_NOVEL = "--data novels/ENG19020* --val-data novels/ENG19060* --val-bytes 400000"


class Cell(NamedTuple):
    name: str
    flags: str
    patch: Path | None = None  # to apply first

    @property
    def stored(self) -> Path:
        return ROOT / "docs" / "study" / f"{self.name}.json"


FFN_CELLS = [
    Cell("small", f"{FFNS} --seeds 16 {SMALL} {NOVELS}"),
    Cell("large", f"{FFNS} --seeds 10 {LARGE} {NOVELS}"),
    Cell("adamw", f"{FFNS} --seeds 16 {SMALL} {NOVELS} --optimizer adamw"),
    Cell("epochs", f"{FFNS} --seeds 16 {SMALL} {ONE_NOVEL}"),
]
IDEA_CELLS = [
    Cell(name, f"--against HEAD --seeds 8 {SMALL} {NOVELS}", ROOT / "docs/ideas" / f"{name}.patch")
    for name in ("canon", "value-residual", "gated-attention", "soft-cap", "qk-norm")
]


def arguments(cell: Cell, folder: Path) -> list[str]:
    """The cell's flags, as a shell in `folder` would pass them."""
    words = []
    for word in shlex.split(f"{cell.flags} {RECIPE}"):
        found = [str(p.relative_to(folder)) for p in folder.glob(word)] if "*" in word else [word]
        if len(found) != 1:
            raise UserError(f"{word} should match one file, and matches {len(found)}")
        words += found
    return words


def train(cell: Cell, processes: int) -> None:
    """Train what is left of a cell in runs/study/, and store its results."""
    out = Path("runs", "study", cell.name)
    flags = [*arguments(cell, Path()), "--out", str(out)]
    with ExitStack() as stack:
        root = ROOT
        if cell.patch:  # It goes on a copy of HEAD, so that the working tree stays as it is.
            root = find_checkout("HEAD", stack)
            subprocess.run(["git", "apply", cell.patch], cwd=root, check=True)
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run(
            [*launch, f"--nproc-per-node={processes}", root / "compare.py", *flags], check=True
        )
    shutil.copy(out / RESULTS, cell.stored)
