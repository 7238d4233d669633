"""Scoring a 2D system's predictions."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.config import parse_settings
from nnattn.engine.evaluation import EvaluationRequest, ScoredCases, TaskEvaluator, require_predictions
from nnattn.report.summaries import format_metrics, format_score, format_table
from nnattn.tasks.classification.matches import iterate_matches, stack_labels
from nnattn_classify.boxes import compute_paired_iou
from nnattn_classify.data.classes import find_normal_class, find_positive_class, sort_classes
from nnattn_classify.data.examples import (
    CaseNameIndex,
    Collection,
    Example,
    ScoreSettings,
)
from nnattn_classify.data.images import SUFFIXES
from nnattn_classify.data.label_tables import ImageLocator
from nnattn_classify.data.layouts import read_collection
from nnattn_classify.data.partitioning import collect_layout_evidence
from nnattn_classify.data.splits import TRAIN
from nnattn_classify.data.text import tokenize_text
from nnattn_classify.outputs import PREDICTIONS, Prediction, hash_report, read_named_predictions
from nnattn_core.data.names import normalize_name
from nnattn_core.data.patients import read_evaluation_patients
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.unused import report_unused
from nnattn_core.metrics.classification import summarise_classification
from nnattn_core.metrics.statistics import RESAMPLE_COUNT
from nnattn_core.outputs.directory import find_enclosing_run
from nnattn_core.outputs.record import OutputRecord
from nnattn_core.progress import print_status
from nnattn_core.runs import Run

ROW_ID = re.compile(r"(.*/)?row \d+")
METRIC_TITLES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f2": "F2",
}
CLASS_METRICS = ("auc", "sensitivity", "specificity", "f2")


class ClassificationEvaluator(TaskEvaluator):
    metric_titles = METRIC_TITLES
    detail_metric_titles: Mapping[str, str] = {
        "weighted_auc": "AUC, case-weighted",
        **{f"bleu_{n}": f"BLEU-{n}" for n in range(1, 5)},
        "rouge_l": "ROUGE-L",
        "meteor": "METEOR",
        "box_iou": "Mean box IoU",
        "box_accuracy": "Boxes over IoU 0.5",
    }
    loss_titles: Mapping[str, str] = {"loss": "Total", "class": "Class", "report": "Report"}
    report_template = Path(__file__).with_name("report.html")
    case_noun = "image"

    def score_predictions(self, request: EvaluationRequest) -> ScoredCases:
        predictions, reference = request.predictions, request.reference
        score_settings, problems = parse_settings(ScoreSettings, request.settings), Problems()
        path = predictions / PREDICTIONS if predictions.is_dir() else predictions
        (columns, rows), dataset = read_named_predictions(path), read_collection(reference, problems, images=False)
        problems.raise_any()
        if not rows:
            raise InputError(path, "has no rows", "predict again")
        stored = _read_run_properties(path)
        keys = set(map(normalize_name, columns))
        multi_label = dataset.multi_label or stored.get("multi_label") or any(len(row.labels) > 1 for row in rows)
        if unknown := [name for name in dataset.count_labels() if normalize_name(name) not in keys]:
            if not dataset.multi_label or len(unknown) == len(dataset.count_labels()):
                raise InputError(
                    reference,
                    f"has the class {format_truncated_list(unknown)}",
                    f"use the model's: {format_truncated_list(columns, 20)}",
                )
            print_status(f"Not scored, since the model lacks them: {format_truncated_list(unknown)}")
        if unknown := sorted({name for row in rows for name in row.labels if normalize_name(name) not in keys}):
            raise InputError(
                path, f"has the label {format_truncated_list(unknown)}, but no p_ column for it", "predict again"
            )
        cases, matched = _match_rows(path, reference, rows, dataset.cases)
        if training_count := sum(case.partition == TRAIN for case in cases):
            print_status(
                f"Warning: {training_count} of the {len(cases)} scored cases are in the reference's training partition."
            )
        positive = score_settings.positive or stored.get("positive")
        patients = _read_patients(path, replace(dataset, cases=cases), score_settings.patient_pattern)
        is_multi_label, index_by_id = bool(multi_label), {case.id: index for index, case in enumerate(cases)}

        def summarise_cases(subset: Mapping[str, str]) -> dict[str, Any]:
            indices = [index_by_id[case] for case in subset]
            subset_rows, subset_cases = [matched[n] for n in indices], [cases[n] for n in indices]
            scores = score_predictions(subset_rows, subset_cases, columns, subset, is_multi_label, positive=positive)
            if len(subset) == len(cases):
                report_unknown_positive_class(scores)
            return scores

        def build_figures(scores: dict[str, Any]) -> dict[str, Any]:
            from nnattn.tasks.classification.figures import build_report_figures  # imports matplotlib

            return build_report_figures(matched, cases, columns, scores, ImageLocator(dataset.root))

        iterate_rows = partial(iterate_matches, matched, cases, columns)
        return ScoredCases({case.id: patients[case.id] for case in cases}, summarise_cases, iterate_rows, build_figures)

    def format_details(self, scores: Mapping[str, Any]) -> list[str]:
        scope = f"for the class {scores['positive']}" if scores["positive"] else "as means over the classes"
        if scores.get("normal") and not scores["positive"]:
            scope += f" other than {scores['normal']}"
        baselines = {f"AUC of {name}": auc for name, auc in scores.get("baselines", {}).items()}
        titles = METRIC_TITLES | {key: title for key, title in self.detail_metric_titles.items() if key in scores}
        rows = [["", "cases", *map(METRIC_TITLES.get, CLASS_METRICS)]]
        for name, row in scores["by_class"].items():
            cells = (format_score(row[key]) for key in CLASS_METRICS)
            rows.append([name, row["cases"], *cells, "" if row["cases"] else "not in the means"])
        metrics = format_metrics({**scores, **baselines}, titles | {title: title for title in baselines})
        heading = f"{scores['cases']} cases; sensitivity, specificity and F2 {scope} (95% intervals)"
        return [heading, metrics, "", format_table(rows)]


def _read_run_properties(path: Path) -> dict[str, Any]:
    """Return `positive` and `multi_label` of the run that wrote the predictions in `path`, if recorded."""
    if run_directory := find_enclosing_run(path.parent):
        return get_scoring_properties(Run(run_directory))
    return OutputRecord(path.parent).read_properties() if path.name == PREDICTIONS else {}


def get_scoring_properties(run: Run) -> dict[str, Any]:
    stored = run.read()
    request = stored if "positive" in stored else stored.get("request", {})  # an export has it at the top level
    return {"positive": request.get("positive"), "multi_label": stored.get("multi_label")}


def _read_patients(path: Path, dataset: Collection, pattern: str | None) -> dict[str, str]:
    """Images are opened only for DICOM's PatientID, and need not exist."""
    locator, image_paths = ImageLocator(dataset.root), {}
    for case in dataset.cases:
        if Path(case.id).suffix.lower() not in SUFFIXES and not ROW_ID.fullmatch(case.id) and not case.other_names:
            with suppress(InputError):
                image_paths[case.id] = case.image or locator.locate_image(case.id)
    return read_evaluation_patients(
        path,
        dataset.root,
        [case.id for case in dataset.cases],
        pattern,
        tables=filter(None, [dataset.source]),
        evidence=collect_layout_evidence(dataset),
        image_paths=image_paths,
        class_names=list(dataset.count_labels()),
    )


def _match_rows(
    path: Path, reference: Path, rows: list[Prediction], cases: list[Example]
) -> tuple[list[Example], list[Prediction]]:
    """Match by name. A case whose id is only a row number matches by the hash of its report."""
    by_image = {row.image: row for row in rows}
    by_hash = {row.report_hash: row.image for row in rows if row.report_hash}
    names, by_name, by_text = CaseNameIndex(path, by_image), {}, {}
    for case in cases:
        report_hash, is_row_number = hash_report(case.report), ROW_ID.fullmatch(case.id)
        if is_row_number and not by_hash:
            cause = f"has no report_hash column, so its rows cannot be matched with the reports in {reference}"
            raise InputError(path, cause, "predict again, or give both tables an 'id' column")
        image = names.find_case(case.id) if not is_row_number else case.id if case.id in by_image else None
        image = image or next(filter(None, map(names.find_case, case.other_names)), None)
        if image and (not is_row_number or by_image[image].report_hash == report_hash):
            by_name[case.id] = image
        elif case.report and report_hash in by_hash:
            by_text[case.id] = by_hash[report_hash]
    if len(set(by_name.values())) < len(by_name):
        raise InputError(
            path, "has one row for images of the same name", "predict on the directory that holds them all"
        )
    matches = by_name | by_text
    # Of a data set with partitions, the predictions may cover only some.
    predicted_partitions = {case.partition for case in cases if case.id in matches}
    skipped = {case.partition for case in cases} - predicted_partitions if matches else set()
    report_unused(reference, "partition(s)", sorted(skipped), "no case of them was predicted")
    cases = [case for case in cases if case.partition not in skipped]
    require_predictions(reference, [case.id for case in cases], matches)
    hashes = {by_image[image].report_hash for image in by_text.values()}
    extra = [image for image in by_image.keys() - matches.values() if by_image[image].report_hash not in hashes]
    if extra:
        print_status(f"Not scored, for lack of a label: {format_truncated_list(sorted(extra))}")
    return cases, [by_image[matches[case.id]] for case in cases]


def report_unknown_positive_class(scores: dict[str, Any]) -> None:
    if scores.get("confusion") and len(scores["by_class"]) == 2 and not scores["positive"]:
        first, second = scores["by_class"]
        print_status(
            f"Which class is positive, {first} or {second}? Their names do not show it, so sensitivity and specificity"
            " are given for each class. Choose one with --set positive=CLASS."
        )


def score_predictions(
    rows: list[Prediction],
    cases: list[Example],
    columns: list[str],
    patients: Mapping[str, str],
    multi_label: bool,
    resample_count: int = RESAMPLE_COUNT,
    positive: str | None = None,
) -> dict[str, Any]:
    """`rows` and `cases` are in the same order. `columns` are the classes of the rows' probabilities."""
    classes = sort_classes(columns, positive)
    matrices, patient_ids = stack_labels(rows, cases, columns, classes), [patients[case.id] for case in cases]
    has_positive, normal = find_positive_class(classes, positive) is not None, find_normal_class(classes, multi_label)
    scores = summarise_classification(
        *matrices, classes, patient_ids, multi_label, resample_count, has_positive, normal
    )
    if boxes := [(row.box, case.box) for row, case in zip(rows, cases) if row.box and case.box]:
        overlaps = compute_paired_iou(*map(np.array, zip(*boxes)))
        scores |= {"box_iou": float(overlaps.mean()), "box_accuracy": float((overlaps > 0.5).mean())}
    texts = [(row.report, case.report) for row, case in zip(rows, cases) if row.report is not None and case.report]
    if texts and resample_count:
        from nnattn_core.metrics.text import compute_text_scores  # which imports torch

        scores |= compute_text_scores(*([tokenize_text(text) for text in corpus] for corpus in zip(*texts)))
    return scores
