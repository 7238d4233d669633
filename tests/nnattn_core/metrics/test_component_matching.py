import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnattn_core.metrics.components import match_components
from tests.helpers import draw_boxes


@given(st.integers(0, 2**32), st.sampled_from([0, 0.03, 0.1]), st.sampled_from("CF"))
def test_components_match_once_with_the_iou_of_their_voxels(seed, density, order):
    random = np.random.default_rng(seed)
    reference = random.random((9, 8, 7)) < density
    masks = [np.asarray(mask, order=order) for mask in (reference ^ (random.random(reference.shape) < 0.03), reference)]
    matches = match_components(*masks)
    true, missed, false = matches.count_outcomes()
    assert [true + false, true + missed] == [ndimage.label(mask, np.ones((3, 3, 3)))[1] for mask in masks]
    assert all(len(set(indices)) == true for indices in matches.pairs.T)
    for pair, iou in zip(matches.pairs, matches.ious):
        first, second = (image == index + 1 for image, index in zip(matches.images, pair))
        assert 0.1 <= iou == pytest.approx((first & second).sum() / (first | second).sum())


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 3, 1), (1, 1, 3)])
def test_one_row_of_voxels_has_components(shape):
    mask = np.reshape([True, False, True], shape)
    assert match_components(mask, mask).count_outcomes() == (2, 0, 0)


@pytest.mark.parametrize(("predicted", "expected"), [([0, 0, 0, 8, 2, 2], (1, 1, 0)), ([0, 0, 0, 9, 9, 9], (0, 2, 1))])
def test_one_component_cannot_find_two_objects_nor_a_much_smaller_one(predicted, expected):
    reference = draw_boxes((9, 9, 9), [[0, 0, 0, 3, 2, 2], [5, 0, 0, 8, 2, 2]], [1, 1]) > 0
    assert match_components(draw_boxes((9, 9, 9), [predicted], [1]) > 0, reference).count_outcomes() == expected
