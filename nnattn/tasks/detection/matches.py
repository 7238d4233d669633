"""A detector's true positives, false negatives and false positives, at the predictions' own thresholds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nnattn.engine.evaluation import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE, Match, measure_boxes
from nnattn.tasks.detection.scoring import CaseResult, list_accepted, match_results
from nnattn_core import boxes as box
from nnattn_core.data.names import group_by
from nnattn_core.metrics.matching import Matches, get_box_shift


@dataclass(frozen=True, eq=False)
class Outcome:
    """`bounds` is the object's box, or a false positive's.

    The optional fields describe the detection. A false negative has one if a detection below the threshold matches.
    """

    kind: str
    scan: int
    class_id: int
    bounds: np.ndarray
    detection: np.ndarray | None = None
    score: float | None = None
    iou: float | None = None
    detection_id: int | None = None


def list_outcomes(results: Mapping[str, CaseResult], matches: Matches, nndetection: bool) -> list[Outcome]:
    """Return the true and false positives by descending score, then the false negatives by descending volume.

    `matches` are those of all detections. They also are the decisions if the predictions have no `accepted` flags.
    """
    accepted, objects, shift = list_accepted(results), matches.objects, get_box_shift(nndetection)
    decisions = match_results(results, nndetection, accepted) if accepted else matches
    ids_by_scan = [result.accepted_ids if accepted else None for result in results.values()]

    def describe_detection(source: Matches, index: int, kind: str) -> Outcome:
        scan, hit, detections = int(source.detection_scans[index]), source.hits[0][index], source.detections
        detection, ids = detections.boxes[index], ids_by_scan[scan] if source is decisions else None
        return Outcome(
            *(kind, scan, int(detections.classes[index]), objects.boxes[hit] if hit >= 0 else detection, detection),
            score=float(detections.scores[index]),
            iou=round(float(box.compute_iou(detection - shift, objects.boxes[hit] - shift)), 4) if hit >= 0 else None,
            detection_id=None if ids is None else int(ids[source.detection_indices[index]]),
        )

    is_hit = decisions.hits[0] >= 0
    outcomes = [
        describe_detection(decisions, index, TRUE_POSITIVE if is_hit[index] else FALSE_POSITIVE)
        for index in np.flatnonzero(is_hit | ~decisions.is_ignored).tolist()
    ]
    missed = np.setdiff1d(np.arange(len(objects)), decisions.hits[0])
    detection_by_object = {hit: index for index, hit in enumerate(matches.hits[0].tolist())}
    for index in missed[np.argsort(-box.compute_volumes(objects.boxes[missed]), kind="stable")].tolist():
        if index in detection_by_object:
            outcomes.append(describe_detection(matches, detection_by_object[index], FALSE_NEGATIVE))
        else:
            scan, class_id = int(matches.object_scans[index]), int(objects.classes[index])
            outcomes.append(Outcome(FALSE_NEGATIVE, scan, class_id, objects.boxes[index]))
    return outcomes


def iterate_matches(
    results: Mapping[str, CaseResult], classes: Mapping[int, str], nndetection: bool
) -> Iterator[Match]:
    outcomes = list_outcomes(results, match_results(results, nndetection), nndetection)
    outcomes_by_scan = group_by(outcomes, lambda outcome: outcome.scan)
    for scan, (case, result) in enumerate(results.items()):
        rows = outcomes_by_scan.get(scan, [])
        for row, geometry in zip(rows, measure_boxes(np.reshape([row.bounds for row in rows], (-1, 6)), result.grid)):
            match = Match(case, row.kind, row.class_id, classes[row.class_id], row.score, *geometry)
            yield match._replace(iou=row.iou, detection_id=row.detection_id)
