"""The names of the files that commands write. They stand here, since every layer meets them."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from platformdirs import user_cache_dir

# A run
CONFIG = "config.toml"
RECORD = "run.json"
LOG = "metrics.jsonl"
BOARD = "tensorboard"
PLOT = "loss.png"
BEST = "best"
LAST = "last"
CODE = "model.py"
SAMPLES = "samples.txt"
LOCK = ".lock"

# A comparison, beside its runs and a PLOT
PLAN = "plan.json"
ORIGIN = "origin.json"
REPORT = "report.md"
RESULTS = "results.json"

WRITTEN = re.compile(
    "|".join(map(re.escape, [CONFIG, RECORD, LOG, BOARD, PLOT, BEST, LAST, PLAN, REPORT, RESULTS]))
    + r"|model(-\d+)?\.py|step-\d+|samples\.txt|origin\.json|best-damaged"
)
_SIGNS = (
    (RECORD, CONFIG),
    (RECORD, LOCK),
    (PLAN, LOCK),
    (REPORT, RESULTS, PLOT),
    ("config.json", "model.safetensors"),
)


def is_output(names: Collection[str]) -> bool:
    """Whether a folder with these files is a run, a comparison or a checkpoint."""
    return any(all(name in names for name in sign) for sign in _SIGNS)


def cache_folder() -> Path:
    return Path(os.environ.get("NANOGLU_CACHE") or user_cache_dir("nanoglu"))
