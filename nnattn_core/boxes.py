"""Boxes, as numpy arrays or torch tensors of shape (..., 6): three minima, then three maxima.

Voxel n spans [n, n + 1), so an object on voxels 4 to 6 has minimum 4 and maximum 7. Functions of two boxes
broadcast: pass `a[:, None]` and `b[None]` for all pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Sequence, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", np.ndarray, "torch.Tensor")
EPSILON = 1e-9


def _get_array_module(array: object) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch  # imported here, so that evaluation does not load torch

    return torch


def from_corners(low: Array, high: Array) -> Array:
    library = _get_array_module(low)
    return library.concatenate([low, high], -1) if library is np else library.cat([low, high], -1)


def _split_corners(boxes: Array) -> tuple[Array, Array]:
    """Return the minima and maxima. In torch, one `split` has a cheaper backward pass than two slices."""
    low, high = (boxes[..., :3], boxes[..., 3:]) if isinstance(boxes, np.ndarray) else boxes.split([3, 3], -1)
    return low, high


def get_sizes(boxes: Array) -> Array:
    low, high = _split_corners(boxes)
    return high - low


def get_centres(boxes: Array) -> Array:
    low, high = _split_corners(boxes)
    return (low + high) / 2


def from_centres(centre: Array, size: Array) -> Array:
    half = size / 2
    return from_corners(centre - half, centre + half)


def _split_coordinates(boxes: Array, dimensions: int) -> tuple[Array, Array]:
    """Return the minima and maxima as (3, ...), since arithmetic along a last axis of length 3 is slow."""
    boxes = boxes[(None,) * (dimensions - boxes.ndim)] if boxes.ndim < dimensions else boxes
    if isinstance(boxes, np.ndarray):
        coordinates = np.moveaxis(boxes, -1, 0).copy()
        return coordinates[:3], coordinates[3:]
    low, high = boxes.movedim(-1, 0).contiguous().chunk(2)
    return low, high


def _compute_volume(low: Array, high: Array) -> Array:
    depth, height, width = (high - low).clip(min=0)
    return depth * height * width


def compute_volumes(boxes: Array) -> Array:
    return _compute_volume(*_split_coordinates(boxes, boxes.ndim))


def intersect_boxes(a: Array, b: Array) -> Array:
    """Return the intersection box. It has a size <= 0 if `a` and `b` are disjoint."""
    library = _get_array_module(a)
    return from_corners(library.maximum(a[..., :3], b[..., :3]), library.minimum(a[..., 3:], b[..., 3:]))


def _compute_iou(a: Array, b: Array, generalized: bool) -> Array:
    library, dimensions = _get_array_module(a), max(a.ndim, b.ndim)
    (a_low, a_high), (b_low, b_high) = _split_coordinates(a, dimensions), _split_coordinates(b, dimensions)
    overlap = _compute_volume(library.maximum(a_low, b_low), library.minimum(a_high, b_high))
    union = (_compute_volume(a_low, a_high) + _compute_volume(b_low, b_high) - overlap).clip(min=EPSILON)
    if not generalized:
        return overlap / union
    hull = _compute_volume(library.minimum(a_low, b_low), library.maximum(a_high, b_high)).clip(min=EPSILON)
    return overlap / union - (hull - union) / hull


def compute_iou(a: Array, b: Array) -> Array:
    return _compute_iou(a, b, generalized=False)


def compute_generalized_iou(a: Array, b: Array) -> Array:
    """IoU minus the fraction of the enclosing box that is outside the union; in (-1, 1]."""
    return _compute_iou(a, b, generalized=True)


def mirror_boxes(boxes: np.ndarray, axes: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """The boxes in an array of `shape` that was flipped along `axes`."""
    mirrored = boxes.copy()
    for axis in axes:
        mirrored[..., axis] = shape[axis] - boxes[..., axis + 3]
        mirrored[..., axis + 3] = shape[axis] - boxes[..., axis]
    return mirrored


def round_to_voxels(boxes: np.ndarray) -> np.ndarray:
    """Round coordinates to voxel boundaries. A box that would become empty becomes the voxel at its centre."""
    rounded, voxel = boxes.round(), np.floor(get_centres(boxes))
    return np.where(np.tile(get_sizes(rounded) > 0, 2), rounded, from_corners(voxel, voxel + 1))


def from_nndetection(boxes: Array) -> Array:
    """nnDetection orders a box (min 0, min 1, max 0, max 1, min 2, max 2), and starts it one voxel early."""
    # Slices, since a list of indices would be copied to the GPU in every step.
    return from_corners(
        from_corners(boxes[..., :2], boxes[..., 4:5]) + 1, from_corners(boxes[..., 2:4], boxes[..., 5:])
    )


def to_nndetection(boxes: Array) -> Array:
    return from_corners(boxes[..., :3] - 1, boxes[..., 3:])[..., [0, 1, 3, 4, 2, 5]]


def from_shape(shape: Sequence[int]) -> np.ndarray:
    return np.array([0, 0, 0, *shape], dtype=float)


@dataclass(frozen=True)
class Detections:
    """Scored boxes of one scan or patch: `boxes` (N, 6), `classes` (N,) and `scores` (N,).

    `masks` (N,) is None unless the detector learned from masks. On a file's grid, each is a boolean `Mask` within the
    scan. Masks may overlap, and may be empty.
    """

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> Detections:
        masks = None if self.masks is None else self.masks[index]
        return Detections(self.boxes[index], self.classes[index], self.scores[index], masks)

    def sort_by_score(self) -> Detections:
        return self[np.argsort(-self.scores, kind="stable")]

    @staticmethod
    def concatenate(parts: Sequence[Detections]) -> Detections:
        masks = [part.masks for part in parts if part.masks is not None]
        return Detections(
            np.concatenate([np.zeros((0, 6)), *(part.boxes for part in parts)]),
            np.concatenate([np.zeros(0, int), *(part.classes for part in parts)]),
            np.concatenate([np.zeros(0), *(part.scores for part in parts)]),
            np.concatenate(masks) if masks else None,
        )
