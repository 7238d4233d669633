"""The geometry of line charts, which training.html draws as SVG. matplotlib would take a second for each update."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnattn_core.training.history import Row

WIDTH, HEIGHT = 280, 130
COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
Point = tuple[float, float]


class Chart(NamedTuple):
    """Coordinates are pixels within `WIDTH` and `HEIGHT`. A tick is a coordinate and its text."""

    title: str
    points_by_fold: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def get_fold_colour(fold: str) -> str:
    return COLOURS[int(fold) % len(COLOURS)] if fold.isdecimal() else "#1f2933"


def compute_ticks(low: float, high: float, min_interval: float = 1e-12) -> list[float]:
    """Return multiples of 1, 2 or 5 times a power of ten that enclose the range."""
    target = max((high - low) / 5 or abs(high) / 5 or 0.2, min_interval)
    power = 10.0 ** math.floor(math.log10(target))
    interval = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= target * (1 - 1e-9))
    first = math.floor(low / interval + 1e-9)
    return [n * interval for n in range(first, max(math.ceil(high / interval - 1e-9), first + 1) + 1)]


def build_chart(
    title: str, column: str, rows_by_fold: Mapping[str, Sequence[Row]], included: Sequence[float] = ()
) -> Chart | None:
    """Return None if no fold has `column`. The vertical range contains the values in `included`."""
    series = {
        fold: points
        for fold, rows in rows_by_fold.items()
        if (points := [(row["step"], row[column]) for row in rows if abs(row.get(column, math.nan)) < 1e30])
    }
    if not series:
        return None
    last_step = max(rows[-1]["step"] for rows in rows_by_fold.values() if rows)
    # The first few steps' losses would flatten the rest of the curve.
    values = [value for points in series.values() for step, value in points if step >= points[-1][0] / 100]
    x_ticks, y_ticks = (
        compute_ticks(0, last_step, 1),
        compute_ticks(min([*values, *included]), max([*values, *included])),
    )

    def scale_x(step: float) -> float:
        return round(WIDTH * step / max(last_step, 1), 1)

    def scale_y(value: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]), 1)

    return Chart(
        title,
        {fold: [(scale_x(step), scale_y(value)) for step, value in points] for fold, points in series.items()},
        [(scale_x(tick), f"{tick:,.0f}") for tick in x_ticks if tick <= last_step],
        [(scale_y(tick), f"{tick:.4g}") for tick in y_ticks],
    )
