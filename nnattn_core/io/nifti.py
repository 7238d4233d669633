"""NIfTI and FreeSurfer's MGH, through nibabel.

SimpleITK refuses NIfTI-2 and slightly skewed directions, turns NaN into 0 and pads a truncated file.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import nibabel
import numpy as np
from isal import igzip

from nnattn_core.errors import InputError
from nnattn_core.files import write_atomically
from nnattn_core.geometry import RAS_TO_LPS, Grid
from nnattn_core.io.image_checks import CHUNK_BYTES, build_checked_grid, is_invertible, require_byte_count

GZIP_MAGIC = b"\x1f\x8b"
LARGE_BYTES = 2**29
SPATIAL_UNIT_BITS = 0b111  # the other bits of xyzt_units hold the time unit, which is often invalid
MILLIMETRES_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}
SCANNER_CODE = 1
SPATIAL_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


class _ChunkedGzipFile(igzip.IGzipFile):
    """Decompresses with isal, which is twice as fast as zlib."""

    def readinto(self, buffer: Any) -> int:
        """Read in chunks, since the base class copies each read through a temporary buffer."""
        view, read = memoryview(buffer).cast("B"), super().readinto
        return sum(read(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))


def _open_stream(path: Path) -> Any:
    """Detect gzip by its magic number, since files are often renamed between `.nii` and `.nii.gz`."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == GZIP_MAGIC
    return _ChunkedGzipFile(path) if is_compressed else path.open("rb")


def read_nifti(path: Path, header_only: bool) -> tuple[np.ndarray, Grid]:
    with _open_stream(path) as stream:
        start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
        stream.seek(0)
        image_class = nibabel.Nifti2Image if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Image
        if not image_class.header_class.may_contain_header(start):
            raise ValueError("it has no NIfTI header")
        image = image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)
        # Loading repairs some fields, such as a negative pixdim. Outputs need them as they are stored.
        stored = image.header_class(start[: image.header.sizeof_hdr], check=False)
        grid = _build_nifti_grid(path, image, stored)
        return np.empty(0) if header_only else _read_voxels(path, stream, image, grid), grid


def read_mgh(path: Path, header_only: bool) -> tuple[np.ndarray, Grid]:
    with _open_stream(path) as stream:
        image = nibabel.MGHImage.from_file_map(nibabel.MGHImage.make_file_map({"image": stream}), mmap=False)
        grid = build_checked_grid(path, _get_shape(image), RAS_TO_LPS @ image.affine)
        return np.empty(0) if header_only else _read_voxels(path, stream, image, grid), grid


def read_nibabel_image(path: Any, image: Any) -> tuple[np.ndarray, Grid]:
    """Read an image object as the file that nibabel would save from it. `path` locates it in messages."""
    if image.affine is None:
        raise InputError(path, "has no affine", "create the image with the affine of its scan")
    if isinstance(image, nibabel.Nifti1Pair):
        image = type(image)(image.dataobj, image.affine, image.header)  # stores the affine in a copy of the header
        grid = _build_nifti_grid(path, image, image.header)
    else:
        grid = build_checked_grid(path, _get_shape(image), RAS_TO_LPS @ image.affine)
    return _move_channels_first(np.asarray(image.dataobj), grid), grid


def _move_channels_first(array: np.ndarray, grid: Grid) -> np.ndarray:
    return np.moveaxis(array.reshape((*grid.shape, -1), order="F"), 3, 0)


def _get_shape(image: Any) -> list[int]:
    return [int(n) for n in (*image.shape[:3], *(n for n in image.shape[3:] if n != 1))]


def _read_voxels(path: Path, stream: IO[bytes], image: Any, grid: Grid) -> np.ndarray:
    byte_count = math.prod(_get_shape(image)) * image.get_data_dtype().itemsize
    if byte_count > LARGE_BYTES:
        stream.seek(image.dataobj.offset)
        require_byte_count(path, _count_remaining_bytes(stream), byte_count)
    array = np.asarray(image.dataobj)
    _count_remaining_bytes(stream)  # gzip verifies its CRC-32 only at the end of the stream
    return _move_channels_first(array, grid)


def _count_remaining_bytes(stream: IO[bytes]) -> int:
    return sum(map(len, iter(lambda: stream.read(CHUNK_BYTES), b"")))


def _build_nifti_grid(path: Path, image: Any, stored: Any) -> Grid:
    """Use nibabel's affine, or ITK's where that of nibabel has no orientation or no spacing."""
    header, unit_code = image.header, int(stored["xyzt_units"]) & SPATIAL_UNIT_BITS
    to_millimetres = np.diag([*[MILLIMETRES_BY_UNIT_CODE.get(unit_code, 1.0)] * 3, 1.0])
    nibabel_affine, itk_affine = RAS_TO_LPS @ image.affine, _compute_itk_affine(header)
    has_orientation = (header["sform_code"] or header["qform_code"]) and is_invertible(nibabel_affine)
    has_unit_spacing = np.allclose(np.linalg.norm(nibabel_affine[:3, :3], axis=0), 1, atol=1e-4)
    lacks_spacing = has_unit_spacing and not np.allclose(header["pixdim"][1:4], 1, atol=1e-3)
    affine = nibabel_affine if has_orientation and not lacks_spacing else itk_affine
    grid = build_checked_grid(path, _get_shape(image), to_millimetres @ affine)
    candidates = {"ITK": to_millimetres @ itk_affine, "nibabel": nibabel_affine}
    fields = {name: stored[name].copy() for name in SPATIAL_FIELDS}
    return replace(
        grid,
        alternatives={
            name: other
            for name, other in candidates.items()
            if is_invertible(other) and not grid.is_close(Grid(grid.shape, other))
        },
        nifti_fields=fields | {"pixdim": [*stored["pixdim"][:4], 1, 1, 1, 1], "xyzt_units": unit_code},
    )


def _is_orthogonal(affine: np.ndarray) -> bool:
    if not is_invertible(affine):
        return False
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)


def _compute_itk_affine(header: Any) -> np.ndarray:
    """ITK takes the spacing from pixdim, and prefers the qform unless the sform is in scanner coordinates."""
    spacing, sform = np.diag([*header["pixdim"][1:4], 1.0]), header.get_sform()
    prefers_sform = not header["qform_code"] or (header["sform_code"] == SCANNER_CODE and _is_orthogonal(sform))
    if header["sform_code"] and is_invertible(sform) and prefers_sform:
        return RAS_TO_LPS @ sform @ (spacing / [*np.linalg.norm(sform[:3, :3], axis=0), 1])
    try:
        return RAS_TO_LPS @ header.get_qform() if header["qform_code"] else spacing
    except ValueError:  # the quaternion is invalid, which matters only without an sform
        return RAS_TO_LPS @ sform


def write_image(path: Path, array: np.ndarray, grid: Grid) -> None:
    """Write (i, j, k) as NIfTI that overlays the scan of `grid` in ITK and in nibabel.

    The two libraries can interpret one header differently, so a NIfTI scan's spatial fields are copied unchanged.
    No other field of the scan is written.
    """
    image = nibabel.Nifti1Image(array, None)
    header, affine = image.header, RAS_TO_LPS @ grid.get_itk_grid().affine
    for name, value in grid.nifti_fields.items():
        header[name] = value
    if not grid.nifti_fields:
        header.set_qform(affine, SCANNER_CODE)
        header.set_sform(affine, SCANNER_CODE)
        header.set_xyzt_units("unknown" if "ITK" in grid.alternatives else "mm")
    elif header["sform_code"] and not header["qform_code"] and not _is_orthogonal(header.get_sform()):
        header.set_qform(header.get_sform(), SCANNER_CODE)  # ITK cannot open a skewed sform without a qform
    # Without a name and a time in the gzip header, equal images give equal files.
    with (
        write_atomically(path) as partial,
        partial.open("wb") as file,
        igzip.IGzipFile("", "wb", fileobj=file, mtime=0) if path.suffix == ".gz" else file as stream,
    ):
        image.to_stream(stream)
