"""The components of label maps as rows of matches.csv, and their scores from the maps of `predict --probabilities`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import cc3d
import numpy as np

from nnattn.engine.evaluation import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE, Match, measure_boxes
from nnattn.report.calibration import bin_scores
from nnattn.tasks.segmentation.scoring import CaseFiles, PredictedLabels
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.objects import ObjectRule, select_values
from nnattn_core.geometry import Grid
from nnattn_core.io.images import ignore_message, read_scan, require_same_grid
from nnattn_core.measurements import compute_volume_ml
from nnattn_core.metrics.components import ComponentMatches
from nnattn_core.metrics.segmentation import ComponentCallback
from nnattn_core.metrics.statistics import to_json_number

MIN_PROBABILITY = 0.01  # the background would otherwise hide all errors of calibration


class ClassComponents(NamedTuple):
    """The reference's components of one class, then the false positives. `ious` and `scores` are NaN if undefined."""

    label: int
    grid: Grid
    reference_count: int
    boxes: np.ndarray
    voxel_counts: np.ndarray
    ious: np.ndarray
    scores: np.ndarray


@dataclass
class ComponentCollector:
    """Keeps the components that `score_files` finds, so that no label map is read twice."""

    files: Mapping[str, CaseFiles]
    rule: ObjectRule
    labels: PredictedLabels
    by_case: dict[str, list[ClassComponents]] = field(default_factory=dict)
    bins: list[np.ndarray | None] = field(default_factory=list)  # for each case and class; None without probabilities

    def create_callback(self, case: str, reference: np.ndarray, grid: Grid) -> ComponentCallback:
        self.by_case[case] = []
        return partial(self._add_class, case, reference, grid)

    def sum_bins(self) -> np.ndarray | None:
        """Return the voxels' result of `bin_scores`, if every case has probability maps."""
        available = [bins for bins in self.bins if bins is not None]
        return np.sum(available, 0) if available and len(available) == len(self.bins) else None

    def iterate_matches(self) -> Iterator[Match]:
        names = to_label_map_rule(self.rule).classes
        parts = ((case, part) for case in self.files for part in self.by_case[case])
        for case, part in parts:
            volumes = part.voxel_counts * compute_volume_ml(np.ones(1), part.grid)
            columns = measure_boxes(part.boxes, part.grid), part.ious.round(4), part.scores.round(6), volumes
            for index, (geometry, iou, score, volume) in enumerate(zip(*columns)):
                is_false = index >= part.reference_count
                outcome = FALSE_POSITIVE if is_false else TRUE_POSITIVE if iou > 0 else FALSE_NEGATIVE
                match = Match(case, outcome, part.label, names[part.label], to_json_number(score), *geometry)
                yield match._replace(iou=to_json_number(iou), volume_ml=float(f"{volume:.7g}"))

    def _add_class(
        self,
        case: str,
        reference: np.ndarray,
        grid: Grid,
        label: int,
        region: tuple[slice, ...],
        found: ComponentMatches,
    ) -> None:
        predicted_counts, reference_counts = found.voxel_counts
        predicted_scores, bins = np.full(len(predicted_counts), np.nan), None
        if (probabilities := self._read_probabilities(case, label, grid)) is not None:
            # Files store i fastest, so the transposes are contiguous.
            numbers, is_counted = found.images[0].T, probabilities.T >= MIN_PROBABILITY
            is_predicted = numbers > 0
            sums = np.bincount(numbers[is_predicted], probabilities[region].T[is_predicted])[1:]
            predicted_scores, values = sums / predicted_counts, reference.T[is_counted]
            is_true = select_values(values, to_label_map_rule(self.rule).get_mask_values(label))
            is_scored = values != self.rule.ignore
            bins = bin_scores(probabilities.T[is_counted][is_scored], is_true[is_scored])
        matched_predicted, matched_reference = found.pairs.T
        is_false = ~np.isin(np.arange(len(predicted_counts)), matched_predicted)
        ious, scores = np.full((2, len(reference_counts) + is_false.sum()), np.nan)
        ious[matched_reference], scores[matched_reference] = found.ious, predicted_scores[matched_predicted]
        scores[len(reference_counts) :] = predicted_scores[is_false]
        predicted_boxes, reference_boxes = map(_find_boxes, found.images, found.voxel_counts)
        boxes = np.concatenate([reference_boxes, predicted_boxes[is_false]]) + 2 * [axis.start for axis in region]
        voxel_counts = np.concatenate([reference_counts, predicted_counts[is_false]])
        self.by_case[case].append(
            ClassComponents(label, grid, len(reference_counts), boxes, voxel_counts, ious, scores)
        )
        self.bins.append(bins)

    def _read_probabilities(self, case: str, label: int, grid: Grid) -> np.ndarray | None:
        """A region of the reference is one of the model's, or else the sum of its classes."""
        prediction, predicted_rule = self.files[case].prediction, to_label_map_rule(self.labels.rule)
        values = self.labels.get_values(label)
        keys = [n for n in predicted_rule.declared if predicted_rule.get_mask_values(n) == values][:1] or values
        paths = [prediction.parent / "probabilities" / case / f"{key}.nii.gz" for key in keys]
        if not all(path.is_file() for path in paths):
            return None
        total = np.zeros(grid.shape, np.float32, order="F")
        for path in paths:
            array, map_grid = read_scan([path], 1, ignore_message)
            require_same_grid(path, map_grid, prediction, grid)
            total += array[0]
        return total.clip(0, 1, out=total)


def _find_boxes(image: np.ndarray, voxel_counts: np.ndarray) -> np.ndarray:
    if not len(voxel_counts):
        return np.zeros((0, 6))
    bounds = cc3d.statistics(image, no_slice_conversion=True)["bounding_boxes"][1:].astype(float)
    return np.hstack([bounds[:, ::2], bounds[:, 1::2] + 1])
