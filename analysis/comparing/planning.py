"""From the flags to every variant's settings and folder, checked before anything trains."""

import itertools
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from analysis import summary
from analysis.comparing.judge import check_metric, unfairness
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
from common.files import CONFIG
from common.messages import ROOT, UserError, digest, note
from configs.settings import NEUTRAL, TYPES, Settings, Values, divisors, flag
from data.corpus import prepare
from model import Llama, ModelConfig
from runtime import checks, machine, memory
from runtime.sizing.planner import CHOSEN
from runtime.store import provenance
from runtime.store.checkpoint import Checkpoint, named_tokenizer
from runtime.store.folder import read_record, read_run_settings
from runtime.store.metrics import figures_of
from runtime.store.options import choose_settings


@dataclass
class Side:
    """How one variant trains: with which settings and code, and where."""

    settings: Settings
    folder: Path
    stem: str  # of its runs' names
    checkout: Path = ROOT
    theirs: Values | None = None  # the settings as another checkout has resolved them
    origin: Values = field(default_factory=dict)  # what a run's run.json must say, to be reused

    def place(self, seed: int, lr: float, trial: bool) -> Path:
        return self.folder / (f"tuning/{self.stem}-lr{lr}" if trial else f"{self.stem}-seed{seed}")

    def values(self, **changes: object) -> Values:
        return (self.theirs or asdict(self.settings)) | changes

    def conflict(self, run: Path, **changes: object) -> str:
        """How the run in a folder differs from what this side would train there."""
        if self.theirs or not (run / CONFIG).exists():  # Their folder's name says all of it.
            return ""
        before, record = read_run_settings(run).shown(), read_record(run)
        now = self.settings.shown() | {name: before[name] for name in ("lr", "seed")} | changes
        now["compile"] = before["compile"] if now["compile"] == "auto" else now["compile"]
        for name in TYPES:
            if before[name] != now[name] and name not in NEUTRAL:
                return f"{flag(name)} of {run.name} was {before[name]}, not {now[name]}"
        names = {"texts": "text", "training_code": "code", "init_weights": "--init-from model"}
        changed = (names[key] for key, value in self.origin.items() if record.get(key) != value)
        return next((f"the {name} of {run.name} was another" for name in changed), "")


@dataclass
class Planned:
    """A cell of --across, or the whole of a comparison without it."""

    choice: Choice
    folder: Path
    given: Values  # the flags that all its variants share
    sides: dict[str, Side]


def folder_names(names: list[str]) -> list[str]:
    plain = [re.sub(r"[^\w.=-]+", "_", name)[:80] for name in names]
    clash = len({name.casefold() for name in plain}) < len(plain)
    return [f"{number}-{name}" if clash else name for number, name in enumerate(plain)]


def short_digest(*content: object) -> str:
    return digest(json.dumps(content, sort_keys=True))[:6]


def plan(flags: Flags, given: Values, against: str | None) -> tuple[Path, list[Planned]]:
    """The top folder and the cells. `against` is the digest of that flag's code.

    Without --out the folder is named after the flags, and is the first of that name whose runs
    are what today's code, text and settings would train.
    """
    shared = {name: value for name, value in as_typed(given).shown().items() if name not in NEUTRAL}
    axes = [*map(setting_of, across_specs(flags))]
    name = f"runs/compare-{short_digest(shared, axes, vary_specs(flags), flags.lrs, against)}"
    for number in itertools.count(1):
        out = flags.out or Path(f"{name}-{number}" if number > 1 else name)
        cells = _cells(flags, given, out)
        if as_typed(given).dry_run:
            break
        notes = [line for cell in cells for line in _settle(cell.sides, flags.metric)]
        if not (conflict := next(filter(None, map(_conflict, cells)), "")):
            for line in dict.fromkeys(notes):
                note(line)
            break
        if flags.out:
            raise UserError(f"{out} holds another comparison: {conflict}; choose another --out")
    return out, cells


def _runs(folder: Path, stem: str) -> list[Path]:
    configs = *folder.glob(f"{stem}-seed*/{CONFIG}"), *folder.glob(f"tuning/{stem}-lr*/{CONFIG}")
    return [config.parent for config in configs]


def _conflict(cell: Planned) -> str:
    found = (
        side.conflict(run) for side in cell.sides.values() for run in _runs(side.folder, side.stem)
    )
    return next(filter(None, found), "")


def _cells(flags: Flags, given: Values, out: Path) -> list[Planned]:
    choices, cells = cell_choices(flags, given), list[Planned]()
    names = [" ".join(f"{n}={label}" for n, label in choice.labels.items()) for choice in choices]
    for choice, name, stem in zip(choices, names, folder_names(names), strict=True):
        values, folder = given | choice.values, out / stem
        if (typed := as_typed(values)).minutes:
            # No run's settings say what was asked for, so the folder's name has to.
            asked = {name: getattr(typed, name) for name in (*CHOSEN, "size")}
            folder /= (
                f"minutes={typed.minutes:g}-{short_digest(asked, sorted(asked.keys() & values))}"
            )
        if typed.size or typed.minutes:
            values = _size_once(flags, values, folder) | values | {"size": None, "minutes": None}
        variants = variant_settings(flags, values)
        if any(list(variants.values()) == [s.settings for s in c.sides.values()] for c in cells):
            raise UserError(f"--across repeats the settings of a cell, at {name}")
        stems = zip(variants.items(), folder_names(list(variants)), strict=True)
        sides = {name: Side(settings, folder, stem) for (name, settings), stem in stems}
        cells.append(Planned(choice, out / stem, values, sides))
    return cells


def _size_once(flags: Flags, given: Values, folder: Path) -> Values:
    """What --size and --minutes choose for the first variant, which all variants then take."""
    names = list(variant_choices(flags))
    earlier = _runs(folder, folder_names(names)[0])
    if as_typed(given).minutes and earlier:  # Timing the machine again would give other steps.
        first = read_run_settings(earlier[0])
    else:
        first, _ = choose_settings(given | variant_choices(flags)[names[0]], "compare")
    return {name: getattr(first, name) for name in CHOSEN}


def _figures(name: str, config: ModelConfig, settings: Settings) -> set[str]:
    """Check a variant's model, and return the names of the figures that it logs."""
    model = checks.narrow(Llama(config, None))
    try:
        if not settings.allow_future:
            checks.check_causal(model, settings.context)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    with checks.probing(model):
        model.train()(*checks.some_tokens(model, 8, rows=2)[:, None])
    return set(figures_of(model))


def _settle(sides: dict[str, Side], metric: str | None) -> list[str]:
    """Fit every variant to its text, check it, give it its `origin`, and return notes."""
    sizes, epochs, notes = [], 0.0, list[str]()
    logged = {"train_loss", "lr", "grad_norm", "tokens_per_s", "elapsed_s"}
    for side in sides.values():  # A model that cannot fit is refused before any text is read.
        memory.micro_batch_size(side.settings, side.settings.model_config(), 1)
    corpora = [prepare(side.settings, named_tokenizer(side.settings)) for side in sides.values()]
    pairs = [
        (side.settings, corpus.fit(side.settings))
        for side, corpus in zip(sides.values(), corpora, strict=True)
    ]
    for (name, side), corpus, (asked, fitted) in zip(sides.items(), corpora, pairs, strict=True):
        if asked.max_epochs:  # All variants take as many steps, whatever their tokens.
            fitted = replace(
                fitted, steps=min(b.steps for a, b in pairs if a.max_epochs == asked.max_epochs)
            )
        side.settings = settings = fitted
        source = settings.init_from
        config = settings.model_config(
            vocab_size=settings.vocab_size if source else corpus.tokenizer.size
        )
        logged |= _figures(name, config, settings) | corpus.val.scores(0, set()).keys()
        if machine.peak_flops(settings.device):
            logged |= {"mfu", "mfu_by_clock"}
        side.origin = {
            "texts": corpus.texts,
            "training_code": provenance.training_digest(provenance.training_sources()),
            "init_weights": source and provenance.weights_digest(Checkpoint.open(source)),
        }
        notes += *corpus.notes, summary.describe_text(corpus)
        sizes.append(config.parameters)
        epochs = max(epochs, settings.tokens / corpus.train.epoch(settings.context))
    check_metric(metric or "val_loss", logged)
    # With dropout, another micro-batch size would draw other masks, and a pair would drift apart.
    rows = min(
        memory.micro_batch_size(s.settings, s.settings.model_config(), 1) for s in sides.values()
    )
    for side in sides.values():
        if not side.settings.micro_batch_size:
            size = max(n for n in divisors(side.settings.batch_size) if n <= rows)
            side.settings = replace(side.settings, micro_batch_size=size)
    return notes + [f"warning: {warning}" for warning in unfairness(sizes, epochs)]
