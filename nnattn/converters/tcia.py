"""The DICOM collections of The Cancer Imaging Archive: Pancreas-CT (CT-82) and LIDC-IDRI."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw
from scipy.sparse.csgraph import connected_components

from nnattn.converters.downloads import Download
from nnattn.converters.writing import ConvertedCase, SourceCase, write_dataset
from nnattn_core.data.objects import list_mask_values
from nnattn_core.errors import InputError
from nnattn_core.files import validate_file_size
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.files import read_dicom_header
from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.dicom.series import read_frames
from nnattn_core.io.image_checks import build_checked_grid
from nnattn_core.io.images import read_mask
from nnattn_core.progress import print_status

# Other crops of the scan of case 2. TCIA has withdrawn their images, but older downloads hold them or their labels.
WITHDRAWN_PANCREAS_CASES = ("PANCREAS_0025", "PANCREAS_0070")
SOFT_TISSUE_HU = (-100, 300)
READER_COUNT = 4
MIN_VOTE_COUNT = 2
MIN_MALIGNANT_RATING = 3  # on the readers' scale of 1 to 5
XML_REMEDY = "fetch LIDC-XML-only.zip again"


@dataclass(frozen=True)
class CtSeries:
    uid: str
    patient: str
    files: list[Path]


@dataclass(frozen=True)
class CtVolume:
    """`z_positions` (LPS) and `instance_numbers` describe the stored slices.

    `nearest_slice_indices` maps each slice of `grid` to a stored one. It is the identity for even spacing.
    """

    voxels: np.ndarray
    grid: Grid
    z_positions: np.ndarray
    instance_numbers: np.ndarray
    nearest_slice_indices: np.ndarray


def find_ct_series(download: Download, patient_pattern: str) -> list[CtSeries]:
    """Return the CT series, identified by their headers, since directory names depend on the download tool."""
    files_by_directory = defaultdict(list)
    for path in download.files:
        if path.suffix == ".dcm":
            files_by_directory[path.parent].append(path)
    series_by_uid: dict[str, CtSeries] = {}
    for directory, files in files_by_directory.items():
        if len(files) == 1:  # a radiograph, a report or a segmentation
            continue
        try:
            header = read_dicom_header(files[0])
        except InputError:
            download.problems.add(files[0], "cannot be read as DICOM", "fetch its series again")
            continue
        patient = re.search(patient_pattern, f"{header.get('PatientID', '')} {directory}")
        if patient and header.get("Modality") == "CT":
            series = CtSeries(str(header.get("SeriesInstanceUID", "")), patient[0], files)
            # If a series was downloaded twice, use the copy with more files.
            series_by_uid[series.uid] = max(
                series_by_uid.get(series.uid, series), series, key=lambda item: len(item.files)
            )
    return sorted(series_by_uid.values(), key=lambda series: (series.patient, series.uid))


def read_ct(series: CtSeries) -> CtVolume:
    """Of slices at one position, keep the lowest InstanceNumber. LIDC was published with such slices, and with gaps."""
    stack = open_series(directory := series.files[0].parent)
    layout, remedy = stack.layout, "fetch this series again"
    if stack.damaged_paths:
        raise InputError(stack.damaged_paths[0], "cannot be read as DICOM", remedy)
    if len(stack.frames) < 2:
        raise InputError(directory, "has all its slices at one position", remedy)
    if layout.shifts.any():  # the labels are indexed by the stored pixels
        raise InputError(directory, f"has {layout.irregularities[0]}", "move it out of the download")
    grid = build_checked_grid(directory, layout.shape, layout.affine)
    if layout.irregularities:
        print_status(f"Warning: {directory} has {layout.irregularities[0]}; resampling to {grid.spacing[2]:.3g} mm.")
    pixels = layout.resample_slices(read_frames(stack.frames))
    if pixels.dtype != np.int16:
        pixels = pixels.round().clip(-(2**15), 2**15 - 1).astype(np.int16)
    instance_numbers = np.array([frame.header.instance_number for frame in stack.frames])
    return CtVolume(pixels.T, grid, stack.positions[:, 2], instance_numbers, layout.source_indices.round().astype(int))


def convert_pancreas_ct(download: Download) -> Path:
    labels = {f"PANCREAS_{number}": path for number, path in download.find_nifti_files(r"/label(\d+)").items()}
    scans = {series.patient: series for series in find_ct_series(download, r"PANCREAS_\d{4}")}
    sources = []
    for case in sorted((labels.keys() | scans.keys()) - set(WITHDRAWN_PANCREAS_CASES)):
        if case not in scans:
            download.report_missing(labels[case], "scan")
        elif case not in labels:
            download.report_missing(scans[case].files[0].parent, "label")
        else:
            files = [*scans[case].files, labels[case]]
            sources.append(SourceCase(case, case, files, partial(_read_pancreas_case, scans[case], labels[case])))
    return write_dataset(download, sources, ["pancreas"], has_instances=False, expected_case_count=80)


def _read_pancreas_case(series: CtSeries, label: Path) -> ConvertedCase:
    """A label's axes are the DICOM files' column, row and instance number. Its header is not used."""
    scan, mask = read_ct(series), read_mask(label)[0]
    if mask.shape != (expected_shape := (*scan.grid.shape[:2], len(scan.instance_numbers))):
        cause = f"has shape {list(mask.shape)}, but {series.files[0].parent} has {list(expected_shape)}"
        raise InputError(label, cause, "fetch the series again: slices may be missing")
    if len(set(scan.instance_numbers)) < len(scan.instance_numbers):
        raise InputError(
            series.files[0].parent, "has duplicate InstanceNumber values", "fetch the series again, unedited"
        )
    mask = mask[:, :, np.argsort(np.argsort(scan.instance_numbers))[scan.nearest_slice_indices]]
    intensities = scan.voxels[mask > 0]
    if 2 * np.count_nonzero(intensities != intensities.clip(*SOFT_TISSUE_HU)) > len(intensities):
        print_status(f"Warning: most of {label} lies outside soft tissue. Look at {series.patient} in a viewer.")
    return ConvertedCase(scan.voxels, mask, scan.grid)


@dataclass(frozen=True)
class Outline:
    """One reader's nodule, as flat indices into the stored slices (i, j, k)."""

    reader: int
    malignancy: int | None
    voxels: np.ndarray


def convert_lidc(download: Download) -> Path:
    annotation_paths: dict[str, Path] = {}
    # The archive has duplicate files, and one correction that supersedes another file.
    for path in sorted(download.files, key=lambda path: "correction" in path.name):
        if path.suffix == ".xml":
            with download.problems.collect_errors():
                root = _parse_xml(path)
                if root.find("{*}readingSession") is not None:  # radiographs have other sessions
                    annotation_paths[root.findtext("{*}ResponseHeader/{*}SeriesInstanceUid", "").strip()] = path
    all_series, sources = find_ct_series(download, r"LIDC-IDRI-\d{4}"), []
    scan_counts, seen_counts = Counter(series.patient for series in all_series), Counter[str]()
    for series in all_series:
        case = series.patient + chr(ord("a") + seen_counts[series.patient]) * (scan_counts[series.patient] > 1)
        seen_counts[series.patient] += 1
        if annotation_path := annotation_paths.get(series.uid):
            sources.append(
                SourceCase(
                    case,
                    series.patient,
                    [*series.files, annotation_path],
                    partial(_read_lidc_case, series, annotation_path),
                )
            )
        else:
            download.report_missing(series.files[0].parent, "XML file of annotations")
    return write_dataset(download, sources, ["benign", "malignant"], has_instances=True, expected_case_count=1018)


def _parse_xml(path: Path) -> ElementTree.Element:
    validate_file_size(path)
    try:
        return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(path, f"is not valid XML ({error})", XML_REMEDY) from error


def _read_lidc_case(series: CtSeries, annotation_path: Path) -> ConvertedCase:
    """A nodule is the voxels that at least two readers outlined. A reader who did not outline it rates it 0."""
    scan = read_ct(series)
    mask, classes = np.zeros((*scan.grid.shape[:2], len(scan.z_positions)), np.uint16), dict[int, int]()
    for nodule in _group_outlines(_read_outlines(annotation_path, scan)):
        readers = {outline.reader for outline in nodule}
        by_reader = [[outline for outline in nodule if outline.reader == reader] for reader in sorted(readers)]
        marked = [
            np.unique(np.concatenate([outline.voxels for outline in reader_outlines])) for reader_outlines in by_reader
        ]
        voxels, votes = np.unique(np.concatenate(marked), return_counts=True)
        if (votes >= MIN_VOTE_COUNT).any():
            reader_ratings = [
                max(outline.malignancy or 0 for outline in reader_outlines) for reader_outlines in by_reader
            ]
            ratings = [rating for rating in reader_ratings if rating] + [0] * (READER_COUNT - len(reader_ratings))
            classes[len(classes) + 1] = int(np.mean(ratings or [0]) >= MIN_MALIGNANT_RATING)
            mask.flat[voxels[votes >= MIN_VOTE_COUNT]] = len(classes)
    mask = mask[:, :, scan.nearest_slice_indices]
    return ConvertedCase(scan.voxels, mask, scan.grid, {number: classes[number] for number in list_mask_values(mask)})


def _group_outlines(outlines: list[Outline]) -> list[list[Outline]]:
    """Group overlapping outlines, since the XML does not link one nodule's outlines across readers."""
    if not outlines:
        return []
    overlaps = [[np.isin(first.voxels, second.voxels).any() for first in outlines] for second in outlines]
    count, groups = connected_components(np.array(overlaps), directed=False)
    return [[outline for outline, group in zip(outlines, groups) if group == number] for number in range(count)]


def _read_outlines(annotation_path: Path, scan: CtVolume) -> list[Outline]:
    outlines = []
    try:
        for reader, session in enumerate(_parse_xml(annotation_path).iterfind("{*}readingSession")):
            for nodule in session.iterfind("{*}unblindedReadNodule"):
                rating = nodule.findtext("{*}characteristics/{*}malignancy", "").strip()
                if len(voxels := _fill_contours(annotation_path, nodule, scan)):
                    outlines.append(Outline(reader, int(rating) if rating else None, voxels))
    except (ValueError, OverflowError) as error:
        raise InputError(annotation_path, f"has a nodule that lacks a number ({error})", XML_REMEDY) from error
    return outlines


def _fill_contours(annotation_path: Path, nodule: ElementTree.Element, scan: CtVolume) -> np.ndarray:
    """Return the flat indices inside a nodule's contours, which run just outside the nodule or just inside a hole."""
    width, height = scan.grid.shape[:2]
    planes: dict[int, Image.Image] = defaultdict(lambda: Image.new("1", (width, height)))
    contours = [(roi.findtext("{*}inclusion", "").strip().upper() == "FALSE", roi) for roi in nodule.iterfind("{*}roi")]
    for is_hole, roi in sorted(contours, key=lambda contour: contour[0]):
        edges = roi.iterfind("{*}edgeMap")
        points = [(int(edge.findtext("{*}xCoord", "")), int(edge.findtext("{*}yCoord", ""))) for edge in edges]
        if len(points) < 3:  # nodules under 3 mm are marked by one point
            continue
        z = float(roi.findtext("{*}imageZposition", ""))
        k = int(np.abs(scan.z_positions - z).argmin())
        if not abs(scan.z_positions[k] - z) <= scan.grid.spacing[2] / 2:
            cause = f"outlines a nodule at z = {z:g} mm, where its scan has no slice"
            raise InputError(annotation_path, cause, "fetch the series again: slices may be missing")
        drawing = ImageDraw.Draw(planes[k])
        drawing.polygon(points, fill=int(not is_hole))
        drawing.line([*points, points[0]], fill=0)
    flat = [np.flatnonzero(np.array(plane).T) * len(scan.z_positions) + k for k, plane in planes.items()]
    return np.concatenate([np.zeros(0, int), *flat])
