import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.dicom.polygons import trace_outlines
from nnattn_core.io.dicom.results import DICOM_FILE_NAMES, DicomFinding, write_dicom_results
from nnattn_core.io.dicom.structures import open_structures
from tests.helpers import write_image
from tests.nnattn_core.io.dicom_scans import (
    AXIAL,
    OBLIQUE,
    SHAPE,
    assert_masks_equal,
    create_finding,
    create_series,
    generate_geometries,
    generate_mask,
    read_masks,
    to_grid_mask,
)

CLASSES = ["nodule", "mass"]
MASKS = {"nodule 1": generate_mask(SHAPE, 0), "mass 2": generate_mask(SHAPE, 1, 0.3)}
FINDINGS = [
    create_finding(1, "nodule", MASKS["nodule 1"], score=0.875, volume_ml=1.5, diameter_mm=12.25),
    create_finding(2, "mass", MASKS["mass 2"], score=0.5, volume_ml=0.25, diameter_mm=7.0),
]
BOX_FINDING = DicomFinding(1, "nodule", np.array([-1, 2.2, 1, 3, 5.8, 3]), score=0.75)


def require_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return create_series(tmp_path_factory.mktemp("series"), OBLIQUE)


def write_results(directory, series, findings, classes=CLASSES, **options):
    write_dicom_results(directory, series, series.grid, findings, classes, "nndetr", **options)
    return [directory / name for name in DICOM_FILE_NAMES]


def read_groups(path):
    return highdicom.sr.srread(path).content.get_volumetric_roi_measurement_groups()


def read_measurements(group):
    return {item.name.meaning: (item.value, item.unit.value) for item in group.get_measurements()}


@settings(max_examples=15)
@given(generate_geometries(), st.integers(0, 99), st.booleans())
def test_masks_are_read_back_equal_in_any_geometry(tmp_path_factory, geometry, seed, enhanced):
    directory = tmp_path_factory.mktemp("case")
    series = create_series(directory / "images", enhanced=enhanced, **geometry)
    stored = {"nodule 1": generate_mask(geometry["shape"], seed), "mass 2": generate_mask(geometry["shape"], seed + 1)}
    masks = {name: to_grid_mask(mask, series) for name, mask in stored.items()}
    findings = [create_finding(int(name[-1]), name[:-2], mask) for name, mask in masks.items()]
    seg, rtstruct, _ = write_results(directory, series, findings)
    assert_masks_equal(read_masks(seg, series, messages=[]), masks)
    assert_masks_equal(read_masks(rtstruct, series, messages=[]), masks)


@given(st.integers(0, 10**6), st.floats(0.1, 0.95))
def test_outlines_are_disjoint_and_enclose_their_pixels(seed, density):
    plane = generate_mask((14, 11), seed, density)
    outlines = trace_outlines(plane)
    counts = sum(Polygon(outline).contains_points(list(np.ndindex(plane.shape))).astype(int) for outline in outlines)
    np.testing.assert_array_equal(counts, plane.ravel())
    assert plane[*np.concatenate(outlines).round().astype(int).T].all()


def test_highdicom_reads_the_segments_and_their_measurements(tmp_path, series):
    seg_path, _, report_path = write_results(tmp_path, series, FINDINGS)
    seg = highdicom.seg.segread(seg_path)
    pixels = seg.get_pixels_by_source_instance([frame.sop_instance_uid for frame in series.frames])
    assert_masks_equal({item.SegmentLabel: mask for item, mask in zip(seg.SegmentSequence, pixels.T)}, MASKS)
    assert seg.SegmentsOverlap == "YES"
    first, second = read_groups(report_path)
    assert read_measurements(first) == {
        "Volume": (1.5, "ml"),
        "Long axis": (12.25, "mm"),
        "Certainty of Finding": (87.5, "%"),
    }
    assert (second.finding_type.meaning, second.referenced_segment.referenced_segment_numbers) == ("mass", [2])
    assert second.referenced_segment.referenced_sop_instance_uid == seg.SOPInstanceUID
    assert second.tracking_uid == seg.SegmentSequence[1].TrackingUID != first.tracking_uid


def test_the_files_are_new_series_of_the_study_and_marked_as_research(tmp_path, series):
    paths = write_results(tmp_path, series, FINDINGS)
    seg, rtstruct, report = instances = [pydicom.dcmread(path) for path in paths]
    assert len({series.uid, *(instance.SeriesInstanceUID for instance in instances)}) == 4
    for instance in instances:
        assert (instance.StudyInstanceUID, instance.PatientID) == (series.study_uid, series.read_header().PatientID)
        assert instance.ContentQualification == "RESEARCH" and "research" in instance.SeriesDescription
    for source in map(open_structures, paths[:2]):
        assert (source.series_uids, source.frame_of_reference_uids) == ({series.uid}, {series.frame_of_reference_uid})
        assert source.instance_uids == {frame.sop_instance_uid for frame in series.frames}
    assert (
        seg.SegmentSequence[0].SegmentAlgorithmType
        == rtstruct.StructureSetROISequence[0].ROIGenerationAlgorithm
        == "AUTOMATIC"
    )
    assert (rtstruct.ApprovalStatus, report.VerificationFlag) == ("UNAPPROVED", "UNVERIFIED")


def test_a_box_is_filled_and_measured(tmp_path):
    series, expected = create_series(tmp_path / "images"), np.zeros(SHAPE, bool)
    expected[:3, 2:6, 1:3] = True
    seg, rtstruct, report = write_results(tmp_path, series, [BOX_FINDING])
    for path in (seg, rtstruct):
        assert_masks_equal(read_masks(path, series), {"nodule 1": expected})
    sizes = {"Width": (3.2, "mm"), "Depth": (4.5, "mm"), "Height": (5, "mm")}
    assert read_measurements(*read_groups(report)) == {"Certainty of Finding": (75, "%"), **sizes}


def create_components():
    labels = np.zeros(SHAPE, int)
    labels[1:3, 1:3, 1], labels[8:11, 6:9, 3:5], labels[5, 5, 5] = 1, 2, 3
    classes = {1: "nodule", 2: "nodule", 3: "mass"}
    return labels, [create_finding(n, name, labels == n, volume_ml=n / 4) for n, name in classes.items()]


def test_merged_classes_keep_a_measurement_group_for_each_component(tmp_path, series):
    labels, findings = create_components()
    seg, rtstruct, report = write_results(tmp_path, series, findings, ["cyst", *CLASSES], merge_classes=True)
    for path in (seg, rtstruct):
        assert_masks_equal(read_masks(path, series), {"nodule": np.isin(labels, [1, 2]), "mass": labels == 3})
    assert open_structures(seg).list_names() == ["cyst", *CLASSES] and pydicom.dcmread(seg).SegmentsOverlap == "NO"
    groups = read_groups(report)
    assert [read_measurements(group)["Volume"][0] for group in groups] == [0.25, 0.5, 0.75]
    np.testing.assert_allclose(groups[1].roi.graphic_data[0], (OBLIQUE @ [9, 7, 3.5, 1])[:3], atol=1e-3)
    assert groups[2].referenced_segment.referenced_segment_numbers == [3]


def test_no_finding_gives_empty_segments_and_a_report_that_says_so(tmp_path, series):
    seg, rtstruct, report = write_results(tmp_path, series, [])
    assert not highdicom.seg.segread(seg).pixel_array.any() and open_structures(seg).list_names() == CLASSES
    assert read_masks(seg, series) == read_masks(rtstruct, series) == {}
    assert not read_groups(report) and b"Accepted findings: 0" in report.read_bytes()


def test_a_finding_between_two_stored_slices_keeps_a_voxel(tmp_path):
    series = create_series(tmp_path / "images", steps=[0, 1, 2, 6, 10, 14])
    mask = np.zeros(series.grid.shape, bool)
    mask[4, 5, 7] = True
    seg, *_ = write_results(tmp_path, series, [create_finding(1, "nodule", mask)])
    assert np.count_nonzero(pydicom.dcmread(seg).pixel_array) == 1 and read_masks(seg, series)["nodule 1"][4, 5, 7]


@pytest.mark.parametrize("class_name", ["nodule", "結節\\é" * 20])
@pytest.mark.parametrize(
    "character_set, patient_name",
    [("ISO_IR 100", "Müller^Jürgen"), (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"), ("GB18030", "Wang=王^小东")],
)
def test_text_survives_in_any_character_set(tmp_path, character_set, patient_name, class_name):
    other_ids = [pydicom.Dataset()]
    other_ids[0].PatientID = patient_name[-6:]
    elements = {"PatientName": patient_name, "StudyDescription": patient_name, "OtherPatientIDsSequence": other_ids}
    series = create_series(tmp_path / "images", shape=(4, 4, 2), SpecificCharacterSet=character_set, **elements)
    seg, *_ = instances = [pydicom.dcmread(path) for path in write_results(tmp_path, series, [], [class_name])]
    for instance in instances:
        assert instance.SpecificCharacterSet == (character_set if class_name.isascii() else "ISO_IR 192")
        assert instance.PatientName == instance.StudyDescription == patient_name
        assert instance.OtherPatientIDsSequence[0].PatientID == patient_name[-6:]
    label = seg.SegmentSequence[0].SegmentLabel
    assert class_name.replace("\\", "/").startswith(label) and 6 <= len(label.encode()) <= 64


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_an_anonymised_header_needs_only_its_geometry(tmp_path):
    removed = ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID", "StudyDate", "SliceThickness")
    for path in create_series(tmp_path / "images").list_files():
        dataset = pydicom.dcmread(path)
        for keyword in removed:
            dataset.pop(keyword, None)
        dataset.PatientSex, dataset.PatientBirthDate, dataset.PatientIdentityRemoved = "U", "00000000", "YES"
        dataset.save_as(path)
    paths = write_results(tmp_path, series := open_series(tmp_path / "images"), FINDINGS)
    instances = [pydicom.dcmread(path) for path in paths]
    assert {(instance.PatientID, instance.PatientSex) for instance in instances} == {("", "U")}
    assert len({instance.StudyInstanceUID for instance in instances}) == 1
    assert all(instance.DeidentificationMethod for instance in instances)
    assert_masks_equal(read_masks(paths[0], series), MASKS)


@require_program("dciodvfy")
@pytest.mark.parametrize(
    "findings, merge_classes, options",
    [
        (FINDINGS, False, {}),
        (FINDINGS, False, {"enhanced": True, "tilt": 0.37, "steps": [0, 1, 2, 4.3, 6.6, 8.9]}),
        ([BOX_FINDING], False, {}),
        (create_components()[1], True, {}),
        ([], False, {}),
    ],
)
def test_dciodvfy_finds_no_error(tmp_path, findings, merge_classes, options):
    series = create_series(tmp_path / "images", OBLIQUE, **options)
    for path in write_results(tmp_path, series, findings, merge_classes=merge_classes):
        lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr.splitlines()
        assert {"Segmentation", "RTStructureSet", "Comprehensive3DSR"} & set(lines)
        assert not [line for line in lines if "Error" in line]


def run_plastimatch(*arguments):
    subprocess.run(["plastimatch", "convert", *map(str, arguments)], check=True, capture_output=True)


@require_program("plastimatch")
def test_plastimatch_reads_the_structure_set(tmp_path):
    series = create_series(tmp_path / "images")
    _, rtstruct, _ = write_results(tmp_path, series, FINDINGS)
    run_plastimatch("--input", rtstruct, "--referenced-ct", tmp_path / "images", "--output-prefix", tmp_path / "masks")
    masks = {path.stem: sitk.GetArrayFromImage(sitk.ReadImage(path)).T for path in tmp_path.glob("masks/*")}
    assert_masks_equal(masks, MASKS)


@require_program("plastimatch")
def test_a_structure_set_of_plastimatch_is_read(tmp_path):
    series = create_series(tmp_path / "images")
    # plastimatch does not close a contour at the image's border.
    masks = {name[:-2]: np.pad(mask[1:-1, 1:-1], ((1, 1), (1, 1), (0, 0))) for name, mask in MASKS.items()}
    for name, mask in masks.items():
        write_image(tmp_path / "masks" / f"{name}.mha", mask.astype(np.uint8), AXIAL.diagonal()[:3], AXIAL[:3, 3])
    run_plastimatch(
        "--input-prefix", tmp_path / "masks", "--referenced-ct", tmp_path / "images", "--output-dicom", tmp_path / "out"
    )
    (path,) = tmp_path.glob("out/rtss*.dcm")
    assert_masks_equal(read_masks(path, series), masks)
