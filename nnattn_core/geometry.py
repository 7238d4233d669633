"""A scan's voxel grid, and conversions between file axes, standard axes and world coordinates.

File axes are (i, j, k) as SimpleITK and nibabel count them. Standard axes are the same voxels, reordered and
flipped to the closest match of superior, posterior and left. Models use only standard axes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np

from nnattn_core import boxes as box

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
EXTENT_TOLERANCE_VOXELS = 0.1


@dataclass(frozen=True, eq=False)
class Grid:
    """`shape` along the file axes; `affine` (4, 4) maps a voxel's index to its centre in LPS millimetres.

    `alternatives` contains the affine that "ITK" or "nibabel" derives from the same header, if it differs.
    `nifti_fields` contains the spatial header fields of a NIfTI file, for outputs on its grid.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    alternatives: Mapping[str, np.ndarray] = field(default_factory=dict)
    nifti_fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @cached_property
    def _orientation(self) -> tuple[list[int], list[int]]:
        """The file axis of each standard axis, and the file axes that are flipped."""
        cosines = (self.affine[:3, :3] / self.spacing)[::-1]
        order = list(max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum()))
        return order, [axis for row, axis in enumerate(order) if cosines[row, axis] < 0]

    @property
    def standard_shape(self) -> np.ndarray:
        return np.array(self.shape)[self._orientation[0]]

    @property
    def standard_spacing(self) -> np.ndarray:
        return self.spacing[self._orientation[0]]

    def to_standard_array(self, array: np.ndarray) -> np.ndarray:
        """A view of (C, i, j, k) along the standard axes."""
        order, flipped = self._orientation
        return np.flip(array, tuple(axis + 1 for axis in flipped)).transpose(0, *(axis + 1 for axis in order))

    def to_file_array(self, standard: np.ndarray) -> np.ndarray:
        order, flipped = self._orientation
        return np.flip(standard.transpose(0, *(np.argsort(order) + 1)), tuple(axis + 1 for axis in flipped))

    def to_standard_points(self, points: np.ndarray) -> np.ndarray:
        order, flipped = self._orientation
        return np.where(np.isin(range(3), flipped), np.array(self.shape) - points, points)[..., order]

    def to_standard_boxes(self, boxes: np.ndarray) -> np.ndarray:
        order, flipped = self._orientation
        return box.mirror_boxes(boxes, flipped, self.shape)[..., order + [axis + 3 for axis in order]]

    def to_standard_boxes_mm(self, boxes: np.ndarray) -> np.ndarray:
        return self.to_standard_boxes(boxes) * np.tile(self.standard_spacing, 2)

    def to_file_boxes(self, standard_boxes: np.ndarray) -> np.ndarray:
        order, flipped = self._orientation
        inverse_order = np.argsort(order)
        return box.mirror_boxes(standard_boxes[..., [*inverse_order, *(inverse_order + 3)]], flipped, self.shape)

    def to_world(self, points: np.ndarray) -> np.ndarray:
        """LPS millimetres of points in box coordinates, where voxel n has its centre at n + 0.5."""
        return (points - 0.5) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def from_world_boxes(self, world_boxes: np.ndarray) -> np.ndarray:
        """Voxel boxes around the ellipsoids that LPS boxes enclose.

        This is exact for spheres and for scans along the world's axes. Mapping the corners would inflate every
        box on an oblique scan.
        """
        inverse = np.linalg.inv(self.affine[:3, :3])
        centre = (box.get_centres(world_boxes) - self.affine[:3, 3]) @ inverse.T + 0.5
        return box.from_centres(centre, np.sqrt(box.get_sizes(world_boxes) ** 2 @ (inverse**2).T))

    def is_close(self, other: "Grid") -> bool:
        """Whether the grids differ by header rounding at most: a tenth of a voxel at any corner."""
        corners = np.indices((2, 2, 2)).reshape(3, 8).T * self.shape
        shift = (other.to_world(corners) - self.to_world(corners)) @ np.linalg.inv(self.affine[:3, :3]).T
        return self.shape == other.shape and bool(np.abs(shift).max() < 0.1)

    def is_equivalent(self, other: "Grid") -> bool:
        """Return whether the grids are close under any of their `alternatives`, as a scan and its label are."""
        return any(
            Grid(self.shape, affine).is_close(Grid(other.shape, other_affine))
            for affine in (self.affine, *self.alternatives.values())
            for other_affine in (other.affine, *other.alternatives.values())
        )

    def has_same_centres(self, other: "Grid") -> bool:
        """Whether the grids contain the same voxels, in any order and direction of their axes."""
        return self._get_standard_grid().is_close(other._get_standard_grid())

    def get_itk_grid(self) -> "Grid":
        """Return the grid on which ITK, and so 3D Slicer and ITK-SNAP, place the file."""
        return Grid(self.shape, self.alternatives.get("ITK", self.affine))

    def _get_standard_grid(self) -> "Grid":
        order, flipped = self._orientation
        affine = self.affine.copy()
        affine[:, 3] += affine[:, flipped] @ (np.array(self.shape)[flipped] - 1)
        affine[:, flipped] *= -1
        return Grid(tuple(self.standard_shape.tolist()), affine[:, [*order, 3]])

    def to_json(self) -> dict[str, Any]:
        alternatives = {name: affine.tolist() for name, affine in self.alternatives.items()}
        stored = {"shape": list(self.shape), "affine": self.affine.tolist()}
        return stored | {"alternatives": alternatives} if alternatives else stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Grid":
        return Grid(
            tuple(int(n) for n in stored["shape"]),
            np.array(stored["affine"], float).reshape(4, 4),
            {name: np.array(affine, float).reshape(4, 4) for name, affine in stored.get("alternatives", {}).items()},
        )

    def __str__(self) -> str:
        parts = {"spacing": self.spacing, "origin": self.affine[:3, 3], "axes": (self.affine[:3, :3] / self.spacing).T}
        return ", ".join([f"shape {list(self.shape)}", *(f"{k} {(v.round(3) + 0).tolist()}" for k, v in parts.items())])


def transform_boxes(boxes: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Return `boxes` (N, 6) of `source` in the voxels of `target`. It is exact if `is_same_volume` holds."""
    inverse = np.linalg.inv(target.affine[:3, :3])
    centres = (source.to_world(box.get_centres(boxes)) - target.affine[:3, 3]) @ inverse.T + 0.5
    to_target = inverse @ source.affine[:3, :3]
    return box.from_centres(centres, box.get_sizes(boxes) @ np.abs(to_target).T)


def is_same_volume(source: Grid, target: Grid) -> bool:
    """Whether the grids have parallel axes and the same extent, in whichever order, direction and spacing."""
    inverse = np.linalg.inv(target.affine[:3, :3])
    to_target = inverse @ source.affine[:3, :3]
    axes = np.abs(to_target)
    drift = (axes * source.shape).sum(1) - (axes * source.shape).max(1)
    steps = axes.max(1)
    # Resampling rounds the extent to whole voxels of the new spacing.
    tolerance = np.where(np.abs(steps - 1) < 1e-3, EXTENT_TOLERANCE_VOXELS, np.maximum(steps, 1))
    offsets = transform_boxes(box.from_shape(source.shape), source, target) - box.from_shape(target.shape)
    return bool((drift < EXTENT_TOLERANCE_VOXELS).all() and (np.abs(offsets) <= np.tile(tolerance, 2)).all())
