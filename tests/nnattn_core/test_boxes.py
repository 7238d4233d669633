import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from tests.helpers import draw_boxes, generate_boxes

SHAPE = (7, 9, 11)


@given(generate_boxes(SHAPE), generate_boxes(SHAPE))
def test_iou_counts_voxels(a, b):
    first, second = draw_boxes(SHAPE, [a], [1]), draw_boxes(SHAPE, [b], [1])
    assert box.compute_iou(a, b) == pytest.approx((first & second).sum() / (first | second).sum())


@given(generate_boxes(SHAPE), generate_boxes(SHAPE))
def test_generalized_iou_is_bounded_and_the_same_in_torch(a, b):
    value = box.compute_generalized_iou(a, b)
    assert -1 < value <= box.compute_iou(a, b) + 1e-12
    assert box.compute_generalized_iou(a, a) == 1
    assert box.compute_generalized_iou(torch.tensor(b).double(), torch.tensor(a).double()).item() == pytest.approx(
        value
    )


@given(generate_boxes(SHAPE), st.sets(st.integers(0, 2)).map(list))
def test_mirrored_box_covers_the_flipped_voxels(bounds, axes):
    flipped = np.flip(draw_boxes(SHAPE, [bounds], [1]), axes)
    assert (draw_boxes(SHAPE, [box.mirror_boxes(bounds, axes, SHAPE)], [1]) == flipped).all()


@given(generate_boxes(SHAPE), st.floats(-0.45, 0.45), st.floats(0.01, 1))
def test_rounding_restores_integer_coordinates_and_loses_no_box(bounds, error, scale):
    assert (box.round_to_voxels(bounds + error) == bounds).all()
    assert (box.get_sizes(box.round_to_voxels(bounds * scale)) >= 1).all()
