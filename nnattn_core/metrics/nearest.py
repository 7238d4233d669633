"""Exact nearest neighbours by the filtering algorithm of Kanungo et al. (2002).

A k-d tree searches once for each query, and visits much of a curved surface if the query is far from it. Here the
queries of a box share one list of candidates, which shrinks as the box is halved.
"""

import numpy as np

MAX_LEAF_PAIRS = 2**17  # of queries and candidates, for which one matrix product is faster than another split


def find_nearest_targets(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index in `targets` (3, M) of the nearest one to each of the distinct `queries` (3, N)."""
    nearest = np.empty(queries.shape[1], np.intp)
    stack = [(np.arange(queries.shape[1]), queries, np.arange(targets.shape[1]), targets)]
    while stack:
        query_indices, points, target_indices, candidates = stack.pop()
        low, high = points.min(1), points.max(1)
        centre, radii = (low + high)[:, None] / 2, (high - low) / 2
        offsets = candidates - centre
        squares = np.einsum("ij,ij->j", offsets, offsets)
        best = squares.argmin()
        # A candidate is dropped if the centre's nearest one is nearer at every corner of the box.
        is_kept = squares - squares[best] <= 2 * radii @ np.abs(offsets - offsets[:, best, None])
        target_indices = target_indices[is_kept]
        if len(query_indices) * len(target_indices) <= MAX_LEAF_PAIRS or not radii.any():
            products = (points - centre).T @ (-2 * offsets.compress(is_kept, 1))
            products += squares[is_kept]
            nearest[query_indices] = target_indices[products.argmin(1)]
            continue
        candidates, is_low = candidates.compress(is_kept, 1), points[axis := radii.argmax()] <= centre[axis]
        stack += [
            (query_indices[side], points.compress(side, 1), target_indices, candidates) for side in (is_low, ~is_low)
        ]
    return nearest
