"""Choosing score thresholds on out-of-fold detections."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.boxes import Detections
from nnattn_core.data.objects import Objects
from nnattn_core.errors import InputError
from nnattn_core.metrics.detection import compute_operating_points
from nnattn_core.metrics.matching import match_detections
from nnattn_core.metrics.thresholds import CURVE_LEVELS, ThresholdSelector
from nnattn_core.thresholds import RunThresholds

CLASSES = {1: "common", 2: "rare"}


def build_matches(scans):
    """A scan is a list of (class id, score, is an object). An object with the score 0 is not detected."""
    detections, objects = [], []
    for entries in scans:
        classes, scores, is_object = np.array(entries, float).reshape(-1, 3).T
        boxes = np.arange(len(scores))[:, None] * 3.0 + [0, 0, 0, 2, 2, 2]
        detections.append(Detections(boxes, classes.astype(int), scores)[scores > 0])
        objects.append(Objects(boxes[is_object > 0], classes[is_object > 0].astype(int)))
    return match_detections(detections, objects)


def choose_thresholds(scans):
    return ThresholdSelector(build_matches(scans), CLASSES).choose_thresholds(np.ones(len(scans), bool), "the cases")


def draw_scans(random, scan_count, size=6, decimals=2):
    scores = random.uniform(0.01, 1, (scan_count, size)).round(decimals)
    return [[(1, score, random.random() < score) for score in row] for row in scores]


def test_each_class_gets_the_middle_of_its_plateau():
    scan = [(1, 0.9, True), (1, 0.7, True), (1, 0.3, False), (2, 0.3, True), (2, 0.1, False), (2, 0, True)]
    assert choose_thresholds([scan] * 5).by_class == {1: 0.5, 2: 0.2}


def test_a_rare_class_gets_the_threshold_of_all_classes():
    thresholds = choose_thresholds([[(1, 0.6, True), (1, 0.2, False)]] * 5 + [[(2, 0.9, True), (2, 0.1, False)]])
    assert thresholds.by_class == {1: 0.4, 2: 0.4} and "1 class(es) with under 5 objects" in thresholds.source


@pytest.mark.parametrize("scans", [[[(1, 0.2, True)]] * 4, [[(1, 0, True), (1, 0.9, False)]] * 9, [[]]])
def test_too_little_evidence_gives_the_default(scans):
    thresholds = choose_thresholds(scans)
    assert thresholds.by_class == {1: 0.5, 2: 0.5} and thresholds.source.startswith("The default")


@given(st.integers(0, 2**16))
def test_the_chosen_threshold_has_nearly_the_best_f1(seed):
    scans = [*draw_scans(np.random.default_rng(seed), 4), [(1, 0.5, True)] * 5]
    _, scores, is_object = np.concatenate(scans).T

    def compute_f1(threshold):
        return 2 * is_object[scores >= threshold].sum() / (np.sum(scores >= threshold) + is_object.sum())

    assert compute_f1(choose_thresholds(scans).by_class[1]) >= 0.98 * max(map(compute_f1, scores))


@pytest.mark.parametrize(
    ("folds", "independent_scans"),
    [("000000", [0, 1]), ("001122", [0, 1]), ("000011", [0, 1, 2, 3]), ("011222", [0, 1, 2])],
)
def test_a_scan_has_no_part_in_the_thresholds_of_its_patient_and_fold(folds, independent_scans):
    scans = [[(1, 0.9, True)] * 5 + [(1, 0.1, False)]] * 6

    def compute_thresholds():
        selector = ThresholdSelector(build_matches(scans), CLASSES)
        return [item.by_class[1] for item in selector.choose_cross_fitted_thresholds(list(folds), list("aabcde"))]

    assert compute_thresholds() == [0.5] * 6
    scans[1 if folds != "011222" else 0] = [(1, 0.7, False)] * 9
    assert compute_thresholds() == [0.5 if index in independent_scans else 0.8 for index in range(6)]


def test_a_single_patient_gets_the_default():
    selector = ThresholdSelector(build_matches([[(1, 0.3, True)] * 9] * 2), CLASSES)
    assert [item.by_class[1] for item in selector.choose_cross_fitted_thresholds("00", ["a", "a"])] == [0.5, 0.5]


@pytest.mark.parametrize("size", [10, 150])
def test_requests_are_met_on_the_stored_curve(size):
    scans = [*draw_scans(np.random.default_rng(0), 15, size, 6), [(1, 1, True)]]
    matches, (_, scores, is_object) = build_matches(scans), np.concatenate(scans).T
    curve = ThresholdSelector(matches, CLASSES).build_curve()
    assert len(curve.scores) <= 2 * CURVE_LEVELS
    stored = RunThresholds(thresholds=choose_thresholds(scans), curve=curve)
    stored = RunThresholds.model_validate_json(stored.model_dump_json())
    for point in compute_operating_points(matches):
        threshold = stored.select_thresholds(rate := point["false_positives_per_scan"], None).by_class[2]
        assert np.sum((scores >= threshold) & (is_object == 0)) <= rate * len(scans)
        assert threshold == pytest.approx(point["threshold"], abs=0.01 * (size > 10))
    for sensitivity in (0.1, 0.5, 0.9, 1):
        threshold = stored.select_thresholds(None, sensitivity).by_class[1]
        assert sensitivity <= np.mean(scores[is_object > 0] >= threshold) < sensitivity + 0.02


def test_an_unreachable_request_names_the_limit():
    scans = [[(1, 0.9, False), (1, 0.8, True)], [(1, 0.7, True)], [(1, 0, True)]]
    curve = ThresholdSelector(build_matches(scans), CLASSES).build_curve()
    with pytest.raises(InputError, match=r"(?s)found 2 of 3.*at most 0\.666"):
        curve.find_sensitivity_threshold(0.9)
    with pytest.raises(InputError, match=r"(?s)unreachable.*at least 0\.334"):
        curve.find_rate_threshold(0.1)
    assert curve.find_sensitivity_threshold(0.666) == curve.find_rate_threshold(0.334) == 0.7
    empty = ThresholdSelector(build_matches([[]]), CLASSES).build_curve()
    for find_threshold in (empty.find_rate_threshold, empty.find_sensitivity_threshold):
        with pytest.raises(InputError, match="train for longer"):
            find_threshold(0.5)
