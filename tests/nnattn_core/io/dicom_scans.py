"""Series, masks and findings for the tests of DICOM labels and results."""

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.dicom.results import DicomFinding
from nnattn_core.io.dicom.structures import open_structures
from nnattn_core.masks import Mask
from tests.dicom_writer import write_series
from tests.helpers import generate_grids

SHAPE = (15, 13, 6)  # a frame of 1-bit pixels does not end at a byte
AXIAL = np.array([[0.8, 0, 0, -20], [0, 1.25, 0, 31.5], [0, 0, 2.5, -104], [0, 0, 0, 1]])
OBLIQUE = np.block([[Rotation.from_rotvec([0.3, -0.2, 1.9]).as_matrix() @ AXIAL[:3, :3], AXIAL[:3, 3:]], [AXIAL[3:]]])


def create_series(directory, affine=AXIAL, shape=SHAPE, steps=None, tilt=0.0, **options):
    """`steps` are the slices' offsets in units of the third axis. `tilt` shifts each by that many rows a step."""
    steps = np.arange(shape[2]) if steps is None else steps
    positions = affine[:3, 3] + np.outer(steps, affine[:3, 2] + tilt * affine[:3, 1])
    write_series(directory, np.zeros(shape, np.int16), affine, positions=positions, **options)
    return open_series(directory)


@st.composite
def generate_geometries(draw):
    """The options of `create_series`: any orientation and spacing, with or without tilt and uneven gaps."""
    return {
        "affine": draw(generate_grids()).affine,
        "shape": (draw(st.integers(1, 14)), draw(st.integers(1, 14)), 6),
        "steps": draw(st.sampled_from([None, [0, 1, 2, 4.3, 6.6, 8.9]])),
        "tilt": draw(st.sampled_from([0, 0.37, -1.13])),
    }


def generate_mask(shape, seed, density=0.6):
    """Noise, which has holes, islands in holes and pixels that touch at a corner."""
    mask = np.random.default_rng(seed).random(shape) < density
    mask.flat[0] = True
    return mask


def to_grid_mask(stored, series):
    """Return a mask of the stored slices on `series.grid`, by a search for each voxel's nearest slice and pixel."""
    grid = series.grid
    points = grid.to_world(np.indices(grid.shape).reshape(3, -1).T + 0.5)
    frames = [series.get_frame_grid(index).affine for index in range(stored.shape[2])]
    coordinates = np.array([(points - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T for affine in frames])
    slices = np.abs(coordinates[..., 2]).argmin(0)
    pixels = coordinates[slices, np.arange(len(points)), :2].round().astype(int).clip(-1, stored.shape[:2])
    return np.pad(stored, ((1, 1), (1, 1), (0, 0)))[*(pixels.T + 1), slices].reshape(grid.shape)


def read_masks(path, series, grid=None, messages=None):
    """Return each structure as a whole volume. Without `messages`, there must be no warning."""
    source, grid, warnings = open_structures(path).bind_series(series), grid or series.grid, []
    masks = {}
    for name, mask in source.iterate_masks(
        source.list_names(), grid, (warnings if messages is None else messages).append
    ):
        masks.setdefault(name, np.zeros(grid.shape, bool))[mask.region] |= mask.values
    assert all(message.startswith("Note") for message in warnings)
    return masks


def assert_masks_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def create_finding(finding_id, label, volume, **measurements):
    indices = np.argwhere(volume)
    start, stop = indices.min(0), indices.max(0) + 1
    mask = Mask(start, volume[tuple(map(slice, start, stop))])
    return DicomFinding(finding_id, label, np.r_[start, stop].astype(float), mask, **measurements)
