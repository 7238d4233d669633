"""Volumes, diameters and label images of instance masks."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from nnattn_core import measurements
from nnattn_core.boxes import Detections
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import read_prediction, write_detection_table, write_prediction
from nnattn_core.io.images import read_mask
from nnattn_core.io.mask_archives import read_mask_archive, write_mask_archive
from nnattn_core.io.tables import read_table
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.measurements import compute_axial_diameter_mm, compute_volume_ml
from nnattn_core.thresholds import Thresholds

GRID = Grid((12, 10, 8), np.diag([0.5, 0.8, 2.5, 1]))  # a voxel has 0.001 ml
SEEDS = st.integers(0, 2**16)


def build_masked_detections(boxes, classes, scores):
    boxes = np.array(boxes, int).reshape(-1, 6)
    masks = to_object_array([Mask(row[:3], np.ones(row[3:] - row[:3], bool)) for row in boxes])
    return Detections(boxes.astype(float), np.array(classes, int), np.array(scores, float), masks)


def write_and_read(directory, detections, rule, by_class):
    write_prediction(directory, "a", detections, GRID, rule, Thresholds(by_class, "Given."))
    labels, grid = read_mask(directory / "masks/a.nii.gz")
    assert grid.is_close(GRID)
    return json.loads((directory / "a.json").read_text())["detections"], labels


@given(SEEDS, st.permutations(range(3)), st.sampled_from([1, 2**22]))
def test_the_diameter_is_the_longest_chord_of_an_axial_slice_in_any_orientation(seed, axes, chunk_size):
    random = np.random.default_rng(seed)
    values, affine = random.random(random.integers(1, 7, 3)) < random.random(), np.eye(4)
    affine[:3, :3] = np.eye(3)[:, axes] * random.uniform(0.3, 3, 3) * random.choice([-1, 1], 3)
    centres = np.argwhere(values) @ affine[:3, :3].T
    steps = affine[:3, :3].T[affine[2, :3] == 0] / 2
    outlines = ((centres[centres[:, 2] == z, None] + [*steps, *-steps]).reshape(-1, 3) for z in set(centres[:, 2]))
    expected = max((pdist(points).max() for points in outlines), default=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measurements, "MAX_CHUNK_ELEMENTS", chunk_size)
        assert compute_axial_diameter_mm(values, Grid(values.shape, affine)) == pytest.approx(expected)


def test_a_column_has_the_diameter_of_its_cross_section():
    values = np.ones((6, 1, 8), bool)
    assert compute_axial_diameter_mm(values, GRID) == pytest.approx(3)
    assert compute_volume_ml(values, GRID) == pytest.approx(0.048)


@given(SEEDS, st.integers(0, 12))
def test_the_mask_file_holds_the_best_accepted_detection_and_gives_its_volume(tmp_path_factory, seed, count):
    random, by_class = np.random.default_rng(seed), {1: 0.3, 4: 0.6}
    low = random.integers(0, 6, (count, 3))
    boxes = np.hstack([low, np.minimum(low + random.integers(0, 6, (count, 3)), GRID.shape)])
    detections = build_masked_detections(boxes, random.choice([1, 4], count), random.random(count).round(1))
    entries, labels = write_and_read(tmp_path_factory.mktemp("out"), detections, ObjectRule({1: "a", 4: "b"}), by_class)
    expected = np.zeros(GRID.shape, int)
    for number, (entry, mask) in enumerate(zip(entries, detections.sort_by_score().masks, strict=True), 1):
        assert (entry["detection_id"], entry["accepted"]) == (number, entry["score"] >= by_class[entry["class_id"]])
        if entry["accepted"]:
            expected[mask.region][expected[mask.region] == 0] = number
        voxel_count = np.sum(labels == number) if entry["accepted"] else mask.values.sum()
        assert entry["volume_ml"] == pytest.approx(voxel_count / 1000)
        assert (entry["diameter_mm"] > 0) == (voxel_count > 0)
    assert np.array_equal(labels, expected)


def test_a_nested_region_stays_visible_and_counts_for_the_outer_one(tmp_path):
    rule = ObjectRule({1: "whole", 2: "core"}, values={1: [1, 2]})
    detections = build_masked_detections([[0, 0, 0, 4, 4, 4], [1, 1, 1, 3, 3, 3]], [1, 2], [0.9, 0.8])
    entries, labels = write_and_read(tmp_path, detections, rule, {1: 0.5, 2: 0.5})
    assert np.bincount(labels.ravel())[1:].tolist() == [56, 8]
    assert [entry["volume_ml"] for entry in entries] == [0.064, 0.008]


def test_ids_above_255_reach_the_mask_file_the_table_and_the_reader(tmp_path):
    corners = np.argwhere(np.ones(GRID.shape))[:300]
    detections = build_masked_detections(np.hstack([corners, corners + 1]), [1] * 300, np.arange(300, 0, -1) / 1000)
    assert np.unique(write_and_read(tmp_path, detections, ObjectRule({1: "a"}), {1: 0.002})[1]).size == 300
    prediction = read_prediction(tmp_path / "a.json")
    assert prediction.detection_ids[~prediction.accepted].tolist() == [300]
    assert (prediction.thresholds, prediction.mask_path) == ({1: 0.002}, tmp_path / "masks/a.nii.gz")
    write_prediction(tmp_path, "b", Detections(detections.boxes[:1], np.array([1]), np.ones(1)), GRID, prediction.rule)
    write_detection_table(tmp_path)
    assert [list(row.cells.values())[-4:] for row in read_table(tmp_path / "detections.csv")[1][-3:]] == [
        ["299", "true", "0.001", "0.8"],
        ["300", "false", "0.001", "0.8"],
        ["1", "", "", ""],
    ]


@pytest.mark.parametrize(
    ("change", "match"), [({"accepted": None}, "without 'accepted'"), ({"detection_id": 2}, "same")]
)
def test_inconsistent_flags_and_ids_are_refused(tmp_path, change, match):
    detections = build_masked_detections([[0, 0, 0, 1, 1, 1]] * 2, [1, 1], [0.9, 0.8])
    first, second = write_and_read(tmp_path, detections, ObjectRule({1: "a"}), {1: 0.5})[0]
    (tmp_path / "a.json").write_text(json.dumps({"detections": [first | change, second]}))
    with pytest.raises(InputError, match=match):
        read_prediction(tmp_path / "a.json")


@pytest.mark.parametrize("count", [0, 20])
def test_an_archive_restores_its_masks_and_detects_damage(tmp_path, count):
    random, path = np.random.default_rng(0), tmp_path / "a.b.npz"
    masks = [Mask(random.integers(0, 9, 3), random.random(random.integers(0, 5, 3)).T < 0.5) for _ in range(count)]
    write_mask_archive(path, to_object_array(masks))
    for actual, expected in zip(read_mask_archive(path, count, "repeat"), masks, strict=True):
        assert actual.region == expected.region and np.array_equal(actual.values, expected.values)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cannot be read"):
        read_mask_archive(path, count, "repeat")
