"""The study's cells, and how to train one. docs/ffn-study.md gives the method.

A cell is one command of compare.py. Every variant gets its own learning rate, tuned on a seed that
is not reported, and then all of the cell's seeds. No look at the results adds or drops a seed.
"""

import json
import subprocess
import sys
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from analysis.comparing.report import RESULTS
from common.messages import ROOT, UserError

MARGIN = 0.01  # nats a token, within which two variants count as equal

RECIPE = "--seed 400 --vocab-size 1024 --precision fp32 --compile off --eval-every 1000"
RECIPE += " --no-multiplier --hold-out by-position --context 64 --momentum 0.85 --warmup 0.3"
FFNS = "--ffn swiglu geglu gelu relu2"
# Both sizes train on just over 20 tokens for each parameter outside the embedding.
SMALL = "--dim 48 --layers 3 --heads 3 --kv-heads 1 --batch-size 32 --steps 750"
LARGE = "--dim 96 --layers 3 --heads 4 --kv-heads 2 --batch-size 64 --steps 1500"
NOVELS = "--data novels/ --val-bytes 400000 --lrs auto"
# The text is E. Nesbit's The Red House, and her The Story of the Amulet is held out.
ONE_NOVEL = "--data novels/ENG19020* --val-data novels/ENG19060* --val-bytes 400000"
# It overfits at high rates, where the loss is so flat that --lrs auto can stop far from the best.
ONE_NOVEL += " --lrs 0.0025 0.005 0.01 0.02 0.04"


class Cell(NamedTuple):
    name: str
    title: str
    flags: str
    patch: str = ""  # to apply first
    reported: str = ""  # the difference that others found, in nats a token


def _idea(name: str, title: str, reported: str) -> Cell:
    flags = f"--against HEAD --seeds 8 {SMALL} {NOVELS}"
    return Cell(name, title, flags, f"docs/ideas/{name}.patch", reported)


FFN_CELLS = [
    Cell("small", "Small model", f"{FFNS} --seeds 16 {SMALL} {NOVELS}"),
    Cell("large", "Four times as large", f"{FFNS} --seeds 10 {LARGE} {NOVELS}"),
    Cell("adamw", "Small, under AdamW", f"{FFNS} --seeds 16 {SMALL} {NOVELS} --optimizer adamw"),
    Cell("epochs", "Small, many epochs", f"{FFNS} --seeds 16 {SMALL} {ONE_NOVEL}"),
]
IDEA_CELLS = [
    _idea("canon", "Canon layer", "-0.086"),
    _idea("value-residual", "Value residual", "-0.021"),
    _idea("gated-attention", "Gated attention", "-0.010, -0.019"),
    _idea("soft-cap", "Logit soft cap", "-0.005"),
    _idea("qk-norm", "QK norm", "none"),
    _idea("qk-norm-gain", "QK norm with a gain", "none"),
]
CELLS = {cell.name: cell for cell in FFN_CELLS + IDEA_CELLS}


def command(cell: Cell) -> str:
    """What a reader types to train the cell."""
    compare = f"python compare.py {cell.flags} {RECIPE}"
    return f"git apply {cell.patch}\n{compare}" if cell.patch else compare


def arguments(cell: Cell) -> list[str]:
    """The cell's flags, as a shell would pass them."""
    words = []
    for word in f"{cell.flags} {RECIPE}".split():
        found = glob(word) if word.startswith("novels/") else [word]
        if len(found) != 1:
            raise UserError(f"{word} should match one path, and matches {len(found)}")
        words += found
    return words


def train(cell: Cell, processes: int) -> str:
    """Train what is left of a cell in runs/study/, and return the text of its results.json."""
    out = Path("runs", "study", cell.name)
    flags = [*arguments(cell), "--out", str(out)]
    with TemporaryDirectory() as clone:  # A patch goes on a clone, and spares the working tree.
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        if cell.patch:
            subprocess.run(["git", "apply", ROOT / cell.patch], cwd=clone, check=True)
        if subprocess.call(
            [sys.executable, Path(clone, "compare.py"), *flags, f"--processes={processes}"]
        ):
            raise UserError(f"the cell {cell.name} has not finished; the same command continues it")
    results = json.loads((out / RESULTS).read_text("utf-8"))
    results["setup"]["command"] = command(cell)  # It named the clone, which is gone.
    return json.dumps(results, indent=2).replace(f"{Path.cwd()}/", "") + "\n"
