"""From the queries' shapes and a tile's class maps to mask logits, and the fusion of those across tiles."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.masks import Mask, to_object_array
from nndet_detr.models.mask_head import SHAPE_NODES, compute_node_weights, compute_windows

OUTSIDE_LOGIT = -10.0
NODES = np.arange(SHAPE_NODES)


def transform_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each axis of `values` by its (new, old) matrix."""
    for matrix in matrices:
        values = values.reshape(matrix.shape[1], -1).T @ matrix.T.astype(np.float32, copy=False)
    return values.reshape([len(matrix) for matrix in matrices])


def _compute_axis_weights(windows: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    """Return each shape's weights (voxels, nodes) along one axis, on which `windows` and `bounds` are (N, 2)."""
    lengths = bounds[:, 1] - bounds[:, 0]
    stops, (low, high) = lengths.cumsum(), windows.repeat(lengths, 0).T
    voxels = np.arange(len(low)) + (bounds[:, 1] - stops).repeat(lengths)
    weights = compute_node_weights((voxels + 0.5 - low) / (high - low), NODES).astype(np.float32)
    return [weights[start:stop] for start, stop in pairwise([0, *stops.tolist()])]


def decode_masks(detections: Detections, class_maps: np.ndarray, tile: np.ndarray, shape: Sequence[int]) -> Detections:
    """Replace the shapes in `detections.masks` with the logits in each window, within `tile` and the scan."""
    assert detections.masks is not None
    windows, masks = compute_windows(detections.boxes), []
    tile_start, tile_stop = tile[:3], tile[3:]
    low, high = tile_start.clip(min=0), np.minimum(tile_stop, shape)
    limits = np.tile(low, 2), np.tile(high, 2)
    all_bounds = box.round_to_voxels(windows).astype(int).clip(*limits)
    all_weights = zip(*(_compute_axis_weights(windows[:, axis::3], all_bounds[:, axis::3]) for axis in range(3)))
    offsets = np.tile(tile_start, 2)
    crops, channels = (all_bounds - offsets).tolist(), (detections.classes % len(class_maps)).tolist()
    for nodes, weights, start, crop, channel in zip(detections.masks, all_weights, all_bounds[:, :3], crops, channels):
        logits = class_maps[(channel, *map(slice, crop[:3], crop[3:]))]
        masks.append(Mask(start, logits + transform_axes(nodes, weights) if logits.size else logits))
    return replace(detections, masks=to_object_array(masks))


@cache
def _compute_border_distances(length: int) -> np.ndarray:
    """Return 1, 2, 3, ..., 3, 2, 1. The array is shared between callers."""
    return np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1)).astype(np.float32)


def fuse_masks(masks: Sequence[Mask], scores: np.ndarray, tiles: np.ndarray) -> Mask:
    """Average one object's logits from several `tiles`, weighted by score and by the distance to the tile's border."""
    if len(masks) == 1:
        return masks[0]
    starts = np.array([mask.start for mask in masks])
    stops = starts + [mask.values.shape for mask in masks]
    start, stop, tiles = starts.min(0), stops.max(0), tiles.astype(int)
    sums, totals = np.zeros((2, *(stop - start)), np.float32)
    # Lists, since the loop reads one number at a time.
    tile_starts = tiles[:, :3]
    columns = [starts - start, stops - start, starts - tile_starts, stops - tile_starts, box.get_sizes(tiles)]
    rows = np.stack(columns, 1)
    for mask, score, (low, high, *tile_ranges) in zip(masks, scores.astype(np.float32), rows.tolist()):
        z, y, x = (_compute_border_distances(length)[first:last] for first, last, length in zip(*tile_ranges))
        weights, region = score * z[:, None, None] * y[:, None] * x, tuple(map(slice, low, high))
        sums[region] += weights * mask.values
        totals[region] += weights
    return Mask(start, np.divide(sums, totals, out=np.full_like(sums, OUTSIDE_LOGIT), where=totals > 0))
