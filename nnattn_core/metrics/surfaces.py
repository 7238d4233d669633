"""The surface distances of `surface-distance`, at a cost that follows the surfaces' area and not their bounding box."""

import numpy as np
import surface_distance
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnattn_core.metrics.nearest import find_nearest_targets

MAX_TREE_DISTANCE_VOXELS = 4  # beyond this, `find_nearest_targets` is faster than a tree


def _find_surface_elements(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel corners (N, 3) on the surface, and the library's code for the 8 voxels around each."""
    codes = np.pad(np.ascontiguousarray(mask.T), 1).view(np.uint8)  # files store i fastest
    codes = codes[:-1] * np.uint8(2) + codes[1:]
    codes = codes[:, :-1] * np.uint8(4) + codes[:, 1:]
    codes = codes[..., :-1] * np.uint8(16) + codes[..., 1:]
    indices = np.flatnonzero((codes != 0) & (codes != 255))
    return np.column_stack(np.unravel_index(indices, codes.shape)[::-1]), codes.take(indices)


def _compute_nearest_distances(corners: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    points, tree = corners * spacing, KDTree(targets * spacing, 32, balanced_tree=False, compact_nodes=False)
    distances, nearest = tree.query(points, distance_upper_bound=MAX_TREE_DISTANCE_VOXELS * spacing.mean())
    if (is_far := np.isinf(distances)).any():
        nearest[is_far] = find_nearest_targets(points.T.compress(is_far, 1), np.ascontiguousarray(tree.data.T))
    # Integer offsets keep a distance that equals the tolerance from being rounded above it.
    return np.linalg.norm((targets[nearest] - corners) * spacing, axis=1)


def compute_surface_distances(
    reference: np.ndarray, predicted: np.ndarray, spacing: np.ndarray
) -> dict[str, np.ndarray]:
    """Like the library's function of this name, but unsorted. The boolean masks (i, j, k) must not be empty."""
    reference_corners, reference_codes = _find_surface_elements(reference)
    predicted_corners, predicted_codes = _find_surface_elements(predicted)
    areas = create_table_neighbour_code_to_surface_area(spacing)
    return {
        "distances_gt_to_pred": _compute_nearest_distances(reference_corners, predicted_corners, spacing),
        "distances_pred_to_gt": _compute_nearest_distances(predicted_corners, reference_corners, spacing),
        "surfel_areas_gt": areas[reference_codes],
        "surfel_areas_pred": areas[predicted_codes],
    }


def compute_surface_scores(
    reference: np.ndarray, predicted: np.ndarray, spacing: np.ndarray, tolerance_mm: float
) -> dict[str, float]:
    surfaces = compute_surface_distances(reference, predicted, spacing)
    # This is the library's `compute_robust_hausdorff`, which needs sorted distances.
    percentiles = (
        np.percentile(surfaces[distances], 95, weights=surfaces[areas], method="inverted_cdf")
        for distances, areas in (
            ("distances_gt_to_pred", "surfel_areas_gt"),
            ("distances_pred_to_gt", "surfel_areas_pred"),
        )
    )
    return {
        "surface_distance_mm": float(np.mean(surface_distance.compute_average_surface_distance(surfaces))),
        "hausdorff_95_mm": float(max(percentiles)),
        "surface_dice": float(surface_distance.compute_surface_dice_at_tolerance(surfaces, tolerance_mm)),
    }
