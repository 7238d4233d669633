"""Which tiles of a scan need more passes of a detector."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from nnattn_core.screening import shrink_margin
from nnattn_core.thresholds import MIN_OBJECTS, FrocCurve

MIN_VIEW_SCORE = 0.05  # a pass's lower scores count as 0 in the ensemble
DEFAULT_RELEVANT_SCORE = 0.1  # without held-out objects
LOG_SCORE_MARGIN = math.log(2)  # one pass may score an object at half the ensemble's score
# An object in a settled tile keeps the score of fewer passes. That changes part of its precision in AP, and may move it
# across one of FROC's seven rates, the highest of which is 8 false positives or about 16 tiles.
PRECISION_CHANGE, FROC_CHANGE, FROC_TILE_COUNT, NEGLIGIBLE_CHANGE = 0.4, 1 / 7, 16, 0.003
# A tile that scores this many times the scan's median tile gets this many passes, in case the first missed an object.
OUTLIER_FACTOR, OUTLIER_PASS_COUNT = 2, 4
FULL_SCREENING_TILE_COUNT = 48  # a smaller scan is cheap, and its low scores rank high, so it is screened less
TIP_FRACTION = 0.75  # of the overlap between tiles


class HeldOutScores(NamedTuple):
    """Each class's threshold, the ascending `scores` of the held-out objects, and the `fractions` that have them."""

    thresholds: np.ndarray
    scores: np.ndarray = np.zeros(0)
    fractions: np.ndarray = np.zeros(0)
    objects_per_scan: float = 1

    @staticmethod
    def from_curve(curve: FrocCurve | None, thresholds: Sequence[float]) -> "HeldOutScores":
        if curve is None or max(curve.true_positives, default=0) < MIN_OBJECTS:
            return HeldOutScores(np.minimum(thresholds, DEFAULT_RELEVANT_SCORE))
        fractions = np.diff(curve.true_positives, prepend=0) / curve.object_count
        objects_per_scan = curve.object_count / curve.case_count
        return HeldOutScores(np.array(thresholds), np.flip(curve.scores), fractions[::-1], objects_per_scan)

    def find_relevant_scores(self, tile_scores: np.ndarray, scale: float) -> np.ndarray:
        """Return each class's lowest score that matters: its threshold, or less if weaker objects still rank high.

        `tile_scores` (tiles, classes) are top scores. Each row stands for `scale` tiles of the scan.
        """
        top_scores = np.sort(tile_scores.max(1))
        tile_counts = scale * (len(top_scores) - np.searchsorted(top_scores, self.scores))
        is_confident = (tile_scores >= self.thresholds.max()).any(1)
        confident_count = max(scale * np.count_nonzero(is_confident), self.objects_per_scan)
        precisions = confident_count / np.maximum(tile_counts, confident_count)
        is_within_froc = tile_counts <= confident_count + FROC_TILE_COUNT
        changes = np.maximum(PRECISION_CHANGE * precisions, FROC_CHANGE * is_within_froc)
        is_relevant = np.cumsum(self.fractions * changes) > NEGLIGIBLE_CHANGE
        return np.minimum(self.thresholds, self.scores[is_relevant].min(initial=1))


class TileScreening:
    """The state and the rules for the `tiles` (T, 6) of one scan."""

    def __init__(self, held_out: HeldOutScores, tiles: np.ndarray) -> None:
        self.held_out, self.tile_count = held_out, len(tiles)
        self.strength = min(1, len(tiles) / FULL_SCREENING_TILE_COUNT)
        self.starts_by_axis = [np.unique(starts) for starts in tiles.T[:3]]
        self.first_scores: list[np.ndarray] = []
        self.levels: tuple[np.ndarray, float] | None = None

    def add_first_scores(self, scores: np.ndarray) -> None:
        """Record a tile's top score of each class in its first pass."""
        self.first_scores.append(scores)
        self.levels = None

    def _compute_levels(self) -> tuple[np.ndarray, float]:
        """Return the classes' relevant scores and the outliers' score, as far as the tiles so far show them."""
        tile_scores = np.array(self.first_scores)
        relevant_scores = self.held_out.find_relevant_scores(tile_scores, self.tile_count / len(tile_scores))
        outlier_score = OUTLIER_FACTOR * median_low(set(tile_scores.max(1).tolist()))  # all tiles of air count as one
        return np.maximum(self.strength * relevant_scores, MIN_VIEW_SCORE), max(outlier_score, MIN_VIEW_SCORE)

    def compute_tip_lengths(self, tile: np.ndarray) -> np.ndarray:
        """Return, for each of the six borders, how far an object may reach into `tile` and be left to its neighbour."""
        lengths = np.zeros(6)
        for axis, starts in enumerate(self.starts_by_axis):
            index, size = int(np.searchsorted(starts, tile[axis])), tile[axis + 3] - tile[axis]
            overlaps = np.pad(size - np.diff(starts), 1)
            lengths[[axis, axis + 3]] = overlaps[index : index + 2]
        return self.strength * TIP_FRACTION * lengths

    def is_settled(self, top_scores: list[np.ndarray]) -> bool:
        """The mean of the passes' top scores of a class is an upper bound of each merged detection's score."""
        relevant_scores, outlier_score = self.levels = self.levels or self._compute_levels()
        limits = relevant_scores / math.exp(shrink_margin(LOG_SCORE_MARGIN, len(top_scores)))
        if len(top_scores) < OUTLIER_PASS_COUNT:
            limits = np.minimum(limits, outlier_score)
        mean_scores = np.mean(top_scores, 0)
        return bool((mean_scores < limits).all())


def find_tips(boxes: np.ndarray, size: np.ndarray, tip_lengths: np.ndarray) -> np.ndarray:
    """Return whether each box, in a tile of `size`, is cut by a border and stays within that border's tip length."""
    low, high = boxes[:, :3], boxes[:, 3:]
    border_distances, reaches = np.hstack([low, size - high]), np.hstack([high, size - low])
    return ((border_distances < 1) & (reaches < tip_lengths) & (tip_lengths > 0)).any(1)
