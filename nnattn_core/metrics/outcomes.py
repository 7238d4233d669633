"""Sensitivity and false positives per scan of a model's decisions, for detections, components and 2D labels alike."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnattn_core.metrics.statistics import compute_intervals, to_json_number

OUTCOME_KEYS = ("true_positives", "false_negatives", "false_positives")


class OutcomeCounts(NamedTuple):
    """Arrays (classes, cases). The counts are 0 where a class is not `is_known`."""

    true_positives: np.ndarray
    false_negatives: np.ndarray
    false_positives: np.ndarray
    is_known: np.ndarray


def compute_rate_factors(is_known: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the factor that turns each class's count per scan into its count per scan in which it `is_known`."""
    return weights.sum() / np.maximum(is_known @ weights, 1)


def _compute_rates(counts: OutcomeCounts, weights: np.ndarray) -> dict[str, float]:
    true, missed, false, known = (values @ weights for values in counts)
    false_count = false @ compute_rate_factors(counts.is_known, weights) if known.any() else np.nan
    return {
        "sensitivity": true.sum() / (true.sum() + missed.sum() or np.nan),
        "false_positives_per_scan": false_count / weights.sum(),
    }


def summarise_outcomes(
    counts: OutcomeCounts, class_keys: Sequence[object], patients: Sequence[str], resample_count: int
) -> dict[str, Any]:
    """Return the rates of `at_threshold`, for the pooled classes and for each."""
    counts = OutcomeCounts(*(np.asarray(values, float) for values in counts))

    def compute_class_rates(rows: slice) -> dict[str, float | None]:
        rates = _compute_rates(OutcomeCounts(*(values[rows] for values in counts)), np.ones(len(patients)))
        return {key: to_json_number(value) for key, value in rates.items()}

    return {
        **compute_class_rates(slice(None)),
        **{key: int(values.sum()) for key, values in zip(OUTCOME_KEYS, counts)},
        "intervals": compute_intervals(partial(_compute_rates, counts), patients, resample_count)
        if resample_count
        else {},
        "by_class": {str(key): compute_class_rates(slice(row, row + 1)) for row, key in enumerate(class_keys)},
    }
