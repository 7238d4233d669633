"""The geometry of parallel slices: the orthogonal grid that holds them, resampling onto it, and missing slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

MAX_IGNORED_SHIFT = 0.25  # in pixels; headers with few decimals cause less
MAX_UPSAMPLING = 4  # slices of the grid for each stored slice
GAP_TOLERANCE = 0.1  # relative
MIN_SECTION_GAPS = 3  # this many equal gaps in a row were acquired so, and are not a loss


def compute_directions(orientation: Sequence[float]) -> np.ndarray:
    """Return orthonormal columns along a row, along a column and along the normal."""
    along_row = np.array(orientation[:3]) / math.hypot(*orientation[:3])
    normal = np.cross(along_row, orientation[3:])
    normal /= np.linalg.norm(normal)
    return np.column_stack([along_row, np.cross(normal, along_row), normal])


@dataclass(frozen=True)
class StackLayout:
    """`shape` and `affine` describe the grid.

    `shifts` (n, 2) is the index (i, j) on the grid of each stored slice's first pixel. `source_indices` is the
    fractional index among the stored slices of each slice of the grid. `irregularities` is empty if those are equal.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    shifts: np.ndarray
    source_indices: np.ndarray
    irregularities: list[str]

    def resample_slices(self, slices: np.ndarray) -> np.ndarray:
        """Interpolate (n, rows, columns) linearly onto the grid, as (k, j, i). Uncovered voxels get the minimum."""
        if not self.irregularities:
            return slices
        fill_value, resampled = slices.min(), np.empty(self.shape[::-1], slices.dtype)

        @lru_cache(maxsize=2)
        def shift_slice(index: int) -> np.ndarray:
            pixels, window = slices[index].astype(np.float32), []
            for axis, shift in enumerate(self.shifts[index, ::-1].tolist()):
                start, length = math.floor(shift + 0.5), pixels.shape[axis]
                neighbours = np.clip(np.arange(length) + (1 if start > shift else -1), 0, length - 1)
                pixels += abs(shift - start) * (pixels.take(neighbours, axis) - pixels)
                window.append(slice(start, start + length))
            shifted = np.full(resampled.shape[1:], fill_value, np.float32)
            shifted[tuple(window)] = pixels
            return shifted

        for target, index in zip(resampled, self.source_indices.tolist()):
            plane = shift_slice(int(index))
            if fraction := index % 1:
                plane = plane + fraction * (shift_slice(int(index) + 1) - plane)
            target[:] = plane if slices.dtype.kind == "f" else np.rint(plane)
        return resampled


def plan_layout(
    positions: np.ndarray, directions: np.ndarray, spacing: Sequence[float], shape: Sequence[int]
) -> StackLayout:
    """`positions` (n, 3) are sorted along the normal. ITK's series reader would ignore tilt and average uneven gaps.

    The grid keeps the slices' axes and pixel spacing, since ITK cannot place a label map on a sheared one.
    """
    offsets, steps = (positions - positions[0]) @ directions, np.array(spacing, float)
    depths, shifts, irregularities = offsets[:, 2], offsets[:, :2] / steps[:2], []
    source_indices = np.arange(len(depths), dtype=float)
    if np.abs(shifts).max() > MAX_IGNORED_SHIFT:
        tilt = math.degrees(math.atan2(math.hypot(*offsets[-1, :2]), depths[-1]))
        irregularities.append(f"a gantry tilt of {tilt:.1f} degrees" if tilt >= 0.05 else "shifted slices")
    else:
        shifts[:] = 0
    if len(depths) > 1:
        gaps, steps[2] = np.diff(depths), depths[-1] / (len(depths) - 1)
        if np.abs(depths - steps[2] * source_indices).max() >= GAP_TOLERANCE * steps[2]:
            irregularities.append(f"uneven gaps of {gaps.min():.3g} to {gaps.max():.3g} mm")
            steps[2] = _choose_gap(gaps)
            grid_depths = steps[2] * np.arange(round(depths[-1] / steps[2]) + 1)
            source_indices = np.interp(grid_depths, depths, source_indices).round(4)
    starts = np.floor(shifts + 0.5)
    first, extra_lengths = starts.min(0), np.ptp(starts, axis=0)
    affine = np.eye(4)
    affine[:3, :3] = directions * steps
    affine[:3, 3] = positions[0] + affine[:3, :2] @ first
    grid_shape = (*(int(length + extra) for length, extra in zip(shape, extra_lengths)), len(source_indices))
    return StackLayout(grid_shape, affine, shifts - first, source_indices, irregularities)


def _choose_gap(gaps: np.ndarray) -> float:
    """Return the smallest gap that repeats, which keeps the detail of a thin section, or else the median."""
    ordered = np.sort(gaps)
    repeated = ordered[:-1][np.diff(ordered) < 0.01 * ordered[:-1]]
    return float(max(repeated[0] if len(repeated) else np.median(gaps), gaps.mean() / MAX_UPSAMPLING))


def find_missing_slices(depths: np.ndarray, instance_numbers: np.ndarray) -> dict[int, int]:
    """Map the index of each slice after which others are missing to their count. The gaps must be uneven.

    Instance numbers decide if most of them count the slices. Otherwise a gap must be a multiple of a nearby one.
    """
    gaps, steps = np.diff(depths), np.abs(np.diff(instance_numbers))
    has_numbers = np.mean(steps == 1) >= 0.5
    is_new_section = np.abs(np.diff(gaps, prepend=0)) > GAP_TOLERANCE * gaps
    sections = np.cumsum(is_new_section)
    section_lengths = np.bincount(sections)[sections]
    missing = {}
    for index in np.flatnonzero(section_lengths < MIN_SECTION_GAPS).tolist():
        ratios = gaps[index] / gaps[max(0, index - 2) : index + 3]
        if has_numbers:
            # A jump that the gap is far too small for starts the numbers of another acquisition.
            is_missing = ratios.max() > 1 + GAP_TOLERANCE and 1 < steps[index] <= 2 * ratios.max()
            counts = steps[index : index + 1] if is_missing else steps[:0]
        else:
            counts = ratios[(np.abs(ratios - ratios.round()) < GAP_TOLERANCE / 2) & (ratios > 1.5)].round()
        if len(counts):
            missing[index] = int(counts.max()) - 1
    return missing
