"""The scores of a detector's masks and `accepted` flags, and of detections on the ignore label."""

import json
from dataclasses import replace

import numpy as np
import pytest

import nnattn
from nnattn.tasks.detection.comparison import build_detection_scores
from nnattn.tasks.detection.evaluation import DetectionEvaluator
from nnattn.tasks.detection.figures import build_report_figures
from nnattn.tasks.detection.scoring import score_prediction
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import read_prediction, write_detection_table, write_prediction
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.thresholds import Thresholds
from tests.helpers import build_detections, draw_boxes, write_image, write_json

SHAPE = (16, 12, 10)
CYST, TUMOUR, CORNER = [1, 1, 1, 5, 5, 5], [9, 6, 5, 13, 10, 9], [0, 8, 6, 4, 12, 10]
HALF_TUMOUR = [9, 6, 5, 11, 10, 9]
RULE = ObjectRule({1: "cyst", 2: "tumour"})
LABELS = {"background": 0, "cyst": 1, "tumour": 2}
# Rows of box, score and class. The threshold is 0.5, so b's cyst is missed and its corner is a false positive.
ROWS = {"a": [(CYST, 0.9, 1), (HALF_TUMOUR, 0.8, 2)], "b": [(TUMOUR, 0.9, 2), (CORNER, 0.6, 2), (CYST, 0.4, 1)]}
DICE = {"1": (1 + 0) / 2, "2": (2 / 3 + 2 / 3) / 2}


def write_detections(root, rows_by_case=ROWS, rule=RULE, thresholds=None, has_masks=True):
    """Each mask fills its box."""
    thresholds = Thresholds(thresholds or dict.fromkeys(rule.classes, 0.5), "Chosen by the test.")
    for case, rows in rows_by_case.items():
        boxes, scores, classes = zip(*rows)
        masks = [Mask(np.array(row[:3]), np.ones(np.subtract(row[3:], row[:3]), bool)) for row in boxes]
        detections = replace(
            build_detections(boxes, scores, classes), masks=to_object_array(masks) if has_masks else None
        )
        write_prediction(root / "out", case, detections, Grid(SHAPE, np.eye(4)), rule, thresholds)
    write_detection_table(root / "out")
    return root / "out"


def write_dataset(root, labels=LABELS, boxes=(CYST, TUMOUR), values=(1, 2), **description):
    for index, case in enumerate("ab"):
        write_image(root / f"data/imagesTr/{case}_0000.nii.gz", np.random.default_rng(index).random(SHAPE))
        write_image(root / f"data/labelsTr/{case}.nii.gz", draw_boxes(SHAPE, boxes, values))
    write_json(root / "data/dataset.json", {"channel_names": {"0": "MRI"}, "labels": labels, **description})
    return root / "data"


def get_class_dice(scores):
    return {class_id: row["dice"] for class_id, row in scores["by_class"].items()}


def test_dice_equals_that_of_the_accepted_masks_as_a_label_map(tmp_path):
    reference = write_dataset(tmp_path)
    scores = nnattn.evaluate(write_detections(tmp_path), reference)
    for case, rows in ROWS.items():
        boxes, _, classes = zip(*(row for row in rows if row[1] >= 0.5))
        write_image(tmp_path / f"maps/{case}.nii.gz", draw_boxes(SHAPE, boxes, classes))
    expected = nnattn.evaluate(tmp_path / "maps", reference)
    assert get_class_dice(scores) == get_class_dice(expected) == pytest.approx(DICE)
    assert (scores["dice"], scores["intervals"]["dice"]) == (expected["dice"], expected["intervals"]["dice"])
    assert "0.583" in next(line for line in DetectionEvaluator().format_scores(scores).splitlines() if "Dice" in line)


@pytest.mark.parametrize(("thresholds", "expected"), [(None, 0.5), ({1: 0.45, 2: 0.55}, {"1": 0.45, "2": 0.55})])
def test_at_threshold_counts_the_accepted_detections(tmp_path, thresholds, expected):
    predictions = write_detections(tmp_path, thresholds=thresholds, has_masks=False)
    scores = nnattn.evaluate(predictions, write_dataset(tmp_path))
    point = scores["at_threshold"]
    assert (point["threshold"], point["sensitivity"], point["false_positives_per_scan"]) == (expected, 0.75, 0.5)
    assert point["by_class"]["1"] == {"sensitivity": 0.5, "false_positives_per_scan": 0}
    assert "dice" not in scores
    assert "Chosen by the test." in DetectionEvaluator().format_scores(scores)


def test_a_table_of_boxes_gives_no_dice(tmp_path):
    rows = [",".join(map(str, [case, *TUMOUR, "tumour"])) for case in "ab"]
    (tmp_path / "boxes.csv").write_text("\n".join(["case,i_min,j_min,k_min,i_max,j_max,k_max,label", *rows]))
    scores = nnattn.evaluate(write_detections(tmp_path), tmp_path / "boxes.csv")
    assert "dice" not in scores
    assert scores["at_threshold"]["sensitivity"] == 1


def test_masks_and_thresholds_pair_with_the_references_classes_by_name(tmp_path):
    reference = write_dataset(tmp_path, {"background": 0, "Tumour": 1, "Cyst": 7}, values=(7, 1))
    predictions = write_detections(tmp_path, thresholds={1: 0.45, 2: 0.55})
    scores = nnattn.evaluate(predictions, reference)
    assert get_class_dice(scores) == pytest.approx({"7": DICE["1"], "1": DICE["2"]})
    assert scores["at_threshold"]["threshold"] == {"7": 0.45, "1": 0.55}
    assert nnattn.evaluate(predictions, reference, settings={"labels": ["cyst"]})["dice"] == DICE["1"]


def test_instance_masks_are_scored_by_class(tmp_path):
    reference = write_dataset(tmp_path, {"0": "cyst", "1": "tumour"}, values=(300, 2), modalities={"0": "MRI"})
    for case in "ab":
        write_json(reference / f"labelsTr/{case}.json", {"instances": {"300": 0, "2": 1}})
    scores = nnattn.evaluate(write_detections(tmp_path), reference)
    assert get_class_dice(scores) == pytest.approx({"0": DICE["1"], "1": DICE["2"]})


@pytest.mark.parametrize("labels", [None, ["whole"]])
def test_a_region_includes_the_masks_of_the_regions_inside_it(tmp_path, labels):
    regions = {"background": 0, "whole": [1, 2], "core": 2}
    reference = write_dataset(tmp_path, regions, (TUMOUR, HALF_TUMOUR), regions_class_order=[1, 2])
    rows = dict.fromkeys("ab", ((TUMOUR, 0.9, 1), (HALF_TUMOUR, 0.8, 2)))
    predictions = write_detections(tmp_path, rows, ObjectRule({1: "whole", 2: "core"}, {1: [1, 2]}))
    assert nnattn.evaluate(predictions, reference, settings={"labels": labels})["dice"] == 1


def test_a_filtered_table_scores_only_the_masks_of_its_rows(tmp_path):
    table, reference = write_detections(tmp_path) / "detections.csv", write_dataset(tmp_path)
    assert nnattn.evaluate(table, reference) == nnattn.evaluate(table.parent, reference)
    table.write_text("\n".join(line for line in table.read_text().splitlines() if ",0.6," not in line))
    scores = nnattn.evaluate(table, reference)
    assert scores["at_threshold"]["false_positives_per_scan"] == 0
    assert get_class_dice(scores)["2"] == pytest.approx((2 / 3 + 1) / 2)
    table.write_text(table.read_text().replace("false", "maybe"))
    with pytest.raises(nnattn.InputError, match="accepted is 'maybe'"):
        nnattn.evaluate(table, reference)


def test_missing_masks_and_flags_are_reported_and_boxes_are_still_scored(tmp_path, capsys):
    predictions, reference = write_detections(tmp_path), write_dataset(tmp_path)
    (predictions / "masks/a.nii.gz").unlink()
    content = json.loads((predictions / "b.json").read_text())
    entries = [{key: value for key, value in entry.items() if key != "accepted"} for entry in content["detections"]]
    write_json(predictions / "b.json", {"detections": entries})
    scores, messages = nnattn.evaluate(predictions, reference), capsys.readouterr().err
    assert scores["ap_iou_0.1"] == 1
    assert not {"dice", "at_threshold"} & scores.keys()
    assert "Dice is not scored" in messages
    assert "at_threshold is not scored" in messages


def test_evaluate_and_a_run_exclude_the_ignore_label(tmp_path):
    reference = write_dataset(tmp_path, LABELS | {"ignore": 3}, (CYST, TUMOUR, CORNER), (1, 2, 3))
    predictions = write_detections(tmp_path)
    scores = nnattn.evaluate(predictions, reference)
    assert scores["at_threshold"]["false_positives_per_scan"] == 0
    assert get_class_dice(scores)["2"] == pytest.approx((2 / 3 + 1) / 2)

    inspected, metadata = (inspect_dataset(reference, DataSettings(), tmp_path / "cache") for _ in range(2))
    assert metadata.cases[0].objects.ignored == inspected.cases[0].objects.ignored is not None
    rule = metadata.dataset.rule
    results = {c.id: score_prediction(read_prediction(predictions / f"{c.id}.json"), c, rule) for c in metadata.cases}
    metrics = build_detection_scores(results, [1, 2]).compute_metrics(np.ones(2))
    assert (metrics["dice"], metrics["froc"]) == (scores["dice"], 1)
    galleries = build_report_figures(results, rule)["galleries"]
    assert galleries["Worst false positives"] == []
    assert [miss[:2] for miss in galleries["Misses, largest first"]] == [("b", "cyst: score only 0.40")]
