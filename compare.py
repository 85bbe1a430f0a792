"""Train variants on the same seeds, or read runs that exist, and say which is better."""

import hashlib
import itertools
import json
import math
import re
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro
from tqdm import tqdm

from analysis.comparison import Comparison, Result, Variant, _differing, fairness_warnings
from analysis.logs import read_log
from configs.flags import parse_known
from configs.settings import TYPES, Settings, flag, suggestion
from data._download import hide_secrets
from data._layout import CODE, CONFIG, PLAN, REPORT, RESULTS
from data.files import write_whole
from data.messages import UserError, count, note, progress
from runtime.command import command, command_line, short
from runtime.job import Job
from runtime.store._code import STOCK, version_of
from runtime.store.checkpoint import read_json
from runtime.store.record import read_record
from runtime.store.run import RUN_FILES, locked, new_folder, prepare_start, saved_step
from runtime.training import summary
from runtime.training.options import OUTPUT, read_options, read_run_settings
from train import Diverged, train

TUNING_SEED = 1_000_000  # added to the first seed, so never among those reported
NEUTRAL = OUTPUT | {"micro_batch_size"}  # settings that leave a run's result alone
# Left out of a plan, so that one stored before these settings existed stays the same.
_LATER = [("split_on", None), ("tokenizer", "bpe")]


@dataclass(frozen=True)
class Flags:
    """Train variants on the same seeds and say which is better; the first is the baseline. Any
    flag of train.py applies to all of them, on top of the `compare` preset. Given run folders
    in place of flags, as in `compare.py RUN RUN ...`, it reports on those."""

    ffn: tuple[str, ...] = ()
    """The FFNs to compare. With neither this nor --vary: swiglu geglu gelu."""
    vary: Annotated[
        tuple[tuple[str, ...], ...],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(metavar="FLAG=A,B ..."),
    ] = ()
    """Compare the values of other settings, such as kv-heads=1,2,4. Several are crossed."""
    seeds: int = 5
    """Runs of each variant, with seeds counting up from --seed."""
    lrs: tuple[float, ...] = ()
    """Give each variant the best of these learning rates, chosen on a seed of its own."""
    out: Path | None = None
    """The comparison's folder. Without it, one under runs/ that is named after the settings."""


def choices(spec: str) -> list[tuple[str, list[str]]]:
    """Each value of FLAG=A,B as a label and the flags that set it."""
    name, _, values = spec.partition("=")
    name = name.lstrip("-").replace("-", "_")
    if name in {"seed", "device"} | OUTPUT:
        raise UserError(f"--vary cannot change {flag(name)}")
    if name not in TYPES:
        raise UserError(f"--vary: {name} is not a setting{suggestion(name, TYPES)}")
    result = []
    for value in map(str.strip, values.split(",")):
        switches = {"true": [flag(name)], "false": [flag(f"no_{name}")]}
        argv = switches.get(value.lower()) if TYPES[name] is bool else [flag(name), value]
        if not value or not argv:
            raise UserError(
                f"--vary {spec} must read like kv-heads=1,2 or tie-embeddings=true,false"
            )
        result.append((value if name == "ffn" else f"{name}={value}", argv))
    return result


def plan_variants(flags: Flags, train_flags: list[str]) -> dict[str, Settings]:
    specs = [spec for group in flags.vary for spec in group]
    if flags.ffn or not specs:
        specs.insert(0, "ffn=" + (",".join(flags.ffn) or "swiglu,geglu,gelu"))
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
            replace(settings, lr=lr).check()
        variants[name] = settings
    if len(variants) < 2:
        raise UserError("a comparison needs two variants or more, from --ffn or --vary")
    if not 0 < flags.seeds < TUNING_SEED:
        raise UserError(f"--seeds must be from 1 to {TUNING_SEED - 1}, not {flags.seeds}")
    if flags.lrs and any(spec.lstrip("-").startswith("lr=") for spec in specs):
        raise UserError("--lrs chooses the rate, so --vary cannot also change it")
    return variants


def _values(settings: Settings) -> dict[str, Any]:
    hidden = {n: tuple(map(hide_secrets, getattr(settings, n))) for n in ("data", "val_data")}
    return asdict(settings) | hidden


def describe_plan(
    variants: dict[str, Settings], lrs: tuple[float, ...], processes: int
) -> dict[str, Any]:
    """Check that every variant can run, and gather all that decides the results."""
    plan: dict[str, Any] = {"--lrs": lrs, "the list of variants": list(variants)}
    if version_of() != STOCK:
        plan[CODE] = version_of()
    sizes, passes, notes = [], 0.0, []
    for name, settings in variants.items():
        _, corpus, config = prepare_start(settings, settings.init_from, processes)
        values = _values(settings).items()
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
        note(line)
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
    elif any((out / name).exists() for name in (*RUN_FILES, REPORT, RESULTS)):
        raise UserError(f"{out} already holds a run or a report; choose another --out")
    write_whole(out / PLAN, json.dumps(plan, indent=2) + "\n")


def read_result(folder: Path) -> Result:
    settings = read_run_settings(folder)
    if not is_over(folder, settings):
        raise UserError(
            f"{folder} has not finished: {command_line('train', '--resume', short(folder))}"
        )
    record = read_record(folder)
    values = {CODE: record.get("code", STOCK)} | _values(settings)
    for name, value in record.get("added_settings", {}).items():  # model.py may have lost them
        values[name] = tuple(value) if isinstance(value, list) else value
    del values["out"]
    return Result(folder, values, record, read_log(folder))


def is_over(folder: Path, settings: Settings) -> bool:
    started = (folder / CONFIG).exists()
    return started and ("diverged" in read_record(folder) or saved_step(folder) >= settings.steps)


def train_once(settings: Settings, folder: Path, job: Job, bar: tqdm) -> Result:
    """Train the run in `folder`, or as much of it as is left."""
    settings = replace(settings, out=str(folder))
    bar.set_postfix_str(folder.name, refresh=False)
    over, resume = job.ask_first(lambda: (is_over(folder, settings), (folder / CONFIG).exists()))
    before = bar.n
    if resume and job.ask_first(lambda: read_record(folder)).get("code", STOCK) != version_of():
        raise UserError(f"{folder} was trained by another model.py; remove it")
    if not over:
        with suppress(Diverged):
            train(settings, resume, on_step=lambda step, figures: bar.update())
    assert bar.total is not None
    bar.total -= settings.steps - (bar.n - before)  # steps not trained now take no time
    result = job.ask_first(lambda: read_result(folder))
    if not over:
        note(
            f"{folder.name}: diverged"
            if result.diverged
            else summary.describe_scores(f"{folder.name}:", result.lines[-1])
        )
    if settings.steps != result.settings["steps"]:
        raise UserError(f"{folder} was extended, so it no longer fits this comparison; remove it")
    return result


def folder_names(names: list[str]) -> dict[str, str]:
    plain = [re.sub(r"[^\w.=-]+", "_", name)[:80] for name in names]
    clash = len({name.casefold() for name in plain}) < len(plain)
    return {name: f"{i}-{plain[i]}" if clash else plain[i] for i, name in enumerate(names)}


def train_variants(
    variants: dict[str, Settings], flags: Flags, out: Path, job: Job
) -> tuple[Comparison, list[str]]:
    stems, notes = folder_names(list(variants)), []
    runs: dict[str, dict[int, Result]] = {name: {} for name in variants}
    steps = sum(settings.steps for settings in variants.values()) * (flags.seeds + len(flags.lrs))
    with progress("comparing", steps, "step", smoothing=0.0) as bar:
        for name, settings in variants.items() if flags.lrs else ():
            losses = {}
            for lr in flags.lrs:
                trial = replace(settings, lr=lr, seed=settings.seed + TUNING_SEED)
                result = train_once(trial, out / "tuning" / f"{stems[name]}-lr{lr}", job, bar)
                losses[lr] = result.final("val_loss") or math.inf
            best = min(losses, key=losses.__getitem__)
            variants[name] = replace(settings, lr=best)
            edge = ", at an end of the list" if best in (min(losses), max(losses)) else ""
            notes.append(f"The best rate for {name} was {best:g}{edge}.")
        for number in range(flags.seeds):  # seed by seed, so a busy machine slows all alike
            for name, settings in variants.items():
                seed = settings.seed + number
                folder = out / f"{stems[name]}-seed{seed}"
                runs[name][seed] = train_once(replace(settings, seed=seed), folder, job, bar)
    return Comparison([Variant(name, runs[name]) for name in variants]), notes


def group_runs(folders: list[str]) -> Comparison:
    """Runs that differ only in their seed make one variant."""
    results = [read_result(Path(folder)) for folder in folders]
    if len({result.folder.resolve() for result in results}) < max(2, len(results)):
        raise UserError("name two runs or more, each of them once")
    names = [name for name in _differing(results) if name not in NEUTRAL | {"seed"}]
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        values = {n: " ".join(v) if isinstance(v, tuple) else v for n, v in result.settings.items()}
        name = " ".join(values[n] if n == "ffn" else f"{n}={values.get(n)}" for n in names)
        seed = result.settings["seed"]
        if not name or seed in groups.get(name, ()):  # the settings do not tell it apart
            name = str(result.folder)
        groups.setdefault(name, {})[seed] = result
    return Comparison([Variant(name, dict(sorted(runs.items()))) for name, runs in groups.items()])


def report(comparison: Comparison, notes: list[str], out: Path) -> None:
    from analysis.report import write_report

    print(write_report(comparison, notes, out))
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


@command
def main(argv: list[str]) -> None:
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        if flags != Flags(out=flags.out) or any(word.startswith("-") for word in rest):
            raise UserError("runs that exist take no flag but --out")
        comparison, out = group_runs(rest), flags.out or new_folder("report")
        if any((out / name).exists() for name in (CONFIG, PLAN)):
            raise UserError(f"{out} holds a run or a comparison; choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        report(comparison, [], out)
        return

    variants = plan_variants(flags, rest)
    first = next(iter(variants.values()))
    if first.dry_run:
        print(
            *(f"{name}\n{summary.describe_dry_run(s)}" for name, s in variants.items()), sep="\n\n"
        )
        return
    job = Job(first.device, first.precision)
    with job.together():
        plan = describe_plan(variants, flags.lrs, job.size)
    digest = hashlib.sha256(json.dumps(plan).encode()).hexdigest()[:6]
    out = flags.out or Path("runs", f"compare-{digest}")
    with ExitStack() as stack:
        job.ask_first(lambda: claim(out, plan, stack))
        note(f"comparing {', '.join(variants)} over {count(flags.seeds, 'seed')} in {short(out)}")
        try:
            comparison, notes = train_variants(variants, flags, out, job)
        except KeyboardInterrupt:
            note("stopped; the same command continues the comparison")
            raise
        job.ask_first(lambda: report(comparison, notes, out))


if __name__ == "__main__":
    main()
