"""Box fusion across views (mirrorings and folds) and tiles, so that each object is reported once.

Detections of one view are never merged with each other: the decoder does the duplicate suppression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.disagreement import Moments
from nnattn_core.masks import to_object_array
from nndet_detr.pipeline.mask_decoding import fuse_masks

SAME_OBJECT_IOU = 0.2
MIN_SCORE = 0.01
OUTWARD = np.array([-1, -1, -1, 1, 1, 1])
HALF_VOXEL = OUTWARD / 2
BLOCK_SIZE, SEED_COUNT = 128, 32  # boxes that are compared with the others at once, across tiles and across views


class Pairs(NamedTuple):
    """Indices of detections that may be one object, and their similarity."""

    first: np.ndarray
    second: np.ndarray
    similarity: np.ndarray


class Groups(NamedTuple):
    """Each group's detection indices, concatenated in `members` at the offsets `starts`. A group's seed is first."""

    members: np.ndarray
    starts: np.ndarray

    @property
    def group_indices(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.members)))

    def reduce_members(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values, self.starts)

    def average_members(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = weights.reshape(-1, *[1] * (values.ndim - 1))
        return self.reduce_members(np.add, values * weights) / self.reduce_members(np.add, weights).clip(
            min=box.EPSILON
        )


def _compute_overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return box.compute_volumes(box.intersect_boxes(a, b))


def _compute_similarity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU of boxes enlarged by half a voxel, since two accurate boxes of a tiny object may barely overlap."""
    return box.compute_iou(a + HALF_VOXEL, b + HALF_VOXEL)


def _is_truncated(boxes: np.ndarray, tile_borders: np.ndarray) -> np.ndarray:
    """Whether a box is so near an inner border of its tile that the object may extend beyond it."""
    return ((tile_borders - boxes) * OUTWARD < np.tile(1 + 0.1 * box.get_sizes(boxes), 2)).any(-1)


def _split_spatially(points: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `indices` in compact blocks of up to `BLOCK_SIZE`: the leaves of a k-d tree of their `points`."""
    if len(indices) > BLOCK_SIZE:
        selected = points[indices]
        for half in np.array_split(indices[selected[:, np.ptp(selected, 0).argmax()].argsort()], 2):
            yield from _split_spatially(points, half)
    elif len(indices):
        yield indices


def _iterate_overlapping_pairs(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of overlapping pairs, for one block of adjacent boxes of `a` at a time."""
    low, high = b.T[:3].copy(), b.T[3:].copy()
    for indices in _split_spatially(box.get_centres(a), np.arange(len(a))):
        block = a[indices]
        candidates = np.flatnonzero(
            ((low < block[:, 3:].max(0)[:, None]) & (high > block[:, :3].min(0)[:, None])).all(0)
        )
        overlaps = np.ones((len(block), len(candidates)), bool)
        for axis in range(3):
            overlaps &= low[axis, candidates] < block[:, axis + 3, None]
            overlaps &= high[axis, candidates] > block[:, axis, None]
        rows, columns = np.divmod(np.flatnonzero(overlaps), max(len(candidates), 1))
        yield indices[rows], candidates[columns]


def _take_column_major(boxes: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`boxes[index]`, stored column by column: arithmetic on rows of three numbers is several times slower."""
    return np.asfortranarray(boxes.take(index, 0))


def _group_detections(scores: np.ndarray, is_truncated: np.ndarray, sources: np.ndarray, pairs: Pairs) -> Groups:
    """Group greedily, with at most one detection per source. Seeds go by score, which is halved for truncated boxes."""
    first, second, similarity = pairs
    order = first.argsort()
    neighbours, bounds = second[order], np.searchsorted(first[order], np.arange(len(scores) + 1)).tolist()
    costs = -similarity[order] * scores[neighbours]

    def list_neighbours(index: int) -> list[int]:
        """Best first. Sorted on demand, since most detections join a group and never search their own neighbours."""
        row = slice(bounds[index], bounds[index + 1])
        return neighbours[row][np.lexsort((neighbours[row], costs[row]))].tolist()

    # Lists, since this loop reads one number at a time.
    score, truncated, source = scores.tolist(), is_truncated.tolist(), sources.tolist()
    is_unassigned = [True] * len(scores)
    all_members: list[int] = []
    starts = []
    for seed in np.argsort(-scores * np.where(is_truncated, 0.5, 1), kind="stable").tolist():
        if not is_unassigned[seed]:
            continue
        members, used, all_truncated, is_unassigned[seed] = [seed], {source[seed]}, truncated[seed], False
        for member in members:  # `members` grows while truncated boxes link to further ones
            if member == seed or (all_truncated and score[member] > score[seed] / 2):
                for other in list_neighbours(member):
                    if is_unassigned[other] and source[other] not in used:
                        members.append(other)
                        used.add(source[other])
                        all_truncated, is_unassigned[other] = all_truncated and truncated[other], False
        starts.append(len(all_members))
        all_members += members
    return Groups(np.array(all_members, int), np.array(starts, int))


def _concatenate_with_sources(parts: Sequence[Detections]) -> tuple[Detections, np.ndarray]:
    return Detections.concatenate(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def _find_view_neighbours(
    detections: Detections, view_indices: np.ndarray, seeds: np.ndarray, candidates: np.ndarray
) -> Pairs:
    """Return each seed's similar `candidates` of its class in other views. `first` is the position in `seeds`."""
    boxes, classes = detections.boxes, detections.classes
    seed_boxes, columns = boxes[seeds] + HALF_VOXEL, _take_column_major(boxes, candidates) + HALF_VOXEL
    overlaps = (classes[seeds, None] == classes[candidates]) & (view_indices[seeds, None] != view_indices[candidates])
    for axis in range(3):
        overlaps &= columns[:, axis] < seed_boxes[:, axis + 3, None]
        overlaps &= columns[:, axis + 3] > seed_boxes[:, axis, None]
    rows, positions = np.divmod(np.flatnonzero(overlaps), len(candidates))
    similarity = box.compute_iou(_take_column_major(seed_boxes, rows), _take_column_major(columns, positions))
    close = similarity >= SAME_OBJECT_IOU
    return Pairs(rows[close], candidates[positions][close], similarity[close])


def _group_views(views: Sequence[Detections]) -> tuple[Groups, Detections]:
    """Return a group for each object, and the groups' members. Seeds go by score, and take each view's best match.

    Most detections join a group, so only the next few seeds are compared, and only with unassigned detections.
    """
    detections, view_indices = _concatenate_with_sources(views)
    is_unassigned, queue = np.ones(len(detections), bool), np.argsort(-detections.scores, kind="stable")
    members: list[int] = []
    starts = []
    while len(seeds := queue[:SEED_COUNT]):
        pairs = _find_view_neighbours(detections, view_indices, seeds, np.flatnonzero(is_unassigned))
        costs = -pairs.similarity * detections.scores[pairs.second]
        bounds = np.searchsorted(pairs.first, np.arange(len(seeds) + 1)).tolist()
        for seed, start, stop in zip(seeds.tolist(), bounds, bounds[1:]):
            if is_unassigned[seed]:
                order = costs[start:stop].argsort(kind="stable")
                neighbours = pairs.second[start + order]
                neighbours = neighbours.compress(is_unassigned[neighbours])
                best_by_view: dict[int, int] = {}
                for view, index in zip(view_indices[neighbours].tolist(), neighbours.tolist()):
                    best_by_view.setdefault(view, index)
                starts.append(len(members))
                members += (group := [seed, *best_by_view.values()])
                is_unassigned[group] = False
        queue = queue.compress(is_unassigned[queue])
    groups = Groups(np.array(members, int), np.array(starts, int))
    return groups, detections[groups.members]


def compute_view_moments(views: Sequence[Detections]) -> Moments:
    """Each view's vector holds its score for each object, or 0."""
    groups, members = _group_views(views)
    sums = groups.reduce_members(np.add, members.scores)
    return Moments(len(views), float(members.scores @ members.scores), float(sums @ sums))


def merge_views(views: Sequence[Detections]) -> Detections:
    """Average the mirrorings and folds of one tile. A view that misses an object counts as a score of 0."""
    if len(views) == 1:
        detections = Detections.concatenate(views)  # converts the scores to float64
        return detections[detections.scores >= MIN_SCORE]
    groups, members = _group_views(views)
    boxes = groups.average_members(members.boxes, members.scores)
    shapes = None if members.masks is None else groups.average_members(members.masks, members.scores).astype(np.float32)
    scores = groups.reduce_members(np.add, members.scores) / len(views)
    return Detections(boxes, members.classes[groups.starts], scores, shapes)[scores >= MIN_SCORE]


def merge_tiles(per_tile: Sequence[Detections], tiles: np.ndarray, shape: Sequence[int]) -> Detections:
    """Fuse the tiles' detections, in the scan's voxels. Parts of an object that no tile contains are stitched."""
    scan = box.from_shape(shape)
    tiles = box.intersect_boxes(tiles.astype(float), scan)
    detections, tile_indices = _concatenate_with_sources(per_tile)
    clipped = box.intersect_boxes(detections.boxes, tiles[tile_indices])
    # Drop boxes that are mostly in the padding.
    is_in_scan = _compute_overlap(detections.boxes, scan) > box.compute_volumes(detections.boxes) / 4
    is_in_scan &= box.compute_volumes(clipped) > 0
    detections = replace(detections, boxes=clipped)[is_in_scan]
    tile_indices = tile_indices[is_in_scan]

    tile_borders = np.where(tiles == scan, OUTWARD * np.inf, tiles)
    is_truncated = _is_truncated(detections.boxes, tile_borders[tile_indices])
    groups = _group_detections(
        detections.scores, is_truncated, tile_indices, _find_tile_pairs(detections, is_truncated, tile_indices, tiles)
    )
    detections, tile_indices = detections[groups.members], tile_indices[groups.members]
    merged = _fuse_boxes(groups, detections, ~is_truncated[groups.members])

    def compute_tile_weights(group: np.ndarray, tile: np.ndarray) -> np.ndarray:
        """Weight each tile by how much of the object it contains. A tile without a detection counts as a score of 0."""
        boxes = _take_column_major(merged, group)
        visible_fraction = _compute_overlap(_take_column_major(tiles, tile), boxes) / box.compute_volumes(boxes)
        return visible_fraction**3 * np.where(_is_truncated(boxes, _take_column_major(tile_borders, tile)), 0.1, 1)

    totals = np.zeros(len(merged))
    for group, tile in _iterate_overlapping_pairs(merged, tiles):
        np.add.at(totals, group, compute_tile_weights(group, tile))
    weighted_scores = compute_tile_weights(groups.group_indices, tile_indices) * detections.scores
    scores = groups.reduce_members(np.add, weighted_scores) / totals
    selected = np.flatnonzero(scores >= MIN_SCORE)
    masks = None
    if detections.masks is not None:
        members = [
            slice(*bounds)
            for bounds in zip(groups.starts[selected], np.append(groups.starts[1:], len(detections))[selected])
        ]
        masks = to_object_array(
            [fuse_masks(list(detections.masks[m]), detections.scores[m], tiles[tile_indices[m]]) for m in members]
        )
    return Detections(
        merged[selected], detections.classes[groups.starts[selected]], scores[selected], masks
    ).sort_by_score()


def _find_tile_pairs(
    detections: Detections, is_truncated: np.ndarray, tile_indices: np.ndarray, tiles: np.ndarray
) -> Pairs:
    """Return, in both orders, the pairs of one class and different tiles with similarity >= `SAME_OBJECT_IOU`."""

    def is_tip(part: np.ndarray, container: np.ndarray) -> np.ndarray:
        # The tip of a round object is narrower than its box, so a truncated box also matches a box that contains it.
        return _compute_overlap(container + HALF_VOXEL, part) > 0.75 * box.compute_volumes(part)

    def compute_similarities(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a = box.intersect_boxes(
            _take_column_major(detections.boxes, first), _take_column_major(tiles, tile_indices[second])
        )
        b = box.intersect_boxes(
            _take_column_major(detections.boxes, second), _take_column_major(tiles, tile_indices[first])
        )
        similarity, is_visible = _compute_similarity(a, b), (box.compute_volumes(a) > 0) & (box.compute_volumes(b) > 0)
        tips = np.stack([is_truncated[second] & is_tip(b, a), is_truncated[first] & is_tip(a, b)])
        from_first, from_second = np.maximum(similarity, tips * SAME_OBJECT_IOU) * is_visible
        return from_first, from_second

    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for first, second in _iterate_overlapping_pairs(detections.boxes + HALF_VOXEL, detections.boxes + HALF_VOXEL):
        keep = (tile_indices[first] < tile_indices[second]) & (detections.classes[first] == detections.classes[second])
        first, second = first[keep], second[keep]
        for from_indices, to_indices, similarity in zip(
            (first, second), (second, first), compute_similarities(first, second)
        ):
            close = similarity >= SAME_OBJECT_IOU
            parts.append((from_indices[close], to_indices[close], similarity[close]))
    return Pairs(*map(np.concatenate, zip(*parts)))


def _fuse_boxes(groups: Groups, members: Detections, is_complete: np.ndarray) -> np.ndarray:
    """Average a group's complete boxes if one has half its top score; else enclose the parts that have such a score."""
    is_confident = members.scores >= groups.reduce_members(np.maximum, members.scores)[groups.group_indices] / 2
    stitched = (
        groups.reduce_members(np.maximum, np.where(is_confident[:, None], members.boxes * OUTWARD, -np.inf)) * OUTWARD
    )
    has_complete_box = groups.reduce_members(np.logical_or, is_confident & is_complete)
    return np.where(
        has_complete_box[:, None], groups.average_members(members.boxes, members.scores * is_complete), stitched
    )
