"""Matching the connected components of a predicted mask to those of the reference."""

from typing import NamedTuple

import cc3d
import numpy as np

MIN_IOU = 0.1  # as for detections


class ComponentMatches(NamedTuple):
    """`images` number the predicted and the reference's components from 1, and `voxel_counts` are indexed from 0.

    `pairs` (N, 2) holds the indices of each match's predicted and reference component, and `ious` (N,) their IoU.
    """

    images: tuple[np.ndarray, ...]
    voxel_counts: tuple[np.ndarray, ...]
    pairs: np.ndarray
    ious: np.ndarray

    def count_outcomes(self) -> tuple[int, int, int]:
        """Return the true positives, false negatives and false positives."""
        predicted_count, reference_count = map(len, self.voxel_counts)
        return len(self.pairs), reference_count - len(self.pairs), predicted_count - len(self.pairs)


def match_components(predicted: np.ndarray, reference: np.ndarray) -> ComponentMatches:
    """Pair the 26-connected components of two boolean masks one to one, by descending IoU of their voxels."""
    masks = predicted, reference
    # cc3d fails on a boolean array that is one row of voxels.
    images = tuple(cc3d.connected_components(m.view(np.uint8), connectivity=26) if m.any() else m for m in masks)
    # Files store i fastest, so the transposes are contiguous.
    voxel_counts = tuple(np.bincount(image.T[mask.T])[1:] for image, mask in zip(images, masks))
    is_shared, base = (predicted & reference).T, max(len(voxel_counts[1]), 1)
    first, second = (image.T[is_shared].astype(np.int64) - 1 for image in images)
    codes, overlaps = np.unique_counts(first * base + second)
    candidates = np.column_stack(np.divmod(codes, base))
    unions = voxel_counts[0][candidates[:, 0]] + voxel_counts[1][candidates[:, 1]] - overlaps
    ious = overlaps / unions
    order = np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= MIN_IOU)]
    selected, matched_predicted, matched_reference = [], set(), set()
    for index, (predicted_index, reference_index) in zip(order.tolist(), candidates[order].tolist()):
        if predicted_index not in matched_predicted and reference_index not in matched_reference:
            selected.append(index)
            matched_predicted.add(predicted_index)
            matched_reference.add(reference_index)
    return ComponentMatches(images, voxel_counts, candidates[selected], ious[selected])
