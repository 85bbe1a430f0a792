"""What a comparison was run on, so that its report stands alone."""

from collections.abc import Iterable, Sequence

from analysis.comparison import EARLY, Result


def _each(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _span(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


def describe_setup(runs: Sequence[Result]) -> dict[str, str]:
    def recorded(name: str) -> str:
        return _each(run.record.get(name, "not recorded") for run in runs)

    def text(run: Result) -> str:
        stored, names = run.record["texts"], run.settings["data"]
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        return (
            f"{' '.join(names[:3]) or 'the standard library of Python'}{more} "
            f"({stored['training']['size']:,} bytes, digest {stored['training']['digest'][:8]}; "
            f"{stored['held-out']['size']:,} held out)"
        )

    return {
        "text": _each(map(text, runs)),
        "tokens": _span((run.tokens for run in runs), ","),
        "tokens for each parameter": _span((run.tokens_per_parameter for run in runs), ".1f"),
        "epochs": _span((run.epochs for run in runs), ".2f"),
        "optimizer": _each(run.settings["optimizer"] for run in runs),
        "learning rate": _each(run.settings["lr"] for run in runs),
        "precision": _each(run.settings["precision"] for run in runs),
        "hardware": recorded("hardware"),
        "version": recorded("version"),
        "commit": _each((run.record.get("commit") or "not recorded")[:12] for run in runs),
    }


def longer_steps(runs: Sequence[Result]) -> list[int]:
    """Steps that reach past early training, or none if some of the runs do."""
    longest = max(runs, key=lambda run: run.tokens_per_parameter)
    if longest.tokens_per_parameter >= EARLY:
        return []
    steps, factor = longest.settings["steps"], max(4, 1.05 * EARLY / longest.tokens_per_parameter)
    return [steps, *(int(float(f"{steps * factor**power:.2g}")) for power in (0.5, 1))]


def stored_setup(runs: Sequence[Result], command: str | None) -> dict[str, str | None]:
    """For results.json, where programs also find the epochs under their first name."""
    setup = describe_setup(runs)
    return {**setup, "passes": setup["epochs"], "command": command}
