"""Scoring a detector's predictions: their boxes, their `accepted` flags and their masks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.boxes import Detections
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule, Objects, read_label_values
from nnattn_core.errors import format_truncated_list
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import Prediction
from nnattn_core.io.images import ignore_message, read_mask
from nnattn_core.io.sources import LabelMap, Scan
from nnattn_core.metrics import segmentation
from nnattn_core.metrics.detection import summarise_accepted, summarise_detection
from nnattn_core.metrics.matching import Matches, match_detections
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, Scorer, compute_intervals, to_json_number
from nnattn_core.progress import print_status


@dataclass(frozen=True)
class CaseResult:
    """A case's detections of the scored classes, under the reference's class ids, and its `objects`.

    `accepted` holds those with that flag, or None without flags. `mask_values` has the values of each class in the
    image at `mask_path`, and `overlaps` its voxel metrics, if both the prediction and the reference have masks.
    The boxes are on `grid`. `scan` is the first channel, for pictures, and `label_map` the reference's mask.
    """

    detections: Detections
    objects: Objects
    accepted: Detections | None = None
    thresholds: dict[int, float] = field(default_factory=dict)
    threshold_source: str | None = None
    mask_path: Path | None = None
    mask_values: dict[int, list[int]] = field(default_factory=dict)
    overlaps: dict[str, dict[str, Any]] | None = None
    accepted_ids: np.ndarray | None = None
    unknown_classes: tuple[int, ...] = ()
    grid: Grid | None = None
    scan: Scan | None = None
    label_map: LabelMap | None = None


def build_case_result(prediction: Prediction, objects: Objects, class_map: Mapping[int, int]) -> CaseResult:
    """`class_map` holds the reference's id for each predicted class that is scored."""
    classes = np.array([class_map.get(n, -1) for n in prediction.detections.classes.tolist()], int)
    detections, is_scored = replace(prediction.detections, classes=classes), classes >= 0
    result = CaseResult(detections[is_scored], objects)
    if prediction.accepted is None:
        return result
    return replace(
        result,
        accepted=detections[is_accepted := is_scored & prediction.accepted],
        accepted_ids=None if prediction.detection_ids is None else prediction.detection_ids[is_accepted],
        thresholds={class_map[n]: value for n, value in (prediction.thresholds or {}).items() if n in class_map},
        threshold_source=prediction.threshold_source,
        mask_path=prediction.mask_path,
        mask_values={class_map[n]: ids for n, ids in _list_accepted_ids(prediction, class_map).items()},
    )


def _list_accepted_ids(prediction: Prediction, class_ids: Collection[int]) -> dict[int, list[int]]:
    """A voxel holds one id, so each of nnU-Net's regions also takes the detections of the regions inside it."""
    if prediction.accepted is None or prediction.detection_ids is None:
        return {}
    rule = prediction.rule or ObjectRule({})
    ids, classes = prediction.detection_ids[prediction.accepted], prediction.detections.classes[prediction.accepted]
    values = {n: set(rule.get_mask_values(n)) for n in {*class_ids, *classes.tolist()}}
    return {
        class_id: ids[np.isin(classes, [n for n in values if values[n] <= values[class_id]])].tolist()
        for class_id in class_ids
    }


def score_masks(result: CaseResult, rule: ObjectRule, labels: np.ndarray | None = None) -> CaseResult:
    """Add the `overlaps`, if both sides have a mask. `labels` are the voxels of `result.label_map`, if already read."""
    if result.label_map is None or not result.mask_path or not result.mask_path.exists():
        return result
    labels = read_mask(result.label_map, result.grid, ignore_message)[0] if labels is None else labels
    label_values, ignore_value = read_label_values(result.label_map, rule)
    values = {n: (result.mask_values.get(n, []), label_values[n]) for n in rule.classes}
    predicted = read_mask(result.mask_path, result.grid)[0]
    overlaps = segmentation.score_overlaps(predicted, labels, values, ignore_value, result.unknown_classes)
    return replace(result, overlaps=overlaps)


def score_prediction(
    prediction: Prediction, case: CaseMetadata, rule: ObjectRule, class_map: Mapping[int, int] | None = None
) -> CaseResult:
    """Score the classes of `rule`. Without `class_map`, the prediction has the data set's class ids."""
    result = replace(
        build_case_result(prediction, case.objects, class_map or {n: n for n in rule.classes}),
        unknown_classes=case.source.unknown_classes,
        grid=case.grid,
        scan=case.source.images[0],
        label_map=case.source.mask if case.source.has_mask else None,
    )
    return score_masks(result, rule)


def match_results(
    results: Mapping[str, CaseResult], nndetection: bool = False, detections: Sequence[Detections] | None = None
) -> Matches:
    """Match the cases' objects with `detections`, by default with all of their own."""
    cases = results.values()
    return match_detections(
        detections or [case.detections for case in cases],
        [case.objects for case in cases],
        nndetection,
        [case.unknown_classes for case in cases],
    )


def report_missing_masks(results: Mapping[str, CaseResult]) -> None:
    """Say why a reference of masks yields no Dice, although some prediction has or names a mask file."""
    missing = [case for case, result in results.items() if result.overlaps is None]
    if missing and any(result.mask_path for result in results.values()):
        names = format_truncated_list(missing)
        print_status(f"Dice is not scored, since {len(missing)} case(s) have no file in masks/: {names}")


def build_dice_scorer(results: Mapping[str, CaseResult], class_ids: Collection[int]) -> Scorer | None:
    """Return the Dice of the accepted masks, averaged like a U-Net's. None unless every case has `overlaps`."""
    by_case = {case: result.overlaps for case, result in results.items() if result.overlaps is not None}
    if len(by_case) < len(results):
        return None
    values, _, is_present = segmentation.stack_case_scores(by_case, class_ids)
    compute_metrics = segmentation.build_scorer(values, is_present)
    return lambda weights: {"dice": compute_metrics(weights)["dice"]}


def summarise_results(
    results: Mapping[str, CaseResult],
    classes: dict[int, str],
    patients: Sequence[str],
    nndetection: bool = False,
    resample_count: int = RESAMPLE_COUNT,
) -> dict[str, Any]:
    """Return the metrics that `evaluate --json` prints. `at_threshold` and `dice` need flags and masks in all cases."""
    matches = match_results(results, nndetection)
    scores = summarise_detection(matches, list(results), classes, patients, nndetection, resample_count)
    if accepted := list_accepted(results):
        matches = match_results(results, nndetection, accepted)
        rates = summarise_accepted(matches, list(classes), patients, resample_count)
        scores["at_threshold"] = _describe_thresholds(results, classes) | rates
    if compute_dice := build_dice_scorer(results, classes):
        scores["dice"] = to_json_number(compute_dice(np.ones(len(results)))["dice"])
        scores["intervals"] |= compute_intervals(compute_dice, patients, resample_count) if resample_count else {}
        by_case = {case: result.overlaps or {} for case, result in results.items()}
        means = segmentation.compute_class_means(by_case, classes, "dice")
        for class_id, dice in zip(classes, means):
            scores["by_class"][str(class_id)]["dice"] = to_json_number(dice)
    return scores


def list_accepted(results: Mapping[str, CaseResult]) -> list[Detections] | None:
    """Return each case's accepted detections; None if no case has flags, or one has detections without them."""
    unflagged = [result.detections for result in results.values() if result.accepted is None]
    if len(unflagged) == len(results) or any(map(len, unflagged)):
        return None
    return [result.detections if result.accepted is None else result.accepted for result in results.values()]


def _describe_thresholds(results: Mapping[str, CaseResult], class_ids: Collection[int]) -> dict[str, Any]:
    """`threshold` is a number if all classes share it, or else one for each class. None if cases differ in it."""
    flagged = [result for result in results.values() if result.accepted is not None]
    by_class = {str(n): _get_shared_value([result.thresholds.get(n) for result in flagged]) for n in class_ids}
    values = list(by_class.values())
    return {
        "threshold": values[0] if len(set(values)) == 1 else by_class,
        "source": _get_shared_value([result.threshold_source for result in flagged]),
    }


def _get_shared_value[Value](values: Sequence[Value]) -> Value | None:
    return values[0] if len(set(values)) == 1 else None
