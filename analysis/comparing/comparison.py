"""From the flags of compare.py to its report."""

from contextlib import ExitStack, closing
from pathlib import Path

from analysis import summary
from analysis.comparing import pool
from analysis.comparing.against import Against
from analysis.comparing.judge import Judgement
from analysis.comparing.planning import plan
from analysis.comparing.report import Commands, check_folder, write_report
from analysis.comparing.results import (
    differing_settings,
    group_runs,
)
from analysis.comparing.training import Trainer
from analysis.comparing.variants import (
    WORKING_TREE,
    Flags,
    across_specs,
    as_flags,
    as_typed,
    setting_of,
    vary_specs,
)
from common.files import CONFIG
from common.messages import (
    UserError,
    command_line,
    count,
    hide_secrets,
    note,
    printable,
    short,
)
from configs.flags import parse_known
from configs.settings import NEUTRAL, TEXT, TYPES, Values
from runtime.store.folder import locked, new_folder
from runtime.store.options import parse_given


def report(judged: Judgement, out: Path, commands: Commands) -> Path:
    for cell in judged.cells:
        if cell.labels:
            write_report(judged, cell.folder, commands, only=cell)
    print(write_report(judged, out, commands))
    note(f"\nreport.md, results.json and loss.png are in {short(out)}")
    return out


def _command(words: list[str]) -> str:
    return command_line("compare", *map(hide_secrets, words))


def _without_length(flags: Flags, given: Values) -> str:
    """The same command with nothing said of its steps, unless it is about them."""
    across, varied = across_specs(flags), vary_specs(flags)
    if "minutes" in map(setting_of, across) or "steps" in map(setting_of, varied):
        return ""
    own: Values = {
        name: getattr(flags, name)
        for name in ("seeds", "lrs", "against", "within", "processes", "metric")
    }
    own |= {"vary": tuple(varied), "across": tuple(s for s in across if setting_of(s) != "steps")}
    shared = {name: value for name, value in given.items() if name != "steps"}
    return _command(as_flags(shared | {name: value for name, value in own.items() if value}))


def report_on_runs(folders: list[str], flags: Flags, argv: list[str]) -> Path:
    if flags != Flags(out=flags.out, metric=flags.metric) or any(
        word.startswith("-") for word in folders
    ):
        raise UserError("runs that exist take no flag but --out and --metric")
    cell, out = group_runs(folders), flags.out or new_folder("report")
    check_folder(out)
    differing = {
        n: v for n, v in differing_settings(cell.runs).items() if n not in NEUTRAL | {"seed"}
    }
    specs = [f"{name}={','.join(map(str, values))}" for name, values in differing.items()]
    longer = _command(["--config", short(cell.runs[0].folder / CONFIG), "--vary", *specs])
    can_vary = len(specs) == 1 and differing.keys() <= TYPES.keys() - TEXT - {"steps", "device"}
    commands = Commands(_command(argv), longer if can_vary else "")
    return report(Judgement([cell], metric=flags.metric), out, commands)


def run_comparison(argv: list[str]) -> Path | None:
    """The folder of the report, unless the flags ask for no training."""
    flags, rest = parse_known(Flags, argv)
    if rest and not rest[0].startswith("-"):
        return report_on_runs(rest, flags, argv)
    given = parse_given(rest, preset="compare")
    with ExitStack() as stack:
        against = Against(flags.against, stack) if flags.against else None
        out, planned = plan(flags, given, against.digest if against else None)
        variants = [(p, name, side.settings) for p in planned for name, side in p.sides.items()]
        if as_typed(given).dry_run:
            for each, name, settings in variants:
                title = f"{each.folder.name} {name}" if flags.across else name
                print(printable(title), summary.describe_dry_run(settings), "", sep="\n")
        if as_typed(given).dry_run or as_typed(given).prepare_only:
            return None
        for folder in {out, *(each.folder for each in planned)}:
            check_folder(folder)
        stack.enter_context(locked(out))
        most = flags.seeds * (2 if against else len(planned[0].sides))
        size = flags.processes or min(
            most, pool.usual_size([settings for *_, settings in variants])
        )
        processes = stack.enter_context(closing(pool.Pool(size, variants[0][2].device)))
        names = ", ".join([against.name, WORKING_TREE] if against else planned[0].sides)
        note(
            f"comparing {names} over {count(flags.seeds, 'seed')} in {short(out)}, {size} at a time"
        )
        trainer = Trainer(flags, processes, len(planned), stack)
        try:
            cells = [
                trainer.train_against(p, against, out) if against else trainer.train_cell(p)
                for p in planned
            ]
        except KeyboardInterrupt:
            note("stopped; the same command continues the comparison")
            raise
        trainer.bar.close()
        commands = Commands(
            _command(argv), _without_length(flags, given), against.diff if against else ""
        )
        return report(Judgement(cells, flags.within, flags.metric), out, commands)
