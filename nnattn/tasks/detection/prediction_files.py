"""Reading the detections to score: a directory of JSON files or nnDetection's pickles, or a detections.csv."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.box_tables import UNNAMED_CLASS, VOXEL_CORNERS, find_class_columns, find_row_cases, read_classes
from nnattn_core.data.class_matching import drop_background_class, is_unnamed
from nnattn_core.data.names import CaseIndex, normalize_name
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import read_json
from nnattn_core.io.detections import (
    SCORE_COLUMNS,
    TABLE_COLUMNS,
    Prediction,
    contains_detections,
    is_prediction,
    list_json_files,
    list_pickle_files,
    read_pickled_prediction,
    read_prediction,
)
from nnattn_core.io.scan_files import list_images
from nnattn_core.io.tables import Row, read_table
from nnattn_core.io.unused import report_unused, report_unused_columns


def read_predictions(path: Path) -> dict[str, Prediction]:
    predictions = _read_directory(path) if path.is_dir() else _read_table(path)
    if not predictions:
        remedy = "pass the --out directory of `nnattn predict`, or a directory of nnDetection's predictions"
        raise InputError(path, "holds no <case>.json with 'detections', no <case>_boxes.pkl and no label map", remedy)
    return predictions


def get_predicted_rule(path: Path, predictions: Iterable[Prediction]) -> tuple[ObjectRule | None, dict[int, str]]:
    """Return the rule of the run, if its files state one, and the classes that occur in them."""
    rule, classes = None, dict[int, str]()
    for prediction in predictions:
        if prediction.rule and prediction.rule != (rule := rule or prediction.rule):
            raise InputError(
                path, "mixes predictions of runs with different classes", "give each run its own directory"
            )
        for class_id, name in prediction.labels.items():
            known_name = rule.declared.get(class_id) if rule else classes.get(class_id, name)
            is_other = normalize_name(name) != normalize_name(known_name or "") and not is_unnamed(class_id, name)
            if known_name is None or (is_other and (rule or not is_unnamed(class_id, known_name))):
                cause = f"gives class_id {class_id} the label '{name}' in {prediction.case}, but "
                cause += f"'{known_name}' elsewhere" if known_name else "the run has no such class"
                raise InputError(path, cause, "give each class_id one label, or predict the case again")
            classes[class_id] = known_name if is_unnamed(class_id, name) else name
    return rule and drop_background_class(rule), dict(sorted(classes.items()))


def _read_directory(directory: Path) -> dict[str, Prediction]:
    """An unparsable JSON file is only reported: if it is a reference case's, that case raises an error later."""
    predictions, problems = {}, Problems()
    for case, path in list_json_files(directory).items():
        try:
            content = read_json(path)
        except InputError as error:
            report_unused(directory, "file(s)", [path.name], error.problems[0].cause)
            continue
        with problems.collect_errors():
            if is_prediction(content):
                predictions[case] = read_prediction(path)
            else:
                report_unused(directory, "file(s)", [path.name], "it has no 'detections'")
    for case, path in list_pickle_files(directory).items():
        with problems.collect_errors():
            if case not in predictions:
                predictions[case] = read_pickled_prediction(path)
    problems.raise_any()
    report_unused(directory, "image(s)", [path.name for path in list_images(directory)], "the detections are scored")
    return predictions


def _read_table(path: Path) -> dict[str, Prediction]:
    """Score only the table's rows, so that it may be filtered. Adjacent JSON files supply the grids and the rule."""
    header, rows = read_table(path)
    if missing := [column for column in VOXEL_CORNERS if column not in header]:
        remedy = "give the detections.csv of `nnattn predict`; score a table of points with --convention luna16"
        raise InputError(path, f"lacks the column(s) {format_truncated_list(missing, 6)}", remedy)
    # Other tools' JSON files beside the table may come from another model.
    sources = _read_directory(path.parent) if contains_detections(path.parent) else {}
    sources = {case: prediction for case, prediction in sources.items() if prediction.rule}
    rule = get_predicted_rule(path.parent, sources.values())[0]
    score_column = next(column for column in SCORE_COLUMNS if column in header)
    columns = find_class_columns(path, header, rows)
    classes, class_ids = read_classes(path, columns, rows, rule.declared if rule else {}, UNNAMED_CLASS)
    report_unused_columns(path, rows, {*TABLE_COLUMNS, *columns.names, score_column})
    case_by_cell = find_row_cases(rows, CaseIndex(sources))
    rows_by_case, repeated_lines = defaultdict[str, dict[tuple[float, ...], Row]](dict), []
    for row, class_id in zip(rows, class_ids):
        entry = (*map(row.parse_number, (*VOXEL_CORNERS, score_column)), class_id)
        if (box.get_sizes(np.array(entry[:6])) < 0).any():
            raise InputError(row.location, "has a maximum below its minimum", "swap the two")
        if rows_by_case[case_by_cell[row.cells["case"]]].setdefault(entry, row) is not row:
            repeated_lines.append(row.line)
    report_unused(path, "row(s)", repeated_lines, "each repeats an earlier detection")
    predictions = {}
    for case in sorted({*sources, *rows_by_case}):
        table, case_rows = np.array(list(rows_by_case[case])).reshape(-1, 8), list(rows_by_case[case].values())
        detections = Detections(table[:, :6], table[:, 7].astype(int), table[:, 6])
        source = sources.get(case, Prediction(case, detections, {}, None, rule))
        accepted = detection_ids = None
        if "accepted" in header:
            accepted = _read_column(case_rows, "accepted", bool, source.accepted is not None)
        if "detection_id" in header and source.mask_path:
            detection_ids = _read_column(case_rows, "detection_id", int, is_required=True)
        predictions[case] = replace(
            source,
            detections=detections,
            labels=classes,
            has_class_indices=False,
            accepted=accepted,
            detection_ids=detection_ids,
            mask_path=None if detection_ids is None else source.mask_path,
        )
    return predictions


def _read_column(rows: list[Row], column: str, cell_type: type, is_required: bool) -> np.ndarray | None:
    """Return the cells of one case's `rows`, or None if all are empty and the column is not required."""
    if not is_required and not any(row.cells[column] for row in rows):
        return None
    adapter, values = TypeAdapter[Any](cell_type), []
    for row in rows:
        try:
            values.append(adapter.validate_python(row.cells[column]))
        except ValidationError as error:
            remedy = f"write {'true or false' if cell_type is bool else 'an integer'}, or remove the column"
            raise InputError(row.location, f"{column} is '{row.cells[column]}'", remedy) from error
    return np.array(values, cell_type)
