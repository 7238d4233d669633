"""The tables of a comparison or a benchmark: formatted for readers, and with every number for CSV."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from nnattn.engine.evaluation import ATTENTION_TITLES
from nnattn.engine.task import Task
from nnattn.report.summaries import format_duration, format_score
from nnattn.tasks import list_tasks

COST_TITLES = ["Parameters", "Steps", "Time a fold", "Training cases"]
RUN_COLUMNS = ("cases", "patients", "parameters", "steps", "seconds_per_fold", "training_cases", "budget")
TEST_COLUMNS = ("wins", "ties", "losses", "p", "p_holm", "better", "verdict", "p_patients", "p_seeds")

type Result = Mapping[str, Any]
type Record = dict[str, Any]


class Cell(NamedTuple):
    """`interval` is shown in smaller type, or on a second line."""

    text: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.interval}".rstrip()


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


def get_group_task(group: Result) -> Task:
    return {task.name: task for task in list_tasks()}[group["job"]]


def get_metric_titles(group: Result, count: int | None = None) -> dict[str, str]:
    """Return the task's first `count` metrics, and the optional ones that any run has."""
    evaluator = get_group_task(group).get_evaluator()
    titles = evaluator.get_metric_titles({key for run in group["runs"] for key in run["scores"]})
    omitted = [] if count is None else list(evaluator.metric_titles)[count:]
    return {key: title for key, title in titles.items() if key not in omitted}


def list_rows(group: Result) -> list[Result]:
    return [*group["runs"], *group.get("published", [])]


def describe_cases(group: Result) -> str:
    cases, patients = (f"{group[noun + 's']} {noun}{'s' * (group[noun + 's'] != 1)}" for noun in ("case", "patient"))
    return f"{cases} of {patients}" + (f", held out in fold {', '.join(group['folds'])}" if group["folds"] else "")


def _format_cell(value: float | None, sd: float | None, interval: Sequence[float] | None, spec: str = ".3f") -> Cell:
    bounds = f"({interval[0]:{spec}} to {interval[1]:{spec}})" if interval and value is not None else ""
    return Cell(format_score(value, spec) + ("" if sd is None else f" ± {sd:{spec}}"), bounds)


def build_score_table(group: Result, titles: Mapping[str, str]) -> Table:
    """A published result has one metric and no cost, and another tool's run may lack some costs."""
    rows, formats = [], ("{:,}".format, "{:,}".format, format_duration, "{:,.0f}".format)
    for run in list_rows(group):
        scores, sds = run["scores"], run.get("sd", {})
        metrics = [
            _format_cell(scores[key], sds.get(key), run["intervals"].get(key)) if key in scores else Cell("")
            for key in titles
        ]
        costs = [Cell("" if run.get(key) is None else show(run[key])) for key, show in zip(RUN_COLUMNS[2:], formats)]
        rows.append([Cell(run["name"]), *metrics, Cell(str(len(run.get("seeds", ())) or "")), *costs])
    return Table(["Model", *titles.values(), "Seeds", *COST_TITLES], rows)


def list_class_metrics(group: Result) -> list[str]:
    return [group["score"], *get_group_task(group).get_comparator().class_metrics]


def _get_class_entry(group: Result, run_or_pair: Result, name: str, metric: str) -> Result:
    entry = run_or_pair["by_class"][name]
    return entry if metric == group["score"] else entry[metric]


def build_class_table(group: Result, metric: str, has_intervals: bool) -> Table:
    """A row for each class, since classes outnumber models."""
    rows = []
    for name in group.get("classes", ()):
        entries = (_get_class_entry(group, run, name, metric) for run in group["runs"])
        cells = (
            _format_cell(item["score"], item["sd"], item["interval"] if has_intervals else None) for item in entries
        )
        rows.append([Cell(name), *cells])
    return Table(["Class", *(run["name"] for run in group["runs"])], rows)


def build_class_difference_table(group: Result, metric: str) -> Table:
    rows = []
    for name in group["classes"]:
        entries = (_get_class_entry(group, pair, name, metric) for pair in group["pairs"])
        rows.append(
            [Cell(name), *(_format_cell(item["difference"], None, item["interval"], "+.4f") for item in entries)]
        )
    return Table(["Class", *map(_get_pair_name, group["pairs"])], rows)


def build_attention_table(group: Result) -> Table:
    rows = [
        [Cell(run["name"]), Cell(gate), *(Cell(f"{statistics[key]:.3g}") for key in ATTENTION_TITLES)]
        for run in group["runs"]
        for gate, statistics in run.get("attention", {}).items()
    ]
    return Table(["Model", "Gate", *ATTENTION_TITLES.values()], rows)


def _get_pair_name(pair: Result) -> str:
    return f"{pair['first']} minus {pair['second']}"


def build_pair_table(group: Result, titles: Mapping[str, str]) -> Table:
    rows = []
    for pair in group["pairs"]:
        differences = [
            _format_cell(pair["differences"][key], None, pair["intervals"][key], "+.4f")
            if key in pair["differences"]
            else Cell("")
            for key in titles
        ]
        tests = f"{pair['wins']}, {pair['ties']}, {pair['losses']}", f"{pair['p']:.2g}", f"{pair['p_holm']:.2g}"
        rows.append([Cell(_get_pair_name(pair)), *differences, *map(Cell, tests), Cell(pair["better"] or "not clear")])
    return Table(["Pair", *titles.values(), "Wins, ties, losses", "p", "Corrected p", "Better"], rows)


def _get_estimate_cells(metric: str, value: Any, interval: Any, class_suffix: str = "") -> Record:
    """A class's name ends its columns, so that no name collides with another's `_low`, or starts a formula."""
    cells = zip(("", "_low", "_high"), (value, *(interval or (None, None))))
    return {f"{metric}{part}{class_suffix}": cell for part, cell in cells}


def _get_metric_cells(values: Result, intervals: Result, keys: Collection[str]) -> Record:
    cells = (_get_estimate_cells(key, values.get(key), intervals.get(key)) for key in keys)
    return {column: cell for part in cells for column, cell in part.items()}


def _list_metric_keys(groups: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in get_metric_titles(group)))


def _get_group_cells(group: Result) -> Record:
    return {"dataset": group["dataset"], "job": group["job"], "scope": group.get("scope", "")}


def iterate_score_records(groups: Sequence[Result], budget: str | None) -> Iterator[Record]:
    keys = _list_metric_keys(groups)
    for group in groups:
        shared = {"cases": group["cases"], "patients": group["patients"], "budget": budget}
        for run in (*({**run, **shared} for run in group["runs"]), *group.get("published", [])):
            record = {"dataset": group["dataset"], "model": run["name"]} | _get_group_cells(group)
            record |= _get_metric_cells(run["scores"], run["intervals"], keys) | {k: run.get(k) for k in RUN_COLUMNS}
            record["seed_count"] = len(run.get("seeds", ())) or None
            record |= {f"{key}_sd": run.get("sd", {}).get(key) for key in keys}
            for metric, name in product(list_class_metrics(group), run.get("by_class", ())):
                entry = _get_class_entry(group, run, name, metric)
                record |= _get_estimate_cells(metric, entry["score"], entry["interval"], f":{name}")
                record[f"{metric}_sd:{name}"] = entry["sd"]
            for gate, statistics in run.get("attention", {}).items():
                record |= {f"{key}:{gate}": value for key, value in statistics.items()}
            yield record


def iterate_pair_records(groups: Sequence[Result]) -> Iterator[Record]:
    keys = _list_metric_keys(groups)
    for group in groups:
        for pair in group["pairs"]:
            record = {"first": pair["first"], "second": pair["second"]}
            record |= _get_metric_cells(pair["differences"], pair["intervals"], keys)
            record |= {key: pair.get(key) for key in TEST_COLUMNS} | _get_group_cells(group)
            for metric, name in product(list_class_metrics(group), pair.get("by_class", ())):
                entry = _get_class_entry(group, pair, name, metric)
                record |= _get_estimate_cells(metric, entry["difference"], entry["interval"], f":{name}")
            yield record


def iterate_seed_records(groups: Sequence[Result]) -> Iterator[Record]:
    keys = _list_metric_keys(groups)
    for group in groups:
        entries = {entry["run"]: (run["name"], entry) for run in group["runs"] for entry in run.get("by_seed", ())}
        for model, entry in entries.values():
            record = _get_group_cells(group) | {"model": model, "seed": entry["seed"], "run": entry["run"]}
            record |= {key: entry["scores"].get(key) for key in keys}
            yield record | {f"{group['score']}:{name}": score for name, score in entry["by_class"].items()}


def iterate_case_records(groups: Sequence[Result]) -> Iterator[Record]:
    for group in groups:
        for case, row in group.get("by_case", {}).items():
            for name, score in row["scores"].items():
                yield {"case": case, "patient": row["patient"], "run": name, "score": score} | _get_group_cells(group)
