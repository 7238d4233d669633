from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.regions import crop_array
from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask, to_object_array
from nndet_detr.models.mask_head import SHAPE_NODES
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.mask_joining import ForegroundMap
from nndet_detr.pipeline.mask_refinement import refine_detections
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.tiling import compute_tile_boxes
from tests.helpers import (
    OracleDetector,
    build_detections,
    build_tiny_plan,
    draw_boxes,
    generate_boxes,
    generate_grids,
    generate_triples,
)

SHAPE = (30, 40, 50)
STANDARD_AFFINE = np.eye(4)[:, [2, 1, 0, 3]]


class MaskOracle(OracleDetector):
    """Its class map is the patch's foreground. `box_scale` makes its boxes too small."""

    def __init__(self, jitter=0.0, box_scale=1.0):
        super().__init__(jitter)
        self.box_scale = box_scale

    def detect(self, patches, queries):
        scores, boxes = super().detect(patches, queries)
        boxes = box.from_centres(box.get_centres(boxes), self.box_scale * box.get_sizes(boxes))
        return scores, boxes, torch.zeros(*scores.shape[:2], *[SHAPE_NODES] * 3), 16.0 * (patches > 0) - 8


def predict_masks(image, network=None, grid=None, mirror=False, joining="none"):
    detector = Detector(build_tiny_plan(mask_channels=1, mask_joining=joining), [], ObjectRule({1: "a"}))
    predictor = Predictor(detector, [network or MaskOracle()], torch.device("cpu"), mirror)
    return predictor.predict_on_grid(image[None].astype(np.float32), grid or Grid(image.shape, STANDARD_AFFINE))


def paste_mask(mask, shape):
    scan = np.zeros(shape, bool)
    scan[mask.region] = mask.values
    return scan


@settings(max_examples=25)
@given(generate_triples(st.floats(1.5, 14)), generate_triples(st.floats(0, 1)))
def test_a_mask_is_exact_across_tiles_and_tightens_an_imprecise_box(radii, position):
    centre = radii + position * (SHAPE - 2 * radii)
    expected = ((((np.indices(SHAPE).T + 0.5 - centre) / radii) ** 2).sum(-1) <= 1).T
    actual, voxels = predict_masks(expected, MaskOracle(0.4)), np.argwhere(expected)
    assert np.array_equal(paste_mask(actual.masks[0], SHAPE), expected) and np.sum(actual.scores > 0.3) == 1
    assert actual.boxes[0].tolist() == [*voxels.min(0), *voxels.max(0) + 1]


@given(generate_grids(), st.data())
def test_a_mask_lies_on_its_files_grid_after_mirroring(grid, data):
    bounds = data.draw(generate_boxes(grid.shape))
    expected = draw_boxes(grid.shape, [bounds], [1]) > 0
    expected[tuple(bounds[:3])] = (box.get_sizes(bounds) < 2).any()  # a notch shows the orientation
    actual = predict_masks(grid.to_standard_array(expected[None])[0], grid=grid, mirror=True)
    assert np.array_equal(paste_mask(actual.masks[0], grid.shape), expected)


def test_a_mask_is_interpolated_on_a_finer_grid_and_follows_the_label_shift():
    network, shape = MaskOracle(), (16, 24, 32)
    network.label_shift = torch.tensor([0.5, 0, -1])
    actual = predict_masks(draw_boxes(shape, [[4, 5, 6, 9, 12, 20]], [1]), network, Grid((32, 24, 96), STANDARD_AFFINE))
    assert actual.boxes.tolist() == [[9, 5, 15, 19, 12, 57]]


@pytest.mark.parametrize(("joining", "is_joined"), [("none", False), ("components", True)])
def test_a_long_component_is_joined_from_detections_of_its_parts(joining, is_joined):
    parts = [[4, 4, 1, 7, 7, 20], [4, 4, 20, 7, 7, 48], [4, 7, 45, 7, 38, 48]]
    image = draw_boxes(SHAPE, [*parts, [20, 20, 20, 23, 23, 23]], [1, 2, 3, 4])
    actual = predict_masks(image, MaskOracle(box_scale=0.4), joining=joining)
    accepted = [paste_mask(mask, SHAPE) for mask in actual.masks[actual.scores > 0.4]]
    assert any(np.array_equal(mask, image == 4) for mask in accepted)
    assert any(np.array_equal(mask, np.isin(image, [1, 2, 3])) for mask in accepted) == is_joined
    assert (len(accepted) == 2) == is_joined


def test_only_one_box_per_label_keeps_a_masks_disconnected_parts():
    image = draw_boxes((16, 24, 32), [[1, 2, 3, 6, 7, 8], [10, 15, 20, 14, 19, 24]], [1, 1])
    assert np.array_equal(paste_mask(predict_masks(image, joining="classes").masks[0], image.shape), image > 0)
    assert predict_masks(image).boxes.tolist() == [[1, 2, 3, 6, 7, 8]]


@pytest.mark.parametrize("joining", ["none", "components", "classes"])
def test_a_scan_without_detections_has_an_empty_array_of_masks(joining):
    assert predict_masks(np.zeros((8, 30, 8)), joining=joining).masks.shape == (0,)


@given(generate_triples(st.integers(1, 30)), generate_triples(st.integers(8, 16)))
def test_the_foreground_map_equals_the_tiles_class_maps(shape, patch):
    logits, tiles = np.random.default_rng(0).normal(size=(9, *shape)), compute_tile_boxes(shape, patch)
    foreground = ForegroundMap(tuple(shape), tiles, 9)
    for tile in tiles:
        foreground.add_tile(crop_array(logits, tile[:3], np.array(patch)).numpy(), tile)
    assert all(np.array_equal(foreground.label_components(index) > 0, logits[index] > 0) for index in (0, 7, 8))


def refine_logits(all_logits, scores):
    shape = np.array(all_logits[0].shape)
    masks = to_object_array([Mask(np.zeros(3, int), logits.astype(np.float32)) for logits in all_logits])
    detections = replace(build_detections([box.from_shape(shape)] * len(scores), scores), masks=masks)
    return refine_detections(detections, shape, shape, np.zeros(3), keep_parts=False)


def test_overlapping_masks_are_split_where_their_logits_cross_and_a_duplicate_gets_none():
    ramp = np.broadcast_to(np.arange(10.0), (2, 2, 10))
    actual = refine_logits([8 - ramp, ramp - 1, 8 - ramp], [0.9, 0.9, 0.5])
    assert sorted(actual.boxes[:2, [2, 5]].tolist()) == [[0, 5], [5, 10]]
    assert not actual.masks[2].values.size and actual.scores[2] < 0.2


def test_a_faint_detection_keeps_its_most_likely_voxel():
    logits = np.full((5, 5, 5), -6.0)
    logits[1, 2, 3] = -1
    assert refine_logits([logits], [0.9]).boxes.tolist() == [[1, 2, 3, 2, 3, 4]]
