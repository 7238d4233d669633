"""The rules for the backbone's stages, and which of their maps a detector reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nndet_detr.planning.plan import count_map_cells
from nndet_detr.planning.statistics import ObjectStatistics

MAX_STAGES = 6


class ModelTraits(NamedTuple):
    """How a model's planning differs from nnDETR's.

    It uses its last `levels` maps (0: as many as the object sizes need), of which the finest has at most `max_cells`.
    The factors scale the query count and the learning rate; `decoder_layers` is a minimum. Learned queries, unlike
    selected ones, must each specialise in a region, which takes many steps on small patches.
    """

    levels: int
    max_cells: float
    query_factor: float
    learning_rate_factor: float
    decoder_layers: int
    has_learned_queries: bool = False


MODEL_TRAITS = {
    "nndetr": ModelTraits(0, np.inf, 1, 1, 1),
    "dino": ModelTraits(3, 32**3, 1, 0.5, 2),
    "conditional-detr": ModelTraits(1, 12**3, 0.6, 0.75, 3, has_learned_queries=True),
    "detr": ModelTraits(1, 12**3, 0.3, 0.75, 3, has_learned_queries=True),
}


def _compute_cube_edge(sizes: np.ndarray) -> np.ndarray:
    return np.cbrt(sizes.prod(-1))


def _compute_halving_strides(spacing: np.ndarray, patch: np.ndarray, min_cells: int) -> list[np.ndarray]:
    """Return strides that halve the patch until no axis can be halved and retain `min_cells` cells."""
    strides, total = [], np.ones(3, int)
    while (can_halve := patch / total >= 2 * min_cells).any():
        cell = spacing * total
        # An axis of thick slices is halved only once the other axes have a similar spacing.
        strides.append(np.where(can_halve & (cell < 1.9 * cell[can_halve].min()), 2, 1))
        total = total * strides[-1]
    return strides


def choose_plain_strides(spacing: np.ndarray, patch: np.ndarray) -> tuple[list[np.ndarray], str]:
    strides = [np.ones(3, int), *_compute_halving_strides(spacing, patch, 4)[: MAX_STAGES - 1]]
    return strides, "full resolution first, then halving while 4 cells an axis remain, as in nnDetection"


def choose_object_strides(
    statistics: ObjectStatistics, spacing: np.ndarray, patch: np.ndarray, traits: ModelTraits, full_resolution: bool
) -> tuple[list[np.ndarray], str]:
    strides = _compute_halving_strides(spacing, patch, 2)
    totals = np.cumprod(strides, 0)
    large_size = np.percentile(_compute_cube_edge(np.minimum(statistics.sizes / spacing, patch)), 99)
    stage_count = int(np.clip(1 + np.sum(large_size > 3 * _compute_cube_edge(totals)), 3, MAX_STAGES))
    if traits.levels:
        oversized_count = int(np.sum(count_map_cells(patch.tolist(), np.array(strides).tolist()) > traits.max_cells))
        first_level = max(oversized_count, _find_finest_level(statistics, spacing, totals))
        stage_count = max(stage_count, first_level + traits.levels)
    total = totals[:stage_count][-1]
    cell_count = large_size / _compute_cube_edge(total)
    reason = f"down to {total.tolist()}, where large objects (99th percentile) span {cell_count:.1f} cells"
    if full_resolution:
        return [np.ones(3, int), *strides[:stage_count]], f"full resolution for the small objects' masks, then {reason}"
    return strides[:stage_count], reason


def choose_kernels(spacing: np.ndarray, strides: np.ndarray) -> tuple[np.ndarray, str]:
    cells = spacing * np.cumprod(strides, 0)
    flat = (cells > 2 * cells.min(1, keepdims=True)) & (strides == 1)
    return np.where(flat, 1, 3), "3, or 1 along an axis while its cells are over twice as long as the others"


def _find_finest_level(statistics: ObjectStatistics, spacing: np.ndarray, totals: np.ndarray) -> int:
    # Small objects need 1.5 cells; the smallest are still detected at half a cell.
    longest = min(statistics.compute_size_percentile(10) / 1.5, 2 * statistics.compute_size_percentile(2))
    return max(int(np.sum(_compute_cube_edge(totals * spacing) <= longest)) - 1, 0)


def choose_first_level(
    statistics: ObjectStatistics, spacing: np.ndarray, strides: np.ndarray, traits: ModelTraits, min_level: int
) -> tuple[int, str]:
    totals = np.cumprod(strides, 0)
    level = (
        len(strides) - traits.levels
        if traits.levels
        else min(_find_finest_level(statistics, spacing, totals), len(strides) - 2)
    )
    level = max(level, min(min_level, len(strides) - 1))
    cells = statistics.compute_size_percentile(10) / _compute_cube_edge(totals[level] * spacing)
    return level, f"finest stride {totals[level].tolist()}: small objects (10th percentile) span {cells:.1f} cells"
