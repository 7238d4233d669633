"""A detector's out-of-fold predictions: writing a fold's, choosing thresholds on all, and scoring them.

A fold's files do not depend on any threshold, and are written once. Each pooling derives the run's `predictions/`
from them, with thresholds that the case's patient had no part in choosing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.aggregation import RunScorer
from nnattn.tasks.detection.figures import build_report_figures
from nnattn.tasks.detection.scoring import CaseResult, score_prediction, summarise_results
from nnattn_core.boxes import Detections
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.files import read_json, write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import (
    read_prediction,
    write_accepted_prediction,
    write_detection_table,
    write_prediction,
)
from nnattn_core.io.images import read_grid
from nnattn_core.io.mask_archives import read_mask_archive, write_mask_archive
from nnattn_core.metrics.matching import match_detections
from nnattn_core.metrics.thresholds import ThresholdSelector
from nnattn_core.progress import map_cases, print_status, show_progress
from nnattn_core.runs import Fold, Run
from nnattn_core.thresholds import DEFAULT_THRESHOLD, THRESHOLDS_NAME, RunThresholds, Thresholds


def write_fold_prediction(fold: Fold, case: str, detections: Detections, grid: Grid, rule: ObjectRule) -> None:
    """The JSON file comes last, since it marks the case as validated."""
    detections = detections.sort_by_score()
    if detections.masks is not None:
        write_mask_archive(fold.get_mask_path(case), detections.masks)
    write_prediction(fold.predictions, case, detections, grid, rule)


@dataclass
class DetectionRunScorer(RunScorer):
    rule: ObjectRule
    metadata: DatasetMetadata
    patients: dict[str, str]
    count_keys = ("cases", "objects")

    def __post_init__(self) -> None:
        self.cases = {case.id: case for case in self.metadata.cases}

    def write_pooled_predictions(
        self, run: Run, sources: Mapping[str, tuple[Fold, Path]], directory: Path
    ) -> dict[str, Any]:
        self.pooled_paths = {path: directory / path.name for _, path in sources.values()}
        if sources:
            stored, thresholds_by_case = self._choose_thresholds(sources)
            with show_progress("Applying thresholds", len(sources)) as advance:
                for (case, (fold, path)), thresholds in zip(sources.items(), thresholds_by_case):
                    self._write_pooled_prediction(directory, case, fold, path, thresholds)
                    advance()
        else:
            by_class = dict.fromkeys(self.rule.classes, DEFAULT_THRESHOLD)
            stored = RunThresholds(thresholds=Thresholds(by_class, "The default, since the run has no held-out case."))
        write_json(run.path / THRESHOLDS_NAME, stored.model_dump())
        self.thresholds = stored.thresholds
        print_status(self.thresholds.format_summary(self.rule.classes))
        return {"thresholds": self.thresholds.to_json()}

    def _choose_thresholds(self, sources: Mapping[str, tuple[Fold, Path]]) -> tuple[RunThresholds, list[Thresholds]]:
        """Return the run's thresholds, and the cross-fitted ones of each case."""
        detections = [read_prediction(path).detections for _, path in sources.values()]
        cases = [self.cases[case] for case in sources]
        unknown_classes = [case.source.unknown_classes for case in cases]
        matches = match_detections(detections, [case.objects for case in cases], unknown_classes=unknown_classes)
        selector, description = (
            ThresholdSelector(matches, self.rule.classes),
            f"the run's {len(sources)} held-out case(s)",
        )
        thresholds = selector.choose_thresholds(np.ones(len(sources), bool), description)
        folds, patients = [fold.name for fold, _ in sources.values()], [self.patients[case] for case in sources]
        stored = RunThresholds(thresholds=thresholds, curve=selector.build_curve())
        return stored, selector.choose_cross_fitted_thresholds(folds, patients)

    def _write_pooled_prediction(
        self, directory: Path, case: str, fold: Fold, path: Path, thresholds: Thresholds
    ) -> None:
        content, masks, grid = read_json(path), None, self.cases[case].grid
        if fold.get_mask_path(case).exists() or any("volume_ml" in entry for entry in content["detections"]):
            remedy = f"delete {path}, and repeat the command"
            masks = read_mask_archive(fold.get_mask_path(case), len(content["detections"]), remedy)
            grid = read_grid(self.cases[case].source.images[0])  # a cached grid lacks the header fields to copy
        write_accepted_prediction(directory, case, content, masks, grid, self.rule, thresholds)

    def read_results(self, fold: Fold, paths_by_case: Mapping[str, Path]) -> dict[str, CaseResult]:
        def score_case(case: str) -> CaseResult:
            path = paths_by_case[case]  # it has no pooled file if an earlier fold holds out the same case
            return score_prediction(read_prediction(self.pooled_paths.get(path, path)), self.cases[case], self.rule)

        return dict(zip(paths_by_case, map_cases(f"Scoring fold {fold.name}", score_case, list(paths_by_case))))

    def score_results(self, results: dict[str, Any], resample_count: int) -> dict[str, Any]:
        patients = [self.patients[case] for case in results]
        return summarise_results(results, self.rule.classes, patients, resample_count=resample_count)

    def finish_pooling(self, results: dict[str, Any], scores: dict[str, Any], directory: Path) -> dict[str, Any]:
        write_detection_table(directory)
        # The cases' own thresholds differ, and are in their files. The rates estimate those of the run's thresholds.
        by_class = self.thresholds.to_json()["by_class"]
        scores["at_threshold"] |= {
            "threshold": min(by_class.values()) if len(set(by_class.values())) == 1 else by_class,
            "source": f"{self.thresholds.source} Each case is scored at thresholds chosen without its patient.",
        }
        return build_report_figures(results, self.rule)
