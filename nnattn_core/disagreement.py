"""How much the folds of an ensemble disagree on one scan. One rule serves detectors, U-Nets and 2D systems.

Each fold gives a vector of confidences: one for each object, for each voxel and foreground class, or for each class of
an image. The disagreement is 1 minus the soft Dice of two folds' vectors, pooled over all pairs of folds. Scores of
0.6 and 0.4 therefore count little, and 1 and 0 count fully.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nnattn_core.runs import Run

# A scan is flagged if its folds' agreement is below this fraction of the run's held-out score. The folds of a weak
# model disagree on every scan.
MIN_AGREEMENT_FRACTION = 0.5
SCORE_KEYS = ("ap_iou_0.1", "dice", "accuracy")  # of metrics.json; the first that it has is the run's score
EXPORT_KEY = "max_disagreement"


class Moments(NamedTuple):
    """Of `fold_count` confidence vectors: the sum of their squared norms, and the squared norm of their sum."""

    fold_count: int
    sum_of_squares: float
    square_of_sum: float


@dataclass
class FoldComparison:
    """Accumulates the tiles of one scan. `prior_size` counts as agreed, so that one small finding flags no scan."""

    prior_size: float
    size: float = 0.0
    difference: float = 0.0

    def add_moments(self, moments: Moments, weight: float = 1.0) -> None:
        """Add the means of |a|^2 + |b|^2 and of |a - b|^2 over all pairs of vectors a, b."""
        fold_count, sum_of_squares, square_of_sum = moments
        if fold_count > 1:
            self.size += weight * 2 * sum_of_squares / fold_count
            self.difference += weight * (fold_count * sum_of_squares - square_of_sum) / math.comb(fold_count, 2)

    def compute_disagreement(self) -> float:
        return max(0.0, self.difference / (self.size + self.prior_size))  # rounding may give less than 0


def compute_class_disagreement(probabilities: np.ndarray, multi_label: bool) -> float | None:
    """Return the disagreement of an image's `probabilities` (folds, classes), or None for a single fold."""
    if (fold_count := len(probabilities)) < 2:
        return None
    # Exclusive classes give only one finding, which a prior of 1 for each pair of folds would always outweigh.
    comparison = FoldComparison(1 if multi_label else 1 / math.comb(fold_count, 2))
    squares = np.square(probabilities).sum(), np.square(probabilities.sum(0)).sum()
    comparison.add_moments(Moments(fold_count, *map(float, squares)))
    return comparison.compute_disagreement()


def read_max_disagreement(source: Run) -> float:
    """Return the limit of a run or an export. A model without a readable score gets that of a perfect one."""
    if source.exists and EXPORT_KEY in (content := source.read()):
        return content[EXPORT_KEY]
    score = 1.0
    with suppress(InputError, AttributeError, TypeError, ValueError):
        scores = read_json(source.path / "metrics.json")
        score = next((float(scores[key]) for key in SCORE_KEYS if scores.get(key) is not None), score)
    return round(1 - MIN_AGREEMENT_FRACTION * score, 2)


def describe_disagreement(disagreement: float | None, limit: float = 1 - MIN_AGREEMENT_FRACTION) -> list[str]:
    """Return a description if `disagreement` exceeds `limit`; otherwise an empty list."""
    if disagreement is None or disagreement <= limit:
        return []
    return [f"the folds' disagreement, {disagreement:.2f}, exceeds {limit:g}"]
