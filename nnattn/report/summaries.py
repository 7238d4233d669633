"""Scores and tables as text."""

from collections.abc import Container, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len


def format_score(value: float | None, spec: str = ".3f") -> str:
    return "n/a" if value is None else f"{value:{spec}}"


def format_estimate(value: float | None, interval: Sequence[float] | None, spec: str = ".3f") -> str:
    bounds = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval and value is not None else ""
    return format_score(value, spec) + bounds


def format_difference(value: float | None, interval: Sequence[float] | None) -> str:
    """A difference has one more digit than a score, because paired intervals are narrow."""
    return format_estimate(value, interval, "+.4f")


def format_duration(seconds: float) -> str:
    unit_seconds, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 100 else (1, "s")
    return f"{seconds / unit_seconds:.1f}".removesuffix(".0") + f" {unit}"


def format_table(rows: Sequence[Sequence[object]], left_columns: Container[int] = (0,)) -> str:
    """Align the cells, which are plain text and never markup. Columns outside `left_columns` are right-aligned."""
    # rich's Table takes 0.1 s for 100 rows.
    lines = [""] * len(rows)
    for index, column in enumerate(zip_longest(*(map(str, row) for row in rows), fillvalue="")):
        width = max(map(cell_len, column))
        for row_index, cell in enumerate(column):
            padding = " " * (width - cell_len(cell))
            lines[row_index] += "  " + (cell + padding if index in left_columns else padding + cell)
    return "\n".join(map(str.rstrip, lines))


def format_metrics(scores: Mapping[str, Any], titles: Mapping[str, str]) -> str:
    """Return a line for each metric in `titles`, with its interval if it has one."""
    rows = [(title, format_estimate(scores[key], scores["intervals"].get(key))) for key, title in titles.items()]
    return format_table(rows, left_columns=(0, 1))
