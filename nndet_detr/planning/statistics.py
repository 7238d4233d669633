"""The statistics of a dataset's objects that the planning rules use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np
from scipy.spatial import cKDTree

from nnattn_core import boxes as box
from nnattn_core.data.mirroring import CaseGeometry, find_sided_axes


@dataclass(frozen=True)
class ObjectStatistics:
    """For each scan, in millimetres along the standard axes: its extent (3,), boxes (N, 6) and classes (N,).

    `spacing` is the host's own target spacing, the finest that a plan uses. `known_sided_axes` is the result of
    `find_sided_axes` where the host knows more than the boxes, such as the class names. `object_kind` says what
    an object is: one of the given "instances", one of the connected "components" of a label, or all of its "classes".
    `undrawn_counts` is each scan's expected number of objects of the classes that were not drawn in it.
    """

    spacing: np.ndarray
    extents: np.ndarray
    boxes: Sequence[np.ndarray]
    classes: Sequence[np.ndarray]
    known_sided_axes: Mapping[int, str] | None = None
    has_masks: bool = False
    object_kind: str = "instances"
    declared_class_count: int = 0
    undrawn_counts: np.ndarray | None = None

    @property
    def sizes(self) -> np.ndarray:
        return box.get_sizes(np.concatenate(self.boxes))

    @property
    def class_count(self) -> int:
        """Including the classes without objects, if the host declares any."""
        return self.declared_class_count or len(np.unique(np.concatenate(self.classes)))

    def compute_size_percentile(self, percentile: float) -> float:
        """Return a percentile of the objects' cube-root volumes, minimised over classes so that a rare class counts."""
        edge_lengths, classes = np.cbrt(self.sizes.prod(-1)), np.concatenate(self.classes)
        return min(float(np.percentile(edge_lengths[classes == label], percentile)) for label in np.unique(classes))

    def count_objects_per_patch(self, patch_mm: np.ndarray) -> np.ndarray:
        """Return, for each scan with objects, the maximum object count of a patch centred on one of them."""
        counts = []
        for boxes in filter(len, self.boxes):
            centres = box.get_centres(boxes) / (patch_mm + np.median(box.get_sizes(boxes), 0))
            probes = centres[:: 1 + len(centres) // 2000]
            counts.append(cKDTree(centres).query_ball_point(probes, 0.5, p=np.inf, return_length=True).max())
        if self.undrawn_counts is None:
            return np.array(counts)
        # Undrawn objects need queries too. A patch holds the same fraction of them as of the drawn ones.
        drawn_counts = np.array(list(map(len, self.boxes)))
        patch_fraction = sum(counts) / drawn_counts.sum()
        undrawn_counts = self.undrawn_counts.compress(drawn_counts > 0)
        added_counts: np.ndarray = patch_fraction * undrawn_counts
        return counts + added_counts.round().astype(int)

    def find_sided_axes(self) -> Mapping[int, str]:
        if self.known_sided_axes is not None:
            return self.known_sided_axes
        class_names = {class_id: f"class {class_id:g}" for class_id in np.unique(np.concatenate(self.classes)).tolist()}
        return find_sided_axes(list(map(CaseGeometry, self.extents, self.boxes, self.classes)), class_names)
