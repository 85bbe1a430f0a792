"""Figures out of a run's log."""

from runtime.store.run import Line


def series(lines: list[Line], name: str) -> tuple[list[int], list[float]]:
    """The steps at which a figure was logged, and its values."""
    having = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in having], [line[name] for line in having]
