"""Every file, row, column and setting of a 3D data set, and every input of `predict`, is used, reported or refused."""

import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import nnattn
from nnattn_core.data.descriptions import read_declared_rule, require_writable_regions
from nnattn_core.data.layouts import DataSettings, read_dataset
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.prediction_inputs import find_prediction_scans
from nnattn_core.errors import Problems
from nnattn_core.io.unused import collect_unused
from tests.helpers import TESTS_DIRECTORY, TINY, draw_boxes, write_image, write_json
from tests.nnattn_core.io.test_inputs import write_dicom

SHAPE = (12, 10, 8)
SCAN = np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE)
MASK = draw_boxes(SHAPE, [[1, 1, 1, 4, 4, 4]], [1])
VOXELS = "case,i_min,j_min,k_min,i_max,j_max,k_max"
BOX, OTHER_BOX = "1,1,1,4,4,4", "5,5,5,7,7,7"
COMPOSED, DECOMPOSED = "\N{LATIN SMALL LETTER E WITH ACUTE}", "e\N{COMBINING ACUTE ACCENT}"


def write_scans(directory, *names):
    for name in names:
        write_image(directory / name, SCAN)
    return directory


def write_mask_dataset(root, scans=("a_0000.nii.gz",), masks=("a.nii.gz",), **description):
    write_scans(root / "imagesTr", *scans)
    for name in masks:
        write_image(root / "labelsTr" / name, MASK)
    write_json(root / "dataset.json", {"channel_names": {"0": "MR"}, "labels": {"lesion": 1}} | description)
    return root


def write_table_dataset(root, text, scans=("images/a.nii.gz", "images/b.nii.gz")):
    (write_scans(root, *scans) / "boxes.csv").write_text(text)
    return root


def load_dataset(root, **settings):
    problems = Problems()
    with collect_unused() as messages:
        dataset = read_dataset(root, DataSettings(**settings), problems)
    problems.raise_any()
    return dataset, "\n".join(messages)


def get_case_ids(root):
    return [case.id for case in load_dataset(root)[0].cases]


@pytest.mark.parametrize(
    ("columns", "first", "second", "expected"),
    [
        ("category", "mass", "cyst", {1: "cyst", 2: "mass"}),
        ("Class Name", "mass", "cyst", {1: "cyst", 2: "mass"}),
        ("category_id,category_name", "4,mass", "0,cyst", {0: "cyst", 4: "mass"}),
        ("label,class", "4,mass", "2,cyst", {2: "cyst", 4: "mass"}),
        ("label", "Solid mass", "solid_mass", {1: "Solid mass"}),
        ("label", "3", "3.0", {3: "3"}),
    ],
)
def test_class_columns_are_recognised(tmp_path, columns, first, second, expected):
    dataset, messages = load_dataset(
        write_table_dataset(tmp_path, f"{VOXELS},{columns}\na,{BOX},{first}\nb,{BOX},{second}")
    )
    assert (dataset.rule.classes, messages) == (expected, "")
    assert dataset.cases[0].label[0].class_id == max(expected)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (f"{VOXELS},class_id,label\na,{BOX},1,mass\nb,{BOX},1,cyst", {}, "line 3: gives class_id 1 the labels"),
        (f"{VOXELS},class_id,label\na,{BOX},1,mass\nb,{BOX},2,Mass", {}, "the class_ids 1 and 2"),
        (f"{VOXELS},category,class_name\na,{BOX},solid,mass", {}, "several columns that could be the class"),
        (f"{VOXELS},class_id\na,{BOX},1.5", {}, "non-negative integer"),
        (f"{VOXELS},frame\na,{BOX},LPS", {}, "line 2: has the frame LPS"),
        (f"{VOXELS}\na,{BOX}", {"frame": "ras"}, "--set frame=RAS: has the frame RAS"),
        ("seriesuid,coordX,coordY,coordZ,diameter_mm,frame\na,3,3,3,2,voxel", {}, "are in millimetres"),
    ],
)
def test_a_contradictory_table_is_refused(tmp_path, text, settings, message):
    with pytest.raises(nnattn.InputError, match=message):
        load_dataset(write_table_dataset(tmp_path, text), **settings)


def test_repeated_rows_count_once_and_other_columns_are_reported(tmp_path):
    text = f"{VOXELS},kind,PatientID\na,{BOX},x,1\na,{OTHER_BOX},y,1\nimages/a.nii.gz,1.0,1,1,4,4,4,x,1\nb,{BOX},x,2"
    dataset, messages = load_dataset(write_table_dataset(tmp_path, text))
    assert [len(case.label) for case in dataset.cases] == [2, 1]
    assert "1 row(s): line 4" in messages
    assert "1 column(s): kind (all boxes are of one class" in messages


def test_nested_scans_are_cases_and_masks_are_not(tmp_path):
    scans = ["a.nii.gz", "healthy/h.nii.gz", "p1/ct.nii", "p2/ct.mhd", "test/t.nii", "a_followup.nii"]
    write_table_dataset(tmp_path, f"{VOXELS}\na,{BOX}\np2/ct.mhd,{BOX}", [f"images/{name}" for name in scans])
    for name in ("a_mask.nii.gz", "a_liver.nii.gz", "masks/h.nii.gz"):
        write_image(tmp_path / "images" / name, MASK)
    nibabel.save(nibabel.MGHImage(SCAN, np.eye(4)), tmp_path / "images/m.mgz")
    dataset, messages = load_dataset(tmp_path)
    counts = {case.id: len(case.label) for case in dataset.cases}
    assert counts == {"a": 1, "a_followup": 0, "h": 0, "m": 0, "p1_ct": 0, "p2_ct": 1}
    assert "4 file(s): images/a_liver.nii.gz, images/a_mask.nii.gz, images/masks/, images/test/" in messages


def test_a_directory_beside_the_table_is_used_if_a_row_names_its_scan(tmp_path):
    dataset, messages = load_dataset(
        write_table_dataset(tmp_path, f"{VOXELS}\nct/a.nii,{BOX}", ["ct/a.nii", "old/b.nii"])
    )
    assert [case.id for case in dataset.cases] == ["a"]
    assert "1 file(s): old/" in messages


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (f"sick/a.nii,{BOX}", "the only scan of that name is"),
        (f"p1/b.nii,{BOX}\np2/b.nii,{BOX}", "only one case 'b'"),
    ],
)
def test_a_missing_scan_is_not_replaced_by_one_of_the_same_name(tmp_path, rows, message):
    with pytest.raises(nnattn.InputError, match=message):
        load_dataset(write_table_dataset(tmp_path, f"{VOXELS}\n{rows}", ["images/healthy/a.nii", "images/b.nii"]))


def test_a_scan_in_an_unsupported_format_is_refused(tmp_path):
    np.save(write_table_dataset(tmp_path, f"{VOXELS}\na,{BOX}") / "images/c.npy", SCAN)
    with pytest.raises(nnattn.InputError, match=r"not supported: c\.npy"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_nnunets_2d_formats_are_refused_by_name(tmp_path, extension):
    write_json(tmp_path / "dataset.json", {"channel_names": {"0": "MR"}, "labels": {"lesion": 1}})
    for path in (tmp_path / f"imagesTr/a_0000.{extension}", tmp_path / f"labelsTr/a.{extension}"):
        path.parent.mkdir()
        Image.new("L", (8, 8)).save(path)
    with pytest.raises(nnattn.InputError, match=f"{extension.upper()} is not supported"):
        nnattn.check(tmp_path)


@pytest.mark.parametrize(
    "listed",
    [
        {"training": [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in "ab"]},
        {"dataset": {"a": {}, "b": {}}},
    ],
)
def test_a_listed_case_that_is_missing_is_refused(tmp_path, listed):
    with pytest.raises(nnattn.InputError, match="lists 2 cases, of which 1 have no scan"):
        load_dataset(write_mask_dataset(tmp_path, **listed))
    assert get_case_ids(write_mask_dataset(tmp_path, ["b.nii.gz"], ["b.nii.gz"], **listed)) == ["a", "b"]


def test_files_keys_and_settings_without_effect_are_reported(tmp_path):
    write_scans(write_mask_dataset(tmp_path, numTraining=7) / "imagesTs", "t.nii.gz")
    write_json(tmp_path / "labelsTr/a.json", {"Manual": True, "SpatialReference": "orig"})
    messages = load_dataset(tmp_path, frame="LPS")[1]
    assert all(text in messages for text in ("imagesTs/, labelsTr/a.json", "numTraining=7", "setting(s): frame"))
    assert inspect_dataset(tmp_path, DataSettings()).cases[0].objects.classes.tolist() == [1]
    write_json(tmp_path / "labelsTr/a.json", {"1": 1})
    with pytest.raises(nnattn.InputError, match="each instance id to an integer"):
        inspect_dataset(tmp_path, DataSettings())


@pytest.mark.parametrize(
    ("scan", "mask", "case_id"),
    [
        ("c0_0000.nrrd", "c0.seg.nrrd", "c0"),
        ("c0.nrrd", "c0-label.nrrd", "c0"),
        ("c_0007.nii", "c_0007_seg.nii", "c_0007"),
        ("c0_0001.nii", "c0.nii", "c0"),
        (f"{DECOMPOSED}_0000.nii", f"{COMPOSED}.nii", DECOMPOSED),
    ],
)
def test_a_label_matches_its_scan(tmp_path, scan, mask, case_id):
    assert get_case_ids(write_mask_dataset(tmp_path, [scan], [mask])) == [case_id]


def test_two_candidate_labels_and_mixed_channels_are_refused(tmp_path):
    with pytest.raises(nnattn.InputError, match="has no label"):
        load_dataset(write_mask_dataset(tmp_path / "labels", masks=["a_seg.nii", "a_mask.nii"]))
    scans = ["a_0000.nii", "b_0000.nii", "c_0001.nii"]
    with pytest.raises(nnattn.InputError, match="is channel _0001, but the other cases have channel _0000"):
        load_dataset(write_mask_dataset(tmp_path / "channels", scans, ["a.nii", "b.nii", "c.nii"]))


def test_background_and_ignore_are_no_classes_in_any_layout(tmp_path):
    write_mask_dataset(tmp_path, modalities={"0": "CT"}, labels={"0": "Background", "1": "lesion", "2": "ignore"})
    assert (read_declared_rule(tmp_path).classes, read_declared_rule(tmp_path).ignore) == ({1: "lesion"}, 2)
    with pytest.raises(nnattn.InputError, match="give the background 0"):
        load_dataset(write_mask_dataset(tmp_path, labels={"lesion": 0, "background": 1}))


def test_a_region_order_that_cannot_be_written_is_refused(tmp_path):
    labels = {"background": 0, "whole": [1, 2], "core": 1}
    with pytest.raises(nnattn.InputError, match=r'write "regions_class_order": \[2, 1\]'):
        load_dataset(write_mask_dataset(tmp_path, labels=labels, regions_class_order=[1, 2]))
    labels = {"organ": [1, 2, 3], "masses": [2, 3], "tumour": 2}
    require_writable_regions(
        tmp_path, load_dataset(write_mask_dataset(tmp_path, labels=labels, regions_class_order=[1, 3, 2]))[0].rule
    )
    rule = load_dataset(write_mask_dataset(tmp_path, labels={"a": [1, 2], "b": [2, 3]}, regions_class_order=[1, 3]))[
        0
    ].rule
    with pytest.raises(nnattn.InputError, match="no regions_class_order can write"):
        require_writable_regions(tmp_path, rule)


@pytest.mark.parametrize(
    ("names", "arguments", "expected"),
    [
        (["scan_0000", "scan_0001", "scan_0002"], (1, False), {"scan_0000": 1, "scan_0001": 1, "scan_0002": 1}),
        (["scan_0000", "scan_0001"], (2, False), {"scan": 2}),
        (["a_0000", "a_0001", "b_0000"], (1, False), {"a": 2, "b": 1}),
        (["a_0001", "b_0001"], (1, False, "0001"), {"a": 1, "b": 1}),
        (["a_0001", "b_0001"], (1, False), {"a_0001": 1, "b_0001": 1}),
        (["a", "a_mask", "b_seg", "labelsTr/a", "new/c"], (1, False), {"a": 1, "b_seg": 1, "c": 1}),
        (["p1/ct_0000", "p1/ct_0001", "p2/ct_0000", "p2/ct_0001"], (2, False), {"p1_ct": 2, "p2_ct": 2}),
    ],
)
def test_the_inputs_of_predict_become_cases(tmp_path, names, arguments, expected):
    scans = find_prediction_scans([write_scans(tmp_path, *(f"{name}.nii" for name in names))], *arguments)
    assert {case_id: len(paths) for case_id, paths in scans.items()} == expected


def test_predict_finds_nested_series_and_reports_the_rest(tmp_path):
    for name in ("p1", "p2/CT"):
        write_dicom(tmp_path / name, sitk.GetImageFromArray(SCAN[:2]))
    (tmp_path / "p3.mnc").touch()
    (tmp_path / "p2/loop").symlink_to(tmp_path)
    with collect_unused() as messages:
        scans = find_prediction_scans([tmp_path], 1, False)
    directories = {case_id: series.directory for case_id, (series,) in scans.items()}
    assert directories == {"p1": tmp_path / "p1", "p2_CT": tmp_path / "p2/CT"}
    assert messages == [f"{tmp_path}: 4 file(s): p1/README.txt, p2/CT/README.txt, p2/loop/, p3.mnc"]


def test_train_predict_and_evaluate_agree_on_ids_with_a_lone_channel_0001(tmp_path):
    data = write_mask_dataset(tmp_path / "data", ["a_0001.nii"], ["a.nii"], channel_names={"1": "T2"})
    nnattn.train(data, out=tmp_path / "run", folds="all", steps=1, settings=TINY)
    written = nnattn.predict(tmp_path / "run", data / "imagesTr", out=(out := tmp_path / "out"), tta=False)
    assert [path.stem for path in written] == list(nnattn.evaluate(out, data)["scan_scores"]) == ["a"]


def test_series_may_be_channels(tmp_path):
    series = [write_dicom(tmp_path / f"p/ct_000{index}", sitk.GetImageFromArray(SCAN[:2])) for index in range(2)]
    assert [channel.directory for channel in find_prediction_scans([tmp_path], 2, False)["p_ct"]] == series


def test_a_name_that_is_not_utf8_gives_a_valid_id(tmp_path):
    write_mask_dataset(tmp_path)
    for path in list(tmp_path.glob("*Tr/*")):
        shutil.move(path, Path(path.parent, os.fsdecode(b"caf\xe9") + path.name[1:]))
    assert get_case_ids(tmp_path) == list(find_prediction_scans([tmp_path / "imagesTr"], 1, False)) == ["caf%E9"]


def test_label_maps_that_predict_wrote_among_the_scans_are_not_cases(tmp_path):
    run = TESTS_DIRECTORY / "stored_runs/format_1/unet"
    nnattn.predict(run, write_mask_dataset(tmp_path) / "imagesTr", out=tmp_path / "imagesTr/results", tta=False)
    assert get_case_ids(tmp_path) == ["a"]
