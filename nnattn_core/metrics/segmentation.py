"""Overlap and surface metrics of label maps."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from nnattn_core.data.objects import ObjectRule, select_values
from nnattn_core.metrics.components import ComponentMatches, match_components
from nnattn_core.metrics.outcomes import OUTCOME_KEYS, OutcomeCounts, summarise_outcomes
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, Scorer, compute_intervals, to_class_metrics, to_json_number
from nnattn_core.metrics.surfaces import compute_surface_scores

SCORES = ("dice", "precision", "recall", "surface_distance_mm", "hausdorff_95_mm", "surface_dice")
CLASS_METRICS = ("recall", "surface_distance_mm")  # compared for each class, besides Dice
VOXEL_KEYS = ("predicted_voxels", "reference_voxels")
# Receives a label, the region of the label maps that holds it, and the components in that region.
ComponentCallback = Callable[[int, tuple[slice, ...], ComponentMatches], None]


def score_case(
    predicted: np.ndarray,
    reference: np.ndarray,
    spacing: np.ndarray,
    rule: ObjectRule,
    tolerance_mm: float,
    predicted_values: Mapping[int, list[int]] | None = None,
    unknown_labels: Collection[int] = (),
    on_components: ComponentCallback | None = None,
) -> dict[str, dict[str, Any]]:
    """Return the metrics of each class. Voxels that the reference marks as ignored are background in both maps.

    `predicted_values` gives each class's values in `predicted`, if they are not those of `rule`. The classes in
    `unknown_labels` have None for every key.
    """
    if rule.ignore is not None:
        predicted = np.where(reference == rule.ignore, 0, predicted)
    # Each class is scored inside its bounding box, so that many classes cost little more than one.
    regions = [ndimage.find_objects(mask.T) for mask in (predicted, reference)]
    scores = {str(label): dict.fromkeys((*SCORES, *VOXEL_KEYS, *OUTCOME_KEYS)) for label in rule.classes}
    for label in (label for label in rule.classes if label not in unknown_labels):
        values = (
            predicted_values[label] if predicted_values else rule.get_mask_values(label),
            rule.get_mask_values(label),
        )
        class_regions = [
            boxes[n - 1] for boxes, numbers in zip(regions, values) for n in numbers if n <= len(boxes) and boxes[n - 1]
        ]
        box = tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*class_regions))[::-1]
        box = box or (slice(0, 0),) * 3
        masks = [select_values(mask[box], numbers) for mask, numbers in zip((predicted, reference), values)]
        scores[str(label)] |= _score_class(*masks, spacing=spacing, tolerance_mm=tolerance_mm)
        components = match_components(*masks)
        scores[str(label)] |= zip(OUTCOME_KEYS, components.count_outcomes())
        if on_components:
            on_components(label, box, components)
    return scores


def score_overlaps(
    predicted: np.ndarray,
    reference: np.ndarray,
    values_by_class: Mapping[int, tuple[list[int], list[int]]],
    ignore_value: int | None,
    unknown_classes: Collection[int] = (),
) -> dict[str, dict[str, Any]]:
    """Like `score_case` without surfaces and components, in one pass. A class has a list of values in each map."""
    base, pair_counts = int(reference.max()) + 1, Counter[int]()
    for predicted_slice, reference_slice in zip(predicted.T, reference.T):
        is_labelled = np.logical_or(predicted_slice, reference_slice)
        codes = predicted_slice[is_labelled].astype(np.int64) * base + reference_slice[is_labelled].astype(np.int64)
        pair_counts.update(dict(zip(*(part.tolist() for part in np.unique_counts(codes)))))
    predicted_values, reference_values = np.divmod(np.array(list(pair_counts), int), base)
    counts = np.array(list(pair_counts.values()), int) * (reference_values != ignore_value)
    scores = {}
    for class_id, values in values_by_class.items():
        is_predicted, is_present = np.isin(predicted_values, values[0]), np.isin(reference_values, values[1])
        selections = is_predicted, is_present, is_predicted & is_present
        row = _score_counts(*(int(counts[selection].sum()) for selection in selections))
        scores[str(class_id)] = dict.fromkeys(row) if class_id in unknown_classes else row
    return scores


def _score_counts(predicted_count: int, reference_count: int, overlap_count: int) -> dict[str, Any]:
    return {
        "dice": 2 * overlap_count / (predicted_count + reference_count) if predicted_count or reference_count else None,
        "precision": overlap_count / predicted_count if predicted_count else None,
        "recall": overlap_count / reference_count if reference_count else None,
        "surface_distance_mm": None,
        "hausdorff_95_mm": None,
        "surface_dice": None,
        "predicted_voxels": predicted_count,
        "reference_voxels": reference_count,
    }


def _score_class(*masks: np.ndarray, spacing: np.ndarray, tolerance_mm: float) -> dict[str, Any]:
    predicted, reference = masks
    predicted_count, reference_count, overlap_count = (
        int(np.count_nonzero(mask)) for mask in (predicted, reference, predicted & reference)
    )
    scores = _score_counts(predicted_count, reference_count, overlap_count)
    if predicted_count and reference_count:
        scores |= compute_surface_scores(reference, predicted, spacing, tolerance_mm)
    elif predicted_count or reference_count:
        scores["surface_dice"] = 0.0
    return scores


def stack_columns(
    by_case: Mapping[str, Mapping[str, Any]], classes: Collection[int], keys: Sequence[str]
) -> np.ndarray:
    """Return the values of `keys` as (cases, classes, keys), with NaN for None."""
    return np.array([[[case[str(n)][key] for key in keys] for n in classes] for case in by_case.values()], float)


def stack_case_scores(by_case: Mapping[str, Mapping[str, Any]], classes: Collection[int]) -> tuple[np.ndarray, ...]:
    """Return the metrics (cases, classes, SCORES), and whether a class is predicted and present (cases, classes)."""
    table = stack_columns(by_case, classes, (*SCORES, *VOXEL_KEYS))
    return table[..., :-2], table[..., -2] > 0, table[..., -1] > 0


def _compute_mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.tensordot(weights, np.nan_to_num(rows), 1) / np.tensordot(weights, ~np.isnan(rows), 1)


def compute_class_means(by_case: Mapping[str, Mapping[str, Any]], classes: Collection[int], key: str) -> np.ndarray:
    """Return each class's mean of the metric `key` over the cases where it is defined."""
    return _compute_mean(stack_case_scores(by_case, classes)[0][..., SCORES.index(key)], np.ones(len(by_case)))


def build_scorer(values: np.ndarray, present: np.ndarray, by_class: bool = False) -> Scorer:
    """With `by_class`, the scorer adds each class's Dice and `CLASS_METRICS`."""
    # One matrix product gives all sums of a bootstrap sample.
    table = np.concatenate([np.nan_to_num(values), ~np.isnan(values), present[..., None]], axis=-1).reshape(
        len(values), -1
    )

    def compute_metrics(weights: np.ndarray) -> dict[str, float]:
        sums, counts, present_counts = np.split((weights @ table).reshape(values.shape[1], -1), [len(SCORES), -1], 1)
        is_counted = (counts > 0) & (present_counts > 0)
        with np.errstate(invalid="ignore"):
            means = sums / counts
            metrics = dict(zip(SCORES, means.sum(0, where=is_counted) / is_counted.sum(0)))
        for key in ("", *CLASS_METRICS) if by_class else ():
            metrics |= to_class_metrics(means[:, SCORES.index(key or "dice")], key)
        return metrics

    return compute_metrics


def summarise_segmentation(
    by_case: Mapping[str, Mapping[str, Any]],
    classes: Mapping[int, str],
    patients: Sequence[str],
    tolerance_mm: float,
    resample_count: int = RESAMPLE_COUNT,
) -> dict[str, Any]:
    """Return the metrics that `evaluate --json` prints: means over the cases where each is defined, then classes."""
    values, predicted, present = stack_case_scores(by_case, classes)
    overall, unit_weights = build_scorer(values, present), np.ones(len(values))
    outcomes = stack_columns(by_case, classes, OUTCOME_KEYS).T
    true, missed, false = np.nan_to_num(outcomes)
    counts = OutcomeCounts(true, missed, false, ~np.isnan(outcomes[0]))
    by_class = {
        str(label): {
            "label": name,
            **dict(zip(SCORES, map(to_json_number, means))),
            "present": int(is_present.sum()),
            "missed": int((is_present & ~is_predicted).sum()),
            "spurious": int((is_predicted & ~is_present).sum()),
            "rightly_empty": int((is_known & ~is_predicted & ~is_present).sum()),
            "unknown": int((~is_known).sum()),
        }
        for (label, name), means, is_present, is_predicted, is_known in zip(
            classes.items(), _compute_mean(values, unit_weights), present.T, predicted.T, counts.is_known
        )
    }
    return {
        **{key: to_json_number(value) for key, value in overall(unit_weights).items()},
        "cases": len(values),
        "tolerance_mm": tolerance_mm,
        "intervals": compute_intervals(overall, patients, resample_count) if resample_count else {},
        "at_threshold": {
            "threshold": None,
            "source": "A label map has no threshold, so each of its connected components counts.",
            **summarise_outcomes(counts, list(classes), patients, resample_count),
        },
        "by_class": by_class,
        "by_case": dict(by_case),
    }
