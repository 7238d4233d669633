"""The files are written by highdicom, which shares no code with the reader."""

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.structures import open_structures
from tests.nnattn_core.io.dicom_scans import (
    OBLIQUE,
    SHAPE,
    assert_masks_equal,
    create_series,
    generate_mask,
    read_masks,
    to_grid_mask,
)

MASKS = {"liver": generate_mask(SHAPE, 0), "tumour": generate_mask(SHAPE, 1, 0.2)}
MASKS["liver"][:, :, 3] = MASKS["tumour"][:, :, 2:5] = False


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return create_series(tmp_path_factory.mktemp("series"), OBLIQUE)


def write_segmentation(directory, series, masks, kind="BINARY", affine=None, **options):
    """Without `affine`, `masks` are on the stored slices of `series`."""
    sources = [pydicom.dcmread(path) for path in series.list_files()]
    for source in sources:
        for keyword in ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"):
            source.setdefault(keyword, None)
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], -1)
    if affine is not None:
        channels = {"SegmentNumber": list(range(1, len(masks) + 1))}
        pixels = highdicom.Volume(pixels, affine[:, [2, 1, 0, 3]], "PATIENT", series.frame_of_reference_uid, channels)
    seg = highdicom.seg.Segmentation(
        sources, pixels, kind, descriptions, "1.2.3", 1, "1.2.4", 1, "maker", "model", "1", "1", **options
    )
    seg.save_as(directory / "seg.dcm")
    return directory / "seg.dcm"


@pytest.mark.parametrize("omit_empty_frames", [True, False])
def test_binary_segments_may_overlap(tmp_path, series, omit_empty_frames):
    path = write_segmentation(tmp_path, series, MASKS, omit_empty_frames=omit_empty_frames)
    source = open_structures(path)
    assert (source.series_uids, source.frame_of_reference_uids) == ({series.uid}, {series.frame_of_reference_uid})
    assert_masks_equal(read_masks(path, series), MASKS)
    assert [name for name, _ in source.iterate_masks(["tumour"], series.grid, print)] == ["tumour"]
    assert not list(source.iterate_masks([], series.grid, print))


@pytest.mark.parametrize("omit_empty_frames, expected", [(True, ["liver"]), (False, ["liver", "cyst"])])
def test_a_segment_with_no_frame_was_not_drawn(tmp_path, series, omit_empty_frames, expected):
    masks = {"liver": MASKS["liver"], "cyst": np.zeros(SHAPE, bool)}
    path = write_segmentation(tmp_path, series, masks, omit_empty_frames=omit_empty_frames)
    assert open_structures(path).list_names() == expected
    assert_masks_equal(read_masks(path, series), {"liver": MASKS["liver"]})


@pytest.mark.parametrize("maximum", [255, 100])
def test_fractions_count_from_one_half(tmp_path, series, maximum):
    fractions, messages = {"liver": np.where(MASKS["liver"], 0.51, 0.49), "faint": np.full(SHAPE, 0.3)}, []
    path = write_segmentation(tmp_path, series, fractions, "FRACTIONAL", max_fractional_value=maximum)
    assert_masks_equal(read_masks(path, series, messages=messages), {"liver": MASKS["liver"]})
    assert len(messages) == 1 and "no voxel of 'faint'" in messages[0]


@pytest.mark.parametrize(
    "syntax", [pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.JPEGLSLossless, pydicom.uid.RLELossless]
)
def test_a_label_map_has_no_background_structure(tmp_path, series, syntax):
    masks = MASKS | {"liver": MASKS["liver"] & ~MASKS["tumour"]}
    path = write_segmentation(tmp_path, series, masks, "LABELMAP", transfer_syntax_uid=syntax)
    assert_masks_equal(read_masks(path, series), masks)


def test_frames_lie_on_tilted_and_uneven_slices(tmp_path):
    series = create_series(tmp_path / "images", steps=[0, 1, 2, 4.3, 6.6, 8.9], tilt=0.37)
    expected = {name: to_grid_mask(mask, series) for name, mask in MASKS.items()}
    assert_masks_equal(read_masks(write_segmentation(tmp_path, series, MASKS), series), expected)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("factor", [1, 3])
def test_a_cropped_flipped_and_finer_grid_is_resampled(tmp_path, series, order, factor):
    expected = np.zeros(SHAPE, bool)
    expected[2:, 1:9, 1:] = MASKS["liver"][2:, 1:9, 1:]
    values = np.kron(expected[:1:-1, 1:9, 1:], np.ones((factor,) * 3, bool)).transpose(order)
    to_scan = np.diag([-1 / factor, 1 / factor, 1 / factor, 1])
    to_scan[:3, 3] = np.array([SHAPE[0] - 0.5, 0.5, 0.5]) + to_scan.diagonal()[:3] / 2
    path = write_segmentation(tmp_path, series, {"liver": values}, affine=(OBLIQUE @ to_scan)[:, [*order, 3]])
    messages = []
    assert_masks_equal(read_masks(path, series, messages=messages), {"liver": expected})
    assert ["another grid" in message for message in messages] == [True] * (factor > 1 or order[2] != 2)


def test_thick_frames_cover_the_slices_between_them(tmp_path, series):
    values, to_scan = MASKS["liver"][:, :, :2], np.diag([1.0, 1, 3, 1])
    to_scan[2, 3] = 1
    path = write_segmentation(tmp_path, series, {"liver": values}, affine=OBLIQUE @ to_scan)
    assert_masks_equal(read_masks(path, series), {"liver": values.repeat(3, 2)})


def test_each_component_keeps_a_voxel_on_a_coarser_grid(tmp_path, series):
    mask = np.zeros(SHAPE, bool)
    mask[1, 1, 1] = mask[9:11, 6:8, 3:5] = True
    coarse = Grid((5, 5, 2), OBLIQUE @ np.diag([3, 3, 3, 1]))
    actual = read_masks(write_segmentation(tmp_path, series, {"dots": mask}), series, coarse)["dots"]
    assert np.argwhere(actual).tolist() == [[0, 0, 0], [3, 2, 1]]


def test_a_single_row_with_a_gap_is_resampled(tmp_path, series):
    mask = np.zeros(SHAPE, bool)
    mask[4, [2, 4], 2] = True
    coarse = Grid((8, 7, 3), OBLIQUE @ np.diag([2, 2, 2, 1]))
    actual = read_masks(write_segmentation(tmp_path, series, {"dots": mask}), series, coarse)["dots"]
    assert np.argwhere(actual).tolist() == [[2, 1, 1], [2, 2, 1]]


def test_frames_may_be_shuffled_padded_and_without_references(tmp_path, series):
    dataset = pydicom.dcmread(path := write_segmentation(tmp_path, series, MASKS))
    order = np.random.default_rng(0).permutation(dataset.NumberOfFrames).tolist()
    dataset.PixelData = b"".join(
        np.packbits(frame, bitorder="little").tobytes() for frame in dataset.pixel_array[order]
    )
    dataset.PerFrameFunctionalGroupsSequence = [dataset.PerFrameFunctionalGroupsSequence[index] for index in order]
    del dataset.ReferencedSeriesSequence
    del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness
    dataset.save_as(path)
    source = open_structures(path)
    assert not source.series_uids and series.frames[0].sop_instance_uid in source.instance_uids
    assert_masks_equal(read_masks(path, series), MASKS)


def repeat_position(dataset):
    first, second = dataset.PerFrameFunctionalGroupsSequence[:2]
    second.PlanePositionSequence = first.PlanePositionSequence


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda dataset: setattr(dataset, "PixelData", dataset.PixelData[:-20]), "PixelData has"),
        (lambda dataset: setattr(dataset, "NumberOfFrames", 10**9), "NumberOfFrames"),
        (lambda dataset: dataset.update({"Rows": 60000, "Columns": 60000}), "over the limit"),
        (lambda dataset: dataset.SegmentSequence.pop(), "segment 2"),
        (lambda dataset: dataset.PerFrameFunctionalGroupsSequence[1].pop("PlanePositionSequence"), "ImagePosition"),
        (repeat_position, "several frames at one position"),
    ],
)
def test_an_inconsistent_file_is_refused(tmp_path, series, damage, cause):
    dataset = pydicom.dcmread(path := write_segmentation(tmp_path, series, MASKS))
    damage(dataset)
    dataset.save_as(path)
    with pytest.raises(InputError, match=f"seg.dcm.*{cause}"):
        read_masks(path, series)
