"""Cropping to the non-zero region, normalisation, and resampling as one banded matrix product per axis."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cc3d
import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.io.image_checks import MAX_VOXELS
from nnattn_core.io.sources import Scan

if TYPE_CHECKING:
    from torch import Tensor

BAND_ROWS = 48


def compute_resampled_shape(shape: np.ndarray, spacing: np.ndarray, target: Sequence[float]) -> np.ndarray:
    return np.maximum(np.round(shape * spacing / np.array(target)), 1).astype(int)


def require_resamplable(path: Scan, shape: np.ndarray, spacing: np.ndarray, target: Sequence[float]) -> None:
    new = compute_resampled_shape(shape, spacing, target)
    if new.prod(dtype=float) > MAX_VOXELS:
        cause = f"has spacing {spacing.round(3).tolist()}; at {list(target)} mm it would be {new.tolist()} voxels"
        raise InputError(path, cause, "check that the header's spacing is in millimetres")


def normalise_scan(scan: np.ndarray, schemes: Sequence[Any], mask: np.ndarray | None) -> np.ndarray:
    """Return a float32 copy of (C, D, H, W), with one of nnU-Net's `schemes` applied to each channel.

    `mask` (D, H, W) is negative on the voxels that a masked scheme leaves out.
    """
    image = np.array(scan, dtype=np.float32, order="C")
    for values, scheme in zip(image, schemes):
        values[:] = scheme.run(values, mask)
    return image


def _compute_linear_weights(old: int, new: int) -> np.ndarray:
    """(new, old) weights of linear interpolation, widened when shrinking so that no voxel is skipped."""
    distance = (np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5)
    weights = np.clip(1 - np.abs(distance) / max(old / new, 1), 0, None)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def resample_image[Image: (np.ndarray, Tensor)](image: Image, shape: Sequence[int]) -> Image:
    """Resample (C, D, H, W) to `shape`, preserving its extent. Boxes therefore scale by the ratio of the shapes."""
    return apply_weights(
        image, [None if old == new else _compute_linear_weights(old, new) for old, new in zip(image.shape[1:], shape)]
    )


def apply_weights[Image: (np.ndarray, Tensor)](image: Image, weights: Sequence[np.ndarray | None]) -> Image:
    """Multiply each spatial axis of (C, D, H, W) by its (new, old) matrix in `weights`, unless that is None."""
    matrices = [(axis, matrix) for axis, matrix in enumerate(weights, 1) if matrix is not None]
    # Shrinking first keeps the intermediate arrays small.
    for axis, matrix in sorted(matrices, key=lambda pair: np.divide(*pair[1].shape)):
        if isinstance(image, np.ndarray):
            image = _multiply_banded(image, matrix, axis)
        else:  # on a GPU, one dense product is faster than many small ones
            image = (image.movedim(axis, -1).contiguous() @ image.new_tensor(matrix).T).movedim(-1, axis)
    return image


def _multiply_banded(image: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    """The weights lie in a narrow band, so a few rows at a time skip most of the zeros."""
    before, after = image.shape[:axis], image.shape[axis + 1 :]
    source = image.reshape(math.prod(before), matrix.shape[1], -1)
    result = np.empty((len(source), len(matrix), source.shape[2]), np.result_type(image, matrix))
    for start in range(0, len(matrix), BAND_ROWS):
        rows = slice(start, start + BAND_ROWS)
        nonzero_columns = np.flatnonzero(matrix[rows].any(0))
        columns = slice(nonzero_columns[0], nonzero_columns[-1] + 1)
        band, inputs, outputs = matrix[rows, columns], source[:, columns], result[:, rows]
        if after:
            np.matmul(band, inputs, out=outputs)
        else:
            np.matmul(inputs.squeeze(2), band.T, out=outputs.squeeze(2))
    return result.reshape(*before, len(matrix), *after)


def compute_nonzero_bounds(image: np.ndarray) -> list[list[int]]:
    """Return nnU-Net's crop of (C, D, H, W): the start and stop along each axis. An all-zero scan is not cropped."""
    nonzero = (image != 0).any(0)
    lines, columns = nonzero.any(2), nonzero.any((0, 1))
    indices_by_axis = map(np.flatnonzero, (lines.any(1), lines.any(0), columns))
    return [
        [int(indices[0]), int(indices[-1]) + 1] if len(indices) else [0, length]
        for indices, length in zip(indices_by_axis, nonzero.shape)
    ]


def compute_outside_mask(image: np.ndarray) -> np.ndarray:
    """Return the mask (D, H, W) of voxels that are 0 in all channels and connected to the border by such voxels."""
    empty = np.ascontiguousarray((image == 0).all(0))
    if not empty.any():
        return empty
    components, count = cc3d.connected_components(empty, connectivity=6, return_N=True)
    touches_border = np.zeros(count + 1, bool)
    for axis in range(3):
        touches_border[components.take([0, -1], axis)] = True
    touches_border[0] = False
    for plane, component_ids in zip(empty, components):  # indexing with the full volume would convert it to int64
        plane[:] = touches_border[component_ids]
    return empty
