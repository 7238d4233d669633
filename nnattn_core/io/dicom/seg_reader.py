"""Reading the segments of a DICOM SEG. Callers convert a `ValueError` into an `InputError` with the file's path."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from nnattn_core.io.dicom.files import MAX_PIXELS
from nnattn_core.io.dicom.sequences import collect_values, format_text, iterate_items
from nnattn_core.io.dicom.slice_stacks import (
    SliceStack,
    StackedStructure,
    compute_normal,
    compute_sparse_bounds,
    crop_mask,
    merge_masks,
)
from nnattn_core.io.sources import Notify
from nnattn_core.masks import Mask

if TYPE_CHECKING:
    from pydicom import Dataset

SAME_PLANE_TOLERANCE = 0.1  # of the smaller of the pixel spacing and the slice spacing
MIN_PARALLEL_COSINE = 1 - 1e-6
PROBES_PER_AXIS = 32


def _get_frame_values(dataset: "Dataset", sequence: str, keyword: str) -> list:
    """Return each frame's value in a functional group, which may be shared by all frames. None if it has none."""

    def get_value(groups: "Dataset") -> object:
        return next((item.get(keyword) for item in iterate_items(groups, sequence)), None)

    shared = next(map(get_value, iterate_items(dataset, "SharedFunctionalGroupsSequence")), None)
    values = [get_value(groups) for groups in iterate_items(dataset, "PerFrameFunctionalGroupsSequence")]
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if len(values) != frame_count and (values or frame_count > 1):
        raise ValueError(f"it describes {len(values)} frames, but NumberOfFrames is {frame_count}")
    return [shared if value is None else value for value in values] or [shared]


def _require_frame_values(dataset: "Dataset", sequence: str, keyword: str) -> np.ndarray:
    values = _get_frame_values(dataset, sequence, keyword)
    if any(value is None for value in values) or not np.isfinite(array := np.array(values, float)).all():
        raise ValueError(f"a frame has no valid {keyword}")
    return array


def _is_label_map(dataset: "Dataset") -> bool:
    return dataset.get("SegmentationType") == "LABELMAP"


def _read_segment_numbers(dataset: "Dataset") -> list[int]:
    return (
        _require_frame_values(dataset, "SegmentIdentificationSequence", "ReferencedSegmentNumber").astype(int).tolist()
    )


def _read_names(dataset: "Dataset") -> dict[int, str]:
    """Return the name of each drawn segment by its number. A segment with no frame was not drawn."""
    names = {}
    for segment in dataset.SegmentSequence:
        meanings = collect_values(segment, "SegmentedPropertyTypeCodeSequence", "CodeMeaning")
        name = format_text(segment.get("SegmentLabel")) or format_text(segment.get("SegmentDescription"))
        names[int(segment.SegmentNumber)] = name or min(meanings, default=f"Segment {segment.SegmentNumber}")
    if _is_label_map(dataset):
        return {number: name for number, name in names.items() if number not in _get_background_values(dataset)}
    drawn_numbers = set(_read_segment_numbers(dataset))
    if undescribed_numbers := drawn_numbers - names.keys():
        raise ValueError(f"a frame belongs to segment {min(undescribed_numbers)}, which it does not describe")
    return {number: name for number, name in names.items() if number in drawn_numbers}


def _get_background_values(dataset: "Dataset") -> set[int]:
    return {0, dataset.get("PixelPaddingValue") or 0}


def list_names(header: "Dataset") -> tuple[list[str], list[str]]:
    """Return the names of the drawn segments, and of the unused ones, which a SEG never has."""
    return list(_read_names(header).values()), []


def collect_references(header: "Dataset") -> tuple[set[str], set[str], set[str]]:
    """Return the UIDs of the series, the instances and the frames of reference that `header` refers to."""
    other_studies = iterate_items(header, "StudiesContainingOtherReferencedInstancesSequence")
    series = [item for study in (header, *other_studies) for item in iterate_items(study, "ReferencedSeriesSequence")]
    source_path = ("DerivationImageSequence", "SourceImageSequence", "ReferencedSOPInstanceUID")
    instance_path = ("ReferencedInstanceSequence", "ReferencedSOPInstanceUID")
    return (
        {uid for item in series for uid in collect_values(item, "SeriesInstanceUID")},
        {uid for item in series for uid in collect_values(item, *instance_path)}
        or collect_values(header, "PerFrameFunctionalGroupsSequence", *source_path)
        or collect_values(header, "SharedFunctionalGroupsSequence", *source_path)
        or collect_values(header, *source_path[1:]),
        collect_values(header, "FrameOfReferenceUID"),
    )


def iterate_masks(
    dataset: "Dataset", names: Collection[str], scan: SliceStack, warn: Notify
) -> Iterator[StackedStructure]:
    drawn_names = _read_names(dataset)
    selected_numbers = [number for number, name in drawn_names.items() if name in names]
    frames = _locate_frames(dataset, scan)
    planes_by_number = _read_planes(dataset, selected_numbers, drawn_names.keys())
    for number in selected_numbers:
        name, planes = drawn_names[number], planes_by_number.pop(number, {})
        indices = sorted(planes, key=frames.depths.__getitem__)
        stack = SliceStack(
            frames.plane_shape, frames.axes, frames.normal, frames.origins[indices], frames.bounds[indices]
        )
        if not np.diff(stack.bounds[:, 0]).all():
            raise ValueError(f"the segment '{name}' has several frames at one position, as in a time series")
        mask = merge_masks(
            [Mask(planes[frame].start + np.array([0, 0, k]), planes[frame].values) for k, frame in enumerate(indices)]
        )
        if mask is not None:
            strides = -(-np.array(mask.values.shape) // PROBES_PER_AXIS)
            probes = np.argwhere(mask.values[:: strides[0], :: strides[1], :: strides[2]]) * strides + mask.start
            yield StackedStructure(name, mask, stack, stack.to_world(probes))
        elif dataset.get("SegmentationType") == "FRACTIONAL":
            warn(f"no voxel of '{name}' reaches half of MaximumFractionalValue, so the segment is empty")


def _locate_frames(dataset: "Dataset", scan: SliceStack) -> SliceStack:
    """Return a slice for each frame, in the file's order. Frames in one plane have equal `bounds`."""
    origins = _require_frame_values(dataset, "PlanePositionSequence", "ImagePositionPatient")
    cosines = _require_frame_values(dataset, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacings = _require_frame_values(dataset, "PixelMeasuresSequence", "PixelSpacing")
    if max(np.ptp(cosines, axis=0).max(), np.ptp(spacings, axis=0).max()) > 1e-3:
        raise ValueError("its frames differ in ImageOrientationPatient or PixelSpacing")
    directions = cosines[0].reshape(2, 3).T
    if spacings.min() <= 0 or np.linalg.matrix_rank(directions) < 2:
        raise ValueError("it has a zero PixelSpacing or ImageOrientationPatient")
    axes = directions / np.linalg.norm(directions, axis=0) * spacings[0, ::-1]
    normal = compute_normal(axes)
    if is_parallel := abs(normal @ scan.normal) > MIN_PARALLEL_COSINE:
        normal = normal * np.sign(normal @ scan.normal)
    thickness = next(
        (
            abs(float(value))
            for keyword in ("SpacingBetweenSlices", "SliceThickness")
            if (value := _get_frame_values(dataset, "PixelMeasuresSequence", keyword)[0])
        ),
        0.0,
    )
    depths = np.sort(origins @ normal)
    tolerance = SAME_PLANE_TOLERANCE * min(spacings.min(), thickness or np.inf)
    plane_depths = depths[np.diff(depths, prepend=-np.inf) > tolerance]
    plane_indices = np.searchsorted(plane_depths, origins @ normal, side="right") - 1
    plane_origins = origins[np.unique(plane_indices, return_index=True)[1]]
    if is_parallel and _is_on_scan_slices(plane_origins @ scan.normal, thickness, scan):
        slices = scan.find_slices(plane_origins @ scan.normal)
        bounds = scan.bounds[slices] + (plane_depths - plane_origins @ scan.normal)[:, None]
    else:
        smallest_gap = np.diff(plane_depths).min() if len(plane_depths) > 1 else np.median(scan.thicknesses)
        bounds = compute_sparse_bounds(plane_depths, thickness or float(smallest_gap))
    return SliceStack((dataset.Columns, dataset.Rows), axes, normal, origins, bounds[plane_indices])


def _is_on_scan_slices(depths: np.ndarray, thickness: float, scan: SliceStack) -> bool:
    """Return whether planes at `depths` are slices of `scan`, and not thicker ones that coincide with some of them."""
    slices = scan.find_slices(depths)
    gaps = np.diff(slices)
    is_as_thin = thickness < 1.5 * scan.thicknesses[slices].max() or (gaps == 1).any()
    return bool(slices.min() >= 0 and gaps.all() and is_as_thin and scan.is_on_slices(depths))


def _read_planes(
    dataset: "Dataset", numbers: Collection[int], described_numbers: Collection[int]
) -> dict[int, dict[int, Mask]]:
    """Return the cropped, non-empty planes of the segments with `numbers`, by segment number and frame index."""
    planes: dict[int, dict[int, Mask]] = defaultdict(dict)
    if _is_label_map(dataset):
        known_values = {*described_numbers, *_get_background_values(dataset)}
        for index, frame in _iterate_frames(dataset, range(int(dataset.get("NumberOfFrames") or 1))):
            for number, region in enumerate(ndimage.find_objects(frame), 1):
                if region and number not in known_values:
                    raise ValueError(f"a frame contains the value {number}, which no segment describes")
                if region and number in numbers:
                    planes[number][index] = Mask(np.array([axis.start for axis in region]), frame[region] == number)
        return planes
    frame_numbers = _read_segment_numbers(dataset)
    is_fractional = dataset.get("SegmentationType") == "FRACTIONAL"
    threshold = (int(dataset.get("MaximumFractionalValue") or 255) + 1) // 2 if is_fractional else 1
    indices = [index for index, number in enumerate(frame_numbers) if number in numbers]
    for index, frame in _iterate_frames(dataset, indices):
        if plane := crop_mask(Mask(np.zeros(3, int), frame >= threshold)):
            planes[frame_numbers[index]][index] = Mask(plane.start, plane.values.copy(order="F"))
    return planes


def _iterate_frames(dataset: "Dataset", indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each of `indices` with its frame (columns, rows, 1)."""
    from pydicom.pixels import iter_pixels

    from nnattn_core.io.dicom import codecs  # noqa: F401  # registers the decoders

    pixel_count, frame_count = dataset.Rows * dataset.Columns, int(dataset.get("NumberOfFrames") or 1)
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"its frames have {pixel_count:,} pixels, over the limit of {MAX_PIXELS:,}")
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        for index, frame in zip(indices, iter_pixels(dataset, indices=indices, raw=True)):
            yield index, frame.T[..., None]
        return
    # pydicom 3.0 misreads single frames that do not start at a byte. Some writers pad each frame, against the standard.
    packed, frame_bytes = np.frombuffer(dataset.PixelData, np.uint8), -(-pixel_count // 8)
    expected_bytes = -(-pixel_count * frame_count // 8)
    if len(packed) < expected_bytes:
        raise ValueError(f"its PixelData has {len(packed):,} bytes, not {expected_bytes:,}")
    is_padded = len(packed) >= frame_bytes * frame_count and len(packed) > expected_bytes + expected_bytes % 2
    for index in indices:
        first_byte, first_bit = divmod(index * (8 * frame_bytes if is_padded else pixel_count), 8)
        bits = np.unpackbits(packed[first_byte : first_byte + frame_bytes + 1], bitorder="little")
        yield index, bits[first_bit : first_bit + pixel_count].reshape(1, dataset.Rows, dataset.Columns).T
