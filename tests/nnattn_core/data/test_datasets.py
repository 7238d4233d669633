import json
import shutil
from pathlib import Path

import cc3d
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnattn
from nnattn_core.data import layouts
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.objects import ObjectRule, iterate_object_masks
from nnattn_core.data.patients import infer_patients
from nnattn_core.data.references import locate_reference
from nnattn_core.data.splits import choose_splits
from tests.helpers import draw_boxes, write_image, write_json

SHAPE = (12, 10, 8)
# The first two touch at a corner only.
BOXES = [[1, 1, 1, 3, 3, 3], [3, 3, 3, 5, 5, 5], [8, 1, 1, 9, 2, 2], [8, 6, 4, 11, 9, 5]]
IMAGE = np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE)


def read_objects(directory, cache=None, **settings):
    objects = inspect_dataset(directory, DataSettings(**settings), cache).cases[0].objects
    return sorted(zip(objects.classes.tolist(), objects.boxes.tolist()))


def write_semantic_dataset(directory, description=None, image="a_0000.nii.gz", mask=None):
    write_image(directory / "imagesTr" / image, IMAGE)
    write_image(directory / "labelsTr/a.nii.gz", draw_boxes(SHAPE, BOXES, [1, 1, 1, 5]) if mask is None else mask)
    labels = {"background": 0, "cyst": 1, "tumour": 5}
    write_json(directory / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels} | (description or {}))
    return directory


def write_instance_dataset(directory, ids, classes):
    write_image(directory / "raw_splitted/imagesTr/a_0000.nii.gz", IMAGE)
    write_image(directory / "raw_splitted/labelsTr/a.nii.gz", draw_boxes(SHAPE, BOXES, ids))
    write_json(directory / "raw_splitted/labelsTr/a.json", {"instances": classes})
    (directory / "dataset.yaml").write_text("modalities: {0: CT}\nlabels: {0: cyst, 1: tumour}\n")
    return directory


@pytest.mark.parametrize("image", ["a_0000.nii.gz", "a.nii", "a.nrrd", "a_0000.mhd"])
def test_semantic_labels_become_26_connected_components(tmp_path, image):
    write_semantic_dataset(tmp_path, image=image)
    (tmp_path / "imagesTr/._a.nii.gz").write_text("junk")
    assert read_objects(tmp_path) == [(1, [1, 1, 1, 5, 5, 5]), (1, BOXES[2]), (5, BOXES[3])]


@given(st.integers(0, 2**32), st.sampled_from("CF"))
def test_objects_have_the_component_order_of_the_uncropped_mask(seed, order):
    """`data_digest` depends on that order, although each label is searched only inside its bounding box."""
    random, mask = np.random.default_rng(seed), np.zeros((11, 12, 13), np.uint8, order)
    region = tuple(
        slice(start, start + size) for start, size in zip(random.integers(0, 4, 3), random.permutation([1, 8, 9]))
    )
    mask[region] = random.random(mask[region].shape) < 0.2
    actual = np.zeros(mask.shape, int)
    for number, (_, part) in enumerate(iterate_object_masks(mask, Path("absent.nii.gz"), ObjectRule({1: "a"})), 1):
        actual[part.region][part.values] = number
    assert np.array_equal(actual, cc3d.connected_components(mask, connectivity=26))


def test_settings_choose_labels_and_one_box_for_each(tmp_path):
    write_semantic_dataset(tmp_path)
    assert read_objects(tmp_path, labels="tumour") == read_objects(tmp_path, labels=[5]) == [(5, BOXES[3])]
    assert read_objects(tmp_path, one_box_per_label=True) == [(1, [1, 1, 1, 9, 5, 5]), (5, BOXES[3])]


def test_regions_join_their_labels(tmp_path):
    write_semantic_dataset(
        tmp_path, {"labels": {"background": 0, "all": [1, 5], "core": 5}, "regions_class_order": [1, 5]}
    )
    assert read_objects(tmp_path, one_box_per_label=True) == [(1, [1, 1, 1, 11, 9, 5]), (5, BOXES[3])]


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [7, 300, 2, 2_000_000_000]])
def test_touching_instances_stay_apart_and_class_zero_counts(tmp_path, ids):
    write_instance_dataset(tmp_path, ids, dict(zip(ids, [0, 0, 0.0, 1])))
    assert read_objects(tmp_path) == list(zip([0, 0, 0, 1], BOXES))


def test_a_4d_scan_is_split_into_channels(tmp_path):
    write_semantic_dataset(tmp_path, {"channel_names": {"0": "T1", "1": "T2"}}, image="a.nii.gz")
    affine = np.diag([-1, -1, 1, 1])
    nibabel.save(nibabel.Nifti2Image(np.stack([IMAGE, -IMAGE], -1), affine), tmp_path / "imagesTr/a.nii.gz")
    assert inspect_dataset(tmp_path, DataSettings()).cases[0].channels == 2


def test_ids_that_end_in_digits_are_not_truncated(dataset):
    for directory in ("imagesTr", "labelsTr"):
        (dataset / directory / "case_00.nii.gz").rename(dataset / directory / "1.2.é x_0001.nii.gz")
    assert inspect_dataset(dataset, DataSettings()).cases[0].id == "1.2.é x_0001"


def test_labels_stored_as_floats_are_rounded(tmp_path):
    assert read_objects(write_semantic_dataset(tmp_path, mask=draw_boxes(SHAPE, BOXES[:1], [1]) * 0.9999)) == [
        (1, BOXES[0])
    ]


def test_the_cache_notices_a_changed_label(tmp_path):
    data, cache = write_semantic_dataset(tmp_path / "data"), tmp_path / "cache"
    assert read_objects(data, cache) == read_objects(data, cache) == read_objects(data)
    write_image(data / "labelsTr/a.nii.gz", draw_boxes(SHAPE, BOXES[:1], [5]))
    assert read_objects(data, cache) == [(5, BOXES[0])]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-200])


def write_oversized_header(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    path.unlink()
    path.with_suffix("").write_bytes(header.binaryblock + bytes(100))


MASK, SCAN = "labelsTr/a.nii.gz", "imagesTr/a_0000.nii.gz"
FAULTS = {
    "0/255": lambda d: write_image(d / MASK, draw_boxes(SHAPE, BOXES[:1], [255])),
    "fractions": lambda d: write_image(d / MASK, draw_boxes(SHAPE, BOXES[:1], [1]) / 2),
    "another grid": lambda d: write_image(d / MASK, draw_boxes(SHAPE, BOXES[:1], [1]), origin=(0, 0, 1)),
    "no object": lambda d: write_image(d / MASK, np.zeros(SHAPE, np.uint8)),
    "NaN": lambda d: write_image(d / SCAN, np.full(SHAPE, np.nan, np.float32)),
    "cannot be read as an image": lambda d: truncate_file(d / SCAN),
    "outside the limit": lambda d: write_oversized_header(d / SCAN),
    "expected 1 channel.*found 2": lambda d: write_image(d / "imagesTr/a_0001.nii.gz", IMAGE),
    "shares its case id": lambda d: write_image(d / "imagesTr/a.nrrd", IMAGE),
    "has no label": lambda d: write_image(d / "imagesTr/b_0000.nii.gz", IMAGE),
    "has no scan": lambda d: (d / SCAN).unlink(),
    "not valid JSON": lambda d: (d / "dataset.json").write_text("{,}"),
    "has no name for channel 0": lambda d: write_semantic_dataset(d, {"channel_names": {"0": None}}),
    "to an integer in.*'cyst': 'NA'": lambda d: write_semantic_dataset(d, {"labels": {"cyst": "NA"}}),
    "is missing": lambda d: (d / "dataset.json").unlink(),
    "no supported data set layout": lambda d: shutil.rmtree(d / "labelsTr"),
    "too few for 5 folds": lambda d: None,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_with_file_cause_and_remedy(tmp_path, message):
    FAULTS[message](write_semantic_dataset(tmp_path))
    with pytest.raises(nnattn.InputError, match=message) as caught:
        nnattn.check(tmp_path)
    assert all(str(tmp_path) in problem.where and problem.remedy for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("classes", "message"),
    [({1: 0, 2: 0, 3: 0}, "contains instance 4"), (dict.fromkeys(range(1, 6), 0), "lists instance 5")],
)
def test_mask_and_json_must_list_the_same_instances(tmp_path, classes, message):
    with pytest.raises(nnattn.InputError, match=message):
        read_objects(write_instance_dataset(tmp_path, [1, 2, 3, 4], classes))


def test_all_problems_come_in_one_pass(dataset):
    truncate_file(dataset / "imagesTr/case_00.nii.gz")
    (dataset / "labelsTr/case_01.nii.gz").unlink()
    write_image(dataset / "labelsTr/case_02.nii.gz", IMAGE)
    with pytest.raises(nnattn.InputError) as caught:
        nnattn.check(dataset)
    assert len(caught.value.problems) == 3


def test_folds_keep_a_patient_together(dataset):
    ids = [f"p{patient}_t{visit}" for patient in range(7) for visit in range(3)]
    patients = infer_patients(dataset, ids, r"(p\d+)_").get_patient_by_case()
    (dataset / "patients.csv").write_text("Case;Patient\n" + "".join(f"{i};{i[:2]}\n" for i in ids))
    assert infer_patients(dataset, ids).get_patient_by_case() == patients
    splits = choose_splits(dataset, patients, None)
    assert sorted(case for split in splits for case in split["val"]) == ids
    assert not any({c[:2] for c in split["train"]} & {c[:2] for c in split["val"]} for split in splits)


def test_a_splits_file_is_used_and_validated(dataset):
    (dataset / "splits_final.json").write_text(json.dumps([{"train": ["case_00"], "val": ["case_01", "case_02"]}]))
    assert nnattn.check(dataset)["validation_cases"] == [2]
    with pytest.raises(nnattn.InputError, match="on both sides"):
        nnattn.check(dataset, settings={"patient_pattern": "case"})


def test_a_layout_is_added_by_one_entry(tmp_path, monkeypatch):
    def find_labels(path):
        return path / "drawn" if (path / "drawn").is_dir() else None

    def find_cases(root, labels, query, problems):
        masks = {mask.stem: mask for mask in labels.iterdir()}
        scans = {case: [root / "acquired" / mask.name] for case, mask in masks.items()}
        return layouts.CaseFiles("custom", scans, masks, [labels, root / "acquired"], ["CT"])

    write_image(tmp_path / "acquired/a.nii", IMAGE)
    mask_path = write_image(tmp_path / "drawn/a.nii", draw_boxes(SHAPE, BOXES[:1], [1]))
    monkeypatch.setattr(layouts, "LAYOUTS", [*layouts.LAYOUTS, layouts.Layout("drawn", find_labels, find_cases)])
    assert read_objects(tmp_path) == [(1, BOXES[0])]
    assert locate_reference(tmp_path, ["a"]).masks == {"a": mask_path}
