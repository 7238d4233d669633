"""A DICOM series as one scan. The frames may be single-frame files, or those of enhanced multi-frame files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnattn_core.errors import InputError, Problem, Problems
from nnattn_core.files import compute_digest
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.files import invert_pixels, read_dataset, read_dicom_header, translate_dicom_errors
from nnattn_core.io.dicom.stacks import StackLayout, compute_directions, find_missing_slices, plan_layout
from nnattn_core.io.image_checks import build_checked_grid, require_byte_count
from nnattn_core.io.sources import Notify, ScanSource

if TYPE_CHECKING:
    from pydicom import Dataset

    from nnattn_core.io.dicom.headers import Header, Plane

EXPORT_REMEDY = "copy or export the series again"
INT16 = np.iinfo(np.int16)


def derive_case_id(*uids: object) -> str:
    return f"dcm_{compute_digest(*uids)[:12]}"


class Frame(NamedTuple):
    """`number` counts from 1, and is None in a single-frame file."""

    path: Path
    number: int | None
    header: "Header"

    @property
    def plane(self) -> "Plane":
        return self.header.planes[(self.number or 1) - 1]

    @property
    def position(self) -> Sequence[float]:
        """The centre of the first pixel, in LPS millimetres."""
        return self.plane.position

    @property
    def sop_class_uid(self) -> str:
        return self.header.sop_class_uid

    @property
    def sop_instance_uid(self) -> str:
        return self.header.sop_instance_uid


@dataclass(frozen=True, eq=False, repr=False)
class Series(ScanSource):
    """`frames` are sorted along the normal, one for each position.

    `part` counts from 1 in a series of several volumes, such as echoes, and is otherwise 0. `repeats` pairs the index
    of a frame with another instance at its position. `damaged_paths` are files of the series with no usable header.
    """

    id: str
    frames: Sequence[Frame]
    part: int = 0
    repeats: Sequence[tuple[int, Frame]] = ()
    damaged_paths: Sequence[Path] = ()

    def __str__(self) -> str:
        return f"DICOM series {self.id}"  # no path, since directories are often named after the patient

    def __repr__(self) -> str:
        return f"Series({self.id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Series) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def name(self) -> str:
        return f"{self.modality} series of {len(self.frames)} slice(s)"

    @property
    def uid(self) -> str:
        return self.frames[0].header.series_uid

    @property
    def study_uid(self) -> str:
        return self.frames[0].header.study_uid

    @property
    def frame_of_reference_uid(self) -> str:
        return self.frames[0].header.frame_of_reference_uid

    @property
    def modality(self) -> str:
        return self.frames[0].header.modality

    @property
    def shape(self) -> tuple[int, ...]:
        """Columns and rows."""
        return tuple(self.frames[0].header.shape)

    @cached_property
    def directory(self) -> Path:
        return Path(os.path.commonpath({frame.path.parent for frame in self.frames}))

    @cached_property
    def directions(self) -> np.ndarray:
        return compute_directions(self.frames[0].plane.orientation)

    @cached_property
    def positions(self) -> np.ndarray:
        return np.array([frame.position for frame in self.frames])

    @cached_property
    def layout(self) -> StackLayout:
        return plan_layout(self.positions, self.directions, self.frames[0].plane.spacing, self.shape)

    @property
    def is_resampled(self) -> bool:
        """If false, voxel (i, j, k) of `grid` is column i and row j of `frames[k]`."""
        return bool(self.layout.irregularities)

    @cached_property
    def grid(self) -> Grid:
        """Raises `InputError` if a header is damaged or a slice is missing."""
        problems = Problems()
        for path in self.damaged_paths:
            problems.add(path, f"is a damaged slice of {self}: its header is incomplete or corrupt", EXPORT_REMEDY)
        problems.raise_any()
        numbers = np.array([0 if frame.number else frame.header.instance_number for frame in self.frames])
        missing = find_missing_slices(self.positions @ self.directions[:, 2], numbers) if self.is_resampled else {}
        for index, count in missing.items():
            before, after = (_describe_frame(frame) for frame in self.frames[index : index + 2])
            cause = f"{count} slice(s) of {self} are missing\n    after:  {before}\n    before: {after}"
            problems.add(self.directory, cause, f"add the missing file(s), or {EXPORT_REMEDY}")
        problems.raise_any()
        return build_checked_grid(self.directory, self.layout.shape, self.layout.affine)

    def get_frame_grid(self, index: int) -> Grid:
        """Return the grid of one slice on which `frames[index]` is stored."""
        affine = self.layout.affine.copy()
        affine[:3, 3] = self.frames[index].position
        return Grid((*self.shape, 1), affine)

    def list_files(self) -> list[Path]:
        frames = [*self.frames, *(frame for _, frame in self.repeats)]
        return list(dict.fromkeys([*(frame.path for frame in frames), *self.damaged_paths]))

    def read_header(self) -> "Dataset":
        return read_dicom_header(self.frames[0].path)

    def read_volume(self, header_only: bool, notify: Notify) -> tuple[np.ndarray, Grid]:
        grid = self.grid
        if header_only:
            return np.empty(0), grid
        slices = read_frames(self.frames)
        for index, frame in self.repeats:
            if not np.array_equal(read_frames([frame])[0], slices[index]):
                cause = f"differs from another slice of {self} at its position\n    other: {self.frames[index].path}"
                raise InputError(frame.path, cause, "move one of the two out of the tree")
        if self.is_resampled:
            notify(
                f"Note: {self} has {' and '.join(self.layout.irregularities)}. It is resampled linearly onto an "
                f"orthogonal grid of shape {list(grid.shape)}, with slices every {grid.spacing[2]:.3g} mm."
            )
        return self.layout.resample_slices(slices).T[None], grid


@dataclass(frozen=True)
class UnresolvedStudy(ScanSource):
    """A case whose series cannot be chosen. Reading it raises `problem`, so that it fails and the others finish."""

    id: str
    problem: Problem
    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return f"DICOM study {self.id}"

    @property
    def name(self) -> str:
        return self.id

    def list_files(self) -> Sequence[Path]:
        return self.paths

    def read_volume(self, header_only: bool, notify: Notify) -> tuple[np.ndarray, Grid]:
        raise InputError(*self.problem)


def _describe_frame(frame: Frame) -> str:
    number = f"frame {frame.number}" if frame.number else f"InstanceNumber {frame.header.instance_number:g}"
    return f"{frame.path.name}, {number}, at {[round(value, 2) for value in frame.position]} mm"


def read_frames(frames: Sequence[Frame]) -> np.ndarray:
    """Return (n, rows, columns) after the modality LUT: as int16 if that holds every value, and else as float32."""
    indices_by_path: dict[Path, list[int]] = {}
    for index, frame in enumerate(frames):
        indices_by_path.setdefault(frame.path, []).append(index)
    slices = np.empty((len(frames), *frames[0].header.shape[::-1]), np.int16)
    for path, indices in indices_by_path.items():
        with translate_dicom_errors(path):
            for index, stored in zip(indices, _decode_frames([frames[index] for index in indices]), strict=True):
                header, slope, intercept = frames[index].header, *frames[index].plane[3:5]
                if header.photometric == "MONOCHROME1":
                    stored = invert_pixels(stored, header.pixel_format[1])
                if slices.dtype == np.int16 and not _fits_int16(stored, slope, intercept):
                    slices = slices.astype(np.float32)
                if slices.dtype == np.int16 and slope == 1:
                    # Both casts may wrap, but the sum is exact modulo 2 ** 16.
                    np.add(stored.astype(np.int16), np.array(int(intercept)).astype(np.int16), out=slices[index])
                else:
                    slices[index] = stored * float(slope) + intercept
    return slices


def _fits_int16(stored: np.ndarray, slope: float, intercept: float) -> bool:
    if stored.dtype.kind == "f" or slope % 1 or intercept % 1:
        return False
    return all(INT16.min <= int(value) * slope + intercept <= INT16.max for value in (stored.min(), stored.max()))


def _decode_frames(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Yield the stored values of `frames`, which lie in one file. Its header is not parsed again."""
    from pydicom.pixels import apply_modality_lut, get_decoder

    from nnattn_core.io.dicom import codecs  # noqa: F401  # registers the decoders

    (path, _, header), indices = frames[0], [(frame.number or 1) - 1 for frame in frames]
    (columns, rows), (bits_allocated, bits_stored, is_signed) = header.shape, header.pixel_format
    if not header.pixel_offset:
        dataset = read_dataset(path, stop_before_pixels=False)
        stored = dataset.pixel_array.reshape(-1, rows, columns)
        for index in indices:
            yield apply_modality_lut(stored[index], dataset) if dataset.get("ModalityLUTSequence") else stored[index]
        return
    decoder = get_decoder(header.transfer_syntax)
    if decoder.is_native:
        pixel_bytes = len(header.planes) * rows * columns * bits_allocated // 8
        require_byte_count(path, header.file_size, header.pixel_offset + pixel_bytes)
    options = {"rows": rows, "columns": columns, "number_of_frames": len(header.planes), "samples_per_pixel": 1}
    options |= {"bits_allocated": bits_allocated, "bits_stored": bits_stored or bits_allocated}
    with path.open("rb") as file:
        for index in indices:
            file.seek(header.pixel_offset)
            yield decoder.as_array(
                file,
                index=index,
                raw=True,
                **options,  # type: ignore[arg-type]
                pixel_representation=is_signed,  # type: ignore[arg-type]
                photometric_interpretation="MONOCHROME2",  # type: ignore[arg-type]
                pixel_keyword="PixelData",  # type: ignore[arg-type]
            )[0]
