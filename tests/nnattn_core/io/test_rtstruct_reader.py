import pickle

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from nibabel.affines import apply_affine

from nnattn_core.errors import InputError
from nnattn_core.io.dicom.polygons import fill_polygons
from nnattn_core.io.dicom.structures import open_structures
from tests.dicom_export import trace_contours, write_structure_set
from tests.nnattn_core.io.dicom_scans import (
    OBLIQUE,
    SHAPE,
    assert_masks_equal,
    create_series,
    generate_geometries,
    generate_mask,
    read_masks,
    to_grid_mask,
)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return create_series(tmp_path_factory.mktemp("series"), OBLIQUE)


def to_contour(pixels, slice_index=2):
    return apply_affine(OBLIQUE, np.column_stack([pixels, np.full(len(pixels), slice_index)]))


def build_square(low, high):
    return [(low, low), (high, low), (high, high), (low, high)]


def draw_squares(*ranges, slices=2):
    """Toggle the pixels of each square from `low` to `high`, inclusive."""
    mask = np.zeros(SHAPE, bool)
    for low, high in ranges:
        mask[low : high + 1, low : high + 1, slices] ^= True
    return mask


def write_contours(directory, series, contours, **options):
    return write_structure_set(directory / "RS.dcm", series.list_files(), {"roi": contours}, **options)


@settings(max_examples=15)
@given(generate_geometries(), st.integers(0, 99), st.booleans())
def test_marching_squares_give_their_mask_in_any_geometry(tmp_path_factory, geometry, seed, is_reversed):
    directory = tmp_path_factory.mktemp("case")
    series, stored = create_series(directory / "images", **geometry), generate_mask(geometry["shape"], seed)
    contours = [
        contour[:: -1 if is_reversed else 1]
        for index in range(stored.shape[2])
        for contour in trace_contours(stored[:, :, index, None], series.get_frame_grid(index).affine)
    ]
    masks = read_masks(write_contours(directory, series, contours), series, messages=[])
    assert_masks_equal(masks, {"roi": to_grid_mask(stored, series)})


@given(st.integers(0, 10**6), st.integers(3, 30))
def test_a_polygon_encloses_the_centres_that_matplotlib_finds(seed, vertex_count):
    random = np.random.default_rng(seed)
    angles, radii = np.sort(random.uniform(0, 2 * np.pi, vertex_count)), random.uniform(1, 12, vertex_count)
    polygon = np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None] + random.uniform(5, 10, 2)
    actual = np.zeros((15, 13, 1), bool)
    if mask := fill_polygons([polygon], (15, 13), is_xor=False):
        actual[mask.region] = mask.values
    np.testing.assert_array_equal(actual.ravel(), Polygon(polygon).contains_points(list(np.ndindex(15, 13))))


OUTER, HOLE, ISLAND = build_square(0.5, 11.5), build_square(3.5, 8.5), build_square(5.5, 6.5)
RING = draw_squares((1, 11), (4, 8))
POLYGON_CASES = {
    "nested": ([HOLE, OUTER], RING),
    "nested in the other winding": ([OUTER, HOLE[::-1]], RING),
    "island in a hole": ([ISLAND, OUTER, HOLE], draw_squares((1, 11), (4, 8), (6, 6))),
    "keyhole through voxel centres": ([[*OUTER, OUTER[0], HOLE[0], *HOLE[::-1]]], RING),
    "repeated first point": ([[*OUTER, OUTER[0]], HOLE], RING),
    "duplicated contour": ([OUTER, HOLE, OUTER], RING),
    "outermost voxel centres": ([build_square(1, 11), build_square(3, 9)], RING),
    "one voxel centre and a line": ([[(1, 1)], [(3, 3), (5, 5)]], draw_squares((1, 1), (3, 3), (4, 4), (5, 5))),
    "overlapping": ([build_square(0.5, 5.5), HOLE], draw_squares((1, 5)) | draw_squares((4, 8))),
    "smaller than a voxel": ([build_square(2.2, 2.4)], draw_squares((2, 2))),
}


@pytest.mark.parametrize("polygons, expected", POLYGON_CASES.values(), ids=POLYGON_CASES)
def test_polygons_of_one_slice(tmp_path, series, polygons, expected):
    path = write_contours(tmp_path, series, [to_contour(polygon) for polygon in polygons], references=False)
    assert_masks_equal(read_masks(path, series), {"roi": expected})


def test_xor_contours_cancel_where_they_overlap(tmp_path, series):
    contours = [to_contour(build_square(0.5, 5.5)), to_contour(HOLE)]
    path = write_contours(tmp_path, series, contours, geometric_type="CLOSEDPLANAR_XOR")
    assert_masks_equal(read_masks(path, series), {"roi": draw_squares((1, 5), (4, 8))})


def test_only_rois_with_a_closed_contour_are_drawn(tmp_path, series):
    point, line = ("POINT", to_contour([(3, 3)])), ("OPEN_PLANAR", to_contour(OUTER))
    contours = {"Isocentre": [point], "Wire": [line], "Empty": [], "Rückenmark\\L": [to_contour(HOLE), point]}
    path, messages = write_structure_set(tmp_path / "Doe^Jane.dcm", series.list_files(), contours), []
    source = pickle.loads(pickle.dumps(open_structures(path)))
    assert source.list_names() == ["Rückenmark\\L"] and sorted(source.unused_names) == ["Isocentre", "Wire"]
    assert (source.series_uids, source.frame_of_reference_uids) == ({series.uid}, {series.frame_of_reference_uid})
    assert source.instance_uids == {frame.sop_instance_uid for frame in series.frames}
    assert_masks_equal(read_masks(path, series, messages=messages), {"Rückenmark\\L": draw_squares((4, 8))})
    assert len(messages) == 1 and "1 point(s) or open contour(s)" in messages[0] and "Doe" not in messages[0]


@pytest.mark.parametrize(
    "slice_indices, expected",
    [([0.6, 2.6], slice(0, 4)), (np.arange(1, 3.1, 0.25), slice(1, 4))],
    ids=["coarser", "finer"],
)
def test_contours_between_slices_have_their_own_thickness(tmp_path, series, slice_indices, expected):
    path = write_contours(tmp_path, series, [to_contour(HOLE, index) for index in slice_indices])
    assert_masks_equal(read_masks(path, series), {"roi": draw_squares((4, 8), slices=expected)})


def test_contours_in_another_orientation_are_resampled(tmp_path, series):
    corners = [(3.5, 0.5), (8.5, 0.5), (8.5, 3.5), (3.5, 3.5)]
    contours = [apply_affine(OBLIQUE, [(column, row, depth) for row, depth in corners]) for column in range(4, 9)]
    path = write_contours(tmp_path, series, contours)
    assert_masks_equal(read_masks(path, series), {"roi": draw_squares((4, 8), slices=slice(1, 4))})


@pytest.mark.parametrize(
    "slice_indices, message", [([0, 2, 4], "not interpolated"), ([4, 5, 6, 7], "50% of 'roi' lies outside")]
)
def test_skipped_and_missing_slices_are_reported(tmp_path, series, slice_indices, message):
    path, messages = write_contours(tmp_path, series, [to_contour(HOLE, index) for index in slice_indices]), []
    expected = draw_squares((4, 8), slices=[index for index in slice_indices if index < SHAPE[2]])
    assert_masks_equal(read_masks(path, series, messages=messages), {"roi": expected})
    assert len(messages) == 1 and message in messages[0]


@pytest.mark.parametrize(
    "contour, cause",
    [
        (to_contour(HOLE, 40), "lies outside its scan"),
        (to_contour(HOLE) * np.nan, "is not a list of"),
        (to_contour(HOLE) * 1e12, "is not a list of"),
        (to_contour(HOLE) + np.eye(4, 3) * 9, "parallel planes"),
    ],
)
def test_invalid_contours_are_refused(tmp_path, series, contour, cause):
    with pytest.raises(InputError, match=f"RS.dcm.*{cause}"):
        read_masks(write_contours(tmp_path, series, [contour]), series)


@pytest.mark.filterwarnings("ignore:End of file", "ignore:Unknown encoding")
@pytest.mark.parametrize("is_undefined_length", [False, True])
def test_a_truncated_file_never_loses_a_contour(tmp_path, series, is_undefined_length):
    path = write_contours(tmp_path, series, [to_contour(HOLE, index) for index in range(6)], references=False)
    dataset = pydicom.dcmread(path)
    dataset["ROIContourSequence"].is_undefined_length = is_undefined_length
    dataset.save_as(path)
    content = path.read_bytes()
    for length in range(140, content.rindex(b"\x06\x30\x80\x00"), 37):  # up to the RTROIObservationsSequence
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            open_structures(path)
