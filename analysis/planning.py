"""A comparison's plan: all that decides its results, stored as plan.json in a folder of its own."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from analysis import autosize, summary
from analysis.comparison import INIT_WEIGHTS, TRAINING_CODE, unfairness
from analysis.report import REPORT, RESULTS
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
from configs.settings import NEUTRAL, TYPES, Settings, flag
from data.corpus import prepare
from data.files import read_json, write_whole
from data.messages import UserError, note
from model import Llama
from runtime import checks, machine
from runtime.machine import Job
from runtime.store.checkpoint import Checkpoint, named_tokenizer
from runtime.store.code import training_digest, training_sources
from runtime.store.options import choose_settings, parse_given
from runtime.store.run import RUN_FILES, locked, refuse_to_replace

PLAN, ORIGIN = "plan.json", "origin.json"
WORTH_SHARING = 1e13  # FLOPs of a step for each process: some tens of milliseconds on a large GPU
Plan = dict[str, Any]
_CHOSEN = "what --size and --minutes chose"


@dataclass
class PlannedCell:
    """A cell of --across, or the whole of a comparison without it."""

    choice: Choice
    variants: dict[str, Settings]
    folder: Path
    given: Values  # the flags that all its variants share
    plan: Plan
    origin: Plan = field(default_factory=dict)  # digests of the code and the starting weights


def cell_name(choice: Choice) -> str:
    return " ".join(f"{name}={label}" for name, label in choice.labels.items())


def trains_apart(cells: list[PlannedCell], flags: Flags, processes: int) -> bool:
    """Whether each process takes whole runs. Sharing so small a step would gain nothing."""
    variants = (settings for cell in cells for settings in cell.variants.values())
    work = max(s.model_config().flops_per_token * s.batch_size * s.context for s in variants)
    return processes > 1 and (bool(flags.against) or work / processes < WORTH_SHARING)


def plan_comparison(
    flags: Flags, given: Values, job: Job, against: str | None = None
) -> tuple[Path, list[PlannedCell]]:
    """The top folder and the cells. `against` is the digest of that flag's code.

    Without --out, the folder is named after the settings. If other code, text or starting weights
    have filled that, a digest of today's is added to the name.
    """
    say_once, suffix = cache(note), ""
    while True:
        out = flags.out or Path(f"{_named_after_flags(flags, given)}{suffix}")
        cells = _cells(flags, given, out, job)
        if as_typed(given).dry_run:
            return out, cells
        processes = 1 if trains_apart(cells, flags, job.size) else job.size
        for cell in cells:
            with job.together():
                texts = check_variants(cell.variants, processes, say_once)
                weights = [weights_digest(s.init_from) for s in cell.variants.values()]
            cell.plan |= plan_of(cell.variants, flags.lrs, texts)
            cell.origin = {
                TRAINING_CODE: training_digest(training_sources()),
                INIT_WEIGHTS: weights,
                "--against": against,
            }
        if not (flags.across or _CHOSEN in cell.plan):
            # With no cells to add and no timing in it, the plan itself can name the folder.
            cell.folder = flags.out or Path(f"{_named_after(cell.plan)}{suffix}")
            out = cell.folder
        if flags.out or suffix or not job.ask_first(partial(_holds_other_results, cells)):
            return out, cells
        inputs = [value for name, value in cells[0].plan.items() if name.startswith("the text of")]
        suffix = f"-{short_digest([cells[0].origin, inputs])}"


def _cells(flags: Flags, given: Values, out: Path, job: Job) -> list[PlannedCell]:
    choices = cell_choices(flags, given)
    names = [cell_name(choice) for choice in choices]
    if len(set(names)) < len(names):
        raise UserError("--across repeats a value")
    cells: list[PlannedCell] = []
    for choice, (name, stem) in zip(choices, folder_names(names).items(), strict=True):
        values = given | choice.values
        chosen, plan = _size_once(flags, values, out / stem, job)
        values = chosen | values | ({"size": None, "minutes": None} if chosen else {})
        cell = PlannedCell(choice, variant_settings(flags, values), out / stem, values, plan)
        if any(cell.variants == other.variants for other in cells):
            raise UserError(f"--across repeats the settings of a cell, at {name}")
        cells.append(cell)
    return cells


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
        machine.micro_batch_size(settings, settings.model_config(), processes)
        corpus = prepare(settings, named_tokenizer(settings))
        corpus.check_enough(settings.context)
        size = settings.vocab_size if settings.init_from else corpus.tokenizer.size
        config = settings.model_config(vocab_size=size)
        if not settings.allow_future:  # This is before any variant has trained.
            try:
                checks.check_causal(checks.narrow(Llama(config, None)), settings.context)
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
        texts[name] = [tokens.text.digest[:12] for tokens in (corpus.train, corpus.val)]
        notes += [*corpus.notes, summary.describe_text(corpus)]
        sizes.append(config.parameters)
        epochs = max(epochs, settings.tokens / corpus.train.epoch(settings.context))
    notes += [f"warning: {warning}" for warning in unfairness(sizes, epochs)]
    for line in dict.fromkeys(notes):
        say(line)
    return texts


def plan_of(
    variants: dict[str, Settings], lrs: tuple[float | str, ...], texts: dict[str, list[str]]
) -> Plan:
    plan: Plan = {"--lrs": lrs, "the list of variants": list(variants)}
    for name, settings in variants.items():
        values = _deciding(settings)
        plan |= {f"{flag(setting)} of {name}": value for setting, value in values.items()}
        plan[f"the text of {name}"] = texts[name]
    return json.loads(json.dumps(plan))


def _deciding(settings: Settings) -> Values:
    return {name: value for name, value in settings.shown().items() if name not in NEUTRAL}


def weights_digest(source: str | None) -> str | None:
    return Checkpoint.open(source).digest() if source else None


def short_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:6]


def _named_after(content: object) -> Path:
    return Path("runs", f"compare-{short_digest(content)}")


def _named_after_flags(flags: Flags, given: Values) -> Path:
    """Without the values of --across or anything timed, so that the command finds it again."""
    typed = Settings(**{name: value for name, value in given.items() if name in TYPES})
    shared = _deciding(typed)
    axes = [setting_of(spec) for spec in across_specs(flags)]
    return _named_after([given.get("config"), shared, axes, vary_specs(flags), flags.lrs])


def _difference(path: Path, now: Plan) -> str:
    """The first thing in which a stored plan or origin differs, if there is one."""
    stored = read_json(path) if path.exists() else now
    for name in dict.fromkeys([*stored, *now]):
        before, after = (p.get(name, "unset") for p in (stored, now))
        if before != after:
            return f"{name} was {before}, not {after}"
    return ""


def _holds_other_results(cells: list[PlannedCell]) -> bool:
    return any(
        _difference(cell.folder / PLAN, cell.plan) or _difference(cell.folder / ORIGIN, cell.origin)
        for cell in cells
    )


def claim(out: Path, plan: Plan, stack: ExitStack, origin: Plan | None = None) -> None:
    """Lock the folder. One from an earlier release has no origin, and takes today's for good."""
    stack.enter_context(locked(out))
    if not (out / PLAN).exists():
        refuse_to_replace(out, *RUN_FILES, REPORT, RESULTS, ORIGIN)
    files = {PLAN: plan} | ({ORIGIN: origin} if origin else {})
    for name, content in files.items():
        if difference := _difference(out / name, content):
            raise UserError(f"{out} holds another comparison: {difference}; choose another --out")
    for name, content in files.items():
        write_whole(out / name, json.dumps(content, indent=2) + "\n")


def folder_names(names: list[str]) -> dict[str, str]:
    plain = [re.sub(r"[^\w.=-]+", "_", name)[:80] for name in names]
    clash = len({name.casefold() for name in plain}) < len(plain)
    return {name: f"{i}-{plain[i]}" if clash else plain[i] for i, name in enumerate(names)}
