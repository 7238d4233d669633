"""One DICOM series: its encodings, its geometry, and its damaged or missing slices."""

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from nnattn_core.errors import InputError
from nnattn_core.geometry import RAS_TO_LPS, Grid
from nnattn_core.io.dicom.files import contains_dicom, read_dicom_image, read_patient_id
from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.dicom.series import read_frames
from nnattn_core.io.dicom.stacks import find_missing_slices
from nnattn_core.io.images import read_scan, write_image
from tests import dicom_writer
from tests.dicom_writer import ENCODERS, write_object
from tests.helpers import generate_grids

STORED = np.random.default_rng(0).integers(0, 4000, (4, 32, 40)).astype(np.uint16)
EXPECTED = 2.0 * STORED.T[None] - 1024
GRADIENT = np.array([7, -11, 13])  # per millimetre


def get_geometry(index):
    return {
        "ImagePositionPatient": [10 - 2.5 * index, 20, 30],
        "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
        "PixelSpacing": [0.5, 0.8],
    }


def write_series(directory, syntax=uid.ExplicitVRLittleEndian):
    elements = {"Modality": "CT", "SeriesInstanceUID": "2.25.1", "RescaleSlope": 2, "RescaleIntercept": -1024}
    return [
        write_object(directory / f"IM{9 - index}", uid.CTImageStorage, plane, syntax, **elements, **get_geometry(index))
        for index, plane in enumerate(STORED)
    ]


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, *ENCODERS]
)
def test_each_transfer_syntax_gives_the_values_and_the_grid_of_itk(tmp_path, syntax):
    reference = sitk.ReadImage(list(map(str, write_series(tmp_path))))
    write_series(tmp_path, syntax)
    array, grid = read_scan([tmp_path])
    assert np.array_equal(array, EXPECTED)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(reference.GetDirection(), (3, 3)) * reference.GetSpacing()
    affine[:3, 3] = reference.GetOrigin()
    assert grid.is_close(Grid(reference.GetSize(), affine))


def test_objects_beside_the_slices_are_listed_and_skipped(tmp_path, capsys):
    write_object(tmp_path / "RS.dcm", uid.RTStructureSetStorage, Modality="RTSTRUCT")
    write_object(tmp_path / "RD.dcm", uid.RTDoseStorage, STORED, Modality="RTDOSE", **get_geometry(0))
    write_object(tmp_path / "XX_0001", "1.3.46.670589.11.0.0.12.2", Modality="MR")
    assert not contains_dicom(tmp_path)
    write_series(tmp_path)
    write_object(tmp_path / "dose_page", uid.SecondaryCaptureImageStorage, STORED[0, :9], Modality="CT")
    image_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_object(tmp_path / "scout", uid.CTImageStorage, STORED[0, :9], ImageType=image_type, **get_geometry(9))
    assert np.array_equal(read_scan([tmp_path])[0], EXPECTED)
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("RD.dcm", "RS.dcm", "XX_0001", "dose_page", "localizer(s): scout"))
    assert read_patient_id(tmp_path) == "p7"


@pytest.mark.parametrize("removed", ["preamble", "prefix", "file meta"])
def test_slices_without_a_preamble_or_an_extension_are_read(tmp_path, removed):
    for path in write_series(tmp_path, uid.ImplicitVRLittleEndian):
        meta_end = 144 + pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
        path.write_bytes(path.read_bytes()[{"preamble": 128, "prefix": 132, "file meta": meta_end}[removed] :])
    assert contains_dicom(tmp_path)
    assert np.array_equal(read_scan([tmp_path])[0], EXPECTED)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1])
@pytest.mark.parametrize("byte_count", [0, 140, 400, -100])
def test_a_truncated_last_slice_is_refused_and_not_skipped(tmp_path, syntax, byte_count):
    path = write_series(tmp_path, syntax)[-1]
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=path.name):
        read_scan([tmp_path])


@settings(max_examples=12)
@given(generate_grids(), st.booleans())
def test_voxels_keep_their_world_coordinates(tmp_path_factory, grid, enhanced):
    directory, voxels = tmp_path_factory.mktemp("series"), np.arange(np.prod(grid.shape)).reshape(grid.shape)
    dicom_writer.write_series(directory, voxels, grid.affine, enhanced=enhanced)
    actual, actual_grid = read_scan([directory])
    assert np.array_equal(actual_grid.to_standard_array(actual), grid.to_standard_array(voxels[None]))
    assert actual_grid.has_same_centres(grid)


@settings(max_examples=12)
@given(generate_grids(), st.floats(-0.5, 0.5), st.lists(st.floats(1, 3), min_size=3, max_size=6), st.booleans())
def test_tilted_and_uneven_slices_are_interpolated_at_their_world_coordinates(
    tmp_path_factory, grid, shear, gaps, enhanced
):
    """Linear interpolation reproduces a linear function of the world coordinates."""
    directory, affine = tmp_path_factory.mktemp("series"), grid.affine
    _, column, normal = (affine[:3, :3] / grid.spacing).T
    positions = affine[:3, 3] + np.outer(np.cumsum([0, *gaps]), normal + shear * column)
    offsets = np.moveaxis(np.indices((6, 30)), 0, -1) @ affine[:3, :2].T
    voxels = (offsets[:, :, None] + positions - affine[:3, 3]) @ GRADIENT
    dicom_writer.write_series(directory, voxels, affine, positions=positions, enhanced=enhanced)
    series = open_series(directory)
    actual, actual_grid = series.layout.resample_slices(read_frames(series.frames)).T, series.layout
    axes = actual_grid.affine[:3, :3]
    assert np.abs(np.triu(axes.T @ axes, 1)).max() < 1e-6
    points = np.moveaxis(np.indices(actual.shape), 0, -1) @ axes.T + actual_grid.affine[:3, 3] - affine[:3, 3]
    rows = points @ column / grid.spacing[1]
    margin = abs(shear) * sum(gaps) / grid.spacing[1]
    is_inside = (rows > margin + 1) & (rows < 28 - margin) & (np.abs(points @ normal - sum(gaps) / 2) < sum(gaps) / 2)
    # A shift of a quarter pixel, or a gap within a tenth of the mean, is not resampled.
    tolerance = 1 if len(series.layout.irregularities) == 2 else 1 + np.linalg.norm(GRADIENT) * 1.6
    assert np.abs(actual - points @ GRADIENT)[is_inside].max(initial=0) <= tolerance


def test_a_label_map_of_a_tilted_series_overlays_in_itk_and_nibabel(tmp_path, capsys):
    voxels, affine = np.zeros((9, 20, 6)), np.diag([1, 0.5, 2, 1])
    positions = np.outer([0, 2, 4, 6, 9, 12], [0, 0.5, 1])
    voxels[4, 10, 3] = 900
    dicom_writer.write_series(tmp_path / "series", voxels, affine, positions=positions)
    (scan,), grid = read_scan([tmp_path / "series"])
    assert "gantry tilt of 26.6 degrees and uneven gaps of 2 to 3 mm" in capsys.readouterr().err
    write_image(path := tmp_path / "labels.nii.gz", (scan == 900).astype(np.uint8), grid)
    (index,) = np.argwhere(np.asarray(nibabel.load(path).dataobj)).tolist()
    assert sitk.ReadImage(path).TransformIndexToPhysicalPoint(index) == pytest.approx((4, 8, 6))
    assert (RAS_TO_LPS @ nibabel.load(path).affine @ [*index, 1])[:3] == pytest.approx([4, 8, 6])


@pytest.mark.parametrize(
    ("depths", "numbers", "expected"),
    [
        ([0, 2, 4, 8, 10, 12], [1, 2, 3, 5, 6, 7], {2: 1}),
        ([0, 6, 8, 10, 12], [7, 4, 3, 2, 1], {0: 2}),
        ([0, 2, 4, 8, 10, 12], [0] * 6, {2: 1}),
        ([0, 2, 4, 8, 10, 12], [4, 1, 6, 3, 5, 2], {2: 1}),
        ([0, 4.2, 8.4, 13.7, 21.1, 28.5, 35.9], [1, 2, 3, 5, 6, 7, 8], {2: 1}),
        ([0, 2, 4, 8, 10, 12], [1, 2, 3, 4, 5, 6], {}),
        ([0, 2, 4, 6, 10, 14, 18], [0] * 7, {}),
        ([0, 2, 4, 6, 10, 14, 18], [1, 2, 3, 4, 6, 8, 10], {}),
        ([0, 2, 4, 7, 12, 17, 22], [1, 2, 3, 101, 102, 103, 104], {}),
        ([0, 2, 4, 7.3, 9.3, 11.3], [0] * 6, {}),
    ],
)
def test_missing_slices_are_told_from_uneven_gaps(depths, numbers, expected):
    assert find_missing_slices(np.array(depths, float), np.array(numbers)) == expected


def test_a_missing_slice_is_named_by_its_neighbours(tmp_path):
    paths = dicom_writer.write_series(tmp_path, np.zeros((4, 4, 8)))
    paths[3].unlink()
    with pytest.raises(InputError, match=rf"(?s)1 slice.*missing.*{paths[2].name}.*{paths[4].name}.*export"):
        read_scan([tmp_path])


def test_a_second_slice_at_one_position_must_be_equal(tmp_path):
    dicom_writer.write_series(tmp_path, STORED.T)
    copy = pydicom.dcmread(next(tmp_path.iterdir()))
    copy.SOPInstanceUID = "2.25.4"
    copy.save_as(tmp_path / "copy")
    assert np.array_equal(read_scan([tmp_path])[0][0], STORED.T)
    copy.RescaleIntercept = 5
    copy.save_as(tmp_path / "copy")
    with pytest.raises(InputError, match="differs from another slice"):
        read_scan([tmp_path])


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
def test_a_multi_frame_file_is_a_scan(tmp_path, syntax):
    (path,) = dicom_writer.write_series(tmp_path, STORED.T, enhanced=True, syntax=syntax)
    assert np.array_equal(read_scan([path])[0][0], STORED.T)


@pytest.mark.parametrize(("slope", "intercept"), [(1, -32768), (1, 30000), (0.25, 0), (-3, 7)])
def test_rescaling_neither_wraps_nor_rounds(tmp_path, slope, intercept):
    stored = STORED * np.uint16(4 if intercept == 7 else 16)
    for index, plane in enumerate(stored):
        rescaling = {"RescaleSlope": slope if index else 1, "RescaleIntercept": intercept}
        write_object(tmp_path / str(index), uid.CTImageStorage, plane, **rescaling, **get_geometry(index))
    assert np.array_equal(read_scan([tmp_path])[0][0], stored.T * np.array([1, slope, slope, slope]) + intercept)


def test_monochrome1_is_inverted_and_padding_is_marked(tmp_path):
    path = write_object(tmp_path / "a.dcm", uid.CTImageStorage, STORED[0], PhotometricInterpretation="MONOCHROME1")
    assert np.array_equal(read_dicom_image(path).pixels, sitk.GetArrayFromImage(sitk.ReadImage(path))[0])
    write_object(path, uid.CTImageStorage, STORED[0], PixelPaddingValue=0, PixelPaddingRangeLimit=99)
    assert np.array_equal(read_dicom_image(path).padding_mask, STORED[0] < 100)
