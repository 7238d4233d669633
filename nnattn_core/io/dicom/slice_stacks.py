"""Stacks of parallel slices, and resampling of masks between them.

Unlike a `Grid`, a stack gives each slice its own origin and thickness. It therefore describes a series with gantry
tilt or uneven gaps, and a segmentation that omits its empty frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import cc3d
import numpy as np
from scipy import ndimage

from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask

if TYPE_CHECKING:
    from nnattn_core.io.dicom.series import Series

MAX_DRIFT = 0.05  # in pixels or millimetres; a smaller change across a whole mask is header rounding
MAX_SLICE_OFFSET = 0.2  # of a slice's thickness, for a plane that lies on that slice


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Pixel (i, j) of slice k has its centre at `origins[k] + axes @ (i, j)`, in LPS millimetres.

    A depth is a coordinate along the unit vector `normal`. `bounds` (n, 2) is the ascending range of each slice.
    """

    plane_shape: tuple[int, ...]
    axes: np.ndarray
    normal: np.ndarray
    origins: np.ndarray
    bounds: np.ndarray

    @staticmethod
    def from_origins(
        plane_shape: Sequence[int], axes: np.ndarray, origins: np.ndarray, thickness: float
    ) -> "SliceStack":
        """Return contiguous slices at the sorted `origins`. `thickness` applies only to a single slice."""
        normal = compute_normal(axes)
        if (origins[-1] - origins[0]) @ normal < 0:
            normal = -normal
        depths = origins @ normal
        gaps = np.diff(depths) if len(depths) > 1 else np.array([thickness])
        edges = np.r_[depths[0] - gaps[0] / 2, (depths[:-1] + depths[1:]) / 2, depths[-1] + gaps[-1] / 2]
        return SliceStack(tuple(plane_shape), axes, normal, origins, np.column_stack([edges[:-1], edges[1:]]))

    @staticmethod
    def from_grid(grid: Grid) -> "SliceStack":
        axes, step, origin = grid.affine[:3, :2], grid.affine[:3, 2], grid.affine[:3, 3]
        origins = origin + np.outer(range(grid.shape[2]), step)
        return SliceStack.from_origins(grid.shape[:2], axes, origins, abs(step @ compute_normal(axes)))

    @staticmethod
    def from_series(series: "Series") -> "SliceStack":
        first, origins = series.get_frame_grid(0), np.array([frame.position for frame in series.frames], float)
        return SliceStack.from_origins(first.shape[:2], first.affine[:3, :2], origins, first.spacing[2])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.plane_shape, len(self.origins))

    @property
    def depths(self) -> np.ndarray:
        return self.origins @ self.normal

    @property
    def thicknesses(self) -> np.ndarray:
        return self.bounds[:, 1] - self.bounds[:, 0]

    @property
    def inverse_axes(self) -> np.ndarray:
        """(2, 3), from millimetres to pixels. It maps `normal` to zero."""
        return np.linalg.pinv(self.axes)

    def find_slices(self, depths: np.ndarray) -> np.ndarray:
        """Return the index of the slice that contains each depth, or -1."""
        indices = np.searchsorted(self.bounds[:, 0], depths, side="right") - 1
        return np.where(depths < self.bounds[indices, 1], indices, -1)

    def is_on_slices(self, depths: np.ndarray) -> bool:
        """Return whether each of the `depths` that lies within the stack is at the centre of a slice."""
        indices = self.find_slices(depths)
        is_centred = np.abs(depths - self.depths[indices]) <= MAX_SLICE_OFFSET * self.thicknesses[indices]
        return bool(is_centred[indices >= 0].all())

    def has_voxels_of(self, other: "SliceStack") -> bool:
        """Return whether the voxels of `other` within this stack are voxels of it, in any order."""
        steps, depths = np.abs(self.inverse_axes @ other.axes), other.origins @ self.normal
        if not np.allclose(np.sort(steps, axis=None), [0, 0, 1, 1], atol=1e-3) or not self.is_on_slices(depths):
            return False
        slices = self.find_slices(depths)
        pixels = (other.origins - self.origins[slices]) @ self.inverse_axes.T
        errors = np.column_stack([pixels - pixels.round(), other.thicknesses / self.thicknesses[slices] - 1])
        return bool((np.abs(errors[slices >= 0]) <= MAX_SLICE_OFFSET).all())

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Return the positions of `indices` (N, 3), of which the first two may be fractional."""
        return self.origins[indices[:, 2].astype(int)] + indices[:, :2] @ self.axes.T

    def find_voxels(self, points: np.ndarray) -> np.ndarray:
        """Return the indices (M, 3) of the voxels that contain `points` (N, 3), without those outside the stack."""
        slices = self.find_slices(points @ self.normal)
        pixels = np.floor((points - self.origins[slices]) @ self.inverse_axes.T + 0.5)
        indices = np.column_stack([pixels, slices])
        return indices[((indices >= 0) & (indices < self.shape)).all(1)].astype(int)

    def compute_outside_fraction(self, points: np.ndarray) -> float:
        """Return the fraction of `points` that lie outside the slices, or over a pixel beyond their edges."""
        plane_shape, origins = tuple(length + 2 for length in self.plane_shape), self.origins - self.axes.sum(1)
        padded = SliceStack(plane_shape, self.axes, self.normal, origins, self.bounds)
        return (len(points) - len(padded.find_voxels(points))) / max(len(points), 1)


class StackedStructure(NamedTuple):
    """`mask` is None if the structure lies outside `stack`. `points` (N, 3) sample it, in LPS millimetres."""

    name: str
    mask: Mask | None
    stack: SliceStack
    points: np.ndarray


def compute_normal(axes: np.ndarray) -> np.ndarray:
    normal = np.cross(*axes.T)
    return normal / np.linalg.norm(normal)


def compute_sparse_bounds(depths: np.ndarray, thickness: float) -> np.ndarray:
    """Return the `bounds` of slices of one `thickness` at ascending `depths`, between which slices may be missing."""
    bounds = depths[:, None] + np.array([-0.5, 0.5]) * thickness
    adjacent = np.flatnonzero(np.diff(depths) < 1.5 * thickness)
    bounds[adjacent, 1] = bounds[adjacent + 1, 0] = (depths[adjacent] + depths[adjacent + 1]) / 2
    return bounds


def crop_mask(mask: Mask) -> Mask | None:
    """Return a view of `mask` within the bounding box of its voxels, or None if it has none."""
    footprint = mask.values.any(2)
    if not footprint.any():
        return None
    occupied = [np.flatnonzero(profile) for profile in (footprint.any(1), footprint.any(0), mask.values.any((0, 1)))]
    start, last = np.array([indices[[0, -1]] for indices in occupied]).T + mask.start
    return Mask(start, mask.crop_values(start, last + 1))


def merge_masks(masks: Sequence[Mask]) -> Mask | None:
    """Return the union of boolean `masks`, or None if there are none."""
    if not masks:
        return None
    start, stop = np.min([mask.start for mask in masks], 0), np.max([mask.stop for mask in masks], 0)
    union = Mask(start, np.zeros(stop - start, bool, order="F"))
    for mask in masks:
        union.crop_values(mask.start, mask.stop)[...] |= mask.values
    return union


def resample_mask(mask: Mask, source: SliceStack, target: SliceStack) -> Mask | None:
    """Return the boolean `mask` on `target` by nearest neighbour, or None if it lies outside.

    Every connected component within `target` keeps a voxel.
    """
    start, stop = _compute_target_box(mask, source, target)
    if (stop <= start).any():
        return None
    # The change of the source's (i, j, depth) for a step along the target's i and j.
    steps = np.vstack([source.inverse_axes, source.normal]) @ target.axes
    steps[np.abs(steps) * (stop - start)[:2] < MAX_DRIFT] = 0
    samples_every_pixel = not steps[2].any() and np.abs(steps).sum(1).max() < 1.0001
    sampled_slices = source.find_slices(target.origins @ source.normal)
    if samples_every_pixel and np.isin(range(mask.start[2], mask.stop[2]), sampled_slices).all():
        return crop_mask(Mask(start, _sample_nearest(mask, source, target, start, stop, steps)))
    # cc3d fails on some thin boolean arrays.
    components = cc3d.connected_components(np.asfortranarray(mask.values).view(np.uint8), connectivity=26)
    sampled = _sample_nearest(Mask(mask.start, components), source, target, start, stop, steps)
    values = sampled > 0
    sampled_ids = set(np.unique(sampled[values]).tolist())
    for component_id, region in enumerate(ndimage.find_objects(components), 1):
        if component_id not in sampled_ids:
            indices = np.argwhere(components[region] == component_id) + [axis.start for axis in region] + mask.start
            if len(voxels := target.find_voxels(source.to_world(indices))):
                values[tuple(voxels[len(voxels) // 2] - start)] = True
    return crop_mask(Mask(start, values))


def _compute_target_box(mask: Mask, source: SliceStack, target: SliceStack) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of a box in `target` that encloses `mask`."""
    slices = slice(mask.start[2], mask.stop[2])
    corners = mask.start[:2] - 0.5 + np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * mask.values.shape[:2]
    face_offsets = source.bounds[slices] - source.depths[slices, None]
    faces = source.origins[slices, None] + face_offsets[..., None] * source.normal
    points = (faces.reshape(-1, 1, 3) + corners @ source.axes.T).reshape(-1, 3)
    depths = points @ target.normal
    first, stop = np.searchsorted(target.bounds[:, 1], depths.min()), np.searchsorted(target.bounds[:, 0], depths.max())
    if stop <= first:
        return np.zeros(3, int), np.zeros(3, int)
    pixels, origins = points @ target.inverse_axes.T, target.origins[first:stop] @ target.inverse_axes.T
    extremes = np.array([np.floor(pixels.min(0) - origins.max(0)), np.ceil(pixels.max(0) - origins.min(0)) + 1])
    low, high = extremes.clip(0, target.plane_shape).astype(int)
    return np.append(low, first), np.append(high, stop)


def _sample_nearest(
    mask: Mask, source: SliceStack, target: SliceStack, start: np.ndarray, stop: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the values of `mask` at the voxels of `target` from `start` to `stop`."""
    padded = np.pad(np.asfortranarray(mask.values), 1)  # an index outside the mask is clipped to this border
    sampled = np.zeros(stop - start, padded.dtype, order="F")
    offsets = np.ogrid[: sampled.shape[0], : sampled.shape[1]]
    # Omitting the zero terms keeps the index arrays one-dimensional where the axes are parallel.
    ramps = [sum((step * offset for step, offset in zip(row, offsets) if step), np.zeros((1, 1))) for row in steps]
    inverse_axes = source.inverse_axes
    source_origins = source.origins @ inverse_axes.T
    origins, offset = target.origins[int(start[2]) : int(stop[2])], target.axes @ start[:2]
    for index, corner in enumerate(origins + offset):
        slices = source.find_slices(corner @ source.normal + ramps[2])
        pixel = inverse_axes @ corner
        columns, rows = (np.floor(pixel[n] - source_origins[slices, n] + ramps[n] + 0.5).astype(int) for n in (0, 1))
        i, j, k = (
            (indices - first + 1).clip(0, length - 1)
            for indices, first, length in zip((columns, rows, slices), mask.start, padded.shape)
        )
        if k.size == i.shape[1] == j.shape[0] == 1:  # several times faster than advanced indexing
            sampled[:, :, index] = padded[:, :, k.item()].T.take(j[0], 0).take(i[:, 0], 1).T
        else:
            sampled[:, :, index] = padded[i, j, k]
    return sampled
