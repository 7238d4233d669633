"""Average precision, FROC and scan-level scores, with bootstrap intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.metrics.classification import RocRanking
from nnattn_core.metrics.matching import IOU_THRESHOLDS, Matches
from nnattn_core.metrics.outcomes import OutcomeCounts, compute_rate_factors, summarise_outcomes
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, Scorer, compute_intervals, to_class_metrics, to_json_number

RECALLS = np.linspace(0, 1, 101)
FALSE_POSITIVE_RATES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
# By a box's longest edge in the scan's original voxels.
SIZE_BINS = {"under 5": (0, 5), "5 to 10": (5, 10), "10 to 20": (10, 20), "20 and over": (20, np.inf)}


@dataclass(frozen=True)
class RankedDetections:
    """Detections by descending score, with their scans. `true` and `false` are (thresholds, detections) masks.

    A detection that is in neither is ignored. Methods take a weight for each scan: its count in a bootstrap sample.
    If a scan has unknown classes, `is_known` is (classes, scans), and `class_rows` has each detection's row in it.
    """

    scores: np.ndarray
    scans: np.ndarray
    true: np.ndarray
    false: np.ndarray
    object_scans: np.ndarray
    is_known: np.ndarray | None = None
    class_rows: np.ndarray | None = None

    def weight_false_positives(self, weights: np.ndarray) -> np.ndarray:
        """Return each detection's weight as a false positive. A class's rate is over the scans in which it is known."""
        false_weights = weights[self.scans] * self.false[0]
        if self.is_known is None:
            return false_weights
        return false_weights * compute_rate_factors(self.is_known, weights)[self.class_rows]

    def compute_precisions(self, weights: np.ndarray, threshold_index: int) -> np.ndarray:
        """Return the interpolated precision at each of the 101 recalls; NaN without objects."""
        object_count, detection_weights = weights[self.object_scans].sum(), weights[self.scans]
        if not object_count:
            return np.full(len(RECALLS), np.nan)
        true = np.cumsum(detection_weights[self.true[threshold_index]])
        false = np.cumsum(detection_weights * self.false[threshold_index])[self.true[threshold_index]]
        envelope = np.maximum.accumulate((true / np.maximum(true + false, 1))[::-1])[::-1]
        return np.append(envelope, 0)[np.searchsorted(true / object_count, RECALLS)]

    def compute_froc_curve(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return false positives per scan, sensitivity and score at each distinct score, from (0, 0), at IoU 0.1."""
        is_last_of_score = np.diff(self.scores, append=-np.inf) != 0
        increments = weights[self.scans] * self.true[0], self.weight_false_positives(weights)
        true, false = (np.append(0, np.cumsum(values)[is_last_of_score]) for values in increments)
        object_count = weights[self.object_scans].sum() or np.nan
        return false / weights.sum(), true / object_count, np.append(np.nan, self.scores[is_last_of_score])

    def compute_froc(self, weights: np.ndarray) -> float:
        return float(np.interp(FALSE_POSITIVE_RATES, *self.compute_froc_curve(weights)[:2]).mean())


def _is_in_size_range(boxes: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    longest = box.get_sizes(boxes).max(-1).round(6)
    return (size[0] <= longest) & (longest < size[1])


def sort_detections(
    matches: Matches, class_id: int | None = None, size: tuple[float, float] = (0, np.inf)
) -> RankedDetections:
    """For one class or all. Matches with objects outside `size`, and unmatched boxes outside it, are ignored."""
    detections, objects = matches.detections, matches.objects
    class_mask = np.full(len(detections), True) if class_id is None else detections.classes == class_id
    object_mask = np.full(len(objects), True) if class_id is None else objects.classes == class_id
    object_mask[object_mask] = _is_in_size_range(objects.boxes[object_mask], size)
    hits = matches.hits[:, class_mask]
    is_counted = _is_in_size_range(detections.boxes[class_mask], size) & ~matches.is_ignored[class_mask]
    true, false = np.append(object_mask, False)[hits], (hits < 0) & is_counted
    is_known = class_rows = None
    if matches.unknown_scans:
        class_ids, class_rows = np.unique(detections.classes[class_mask], return_inverse=True)
        is_known = matches.find_known_scans(class_ids.tolist()).astype(float)
    return RankedDetections(
        detections.scores[class_mask],
        matches.detection_scans[class_mask],
        true,
        false,
        matches.object_scans[object_mask],
        is_known,
        class_rows,
    )


def compute_scan_scores(matches: Matches, class_id: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each scan's highest score, and whether the scan contains an object."""
    ranking, scores = sort_detections(matches, class_id), np.zeros(matches.scans)
    np.maximum.at(scores, ranking.scans, ranking.scores)
    return scores, np.isin(np.arange(matches.scans), ranking.object_scans)


class AveragePrecision:
    """The AP of each class at each IoU threshold, from the classes' `rankings`.

    All curves lie end to end in one array, so that a bootstrap sample takes no Python loop over them.
    """

    def __init__(self, rankings: Sequence[RankedDetections], recall_type: type) -> None:
        self.recall_type, self.shape = recall_type, (len(IOU_THRESHOLDS), len(rankings))
        self.object_scans = np.concatenate([ranking.object_scans for ranking in rankings])
        self.object_classes = np.repeat(range(len(rankings)), [len(ranking.object_scans) for ranking in rankings])
        true_scans, false_scans, false_counts = [], [], []
        for level, ranking in product(range(len(IOU_THRESHOLDS)), rankings):
            true, false = ranking.true[level].nonzero()[0], ranking.false[level].nonzero()[0]
            false_counts.append(false.searchsorted(true))
            true_scans.append(ranking.scans[true])
            # Detections after a curve's last true positive do not change its AP.
            false_scans.append(ranking.scans[false[: false_counts[-1].max(initial=0)]])
        self.true_scans, self.false_scans = np.concatenate(true_scans), np.concatenate(false_scans)
        # For each true positive: its curve, where that starts in both arrays, and where its false positives end.
        self.curves = np.repeat(range(len(true_scans)), list(map(len, true_scans)))
        self.true_starts, self.false_starts = (
            np.cumsum([0, *map(len, parts)])[self.curves] for parts in (true_scans, false_scans)
        )
        self.false_stops = self.false_starts + np.concatenate(false_counts)
        self.classes = self.curves % len(rankings)
        self.is_first = self.true_starts == np.arange(len(self.curves))

    def compute_means(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean over the classes that have objects at each IoU threshold, and each class's AP at the lowest.

        Both are NaN without objects.
        """
        object_counts = np.bincount(self.object_classes, weights[self.object_scans], self.shape[1])
        true_sums, false_sums = (np.append(0, weights[scans].cumsum()) for scans in (self.true_scans, self.false_scans))
        true = true_sums[1:] - true_sums[self.true_starts]
        false = false_sums[self.false_stops] - false_sums[self.false_starts]
        # Complex numbers are ordered by their real part first, which restarts the maximum at each curve.
        keys = 1j * (true / np.maximum(true + false, 1)) - self.curves
        envelope = np.maximum.accumulate(keys[::-1])[::-1].imag
        recalls = (true / np.maximum(object_counts, 1)[self.classes]).astype(self.recall_type)
        reached = np.searchsorted(RECALLS, recalls, side="right")
        point_counts = np.where(self.is_first, reached, np.diff(reached, prepend=0))
        sums = np.bincount(self.curves, envelope * point_counts, math.prod(self.shape)).reshape(self.shape)
        by_class = np.where(object_counts > 0, sums[0] / len(RECALLS), np.nan)
        return sums.sum(1) / len(RECALLS) / (np.count_nonzero(object_counts) or np.nan), by_class


def build_scorer(
    matches: Matches, classes: Sequence[int], size: tuple[float, float], nndetection: bool, by_class: bool = False
) -> Scorer:
    """Return the main metrics as a function of the scans' weights. AP is a mean over classes; FROC pools them."""
    single_class = classes[0] if len(classes) == 1 else None
    recall_type = np.float32 if nndetection else np.float64  # decides whether 7 of 10 reaches recall 0.70
    precision = AveragePrecision([sort_detections(matches, class_id, size) for class_id in classes], recall_type)
    pooled = sort_detections(matches, single_class, size)
    scores, positive = compute_scan_scores(matches, single_class)
    scan_roc, is_scored = RocRanking(positive[:, None], scores[:, None]), matches.find_known_scans(classes).any(0)

    def compute_metrics(weights: np.ndarray) -> dict[str, float]:
        ap, class_ap = precision.compute_means(weights)
        return {
            "ap_iou_0.1": ap[0],
            "ap_iou_0.5": ap[-1],
            "map_iou_0.1_0.5": ap.mean(),
            "froc": pooled.compute_froc(weights),
            "scan_auc": scan_roc.compute_auc(weights * is_scored)[0],
            **(to_class_metrics(class_ap) if by_class else {}),
        }

    return compute_metrics


def compute_operating_points(matches: Matches) -> list[dict[str, float | None]]:
    """For each false-positive rate, return the most sensitive score threshold (inclusive) that stays within it."""
    rates, sensitivities, scores = sort_detections(matches).compute_froc_curve(np.ones(matches.scans))
    indices = np.searchsorted(rates, FALSE_POSITIVE_RATES, side="right") - 1
    return [
        {
            "false_positives_per_scan": rate,
            "threshold": to_json_number(scores[i]),
            "sensitivity": to_json_number(sensitivities[i]),
        }
        for rate, i in zip(FALSE_POSITIVE_RATES, indices)
    ]


def count_outcomes(matches: Matches, class_ids: Sequence[int]) -> OutcomeCounts:
    """Count the outcomes at IoU 0.1, if all detections of `matches` are kept."""
    counts = np.zeros((3, len(class_ids), matches.scans), int)
    for row, class_id in enumerate(class_ids):
        ranking = sort_detections(matches, class_id)
        scans = ranking.scans[ranking.true[0]], ranking.object_scans, ranking.scans[ranking.false[0]]
        counts[:, row] = [np.bincount(indices, minlength=matches.scans) for indices in scans]
    true, objects, false = counts
    return OutcomeCounts(true, objects - true, false, matches.find_known_scans(class_ids))


def summarise_accepted(
    matches: Matches, class_ids: Sequence[int], patients: Sequence[str], resample_count: int
) -> dict[str, Any]:
    return summarise_outcomes(count_outcomes(matches, class_ids), class_ids, patients, resample_count)


def summarise_detection(
    matches: Matches,
    case_ids: Sequence[str],
    classes: dict[int, str],
    patients: Sequence[str],
    nndetection: bool = False,
    resample_count: int = RESAMPLE_COUNT,
) -> dict[str, Any]:
    """Return the metrics that `evaluate --json` prints. An undefined metric is None."""

    def compute_metrics(class_ids: Sequence[int], size: tuple[float, float] = (0, np.inf)) -> dict[str, Any]:
        values = build_scorer(matches, class_ids, size, nndetection)(np.ones(matches.scans))
        objects = int(_is_in_size_range(matches.objects.boxes[np.isin(matches.objects.classes, class_ids)], size).sum())
        return {**{key: to_json_number(value) for key, value in values.items()}, "objects": objects}

    ids, overall = list(classes), build_scorer(matches, list(classes), (0, np.inf), nndetection)
    by_size = {name: compute_metrics(ids, size) for name, size in SIZE_BINS.items()}
    return {
        **compute_metrics(ids),
        "cases": matches.scans,
        "convention": "nndetection" if nndetection else "exact",
        "intervals": compute_intervals(overall, patients, resample_count) if resample_count else {},
        "operating_points": compute_operating_points(matches),
        "by_class": {
            str(n): {"label": name, **compute_metrics([n]), "unknown": len(matches.unknown_scans.get(n, ()))}
            for n, name in classes.items()
        },
        "by_size": {name: {k: v for k, v in row.items() if k != "scan_auc"} for name, row in by_size.items()},
        "scan_scores": dict(zip(case_ids, compute_scan_scores(matches)[0].tolist())),
    }
