"""Pairing the detections of `evaluate` with the objects of a reference of masks or boxes, under the same class ids."""

from dataclasses import replace
from pathlib import Path

from nnattn.engine.evaluation import (
    report_missing_description,
    report_unlabelled_cases,
    require_predictions,
)
from nnattn.tasks.detection.prediction_files import get_predicted_rule, read_predictions
from nnattn.tasks.detection.scoring import (
    CaseResult,
    build_case_result,
    report_missing_masks,
    score_masks,
)
from nnattn.tasks.hosts import select_fold_cases
from nnattn.tasks.hosts.nndetection import open_training_directory
from nnattn_core.boxes import Detections
from nnattn_core.data.box_tables import UNNAMED_CLASS, BoxTable, convert_table_boxes, read_box_table
from nnattn_core.data.class_matching import build_mismatch_error, is_unnamed, match_classes, select_matched_classes
from nnattn_core.data.dataset_files import read_mask_classes
from nnattn_core.data.label_maps import require_consistent_segment_names
from nnattn_core.data.layouts import LabelSettings, find_box_table
from nnattn_core.data.names import match_label_names
from nnattn_core.data.objects import ObjectRule, extract_objects
from nnattn_core.data.references import Reference, locate_reference
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.geometry import Grid, is_same_volume, transform_boxes
from nnattn_core.io.detections import Prediction
from nnattn_core.io.images import read_grid, read_mask
from nnattn_core.io.sources import Scan
from nnattn_core.io.unused import report_unused
from nnattn_core.progress import map_cases, print_status

# Each case's detections and objects on one grid, and the rule whose class ids both use.
type PairedCases = tuple[dict[str, CaseResult], ObjectRule]


def pair_cases(
    path: Path, reference_path: Path, settings: LabelSettings, nndetection: bool = False
) -> tuple[dict[str, CaseResult], ObjectRule, list[str]]:
    """Return the `PairedCases` of the predictions at `path`, sorted by case, and each case's patient."""
    predictions = read_predictions(path)
    if not nndetection and (directory := open_training_directory(path)):
        predictions = {case: directory.correct_boxes(prediction) for case, prediction in predictions.items()}
    run_rule, predicted_classes = get_predicted_rule(path, predictions.values())
    predicted_rule = run_rule or ObjectRule(predicted_classes)
    reference = locate_reference(reference_path, predictions, predicted_rule, settings, is_run=bool(run_rule))
    load_reference = _load_mask_reference if reference.masks else _load_table_reference
    results, rule = load_reference(path, predictions, reference, settings)
    scans = reference.match_scans(results)
    results = {case: replace(results[case], scan=scans.get(case)) for case in sorted(results)}
    patients = reference.read_patients(path, list(results), settings.patient_pattern, rule)
    if reference.masks:
        report_missing_masks(results)
    unflagged = [case for case, result in results.items() if result.accepted is None and len(result.detections)]
    if unflagged and any(result.accepted is not None for result in results.values()):
        names = format_truncated_list(unflagged)
        print_status(f"at_threshold is not scored, since {len(unflagged)} case(s) have no 'accepted' flags: {names}")
    return results, rule, patients


def _load_mask_reference(
    path: Path, predictions: dict[str, Prediction], reference: Reference, settings: LabelSettings
) -> PairedCases:
    if settings.frame:
        raise InputError("--set frame", f"is for a table of boxes, and {reference.path} holds masks", "leave it out")
    masks = {case: reference.masks[case] for case in select_fold_cases(path, reference.masks, reference.root)}
    reference = replace(reference, masks=masks)
    predictions = _fill_missing_predictions(path, reference, list(masks), predictions)
    report_unlabelled_cases(masks, predictions)
    run_rule, predicted_classes = get_predicted_rule(path, predictions.values())
    if run_rule and not reference.rule:
        report_missing_description(reference.path)
    expected = reference.rule or run_rule or _infer_rule(reference, predictions, predicted_classes)
    rule, class_maps = _map_classes(path, predictions, reference, expected, settings)
    problems, cases = Problems(), {}

    def load_case(case: str) -> None:
        with problems.collect_errors():
            require_consistent_segment_names(masks[case], rule)
            mask, grid = read_mask(masks[case], predictions[case].grid)
            objects = extract_objects(mask, masks[case], rule, outlines=False, grid=grid)
            result = replace(
                build_case_result(predictions[case], objects, class_maps[case]),
                unknown_classes=reference.unknown_classes.get(case, ()),
                grid=grid,
                label_map=masks[case],
            )
            cases[case] = score_masks(result, rule, mask)

    map_cases("Reading labels", load_case, list(masks))
    problems.raise_any()
    return cases, rule


def _infer_rule(reference: Reference, predictions: dict[str, Prediction], predicted: dict[int, str]) -> ObjectRule:
    """Return the classes of masks and predictions that have no description."""
    present = map_cases("Reading labels", read_mask_classes, list(reference.masks.values()))
    class_ids = {label for labels in present for label in labels}
    if indices := [p.detections.classes.max(initial=0) for p in predictions.values() if p.has_class_indices]:
        # These masks may lack a class. As nnDetection converts them, instances count from 0 and labels from 1.
        first = int(reference.is_semantic)
        class_ids = set(range(first, max(*class_ids, first, first + max(indices)) + 1))
    elif reference.is_semantic and 0 in predicted:
        class_ids = {label - 1 for label in class_ids}
    if class_ids and predicted and not class_ids & predicted.keys():
        raise build_mismatch_error(reference.path, predicted, dict.fromkeys(sorted(class_ids), ""))
    return ObjectRule({label: str(label) for label in class_ids} | predicted or {1: "1"})


def _load_table_reference(
    path: Path, predictions: dict[str, Prediction], reference: Reference, settings: LabelSettings
) -> PairedCases:
    """A predicted case that the table does not list has no objects, as in LUNA16."""
    if settings.one_box_per_label:
        raise InputError("--set one_box_per_label", f"is for masks, and {reference.path} is a table", "leave it out")
    scans = reference.match_scans(predictions)
    declared = reference.rule.declared if reference.rule else None
    table = read_box_table(reference.path, settings.frame, {*predictions, *reference.scans}, declared)
    case_ids = match_label_names(table.boxes, predictions)
    table = replace(table, boxes={case_ids[name]: rows for name, rows in table.boxes.items()})
    # A data set's own table covers its scans without a row too. Another table may be about a part of them.
    covers_scans = reference.path == find_box_table(reference.path.parent) and table.boxes.keys() <= scans.keys()
    covered_ids = sorted({*table.boxes, *(scans if covers_scans else ())})
    predictions = _fill_missing_predictions(
        path, reference, select_fold_cases(path, covered_ids, reference.root), predictions
    )
    unused_ids = sorted(scans.keys() - predictions.keys() - set(covered_ids))
    report_unused(reference.root, "scan(s)", unused_ids, "no row and no prediction")
    if unlisted := sorted(predictions.keys() - table.boxes.keys() - scans.keys()):
        names = format_truncated_list(unlisted)
        print_status(f"{len(unlisted)} case(s) count as having no object, since {reference.path} has no row: {names}")
    expected = reference.rule
    if expected is None:
        table, expected = _adopt_predicted_classes(path, predictions, table, reference.path, settings)
    rule, class_maps = _map_classes(path, predictions, reference, expected, settings)
    problems, cases = Problems(), {}
    for case, prediction in predictions.items():
        with problems.collect_errors():
            rows, grid, aligned = table.boxes.get(case, []), prediction.grid, prediction
            # Voxel coordinates refer to the reference's own file, which may be stored in another orientation.
            if case in scans and (grid is None or any(row.frame == "voxel" for row in rows)):
                grid = read_grid(scans[case])
                aligned = replace(prediction, detections=align_detections(prediction, grid, scans[case]))
            if grid is None and any(row.frame != "voxel" for row in rows):
                cause = f"is in millimetres, and the prediction for {case} does not state its scan's grid"
                raise InputError(reference.path, cause, "put the scans in a directory 'images' beside the table")
            result = build_case_result(aligned, convert_table_boxes(rows, grid, rule), class_maps[case])
            cases[case] = replace(result, grid=grid)
    problems.raise_any()
    return cases, rule


def _adopt_predicted_classes(
    path: Path, predictions: dict[str, Prediction], table: BoxTable, table_path: Path, settings: LabelSettings
) -> tuple[BoxTable, ObjectRule]:
    """Return a table without a description in the predictions' class ids. It need not have rows of every class."""
    run_rule, predicted = get_predicted_rule(path, predictions.values())
    predicted, columns = run_rule.declared if run_rule else predicted, table.class_columns
    if not predicted:
        return table, ObjectRule(table.classes or {1: UNNAMED_CLASS})
    if columns.names:
        names = table.classes if columns.name_column else dict.fromkeys(table.classes, "")
        class_ids = {r: p for p, r in match_classes(table_path, predicted, names).items()}
        # The ids of a table with only names are alphabetical, so they are unrelated to a model's unnamed ids.
        is_paired_by_id = any(is_unnamed(p, predicted[p]) and not is_unnamed(r, names[r]) for r, p in class_ids.items())
        if is_paired_by_id and not columns.id_column and max(len(names), len(predicted)) > 1:
            listing = format_truncated_list(list(names.values()))
            cause = f"names its classes ({listing}), and the predictions have only class ids"
            raise InputError(table_path, cause, "add a 'class_id' column with the predictions' numbers")
    elif len(trained := (run_rule or ObjectRule(predicted)).select_classes(settings.labels, None).classes) == 1:
        class_ids = dict(zip(table.classes, trained))
    else:
        raise InputError(table_path, f"has no 'label' column, but there are {len(trained)} classes", "add the column")
    # Another tool's files show only the classes that it detected, so the table may have more.
    unpaired = [class_id for class_id in table.classes if class_id not in class_ids]
    if unpaired and not settings.labels and (run_rule or predicted.keys() - set(class_ids.values())):
        raise build_mismatch_error(table_path, predicted, table.classes)
    next_id = max(*predicted, *table.classes, 0) + 1
    class_ids |= {n: next_id + index if n in predicted else n for index, n in enumerate(unpaired)}
    names = {class_ids[n]: name for n, name in table.classes.items() if not is_unnamed(n, name) and columns.names}
    classes = {n: str(n) for n in class_ids.values()} | names
    classes |= {n: name for n, name in predicted.items() if n not in names or not is_unnamed(n, name)}
    boxes = {
        case: [replace(row, class_id=class_ids[row.class_id]) for row in rows] for case, rows in table.boxes.items()
    }
    return replace(table, boxes=boxes), ObjectRule(classes)


def _fill_missing_predictions(
    path: Path, reference: Reference, cases: list[str], predictions: dict[str, Prediction]
) -> dict[str, Prediction]:
    """A table of detections without adjacent JSON files cannot list a scan that has no detection."""
    if path.is_dir() or any(prediction.grid for prediction in predictions.values()):
        require_predictions(reference.path, cases, predictions)
    elif missing := sorted(set(cases) - predictions.keys()):
        if len(missing) == len(set(cases)):
            raise InputError(path, f"names none of the cases of {reference.path}", "give the reference of these scans")
        names = format_truncated_list(missing)
        print_status(f"{len(missing)} case(s) count as having no detection, since {path} has no row: {names}")
        return predictions | {case: Prediction(case, Detections.concatenate([]), {}, None, None) for case in missing}
    return predictions


def _map_classes(
    path: Path, predictions: dict[str, Prediction], reference: Reference, expected: ObjectRule, settings: LabelSettings
) -> tuple[ObjectRule, dict[str, dict[int, int]]]:
    """Return the rule to score by, and for each case the rule's id of each predicted class that is scored."""
    run_rule, predicted = get_predicted_rule(path, predictions.values())
    predicted = run_rule.declared if run_rule else predicted
    if reference.rule:
        pairs = match_classes(reference.source, predicted, expected.declared, reference.is_semantic)
    else:
        pairs = {class_id: class_id for class_id in predicted}
    if run_rule:
        rule = select_matched_classes(reference.source, run_rule, expected, pairs, settings.labels)
        rule = replace(rule, one_box_per_label=run_rule.one_box_per_label).select_classes(
            None, settings.one_box_per_label
        )
    elif predicted.keys() - pairs.keys() and not settings.labels:
        raise build_mismatch_error(reference.source, predicted, expected.declared)
    else:
        rule = expected.select_classes(settings.labels, settings.one_box_per_label)
    indices = {
        n for p in predictions.values() if p.has_class_indices and not p.rule for n in p.detections.classes.tolist()
    }
    # nnDetection predicts the classes of its instances, or else their indices.
    has_class_ids = bool(reference.masks) and not reference.is_semantic and indices <= expected.declared.keys()
    id_by_index = {n: n for n in indices} if has_class_ids else dict(enumerate(expected.declared))
    directory = open_training_directory(path) if indices else None
    if directory and (pairs_by_name := directory.match_classes(reference.source, rule)):
        id_by_index = pairs_by_name
    elif unknown := indices - id_by_index.keys():
        cause = f"uses class {max(unknown)}, counted from 0, but the reference has {len(expected.declared)} class(es)"
        raise InputError(path, cause, "give the labelsTr or labelsTs of the task trained on")

    def get_class_map(prediction: Prediction) -> dict[int, int]:
        class_ids = pairs
        if prediction.has_class_indices:
            class_ids = (
                {index: pairs.get(n, -1) for index, n in enumerate(prediction.rule.declared)}
                if prediction.rule
                else id_by_index
            )
        return {predicted_id: class_id for predicted_id, class_id in class_ids.items() if class_id in rule.classes}

    return rule, {case: get_class_map(prediction) for case, prediction in predictions.items()}


def align_detections(prediction: Prediction, grid: Grid, path: Scan) -> Detections:
    """Return the detections in the voxels of `grid`, which is that of the reference's file `path`."""
    detections = prediction.detections
    if prediction.grid is None or prediction.grid.is_equivalent(grid):
        return detections
    if not is_same_volume(prediction.grid, grid):
        cause = f"is on another grid than the scan predicted as {prediction.case}"
        cause += f"\n    this:  {grid}\n    other: {prediction.grid}"
        raise InputError(path, cause, "predict on the reference's own scans, or correct the header")
    return replace(detections, boxes=transform_boxes(detections.boxes, prediction.grid, grid).round(3))
