"""Mirroring respects laterality: an axis is mirrored only if no class depends on its side."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.mirroring import SUPERIOR_AXIS, CaseGeometry, find_sided_axes, find_sided_names
from nnattn_core.plans import Budget
from nnattn_planners.detection import DetectionPlanner
from nnattn_planners.segmentation import plan_unet, plan_unet_from_pretrained
from nnunet_ag.pipeline.preprocessing import PreparedCases, preprocess_cases
from nnunet_ag.pipeline.trainer_adapter import TrainerAdapter
from tests.helpers import draw_boxes, write_image, write_json

BUDGET = Budget(gpu=False, steps=2)
SHAPE = (64, 20, 20)
NAMES = {1: "a", 2: "b"}


def draw_pair(offset=0, values=(1, 2)):
    """Return a mask with two equal cubes, 20 voxels apart along i, centred on j and k."""
    return draw_boxes(SHAPE, [[start + offset, 7, 7, start + offset + 6, 13, 13] for start in (19, 39)], values)


def write_dataset(directory, masks, names=NAMES, offsets=None, flipped_indices=()):
    """Each scan shows a body with both cubes, whichever of them its mask labels."""
    for index, mask in enumerate(masks):
        offset = offsets[index] if offsets else 0
        body = draw_boxes(SHAPE, [[16 + offset, 2, 2, 48 + offset, 18, 18]], [200])
        scan = 50 + body + draw_pair(offset, (40, 40)) + np.random.default_rng(index).normal(0, 5, SHAPE)
        direction = np.diag([-1.0 if index in flipped_indices else 1.0, 1, 1])
        write_image(directory / f"imagesTr/c{index}_0000.nii.gz", scan.astype(np.int16), direction=direction)
        write_image(directory / f"labelsTr/c{index}.nii.gz", mask.astype(np.uint8), direction=direction)
    labels = {"background": 0} | {name: value for value, name in names.items()}
    write_json(directory / "dataset.json", {"channel_names": {"0": "MR"}, "labels": labels})
    return directory


def get_sided_axes(directory, **settings):
    return list(inspect_dataset(directory, DataSettings(**settings)).sided_axes)


def add_stray_voxels(mask):
    mask[60, 3, 3], mask[2, 16, 16] = 1, 2
    return mask


OFFSETS = [-15, 15, -12, 12, 0, 14, -14, 0]
SIDED_DATASETS = {
    "stray voxels in one mask": {"masks": [add_stray_voxels(draw_pair()), *[draw_pair()] * 4]},
    "stray voxels in every mask": {"masks": [add_stray_voxels(draw_pair())] * 5},
    "two objects in a class": {"masks": [draw_pair()] * 2 + [draw_pair(values=(1, 0))] * 3},
    "off-centre scans": {"masks": list(map(draw_pair, OFFSETS)), "offsets": OFFSETS},
    "a flipped header": {"masks": [draw_pair()] * 5, "flipped_indices": [2]},
    "a lone class": {"masks": [draw_pair(values=(1, 0))] * 5, "names": {1: "a"}},
    "a lone class in off-centre scans": {
        "masks": [draw_pair(offset, (1, 0)) for offset in OFFSETS],
        "names": {1: "a"},
        "offsets": OFFSETS,
    },
    "one class in each off-centre scan": {
        "masks": [draw_pair(offset, (1, 0) if index < 4 else (0, 2)) for index, offset in enumerate(OFFSETS)],
        "offsets": OFFSETS,
    },
    "names alone": {"masks": [draw_pair(), draw_pair(values=(2, 1))] * 3, "names": {1: "Kidney_L", 2: "Kidney_R"}},
}


@pytest.mark.parametrize("name", SIDED_DATASETS)
def test_only_the_sided_axis_is_excluded(tmp_path, name):
    assert get_sided_axes(write_dataset(tmp_path, **SIDED_DATASETS[name])) == [2]


@pytest.mark.parametrize("settings", [{"labels": 2}, {"one_box_per_label": True}])
def test_label_settings_do_not_hide_the_side(tmp_path, settings):
    masks = [add_stray_voxels(draw_pair(offset)) for offset in OFFSETS]
    assert get_sided_axes(write_dataset(tmp_path, masks, offsets=OFFSETS), **settings) == [2]


def test_a_case_with_a_flipped_header_is_named(tmp_path, capsys):
    masks = [draw_pair(values=(1, 0)), *[draw_pair()] * 4]
    assert get_sided_axes(write_dataset(tmp_path, masks, {1: "right", 2: "left"}, flipped_indices=[2])) == [2]
    assert "classes of c2 are swapped" in capsys.readouterr().err


def test_classes_that_occur_on_both_sides_keep_all_axes(tmp_path):
    assert get_sided_axes(write_dataset(tmp_path, [draw_pair(), draw_pair(values=(2, 1))] * 3)) == []


def test_a_midline_class_is_mirrored_beside_an_untrained_sided_label(tmp_path):
    mask = draw_pair(values=(2, 0)) + draw_boxes(SHAPE, [[29, 7, 7, 35, 13, 13]], [1])
    assert get_sided_axes(write_dataset(tmp_path, [mask] * 5, {1: "cord", 2: "left gland"}), labels=1) == []


def build_geometries(centres):
    return [
        CaseGeometry(np.full(3, 100.0), box.from_centres(pair, np.full((2, 3), 8.0)), np.array([1, 2]))
        for pair in centres
    ]


@given(st.integers(0, 2**16))
def test_uniformly_placed_classes_keep_all_axes(seed):
    assert not find_sided_axes(build_geometries(np.random.default_rng(seed).uniform(5, 95, (40, 2, 3))), NAMES)


@given(st.integers(0, 2**16), st.integers(0, 2), st.integers(1, 40))
def test_classes_in_opposite_halves_are_sided_despite_one_flip_in_eight(seed, axis, case_count):
    centres = np.random.default_rng(seed).uniform(5, 95, (case_count, 2, 3))
    centres[..., axis] = centres[..., axis] * 0.4 + [0, 60]
    centres[: case_count // 8, :, axis] = 100 - centres[: case_count // 8, :, axis]
    assert axis in find_sided_axes(build_geometries(centres), NAMES)


@pytest.mark.parametrize("name", ["kidney_left", "Right Parotid", "ParotidL", "Lung-R", "Rt eye", "leftkidney", "RUL"])
def test_sided_names_are_recognised(name):
    assert find_sided_names(["tumour", name]) == [name]


@pytest.mark.parametrize("names", [["LV", "RV"], ["OD", "OS"], ["Niere links", "rein droit", "左肾"]])
def test_abbreviated_pairs_and_other_languages_are_recognised(names):
    assert find_sided_names(["tumour", *names]) == names


def test_other_names_state_no_side():
    assert not find_sided_names(["bright", "cleft palate", "upright", "L1", "liver", "rib", "LV", "ER+", "upper lobe"])
    assert find_sided_names(["upper lobe", "supine"], SUPERIOR_AXIS) == ["upper lobe"]


def test_detectors_unets_and_fine_tuning_follow_the_rule(tmp_path):
    symmetric = inspect_dataset(
        write_dataset(tmp_path / "a", [draw_pair(), draw_pair(values=(2, 1))] * 3), DataSettings()
    )
    sided = inspect_dataset(write_dataset(tmp_path / "b", [draw_pair()] * 5), DataSettings())
    assert DetectionPlanner(sided, tmp_path).plan_detector(BUDGET, {}).plan.mirror_axes == [0, 1]
    plan, _ = plan_unet(sided, BUDGET, {}, "unet", None, tmp_path)
    assert plan.mirror_axes == [0, 1]
    assert "not right-left" in plan.reasons["mirror_axes"]

    _, source = plan_unet(symmetric, BUDGET, {}, "unet", None, tmp_path)
    for overrides, expected in [({}, [0, 1]), ({"steps": 0}, [0, 1, 2]), ({"mirror_axes": [1]}, [1])]:
        plan, model = plan_unet_from_pretrained(source, sided, BUDGET, overrides, "unet")
        assert plan.mirror_axes == list(model.mirror_axes) == expected


def test_rotation_in_a_plane_does_not_swap_the_sides(tmp_path):
    sided = inspect_dataset(write_dataset(tmp_path / "data", [draw_pair()] * 2), DataSettings())
    plan, model = plan_unet(sided, BUDGET, {"configuration": "2d", "patch_size": [48, 48]}, "unet", None, tmp_path)
    assert plan.mirror_axes == [0]
    loader = TrainerAdapter(model).build_loader(
        PreparedCases(preprocess_cases(sided.cases, sided.dataset.rule, model, tmp_path))
    )
    assert np.degrees(loader.transforms.transforms[0].rotation) == pytest.approx([-30, 30])


def test_a_reduced_patch_stays_longest_along_the_sided_axis(tmp_path):
    for index in range(2):
        mask = draw_boxes((96, 96, 96), [[10, 40, 40, 26, 56, 56], [70, 40, 40, 86, 56, 56]], [1, 2]).astype(np.uint8)
        write_image(tmp_path / f"data/imagesTr/c{index}_0000.nii.gz", mask + np.uint8(1 + index))
        write_image(tmp_path / f"data/labelsTr/c{index}.nii.gz", mask)
    write_json(tmp_path / "data/dataset.json", {"modality": {"0": "MR"}, "labels": {"1": "a", "2": "b"}})
    plan, _ = plan_unet(inspect_dataset(tmp_path / "data", DataSettings()), BUDGET, {}, "unet", None, tmp_path)
    assert 96 > plan.patch_size[2] > max(plan.patch_size[:2])
