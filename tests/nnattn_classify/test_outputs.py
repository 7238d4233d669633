"""What 2D `predict` may replace, and how `evaluate` pairs predictions with a reference."""

import shutil

import numpy as np
import pytest
from PIL import Image

import nnattn
from nnattn import InputError
from nnattn_classify.outputs import read_predictions
from nnattn_core.io.tables import write_table
from tests.helpers import TESTS_DIRECTORY

STORED = TESTS_DIRECTORY / "stored_runs/format_1"
RUN = STORED / "ag-sononet"


@pytest.fixture
def images(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (3, 32, 32), np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


def list_predicted(directory):
    return [row.image for row in read_predictions(directory / "predictions.csv")[1]]


def test_the_users_tables_survive_and_are_not_read_as_results(images, tmp_path):
    nnattn.predict(RUN, images, out=tmp_path)
    table = tmp_path / "boxes.csv"
    table.write_text(content := "image,x_min,y_min,x_max,y_max\nimages/0.png,1,1,5,5\n")
    (tmp_path / "reports.csv").write_text("mine")
    for inputs in (table, images):
        with pytest.raises(InputError, match="would be replaced"):
            nnattn.predict(RUN, inputs, out=tmp_path)
    nnattn.predict(STORED / "sononet", table, out=tmp_path)
    assert (table.read_text(), (tmp_path / "reports.csv").read_text()) == (content, "mine")
    assert read_predictions(tmp_path / "predictions.csv")[1][0].box is None


def test_an_unreadable_input_keeps_the_earlier_results(images, tmp_path):
    out, bad = tmp_path / "out", tmp_path / "bad.png"
    bad.write_text("no image")
    nnattn.predict(RUN, [images / "0.png"], out=out, attention=True)
    for run, inputs in ((RUN, []), (RUN, [images / "1.png"]), (STORED / "sononet", [images / "2.png"])):
        with pytest.raises(InputError, match=r"bad\.png"):
            nnattn.predict(run, [bad, *inputs], out=out)
    assert (list_predicted(out), list_predicted(out / "incomplete")) == (["0.png", "1.png"], ["2.png"])
    assert (out / "attention/0.png.map.tif").exists()
    nnattn.predict(RUN, [images / "2.png"], out=out)
    assert sorted(path.name for path in out.glob("[!.]*/*")) == [] and list_predicted(out) == ["2.png"]


def test_maps_are_not_taken_for_inputs(images, tmp_path):
    nnattn.predict(RUN, images, out=images / "results", attention=True)
    nnattn.predict(RUN, images, out=tmp_path / "out")
    assert list_predicted(tmp_path / "out") == ["0.png", "1.png", "2.png"]


def score_tables(directory, classes, labels, probabilities, **settings):
    names = [f"{index}.png" for index in range(len(labels))]
    write_table(directory / "labels.csv", ["image", "label"], zip(names, labels))
    rows = [[name, classes[np.argmax(row)], *row] for name, row in zip(names, probabilities)]
    write_table(directory / "out/predictions.csv", ["image", "label", *(f"p_{name}" for name in classes)], rows)
    return nnattn.evaluate(directory / "out", directory / "labels.csv", settings=settings)


@pytest.mark.parametrize(("negative", "positive"), [("-1", "1"), ("ER-", "ER+"), ("NonCOVID", "COVID")])
def test_sensitivity_is_for_the_disease(tmp_path, negative, positive):
    scores = score_tables(tmp_path, [positive, negative], [negative, positive], [[0.1, 0.9], [0.4, 0.6]])
    assert [scores[key] for key in ("positive", "sensitivity", "specificity", "auc")] == [positive, 0, 1, 1]


def test_the_positive_class_is_requested_and_not_guessed(tmp_path, capsys):
    arguments = tmp_path, ["cat", "dog"], ["cat", "dog"], [[0.9, 0.1], [0.6, 0.4]]
    assert score_tables(*arguments)["positive"] is None and "--set positive" in capsys.readouterr().err
    assert score_tables(*arguments, positive="cat")["sensitivity"] == 1


def test_finding_nothing_has_no_sensitivity(tmp_path):
    labels = ["No Finding", "Mass|Effusion", "Mass"]
    scores = score_tables(tmp_path, ["No Finding", "Effusion", "Mass"], labels, [[0.9, 0.1, 0.1]] * 3)
    assert (scores["sensitivity"], scores["specificity"], scores["normal"]) == (0, 1, "No Finding")


def test_intervals_are_over_the_patients_of_a_table_beside_the_reference(tmp_path):
    labels = np.repeat(["healthy", "ill"] * 5, 10)
    probabilities = np.repeat([0.1, 0.9, 0.2, 0.8, 0.3, 0.7, 0.6, 0.4, 0.85, 0.15], 10)
    arguments = tmp_path, ["healthy", "ill"], labels, np.c_[1 - probabilities, probabilities].tolist()
    by_image = np.ptp(score_tables(*arguments)["intervals"]["auc"])
    write_table(tmp_path / "patients.csv", ["image", "patient"], [[f"{n}.png", f"x{n // 10}"] for n in range(100)])
    assert np.ptp(score_tables(*arguments)["intervals"]["auc"]) > 2 * by_image


def test_reports_match_by_text_and_two_tables_stay_apart(tmp_path):
    rows = [[f"case {index} is ER{'+' if index % 2 else '-'}", "ab"[index % 2]] for index in range(40)]
    write_table(table := tmp_path / "data/first.csv", ["report", "label"], rows)
    settings = {"hidden": 16, "embedding": 16, "positive": "a"}
    assert nnattn.train(table, model="tienet", out=tmp_path / "run", folds=0, steps=40, settings=settings)["auc"] == 1
    shutil.copy(table, other := tmp_path / "second.csv")
    nnattn.predict(tmp_path / "run", [table, other], out=tmp_path / "out")
    assert len(set(list_predicted(tmp_path / "out"))) == 80
    write_table(table, ["report", "label"], sorted(rows, key=lambda row: row[1]))
    for inputs in (other, [table, other]):
        nnattn.predict(tmp_path / "run", inputs, out=tmp_path / "out")
        scores = nnattn.evaluate(tmp_path / "out", table)
        assert (scores["auc"], scores["cases"], scores["positive"]) == (1, 40, "a")
