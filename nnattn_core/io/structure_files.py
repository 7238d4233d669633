"""Named structures in image files: one mask file for each, or the segments of a 3D Slicer segmentation."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.geometry import Grid, transform_boxes
from nnattn_core.io.image_checks import translate_read_errors
from nnattn_core.io.images import read_mask, read_scan, require_overlap, resample_mask
from nnattn_core.io.itk_formats import NRRD_SUFFIXES, read_text_header
from nnattn_core.io.scan_files import add_detached_data, encode_invalid_bytes, get_stem
from nnattn_core.io.sources import Notify, StructureSource
from nnattn_core.masks import Mask

MAX_SEGMENT_VALUE = 2**16


@dataclass(frozen=True)
class _PathSource(StructureSource):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class MaskDirectory(_PathSource):
    """One binary mask for each structure, as TotalSegmentator writes them. A file's name is its structure's."""

    files: tuple[Path, ...]

    def list_files(self) -> Sequence[Path]:
        return add_detached_data(self.files)

    def list_names(self) -> list[str]:
        return [get_stem(path).removeprefix(f"{self.path.name}_") for path in self.files]

    def iterate_masks(self, names: Collection[str], grid: Grid, notify: Notify) -> Iterator[tuple[str, Mask]]:
        for name, path in zip(self.list_names(), self.files):
            if name in names:
                values, file_grid = read_mask(path, None, notify)
                if mask := _crop_binary_mask(path, values):
                    check_alignment(path, file_grid, grid, notify, subject=self)
                    yield name, align_structure(path, mask, file_grid, grid)


def _crop_binary_mask(path: Path, values: np.ndarray) -> Mask | None:
    # Files store i fastest, so the volume is read once and only the occupied slices are read again.
    if not len(slice_indices := np.flatnonzero(values.T.max((1, 2)))):
        return None
    plane = values.T[slice_indices[0] : slice_indices[-1] + 1].max(0)
    indices = np.flatnonzero(plane.max(0)), np.flatnonzero(plane.max(1)), slice_indices
    crop = values[tuple(slice(axis[0], axis[-1] + 1) for axis in indices)]
    is_inside = crop == plane.max()
    if np.count_nonzero(is_inside) != np.count_nonzero(crop):
        cause = f"is the mask of one structure, but has the values {format_truncated_list(np.unique(crop).tolist())}"
        raise InputError(path, cause, "save it with 0 outside and 1 inside, or move it out of this directory")
    return Mask(np.array([axis[0] for axis in indices]), is_inside)


class Segment(NamedTuple):
    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class SlicerSegmentation(_PathSource):
    """An NRRD file whose header names its `segments`. Overlapping segments are stored in separate layers."""

    segments: tuple[Segment, ...]

    @property
    def has_layers(self) -> bool:
        return any(segment.layer for segment in self.segments)

    def list_files(self) -> Sequence[Path]:
        return add_detached_data([self.path])

    def list_names(self) -> list[str]:
        return [segment.name for segment in self.segments]

    def iterate_masks(self, names: Collection[str], grid: Grid, notify: Notify) -> Iterator[tuple[str, Mask]]:
        layers, file_grid = read_scan([self.path], None, notify)
        selected = [segment for segment in self.segments if segment.name in names]
        for index in sorted({segment.layer for segment in selected}):
            if index >= len(layers):
                cause = f"has {len(layers)} layer(s), but its header puts a segment in layer {index}"
                raise InputError(self.path, cause, "save it again from 3D Slicer")
            layer = np.asfortranarray(layers[index])
            regions = self._find_regions(layer, index)
            for name, _, value in (segment for segment in selected if segment.layer == index):
                if region := regions.get(value):
                    mask = Mask(np.array([axis.start for axis in region]), layer[region] == value)
                    check_alignment(self.path, file_grid, grid, notify)
                    yield name, align_structure(self.path, mask, file_grid, grid)

    def _find_regions(self, layer: np.ndarray, index: int) -> dict[int, tuple[slice, ...]]:
        """Return the bounding box of each value in `layer`. Every value must belong to a segment."""
        declared_values, regions = {segment.value for segment in self.segments if segment.layer == index}, {}
        if is_valid := layer.dtype.kind in "iu" and layer.min() >= 0 and layer.max() <= MAX_SEGMENT_VALUE:
            regions = {value: region[::-1] for value, region in enumerate(ndimage.find_objects(layer.T), 1) if region}
        if not is_valid or regions.keys() - declared_values:
            actual, expected = map(format_truncated_list, (np.unique(layer).tolist(), sorted(declared_values)))
            cause = f"has the {layer.dtype} values {actual} in layer {index}, but segments only for {expected}"
            raise InputError(self.path, cause, "save it again from 3D Slicer")
        return regions


def open_slicer_segmentation(path: Path) -> SlicerSegmentation | None:
    """Return None unless `path` is an NRRD file with segment names. Only its header is read."""
    if path.suffix.lower() not in NRRD_SUFFIXES:
        return None
    with translate_read_errors(path):
        fields = read_text_header(path).fields
        numbers = sorted(int(match[1]) for key in fields if (match := re.fullmatch(r"segment(\d+)_name", key)))
        # Before version 4.11, 3D Slicer stored each segment in its own layer, and no LabelValue.
        segments = [
            Segment(
                encode_invalid_bytes(fields[f"segment{n}_name"]) or f"Segment_{n + 1}",
                int(fields.get(f"segment{n}_layer", 0 if f"segment{n}_labelvalue" in fields else n)),
                int(fields.get(f"segment{n}_labelvalue", 1)),
            )
            for n in numbers
        ]
    return SlicerSegmentation(path, tuple(segments)) if segments else None


def check_alignment(location: object, grid: Grid, scan_grid: Grid, notify: Notify, subject: object = None) -> None:
    """Raise `InputError` if masks on `grid` cannot be aligned to `scan_grid`. Otherwise report it for `subject`."""
    if scan_grid.is_equivalent(grid):
        return
    if scan_grid.has_same_centres(grid):
        notify(f"Note: {subject or location} has another axis order or direction than its scan, and is reordered.")
    else:
        require_overlap(location, grid, scan_grid, 0)
        notify(f"Note: {subject or location} is on another grid than its scan, and is resampled by nearest neighbour.")


def align_structure(location: object, mask: Mask, grid: Grid, scan_grid: Grid) -> Mask:
    """Return `mask` on `scan_grid`, as `align_mask` would. The cost follows the mask's box, not the scan's size."""
    if scan_grid.is_equivalent(grid):
        return mask
    source, shape = _crop_grid(grid, mask.start, mask.stop), np.array(scan_grid.shape)
    bounds = transform_boxes(np.concatenate([mask.start, mask.stop]).astype(float), grid, scan_grid)
    start, stop = np.rint(bounds).astype(int).reshape(2, 3)
    is_inside = ((start >= 0) & (start < stop) & (stop <= shape)).all()
    if is_inside and (target := _crop_grid(scan_grid, start, stop)).has_same_centres(source):
        return Mask(start, target.to_file_array(source.to_standard_array(mask.values[None]))[0])
    start = np.floor(bounds[:3]).astype(int).clip(0, shape - 1)
    stop = np.ceil(bounds[3:]).astype(int).clip(start + 1, shape)
    values = resample_mask(location, mask.values.view(np.uint8), source, _crop_grid(scan_grid, start, stop))
    return Mask(start, values.view(bool))


def _crop_grid(grid: Grid, start: np.ndarray, stop: np.ndarray) -> Grid:
    affine = grid.affine.copy()
    affine[:3, 3] = grid.to_world(start + 0.5)
    return Grid(tuple((stop - start).tolist()), affine)
