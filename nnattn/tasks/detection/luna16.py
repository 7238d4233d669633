"""`nnattn evaluate --convention luna16`. All coordinates are LPS millimetres, so no scan is read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from nnattn.engine.evaluation import (
    FALSE_NEGATIVE,
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    Match,
    ScoredCases,
    require_predictions,
)
from nnattn.report.summaries import format_estimate, format_table
from nnattn_core import boxes as box
from nnattn_core.data.box_tables import LUNA16_COLUMNS, find_row_cases
from nnattn_core.data.names import CaseIndex
from nnattn_core.data.patient_tables import is_patient_column
from nnattn_core.data.patients import read_evaluation_patients
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import read_json, read_text
from nnattn_core.io.detections import (
    TABLE_COLUMNS,
    Prediction,
    Triple,
    is_prediction,
    list_json_files,
    list_pickle_files,
    read_pickled_prediction,
    read_prediction,
)
from nnattn_core.io.tables import normalize_column_name, read_table
from nnattn_core.io.unused import report_unused, report_unused_columns
from nnattn_core.metrics.luna16 import MAX_MARKS, MarkMatches, match_marks, summarise_luna16
from nnattn_core.metrics.statistics import to_json_number
from nnattn_core.progress import print_status

# The columns of a challenge submission, and those of detections.csv.
MARK_COLUMNS = ((*LUNA16_COLUMNS[:3], "probability"), ("center_x_mm", "center_y_mm", "center_z_mm", "score"))
# The locations of the tables of evaluationScript.zip, depending on how it was extracted.
AUXILIARY_DIRECTORIES = (
    ".",
    "annotations",
    "evaluationScript/annotations",
    "evaluationScript/evaluationScript/annotations",
)
NO_POINTS = np.zeros((0, 4))


class Luna16Settings(BaseModel, extra="forbid"):
    """`excluded` and `scans` override the paths of annotations_excluded.csv and seriesuids.csv."""

    excluded: Path | None = None
    scans: Path | None = None
    max_marks: PositiveInt = MAX_MARKS
    patient_pattern: str | None = None


class _Mark(BaseModel):
    score: FiniteFloat
    center_mm: Triple


class _Marks(BaseModel):
    frame: Literal["LPS"] = "LPS"
    detections: list[_Mark]


def evaluate_luna16(predictions: Path, reference: Path, settings: Luna16Settings) -> ScoredCases:
    table = reference / "annotations.csv" if reference.is_dir() else reference
    scan_list_path = settings.scans or _find_auxiliary_file(table, "seriesuids.csv", "scans")
    cases, problems = _read_case_ids(scan_list_path), Problems()
    with problems.collect_errors():
        nodules = _read_points(table, [LUNA16_COLUMNS], cases, unique=True)
        if not nodules.keys() & set(cases):
            raise InputError(
                table, f"has no nodule in the scans of {scan_list_path}", "give the two files of one data set"
            )
    with problems.collect_errors():
        excluded_path = settings.excluded or _find_auxiliary_file(table, "annotations_excluded.csv", "excluded")
        excluded = _read_points(excluded_path, [LUNA16_COLUMNS], cases)
    with problems.collect_errors():
        marks = _read_directory(predictions) if predictions.is_dir() else _read_points(predictions, MARK_COLUMNS, cases)
        if predictions.is_dir():
            require_predictions(scan_list_path, cases, marks)
        elif marks and not marks.keys() & set(cases):
            raise InputError(
                predictions, f"names none of the scans in {scan_list_path}", "name each scan by its seriesuid"
            )
    problems.raise_any()
    if unlisted := sorted(marks.keys() - set(cases)):
        print_status(f"Not scored, since {scan_list_path.name} does not list them: {format_truncated_list(unlisted)}")
    if unmarked := [case for case in cases if case not in marks]:
        print_status(
            f"{len(unmarked)} of {len(cases)} scans have no row in {predictions.name}, and count as having no mark."
        )
    patients = read_evaluation_patients(
        predictions, table.parent, cases, settings.patient_pattern, tables=[table, scan_list_path]
    )
    matches = {
        case: match_marks(
            marks.get(case, NO_POINTS), nodules.get(case, NO_POINTS), excluded.get(case, NO_POINTS), settings.max_marks
        )
        for case in cases
    }
    return ScoredCases(
        {case: patients[case] for case in cases},
        lambda subset: summarise_luna16([matches[case] for case in subset], list(subset.values())),
        lambda _: _iterate_matches(matches),
        lambda _: _build_report_figures(matches),
        Path(__file__).with_name("luna16.html"),
    )


def _iterate_matches(matches: Mapping[str, MarkMatches]) -> Iterator[Match]:
    for case, scan in matches.items():
        for (*centre, diameter), score in zip(scan.nodules.tolist(), scan.nodule_scores.tolist()):
            outcome = FALSE_NEGATIVE if np.isnan(score) else TRUE_POSITIVE
            yield Match(case, outcome, None, "nodule", to_json_number(score), diameter, None, *centre)
        for *centre, score in scan.false_marks.tolist():
            yield Match(case, FALSE_POSITIVE, None, "nodule", score, None, None, *centre)


def _build_report_figures(matches: Mapping[str, MarkMatches]) -> dict[str, Any]:
    from nnattn.report.calibration import bin_scores, plot_calibration  # these import matplotlib
    from nnattn.tasks.detection.figures import rank_cases

    rows = list(_iterate_matches(matches))
    scored = np.reshape([(row.score, row.outcome == TRUE_POSITIVE) for row in rows if row.score is not None], (-1, 2))
    return {
        "ranking": rank_cases(list(matches), [(row.case, row.outcome) for row in rows]),
        "calibration": plot_calibration(bin_scores(*scored.T), "marks"),
    }


def _find_auxiliary_file(table: Path, name: str, setting: str) -> Path:
    for directory in AUXILIARY_DIRECTORIES:
        if (path := table.parent / directory / name).exists():
            return path
    remedy = f"unpack LUNA16's evaluationScript.zip beside it, or name the file with --set {setting}=FILE"
    raise InputError(table, f"has no {name} beside it", remedy)


def _read_case_ids(path: Path) -> list[str]:
    """The distributed list has no header. A header read as a case id would lower every false-positive rate."""
    names = [re.split(r"[,;\t]", line)[0].strip(' "') for line in read_text(path).splitlines()]
    if "case" in map(normalize_column_name, names):
        names = [row.cells["case"] for row in read_table(path, allow_single_column=True)[1]]
    elif invalid_names := [name for name in names if re.search(r"[^\w.+-]", name)]:
        remedy = "delete that line, or put the header 'seriesuid' just above the scans"
        raise InputError(path, f"has the line '{invalid_names[0]}', which does not look like a scan's id", remedy)
    return list(dict.fromkeys(filter(None, names)))


def _read_points(
    path: Path, column_sets: Sequence[tuple[str, ...]], cases: Collection[str], unique: bool = False
) -> dict[str, np.ndarray]:
    """Return each case's points, from the first of `column_sets` in the table. `unique` drops duplicate rows."""
    header, rows = read_table(path)
    columns = next((column_set for column_set in column_sets if set(column_set) <= set(header)), None)
    if columns is None:
        missing = [column for column in column_sets[0] if column not in header]
        cause = f"lacks the column(s) {format_truncated_list(missing)}"
        raise InputError(path, cause, f"give it the columns seriesuid, {', '.join(column_sets[0])}")
    if frames := {row.cells.get("frame", "").upper() for row in rows} - {"", "LPS"}:
        raise InputError(
            path, f"has the frame {format_truncated_list(sorted(frames))}", "give LPS millimetres, as LUNA16 does"
        )
    derived_columns = TABLE_COLUMNS if columns == MARK_COLUMNS[1] else ()
    report_unused_columns(path, rows, {"case", "frame", *columns, *derived_columns, *filter(is_patient_column, header)})
    case_by_cell, repeated_lines = find_row_cases(rows, CaseIndex(cases)), []
    points: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        case_points, point = points[case_by_cell[row.cells["case"]]], [row.parse_number(column) for column in columns]
        if unique and point in case_points:
            repeated_lines.append(row.line)
        else:
            case_points.append(point)
    report_unused(path, "row(s)", repeated_lines, "each repeats an earlier nodule")
    return {case: np.array(case_points) for case, case_points in points.items()}


def _read_directory(directory: Path) -> dict[str, np.ndarray]:
    marks, problems = {}, Problems()
    for case, path in list_json_files(directory).items():
        with problems.collect_errors():
            if is_prediction(content := read_json(path)):
                marks[case] = _read_centres(path, content)
    for case, path in list_pickle_files(directory).items():
        with problems.collect_errors():
            if case not in marks:
                marks[case] = _compute_box_centres(path, read_pickled_prediction(path))
    problems.raise_any()
    return marks


def _read_centres(path: Path, content: dict[str, Any]) -> np.ndarray:
    try:
        detections = _Marks.model_validate(content).detections
    except ValidationError:
        return _compute_box_centres(path, read_prediction(path))
    return np.array([[*mark.center_mm, mark.score] for mark in detections]).reshape(-1, 4)


def _compute_box_centres(path: Path, prediction: Prediction) -> np.ndarray:
    if prediction.grid is None:
        raise InputError(path, "states no positions in LPS millimetres", "give each detection its center_mm in LPS")
    detections = prediction.detections
    return np.column_stack([prediction.grid.to_world(box.get_centres(detections.boxes)), detections.scores])


def format_luna16_scores(scores: Mapping[str, Any]) -> list[str]:
    intervals, counts = scores["intervals"], scores["marks"]
    rows = [
        ("False positives per scan", "Sensitivity"),
        *((rate, format_estimate(value, intervals[rate])) for rate, value in scores["sensitivity"].items()),
        ("Mean (FROC)", format_estimate(scores["froc"], intervals["froc"])),
    ]
    uncounted = "{repeated} repeated, {ignored} on excluded findings, {over_cap} over max_marks".format(**counts)
    return [
        f"{scores['cases']} cases, {scores['objects']} nodules, LUNA16's rules (95% intervals)",
        format_table(rows, left_columns=(1,)),
        "",
        f"  {counts['found']} nodules found, {counts['false_positives']} false positives",
        f"  Marks not counted: {uncounted}",
    ]
