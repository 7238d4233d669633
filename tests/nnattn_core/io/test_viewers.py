"""Detections for 3D Slicer and ITK-SNAP."""

import itertools
import json
import shlex

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid
from nnattn_core.io.viewers import boxes_to_label_map, write_viewer_files
from tests.helpers import build_detections, generate_boxes, generate_grids

RULE = ObjectRule({0: "nodule", 7: 'a "big"\nmass'})
GRID = Grid((12, 12, 12), np.eye(4))
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


def read_markups(out):
    return json.loads((out / "slicer/a.b.mrk.json").read_text())["markups"]


@given(generate_grids(), st.data())
def test_both_viewers_show_the_box_on_its_voxels(tmp_path_factory, grid, data):
    out, bounds = tmp_path_factory.mktemp("viewers"), data.draw(generate_boxes(grid.shape))
    write_viewer_files(out, "a.b", build_detections(bounds, [0.9]), grid, RULE, 0.5)
    (region,), image = read_markups(out), sitk.ReadImage(out / "itksnap/a.b.nii.gz")
    # The schema: elements 0, 3 and 6 are the box's x axis.
    axes = np.array([region["orientation"][n::3] for n in range(3)])
    assert region["coordinateSystem"] == "LPS"
    assert np.linalg.det(axes) == pytest.approx(1)
    assert region["controlPoints"][0]["position"] == region["center"]
    corners = region["center"] + ((CORNERS - 0.5) * region["size"]) @ axes
    voxels = np.array([image.TransformPhysicalPointToContinuousIndex(point) for point in corners.tolist()]) + 0.5
    expected = np.where(CORNERS, bounds[3:], bounds[:3])
    assert np.abs(voxels[:, None] - expected).max(2).min(0).max() < 0.01
    filled = np.argwhere(sitk.GetArrayFromImage(image).T == 1)
    assert [*filled.min(0), *(filled.max(0) + 1)] == bounds.tolist()
    assert len(filled) == np.prod(bounds[3:] - bounds[:3])


def test_nested_overlapping_and_equal_boxes_stay_visible():
    boxes = [[4, 4, 4, 6, 6, 6], [1, 1, 1, 9, 9, 9], [6, 6, 6, 12, 12, 12], [4, 4, 4, 6, 6, 6], [0.1, 0, 0, 0.3, 1, 1]]
    labels = boxes_to_label_map(np.array(boxes), GRID.shape)
    assert sorted(labels[4:6, 4:6, 4:6].ravel()) == [1] * 4 + [4] * 4
    assert (labels[8, 8, 8], labels[7, 7, 7], labels[6, 7, 7], labels[0, 0, 0]) == (2, 3, 3, 5)


def test_more_than_255_boxes_get_distinct_labels():
    low = np.argwhere(np.ones((7, 7, 7)))
    assert boxes_to_label_map(np.hstack([low, low + 1]), (7, 7, 7)).ravel().tolist() == list(range(1, 344))


def test_only_detections_that_reach_min_score_are_written(tmp_path):
    predicted = build_detections(
        [[0, 0, 0, 2, 2, 2], [3, 3, 3, 5, 5, 5], [6, 6, 6, 8, 8, 8]], [0.5, 0.49, 0.8], [0, 0, 7]
    )
    write_viewer_files(tmp_path, "a.b", predicted, GRID, RULE, 0.5)
    assert [region["name"] for region in read_markups(tmp_path)] == ['1 a "big"\nmass 0.80', "2 nodule 0.50"]
    rows = [shlex.split(line, comments=True) for line in (tmp_path / "itksnap/a.b.txt").read_text().splitlines()]
    descriptions = [(row[0], row[7]) for row in rows if row]
    assert descriptions == [("0", "Clear Label"), ("1", "1 a 'big' mass 0.80"), ("2", "2 nodule 0.50")]
    write_viewer_files(tmp_path, "a.b", predicted, GRID, RULE, 0.9)
    assert read_markups(tmp_path) == []
    assert not sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "itksnap/a.b.nii.gz")).any()
