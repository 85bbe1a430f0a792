"""From the flags of compare.py to its report."""

import secrets
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from analysis import summary
from analysis.comparing import pool
from analysis.comparing.against import Against
from analysis.comparing.budget import equalize, store_timings
from analysis.comparing.judge import Judgement, check_metric, unfairness
from analysis.comparing.listing import list_runs
from analysis.comparing.live import is_as_in_files
from analysis.comparing.planning import (
    Planned,
    choose_folder,
    fit_to_text,
    folder_for,
    plan,
    short_digest,
)
from analysis.comparing.probing import drop_unfair_shortcuts, probe
from analysis.comparing.report import Commands, check_folder, file_names, write_report
from analysis.comparing.results import (
    differing_settings,
    group_runs,
)
from analysis.comparing.reuse import Finished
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
from common.messages import UserError, command_line, count, listed, note, printable, short
from configs.flags import parse_known
from configs.settings import NEUTRAL, TEXT, TYPES, Values
from model import Llama
from runtime.store.folder import locked, new_folder
from runtime.store.options import parse_given


def report(judged: Judgement, out: Path, commands: Commands) -> Path:
    """It returns the path of results.json."""
    for cell in judged.cells:
        if cell.labels:
            write_report(judged, cell.folder, commands, only=cell)
    print(write_report(judged, out, commands))
    names = file_names(out, judged.metric)
    note(f"\n{listed(names[:-1])} and {names[-1]} are in {short(out)}")
    return out / names.results


def _command(words: list[str]) -> str:
    return command_line("compare", *words)


def _without_length(flags: Flags, given: Values) -> str:
    """The same command with nothing said of its steps, unless it is about them."""
    across, varied = across_specs(flags), vary_specs(flags)
    if {"minutes", "size"} & {*map(setting_of, across)} or "steps" in map(setting_of, varied):
        return ""
    own: Values = {
        name: getattr(flags, name)
        for name in ("seeds", "lrs", "against", "within", "processes", "metric", "equal")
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


def run_comparison(argv: list[str], models: tuple[type[Llama], ...] = ()) -> Path | None:
    """The path of results.json, unless the flags ask for no training.

    A Python program gives its `models`. The command has none.
    """
    flags, rest = parse_known(Flags, argv)
    if len(argv) == len(rest) == 1 and _holds_runs(Path(rest[0]).expanduser()):
        print(list_runs(Path(rest[0]).expanduser()))
        return None
    if rest and not rest[0].startswith("-"):
        return report_on_runs(rest, flags, argv)
    flags, given = replace(flags, models=models), parse_given(rest, preset="compare")
    with ExitStack() as stack:
        against = Against(flags.against, stack) if flags.against else None
        out = folder_for(flags, given, against.digest if against else None)
        planned = plan(flags, given, out)
        if as_typed(given).dry_run:
            _show_dry_run(planned)
            if flags.equal:
                note("--equal changes the steps of all but the baseline, once a trial step has run")
            return None
        for line in dict.fromkeys(line for cell in planned for line in fit_to_text(cell)):
            note(line)
        if as_typed(given).prepare_only:
            return None
        processes = stack.enter_context(closing(_make_pool(flags, planned)))
        for cell in planned:
            _try_out(cell, flags, processes, against, out)
            if flags.equal:
                equalize(cell, flags.equal, processes, out)
            _warn_if_unfair(cell)
        out = choose_folder(flags, out, planned)
        for folder in {out, *(cell.folder for cell in planned)}:
            check_folder(folder)
        stack.enter_context(locked(out))
        for cell in planned:
            store_timings(cell, out)
        note(
            f"comparing {listed(planned[0].sides)} over {count(flags.seeds, 'seed')} in "
            f"{short(out)}, {processes.size} at a time"
        )
        trainer = Trainer(flags, processes, Finished(out), against, len(planned), stack)
        try:
            cells = [trainer.train_cell(cell) for cell in planned]
        except KeyboardInterrupt:
            note("stopped; the same command continues the comparison")
            raise
        trainer.bar.close()
        commands = Commands(_command(argv), _without_length(flags, given))
        if against:
            commands = commands._replace(diff=against.diff)
        if any(side.mark for cell in planned for side in cell.sides.values()):
            commands = Commands("")  # No command has that code.
        return report(Judgement(cells, flags.within, flags.metric), out, commands)


def _holds_runs(folder: Path) -> bool:
    return folder.is_dir() and not (folder / CONFIG).exists()


def _show_dry_run(planned: list[Planned]) -> None:
    for cell in planned:
        for name, side in cell.sides.items():
            title = f"{cell.folder.name} {name}".strip()
            settings = replace(side.settings, origin="")  # It names flags that nobody typed.
            print(printable(title), summary.describe_dry_run(settings), "", sep="\n")


def _make_pool(flags: Flags, planned: list[Planned]) -> pool.Pool:
    """A variant whose code is not all in files gets its `mark`, and trains in this process."""
    sides = [side for cell in planned for side in cell.sides.values()]
    for side in sides:
        if flags.models and not is_as_in_files(side.model, side.settings.ffn):
            side.mark = secrets.token_hex(8)
            if flags.processes != 1 or flags.against:
                raise UserError(
                    "this program has code of its own, which other processes would not run; "
                    "give processes=1 and no against=, or put the code in model.py"
                )
    most = flags.seeds * (2 if flags.against else len(planned[0].sides))
    size = flags.processes or min(most, pool.usual_size([side.settings for side in sides]))
    return pool.Pool(size, sides[0].settings.device)


def _try_out(
    cell: Planned, flags: Flags, processes: pool.Pool, against: Against | None, out: Path
) -> None:
    """Add the baseline of --against, and check every variant by a trial step."""
    if against:
        ours, given = cell.sides[WORKING_TREE], dict(cell.given)
        if flags.ffn:
            given["ffn"] = ours.settings.ffn
        cell.sides = {against.name: against.side(processes, given, ours), WORKING_TREE: ours}
    lines = probe(processes, cell.sides)
    check_metric(flags.metric or "val_loss", {name for line in lines.values() for name in line})
    asked = {*cell.given, *map(setting_of, vary_specs(flags))}
    cell.notes = drop_unfair_shortcuts(cell.sides, lines, asked)
    if cell.notes and flags.equal == "flops":  # The full softmax has other FLOPs.
        probe(processes, cell.sides)
    if against:
        # The baseline's runs stand beside the comparison's folder, where the next edit finds them.
        theirs = cell.sides[against.name]
        neutral = NEUTRAL | {"origin"}
        deciding = {name: value for name, value in theirs.values().items() if name not in neutral}
        inputs = [theirs.record[name] for name in ("texts", "init_weights")]
        rates = flags.lrs, as_typed(cell.given).lr
        theirs.folder = (
            out.parent / f"baseline-{short_digest(against.digest, deciding, inputs, rates)}"
        )


def _warn_if_unfair(cell: Planned) -> None:
    sizes = [side.record["parameters"] for side in cell.sides.values()]
    epochs = max(s.settings.tokens / s.record["epoch_tokens"] for s in cell.sides.values())
    for line in *cell.notes, *(f"warning: {warning}" for warning in unfairness(sizes, epochs)):
        note(line)
