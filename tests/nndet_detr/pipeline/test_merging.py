import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.merging import merge_tiles, merge_views
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.tiling import compute_tile_boxes
from tests.helpers import (
    OracleDetector,
    build_detections,
    build_tiny_plan,
    draw_boxes,
    generate_boxes,
    generate_triples,
)

SHAPE = (40, 50, 60)


def predict_with_oracle(mask, networks=None, mirror=True, **plan):
    predictor = Predictor(
        Detector(build_tiny_plan(**plan), [], None), networks or [OracleDetector()], torch.device("cpu"), mirror
    )
    return predictor.predict_image(mask[None].astype(np.float32)).detections


@given(generate_triples(st.integers(1, 70)), generate_triples(st.integers(8, 32)))
def test_tiles_cover_the_scan(shape, patch):
    tiles = compute_tile_boxes(shape, patch)
    assert (box.get_sizes(tiles) == patch).all()
    assert draw_boxes(shape, tiles.clip(min=0), [1] * len(tiles)).all()


@pytest.mark.parametrize(("size", "overlap"), [(72, 8), (168, 6)])
def test_tiles_overlap_by_a_third_or_on_a_large_scan_by_a_quarter(size, overlap):
    starts = np.unique(compute_tile_boxes([size] * 3, [24] * 3)[:, 0])
    assert set(24 - np.diff(starts)) == {overlap}


@settings(max_examples=100)
@given(generate_boxes(SHAPE))
def test_any_box_is_reported_once_and_exactly(bounds):
    actual = predict_with_oracle(draw_boxes(SHAPE, [bounds], [1]), mirror=False)
    assert actual.boxes == pytest.approx(bounds[None])
    assert actual.scores[0] > 0.9


@given(generate_triples(st.floats(1.2, 19)), generate_triples(st.floats(0, 1)))
def test_a_round_object_is_reported_once_by_imprecise_folds(radii, position):
    centre = radii + position * (SHAPE - 2 * radii)
    mask = ((((np.indices(SHAPE).T + 0.5 - centre) / radii) ** 2).sum(-1) <= 1).T
    actual, voxels = (
        predict_with_oracle(mask, [OracleDetector(0.3), OracleDetector(0.4)], mirror=False),
        np.argwhere(mask),
    )
    assert np.sum(actual.scores > 0.3) == 1
    assert actual.boxes[0] == pytest.approx(np.concatenate([voxels.min(0), voxels.max(0) + 1]), abs=1.5)


def test_touching_tiny_objects_are_exact_after_tiles_and_mirrorings():
    boxes = [[x, 20, 27, x + 2, 22, 29] for x in range(2, 38, 2)]
    actual = predict_with_oracle(draw_boxes(SHAPE, boxes, range(1, 19)))
    assert sorted(actual.boxes.round(6).tolist()) == boxes


def test_more_objects_than_planned_queries_are_all_detected():
    boxes = [[4, y, x, 6, y + 2, x + 2] for y in range(0, 24, 4) for x in range(0, 32, 4)]
    assert len(predict_with_oracle(draw_boxes((16, 24, 32), boxes, range(1, 49)), queries=12)) == 48


def test_a_scan_smaller_than_the_patch_is_not_shifted():
    assert predict_with_oracle(draw_boxes((1, 9, 11), [[0, 2, 3, 1, 5, 4]], [1])).boxes == pytest.approx(
        np.array([[0, 2, 3, 1, 5, 4]])
    )


def test_nothing_is_detected_in_the_padding():
    tiles = compute_tile_boxes((4, 24, 32), (16, 24, 32))
    assert len(merge_tiles([build_detections([[-6, 2, 2, 0.5, 8, 8]], [0.9])], tiles, (4, 24, 32))) == 0


def test_view_scores_are_averaged_and_overlapping_objects_of_one_view_stay_apart():
    outer, inner, isolated = [0, 0, 0, 10, 10, 10], [1, 1, 1, 9, 9, 9], [20, 20, 20, 24, 24, 24]
    merged = merge_views(
        [build_detections([outer, inner, isolated], [0.9, 0.8, 0.6]), build_detections([inner, outer], [0.9, 0.7])]
    )
    assert sorted(zip(merged.scores.round(6), merged.boxes.round(6).tolist())) == [
        (0.3, isolated),
        (0.8, outer),
        (0.85, inner),
    ]


def test_hundreds_of_objects_are_each_merged_across_views_and_tiles():
    corners = 6 * np.indices((6, 8, 10)).reshape(3, -1).T + 1
    boxes, tiles = box.from_corners(corners, corners + 3.0), compute_tile_boxes(SHAPE, (32, 40, 48))
    per_tile = []
    for tile in tiles:
        contained = boxes[box.compute_volumes(box.intersect_boxes(boxes, tile)) == 27]
        per_tile.append(
            merge_views([build_detections(contained + shift, [0.8] * len(contained)) for shift in (-0.25, 0.25)])
        )
    assert sorted(merge_tiles(per_tile, tiles, SHAPE).boxes.round(6).tolist()) == boxes.tolist()
