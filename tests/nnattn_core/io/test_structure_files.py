import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn_core.geometry import Grid
from nnattn_core.io.images import resample_mask
from nnattn_core.io.structure_files import align_structure
from nnattn_core.masks import Mask
from tests.helpers import generate_boxes, generate_grids, generate_triples


def draw_mask(data, grid):
    bounds = data.draw(generate_boxes(grid.shape))
    values = np.random.default_rng(0).random(bounds[3:] - bounds[:3]) < 0.7
    values[0, 0, 0] = True
    return Mask(bounds[:3], values)


def expand_mask(mask, grid):
    volume = np.zeros(grid.shape, np.uint8)
    volume[mask.region] = mask.values
    return volume


@settings(max_examples=30, derandomize=True, deadline=None)
@given(generate_grids(), st.permutations(range(3)), generate_triples(st.integers(0, 4)), st.data())
def test_a_cropped_and_reordered_structure_keeps_its_world_positions(grid, order, padding, data):
    affine = grid.affine[:, [*order, 3]]
    shape = np.array(grid.shape)[order] + 2 * padding
    affine[:, 3] += affine[:, :3] @ np.array([shape[0] - 1 - padding[0], -padding[1], -padding[2]])
    affine[:, 0] *= -1
    scan_grid, mask = Grid(tuple(shape.tolist()), affine), draw_mask(data, grid)
    aligned = align_structure("mask", mask, grid, scan_grid)
    actual = scan_grid.to_world(np.argwhere(expand_mask(aligned, scan_grid)) + 0.5)
    expected = grid.to_world(np.argwhere(expand_mask(mask, grid)) + 0.5)
    assert len(actual) == len(expected)
    assert np.linalg.norm(actual[:, None] - expected, axis=2).min(0).max() < 1e-6


@settings(max_examples=30, derandomize=True, deadline=None)
@given(generate_grids(), st.sampled_from([1.37, 2.11, 4.3]), st.data())
def test_resampling_a_crop_equals_resampling_the_volume(grid, spacing, data):
    corners = grid.to_world(np.indices((2, 2, 2)).reshape(3, 8).T * grid.shape)
    affine = np.diag([spacing, spacing, spacing, 1.0])
    affine[:3, 3] = corners.min(0) - 0.913 * spacing
    scan_grid = Grid(tuple((np.ptp(corners, axis=0) // spacing + 3).astype(int).tolist()), affine)
    mask = draw_mask(data, grid)
    expected = resample_mask("mask", expand_mask(mask, grid), grid, scan_grid)
    assert np.array_equal(expand_mask(align_structure("mask", mask, grid, scan_grid), scan_grid), expected)
