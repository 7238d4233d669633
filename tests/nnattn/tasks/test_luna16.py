"""Scoring by the rules of the LUNA16 challenge."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import write_detection_table, write_pickled_prediction, write_prediction
from tests.helpers import build_detections, write_json, write_plain_prediction
from tests.nnattn.test_evaluation_report import read_matches

SCANS = [f"1.3.{number}" for number in range(8)]
MARKS = [
    ("1.3.0", 0, 0, 4.9, 0.9),  # hits the first nodule
    ("1.3.0", 1, 0, 0, 0.3),  # repeated hit
    ("1.3.0", 53, 0, 0, 0.8),  # exactly one radius from the second nodule: false positive
    ("1.3.1", 100, 4.9, 0, 0.95),  # on an excluded finding of diameter -1
    ("1.3.1", 100, 5.1, 0, 0.7),  # just outside that finding: false positive
    ("1.3.1", 0, 0, 0, 0.6),  # hits two nodules, although an excluded finding overlaps them
]


def write_points(path, last, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([f"seriesuid,coordX,coordY,coordZ,{last}", *(",".join(map(str, row)) for row in rows)]))
    return path


@pytest.fixture
def reference(tmp_path):
    auxiliary_directory = tmp_path / "luna/evaluationScript/annotations"
    write_points(
        auxiliary_directory / "annotations_excluded.csv",
        "diameter_mm",
        [("1.3.1", 100, 0, 0, -1), ("1.3.1", 0, 0, 0, 4)],
    )
    (auxiliary_directory / "seriesuids.csv").write_text("\r\n".join(SCANS))
    nodules = [("1.3.0", 0, 0, 0, 10), ("1.3.0", 50, 0, 0, 6), ("1.3.1", 1, 0, 0, 5), ("1.3.1", -1, 0, 0, 5)]
    return write_points(tmp_path / "luna/annotations.csv", "diameter_mm", [*nodules, ("unlisted", 0, 0, 0, 5)])


def evaluate_luna16(predictions, reference, **settings):
    return nnattn.evaluate(predictions, reference, convention="luna16", settings=settings)


def test_the_report_lists_each_nodule_and_each_false_mark(reference, tmp_path):
    marks = write_points(tmp_path / "marks.csv", "probability", MARKS)
    nnattn.evaluate(marks, reference, convention="luna16", out=tmp_path / "report")
    assert [(row["outcome"], row["score"], row["size_mm"]) for row in read_matches(tmp_path / "report")][:3] == [
        ("true_positive", "0.9", "10.0"),
        ("false_negative", "", "6.0"),
        ("false_positive", "0.8", ""),
    ]
    assert "3 of 4 nodules have a mark" in (tmp_path / "report/report.html").read_text("utf-8")


def test_marks_count_by_the_challenges_rules(reference, tmp_path):
    scores = evaluate_luna16(write_points(tmp_path / "marks.csv", "probability", MARKS), reference)
    assert scores["marks"] == {"found": 3, "false_positives": 2, "repeated": 1, "ignored": 1, "over_cap": 0}
    assert list(scores["sensitivity"].values()) == [0.25] + [0.75] * 6
    assert (scores["cases"], scores["objects"], scores["froc"]) == (8, 4, pytest.approx(4.75 / 7))
    assert scores["intervals"]["froc"][0] < scores["froc"] < scores["intervals"]["froc"][1]


@pytest.mark.parametrize(
    ("other_scores", "hit_count", "dropped_count"), [([0.6] * 99, 1, 0), ([0.6] * 99 + [0.5], 0, 2)]
)
def test_the_cap_drops_marks_that_tie_with_the_101st(reference, tmp_path, other_scores, hit_count, dropped_count):
    marks = [("1.3.0", 0, 0, 0, 0.5), *(("1.3.0", 0, 99, 0, other_score) for other_score in other_scores)]
    counts = evaluate_luna16(write_points(tmp_path / "marks.csv", "probability", marks), reference)["marks"]
    assert (counts["found"], counts["over_cap"]) == (hit_count, dropped_count)


def test_prediction_files_score_as_the_same_marks_in_a_table(reference, tmp_path):
    grid, out = Grid((400, 400, 400), np.diag([-0.5, 0.5, 2, 1])), tmp_path / "out"
    for case in SCANS:
        marks = np.array([mark[1:] for mark in MARKS if mark[0] == case]).reshape(-1, 4)
        centres = marks[:, :3] / [-0.5, 0.5, 2] + 0.5
        predicted = build_detections(np.hstack([centres - 2, centres + 2]), marks[:, 3])
        write_prediction(out, case, predicted, grid, ObjectRule({0: "nodule"}))
        write_pickled_prediction(tmp_path / "pickled", case, predicted, grid, ObjectRule({0: "nodule"}))
    write_detection_table(out)
    expected = evaluate_luna16(write_points(tmp_path / "marks.csv", "probability", MARKS), reference)
    assert evaluate_luna16(out, reference.parent) == evaluate_luna16(out / "detections.csv", reference) == expected
    assert evaluate_luna16(tmp_path / "pickled", reference)["marks"] == expected["marks"]
    content = json.loads((out / "1.3.0.json").read_text())
    write_json(out / "1.3.1.json", {"detections": json.loads((out / "1.3.1.json").read_text())["detections"]})
    write_json(out / "1.3.0.json", content | {"detections": [d | {"center_mm": None} for d in content["detections"]]})
    assert evaluate_luna16(out, reference) == expected

    write_plain_prediction(out, "1.3.1", [[0, 0, 0, 1, 1, 1]], [0.5], [0])
    with pytest.raises(nnattn.InputError, match="no positions in LPS"):
        evaluate_luna16(out, reference)
    (out / "1.3.1.json").unlink()
    with pytest.raises(nnattn.InputError, match="no prediction file"):
        evaluate_luna16(out, reference)
    (tmp_path / "subset.csv").write_text("Subset 0\nSeriesUID\n1.3.0\n\n1.3.2\n")
    subset = evaluate_luna16(out, reference, scans=tmp_path / "subset.csv")
    assert (subset["cases"], subset["froc"]) == (2, 0.5)
    (tmp_path / "subset.csv").write_text("Subset 0\n1.3.0\n")
    with pytest.raises(nnattn.InputError, match="does not look like a scan's id"):
        evaluate_luna16(out, reference, scans=tmp_path / "subset.csv")


def test_the_command_prints_the_rates_or_every_error(reference, tmp_path):
    command = ["evaluate", str(marks := tmp_path / "marks.csv"), str(reference), "--convention", "luna16"]
    write_points(marks, "probability", MARKS)
    assert "Mean (FROC)  0.679" in CliRunner().invoke(app, command).stdout
    write_points(marks, "class", MARKS)
    next(reference.parent.rglob("annotations_excluded.csv")).unlink()
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 2
    assert "lacks the column(s) probability" in result.stderr
    assert "evaluationScript.zip" in result.stderr
