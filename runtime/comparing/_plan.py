"""From compare.py's flags to its variants, and to a folder that holds no other comparison."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from analysis.comparison import fairness_warnings
from configs.flags import parse_train_flags
from configs.settings import TYPES, Settings, flag, read_config, suggestion
from data._download import hide_secrets
from data._layout import CODE, PLAN, REPORT, RESULTS
from data.files import write_whole
from data.messages import UserError, note
from runtime.command import short
from runtime.comparing._results import NEUTRAL, values_of
from runtime.job import Job
from runtime.store._code import STOCK, version_of
from runtime.store._folders import RUN_FILES, locked, refuse_to_replace
from runtime.store.checkpoint import read_json
from runtime.store.run import prepare_start
from runtime.training import _dials, summary
from runtime.training.options import OUTPUT, read_options

TUNING_SEED = 1_000_000  # added to the first seed, so never among those reported
MAX_VARIANTS = 256  # in all cells together
# Left out of a plan, so that one stored before these settings existed stays the same.
_LATER = [("split_on", None), ("tokenizer", "bpe"), ("size", None), ("minutes", None)]
_FIRST_RECIPE = ["--embed-init=0", "--warmup=0.1", "--decay=0.6"]  # the preset of format 1
_CHOSEN = "what --size and --minutes chose"
_Specs = Annotated[
    tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="FLAG=A,B ...")
]


@dataclass(frozen=True)
class Flags:
    """Train variants on the same seeds and say which is better; the first is the baseline. Any
    flag of train.py applies to all of them, on top of the `compare` preset. Given run folders
    in place of flags, as in `compare.py RUN RUN ...`, it reports on those."""

    ffn: tuple[str, ...] = ()
    """The FFNs to compare. With neither this nor --vary: swiglu geglu gelu."""
    vary: _Specs = ()
    """Compare the values of other settings, such as kv-heads=1,2,4. Several are crossed."""
    across: _Specs = field(default=(), kw_only=True)
    """Repeat the comparison at each value of a setting, such as steps=300,1000,3000, and say
    whether its differences hold. Several are crossed."""
    seeds: int = 5
    """Runs of each variant, with seeds counting up from --seed."""
    lrs: Annotated[tuple[float | Literal["auto"], ...], tyro.conf.arg(metavar="auto|RATE ...")] = ()
    """Give each variant the best of these learning rates, chosen on a seed of its own. auto
    searches until the best rate has a worse one on each side."""
    out: Path | None = None
    """The comparison's folder. Without it, one under runs/ that is named after the settings."""


def _setting(spec: str) -> str:
    return spec.partition("=")[0].lstrip("-").replace("-", "_")


def _varied(flags: Flags) -> list[str]:
    specs = [spec for group in flags.vary for spec in group]
    if flags.ffn or not specs:
        specs.insert(0, "ffn=" + (",".join(flags.ffn) or "swiglu,geglu,gelu"))
    return specs


def choices(spec: str, option: str = "--vary") -> list[tuple[str, list[str]]]:
    """Each value of FLAG=A,B as a label and the flags that set it."""
    name, values = _setting(spec), spec.partition("=")[2]
    if name in {"seed", "device"} | OUTPUT:
        raise UserError(f"{option} cannot change {flag(name)}")
    if name not in TYPES:
        raise UserError(f"{option}: {name} is not a setting{suggestion(name, TYPES)}")
    result = []
    for value in map(str.strip, values.split(",")):
        switches = {"true": [flag(name)], "false": [flag(f"no_{name}")]}
        argv = switches.get(value.lower()) if TYPES[name] is bool else [flag(name), value]
        if not value or not argv:
            raise UserError(
                f"{option} {spec} must read like kv-heads=1,2 or tie-embeddings=true,false"
            )
        result.append((value if name == "ffn" else f"{name}={hide_secrets(value)}", argv))
    return result


def plan_variants(flags: Flags, train_flags: list[str]) -> dict[str, Settings]:
    specs = _varied(flags)
    if "auto" in flags.lrs and flags.lrs[1:]:
        raise UserError("--lrs takes either auto or rates")
    variants: dict[str, Settings] = {}
    for combination in itertools.product(*map(choices, specs)):
        name = " ".join(label for label, _ in combination)
        own_flags = [word for _, argv in combination for word in argv]
        settings, resumes = read_options(train_flags + own_flags, preset="compare")
        if resumes:
            raise UserError("a comparison needs no --resume: the same command continues it")
        if settings in variants.values():
            raise UserError(f"{name} repeats the settings of another variant")
        for lr in flags.lrs:
            replace(settings, lr=settings.lr if lr == "auto" else lr).check()
        variants[name] = settings
    if len(variants) < 2:
        raise UserError("a comparison needs two variants or more, from --ffn or --vary")
    if not 0 < flags.seeds < TUNING_SEED:
        raise UserError(f"--seeds must be from 1 to {TUNING_SEED - 1}, not {flags.seeds}")
    if flags.lrs and "lr" in map(_setting, specs):
        raise UserError("--lrs chooses the rate, so --vary cannot also change it")
    return variants


@dataclass
class Planned:
    """A cell of --across, or the whole of a comparison without it."""

    labels: dict[str, str]  # its values, as they were typed
    argv: list[str]
    variants: dict[str, Settings]
    folder: Path = Path()
    plan: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join(f"{name}={label}" for name, label in self.labels.items())

    @property
    def first(self) -> Settings:
        return next(iter(self.variants.values()))


def plan_cells(flags: Flags, train_flags: list[str]) -> list[Planned]:
    """With --size and --minutes still to be turned into settings."""
    specs = [spec for group in flags.across for spec in group]
    names, varied = [*map(_setting, specs)], [*map(_setting, _varied(flags))]
    for number, name in enumerate(names):
        if name in varied + names[:number] or (name == "lr" and flags.lrs):
            raise UserError(f"--across cannot change {flag(name)}, which another flag already does")
    if "size" in varied and {"size", "minutes"} & {
        *names,
        *(w[2:].partition("=")[0] for w in train_flags),
    }:
        raise UserError("--vary size takes neither --size nor --minutes; --across size does")
    if "minutes" in varied:
        raise UserError("variants get the same time; --across can change --minutes")
    if math.prod(spec.count(",") + 1 for spec in specs + _varied(flags)) > MAX_VARIANTS:
        raise UserError(f"a comparison can have at most {MAX_VARIANTS} variants, in all its cells")
    cells: list[Planned] = []
    for combination in itertools.product(*(choices(spec, "--across") for spec in specs)):
        labels = [
            label.removeprefix(f"{n}=") for n, (label, _) in zip(names, combination, strict=True)
        ]
        argv = train_flags + [word for _, words in combination for word in words]
        cells.append(Planned(dict(zip(names, labels, strict=True)), argv, {}))
        if not dials(cells[-1]):
            cells[-1].variants = plan_variants(flags, argv)
    return cells


def as_typed(cell: Planned) -> Settings:
    config = parse_train_flags(cell.argv, Settings())[0].config
    return parse_train_flags(cell.argv, Settings(**read_config(config or "compare")))[1]


def dials(cell: Planned) -> dict[str, Any]:
    values = as_typed(cell)
    return {
        flag(n): getattr(values, n) for n in ("size", "minutes") if getattr(values, n) is not None
    }


def turn_dials(cell: Planned, flags: Flags, job: Job) -> None:
    """Once, for the first variant. A comparison that goes on keeps what they chose."""
    if not (asked := dials(cell)):
        return
    path = cell.folder / PLAN
    stored = job.ask_first(lambda: read_json(path) if path.exists() else {})
    chosen = stored.get(_CHOSEN) if asked.items() <= stored.items() else None
    if not (isinstance(chosen, list) and all(isinstance(word, str) for word in chosen)):
        own = [word for spec in _varied(flags) for word in choices(spec)[0][1]]
        first, _ = read_options(cell.argv + own, preset="compare")
        names = sorted(_dials.CHOSEN | {"compile"})
        chosen = [f"{flag(name)}={getattr(first, name)}" for name in names]
    # What the user gave comes later, and so wins.
    cell.variants = plan_variants(flags, [*chosen, *cell.argv, "--size=None", "--minutes=None"])
    cell.plan = asked | {_CHOSEN: chosen}


def describe_plan(
    variants: dict[str, Settings],
    lrs: tuple[float | str, ...],
    processes: int,
    _say: Callable[[str], None] = note,
) -> dict[str, Any]:
    """Check that every variant can run, and gather all that decides the results."""
    plan: dict[str, Any] = {"--lrs": lrs, "the list of variants": list(variants)}
    if version_of() != STOCK:
        plan[CODE] = version_of()
    sizes, passes, notes = [], 0.0, []
    for name, settings in variants.items():
        _, corpus, config = prepare_start(settings, settings.init_from, processes)
        values = values_of(settings).items()
        plan |= {
            f"{flag(k)} of {name}": v
            for k, v in values
            if k not in NEUTRAL and (k, v) not in _LATER
        }
        plan[f"the text of {name}"] = [
            tokens.text.digest[:12] for tokens in (corpus.train, corpus.val)
        ]
        notes += [*corpus.notes, summary.describe_text(corpus)]
        sizes.append(config.parameters)
        passes = max(passes, settings.tokens / corpus.train.count)
    notes += [f"warning: {warning}" for warning in fairness_warnings(sizes, passes)]
    for line in dict.fromkeys(notes):
        _say(line)
    return json.loads(json.dumps(plan))


def claim(out: Path, plan: dict[str, Any], stack: ExitStack) -> None:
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


def _digest(plan: object) -> str:
    return hashlib.sha256(json.dumps(plan).encode()).hexdigest()[:6]


def _folder(plan: dict[str, Any], flags: Flags) -> Path:
    return flags.out or Path("runs", f"compare-{_digest(plan)}")


def _as_first_stored(cell: Planned, flags: Flags, job: Job) -> Planned | None:
    """The comparison that this command began in format 1, whose plans have no --embed-init."""
    start, given = parse_train_flags(cell.argv, Settings())
    on_preset = start.config == "compare" or not (start.config or given.init_from)
    argv = _FIRST_RECIPE + cell.argv if on_preset else cell.argv
    variants = plan_variants(flags, argv)
    if any(settings.embed_init for settings in variants.values()):
        return None
    with job.together():
        plan = describe_plan(variants, flags.lrs, job.size, lambda line: None)
    plan = {name: value for name, value in plan.items() if not name.startswith("--embed-init ")}
    path = _folder(plan, flags) / PLAN
    if not job.ask_first(lambda: path.exists() and read_json(path) == plan):
        return None
    if variants != cell.variants:
        note(f"{short(path.parent)} keeps the recipe it began with; another --out takes today's")
    return Planned({}, argv, variants, plan=plan)


def place(cells: list[Planned], flags: Flags, train_flags: list[str], job: Job) -> Path:
    """Settle every cell's variants, plan and folder, and return the top folder."""
    say_once = cache(note)

    def describe(cell: Planned) -> None:
        with job.together():
            cell.plan |= describe_plan(cell.variants, flags.lrs, job.size, say_once)

    if len({cell.name for cell in cells}) < len(cells):
        raise UserError("--across repeats a value")
    if not cells[0].labels and cells[0].variants:
        describe(cells[0])
        cells[0] = _as_first_stored(cells[0], flags, job) or cells[0]
        cells[0].folder = _folder(cells[0].plan, flags)
        return cells[0].folder
    # Named without the values of --across and without any timing, so that it is found again.
    start, given = parse_train_flags(train_flags, Settings())
    shared = {name: value for name, value in values_of(given).items() if name not in NEUTRAL}
    facts = [start.config, shared, list(cells[0].labels), _varied(flags), flags.lrs, version_of()]
    out = flags.out or Path("runs", f"compare-{_digest(facts)}")
    for cell, stem in zip(cells, folder_names([c.name for c in cells]).values(), strict=True):
        cell.folder = out / stem
        turn_dials(cell, flags, job)
        if any(cell.variants == other.variants for other in cells if other is not cell):
            raise UserError(f"--across repeats the settings of a cell, at {cell.name}")
    for cell in cells:
        describe(cell)
    return out
