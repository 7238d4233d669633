"""Scoring label maps."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnattn.engine.config import parse_settings
from nnattn.engine.evaluation import (
    EvaluationRequest,
    ScoredCases,
    TaskEvaluator,
    report_missing_description,
    report_unlabelled_cases,
    require_predictions,
)
from nnattn.report.summaries import format_metrics, format_score, format_table
from nnattn.tasks.hosts import open_host_fold, select_fold_cases
from nnattn.tasks.segmentation import Tolerance
from nnattn.tasks.segmentation.scoring import CaseFiles, PredictedLabels, score_files
from nnattn_core.data.class_matching import match_classes, select_matched_classes
from nnattn_core.data.dataset_files import find_masks, read_mask_classes
from nnattn_core.data.descriptions import require_consistent_region_order
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.layouts import ClassSettings
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.references import RULE_FILE, Reference, locate_reference, read_directory_rule
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.metrics.segmentation import summarise_segmentation
from nnattn_core.progress import map_cases

METRIC_TITLES = {
    "dice": "Dice",
    "precision": "Precision",
    "recall": "Recall",
    "surface_distance_mm": "Surface distance, mm",
    "surface_dice": "Surface Dice",
}
# The tables of a benchmark that was stored without it must not gain a column.
OPTIONAL_METRIC_TITLES = {"hausdorff_95_mm": "Hausdorff 95%, mm"}
COUNT_KEYS = ("present", "missed", "spurious")


class ScoreSettings(ClassSettings, Tolerance):
    pass


class SegmentationEvaluator(TaskEvaluator):
    metric_titles = METRIC_TITLES
    optional_metric_titles = OPTIONAL_METRIC_TITLES
    report_template = Path(__file__).with_name("report.html")

    def score_predictions(self, request: EvaluationRequest) -> ScoredCases:
        predictions, options = request.predictions, parse_settings(ScoreSettings, request.settings)
        label_maps, description = find_masks(predictions, recursive=False), read_directory_rule(predictions)
        if not description and (fold := open_host_fold(predictions)):
            description = read_directory_rule(fold.path.parent)
        ground_truth = locate_reference(request.reference, label_maps, description[1] if description else None, options)
        if not (masks := ground_truth.masks):
            remedy = "score label maps against a directory such as labelsTr"
            raise InputError(ground_truth.path, "is not a directory of labels", remedy)
        masks = {case: masks[case] for case in select_fold_cases(predictions, masks, ground_truth.root)}
        ground_truth = replace(ground_truth, masks=masks)
        require_predictions(ground_truth.path, masks, label_maps)
        report_unlabelled_cases(masks, label_maps)
        if description and ground_truth.rule:
            rule, labels = match_labels(description[1], ground_truth.rule, ground_truth.source, options.labels)
        else:
            if description:
                report_missing_description(ground_truth.path)
            rule = description[1] if description else ground_truth.rule or _infer_rule(ground_truth, label_maps)
            rule, labels = rule.select_classes(options.labels, None), PredictedLabels(rule)
        labels = replace(labels, on_scan_grid=(predictions / RULE_FILE).exists())
        patients = ground_truth.read_patients(predictions, sorted(masks), options.patient_pattern, rule)
        scans, unknown_classes = ground_truth.match_scans(masks), ground_truth.unknown_classes
        files = {
            case: CaseFiles(label_maps[case], masks[case], unknown_classes.get(case, ()), scans.get(case))
            for case in sorted(masks)
        }
        cases = _score_cases(files, dict(zip(files, patients)), rule, labels, options.tolerance_mm, bool(request.out))
        return cases._replace(scans={case: scans[case] for case in files if case in scans})

    def format_details(self, scores: Mapping[str, Any]) -> list[str]:
        rows = [["", "Dice", "precision", "recall", "distance", "surface", "HD95", *COUNT_KEYS]]
        titles = METRIC_TITLES | OPTIONAL_METRIC_TITLES
        for class_id, row in scores["by_class"].items():
            cells = [*(format_score(row[key]) for key in titles), *(row[key] for key in COUNT_KEYS)]
            rows.append([f"{class_id} {row['label']}", *cells, "" if row["present"] else "not in the means"])
        heading = f"{scores['cases']} cases, surface tolerance {scores['tolerance_mm']:g} mm (95% intervals)"
        return [heading, format_metrics(scores, titles), "", format_table(rows)]


def _score_cases(
    files: dict[str, CaseFiles],
    patients: dict[str, str],
    rule: ObjectRule,
    labels: PredictedLabels,
    tolerance_mm: float,
    has_report: bool,
) -> ScoredCases:
    def summarise_cases(subset: Mapping[str, str]) -> dict[str, Any]:
        selected, classes = {case: by_case[case] for case in subset}, to_label_map_rule(rule).classes
        return summarise_segmentation(selected, classes, list(subset.values()), tolerance_mm)

    if not has_report:
        by_case = score_files(files, rule, tolerance_mm, labels)
        return ScoredCases(patients, summarise_cases)
    from nnattn.tasks.segmentation.figures import build_report_figures  # these import matplotlib
    from nnattn.tasks.segmentation.matches import ComponentCollector

    collector = ComponentCollector(files, rule, labels)
    by_case = score_files(files, rule, tolerance_mm, labels, collector.create_callback)
    return ScoredCases(
        patients,
        summarise_cases,
        lambda _: collector.iterate_matches(),
        lambda scores: build_report_figures(scores, files, rule, labels, collector.sum_bins()),
    )


def match_labels(
    predicted: ObjectRule, expected: ObjectRule, location: Path, labels: list[int | str] | None
) -> tuple[ObjectRule, PredictedLabels]:
    """Return the reference's rule with the classes to score, and where the predictions hold each of them."""
    pairs = match_classes(location, predicted.declared, expected.declared, semantic=True)
    scored = predicted
    if expected.values and not predicted.values and (regions := _build_regions(predicted, expected, pairs)):
        require_consistent_region_order(location, expected)
        scored, pairs = regions, {class_id: class_id for class_id in regions.classes}
    rule = select_matched_classes(location, scored, expected, pairs, labels)
    # Label maps hold classes that count from 0 as values from 1.
    predicted_offset, reference_offset = int(0 in predicted.declared), int(0 in expected.declared)
    values = {
        reference_id + reference_offset: [value + predicted_offset for value in scored.get_mask_values(predicted_id)]
        for predicted_id, reference_id in pairs.items()
    }
    return rule, PredictedLabels(replace(predicted, ignore=predicted.ignore or expected.ignore), values)


def _build_regions(predicted: ObjectRule, expected: ObjectRule, pairs: dict[int, int]) -> ObjectRule | None:
    """Return the reference's regions as unions of a model's plain classes; None if their names contradict that.

    The reference does not name the values that only occur in larger regions, so those pair by number.
    """
    regions = {class_id: expected.get_mask_values(class_id) for class_id in expected.classes}
    unnamed_values = {value for values in regions.values() for value in values} - set(pairs.values())
    unnamed_values -= {values[0] for values in regions.values() if len(values) == 1}
    offset = int(0 in predicted.declared)
    class_by_value = {pairs.get(class_id, class_id + offset): class_id for class_id in predicted.classes}
    if not pairs or not {n + offset for n in predicted.classes if n not in pairs} <= unnamed_values:
        return None
    complete = {
        n: [class_by_value[v] for v in values] for n, values in regions.items() if {*values} <= {*class_by_value}
    }
    return ObjectRule({class_id: expected.classes[class_id] for class_id in complete}, complete) if complete else None


def _infer_rule(reference: Reference, label_maps: Mapping[str, Path]) -> ObjectRule:
    reference_labels, predicted_labels = (
        {label for labels in map_cases("Reading labels", read_mask_classes, files) for label in labels}
        for files in (list(reference.masks.values()), [label_maps[case] for case in reference.masks])
    )
    if not reference.is_semantic:  # classes from 0, which the predictions count from 1
        reference_labels |= {0, *(label - 1 for label in predicted_labels)}
    elif predicted_labels and reference_labels and not predicted_labels & reference_labels:
        cause = f"holds the labels {format_truncated_list(sorted(reference_labels))}"
        cause += f", but the predictions hold {format_truncated_list(sorted(predicted_labels))}"
        raise InputError(reference.path, cause, "use the same label values in both, such as 0/1 and not 0/255")
    else:
        reference_labels |= predicted_labels
    return ObjectRule({label: str(label) for label in sorted(reference_labels or {1})})
