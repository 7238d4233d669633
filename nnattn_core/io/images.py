"""Reading scans and masks, and aligning masks and additional channels to the grid of their scan."""

from collections.abc import Sequence
from pathlib import Path

import cc3d
import numpy as np
from scipy import ndimage

from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.files import is_dicom, may_be_dicom
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.image_checks import translate_read_errors
from nnattn_core.io.itk_formats import read_with_itk
from nnattn_core.io.nifti import read_mgh, read_nifti
from nnattn_core.io.nifti import write_image as write_image
from nnattn_core.io.scan_files import CHANNEL_SUFFIX, get_stem
from nnattn_core.io.sources import LabelMap, LabelMapSource, Notify, Scan, ScanSource, locate_source
from nnattn_core.progress import print_status

MIN_OVERLAP = 0.5  # of the smaller grid's volume
MIN_CHANNEL_COVERAGE = 0.25  # of the first channel's volume
MAX_LOST_FRACTION = 0.05  # of a label's foreground voxels
PROBE_COUNT = 16  # points along each axis that estimate an overlap
READERS_BY_SUFFIX = {".nii": read_nifti, ".gz": read_nifti, ".mgz": read_mgh, ".mgh": read_mgh}


def ignore_message(_: str) -> None:
    """The `notify` of a file that is read again, after its warnings were printed."""


def _read_volume(scan: Scan, header_only: bool = False, notify: Notify = ignore_message) -> tuple[np.ndarray, Grid]:
    """Return the voxels (C, i, j, k) in the stored dtype, and the grid."""
    location = locate_source(scan)
    with translate_read_errors(location):
        if isinstance(scan, Path) and (scan.is_dir() or (may_be_dicom(scan) and is_dicom(scan))):
            from nnattn_core.io.dicom.index import open_series  # it imports modules that import this one

            scan = open_series(scan)
        if isinstance(scan, ScanSource):
            array, grid = scan.read_volume(header_only, notify)
        else:
            array, grid = READERS_BY_SUFFIX.get(scan.suffix.lower(), read_with_itk)(scan, header_only)
    if array.dtype.kind not in "iuf":
        raise InputError(location, f"has voxels of type {array.dtype}", "save it with real numbers as voxels")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        cause = f"contains {np.count_nonzero(~np.isfinite(array)):,} NaN or infinite voxels"
        raise InputError(location, cause, "replace them with the background value")
    return array, grid


def read_grid(path: Scan) -> Grid:
    return _read_volume(path, header_only=True)[1]


def require_same_grid(path: Path, grid: Grid, other_path: Path, other: Grid) -> None:
    if not other.is_equivalent(grid):
        cause = f"is on another grid than {other_path.name}\n    this:  {grid}\n    other: {other}"
        raise InputError(path, cause, "resample one onto the other, or correct the header")


def read_scan(
    paths: Sequence[Scan], channels: int | None = None, notify: Notify = print_status
) -> tuple[np.ndarray, Grid]:
    """Read a case as (C, i, j, k), from one file per channel or from one 4D file. `notify` receives the warnings."""
    suffixes = [suffix[2] if (suffix := CHANNEL_SUFFIX.fullmatch(get_stem(path))) else None for path in paths]
    are_files = all(isinstance(path, Path) for path in paths)
    if len(paths) > 1 and are_files and suffixes != [f"{n:04d}" for n in range(len(paths))]:
        others, last = format_truncated_list(paths[1:]), len(paths) - 1
        cause = f"shares its case id with {others}, and they are not channels _0000 to _{last:04d}"
        raise InputError(paths[0], cause, "give each case a unique name and one file per channel")
    return read_channels(paths, channels, notify)


def read_channels(
    paths: Sequence[Scan], channels: int | None = None, notify: Notify = print_status
) -> tuple[np.ndarray, Grid]:
    """Like `read_scan`, for channels in the given order under any names."""
    arrays, grids = zip(*(_read_volume(path, notify=notify) for path in paths))
    _warn_of_ambiguous_header(paths[0], grids[0], notify)
    actual_count = sum(map(len, arrays))
    if channels is not None and actual_count != channels:
        remedy = "give each case every channel, as <case>_0000, <case>_0001, ... or as one 4D file"
        raise InputError(locate_source(paths[0]), f"expected {channels} channel(s), found {actual_count}", remedy)
    aligned = [align_channels(*channel, grids[0], notify) for channel in zip(paths[1:], arrays[1:], grids[1:])]
    return np.concatenate([arrays[0], *aligned]) if aligned else arrays[0], grids[0]


def _warn_of_ambiguous_header(path: Scan, grid: Grid, notify: Notify) -> None:
    if grid.nifti_fields and "ITK" in grid.alternatives:
        notify(
            f"Warning: the sform of {path} differs from its qform or pixdim. Millimetres follow the sform, as in "
            f"nibabel; ITK places the scan elsewhere. Label maps overlay it in both.\n"
            f"    sform: {grid}\n    ITK:   {grid.get_itk_grid()}"
        )


def read_mask(path: LabelMap, scan_grid: Grid | None = None, notify: Notify = print_status) -> tuple[np.ndarray, Grid]:
    """Read integer labels (i, j, k). With `scan_grid`, align them to it, or raise `InputError` if that is unsafe."""
    if isinstance(path, LabelMapSource):
        return path.read_labels(scan_grid, notify)
    array, grid = _read_volume(path)
    if len(array) > 1:
        remedy = "save labels as one 3D volume of integers; in 3D Slicer, remove overlaps and collapse the layers"
        raise InputError(path, f"has {len(array)} channels", remedy)
    mask = array[0]
    if mask.dtype.kind == "f":
        rounded = np.rint(mask)
        if (fractions := mask[np.abs(mask - rounded) > 0.01]).size:
            cause = f"contains fractions such as {fractions[0]:.6g}"
            raise InputError(path, cause, "check that it is not an image; resample labels by nearest neighbour")
        mask = rounded.astype(np.int64 if np.abs(rounded).max() >= 2**31 else np.int32)
    if mask.min() < 0:
        raise InputError(
            path, f"contains the negative value {mask.min()}", "check that it is not an image; use 0 and up"
        )
    mask = mask.astype(np.min_scalar_type(mask.max()), copy=False)
    if scan_grid is None or scan_grid.is_equivalent(grid):
        return mask, grid
    with translate_read_errors(path):
        return align_mask(path, mask, grid, scan_grid, notify), scan_grid


def align_mask(path: object, mask: np.ndarray, grid: Grid, scan_grid: Grid, notify: Notify) -> np.ndarray:
    """Return `mask` (i, j, k) on `scan_grid`, by nearest neighbour. Every connected component keeps a voxel."""
    if (reordered := _reorder_axes(path, mask[None], grid, scan_grid, notify)) is not None:
        return reordered[0]
    require_overlap(path, grid, scan_grid, 0)
    resampled = resample_mask(path, mask, grid, scan_grid)
    notify(f"Note: {path} is on another grid than its scan, and is resampled onto it by nearest neighbour.")
    return resampled


def resample_mask(path: object, mask: np.ndarray, grid: Grid, scan_grid: Grid) -> np.ndarray:
    """Raise `InputError` if a component, or over `MAX_LOST_FRACTION` of the labelled voxels, lie outside."""
    components = cc3d.connected_components(np.ascontiguousarray(mask), connectivity=26)
    indices = np.argwhere(components)
    to_scan = _compute_index_map(grid, scan_grid)
    targets = np.floor(indices @ to_scan[:3, :3].T + to_scan[:3, 3] + 0.5).astype(int)
    is_inside = ((targets >= 0) & (targets < scan_grid.shape)).all(1)
    component_ids = components[tuple(indices.T)]
    lost_ids = np.setdiff1d(component_ids, component_ids[is_inside])
    if len(lost_ids) or np.count_nonzero(~is_inside) > MAX_LOST_FRACTION * len(indices):
        cause = f"{np.count_nonzero(~is_inside):,} of its {len(indices):,} labelled voxels lie outside the scan"
        raise _build_mismatch_error(path, cause, grid, scan_grid)
    resampled = _resample_to_grid(components, grid, scan_grid, order=0)
    skipped = is_inside & ~np.isin(component_ids, resampled)
    resampled[tuple(targets[skipped].T)] = component_ids[skipped]
    values = np.zeros(int(components.max()) + 1, mask.dtype)
    values[component_ids] = mask[tuple(indices.T)]
    return values[resampled]


def align_channels(path: object, array: np.ndarray, grid: Grid, scan_grid: Grid, notify: Notify) -> np.ndarray:
    """Return `array` (C, i, j, k) on `scan_grid`, by linear interpolation, with its minimum where it has no data."""
    if (reordered := _reorder_axes(path, array, grid, scan_grid, notify)) is not None:
        return reordered
    require_overlap(path, grid, scan_grid, MIN_CHANNEL_COVERAGE)
    is_covered = _resample_to_grid(np.ones(grid.shape, np.uint8), grid, scan_grid, order=0).view(bool)
    notify(f"Note: {path} is on another grid than the first channel, and is resampled onto it linearly.")
    float_channels = (channel.astype(np.float32) for channel in array)
    return np.stack(
        [
            np.where(is_covered, _resample_to_grid(channel, grid, scan_grid, order=1), channel.min())
            for channel in float_channels
        ]
    )


def _reorder_axes(path: object, array: np.ndarray, grid: Grid, scan_grid: Grid, notify: Notify) -> np.ndarray | None:
    """Return `array` (C, i, j, k) along the scan's axes if both grids have the same voxel centres, else None."""
    if scan_grid.is_equivalent(grid):
        return array
    if scan_grid.has_same_centres(grid):
        notify(f"Note: {path} stores the voxels of its scan in another axis order or direction, and is reordered.")
        return scan_grid.to_file_array(grid.to_standard_array(array))
    return None


def require_overlap(path: object, grid: Grid, scan_grid: Grid, min_coverage: float) -> None:
    has_scanner_geometry = isinstance(path, Series)  # two sequences often have one matrix size and other positions
    if sorted(grid.shape) == sorted(scan_grid.shape) and not has_scanner_geometry:
        cause = "it has the same shape, so either its header is wrong or it must be resampled"
        raise _build_mismatch_error(path, cause, grid, scan_grid)
    coverage = _estimate_covered_fraction(scan_grid, grid)
    if max(coverage, _estimate_covered_fraction(grid, scan_grid)) < MIN_OVERLAP or coverage < min_coverage:
        raise _build_mismatch_error(path, f"it covers only {coverage:.0%} of the scan", grid, scan_grid)


def _build_mismatch_error(path: object, cause: str, grid: Grid, scan_grid: Grid) -> InputError:
    cause = f"is on another grid than its scan: {cause}\n    this: {grid}\n    scan: {scan_grid}"
    remedy = (
        "overlay the two in a viewer; resample this file onto the scan if they align there, "
        "or copy the scan's header if they align voxel by voxel"
    )
    return InputError(locate_source(path) if isinstance(path, ScanSource) else path, cause, remedy)


def _compute_index_map(source: Grid, target: Grid) -> np.ndarray:
    return np.linalg.inv(target.affine) @ source.affine


def _estimate_covered_fraction(grid: Grid, cover: Grid) -> float:
    probes = (np.indices([PROBE_COUNT] * 3).reshape(3, -1).T + 0.5) / PROBE_COUNT * grid.shape - 0.5
    index_map = _compute_index_map(grid, cover)
    mapped = probes @ index_map[:3, :3].T + index_map[:3, 3] + 0.5
    return float(((mapped >= 0) & (mapped <= cover.shape)).all(1).mean())


def _resample_to_grid(volume: np.ndarray, grid: Grid, target: Grid, order: int) -> np.ndarray:
    """Order 0 fills voxels outside `grid` with 0; order 1 extends the border."""
    mode = "nearest" if order else "grid-constant"
    return ndimage.affine_transform(volume, _compute_index_map(target, grid), 0, target.shape, order=order, mode=mode)
