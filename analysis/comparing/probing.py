"""A trial step of each variant, which shows what its code really does before anything trains."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis.comparing.pool import Pool
from analysis.comparing.sides import Side
from configs.settings import TEXT, Values, flag
from runtime.store.folder import read_record
from runtime.store.metrics import Line, read_log

# The update changes nothing, so the figures are those of the model as model.py starts it.
TRIAL_STEP: Values = {"steps": 1, "milestones": (), "lr": 1e-20, "embed_init": 0.0}
TRIAL_STEP |= {"precision": "fp32", "compile": "off", "micro_batch_size": None}
TRIAL_STEP |= {"keep_every": None, "log_with": ()}
# Variants that agree in these settings start with the same batch and the same embedding.
SAME_START = *TEXT, "tokenizer", "vocab_size", "dim", "context", "batch_size", "seed", "init_from"
ROUNDING = 2e-5  # of a loss in fp32


def probe(pool: Pool, sides: dict[str, Side]) -> dict[str, Line]:
    """Give each side its `record`, and return the line that it logs. A faulty model fails here."""
    lines = {}
    with TemporaryDirectory() as folder:
        places = {name: Path(folder, str(number)) for number, name in enumerate(sides)}
        pool.run([sides[n].task(n, **TRIAL_STEP, out=str(place)) for n, place in places.items()])
        for name, side in sides.items():
            side.record = read_record(places[name])
            lines[name] = next(iter(read_log(places[name])), {})
    return lines


def drop_unfair_shortcuts(
    sides: dict[str, Side], lines: dict[str, Line], given: set[str]
) -> list[str]:
    """Where a variant changes what a shortcut writes, all go without it. It returns notes.

    The blocks start as the identity. So the first losses come from the embedding, the last norm and
    the output layer alone, which --embed-init overwrites. If only the training loss differs, the
    edit is in that loss, which --negatives replaces by an estimate.
    """
    (first, baseline), *others = sides.items()
    touched: dict[str, str] = {}
    for name, side in others:
        if any(side.values().get(n) != baseline.values().get(n) for n in SAME_START):
            continue
        trains_otherwise = _differs(lines[first], lines[name], "train_loss")
        scores_otherwise = _differs(lines[first], lines[name], "val_loss")
        if trains_otherwise:
            touched.setdefault("negatives", name)
        if (trains_otherwise and scores_otherwise) or _outer(side) != _outer(baseline):
            touched.setdefault("embed_init", name)
    notes = []
    for shortcut, name in touched.items():
        values = {getattr(side.settings, shortcut) for side in sides.values()}
        if values == {0} or (shortcut in given and len(values) > 1):  # It is off, or it varies.
            continue
        cause = f"{name} starts with another loss than {first}, which {flag(shortcut)} could hide"
        if shortcut in given:
            notes.append(f"Warning: {cause}. It stays on, since it was asked for.")
            continue
        notes.append(f"{cause}. So all variants train without that shortcut.")
        for side in sides.values():
            side.change(**{shortcut: type(getattr(side.settings, shortcut))(0)})
    return notes


def _differs(ours: Line, theirs: Line, name: str) -> bool:
    return not abs((ours.get(name) or math.nan) - (theirs.get(name) or math.nan)) <= ROUNDING


def _outer(side: Side) -> set[str]:
    """The names of the weights outside the blocks, by which --embed-init finds its own."""
    return {name for name in side.record["initial_rms"] if not name.startswith("model.layers.")}
