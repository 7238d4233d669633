"""A class that was not drawn in a case is in none of that case's scores."""

import numpy as np
import pytest

import nnattn
from nnattn.engine.evaluation import ScoringOptions
from nnattn.tasks import get_task
from nnattn.tasks.detection.pooling import DetectionRunScorer, write_fold_prediction
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.metrics.detection import compute_operating_points
from nnattn_core.metrics.matching import match_detections
from nnattn_core.metrics.thresholds import ThresholdSelector
from nnattn_core.runs import Run
from tests.helpers import build_detections, draw_boxes, write_image, write_json
from tests.nnattn.tasks.test_detection_scoring import CORNER, CYST, LABELS, SHAPE, TUMOUR, write_detections
from tests.nnattn.test_evaluation_report import read_matches

# The cyst is drawn only in case a, where it has one false positive. Its predictions in b and c are neither.
ROWS = {
    "a": [(CYST, 0.9, 1), (TUMOUR, 0.9, 2), (CORNER, 0.6, 1)],
    "b": [(CYST, 0.95, 1), (TUMOUR, 0.9, 2)],
    "c": [(CYST, 0.95, 1), (TUMOUR, 0.9, 2)],
}


@pytest.fixture
def metadata(tmp_path):
    for index, case in enumerate(ROWS):
        write_image(tmp_path / f"data/images/{case}.nii.gz", np.random.default_rng(index).random(SHAPE))
        for name, bounds in {"tumour": TUMOUR, **({"cyst": CYST} if case == "a" else {})}.items():
            write_image(tmp_path / f"data/labels/{case}/{name}.nii.gz", draw_boxes(SHAPE, [bounds], [1]))
    return inspect_dataset(tmp_path / "data", DataSettings())


def build_case_detections(case):
    return build_detections(*zip(*ROWS[case]))


@pytest.mark.parametrize("model", ["nndetr", "unet"])
def test_evaluate_and_compare_leave_out_an_unknown_class(tmp_path, metadata, model):
    if model == "nndetr":
        write_detections(tmp_path, ROWS)
    else:
        write_json(tmp_path / "out/dataset.json", {"labels": LABELS})
        for case, rows in ROWS.items():
            boxes, _, classes = zip(*rows)
            write_image(tmp_path / f"out/{case}.nii.gz", draw_boxes(SHAPE, boxes, classes))
    scores = nnattn.evaluate(tmp_path / "out", tmp_path / "data", out=tmp_path / "report")
    cyst, point = scores["by_class"]["1"], scores["at_threshold"]
    assert (cyst["unknown"], cyst["dice"], cyst.get("rightly_empty", 0)) == (2, pytest.approx(2 / 3), 0)
    assert (point["false_positives"], point["false_positives_per_scan"], point["sensitivity"]) == (1, 1, 1)
    assert {row["case"] for row in read_matches(tmp_path / "report") if row["label"] == "cyst"} == {"a"}
    assert "cyst in 2 case(s)" in (tmp_path / "report/report.html").read_text("utf-8")

    task, options = get_task(model), ScoringOptions({"tolerance_mm": 1})
    paths = {case: tmp_path / "out" / task.prediction_name.format(case=case) for case in ROWS}
    compared = task.get_comparator().score_cases(Run(tmp_path / "run"), paths, metadata, options)
    assert compared.values[1:].tolist() == [1, 1]
    metrics = compared.compute_metrics(np.ones(3))
    assert metrics["dice"] == scores["dice"]
    assert metrics.get("ap_iou_0.1") == scores.get("ap_iou_0.1") == (1 if model == "nndetr" else None)


def test_a_false_positive_rate_is_over_the_scans_that_draw_its_class(metadata):
    objects = [case.objects for case in metadata.cases]
    detections = list(map(build_case_detections, ROWS))
    detections[0].scores[2] = 0.99
    matches = match_detections(detections, objects, unknown_classes=[(), (1,), (1,)])
    sensitivities = {row["false_positives_per_scan"]: row["sensitivity"] for row in compute_operating_points(matches)}
    assert (sensitivities[0.5], sensitivities[1]) == (0, 1)
    curve = ThresholdSelector(matches, metadata.dataset.rule.classes).build_curve()
    assert curve.false_positives[-1] / curve.case_count == 1


def test_a_runs_thresholds_ignore_an_unknown_class(tmp_path, metadata):
    run, rule, sources = Run(tmp_path / "run"), metadata.dataset.rule, {}
    for case in metadata.cases:
        write_fold_prediction(fold := run.get_fold("0"), case.id, build_case_detections(case.id), case.grid, rule)
        sources[case.id] = fold, fold.predictions / f"{case.id}.json"
    scorer = DetectionRunScorer(rule, metadata, {case: case for case in ROWS})
    assert scorer._choose_thresholds(sources)[0].curve.scores == [0.9, 0.6]
