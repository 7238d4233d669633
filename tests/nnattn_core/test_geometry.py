import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.data.preprocessing import resample_image
from nnattn_core.io.images import read_scan
from tests.helpers import draw_boxes, generate_boxes, generate_grids, write_image


@given(generate_grids(), st.data())
def test_boxes_follow_the_array_to_the_standard_axes_and_back(grid, data):
    bounds = data.draw(generate_boxes(grid.shape))
    standard, array = (
        grid.to_standard_boxes(bounds),
        grid.to_standard_array(draw_boxes(grid.shape, [bounds], [1])[None])[0],
    )
    assert (draw_boxes(grid.standard_shape, [standard], [1]) == array).all()
    assert (grid.to_file_boxes(standard) == bounds).all()
    assert (grid.to_standard_points(box.get_centres(bounds)) == box.get_centres(standard)).all()


@given(generate_grids())
def test_standard_axes_point_superior_posterior_left(grid):
    corners = grid.to_file_boxes(np.hstack([np.vstack([np.zeros(3), np.eye(3)])] * 2))[:, :3]
    steps = grid.to_world(corners[1:]) - grid.to_world(corners[0])
    assert steps.argmax(1).tolist() == [2, 1, 0]
    assert np.linalg.norm(steps, axis=1) == pytest.approx(grid.standard_spacing)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
@given(grid=generate_grids())
def test_world_positions_agree_with_simpleitk(tmp_path_factory, extension, grid):
    array = np.arange(np.prod(grid.shape), dtype=np.int16).reshape(grid.shape)
    path = tmp_path_factory.getbasetemp() / f"geometry{extension}"
    write_image(path, array, grid.spacing, grid.affine[:3, 3], grid.affine[:3, :3] / grid.spacing)
    scan, actual_grid = read_scan([path])
    assert (scan[0] == array).all()
    expected = sitk.ReadImage(path).TransformIndexToPhysicalPoint((3, 1, 2))
    assert actual_grid.to_world(np.array([3.5, 1.5, 2.5])) == pytest.approx(expected, abs=1e-3)


@given(generate_grids(), st.floats(1, 30))
def test_a_sphere_keeps_its_centre_and_diameter_on_any_grid(grid, diameter):
    centre = np.array([2.0, 3.5, 1.25])
    bounds = grid.from_world_boxes(box.from_centres(grid.to_world(centre), np.full(3, diameter)))
    assert box.get_centres(bounds) == pytest.approx(centre)
    assert box.get_sizes(bounds) * grid.spacing == pytest.approx([diameter] * 3)


@given(st.lists(st.integers(9, 60), min_size=3, max_size=3))
def test_resampling_moves_a_blob_as_its_box_moves(shape):
    image = resample_image(draw_boxes((20, 24, 28), [[6, 9, 8, 12, 15, 18]], [1]).astype(np.float32)[None], shape)[0]
    centre = [np.average(index + 0.5, weights=image) for index in np.indices(shape)]
    assert centre == pytest.approx(np.array([9, 12, 13]) * shape / [20, 24, 28], abs=0.1)


def test_shrinking_skips_no_voxel():
    for position in range(16):
        assert resample_image(np.eye(16, dtype=np.float32)[position].reshape(1, 1, 1, 16), (1, 1, 4)).sum() > 0.1
