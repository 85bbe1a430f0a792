"""From the flags to every variant's settings and folder, checked before anything trains."""

import itertools
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from analysis import summary
from analysis.comparing.sides import Side
from analysis.comparing.variants import (
    Choice,
    Flags,
    across_specs,
    as_typed,
    cell_choices,
    setting_of,
    variant_choices,
    variant_settings,
    vary_specs,
)
from common.messages import UserError, digest
from configs.settings import NEUTRAL, Settings, Values, divisors
from data.corpus import prepare
from runtime import memory
from runtime.sizing.planner import CHOSEN
from runtime.store.checkpoint import named_tokenizer
from runtime.store.folder import read_run_settings
from runtime.store.options import choose_settings


@dataclass
class Planned:
    """A cell of --across, or the whole of a comparison without it."""

    choice: Choice
    folder: Path
    given: Values  # the flags that all its variants share
    sides: dict[str, Side]
    notes: list[str] = field(default_factory=list)  # for the report
    spent: dict[str, float] = field(default_factory=dict)  # on a token, of --equal's budget
    timings: tuple[str, dict[str, list[float]]] | None = None  # a file's name, and its speeds


def folder_names(names: list[str]) -> list[str]:
    plain = [re.sub(r"[^\w.=-]+", "_", name)[:80] for name in names]
    clash = len({name.casefold() for name in plain}) < len(plain)
    return [f"{number}-{name}" if clash else name for number, name in enumerate(plain)]


def short_digest(*content: object) -> str:
    return digest(json.dumps(content, sort_keys=True))[:6]


def folder_for(flags: Flags, given: Values, against: str | None) -> Path:
    """--out, or else one that is named after the flags. `against` is that code's digest."""
    shared = {name: value for name, value in as_typed(given).shown().items() if name not in NEUTRAL}
    axes, models = [*map(setting_of, across_specs(flags))], [m.__name__ for m in flags.models]
    name = short_digest(shared, axes, vary_specs(flags), flags.lrs, against, models, flags.equal)
    return flags.out or Path(f"runs/compare-{name}")


def plan(flags: Flags, given: Values, out: Path) -> list[Planned]:
    """The cells, whose folders are still to be put under the comparison's own."""
    choices, cells = cell_choices(flags, given), list[Planned]()
    names = [" ".join(f"{n}={label}" for n, label in choice.labels.items()) for choice in choices]
    for choice, name, stem in zip(choices, names, folder_names(names), strict=True):
        values, folder = given | choice.values, Path(stem)
        if (typed := as_typed(values)).minutes:
            # No run's settings say what was asked for, so the folder's name has to.
            asked = {name: getattr(typed, name) for name in (*CHOSEN, "size")}
            digested = short_digest(asked, sorted(asked.keys() & values))
            folder /= f"minutes={typed.minutes:g}-{digested}"
        if typed.size or typed.minutes:
            sized = _size_once(flags, values, out / folder)
            values = sized | values | {"size": None, "minutes": None}
        variants = variant_settings(flags, values)
        stems = zip(variants.items(), folder_names(list(variants)), strict=True)
        sides = {n: Side(settings, stem, model, folder) for (n, (settings, model)), stem in stems}
        settings = [side.settings for side in sides.values()]
        if any(settings == [side.settings for side in cell.sides.values()] for cell in cells):
            raise UserError(f"--across repeats the settings of a cell, at {name}")
        cells.append(Planned(choice, Path(stem), values, sides))
    return cells


def _size_once(flags: Flags, given: Values, folder: Path) -> Values:
    """What --size and --minutes choose for the first variant, which all variants then take."""
    choices = variant_choices(flags)
    earlier = Side(Settings(), folder_names(list(choices))[0], folder=folder).runs()
    if as_typed(given).minutes and earlier:  # Timing the machine again would give other steps.
        first = read_run_settings(earlier[0])
    else:
        values = {n: v for n, v in next(iter(choices.values())).items() if n != "model"}
        free = {"eval_every", "save_every"}
        if as_typed(given).size and not {"config", "steps"} & given.keys():
            free |= {"steps", "batch_size", "momentum"}  # They grow with the size.
        first, _ = choose_settings(given | values, "compare", free)
    return {name: getattr(first, name) for name in CHOSEN}


def fit_to_text(cell: Planned) -> list[str]:
    """Settle what depends on the text and the memory, alike for all variants. It returns notes."""
    sides, notes = list(cell.sides.values()), list[str]()
    for side in sides:  # A model that cannot fit is refused before any text is read.
        memory.micro_batch_size(side.settings, side.settings.model_config(), 1)
    corpora = [prepare(side.settings, named_tokenizer(side.settings)) for side in sides]
    asked = [side.settings for side in sides]
    fitted = [corpus.fit(settings) for settings, corpus in zip(asked, corpora, strict=True)]
    # With dropout, another micro-batch size would draw other masks, and a pair would drift apart.
    rows = min(memory.micro_batch_size(s, s.model_config(), 1) for s in fitted)
    for side, corpus, settings in zip(sides, corpora, fitted, strict=True):
        if epochs := side.settings.max_epochs:  # All take as many steps, whatever their tokens.
            pairs = zip(asked, fitted, strict=True)
            settings = replace(
                settings, steps=min(b.steps for a, b in pairs if a.max_epochs == epochs)
            )
        if not settings.micro_batch_size:
            size = max(n for n in divisors(settings.batch_size) if n <= rows)
            settings = replace(settings, micro_batch_size=size)
        side.settings = settings
        notes += *corpus.notes, summary.describe_text(corpus)
    return notes


def choose_folder(flags: Flags, out: Path, cells: list[Planned]) -> Path:
    """Put the cells under the first folder of this name whose runs are what they would train."""
    sides = [side for cell in cells for side in cell.sides.values() if not side.theirs]
    for number in itertools.count(1):
        folder = Path(f"{out}-{number}") if number > 1 else out
        moved = [replace(side, folder=folder / side.folder) for side in sides]
        conflicts = [side.conflict(run) for side in moved for run in side.runs()]
        if not any(conflicts):
            break
        if flags.out:
            conflict = next(filter(None, conflicts))
            raise UserError(f"{out} holds another comparison: {conflict}; choose another --out")
    for side in sides:
        side.folder = folder / side.folder
    for cell in cells:
        cell.folder = folder / cell.folder
    return folder
