"""The connected components of a case, in tables from which Dice after any post-processing follows without voxels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import cc3d
import numpy as np

from nnattn_core.geometry import Grid
from nnunet_ag.pipeline.postprocessing import LabelRegions, RemovalStep, compute_voxel_volume_ml, label_components

# A component of the reference that is below both limits is a stray mark of the annotation, and not an object.
MIN_OBJECT_VOXELS, MIN_OBJECT_FRACTION = 10, 0.01
Labels = tuple[int, ...]  # the values of a class, a region or the whole foreground


class ReferenceSize(NamedTuple):
    voxel_count: int
    smallest_object_ml: float


def measure_reference(reference: np.ndarray, grid: Grid, groups: Iterable[Labels]) -> dict[Labels, ReferenceSize]:
    """Return the size of each of `groups` that `reference` (i, j, k) has."""
    regions, sizes = LabelRegions(reference), {}
    for group in groups:
        if region := regions.get_region(group):
            counts = label_components(reference[region], group)[1]
            smallest_count = counts[counts >= min(MIN_OBJECT_VOXELS, MIN_OBJECT_FRACTION * counts.max())].min()
            sizes[group] = ReferenceSize(int(counts.sum()), int(smallest_count) * compute_voxel_volume_ml(grid))
    return sizes


@dataclass(frozen=True)
class ComponentTable:
    """A row counts the voxels that one predicted component of one label shares with one value of the reference.

    `merged_ids` has the row's component in each union of several labels.
    """

    component_ids: np.ndarray
    labels: np.ndarray
    reference_labels: np.ndarray
    voxel_counts: np.ndarray
    merged_ids: Mapping[Labels, np.ndarray]
    voxel_volume_ml: float

    @staticmethod
    def from_label_maps(
        predicted: np.ndarray, reference: np.ndarray, grid: Grid, groups: Iterable[Labels]
    ) -> "ComponentTable":
        # Files are in Fortran order, and boolean indexing runs in C order.
        predicted, reference = np.ascontiguousarray(predicted.T), reference.T
        is_foreground, base = predicted > 0, int(reference.max()) + 1
        ids = cc3d.connected_components(predicted, connectivity=26)[is_foreground]
        codes, voxel_counts = np.unique_counts(ids.astype(np.int64) * base + reference[is_foreground])
        component_ids, reference_labels = np.divmod(codes, base)

        def get_row_values(volume: np.ndarray) -> np.ndarray:
            """`volume` is constant within each component."""
            by_component = np.zeros(int(ids.max(initial=0)) + 1, volume.dtype)
            by_component[ids] = volume[is_foreground]
            return by_component[component_ids]

        merged_ids = {group: get_row_values(label_components(predicted, group)[0]) for group in groups if group[1:]}
        labels, volume_ml = get_row_values(predicted), compute_voxel_volume_ml(grid)
        return ComponentTable(component_ids, labels, reference_labels, voxel_counts, merged_ids, volume_ml)

    def apply_step(self, step: RemovalStep, is_kept: np.ndarray) -> np.ndarray:
        """Return which rows remain after `step`. A region that an earlier step has cut in two still counts as one."""
        rows = np.flatnonzero(is_kept & np.isin(self.labels, step.labels))
        ids = self.merged_ids.get(step.labels, self.component_ids)[rows]
        is_removed = step.select_removed(np.bincount(ids, self.voxel_counts[rows]) * self.voxel_volume_ml)
        result = is_kept.copy()
        result[rows] = ~is_removed[ids]
        return result

    def compute_dice(
        self, labels: Labels, reference_count: int, is_kept: np.ndarray, ignore_label: int | None
    ) -> float:
        """Return NaN if both the prediction and the reference are empty."""
        counts = self.voxel_counts * (is_kept & np.isin(self.labels, labels) & (self.reference_labels != ignore_label))
        total = int(counts.sum()) + reference_count
        return 2 * int(counts @ np.isin(self.reference_labels, labels)) / total if total else np.nan
