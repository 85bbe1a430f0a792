"""Train variants on the same seeds, or read runs that exist, and say which is better."""

if __name__ == "__main__":  # before the slow imports
    from runtime._start import start_quickly

    start_quickly(__file__)

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from analysis import _across_report
from analysis._across import Across, Cell
from analysis.comparison import TEXT, Comparison
from analysis.report import Commands, write_report
from configs.flags import parse_known
from configs.settings import flag
from data._download import hide_secrets
from data._layout import CODE, CONFIG, PLAN, PLOT, REPORT, RESULTS
from data.messages import UserError, count, note
from runtime import hardware
from runtime.command import command, command_line, short
from runtime.comparing._plan import (  # noqa: F401
    MAX_VARIANTS,
    TUNING_SEED,
    Flags,
    Planned,
    _setting,
    _varied,
    as_typed,
    choices,
    claim,
    describe_plan,
    dials,
    folder_names,
    place,
    plan_cells,
    plan_variants,
    turn_dials,
)
from runtime.comparing._results import NEUTRAL, group_runs, is_over, read_result  # noqa: F401
from runtime.comparing._runs import seconds_left, train_once, train_variants  # noqa: F401
from runtime.job import Job
from runtime.store._folders import new_folder, refuse_to_replace
from runtime.store.checkpoint import read_json
from runtime.training import _timing, summary
from runtime.training.options import read_options, read_run_settings  # noqa: F401


def report(
    comparison: Comparison, notes: list[str], out: Path, commands: Commands | None = None
) -> None:
    print(write_report(comparison, notes, out, commands))
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


def _commands(argv: list[str], longer: list[str] | None) -> Commands:
    """`longer` are the flags that --across steps can be added to, if there are such."""
    repeat, start = (command_line("compare", *map(hide_secrets, a)) for a in (argv, longer or []))
    return Commands(repeat, "" if longer is None else start)


def _without(argv: list[str], *names: str) -> list[str]:
    """The flags, less those that take one value and have these names."""
    named = [word.partition("=")[0] in names for word in argv]
    return [w for i, w in enumerate(argv) if not named[i] and not (i and argv[i - 1] in names)]


def _longer(argv: list[str], flags: Flags, axes: list[str]) -> list[str] | None:
    """The same comparison with nothing said of its length, unless that is what it compares."""
    if "minutes" in axes or "steps" in map(_setting, _varied(flags)):
        return None
    specs = [spec for group in flags.across for spec in group]
    rest = [w for w in argv if w.partition("=")[0] != "--across" and w not in specs]
    kept = [word for spec in specs if _setting(spec) != "steps" for word in ("--across", spec)]
    return _without(rest, "--out", "--steps") + kept


def _report_on_runs(folders: list[str], flags: Flags, argv: list[str]) -> None:
    if flags != Flags(out=flags.out) or any(word.startswith("-") for word in folders):
        raise UserError("runs that exist take no flag but --out")
    comparison, out = group_runs(folders), flags.out or new_folder("report")
    if any((out / name).exists() for name in (CONFIG, PLAN)):
        raise UserError(f"{out} holds a run or a comparison; choose another --out")
    ours = False
    with suppress(OSError, UserError):
        ours = "differing_settings" in read_json(out / RESULTS)
        ours = ours and (out / REPORT).read_bytes().startswith(b"# Comparison\n")
    refuse_to_replace(out, *(() if ours else (REPORT, RESULTS, PLOT)))
    out.mkdir(parents=True, exist_ok=True)
    differing = {
        n: v for n, v in comparison.differing_settings().items() if n not in NEUTRAL | {"seed"}
    }
    specs = [f"{name}={','.join(map(str, values))}" for name, values in differing.items()]
    longer = ["--config", short(comparison.baseline.first.folder / CONFIG), "--vary", *specs]
    plain = len(specs) == 1 and differing.keys().isdisjoint(
        {CODE, "steps", "device", *TEXT, "val_data"}
    )
    report(comparison, [], out, _commands(argv, longer if plain else None))


def _claim(cells: list[Planned], flags: Flags, out: Path, job: Job, stack: ExitStack) -> None:
    if axes := list(cells[0].labels):  # each cell's own plan says which setting differs
        claim(out, {"--across": axes}, stack)
    for cell in cells:
        claim(cell.folder, cell.plan, stack)
    where = f"{count(len(cells), 'cell')} of {short(out)}" if axes else short(out)
    note(f"comparing {', '.join(cells[0].variants)} over {count(flags.seeds, 'seed')} in {where}")
    if seconds := sum(seconds_left(c.variants, flags, c.folder, job.size) for c in cells):
        more = ", or more for the search" if "auto" in flags.lrs else ""
        note(f"expect about {_timing.duration(seconds)}{more}")


@command
def main(argv: list[str]) -> None:
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        _report_on_runs(rest, flags, argv)
        return

    cells = plan_cells(flags, rest)
    axes = list(cells[0].labels)
    first = cells[0].first if cells[0].variants else as_typed(cells[0])
    device = hardware.choose_device(first.device)
    job = Job(device, hardware.choose_precision(first.precision, device))
    if first.dry_run:
        for cell in cells:
            turn_dials(cell, flags, job)
            for name, settings in cell.variants.items():
                print(
                    f"{cell.name} {name}".strip(), summary.describe_dry_run(settings), "", sep="\n"
                )
        return
    out = place(cells, flags, rest, job)
    if first.prepare_only:
        return
    commands = _commands(argv, _longer(argv, flags, axes))
    with ExitStack() as stack:
        job.ask_first(lambda: _claim(cells, flags, out, job, stack))
        done = []
        for cell in cells:
            try:
                comparison, notes = train_variants(cell.variants, flags, cell.folder, job)
            except KeyboardInterrupt:
                note("stopped; the same command continues the comparison")
                raise
            stored = comparison.baseline.first.settings
            values = {n: dials(cell).get(flag(n), stored[n]) for n in axes}
            done.append(Cell(values, cell.labels, cell.folder.name, comparison))
            write = _report_cell if axes else report
            job.ask_first(partial(write, comparison, notes, cell.folder, commands))
        if axes:
            job.ask_first(lambda: _report_across(done, out, commands))


def _report_cell(comparison: Comparison, notes: list[str], out: Path, commands: Commands) -> None:
    write_report(comparison, notes, out, commands)
    note("\n".join([*notes, f"{short(out)} is done"]))


def _report_across(cells: list[Cell], out: Path, commands: Commands) -> None:
    print(_across_report.write_report(Across(cells), out, commands))
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")


if __name__ == "__main__":
    main()
