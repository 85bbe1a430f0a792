"""From compare.py's flags to its cells, and to the settings of each cell's variants."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import tyro

from analysis.comparing import tuning
from common.messages import UserError
from configs.settings import NEUTRAL, TYPES, Settings, Values, as_tuple, flag, suggestion
from model import Llama
from runtime.store.options import choose_settings, parse_given, read_config

MAX_VARIANTS = 256  # in all cells together
WORKING_TREE = "working tree"  # the one variant of --against, beside its baseline
_Specs = Annotated[
    tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="FLAG=A,B ...")
]


@dataclass(frozen=True)
class Flags:
    """Train variants on the same seeds and say which is better; the first is the baseline. Any
    flag of train.py applies to all of them, on top of the `compare` preset. Given run folders
    in place of flags, as in `compare.py RUN RUN ...`, it reports on those. Given one folder, it
    lists the runs under that."""

    ffn: tuple[str, ...] = ()
    """The FFNs to compare. With neither this nor --vary: swiglu geglu gelu."""
    vary: _Specs = ()
    """Compare the values of other settings, such as kv-heads=1,2,4. Several are crossed."""
    across: _Specs = ()
    """Repeat the comparison at each value of a setting, such as steps=300,1000,3000, and say
    whether its differences hold. Several are crossed."""
    seeds: int = 20
    """Runs of each variant, with seeds counting up from --seed."""
    lrs: Annotated[tuple[float | Literal["auto"], ...], tyro.conf.arg(metavar="auto|LR ...")] = ()
    """Give each variant the best of these learning rates, or with auto the best that a search
    finds. With neither this nor --lr, the baseline is tuned, and so is each variant whose
    optimizer, size, batch or length differs from it."""
    against: str | None = None
    """Compare the working tree with other code: a git revision such as HEAD, or a folder."""
    within: float | None = None
    """Double the seeds, up to 8 times --seeds, until each variant is better, worse, or equal within
    this margin, such as 0.01."""
    equal: Literal["tokens", "flops", "seconds"] | None = None
    """Give each variant the steps that spend this budget of the baseline's. Without it, all take
    the same steps."""
    multiplier: bool = True
    """Also train the baseline at other lengths, to say what each difference is worth in compute."""
    metric: str | None = None
    """Judge by this figure of metrics.jsonl, such as val_exact. Without it, the held-out loss."""
    processes: int | None = None
    """Runs to train at a time. Without it, one for each core or GPU."""
    out: Path | None = None
    """The comparison's folder. Without it, one under runs/ that is named after the settings."""
    models: tyro.conf.Suppress[tuple[type[Llama], ...]] = ()  # From Python, its `model=`.


class Choice(NamedTuple):
    """One value of each setting that --vary, or --across, changes."""

    labels: dict[str, str]  # as they were typed
    values: Values


def parse_value(name: str, text: str) -> Any:
    """A setting's value from its text, as its flag would read it."""
    if TYPES[name] is bool:
        return {"true": True, "false": False}[text.lower()]
    return parse_given([flag(name), text])[name]


def as_flags(values: dict[str, Any]) -> list[str]:
    """What to type for these values, in a command that is shown to the user."""
    words = []
    for name, value in values.items():
        if value is True or value is False:
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, str) and value.startswith("-"):
            words.append(f"{flag(name)}={value}")
        else:
            words += flag(name), *map(str, as_tuple(value))
    return words


def setting_of(spec: str) -> str:
    return spec.partition("=")[0].lstrip("-").replace("-", "_")


def vary_specs(flags: Flags) -> list[str]:
    specs = [spec for group in flags.vary for spec in group]
    if flags.ffn or not (specs or flags.against or len(flags.models) > 1):
        specs.insert(0, "ffn=" + (",".join(flags.ffn) or "swiglu,geglu,gelu"))
    return specs


def across_specs(flags: Flags) -> list[str]:
    return [spec for group in flags.across for spec in group]


def parse_spec(spec: str, option: str) -> list[tuple[str, Any]]:
    """Each value of FLAG=A,B, with its label."""
    name, texts = setting_of(spec), [text.strip() for text in spec.partition("=")[2].split(",")]
    if name in {"seed", "device"} | (NEUTRAL - {"micro_batch_size"}):
        raise UserError(f"{option} cannot change {flag(name)}")
    if name not in TYPES:
        raise UserError(f"{option}: {name} is not a setting{suggestion(name, TYPES)}")
    if not all(t.lower() in ("true", "false") if TYPES[name] is bool else t for t in texts):
        raise UserError(f"{option} {spec} must read like kv-heads=1,2 or tie-embeddings=true,false")
    return [(text, parse_value(name, text)) for text in texts]


def _crossed(specs: list[str], option: str) -> list[Choice]:
    """Every combination of the specs' values. No specs give one empty choice."""
    names = [setting_of(spec) for spec in specs]
    if len(set(names)) < len(names):
        raise UserError(f"{option} names a setting twice; give all its values at once")
    combinations = itertools.product(*(parse_spec(spec, option) for spec in specs))
    return [
        Choice(
            {name: label for name, (label, _) in zip(names, pairs, strict=True)},
            {name: value for name, (_, value) in zip(names, pairs, strict=True)},
        )
        for pairs in combinations
    ]


def variant_choices(flags: Flags) -> dict[str, Values]:
    choices = {}
    for labels, values in _crossed(vary_specs(flags), "--vary"):
        name = " ".join(label if n == "ffn" else f"{n}={label}" for n, label in labels.items())
        if name in choices:
            raise UserError(f"{name} repeats the settings of another variant")
        if len(flags.models) < 2:
            choices[WORKING_TREE if flags.against else name] = values
            continue
        for model in flags.models:
            choices[f"{model.__name__} {name}".strip()] = values | {"model": model}
    return choices


def cell_choices(flags: Flags, given: Values) -> list[Choice]:
    """The cells of --across. A comparison without it is one cell."""
    specs = across_specs(flags)
    names, varied = [*map(setting_of, specs)], [*map(setting_of, vary_specs(flags))]
    for name in names:
        if name in varied or (name == "lr" and flags.lrs):
            raise UserError(f"--across cannot change {flag(name)}, which another flag already does")
    if "size" in varied and {"size", "minutes"} & {*names, *given}:
        raise UserError("--vary size takes neither --size nor --minutes; --across size does")
    if "minutes" in varied:
        raise UserError("variants get the same time; --across can change --minutes")
    if math.prod(spec.count(",") + 1 for spec in specs + vary_specs(flags)) > MAX_VARIANTS:
        raise UserError(f"a comparison can have at most {MAX_VARIANTS} variants, in all its cells")
    return _crossed(specs, "--across")


def as_typed(given: Values) -> Settings:
    """The flags over their preset or file, with nothing chosen for the machine yet."""
    flags = {name: value for name, value in given.items() if name in TYPES}
    return Settings(**read_config(given.get("config") or "compare") | flags)


def variant_settings(flags: Flags, given: Values) -> dict[str, tuple[Settings, type[Llama]]]:
    """The checked settings and the model's class of each variant, by its name."""
    choices = variant_choices(flags)
    if flags.against and (flags.vary or flags.ffn[1:]):
        raise UserError(
            "--against compares code alone; to repeat it for each setting, use --across"
        )
    if flags.within is not None and not (0 < flags.within < math.inf and flags.seeds > 1):
        raise UserError("--within takes a margin above 0, and needs two --seeds or more")
    if len({model.__name__ for model in flags.models}) < len(flags.models):
        raise UserError("the models need a name each, and two of them share one")
    if flags.against and flags.models not in ((), (Llama,)):
        raise UserError("--against compares files, so it takes no model=")
    if len(choices) < 2 and not flags.against:
        raise UserError("a comparison needs two variants or more, from --ffn, --vary or --against")
    if not 0 < flags.seeds < tuning.SEED:
        raise UserError(f"--seeds must be from 1 to {tuning.SEED - 1}, not {flags.seeds}")
    if flags.processes is not None and not 0 < flags.processes <= 1024:
        raise UserError(f"--processes must be from 1 to 1024, not {flags.processes}")
    if "auto" in flags.lrs and flags.lrs[1:]:
        raise UserError("--lrs takes either auto or learning rates")
    if flags.lrs and "lr" in map(setting_of, vary_specs(flags)):
        raise UserError("--lrs chooses the learning rate, so --vary cannot also change it")
    if flags.equal and {"steps", "max_epochs"} & {*map(setting_of, vary_specs(flags))}:
        raise UserError("--equal chooses each variant's steps, so --vary cannot also change them")
    if given.get("resume") is not None:
        raise UserError("a comparison needs no --resume: the same command continues it")
    variants: dict[str, tuple[Settings, type[Llama]]] = {}
    for name, values in choices.items():
        model = values.pop("model", flags.models[0] if flags.models else Llama)
        settings, _ = choose_settings(given | values, preset="compare")
        for lr in flags.lrs:
            replace(settings, lr=settings.lr if lr == "auto" else lr).check()
        settings = replace(settings, minutes=None)  # All seeds take the same steps.
        if (settings, model) in variants.values():
            raise UserError(f"{name} repeats the settings of another variant")
        variants[name] = settings, model
    return variants
