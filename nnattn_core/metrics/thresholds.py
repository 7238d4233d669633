"""Choosing score thresholds on out-of-fold detections, which are matched at IoU 0.1."""

from collections.abc import Sequence

import numpy as np

from nnattn_core.cross_fitting import assign_cross_fitting_groups
from nnattn_core.metrics.detection import RankedDetections, sort_detections
from nnattn_core.metrics.matching import Matches
from nnattn_core.metrics.statistics import DECIMALS
from nnattn_core.thresholds import DEFAULT_THRESHOLD, MIN_OBJECTS, SCORE_DECIMALS, FrocCurve, Thresholds

PLATEAU_FRACTION = 0.98  # of the best F1
CURVE_LEVELS = 500  # for each of the two counts


class ThresholdSelector:
    """Chooses thresholds on any subset of the scans of `matches`."""

    def __init__(self, matches: Matches, classes: dict[int, str]) -> None:
        self.classes, self.scan_count, self.pooled = classes, matches.scans, sort_detections(matches)
        self.rankings = {class_id: sort_detections(matches, class_id) for class_id in classes}

    def choose_thresholds(self, scan_mask: np.ndarray, description: str) -> Thresholds:
        """Use the scans of `scan_mask`, which `description` names. A rare class gets the threshold of all classes."""
        fallback = find_best_f1_threshold(self.pooled, scan_mask)
        if fallback is None:
            source = f"The default, since there are under {MIN_OBJECTS} objects, or none was found, in {description}."
            return Thresholds(dict.fromkeys(self.classes, DEFAULT_THRESHOLD), source)
        values = {class_id: find_best_f1_threshold(ranking, scan_mask) for class_id, ranking in self.rankings.items()}
        source = f"Chosen for the best F1 on {description}."
        if rare_count := sum(value is None for value in values.values()):
            source += (
                f" {rare_count} class(es) with under {MIN_OBJECTS} objects, or none found, use the threshold of all"
                f" classes together, {fallback:g}."
            )
        return Thresholds({n: fallback if value is None else value for n, value in values.items()}, source)

    def choose_cross_fitted_thresholds(self, folds: Sequence[str], patients: Sequence[str]) -> list[Thresholds]:
        """Return each scan's thresholds, chosen on the other folds, or within a single fold on other patients."""
        patient_indices = np.unique(patients, return_inverse=True)[1]
        groups = assign_cross_fitting_groups(folds, patients)
        description = f"the held-out cases of {'the other folds' if len(set(folds)) > 1 else 'other patients'}"
        # The folds of a user's splits file may hold out the same patient.
        scan_masks = (~np.isin(patient_indices, patient_indices[groups == n]) for n in range(groups.max() + 1))
        by_group = [self.choose_thresholds(scan_mask, description) for scan_mask in scan_masks]
        return [by_group[group] for group in groups]

    def build_curve(self) -> FrocCurve:
        """Keep at most 2 x `CURVE_LEVELS` points. Up to `CURVE_LEVELS` true positives, each one is a point."""
        false_weights = self.pooled.weight_false_positives(np.ones(self.scan_count))
        scores, true, false = _count_by_score(self.pooled, np.ones(self.scan_count, bool), false_weights)
        false = np.ceil(false.round(DECIMALS)).astype(int)  # unknown classes give fractions
        indices = np.arange(len(scores))
        if len(scores) > 2 * CURVE_LEVELS:
            true_levels = np.linspace(1, true[-1], CURVE_LEVELS).round()
            false_levels = (np.geomspace(1, false[-1] + 1, CURVE_LEVELS) - 1).round()
            last_within = (np.searchsorted(false, false_levels, side="right") - 1).clip(min=0)
            indices = np.union1d(np.searchsorted(true, true_levels).clip(max=len(scores) - 1), last_within)
        return FrocCurve(
            case_count=self.scan_count,
            object_count=len(self.pooled.object_scans),
            scores=scores[indices].tolist(),
            true_positives=true[indices].tolist(),
            false_positives=false[indices].tolist(),
        )


def find_best_f1_threshold(ranking: RankedDetections, scan_mask: np.ndarray) -> float | None:
    """Return the median of all thresholds whose F1 is near the best, or None if there is too little evidence.

    The single best threshold would be the score of one true positive, which half of all similar objects miss.
    """
    scores, true, false = _count_by_score(ranking, scan_mask, ranking.false[0])
    object_count = np.count_nonzero(scan_mask[ranking.object_scans])
    if object_count < MIN_OBJECTS or not true.any():
        return None
    f1 = 2 * true / (true + false + object_count)
    # In units of a score's last decimal, `f1[n]` holds for `widths[n]` thresholds, of which `upper[n]` is the highest.
    upper = (scores * 10**SCORE_DECIMALS).round().astype(int)
    widths = -np.diff(upper, append=-1) * (f1 >= PLATEAU_FRACTION * f1.max())
    ends, median_offset = np.cumsum(widths), widths.sum() // 2
    index = np.searchsorted(ends, median_offset, side="right")
    return int(upper[index] - (median_offset - (ends[index] - widths[index]))) / 10**SCORE_DECIMALS


def _count_by_score(
    ranking: RankedDetections, scan_mask: np.ndarray, false_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct scores in descending order, and the true and false positives that reach each."""
    is_selected = scan_mask[ranking.scans]
    scores = ranking.scores[is_selected].round(SCORE_DECIMALS)
    is_last_of_score = np.diff(scores, append=-np.inf) != 0
    true, false = (np.cumsum(values[is_selected])[is_last_of_score] for values in (ranking.true[0], false_weights))
    return scores[is_last_of_score], true, false
