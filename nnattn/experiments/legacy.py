"""The benchmark files of nnattn 0.2.0, which have no checksums. One is unedited if benchmark.json renders to it again.

Every byte that this module and its templates write must stay as that version wrote it.
"""

import filecmp
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from jinja2 import UndefinedError
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnattn.experiments.latex import ASCII_ESCAPES
from nnattn.experiments.tables import COST_TITLES, RUN_COLUMNS, Result, describe_cases, get_metric_titles, list_rows
from nnattn.report.pages import write_page
from nnattn.report.plots import render_plot
from nnattn.report.summaries import format_duration, format_estimate
from nnattn_core.errors import InputError
from nnattn_core.files import read_json, write_json, write_text
from nnattn_core.io.tables import write_table

FILES = ("benchmark.json", "benchmark.html", "benchmark.csv", "benchmark.tex", "benchmark.pdf")


def list_unedited_files(out: Path) -> list[str]:
    with TemporaryDirectory() as directory, suppress(InputError, LookupError, TypeError, ValueError, UndefinedError):
        _write_files(Path(directory), read_json(out / "benchmark.json"))
        names = filecmp.cmpfiles(out, directory, FILES, shallow=False)[0]
        return names if "benchmark.csv" in names else []
    return []


def _write_files(out: Path, result: Result) -> None:
    groups, tables, csv_rows = result["groups"], [], []
    keys = dict.fromkeys(key for group in groups for key in get_metric_titles(group))
    row_counts = [len(list_rows(group)) for group in groups]
    figure = Figure((8, sum(0.9 + 0.3 * count for count in row_counts)), layout="constrained")
    for group, axes in zip(groups, figure.subplots(len(groups), squeeze=False, height_ratios=row_counts)[:, 0]):
        titles = get_metric_titles(group, 4)
        _draw_scores(axes, group, titles[group["score"]])
        header, rows = (
            ["Model", *titles.values(), *COST_TITLES],
            [_format_cells(run, titles) for run in list_rows(group)],
        )
        tables.append({"title": f"{group['title']}: {describe_cases(group)}", "header": header, "rows": rows})
        shared = {"cases": group["cases"], "patients": group["patients"], "budget": result["budget"]}
        for run in (*(run | shared for run in group["runs"]), *group["published"]):
            scores = (
                cell for key in keys for cell in (run["scores"].get(key), *(run["intervals"].get(key) or [None] * 2))
            )
            csv_rows.append(
                [group["dataset"], run["name"], group["job"], group["scope"], *scores, *map(run.get, RUN_COLUMNS)]
            )
    write_json(out / "benchmark.json", result)
    template = Path(__file__).with_name("legacy_benchmark.html")
    write_page(out / "benchmark.html", template, result=result, figure=render_plot(figure), tables=tables)
    figure.savefig(out / "benchmark.pdf", metadata={"CreationDate": None})
    write_text(out / "benchmark.tex", _format_latex(tables, [result["budget"], *result["notes"]]))
    columns = (key + suffix for key in keys for suffix in ("", "_low", "_high"))
    write_table(out / "benchmark.csv", ["dataset", "model", "job", "scope", *columns, *RUN_COLUMNS], csv_rows)


def _format_cells(run: Result, keys: Collection[str]) -> list[str]:
    scores, costs = run["scores"], [""] * len(COST_TITLES)
    if "parameters" in run:
        duration = format_duration(run["seconds_per_fold"])
        costs = [f"{run['parameters']:,}", f"{run['steps']:,}", duration, f"{run['training_cases']:,.0f}"]
    metrics = (format_estimate(scores[key], run["intervals"].get(key)) if key in scores else "" for key in keys)
    return [run["name"], *metrics, *costs]


def _draw_scores(axes: Axes, group: Result, metric_title: str) -> None:
    runs = list_rows(group)
    for row, run in enumerate(runs):
        value, interval = run["scores"][group["score"]], run["intervals"].get(group["score"])
        if value is not None:
            axes.plot(value, row, "o" if interval else "D", color="C0" if interval else "gray")
        if interval:
            axes.plot(interval, [row, row], color="C0")
    axes.set_yticks(range(len(runs)), [run["name"] for run in runs], parse_math=False)
    axes.set_title(group["title"], loc="left", parse_math=False)
    axes.set(xlabel=f"{metric_title}, with 95% intervals", ylim=(len(runs) - 0.4, -0.6))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(ASCII_ESCAPES))


def _format_latex(tables: Sequence[Result], notes: Sequence[str]) -> str:
    column_count = max(len(table["header"]) for table in tables)
    body: list[str] = []
    for table in tables:
        rows = (" & ".join(map(_escape_latex, cells)) + r" \\" for cells in (table["header"], *table["rows"]))
        title = rf"\multicolumn{{{column_count}}}{{l}}{{\textbf{{{_escape_latex(table['title'])}}}}} \\"
        body += [r"\midrule" if body else r"\toprule", title, *rows]
    caption = _escape_latex(" ".join(["Scores with 95% bootstrap intervals over patients.", *notes]))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        rf"\caption{{{caption}}}",
        rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{l{'r' * (column_count - 1)}}}",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
        r"\begin{figure}",
        r"\centering",
        r"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{benchmark.pdf}",
        r"\caption{The headline scores, with their 95\% intervals.}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"
