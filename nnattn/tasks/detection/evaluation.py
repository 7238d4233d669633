"""Scoring detections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnattn.engine.config import parse_settings
from nnattn.engine.evaluation import (
    DEFAULT_CONVENTION,
    EvaluationRequest,
    ScoredCases,
    TaskEvaluator,
)
from nnattn.report.summaries import format_estimate, format_metrics, format_score, format_table
from nnattn.tasks.detection.luna16 import Luna16Settings, evaluate_luna16, format_luna16_scores
from nnattn.tasks.detection.matches import iterate_matches
from nnattn.tasks.detection.pairing import pair_cases
from nnattn.tasks.detection.scoring import (
    summarise_results,
)
from nnattn_core.data.layouts import LabelSettings
from nnattn_core.errors import InputError
from nnattn_core.io.detections import contains_detections
from nnattn_core.io.tables import TABLE_SUFFIXES

METRIC_TITLES = {
    "ap_iou_0.1": "AP at IoU 0.1",
    "ap_iou_0.5": "AP at IoU 0.5",
    "map_iou_0.1_0.5": "mAP, IoU 0.1 to 0.5",
    "froc": "FROC",
    "scan_auc": "Scan-level AUC",
}
COLUMN_TITLES = {
    "ap_iou_0.1": "AP 0.1",
    "ap_iou_0.5": "AP 0.5",
    "map_iou_0.1_0.5": "mAP",
    "froc": "FROC",
    "dice": "Dice",
}


class DetectionEvaluator(TaskEvaluator):
    metric_titles = METRIC_TITLES
    optional_metric_titles: Mapping[str, str] = {"dice": "Dice"}
    loss_titles: Mapping[str, str] = {"loss": "Total", "class": "Class", "box": "Box"}
    report_template = Path(__file__).with_name("report.html")

    def score_predictions(self, request: EvaluationRequest) -> ScoredCases:
        predictions, reference, convention, settings, _ = request
        if convention == "luna16":
            return evaluate_luna16(predictions, reference, parse_settings(Luna16Settings, settings))
        if not predictions.is_dir() and predictions.suffix.lower() not in TABLE_SUFFIXES:
            remedy = "pass the --out directory of `nnattn predict`"
            raise InputError(predictions, "is neither a directory nor a table", remedy)
        if convention != DEFAULT_CONVENTION and not contains_detections(predictions):
            cause = f"is for detections, and {predictions} holds none"
            raise InputError(f"--convention {convention}", cause, "leave it out, or pass a detector's predictions")
        nndetection = convention == "nndetection"
        results, rule, patients = pair_cases(
            predictions, reference, parse_settings(LabelSettings, settings), nndetection
        )

        def summarise_cases(subset: Mapping[str, str]) -> dict[str, Any]:
            selected = {case: results[case] for case in subset}
            return summarise_results(selected, rule.classes, list(subset.values()), nndetection)

        def build_figures(_: dict[str, Any]) -> dict[str, Any]:
            from nnattn.tasks.detection.figures import build_report_figures  # imports matplotlib

            return build_report_figures(results, rule, nndetection)

        return ScoredCases(
            dict(zip(results, patients)),
            summarise_cases,
            lambda _: iterate_matches(results, rule.classes, nndetection),
            build_figures,
            scans={case: result.scan for case, result in results.items() if result.scan},
        )

    def format_details(self, scores: Mapping[str, Any]) -> list[str]:
        if scores["convention"] == "luna16":
            return format_luna16_scores(scores)
        groups = {f"{class_id} {row['label']}": row for class_id, row in scores["by_class"].items()}
        groups |= {f"{size} voxels": row for size, row in scores["by_size"].items() if row["objects"]}
        columns = {key: title for key, title in COLUMN_TITLES.items() if key in scores}
        group_rows = [["", "objects", *columns.values()]]
        for name, row in groups.items():
            cells = (format_score(row[key]) if key in row else "" for key in columns)
            group_rows.append([name, row["objects"], *cells, "" if row["objects"] else "not in the means"])
        point_rows = [["False positives per scan", "Threshold", "Sensitivity"]] + [
            [
                f"{point['false_positives_per_scan']:g}",
                format_score(point["threshold"], ".6f"),
                format_score(point["sensitivity"]),
            ]
            for point in scores["operating_points"]
        ]
        return [
            f"{scores['cases']} cases, {scores['objects']} objects, {scores['convention']} boxes (95% intervals)",
            *(format_metrics(scores, self.get_metric_titles(scores)), ""),
            *(format_table(group_rows), ""),
            format_table(point_rows, left_columns=()),
            *(_format_accepted(scores) if "at_threshold" in scores else ()),
        ]


def _format_accepted(scores: Mapping[str, Any]) -> list[str]:
    point, keys = scores["at_threshold"], ("sensitivity", "false_positives_per_scan")
    thresholds = point["threshold"]
    is_shared = not isinstance(thresholds, dict)
    estimates = (format_estimate(point[key], point["intervals"].get(key)) for key in keys)
    rows = [
        ["Accepted detections", "Threshold", "Sensitivity", "False positives per scan"],
        ["all classes", format_score(thresholds, ".6f") if is_shared else "", *estimates],
    ]
    for class_id, row in point["by_class"].items() if len(point["by_class"]) > 1 else ():
        threshold = format_score(thresholds if is_shared else thresholds[class_id], ".6f")
        name = f"{class_id} {scores['by_class'][class_id]['label']}"
        rows.append([name, threshold, *(format_score(row[key]) for key in keys)])
    return ["", format_table(rows), *([point["source"]] if point["source"] else [])]
