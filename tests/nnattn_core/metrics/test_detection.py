import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import nnattn
from nnattn_core.data.objects import CompressedMask, Objects
from nnattn_core.metrics.classification import RocRanking
from nnattn_core.metrics.detection import build_scorer, sort_detections, summarise_detection
from nnattn_core.metrics.matching import match_detections
from tests.helpers import build_detections, draw_boxes, generate_boxes, write_image, write_json, write_plain_prediction

SETS = json.loads(Path(__file__).with_name("nndetection_scores.json").read_text())["sets"]
SMALL, LARGE, ELSEWHERE = [1, 1, 1, 3, 3, 3], [10, 10, 10, 22, 22, 22], [30, 30, 30, 42, 42, 42]


def score_detections(predictions, references, classes=None, patients=None, **options):
    ids = list(map(str, range(len(references))))
    objects = [Objects(np.reshape(boxes, (-1, 6)), np.zeros(len(boxes), int)) for boxes in references]
    return summarise_detection(
        match_detections(predictions, objects, **options), ids, classes or {0: "a"}, patients or ids, resample_count=200
    )


@pytest.mark.parametrize("reference", SETS)
def test_the_nndetection_convention_reproduces_its_scores(tmp_path, reference):
    rows = ["case,class_id,i_min,j_min,k_min,i_max,j_max,k_max"]
    for number, case in enumerate(reference["cases"]):
        write_plain_prediction(tmp_path / "out", f"c{number:02d}", case["boxes"], case["scores"], case["classes"])
        for label, bounds in zip(case["reference_classes"], case["reference_boxes"]):
            rows.append(",".join(map(str, [f"c{number:02d}", label, *bounds])))
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    scores = nnattn.evaluate(tmp_path / "out", tmp_path / "boxes.csv", convention="nndetection")
    actual = [scores[key] for key in ("ap_iou_0.1", "ap_iou_0.5", "map_iou_0.1_0.5", "froc")]
    assert actual == pytest.approx(list(reference["expected"].values()), abs=1e-6)
    assert nnattn.evaluate(tmp_path / "out", tmp_path / "boxes.csv")["ap_iou_0.5"] < scores["ap_iou_0.5"]


def test_a_worked_example():
    predictions = [build_detections([LARGE, LARGE, SMALL], [0.9, 0.8, 0.6]), build_detections([ELSEWHERE], [0.7])]
    scores = score_detections(predictions, [[SMALL, LARGE], []])
    assert scores["ap_iou_0.1"] == pytest.approx((51 * 1 + 50 * 0.5) / 101)
    assert scores["froc"] == pytest.approx((3 * 0.5 + 4 * 1) / 7)
    assert [point["threshold"] for point in scores["operating_points"]] == [0.9, 0.9, 0.8, 0.6, 0.6, 0.6, 0.6]
    assert scores["by_size"]["under 5"]["ap_iou_0.1"] == 1  # both false positives are large
    assert scores["by_size"]["5 to 10"]["ap_iou_0.1"] is None
    assert (scores["scan_scores"], scores["scan_auc"]) == ({"0": 0.9, "1": 0.7}, 1)


def test_an_absent_class_is_left_out_of_the_mean_but_its_false_positives_count():
    scores = score_detections([build_detections([ELSEWHERE, LARGE], [0.9, 0.8], [1, 0])], [[LARGE]], {0: "a", 1: "b"})
    assert (scores["ap_iou_0.1"], scores["by_class"]["1"]["ap_iou_0.1"]) == (1, None)
    assert scores["froc"] == pytest.approx(4 / 7)


@pytest.mark.parametrize("predictions", [build_detections([], []), build_detections([ELSEWHERE], [0.5])])
def test_finding_nothing_scores_zero(predictions):
    scores = score_detections([predictions], [[LARGE]])
    assert scores["ap_iou_0.1"] == scores["froc"] == 0


def test_only_nndetections_convention_caps_detections():
    boxes = [[4 * n, 0, 0, 4 * n + 2, 2, 2] for n in range(200)]
    predictions = [build_detections(boxes, np.linspace(1, 0.5, 200))]
    assert score_detections(predictions, [boxes])["ap_iou_0.1"] == 1
    assert score_detections(predictions, [boxes], nndetection=True)["ap_iou_0.1"] == pytest.approx(51 / 101)


def test_intervals_widen_when_patients_have_several_scans():
    predictions = [build_detections([LARGE if n < 20 else ELSEWHERE], [0.5]) for n in range(40)]
    independent = score_detections(predictions, [[LARGE]] * 40)["intervals"]["froc"]
    grouped = score_detections(predictions, [[LARGE]] * 40, patients=[str(n // 10) for n in range(40)])["intervals"][
        "froc"
    ]
    assert grouped[0] < independent[0] < independent[1] < grouped[1]


SCAN = st.tuples(*[st.lists(generate_boxes((5, 5, 5)), min_size=1, max_size=5)] * 2)


@given(st.lists(SCAN, min_size=2, max_size=4))
def test_an_object_is_matched_once_and_a_weight_equals_repetition(scans):
    generator = np.random.default_rng(0)
    predictions = [build_detections(boxes, generator.random(len(boxes))) for boxes, _ in scans]
    references = [Objects(np.array(boxes), np.zeros(len(boxes), int)) for _, boxes in scans]
    matches = match_detections(predictions, references)
    for hits in matches.hits:
        assert len(set(hits[hits >= 0])) == np.sum(hits >= 0)
        assert (matches.object_scans[hits[hits >= 0]] == matches.detection_scans[hits >= 0]).all()
    weights, copied = np.array([2.0, 0] + [1] * (len(scans) - 2)), [0, 0, *range(2, len(scans))]
    repeated, ones = (
        sort_detections(match_detections([predictions[n] for n in copied], [references[n] for n in copied])),
        np.ones(len(scans)),
    )
    assert sort_detections(matches).compute_precisions(weights, 0) == pytest.approx(
        repeated.compute_precisions(ones, 0)
    )
    assert sort_detections(matches).compute_froc(weights) == pytest.approx(repeated.compute_froc(ones))


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(1, 3)), max_size=12))
def test_auc_agrees_with_scikit_learn(rows):
    scores, positive, weights = map(np.array, zip(*rows, (1, True, 1), (2, False, 1)))
    assert RocRanking(positive[:, None], scores[:, None]).compute_auc(weights)[0] == pytest.approx(
        roc_auc_score(positive, scores, sample_weight=weights)
    )


def test_a_json_beside_a_mask_makes_it_an_instance_mask(tmp_path):
    halves = [[1, 1, 1, 3, 5, 5], [3, 1, 1, 5, 5, 5]]
    write_plain_prediction(tmp_path / "out", "a", halves, [0.9, 0.8], [1, 1])
    write_image(tmp_path / "labels/a.nii.gz", draw_boxes((8, 8, 8), halves, [1, 2]))
    assert nnattn.evaluate(tmp_path / "out", tmp_path / "labels")["ap_iou_0.5"] == 0.5
    write_json(tmp_path / "labels/a.json", {"instances": {"1": 1, "2": 1}})
    assert nnattn.evaluate(tmp_path / "out", tmp_path / "labels")["ap_iou_0.5"] == 1


def test_a_case_without_a_prediction_is_refused(dataset, tmp_path):
    write_plain_prediction(tmp_path / "out", "case_00", [SMALL], [0.5], [1])
    with pytest.raises(nnattn.InputError, match=r"4 case\(s\) with no prediction file"):
        nnattn.evaluate(tmp_path / "out", dataset / "labelsTr")


@given(st.integers(0, 2**32))
def test_the_mean_ap_is_that_of_the_classes_curves(seed):
    random = np.random.default_rng(seed)

    def generate_scan(count):
        low = random.integers(0, 5, (count, 3))
        return build_detections(np.hstack([low, low + 6]), random.random(count).round(1), random.integers(0, 3, count))

    references = [Objects(scan.boxes, scan.classes) for scan in map(generate_scan, (4, 2, 0))]
    matches = match_detections(list(map(generate_scan, (9, 5, 2))), references)
    weights = random.integers([1, 0, 0], 3).astype(float)
    curves = [[sort_detections(matches, n).compute_precisions(weights, level) for n in range(4)] for level in (0, -1)]
    metrics = build_scorer(matches, range(4), (0, np.inf), False)(weights)
    assert [metrics["ap_iou_0.1"], metrics["ap_iou_0.5"]] == pytest.approx(np.nanmean(curves, (1, 2)))


def match_on_ignored_voxels(boxes, is_ignored):
    objects = Objects(np.array([LARGE], float), np.array([0]), ignored=CompressedMask.from_array(is_ignored))
    return match_detections([build_detections(boxes, np.linspace(0.9, 0.5, len(boxes)))], [objects])


@given(generate_boxes((45, 43, 42)))
def test_a_box_on_the_ignore_label_is_never_false(bounds):
    ranking = sort_detections(match_on_ignored_voxels([bounds], draw_boxes((45, 43, 42), [bounds], [1]) > 0))
    assert not ranking.false.any()


def test_only_unmatched_boxes_whose_core_is_ignored_do_not_count():
    is_ignored = draw_boxes((45, 43, 42), [[32, 32, 32, 40, 40, 40], [22, 10, 10, 40, 22, 22]], [1, 1]) > 0
    outside, adjacent, loose = [50, 0, 0, 60, 9, 9], [30, 30, 24, 42, 42, 36], [17, 10, 10, 33, 22, 22]
    matches = match_on_ignored_voxels([ELSEWHERE, outside, adjacent, loose], is_ignored)
    ranking = sort_detections(matches)
    assert matches.detections.boxes.tolist() == [outside, adjacent, loose]
    assert ranking.true[[0, -1]].tolist() == [[False, False, True], [False, False, False]]
    assert ranking.false[[0, -1]].tolist() == [[True, True, False], [True, True, False]]
