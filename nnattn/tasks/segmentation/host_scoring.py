"""Scoring nnU-Net's validation predictions, for `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.tasks.hosts.fold import HostFold
from nnattn.tasks.segmentation import Tolerance
from nnattn.tasks.segmentation.comparison import SegmentationComparator, build_segmentation_scores
from nnattn.tasks.segmentation.evaluation import match_labels
from nnattn.tasks.segmentation.scoring import PredictedLabels, list_case_files, list_labels, score_files
from nnattn_core.data.label_maps import read_label_map, remap_labels
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.geometry import Grid
from nnattn_core.io.sources import LabelMapSource, Notify


@dataclass(frozen=True)
class RenumberedLabelMap(LabelMapSource):
    """A predicted label map in the data set's values, for the example images."""

    path: Path
    labels: PredictedLabels

    @property
    def name(self) -> str:
        return self.path.name

    def list_files(self) -> Sequence[Path]:
        return [self.path]

    def read_labels(self, grid: Grid | None, notify: Notify) -> tuple[np.ndarray, Grid]:
        predicted, grid = read_label_map(self.path, self.labels.rule, grid, notify)
        if not self.labels.values:
            return predicted, grid
        # Of nested regions, the innermost is written last.
        regions = sorted(self.labels.values.items(), key=lambda item: -len(item[1]))
        return remap_labels(predicted, {value: label for label, values in regions for value in values}), grid


def score_host_cases(folds: Mapping[str, HostFold], metadata: DatasetMetadata, options: ScoringOptions) -> CaseScores:
    SegmentationComparator().validate_reference(metadata)
    rule, host_rule = metadata.dataset.rule, next(iter(folds.values())).rule
    labels = (
        match_labels(host_rule, rule, metadata.dataset.root, [*rule.classes])[1] if host_rule else PredictedLabels(rule)
    )
    labels = replace(labels, on_scan_grid=False)
    paths = {case: fold.paths[case] for case, fold in folds.items()}
    files = list_case_files(paths, {case.id: case for case in metadata.cases})
    by_case = score_files(files, rule, options.request.get("tolerance_mm", Tolerance().tolerance_mm), labels)
    label_maps = [RenumberedLabelMap(path, labels) for path in paths.values()]
    return build_segmentation_scores(by_case, list_labels(rule, options.class_ids or rule.classes), label_maps)
