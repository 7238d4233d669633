"""The figure of a comparison or a benchmark: scores, scores of each class, and differences."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnattn.experiments.tables import Result, get_metric_titles, list_rows
from nnattn.report.plots import render_plot
from nnattn_core.files import write_atomically

# Publishers refuse matplotlib's default Type 3 fonts. Names are user input, so they are not parsed as math.
STYLE: Any = {"pdf.fonttype": 42, "pdf.use14corefonts": False, "text.parse_math": False, "text.usetex": False}
MARKERS = "osD^vP<X>"
WIDTH_INCHES, ROW_INCHES, MARGIN_INCHES = 8, 0.28, 0.8
MAX_LABEL_LENGTH = 44


def write_figure(path: Path, groups: Sequence[Result]) -> str:
    """Write the PDF, and return the same figure as a data URI."""
    panels: list[tuple[Callable[[Axes, Result], None], Result, float]] = []
    for group in groups:
        panels.append((_draw_scores, group, len(list_rows(group))))
        if len(group.get("classes", ())) > 1:
            panels.append((_draw_classes, group, len(group["classes"]) * max(0.7, 0.2 * len(group["runs"])) + 1))
        if group["pairs"]:
            panels.append((_draw_differences, group, 1.3 * len(group["pairs"])))
    row_counts = [row_count for *_, row_count in panels]
    with rc_context(STYLE):
        figure = Figure(
            (WIDTH_INCHES, MARGIN_INCHES * len(panels) + ROW_INCHES * sum(row_counts)), layout="constrained"
        )
        all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=row_counts)[:, 0]
        for (draw, group, _), axes in zip(panels, all_axes):
            draw(axes, group)
        image = render_plot(figure)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
    return image


def _format_label(name: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Shorten in the middle, since variants of a model differ at the end of their names."""
    text = "".join(character if character.isprintable() else "?" for character in name)
    return text if len(text) <= max_length else f"{text[: max_length // 3]}…{text[max_length // 3 + 1 - max_length :]}"


def _get_model_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": MARKERS[index % len(MARKERS)], "linestyle": ""}


def _draw_estimates(axes: Axes, rows: Any, values: Sequence[Any], intervals: Sequence[Any], **style: Any) -> None:
    bounds = np.array([interval or (None, None) for interval in intervals], float)
    axes.hlines(rows, *bounds.T, color=style["color"], linewidth=1.2)
    axes.plot(np.array(values, float), rows, **style)


def _label_axes(axes: Axes, group: Result, names: Sequence[str], x_label: str, **tick_style: Any) -> None:
    axes.set_yticks(range(len(names)), names, **tick_style)
    axes.set(xlabel=x_label.format(get_metric_titles(group)[group["score"]]), ylim=(len(names) - 0.4, -0.6))


def _draw_scores(axes: Axes, group: Result) -> None:
    key, runs, has_seeds = group["score"], list_rows(group), False
    for row, run in enumerate(runs):
        style = _get_model_style(row) | ({} if row < len(group["runs"]) else {"color": "gray"})
        _draw_estimates(axes, [row], [run["scores"][key]], [run["intervals"].get(key)], **style)
        if len(seeds := run.get("by_seed", ())) > 1:
            has_seeds, values = True, np.array([seed["scores"][key] for seed in seeds], float)
            axes.plot(values, [row] * len(seeds), "|", color="black", markersize=11, markeredgewidth=0.7)
    axes.set_title(_format_label(group["title"], 60), loc="left")
    x_label = "{}, with 95% intervals" + "; a tick for each seed" * has_seeds
    _label_axes(axes, group, [_format_label(run["name"]) for run in runs], x_label)


def _draw_classes(axes: Axes, group: Result) -> None:
    runs, names = group["runs"], group["classes"]
    for index, run in enumerate(runs):
        rows = np.arange(len(names)) + 0.7 * ((index + 0.5) / len(runs) - 0.5)
        scores, intervals = ([run["by_class"][name][key] for name in names] for key in ("score", "interval"))
        _draw_estimates(axes, rows, scores, intervals, **_get_model_style(index), markersize=3.5)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f5f8", zorder=0)
    _label_axes(axes, group, list(map(_format_label, names)), "{} of each class; markers as above")


def _draw_differences(axes: Axes, group: Result) -> None:
    key, pairs = group["score"], group["pairs"]
    values, intervals = ([pair[part][key] for pair in pairs] for part in ("differences", "intervals"))
    _draw_estimates(axes, range(len(pairs)), values, intervals, color="black", marker="o", linestyle="")
    axes.axvline(0, color="black", linewidth=0.8)
    names = [f"{_format_label(pair['first'])}\nminus {_format_label(pair['second'])}" for pair in pairs]
    _label_axes(axes, group, names, "Difference in {}, with 95% intervals", fontsize=8)
