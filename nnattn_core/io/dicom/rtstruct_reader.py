"""Reading the ROIs of an RT Structure Set. Callers convert a `ValueError` into an `InputError` with the file's path."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnattn_core.io.dicom.polygons import fill_polygons
from nnattn_core.io.dicom.sequences import collect_values, format_text, iterate_items
from nnattn_core.io.dicom.slice_stacks import (
    SliceStack,
    StackedStructure,
    compute_sparse_bounds,
    crop_mask,
    merge_masks,
)
from nnattn_core.io.sources import Notify
from nnattn_core.masks import Mask

if TYPE_CHECKING:
    from pydicom import Dataset

XOR_TYPE = "CLOSEDPLANAR_XOR"
CLOSED_TYPES = ("CLOSED_PLANAR", XOR_TYPE)
UNDEFINED_LENGTH = 0xFFFFFFFF
MAX_COORDINATE_MM = 1e5
# For contours that do not lie on the scan's slices:
PLANE_TOLERANCE = 0.25  # of the scan's smallest spacing
MAX_PLANE_GAP_MM = 10  # a wider gap separates two parts of a structure
MAX_PLANE_PIXELS = 1024


def _list_rois(dataset: "Dataset") -> list[tuple[str, list["Dataset"]]]:
    """Return the name and the contours of each ROI that has any."""
    # pydicom reads a truncated file without an error. A complete one with no ROI has one of the later elements.
    if not any(map(dataset.__contains__, ("ROIContourSequence", "RTROIObservationsSequence", "ApprovalStatus"))):
        raise ValueError("it ends before its ROIContourSequence")
    element: Any = dataset.get_item("ROIContourSequence")
    if element is not None and element.is_raw and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
        raise ValueError("it ends within its ROIContourSequence")
    names = {int(roi.ROINumber): roi.get("ROIName") for roi in iterate_items(dataset, "StructureSetROISequence")}
    contours_by_number: dict[int, list[Dataset]] = defaultdict(list)
    for roi in iterate_items(dataset, "ROIContourSequence"):
        contours_by_number[int(roi.ReferencedROINumber)] += [
            contour for contour in iterate_items(roi, "ContourSequence") if _get_encoded_points(contour)
        ]
    return [
        (format_text(names.get(number)) or f"ROI {number}", contours)
        for number, contours in contours_by_number.items()
        if contours
    ]


def _get_encoded_points(contour: "Dataset") -> bytes:
    """pydicom would create an object for each number, which takes twenty times as long as parsing the bytes."""
    element = contour.get_item("ContourData")
    return (element.value or b"").strip(b" \0") if element is not None else b""


def _is_closed(contour: "Dataset") -> bool:
    return contour.get("ContourGeometricType") in CLOSED_TYPES


def list_names(header: "Dataset") -> tuple[list[str], list[str]]:
    """Return the names of the ROIs with a closed contour, and of those with only points or open contours."""
    names: dict[bool, list[str]] = {True: [], False: []}
    for name, contours in _list_rois(header):
        names[any(map(_is_closed, contours))].append(name)
    return names[True], names[False]


def collect_references(header: "Dataset") -> tuple[set[str], set[str], set[str]]:
    """Return the UIDs of the series, the instances and the frames of reference that `header` refers to."""
    series_path = ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    image_path = ("ContourImageSequence", "ReferencedSOPInstanceUID")
    roi_frame_uids = collect_values(header, "StructureSetROISequence", "ReferencedFrameOfReferenceUID")
    if len(roi_frame_uids) > 1:
        raise ValueError("its ROIs lie in several frames of reference; export a structure set for each scan")
    return (
        collect_values(header, *series_path, "SeriesInstanceUID")
        or collect_values(header, "ReferencedSeriesSequence", "SeriesInstanceUID"),
        collect_values(header, *series_path, *image_path)
        or collect_values(header, "ROIContourSequence", "ContourSequence", *image_path),
        roi_frame_uids
        or collect_values(header, series_path[0], "FrameOfReferenceUID")
        or collect_values(header, "FrameOfReferenceUID"),
    )


def iterate_masks(
    dataset: "Dataset", names: Collection[str], scan: SliceStack, warn: Notify
) -> Iterator[StackedStructure]:
    for name, contours in _list_rois(dataset):
        if name not in names or not (closed_contours := list(filter(_is_closed, contours))):
            continue
        if unused_count := len(contours) - len(closed_contours):
            warn(f"{unused_count} point(s) or open contour(s) of '{name}' are not used")
        polygons = [_parse_points(name, contour) for contour in closed_contours]
        points = np.concatenate(polygons)
        stack = scan if _is_on_slices(polygons, scan) else _build_contour_stack(name, polygons, scan)
        is_xor = any(contour.ContourGeometricType == XOR_TYPE for contour in closed_contours)
        mask = _fill_contours(polygons, stack, is_xor)
        if mask is not None and stack is scan:
            drawn_slices = np.flatnonzero(mask.values.any((0, 1)))
            if len(drawn_slices) > 2 and np.diff(drawn_slices).min() > 1:
                warn(f"'{name}' is drawn on no two adjacent slices, and the slices between are not interpolated")
        yield StackedStructure(name, mask, stack, points)


def _parse_points(name: str, contour: "Dataset") -> np.ndarray:
    values = np.array(_get_encoded_points(contour).split(b"\\"), float)
    if len(values) % 3 or not np.abs(values).max() < MAX_COORDINATE_MM:
        raise ValueError(f"a contour of '{name}' is not a list of (x, y, z) within {MAX_COORDINATE_MM:,.0f} mm")
    return values.reshape(-1, 3)


def _is_on_slices(polygons: Sequence[np.ndarray], scan: SliceStack) -> bool:
    depths = [polygon @ scan.normal for polygon in polygons]
    is_parallel = max(map(np.ptp, depths)) < scan.thicknesses.min() / 2
    return bool(is_parallel) and scan.is_on_slices(np.concatenate(depths))


def _build_contour_stack(name: str, polygons: Sequence[np.ndarray], scan: SliceStack) -> SliceStack:
    """Return slices at the planes of `polygons` that were drawn on another series or between the scan's slices."""
    spacing = min(*np.linalg.norm(scan.axes, axis=0), scan.thicknesses.min())
    centred = np.concatenate([polygon - polygon.mean(0) for polygon in polygons])
    points, normal, axes, plane_shape = np.concatenate(polygons), scan.normal, scan.axes, scan.plane_shape
    if is_parallel := np.abs(centred @ normal).max() < PLANE_TOLERANCE * spacing:
        corner = None
    else:
        directions = np.linalg.eigh(centred.T @ centred).eigenvectors
        normal, coordinates = directions[:, 0], points @ directions[:, 1:]
        if np.abs(centred @ normal).max() > PLANE_TOLERANCE * spacing:
            raise ValueError(f"the contours of '{name}' do not lie in parallel planes")
        pixel_size = max(spacing / 2, np.ptp(coordinates, axis=0).max() / MAX_PLANE_PIXELS)
        axes, corner = directions[:, 1:] * pixel_size, directions[:, 1:] @ (coordinates.min(0) + pixel_size / 2)
        plane_shape = tuple((np.ptp(coordinates, axis=0) // pixel_size + 1).astype(int).tolist())
    depths = np.sort([polygon.mean(0) @ normal for polygon in polygons])
    depths = depths[np.diff(depths, prepend=-np.inf) > PLANE_TOLERANCE * spacing]
    gaps = np.diff(depths)
    gaps = gaps[gaps <= MAX_PLANE_GAP_MM]
    bounds = compute_sparse_bounds(
        depths, float(np.quantile(gaps, 0.5, method="lower") if len(gaps) else np.median(scan.thicknesses))
    )
    corners = scan.origins[scan.find_slices(depths)] if is_parallel else np.tile(corner, (len(depths), 1))
    return SliceStack(plane_shape, axes, normal, corners + np.outer(depths - corners @ normal, normal), bounds)


def _fill_contours(polygons: Sequence[np.ndarray], stack: SliceStack, is_xor: bool) -> Mask | None:
    """Return None if the `polygons` (N, 3) lie outside `stack`."""
    centres, inverse_axes = np.array([polygon.mean(0) for polygon in polygons]), stack.inverse_axes
    polygons_by_slice = defaultdict(list)
    for polygon, index in zip(polygons, stack.find_slices(centres @ stack.normal).tolist()):
        if index >= 0:
            polygons_by_slice[index].append((polygon - stack.origins[index]) @ inverse_axes.T)
    planes = [
        Mask(plane.start + np.array([0, 0, index]), plane.values)
        for index, slice_polygons in polygons_by_slice.items()
        if (plane := fill_polygons(slice_polygons, stack.plane_shape, is_xor))
    ]
    if (union := merge_masks(planes)) and (cropped := crop_mask(union)):
        return cropped
    # A structure that encloses no voxel centre keeps the voxels that contain it.
    return merge_masks([Mask(voxel, np.ones((1, 1, 1), bool)) for voxel in stack.find_voxels(centres)])
