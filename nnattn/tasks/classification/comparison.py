"""Scoring 2D systems' runs case by case, for `compare` and `benchmark`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from nnattn.engine.evaluation import CaseScores, Panel, ScoringOptions, TaskComparator
from nnattn.tasks.classification.figures import draw_example_image
from nnattn_classify.data.classes import find_normal_class
from nnattn_classify.data.examples import encode_targets
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.outputs import read_predictions
from nnattn_core.data.names import normalize_name
from nnattn_core.files import compute_digest
from nnattn_core.metrics.classification import ClassificationMetrics
from nnattn_core.metrics.statistics import to_class_metrics
from nnattn_core.runs import Run


class ClassificationComparator(TaskComparator):
    case_metric_title = "fraction of correct labels"

    def score_cases(
        self, run: Run, paths: Mapping[str, Path], metadata: CollectionMetadata, options: ScoringOptions
    ) -> CaseScores:
        """The test uses decisions: probabilities would favour the more confident of two equally accurate models."""
        classes, is_multi_label = metadata.classes, metadata.dataset.multi_label
        by_case: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
        for path in dict.fromkeys(paths.values()):
            keys, rows = read_predictions(path)
            columns = [keys.index(normalize_name(name)) for name in classes]
            by_case |= {
                row.image: (row.labels, row.probabilities[columns]) for row in rows if paths.get(row.image) == path
            }
        labels, probabilities = [by_case[case][0] for case in paths], np.stack([by_case[case][1] for case in paths])
        targets, decisions = metadata.targets[metadata.get_indices(list(paths))], encode_targets(labels, classes)
        normal = find_normal_class(classes, is_multi_label)
        metrics = ClassificationMetrics(
            targets, probabilities, decisions, is_multi_label, metadata.has_positive, normal
        )
        accuracies = (targets == decisions).mean(1) if is_multi_label else 1.0 * metrics.is_correct
        target_probabilities = np.where(targets, probabilities, 1 - probabilities).min(1)

        def compute_metrics(weights: np.ndarray) -> dict[str, float]:
            return metrics.compute_overall(weights) | to_class_metrics(metrics.ranking.compute_auc(weights))

        return CaseScores(compute_metrics, accuracies, target_probabilities, labels)

    def list_class_names(self, metadata: CollectionMetadata, class_ids: Sequence[int]) -> list[str]:
        return list(metadata.classes)

    def compute_label_digest(self, metadata: CollectionMetadata) -> str:
        return compute_digest([(case.id, case.labels) for case in metadata.dataset.cases])

    def build_panels(
        self,
        metadata: CollectionMetadata,
        case_id: str,
        predictions: Mapping[str, list[str]],
        scores: Mapping[str, float],
    ) -> list[Panel]:
        case, image = next(case for case in metadata.dataset.cases if case.id == case_id), None
        if metadata.image_metadata and case.image:
            image = draw_example_image(case.image)
        notes = {name: f"{', '.join(predictions[name])}; p(reference) = {score:.2f}" for name, score in scores.items()}
        report = [Panel("Report", case.report)] if case.report else []
        return [Panel("Reference", ", ".join(case.labels), image), *map(Panel, notes, notes.values()), *report]

    def list_presets(self, model: str) -> Collection[str]:
        return ["paper"]

    def get_case_classes(self, metadata: CollectionMetadata) -> dict[str, Collection[str]]:
        return {case.id: case.labels for case in metadata.dataset.cases}
