"""A fold's history as the rows of history.csv. The checkpoint holds the history, and the file is derived from it."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnattn_core.io.tables import write_table

Row = dict[str, float]
VALIDATION_PREFIX = "val_"
CUMULATIVE_COLUMNS = ("seconds", "validation_seconds", "logging_seconds")


def get_loss_column(term: str) -> str:
    return term if term in ("step", "loss") else f"loss_{term}"


def build_rows(history: Mapping[str, Any]) -> list[Row]:
    """Join the `losses` and `measurements` of `history` by step. nnattn 0.2.0 recorded only the former."""
    rows = {row["step"]: {get_loss_column(term): row[term] for term in row} for row in history.get("losses", ())}
    for measurement in history.get("measurements", ()):
        rows.setdefault(measurement["step"], {}).update(measurement)
    return [rows[step] for step in sorted(rows)]


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(["step", "loss", *(column for row in rows for column in row)]))
    columns.sort(key=lambda column: column.startswith(VALIDATION_PREFIX))
    write_table(path, columns, ([_format_cell(row.get(column)) for column in columns] for row in rows))


def _format_cell(value: float | None) -> float | None:
    if value is None:
        return None
    return int(value) if float(value).is_integer() else float(f"{value:.7g}")


def read_rows(path: Path, max_count: int | None = None) -> list[Row]:
    """Return the rows without their empty cells, or none if the file is missing or no longer a table of numbers.

    `max_count` applies separately to the rows with validation scores and to the others. It keeps the first and last.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = filter(None, csv.reader(file))
        if max_count:
            is_score = [column.startswith(VALIDATION_PREFIX) for column in header]
            first_score = [*is_score, True].index(True)
            groups = ([line for line in lines if any(line[first_score:]) == flag] for flag in (False, True))
            lines = [line for group in groups for line in _subsample(group, max_count)]
        rows = [{column: float(cell) for column, cell in zip(header, line) if cell} for line in lines]
        return sorted((row | {"step": int(row["step"])} for row in rows), key=lambda row: row["step"])
    except (OSError, ValueError, KeyError, OverflowError, csv.Error):  # fmt: skip
        return []


def _subsample[Item](items: list[Item], count: int) -> list[Item]:
    return items if len(items) <= count else [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]
