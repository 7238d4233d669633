"""Validation of single cases: mismatched grids, segment names, outliers and corrupt cache entries."""

import json
import os

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import nnattn
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.images import read_mask, read_scan
from nnattn_core.plans import Budget
from nnattn_planners.detection import DetectionPlanner
from nnattn_planners.fingerprint import load_fingerprint
from nnattn_planners.segmentation import plan_unet
from nndet_detr.pipeline import preprocessing
from nnunet_ag.pipeline import preprocessing as preparation
from nnunet_ag.pipeline.trainer_adapter import BatchDataset, TrainerAdapter
from tests.helpers import draw_boxes, write_image, write_json

SHAPE = (20, 18, 16)
MASK = draw_boxes(SHAPE, [[2, 4, 6, 8, 10, 12], [14, 2, 2, 16, 4, 4]], [1, 2]).astype(np.uint8)
GRID = Grid(SHAPE, np.eye(4))
BUDGET = Budget(gpu=False, steps=2)


def build_ct(index, padding_value=-1000):
    scan = 30 + 70.0 * MASK + np.random.default_rng(index).normal(0, 8, SHAPE)
    scan[:1], scan[18:, 12:] = -1000, padding_value
    return scan.astype(np.int16)


def write_case(directory, index, scan=None, mask=MASK, spacing=(1, 1, 1)):
    write_image(directory / f"imagesTr/c{index}_0000.nii.gz", build_ct(index) if scan is None else scan, spacing)
    write_image(directory / f"labelsTr/c{index}.nii.gz", mask, spacing)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr("nnattn_planners.fingerprint.CT_SAMPLE_COUNT", 6000)  # 100 million draws take seconds
    for index in range(6):
        write_case(tmp_path / "data", index)
    labels = {"background": 0, "liver": 1, "cyst": 2}
    return write_json(tmp_path / "data/dataset.json", {"channel_names": {"0": "CT"}, "labels": labels}).parent


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_a_label_in_any_axis_order_is_reordered_exactly(tmp_path_factory, order, signs):
    path = tmp_path_factory.getbasetemp() / "reordered.nii"
    image = nibabel.Nifti1Image(MASK, np.diag([-1.0, -1, 1, 1]))
    nibabel.save(image.as_reoriented(np.column_stack([order, signs])), path)
    assert np.array_equal(read_mask(path, GRID)[0], MASK)


def test_cropped_and_finer_labels_are_resampled_and_keep_small_objects(tmp_path):
    notes = []
    cropped = write_image(tmp_path / "cropped.nrrd", MASK[2:16, 2:10, 2:12], origin=(2, 2, 2))
    assert np.array_equal(read_mask(cropped, GRID, notes.append)[0], MASK)
    assert "resampled" in notes[0]
    fine, expected = np.kron(MASK, np.ones((3, 3, 3), np.uint8)), MASK.copy()
    fine[54, 45, 42] = expected[18, 15, 14] = 1
    path = write_image(tmp_path / "fine.nii", fine, [1 / 3] * 3, [-1 / 3] * 3)
    assert np.array_equal(read_mask(path, GRID)[0], expected)


@pytest.mark.parametrize(
    ("mask", "origin", "cause"),
    [(MASK, (0, 0, 2), "same shape"), (MASK[1:], (17, 0, 0), "covers only"), (MASK[1:], (7, 0, 0), "lie outside")],
)
def test_a_shifted_label_is_refused_with_both_grids(tmp_path, mask, origin, cause):
    with pytest.raises(InputError, match=rf"{cause}.*\n.*this: shape.*\n.*scan: shape"):
        read_mask(write_image(tmp_path / "a.nii", mask, origin=origin), GRID)


def test_a_coarser_channel_is_interpolated_in_world_coordinates(tmp_path):
    ramp = np.tensordot([1.0, 2, 3], np.indices((12, 11, 10)) * 2 - 2, 1)
    paths = [write_image(tmp_path / "a_0000.nii", MASK), write_image(tmp_path / "a_0001.nii", ramp, [2] * 3, [-2] * 3)]
    assert read_scan(paths)[0][1] == pytest.approx(np.tensordot([1, 2, 3], np.indices(SHAPE), 1))
    write_image(paths[1], ramp[:2, :2, :2], [2] * 3)
    with pytest.raises(InputError, match="covers only"):
        read_scan(paths)


def test_a_run_trains_and_scores_with_labels_on_other_grids(directory, tmp_path):
    for index in range(6):
        write_image(directory / f"labelsTr/c{index}.nii.gz", MASK[:, :0:-1], (1, 1, 1), (0, 17, 0), np.diag([1, -1, 1]))
    assert inspect_dataset(directory, DataSettings()).cases[0].objects.boxes[0].tolist() == [2, 4, 6, 8, 10, 12]
    nnattn.train(directory, model="unet", out=tmp_path / "run", folds=0, steps=1, settings={"mirror_axes": []})
    assert len(json.loads((tmp_path / "run/fold_0/case_scores.json").read_text())) == 2


def test_slicer_segments_that_contradict_the_declared_values_are_read_by_name(directory):
    def write_segmentation(*names):
        image = sitk.GetImageFromArray(MASK.T)
        for index, name in enumerate(names):
            image.SetMetaData(f"Segment{index}_Name", name)
            image.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
        sitk.WriteImage(image, directory / "labelsTr/c3.nrrd")

    (directory / "labelsTr/c3.nii.gz").unlink()
    write_segmentation("Liver", "Segment_2")
    assert nnattn.check(directory)["cases"] == 6
    write_segmentation("Cyst", "Liver")
    cases = inspect_dataset(directory, DataSettings()).cases
    assert cases[3].objects.boxes[0].tolist() == cases[0].objects.boxes[0].tolist()
    assert (cases[3].objects.classes.tolist(), cases[0].objects.classes.tolist()) == ([2, 1], [1, 2])
    with pytest.raises(InputError, match=r"c0\.nii\.gz: has no names of structures"):
        nnattn.check(directory, settings={"structures": "cyst"})


@pytest.mark.parametrize("scale", [1e-3, 0.1, 1e3])
def test_cases_in_another_unit_are_refused(directory, scale):
    for index in (1, 4):
        write_case(directory, index, spacing=[scale] * 3)
    with pytest.raises(InputError, match=r"(?s)c1_0000.*spacing.*c4_0000") as caught:
        nnattn.check(directory)
    assert len(caught.value.problems) == 2


def test_outliers_are_named_and_do_not_enter_the_plan(directory, tmp_path, capsys):
    expected = inspect_dataset(directory, DataSettings())
    assert not expected.outliers
    write_case(directory, 6, build_ct(6) * np.float32(1000))
    write_case(directory, 7, build_ct(7) + 1024)
    write_case(directory, 8, spacing=(0.25, 0.25, 0.25))
    actual = inspect_dataset(directory, DataSettings())
    assert list(actual.outliers) == ["c6", "c7", "c8"]
    assert capsys.readouterr().err.count("is unlike the other scans") == 3
    assert actual.ranges == expected.ranges
    plans = [DetectionPlanner(metadata, tmp_path).plan_detector(BUDGET, {}) for metadata in (actual, expected)]
    assert (plans[0].plan, plans[0].channels) == (plans[1].plan, plans[1].channels)


def test_ct_padding_is_no_deviation_but_other_units_are(directory):
    unpadded = inspect_dataset(directory, DataSettings()).ranges
    for index in range(6):
        write_case(directory, index, build_ct(index, -3024 if index else -1000))
    assert not inspect_dataset(directory, DataSettings()).outliers
    write_case(directory, 0, build_ct(0, -3024))
    for ranges in (unpadded, inspect_dataset(directory, DataSettings()).ranges):
        for padding_value in (-1000, -2000, -3024, -32768):
            assert not ranges.describe_deviations(build_ct(9, padding_value)[None], GRID)
        assert ranges.describe_deviations(build_ct(9)[None] * 30.0, GRID)
    assert unpadded.model_copy(update={"ct_channels": []}).describe_deviations(build_ct(9, -3024)[None], GRID)


def test_corrupt_cache_entries_are_computed_again(directory, tmp_path):
    cache = tmp_path / "cache"

    def fill_cache():
        metadata = inspect_dataset(directory, DataSettings(), cache)
        load_fingerprint(metadata, cache)
        preprocessing.prepare_cases(metadata, DetectionPlanner(metadata, cache).plan_channels(), [1, 1, 1], cache)
        _, model = plan_unet(metadata, BUDGET, {}, "unet", None, cache)
        preparation.preprocess_cases(metadata.cases, metadata.dataset.rule, model, cache)
        return {path: path.read_bytes() for path in cache.rglob("*.b2nd")}

    expected = fill_cache()
    for pattern in ("*.npz", "*.b2nd", "*.json"):
        for path in cache.rglob(pattern):
            os.truncate(path, path.stat().st_size // 2)
        assert fill_cache() == expected
    for path, content in expected.items():
        path.write_bytes(content[:300] + bytes(byte ^ 1 for byte in content[300:310]) + content[310:])
    assert fill_cache() == expected


@pytest.mark.parametrize(
    ("shape", "configuration"), [((1, 32, 32), "2d"), ((32, 1, 32), "2d"), ((2, 32, 32), "3d_fullres")]
)
def test_thin_scans_along_any_axis_give_batches(directory, tmp_path, shape, configuration):
    mask = draw_boxes(shape, [[*np.array(shape) // 4, *np.array(shape) // 2 + 1]], [1]).astype(np.uint8)
    for index in range(6):
        write_case(directory, index, mask * 50 + np.int16(index + 1), mask, (1.4, 1.4, 1))
    metadata = inspect_dataset(directory, DataSettings())
    plan, model = plan_unet(metadata, BUDGET, {}, "unet", None, tmp_path)
    assert plan.configuration == configuration
    cases = preparation.PreparedCases(
        preparation.preprocess_cases(metadata.cases, metadata.dataset.rule, model, tmp_path)
    )
    batches = BatchDataset(TrainerAdapter(model).build_loader(cases), [0])
    assert {batches[step][0].shape[2:] for step in range(8)} == {tuple(plan.patch_size)}
