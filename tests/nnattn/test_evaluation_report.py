"""`evaluate --out` and its subgroups, for detections, label maps and 2D tables."""

import csv
import json
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn.report.calibration import bin_scores
from nnattn_core.data.objects import ObjectRule
from tests.helpers import draw_boxes, strip_base64, write_image, write_json, write_plain_prediction
from tests.nnattn.tasks.test_detection_scoring import CORNER, CYST, ROWS, SHAPE, TUMOUR, write_dataset, write_detections
from tests.nnattn_core.io.test_workbooks import write_workbook

CYST_NAME, TUMOUR_NAME = "=cyst", "<script>$\\tumour$"
LABELS = {"background": 0, CYST_NAME: 1, TUMOUR_NAME: 2}


def write_label_maps(root):
    for case, rows in ROWS.items():
        boxes, _, classes = zip(*(row for row in rows if row[1] >= 0.5))
        write_image(root / f"out/{case}.nii.gz", draw_boxes(SHAPE, boxes, classes))
    return root / "out"


def write_inputs(root, kind):
    """Case a is correct. Case b has a missed cyst and a false tumour."""
    if kind == "detections":
        return write_detections(root, rule=ObjectRule({1: CYST_NAME, 2: TUMOUR_NAME})), write_dataset(root, LABELS)
    if kind == "label maps":
        return write_label_maps(root), write_dataset(root, LABELS)
    for directory in ("out", "data/images"):
        (root / directory).mkdir(parents=True)
    for case in "ab":
        Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8)).save(root / f"data/images/{case}.png")
    both = f"{CYST_NAME}|{TUMOUR_NAME}"
    (root / "data/labels.csv").write_text(f"image,label\na.png,{both}\nb.png,{CYST_NAME}")
    rows = f"a.png,{both},0.9,0.8\nb.png,{TUMOUR_NAME},0.4,0.6"
    (root / "out/predictions.csv").write_text(f"image,label,p_{CYST_NAME},p_{TUMOUR_NAME}\n{rows}")
    return root / "out", root / "data"


def read_matches(directory):
    with (directory / "matches.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", ["detections", "label maps", "images"])
def test_the_report_has_each_outcome_the_worst_case_first_and_subgroups(tmp_path, kind):
    (predictions, reference), out = write_inputs(tmp_path, kind), tmp_path / "report"
    (table := tmp_path / "sites.csv").write_text("Case;Site\na;<b>north\nb;south")
    options = ["--out", out, "--group-by", "site", "--group-table", table]
    result = CliRunner().invoke(app, list(map(str, ["evaluate", predictions, reference, *options])))
    assert result.exit_code == 0, result.output
    assert "<b>north" in result.stdout

    scores, rows = json.loads((out / "metrics.json").read_text()), read_matches(out)
    point, true_count = scores["at_threshold"], 2 if kind == "images" else 3
    assert point["threshold"] == (None if kind == "label maps" else 0.5)
    assert (point["sensitivity"], point["false_positives_per_scan"]) == (true_count / (true_count + 1), 0.5)
    assert Counter(row["outcome"] for row in rows) == {
        "true_positive": true_count,
        "false_negative": 1,
        "false_positive": 1,
    }
    errors = {row["outcome"]: (row["case"][0], row["label"], row["score"]) for row in rows}
    assert errors["false_negative"] == ("b", f"'{CYST_NAME}", "" if kind == "label maps" else "0.4")
    assert errors["false_positive"] == ("b", TUMOUR_NAME, "" if kind == "label maps" else "0.6")
    groups = {value: row["at_threshold"] for value, row in scores["subgroups"]["site"].items()}
    assert {value: row["false_positives_per_scan"] for value, row in groups.items()} == {"<b>north": 0, "south": 1}

    page = strip_base64((out / "report.html").read_text("utf-8"))
    assert re.findall(r'alt="Image of (\w)', page)[0] == re.findall(r"<tr><td>(\w)", page)[0] == "b"
    assert all(text in page for text in ('alt="Calibration plot"', "&lt;script&gt;", "&lt;b&gt;north"))
    assert "<script" not in page and str(tmp_path) not in page


@pytest.mark.parametrize("write_predictions", [write_detections, write_label_maps])
def test_matches_have_the_size_and_position_of_the_object(tmp_path, write_predictions):
    reference = write_dataset(tmp_path)
    (reference / "imagesTr").rename(tmp_path / "elsewhere")
    nnattn.evaluate(write_predictions(tmp_path), reference / "labelsTr", out=tmp_path / "report")
    rows = {(row["case"], row["outcome"], row["label"]): row for row in read_matches(tmp_path / "report")}
    keys = ("size_mm", "center_x_mm", "center_y_mm", "center_z_mm")
    assert [float(rows["a", "true_positive", "tumour"][key]) for key in (*keys, "iou")] == [4, 10.5, 7.5, 6.5, 0.5]
    false_positive = rows["b", "false_positive", "tumour"]
    assert [float(false_positive[key]) for key in keys] == [4, 1.5, 9.5, 7.5]
    assert (false_positive["detection_id"], false_positive["volume_ml"]) in (("2", ""), ("", "0.064"))
    assert "There are no pictures" in (tmp_path / "report/report.html").read_text("utf-8")


def test_probability_maps_give_components_their_scores(tmp_path):
    predictions = write_label_maps(tmp_path)
    for case in "ab":
        for label, values in ((1, [0.75, 0, 0]), (2, [0, 0.875, 0.625])):
            probabilities = (draw_boxes(SHAPE, [CYST, TUMOUR, CORNER], np.multiply(values, 8)) / 8).astype(np.float32)
            write_image(predictions / f"probabilities/{case}/{label}.nii.gz", probabilities)
    nnattn.evaluate(predictions, write_dataset(tmp_path), out=tmp_path / "report")
    scores = [(row["outcome"], row["score"]) for row in read_matches(tmp_path / "report") if row["case"] == "b"]
    assert scores == [("false_negative", ""), ("true_positive", "0.875"), ("false_positive", "0.625")]
    assert "voxels with a probability" in (tmp_path / "report/report.html").read_text("utf-8")


def test_no_threshold_is_chosen_for_another_tools_detections(tmp_path):
    for case in "ab":
        write_plain_prediction(tmp_path / "out", case, [CYST, CORNER], [7.0, -3.0], [1, 2])
    scores = nnattn.evaluate(tmp_path / "out", write_dataset(tmp_path), out=tmp_path / "report")
    assert "at_threshold" not in scores
    assert [row["score"] for row in read_matches(tmp_path / "report") if row["case"] == "a"] == ["7.0", "-3.0", ""]
    assert "outside 0 to 1" in (tmp_path / "report/report.html").read_text("utf-8")


def test_scores_fall_into_bins_that_include_one():
    bins = bin_scores(np.array([0, 0.05, 0.95, 1]), np.array([False, True, True, True]))
    assert bins[:, [0, -1]].tolist() == [[2, 2], [0.05, 1.95], [1, 2]]


def test_only_an_unedited_report_is_replaced(tmp_path):
    predictions, reference, out = write_label_maps(tmp_path), write_dataset(tmp_path), tmp_path / "report"
    (reference / "imagesTr").rename(tmp_path / "elsewhere")
    arguments = predictions, reference / "labelsTr"
    assert nnattn.evaluate(*arguments, out=out) == nnattn.evaluate(*arguments, out=out) == nnattn.evaluate(*arguments)
    (out / "matches.csv").write_text("reviewed")
    write_json(tmp_path / "run/run.json", {"format_version": 1})
    for directory, cause in ((out, "was edited"), (tmp_path / "run", "part of the run"), (arguments[1], "only read")):
        with pytest.raises(nnattn.InputError, match=cause):
            nnattn.evaluate(*arguments, out=directory)
    assert (out / "matches.csv").read_text() == "reviewed"


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("case,sex\na.nii.gz,F\nb_0000.nii.gz,f\nc,M", {"F": (2, 2)}),
        ("case,sex\na,F\nb,", {"F": (1, 1), "(no value)": (1, 1)}),
        ("case,PatientID,sex\na,7,F\nb,007,F", {"F": (2, 1)}),
        ("patient,sex\na,F\nb,M", {"F": (1, 1), "M": (1, 1)}),
    ],
)
def test_a_table_gives_groups_by_case_or_patient_and_joins_patients(tmp_path, table, expected):
    (path := tmp_path / "clinical.csv").write_text(table)
    scores = nnattn.evaluate(write_label_maps(tmp_path), write_dataset(tmp_path), group_by="Sex", group_table=path)
    assert {value: (row["cases"], row["patients"]) for value, row in scores["subgroups"]["sex"].items()} == expected
    assert (scores["intervals"]["dice"] is None) == ("PatientID" in table)


def test_the_references_own_workbook_by_patient_covers_all_their_cases(tmp_path):
    predictions, reference = write_label_maps(tmp_path), write_dataset(tmp_path)
    (reference / "patients.csv").write_text("case,patient\na,P1\nb,P1")
    write_workbook(reference / "clinical.xlsx", [["Patient", "Site"], ["p01", "north"]])
    scores = nnattn.evaluate(predictions, reference / "labelsTr", group_by="site")
    assert scores["subgroups"]["site"]["north"]["dice"] == scores["dice"]


@pytest.mark.parametrize(
    ("table", "column", "cause"),
    [
        ("case,sex\na,F", "site", r"lacks the column\(s\) site"),
        ("case,sex\nx,F", "sex", "names none of the scored cases"),
        ("case,sex\na,F\na,M", "sex", "gives a several values"),
        ("case,patient_name\na,Doe", "patient_name", "identifies patients"),
        ("case,sex\na,F", (), "no effect without --group-by"),
    ],
)
def test_an_unusable_group_table_is_refused(tmp_path, table, column, cause):
    (path := tmp_path / "clinical.csv").write_text(table)
    with pytest.raises(nnattn.InputError, match=cause):
        nnattn.evaluate(write_label_maps(tmp_path), write_dataset(tmp_path), group_by=column, group_table=path)
