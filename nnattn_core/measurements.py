"""The volume and diameter of instance masks, and the label image of a scan's accepted detections."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask

MAX_CHUNK_ELEMENTS = 2**22


def compute_volume_ml(values: np.ndarray, grid: Grid) -> float:
    return float(np.count_nonzero(values) * abs(np.linalg.det(grid.affine[:3, :3])) / 1000)


def compute_axial_diameter_mm(values: np.ndarray, grid: Grid) -> float:
    """Return the longest distance within one axial slice of a boolean crop along the file's axes.

    The outline passes through the midpoints of the voxels' outer faces, so n voxels in a row measure n spacings.
    """
    if not values.any():
        return 0.0
    slices = grid.to_standard_array(values[None])[0]
    row_spacing, column_spacing = grid.standard_spacing[1:]
    # Only the two ends of a row can be farthest apart. An empty row has NaN, which `fmax` skips.
    first = np.where(slices.any(2), slices.argmax(2), np.nan)
    last = slices.shape[2] - 1 - slices[..., ::-1].argmax(2) + 0 * first
    row_indices = np.arange(slices.shape[1])
    widths, step = np.full((len(row_indices),) * 2, np.nan), max(1, MAX_CHUNK_ELEMENTS // len(row_indices) ** 2)
    for start in range(0, len(slices), step):
        chunk = slice(start, start + step)
        widths = np.fmax(widths, np.fmax.reduce(np.abs(last[chunk, :, None] - first[chunk, None, :])))
    heights = np.abs(row_indices[:, None] - row_indices)
    across_rows = np.hypot((heights + 1) * row_spacing, widths * column_spacing)
    across_columns = np.hypot(heights * row_spacing, (widths + 1) * column_spacing)
    return float(np.nanmax([across_rows, across_columns]))


def measure_mask(values: np.ndarray, grid: Grid) -> dict[str, float]:
    """The volume has significant digits, not decimals, since a voxel of a microscope is under 1e-9 ml."""
    sizes = {"volume_ml": compute_volume_ml(values, grid), "diameter_mm": compute_axial_diameter_mm(values, grid)}
    return {key: float(f"{size:.7g}") for key, size in sizes.items()}


def draw_masks(
    shape: Sequence[int], masks: dict[int, Mask], depths: dict[int, int]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return the label image of `masks`, whose keys are its values, and the part of each mask's `values` that it keeps.

    A shared voxel goes to the lowest key. A mask of a greater depth, as of a nested class, is drawn over the others,
    and these keep the voxels below it.
    """
    labels = np.zeros(shape, np.min_scalar_type(max(masks, default=0)), order="F")
    visible_values: dict[int, np.ndarray] = {}
    for _, group in groupby(sorted(masks, key=lambda key: (depths[key], -key)), depths.get):
        keys = list(group)
        for key in keys:
            labels[masks[key].region][masks[key].values] = key
        visible_values |= {key: labels[masks[key].region] == key for key in keys}
    return labels, visible_values
