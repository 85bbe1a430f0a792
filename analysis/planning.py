"""A comparison's plan: all that decides its results, stored as plan.json in a folder of its own.

The keys of a plan are part of the stored format, since a digest of it names the folder.
"""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from analysis import summary
from analysis.comparison import unfairness
from analysis.variants import (
    Choice,
    Flags,
    Values,
    across_specs,
    as_typed,
    cell_choices,
    setting_of,
    variant_choices,
    variant_settings,
    vary_specs,
)
from configs.flags import parse_given
from configs.settings import NEUTRAL, TYPES, Settings, flag
from data.files import write_whole
from data.layout import CODE, PLAN, REPORT, RESULTS
from data.messages import UserError, note
from legacy import plans as old_plans
from runtime.command import short
from runtime.job import Job
from runtime.store.checkpoint import read_json
from runtime.store.code import STOCK, version_of
from runtime.store.folders import RUN_FILES, locked, refuse_to_replace
from runtime.store.options import choose_settings
from runtime.store.run import prepare_start
from runtime.training import autosize

Plan = dict[str, Any]
_CHOSEN = "what --size and --minutes chose"


@dataclass
class PlannedCell:
    """A cell of --across, or the whole of a comparison without it."""

    choice: Choice
    variants: dict[str, Settings]
    folder: Path
    plan: Plan = field(default_factory=dict)


def cell_name(choice: Choice) -> str:
    return " ".join(f"{name}={label}" for name, label in choice.labels.items())


def plan_comparison(flags: Flags, given: Values, job: Job) -> tuple[Path, list[PlannedCell]]:
    """The top folder and the cells. Unless it is a dry run, this prepares the texts too."""
    choices, out = cell_choices(flags, given), flags.out or _named_after_flags(flags, given)
    names = [cell_name(choice) for choice in choices]
    if len(set(names)) < len(names):
        raise UserError("--across repeats a value")
    cells: list[PlannedCell] = []
    for choice, (name, stem) in zip(choices, folder_names(names).items(), strict=True):
        values = given | choice.values
        chosen, plan = _size_once(flags, values, out / stem, job)
        values = chosen | values | ({"size": None, "minutes": None} if chosen else {})
        cell = PlannedCell(choice, variant_settings(flags, values), out / stem, plan)
        if any(cell.variants == other.variants for other in cells):
            raise UserError(f"--across repeats the settings of a cell, at {name}")
        cells.append(cell)
    if as_typed(given).dry_run:
        return out, cells

    say_once = cache(note)
    for cell in cells:
        with job.together():
            texts = check_variants(cell.variants, job.size, say_once)
        cell.plan |= plan_of(cell.variants, flags.lrs, texts)
    if flags.across or _CHOSEN in cell.plan:
        return out, cells
    # With no cells to add and no timing in it, the plan itself can name the folder.
    cell = replace(cell, folder=flags.out or _named_after(cell.plan))
    cell = _begun_by_first_release(cell, flags, given, texts, job) or cell
    return cell.folder, [cell]


def _size_once(flags: Flags, given: Values, folder: Path, job: Job) -> tuple[Values, Plan]:
    """What --size and --minutes choose for the first variant, and how the plan records it.

    All variants take that choice, and a comparison that goes on keeps it.
    """
    typed = as_typed(given)
    asked = {flag(n): v for n in ("size", "minutes") if (v := getattr(typed, n)) is not None}
    if not asked:
        return {}, {}
    stored = job.ask_first(lambda: read_json(folder / PLAN) if (folder / PLAN).exists() else {})
    words = stored.get(_CHOSEN) if asked.items() <= stored.items() else None
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return parse_given(words), asked | {_CHOSEN: words}
    first, _ = choose_settings(given | next(iter(variant_choices(flags).values())), "compare")
    chosen = {name: getattr(first, name) for name in sorted(autosize.CHOSEN | {"compile"})}
    return chosen, asked | {_CHOSEN: [f"{flag(name)}={value}" for name, value in chosen.items()]}


def check_variants(
    variants: dict[str, Settings], processes: int, say: Callable[[str], None] = note
) -> dict[str, list[str]]:
    """Check that every variant can run, and return the digests of its two texts."""
    texts, sizes, epochs, notes = {}, [], 0.0, []
    for name, settings in variants.items():
        _, corpus, config = prepare_start(settings, settings.init_from, processes)
        texts[name] = [tokens.text.digest[:12] for tokens in (corpus.train, corpus.val)]
        notes += [*corpus.notes, summary.describe_text(corpus)]
        sizes.append(config.parameters)
        epochs = max(epochs, settings.tokens / corpus.train.count)
    notes += [f"warning: {warning}" for warning in unfairness(sizes, epochs)]
    for line in dict.fromkeys(notes):
        say(line)
    return texts


def plan_of(
    variants: dict[str, Settings], lrs: tuple[float | str, ...], texts: dict[str, list[str]]
) -> Plan:
    plan: Plan = {"--lrs": lrs, "the list of variants": list(variants)}
    if version_of() != STOCK:
        plan[CODE] = version_of()
    for name, settings in variants.items():
        values = _deciding(settings, old_plans.NEWER_THAN_PLANS)
        plan |= {f"{flag(setting)} of {name}": value for setting, value in values.items()}
        plan[f"the text of {name}"] = texts[name]
    return json.loads(json.dumps(plan))


def _deciding(settings: Settings, newer: set[str]) -> Values:
    """The settings that decide a result. The `newer` ones count only away from their defaults."""
    left_out = NEUTRAL | (newer - set(settings.differences(Settings())))
    return {name: value for name, value in settings.shown().items() if name not in left_out}


def _named_after(content: object) -> Path:
    return Path("runs", f"compare-{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:6]}")


def _named_after_flags(flags: Flags, given: Values) -> Path:
    """Without the values of --across or anything timed, so that the command finds it again."""
    typed = Settings(**{name: value for name, value in given.items() if name in TYPES})
    shared = _deciding(typed, old_plans.NEWER_THAN_ACROSS)
    axes = [setting_of(spec) for spec in across_specs(flags)]
    return _named_after(
        [given.get("config"), shared, axes, vary_specs(flags), flags.lrs, version_of()]
    )


def _begun_by_first_release(
    cell: PlannedCell, flags: Flags, given: Values, texts: dict[str, list[str]], job: Job
) -> PlannedCell | None:
    """The comparison that this command began when the preset had another recipe, if it did."""
    variants = variant_settings(flags, old_plans.first_recipe(given) | given)
    if any(settings.embed_init for settings in variants.values()):
        return None
    plan = old_plans.as_first_stored(plan_of(variants, flags.lrs, texts))
    folder = flags.out or _named_after(plan)
    if not job.ask_first(lambda: (folder / PLAN).exists() and read_json(folder / PLAN) == plan):
        return None
    if variants != cell.variants:
        note(f"{short(folder)} keeps the recipe it began with; another --out takes today's")
    return PlannedCell(cell.choice, variants, folder, plan)


def claim(out: Path, plan: Plan, stack: ExitStack) -> None:
    stack.enter_context(locked(out))
    if (out / PLAN).exists():
        stored = read_json(out / PLAN)
        for name in dict.fromkeys([CODE, *stored, *plan]):
            before, now = (p.get(name, STOCK if name == CODE else "unset") for p in (stored, plan))
            if now != before:
                raise UserError(
                    f"{out} holds another comparison: {name} was {before}, not {now}; "
                    "choose another --out"
                )
    else:
        refuse_to_replace(out, *RUN_FILES, REPORT, RESULTS)
    write_whole(out / PLAN, json.dumps(plan, indent=2) + "\n")


def folder_names(names: list[str]) -> dict[str, str]:
    plain = [re.sub(r"[^\w.=-]+", "_", name)[:80] for name in names]
    clash = len({name.casefold() for name in plain}) < len(plain)
    return {name: f"{i}-{plain[i]}" if clash else plain[i] for i, name in enumerate(names)}
