"""Conversion between the polygons of one slice and its pixels. Pixel (i, j) has its centre at the point (i, j)."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from nnattn_core.masks import Mask

CENTRE_TOLERANCE = 0.15  # pixels; covers coordinates that were rounded to 0.1 mm
MIN_HOLE_OVERLAP = 0.9  # of a polygon's pixels; a hole that was drawn freehand may cross its outer polygon
# An outline this many pixels inside the pixel edges is also exact in readers that round vertices to pixel centres.
INSET = 0.005
CHANNEL_SIDES = (0.2, 0.2 + INSET)  # of a keyhole, in pixels from the centre of its column


def fill_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int], is_xor: bool) -> Mask | None:
    """Return the pixels of an image of `shape` whose centres the `polygons` (N, 2) enclose, as a mask of one slice.

    A polygon within another is a hole, and other overlaps are united, unless `is_xor`. A polygon whose vertices are
    all pixel centres was traced through the outermost pixels, so the pixels on its edges are included.
    """
    points = np.concatenate(polygons)
    start, stop = np.clip([np.floor(points.min(0)), np.ceil(points.max(0)) + 1], 0, shape).astype(int)
    if (stop <= start).any():
        return None
    plane = np.zeros(stop - start, bool, order="F")
    interiors, edge_pixels = [], []
    for polygon in {polygon.tobytes(): polygon - start for polygon in polygons}.values():  # duplicates would cancel
        if np.abs(polygon - polygon.round()).max() < CENTRE_TOLERANCE:
            polygon = polygon.round()
            edge_pixels.append(_list_edge_pixels(polygon.astype(int)))
        interiors.append(_fill_interior(polygon, plane.shape))
    for region, interior in sorted(interiors, key=lambda item: -np.count_nonzero(item[1])):
        view = plane[region]
        if is_xor:
            view ^= interior
        elif np.count_nonzero(view & interior) >= MIN_HOLE_OVERLAP * np.count_nonzero(interior):
            view &= ~interior
        else:
            view |= interior
    for pixels in edge_pixels:
        columns, rows = pixels[((pixels >= 0) & (pixels < plane.shape)).all(1)].T
        plane[columns, rows] = True
    return Mask(np.append(start, 0), plane[..., None])


def _enumerate_repeats(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each index n repeated `counts[n]` times, and the number of each repetition from 0."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def _fill_interior(polygon: np.ndarray, shape: Sequence[int]) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return a region of an image of `shape`, and its pixels inside `polygon` by the even-odd rule."""
    start, stop = np.clip(np.ceil([polygon.min(0), polygon.max(0)]), 0, shape).astype(int)
    following = np.roll(polygon, -1, 0)
    # Both sides of a keyhole get the same direction, so that their rounding errors cancel.
    is_ascending = polygon[:, 1:] < following[:, 1:]
    lower, upper = np.where(is_ascending, polygon, following), np.where(is_ascending, following, polygon)
    first_rows, stop_rows = np.ceil([lower[:, 1], upper[:, 1]]).clip(start[1], stop[1]).astype(int)
    edges, row_offsets = _enumerate_repeats(stop_rows - first_rows)
    rows, origins, directions = first_rows[edges] + row_offsets, lower[edges], (upper - lower)[edges]
    crossings = origins[:, 0] + (rows - origins[:, 1]) * directions[:, 0] / directions[:, 1]
    columns = np.ceil(crossings).clip(start[0], stop[0]).astype(int)
    width, height = stop - start
    # Each row has an even number of crossings, so the runs of the flattened image alternate.
    toggles = np.sort((rows - start[1]) * width + columns - start[0])
    run_lengths = np.diff(toggles, prepend=0, append=width * height)
    interior = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width).T
    return tuple(map(slice, start, stop)), interior


def _list_edge_pixels(polygon: np.ndarray) -> np.ndarray:
    """Return the integer points (N, 2) on the edges of a polygon with integer vertices."""
    directions = np.roll(polygon, -1, 0) - polygon
    counts = np.gcd(*directions.T).clip(1)
    edges, step_counts = _enumerate_repeats(counts)
    return polygon[edges] + step_counts[:, None] * (directions // counts[:, None])[edges]


def trace_outlines(plane: np.ndarray) -> list[np.ndarray]:
    """Return simple, disjoint polygons (N, 2) along the pixel edges of the boolean `plane`, `INSET` inside them.

    A hole is joined to its outer polygon by a narrow channel, as in DICOM's keyhole technique. The result is the same
    in readers that unite polygons and in those that subtract nested ones.
    """
    padded = np.pad(plane, 1)
    corners = np.concatenate([_find_corners(padded), _find_channel_corners(padded)]) - 1
    # In disjoint rectilinear polygons, the corners on one line are joined in consecutive pairs.
    neighbours = []
    for keys in (corners.T, corners.T[::-1]):
        pairs, neighbour = np.lexsort(keys).reshape(-1, 2), np.empty(len(corners), int)
        neighbour[pairs] = pairs[:, ::-1]
        neighbours.append(neighbour.tolist())
    horizontal, vertical = neighbours
    outlines, is_visited = [], [False] * len(corners)
    for index in range(len(corners)):
        path = []
        while not is_visited[index]:
            path += [index, horizontal[index]]
            is_visited[index] = is_visited[horizontal[index]] = True
            index = vertical[horizontal[index]]
        if path:
            outlines.append(corners[path])
    return outlines


def _find_corners(padded: np.ndarray) -> np.ndarray:
    """Return the corners (N, 2) of the foreground, each moved by `INSET` along both axes into a foreground pixel."""
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2))
    is_uneven = windows[..., 0, 0] ^ windows[..., 0, 1], windows[..., 1, 0] ^ windows[..., 1, 1]
    is_diagonal = is_uneven[0] & (windows[..., 0, 0] ^ windows[..., 1, 0])
    positions = np.argwhere((is_uneven[0] ^ is_uneven[1]) | is_diagonal)
    blocks = windows[positions[:, 0], positions[:, 1]]
    beside, above, opposite = blocks[:, ::-1], blocks[:, :, ::-1], blocks[:, ::-1, ::-1]
    is_convex, is_concave = ~beside & ~above, beside & above & ~opposite
    quadrants = np.argwhere(blocks & (is_convex | is_concave))
    return positions[quadrants[:, 0]] + 0.5 + (2 * quadrants[:, 1:] - 1) * INSET


def _find_channel_corners(padded: np.ndarray) -> np.ndarray:
    """Return the corners (N, 2) of channels from the first row of each hole to the nearest background before it."""
    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    corners = []
    for hole_id, (columns, rows) in enumerate(ndimage.find_objects(background)[1:], 2):  # 1 is the exterior
        column = columns.start + np.argmax(background[columns, rows.start] == hole_id)
        end_row = np.flatnonzero(background[column, : rows.start])[-1]
        ends = (rows.start - 1 + 0.5 - INSET, end_row + 0.5 + INSET)
        corners += [(column + side, end) for side in CHANNEL_SIDES for end in ends]
    return np.reshape(corners, (-1, 2))
