"""The one writer of `compare` and `benchmark`: terminal text, JSON, CSV, HTML, LaTeX and PDF."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnattn.engine.evaluation import Panel
from nnattn.experiments import legacy, tables
from nnattn.experiments.figures import write_figure
from nnattn.experiments.latex import format_latex
from nnattn.experiments.tables import Record, Result
from nnattn.report.pages import write_page
from nnattn.report.summaries import format_table
from nnattn_core import __version__
from nnattn_core.files import write_json, write_text
from nnattn_core.io.tables import write_table
from nnattn_core.outputs import OutputDirectory


class ReportFiles(NamedTuple):
    json: str
    html: str
    tex: str
    pdf: str
    scores: str
    pairs: str
    seeds: str
    cases: str

    @staticmethod
    def from_stem(stem: str, scores: str, pairs: str) -> "ReportFiles":
        """`<stem>.csv` has the scores of a benchmark, but the pairs of a comparison."""
        endings = ".json", ".html", ".tex", ".pdf", f"{scores}.csv", f"{pairs}.csv", "_seeds.csv", "_cases.csv"
        return ReportFiles(*(stem + ending for ending in endings))


COMPARISON_FILES = ReportFiles.from_stem("comparison", scores="_scores", pairs="")
BENCHMARK_FILES = ReportFiles.from_stem("benchmark", scores="", pairs="_pairs")


def format_comparison(result: Result) -> str:
    return "\n".join(
        [f"{tables.describe_cases(result)} (95% intervals)", _format_group(result), "", *result["notes"]]
    ).rstrip()


def format_benchmark(result: Result) -> str:
    parts = (f"{group['title']}: {tables.describe_cases(group)}\n{_format_group(group)}" for group in result["groups"])
    return "\n\n".join([*parts, "\n".join([result["budget"], *result["notes"]])])


def _format_group(group: Result) -> str:
    table = tables.build_score_table(group, {key: key for key in tables.get_metric_titles(group, 1)})
    verdicts = "\n".join(pair["verdict"] for pair in group["pairs"])
    return f"{format_table([['', *table.header[1:]], *table.rows])}\n\n{verdicts}".rstrip()


def write_comparison(out: Path, result: Result, examples: Mapping[str, list[Panel]]) -> None:
    group = {"title": f"{result['dataset']}, {result['job']}", **result}
    _write_report(
        OutputDirectory(out), COMPARISON_FILES, f"Comparison on {result['dataset']}", result, [group], examples
    )


def write_benchmark(out: Path, result: Result) -> None:
    output = OutputDirectory(out)
    if output.is_legacy:
        output.create()
        output.adopt_files(legacy.list_unedited_files(out))
    title = ": ".join(filter(None, ("Benchmark", result["recipe"])))
    _write_report(output, BENCHMARK_FILES, title, result, result["groups"], None)


def _write_report(
    output: OutputDirectory,
    files: ReportFiles,
    title: str,
    result: Result,
    groups: Sequence[Result],
    examples: Mapping[str, list[Panel]] | None,
) -> None:
    budget = result.get("budget")
    notes = list(filter(None, (budget, *result["notes"])))
    with output.stage_files() as staging:
        write_json(staging / files.json, {"nnattn": __version__, **result})
        _write_records(staging / files.scores, tables.iterate_score_records(groups, budget))
        _write_records(staging / files.pairs, tables.iterate_pair_records(groups), ["first", "second"])
        _write_records(staging / files.seeds, tables.iterate_seed_records(groups))
        _write_records(staging / files.cases, tables.iterate_case_records(groups))
        write_text(staging / files.tex, format_latex(groups, notes, files.pdf))
        context = {"title": title, "groups": groups, "notes": notes, "examples": examples, "version": __version__}
        figure, template = write_figure(staging / files.pdf, groups), Path(__file__).with_name("report.html")
        write_page(staging / files.html, template, figure=figure, tables=tables, **context)


def _write_records(path: Path, records: Iterable[Record], empty_header: Sequence[str] = ()) -> None:
    """The columns are those of all records, since groups have different classes."""
    rows = list(records)
    header = list(dict.fromkeys(column for row in rows for column in row)) or empty_header
    write_table(path, header, ([row.get(column) for column in header] for row in rows))
