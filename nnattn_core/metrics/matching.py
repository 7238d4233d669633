"""Matching detections to reference objects, as COCO and nnDetection do."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.spatial import cKDTree

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.objects import Objects

IOU_THRESHOLDS = np.linspace(0.1, 0.5, 9)
NNDETECTION_CAP = 100
CHUNK_SIZE = 256  # detections whose candidate objects are in memory at once


@dataclass(frozen=True)
class Matches:
    """All detections of a set of scans, by descending score, and all reference objects.

    `hits` (thresholds, detections) holds the index of the object that a detection matches, or -1. A detection that
    `is_ignored` lies on the ignore label: it is never a false positive, and is omitted if it matches at no threshold.
    `detection_indices` has each detection's index in its scan's input. `unknown_scans` lists, for a class id, the scans
    in which that class was not drawn. Its detections there are omitted.
    """

    scans: int
    detections: Detections
    detection_scans: np.ndarray
    objects: Objects
    object_scans: np.ndarray
    hits: np.ndarray
    is_ignored: np.ndarray
    detection_indices: np.ndarray
    unknown_scans: dict[int, list[int]]

    def find_known_scans(self, class_ids: Collection[int]) -> np.ndarray:
        """Return whether each class is scored in each scan, as (classes, scans)."""
        is_known = np.ones((len(class_ids), self.scans), bool)
        for row, class_id in zip(is_known, class_ids):
            row[self.unknown_scans.get(class_id, [])] = False
        return is_known


def match_detections(
    detections: Sequence[Detections],
    references: Sequence[Objects],
    nndetection: bool = False,
    unknown_classes: Sequence[Collection[int]] = (),
) -> Matches:
    """In order of score, match each detection to the unmatched object of its class with the highest IoU.

    With `nndetection`, boxes start one voxel earlier and only a class's top 100 detections in a scan count.
    `unknown_classes` has the ids of the classes that were not drawn in each scan.
    """
    parts, part_indices, part_hits, ignored_flags, first_object = [], [], [], [], 0
    unknown_scans: dict[int, list[int]] = {}
    for scan, (scan_detections, objects) in enumerate(zip(detections, references)):
        unknown_ids = list(unknown_classes[scan]) if unknown_classes else []
        for class_id in unknown_ids:
            unknown_scans.setdefault(class_id, []).append(scan)
        indices = _select_detections(scan_detections, unknown_ids, nndetection)
        parts.append(part := scan_detections[indices])
        part_indices.append(indices)
        matched = _match_scan(part, objects, nndetection)
        part_hits.append(np.where(matched < 0, -1, matched + first_object))
        ignored_flags.append(find_ignored_boxes(part.boxes, objects))
        first_object += len(objects)
    pooled, hits, is_ignored = Detections.concatenate(parts), np.hstack(part_hits), np.concatenate(ignored_flags)
    order = np.argsort(-pooled.scores, kind="stable")
    order = order[(~is_ignored | (hits >= 0).any(0))[order]]
    scan_indices = np.arange(len(references))
    return Matches(
        len(references),
        pooled[order],
        np.repeat(scan_indices, [len(part) for part in parts])[order],
        Objects(np.concatenate([r.boxes for r in references]), np.concatenate([r.classes for r in references])),
        np.repeat(scan_indices, [len(r) for r in references]),
        hits[:, order],
        is_ignored[order],
        np.concatenate(part_indices)[order],
        unknown_scans,
    )


def find_ignored_boxes(boxes: np.ndarray, objects: Objects) -> np.ndarray:
    """Return whether the ignore label has most voxels of each box's core, which is the central half of every edge.

    The whole box would not do: an object that the ignore label outlines often fills under half of its box.
    """
    if objects.ignored is None:
        return np.zeros(len(boxes), bool)
    is_ignored = objects.ignored.to_array()
    cores = box.from_centres(box.get_centres(boxes), box.get_sizes(boxes) / 2)
    bounds = box.round_to_voxels(cores).clip(0, np.tile(is_ignored.shape, 2)).astype(int).tolist()
    crops = (is_ignored[tuple(map(slice, row[:3], row[3:]))] for row in bounds)
    return np.array([2 * np.count_nonzero(crop) > crop.size for crop in crops], bool)


def _select_detections(detections: Detections, unknown_ids: list[int], nndetection: bool) -> np.ndarray:
    """Return the indices of the detections that count, sorted by class and then score."""
    order = np.lexsort((-detections.scores, detections.classes))
    classes = detections.classes[order]
    is_counted = ~np.isin(classes, unknown_ids)
    if nndetection:
        is_counted &= np.arange(len(order)) - np.searchsorted(classes, classes) < NNDETECTION_CAP
    return order[is_counted]


def get_box_shift(nndetection: bool) -> np.ndarray:
    """Return the offset that is subtracted from a box before its IoU is computed."""
    return np.array([1, 1, 1, 0, 0, 0]) * nndetection


def _match_scan(detections: Detections, objects: Objects, nndetection: bool) -> np.ndarray:
    """Return the `hits` among `objects` of the sorted `detections`."""
    shift = get_box_shift(nndetection)
    hits, taken = np.full((len(IOU_THRESHOLDS), len(detections)), -1), [set[int]() for _ in IOU_THRESHOLDS]
    levels = list(zip(IOU_THRESHOLDS.tolist(), hits, taken))
    for row, target, iou in _iterate_candidates(detections.boxes - shift, detections.classes, objects, shift):
        for threshold, level_hits, level_taken in levels:
            if iou >= threshold and target not in level_taken and level_hits[row] < 0:
                level_hits[row] = target
                level_taken.add(target)
    return hits


def _iterate_candidates(
    boxes: np.ndarray, classes: np.ndarray, objects: Objects, shift: np.ndarray
) -> Iterator[tuple[int, int, float]]:
    """Yield a box's index, an object's index and their IoU, for the pairs of one class that reach the lowest threshold.

    They are ordered by box, then by descending IoU. COCO resolves a tie in favour of the last object.
    """
    if not len(boxes) or not len(objects):
        return
    targets = objects.boxes - shift
    # At the lowest IoU threshold, a target is at most ten times as long as the box, which bounds the search radius.
    edge_lengths = box.get_sizes(boxes).max(1).clip(min=0)
    radii = (edge_lengths + np.minimum(edge_lengths / IOU_THRESHOLDS[0], box.get_sizes(targets).max())) / 2
    # The class is a fourth coordinate, on which no radius reaches another class.
    tree = cKDTree(np.column_stack([box.get_centres(targets), objects.classes * (radii.max() + 1)]))
    points = np.column_stack([box.get_centres(boxes), classes * (radii.max() + 1)])
    for start in range(0, len(boxes), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        neighbours = tree.query_ball_point(points[chunk], radii[chunk], p=np.inf)
        rows = start + np.repeat(np.arange(len(neighbours)), list(map(len, neighbours)))
        columns = np.fromiter(chain.from_iterable(neighbours), int)
        ious = box.compute_iou(boxes[rows], targets[columns])
        matchable = np.flatnonzero(ious >= IOU_THRESHOLDS[0])
        order = matchable[np.lexsort((-columns[matchable], -ious[matchable], rows[matchable]))]
        yield from zip(rows[order].tolist(), columns[order].tolist(), ious[order].tolist())
