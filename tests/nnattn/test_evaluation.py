"""`evaluate` on perfect predictions, against references that describe, number or store their labels differently."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnattn
from nnattn_core import boxes as box
from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid, is_same_volume, transform_boxes
from nnattn_core.io.detections import write_detection_table, write_prediction
from tests.helpers import (
    build_detections,
    draw_boxes,
    generate_boxes,
    generate_grids,
    write_image,
    write_json,
    write_plain_prediction,
)

SHAPE = (16, 12, 10)
BOXES = [[1, 1, 1, 4, 5, 4], [9, 6, 5, 14, 10, 9]]
CORNER = [0, 8, 7, 4, 12, 10]
CLASSES = {1: "renal cyst", 2: "tumour"}
VOXELS = "i_min,j_min,k_min,i_max,j_max,k_max"
CELLS = [",".join(map(str, bounds)) for bounds in BOXES]
both_kinds = pytest.mark.parametrize("kind", ["detections", "label maps"])


def write_results(root, kind, classes=CLASSES, boxes=BOXES, class_ids=None, cases=("a",), **rule_fields):
    directory, rule, class_ids = (
        root / "out",
        ObjectRule(classes, **rule_fields),
        list(classes) if class_ids is None else class_ids,
    )
    for case in cases:
        if kind == "detections":
            predicted = build_detections(boxes, np.linspace(0.5, 0.9, len(boxes)), class_ids)
            write_prediction(directory, case, predicted, Grid(SHAPE, np.eye(4)), rule)
            write_detection_table(directory)
        else:
            write_image(directory / f"{case}.nii.gz", draw_boxes(SHAPE, boxes, np.add(class_ids, 0 in classes)))
            write_json(directory / "nnattn_labels.json", {"objects": asdict(rule)})
    return directory


def write_reference(root, labels=None, values=(1, 2), boxes=BOXES, name="labelsTr", **description):
    write_image(root / "data" / name / "a.nii.gz", draw_boxes(SHAPE, boxes, values))
    if labels:
        write_json(root / "data/dataset.json", {"labels": labels, **description})
    return root / "data" / name


def write_box_table(root, columns, *rows):
    (path := root / "data/boxes.csv").parent.mkdir(exist_ok=True)
    path.write_text("\n".join([f"case,{VOXELS}{columns}", *rows]))
    return path


def get_class_scores(predictions, reference, **settings):
    rows = nnattn.evaluate(predictions, reference, settings=settings)["by_class"].values()
    return {row["label"]: row.get("dice", row.get("ap_iou_0.5")) for row in rows}


@both_kinds
@pytest.mark.parametrize("location", ["labelsTr", "gt", "labels/test", "linked", "link to it", "inside", "data set"])
def test_classes_pair_by_name_for_any_location_of_dataset_json(tmp_path, kind, location):
    name = location if location in ("gt", "labels/test") else "labelsTr"
    reference = write_reference(tmp_path, {"background": 0, "Tumour": 1, "Renal_Cyst": 2}, (2, 1), name=name)
    if location == "linked":
        reference.symlink_to(reference.rename(tmp_path / "store"))
    elif location == "link to it":
        (tmp_path / "truth").symlink_to(reference)
        reference = tmp_path / "truth"
    elif location == "inside":
        shutil.move(tmp_path / "data/dataset.json", reference)
    elif location == "data set":
        reference = reference.parent
    assert get_class_scores(write_results(tmp_path, kind), reference) == {"Tumour": 1, "Renal_Cyst": 1}


@both_kinds
def test_other_classes_are_refused_unless_shared_ones_are_chosen(tmp_path, kind):
    predictions = write_results(tmp_path, kind)
    for labels in ({"liver": 1, "spleen": 2}, {"renal cyst": 1, "tumor": 2}):
        with pytest.raises(nnattn.InputError, match=r"but the predictions have 1 \(renal cyst\), 2 \(tumour\)"):
            nnattn.evaluate(predictions, reference := write_reference(tmp_path, labels))
    assert get_class_scores(predictions, reference, labels="Renal-cyst") == {"renal cyst": 1}
    with pytest.raises(nnattn.InputError, match="but the predictions have"):
        get_class_scores(predictions, reference, labels="tumor")


@both_kinds
def test_a_class_that_the_model_lacks_is_reported(tmp_path, kind, capsys):
    reference = write_reference(tmp_path, {"spleen": 1, "tumour": 2})
    assert get_class_scores(write_results(tmp_path, kind, {1: "tumour"}, BOXES[1:]), reference) == {"tumour": 1}
    assert "1 class(es): spleen" in capsys.readouterr().err


@both_kinds
@pytest.mark.parametrize(
    "description",
    [
        {"labels": {"background": 0, "renal cyst": 1, "tumour": 2, "ignore": 3}},
        {"labels": {"0": "background", "1": "renal cyst", "2": "tumour", "3": "Ignore"}, "modalities": {"0": "CT"}},
    ],
)
def test_predictions_on_ignored_voxels_do_not_count(tmp_path, kind, description):
    predictions = write_results(tmp_path, kind, boxes=[*BOXES, CORNER], class_ids=[1, 2, 2])
    reference = write_reference(tmp_path, values=(1, 2, 3), boxes=[*BOXES, CORNER], **description)
    assert get_class_scores(predictions, reference) == {"renal cyst": 1, "tumour": 1}
    assert get_class_scores(predictions, write_reference(tmp_path, **description))["tumour"] < 1


@pytest.mark.parametrize(
    ("classes", "class_ids", "regions"),
    [
        ({1: "whole", 2: "core"}, [1, 2], {1: [1, 2]}),
        ({5: "whole", 1: "core"}, [5, 1], {5: [5, 1]}),
        ({1: "rim", 2: "core"}, [1, 2], {}),
        ({1: "core", 2: "whole"}, [2, 1], {}),
    ],
)
def test_the_regions_of_the_reference_are_scored(tmp_path, classes, class_ids, regions):
    predictions = write_results(tmp_path, "label maps", classes, class_ids=class_ids, values=regions)
    reference = write_reference(tmp_path, {"whole": [1, 2], "core": [2]}, regions_class_order=[1, 2])
    assert get_class_scores(predictions, reference) == {"whole": 1, "core": 1}


@both_kinds
@pytest.mark.parametrize("labels", [None, {"background": 0, "renal cyst": 1, "tumour": 2}])
@pytest.mark.parametrize("names", [CLASSES.values(), "01"])
def test_classes_from_zero_pair_with_semantic_masks(tmp_path, kind, labels, names):
    predictions = write_results(tmp_path, kind, dict(enumerate(names)))
    assert list(get_class_scores(predictions, write_reference(tmp_path, labels)).values()) == [1, 1]


@both_kinds
def test_a_stored_class_named_background_shifts_nothing(tmp_path, kind):
    class_ids = [1, 2] if kind == "detections" else [0, 1]  # the label maps hold the data set's values 1 and 2
    predictions = write_results(tmp_path, kind, {0: "background"} | CLASSES, class_ids=class_ids)
    assert get_class_scores(predictions, write_reference(tmp_path)) == {"renal cyst": 1, "tumour": 1}


def test_another_tools_classes_from_zero_pair_with_semantic_masks(tmp_path):
    write_plain_prediction(tmp_path / "out", "a", BOXES, [0.9, 0.8], [0, 1])
    assert list(get_class_scores(tmp_path / "out", write_reference(tmp_path)).values()) == [1, 1]


def test_a_class_zero_that_may_be_the_background_is_refused(tmp_path):
    reference = write_reference(tmp_path, {"0": "air", "1": "tumour"}, (1, 1), modalities={"0": "CT"})
    with pytest.raises(nnattn.InputError, match="name label 0 'background'"):
        nnattn.evaluate(write_results(tmp_path, "detections", {1: "tumour"}, class_ids=[1, 1]), reference)


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [
        (",class_id,label", "2,Renal_cyst", "1,tumour"),
        (",category", "renal cyst", "TUMOUR"),
        (",class_id", "1.0", "2"),
        (",label,class_name", "0,renal cyst", "1,tumour"),
    ],
)
def test_a_tables_classes_pair_by_name(tmp_path, columns, first, second):
    table = write_box_table(tmp_path, columns, f"a,{CELLS[0]},{first}", f"a,{CELLS[1]},{second}")
    assert get_class_scores(write_results(tmp_path, "detections"), table) == {"renal cyst": 1, "tumour": 1}


def test_contradictory_classes_are_refused(tmp_path):
    predictions = write_results(tmp_path, "detections")
    with pytest.raises(nnattn.InputError, match=r"has the classes 1 \(stone\)"):
        nnattn.evaluate(predictions, write_box_table(tmp_path, ",class_id,label", f"a,{CELLS[0]},1,stone"))
    table = write_box_table(tmp_path, ",class_id,label", f"a,{CELLS[0]},2,renal cyst")
    write_json(tmp_path / "data/dataset.json", {"labels": CLASSES})
    with pytest.raises(nnattn.InputError, match="class_id 2 with the label 'renal cyst'"):
        nnattn.evaluate(predictions, table)
    content = json.loads((predictions / "a.json").read_text())
    for entry in content["detections"]:
        entry["label"] = CLASSES[3 - entry["class_id"]]
    write_json(predictions / "a.json", content)
    with pytest.raises(nnattn.InputError, match="gives class_id 2 the label 'renal cyst'"):
        nnattn.evaluate(predictions, write_reference(tmp_path))


def test_another_tools_labels_pair_by_name_and_its_bare_ids_by_number(tmp_path):
    write_plain_prediction(tmp_path / "out", "a", BOXES, [0.9, 0.8], [1, 2])
    table = write_box_table(tmp_path, ",label", f"a,{CELLS[0]},cyst", f"a,{CELLS[1]},mass")
    with pytest.raises(nnattn.InputError, match="add a 'class_id' column"):
        nnattn.evaluate(tmp_path / "out", table)
    table = write_box_table(tmp_path, ",label,class_id", f"a,{CELLS[0]},cyst,1", f"a,{CELLS[1]},mass,2")
    assert get_class_scores(tmp_path / "out", table) == {"cyst": 1, "mass": 1}
    content = json.loads((tmp_path / "out/a.json").read_text())
    content["detections"] = [content["detections"][1] | {"class_id": 1, "label": "mass"}]
    write_json(tmp_path / "out/a.json", content)
    assert get_class_scores(tmp_path / "out", table) == {"cyst": 0, "mass": 1}
    assert get_class_scores(tmp_path / "out", write_reference(tmp_path, {"cyst": 1, "mass": 2}))["mass"] == 1


@pytest.mark.parametrize("has_table", [True, False])
def test_voxels_refer_to_the_orientation_of_the_reference(tmp_path, has_table):
    predictions, flipped = write_results(tmp_path, "detections"), box.mirror_boxes(np.array(BOXES), [0], SHAPE)
    path = tmp_path / "data" / ("images" if has_table else "labelsTr") / "a.nii.gz"
    write_image(path, draw_boxes(SHAPE, flipped, [1, 2]), origin=(15, 0, 0), direction=np.diag([-1.0, 1, 1]))
    rows = [",".join(map(str, ["a", *bounds, class_id])) for class_id, bounds in zip(CLASSES, flipped)]
    reference = write_box_table(tmp_path, ",class_id", *rows) if has_table else path.parent
    assert get_class_scores(predictions, reference) == {"renal cyst": 1, "tumour": 1}
    write_image(path, draw_boxes(SHAPE, flipped, [1, 2]), origin=(3, 0, 0))
    with pytest.raises(nnattn.InputError, match="another grid"):
        nnattn.evaluate(predictions, reference)


@pytest.mark.parametrize("has_rule_file", [True, False])
def test_a_label_map_scores_the_same_against_a_flipped_reference(tmp_path, has_rule_file):
    predictions, flipped = write_results(tmp_path, "label maps"), np.flip(draw_boxes(SHAPE, BOXES, [1, 2]), 0)
    if not has_rule_file:
        (predictions / "nnattn_labels.json").unlink()
    write_image(tmp_path / "gt/a.nii.gz", flipped, origin=(15, 0, 0), direction=np.diag([-1.0, 1, 1]))
    assert list(get_class_scores(predictions, tmp_path / "gt").values()) == [1, 1]


def test_a_data_sets_scan_without_a_row_needs_a_prediction(tmp_path):
    predictions, table = (
        write_results(tmp_path, "detections"),
        write_box_table(tmp_path, ",class_id", f"a,{CELLS[0]},1"),
    )
    for case in "ab":
        write_image(tmp_path / f"data/images/{case}.nii.gz", draw_boxes(SHAPE, [], []))
    with pytest.raises(nnattn.InputError, match="no prediction file: b"):
        nnattn.evaluate(predictions, table.parent)
    assert nnattn.evaluate(predictions, table.rename(table.with_name("part.csv")))["cases"] == 1


@given(generate_grids(), st.data())
def test_boxes_move_exactly_onto_a_reoriented_grid(grid, data):
    bounds = data.draw(generate_boxes(grid.shape)).astype(float)
    centres = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1) + 0.5)
    origin, affine = grid.to_standard_array(np.moveaxis(centres, -1, 0))[:, 0, 0, 0], np.eye(4)
    steps = grid.to_standard_points(np.eye(3)) - grid.to_standard_points(np.zeros(3))
    affine[:3, :3], affine[:3, 3] = grid.affine[:3, :3] @ steps, origin
    standard = Grid(tuple(grid.standard_shape.tolist()), affine)
    assert is_same_volume(grid, standard)
    assert transform_boxes(bounds, grid, standard) == pytest.approx(grid.to_standard_boxes(bounds), abs=1e-6)


def test_a_table_of_detections_scores_as_its_directory(tmp_path):
    predictions = write_results(tmp_path, "detections", cases="ab")
    write_results(tmp_path, "detections", boxes=[], class_ids=[], cases="c")
    table = write_box_table(tmp_path, ",label", f"a,{CELLS[0]},renal cyst", f"c,{CELLS[1]},tumour")
    expected = nnattn.evaluate(predictions, table)
    assert nnattn.evaluate(predictions / "detections.csv", table) == expected
    assert nnattn.evaluate(shutil.copy(predictions / "detections.csv", tmp_path), table) == expected
    assert (expected["cases"], expected["objects"]) == (3, 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("label maps", {"convention": "nndetection"}),
        ("label maps", {"settings": {"frame": "LPS"}}),
        ("label maps", {"settings": {"one_box_per_label": True}}),
        ("detections", {"settings": {"frame": "RAS"}}),
    ],
)
def test_an_option_without_effect_is_refused(tmp_path, kind, options):
    with pytest.raises(nnattn.InputError, match=r"^--"):
        nnattn.evaluate(write_results(tmp_path, kind), write_reference(tmp_path), **options)


@both_kinds
def test_intervals_are_over_the_references_patients(tmp_path, kind):
    predictions = write_results(tmp_path, kind, cases="ab")
    reference = write_reference(tmp_path, name="reader_1")
    write_image(reference / "b_seg.nii.gz", draw_boxes(SHAPE, BOXES, [2, 1]))
    assert any(nnattn.evaluate(predictions, reference)["intervals"].values())
    (tmp_path / "data/patients.csv").write_text("case,patient\na,1\nb,1\n")
    assert not any(nnattn.evaluate(predictions, reference)["intervals"].values())


def test_intervals_are_over_the_patients_that_the_scans_directories_name(tmp_path):
    predictions = write_results(tmp_path, "detections", cases="abcd")
    table = write_box_table(tmp_path, ",class_id", *(f"{case},{CELLS[0]},1" for case in "ac"))
    by_case = nnattn.evaluate(predictions, table)["intervals"]
    (patients := tmp_path / "data/patients.csv").write_text("case,patient\na,1\nb,1\nc,2\nd,2\n")
    by_patient = nnattn.evaluate(predictions, table)["intervals"]
    patients.unlink()
    for name in ("patient01/a", "patient01/b", "patient02/c", "patient02/d"):
        write_image(tmp_path / f"data/images/{name}.nii.gz", draw_boxes(SHAPE, [], []))
    assert nnattn.evaluate(predictions, table)["intervals"] == by_patient != by_case
