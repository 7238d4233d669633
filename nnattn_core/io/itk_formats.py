"""NRRD and MetaImage, through SimpleITK.

The text header is also parsed here, since ITK exposes neither units, data files nor encoding, and verifies neither
the size nor the checksum of the data.
"""

import bz2
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.image_checks import CHUNK_BYTES, build_checked_grid, require_byte_count

NRRD_SUFFIXES = (".nrrd", ".nhdr")
MAX_HEADER_BYTES = 2**24
MAX_DATA_FILES = 2**16
MILLIMETRES_BY_UNIT = {
    **dict.fromkeys(("", "?", "mm", "millimeter", "millimetre", "pixel", "voxel", "px", "unknown", "none"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}
MAX_ITEM_BYTES = 8


@dataclass(frozen=True)
class TextHeader:
    """`fields` has lower-case keys without spaces. The voxels follow at `byte_count`, unless `data_names` is given."""

    path: Path
    fields: dict[str, str]
    byte_count: int
    data_names: list[str]

    @property
    def is_nrrd(self) -> bool:
        return self.path.suffix.lower() in NRRD_SUFFIXES

    @property
    def encoding(self) -> str:
        """`gzip`, `bzip2`, `zlib`, `text` or `raw`."""
        if self.is_nrrd:
            name = self.fields.get("encoding", "raw").lower()
            return {"gz": "gzip", "bz2": "bzip2", "ascii": "text", "txt": "text", "hex": "text"}.get(name, name)
        if self.fields.get("compresseddata", "").lower().startswith(("t", "1")):
            return "zlib"
        return "text" if self.fields.get("binarydata", "").lower().startswith(("f", "0")) else "raw"


def read_text_header(path: Path) -> TextHeader:
    is_nrrd = path.suffix.lower() in NRRD_SUFFIXES
    fields: dict[str, str] = {}
    separator, data_key = (":=?", "datafile") if is_nrrd else ("=", "elementdatafile")
    listed_names = []
    with path.open("rb") as file:
        while line := file.readline(MAX_HEADER_BYTES - file.tell()):
            text = os.fsdecode(line).strip()
            if is_nrrd and not text:
                break
            if fields.get(data_key, "").startswith("LIST"):
                listed_names += [text] if text else []
            elif not text.startswith("#") and len(parts := re.split(separator, text, maxsplit=1)) == 2:
                fields[parts[0].replace(" ", "").lower()] = parts[1].strip()
                if not is_nrrd and not fields.get(data_key, "LIST").startswith("LIST"):
                    break
        return TextHeader(path, fields, file.tell(), listed_names or _expand_data_names(fields.get(data_key, "LOCAL")))


def _expand_data_names(value: str) -> list[str]:
    """`value` is LOCAL, one file name, or a printf pattern followed by the first index, the last and the step."""
    if value.upper() == "LOCAL":
        return []
    if match := re.fullmatch(r"(.*%\d*d\S*) +(-?\d+) +(-?\d+)(?: +(-?\d+))?(?: +\d+)?", value):
        first, last, step = int(match[2]), int(match[3]), int(match[4] or 1)
        return [match[1] % index for index in range(first, last + (1 if step > 0 else -1), step)[:MAX_DATA_FILES]]
    return [value]


def list_data_files(path: Path) -> list[Path]:
    """Return the files beside a detached header (`.mhd`, `.nhdr`) that store its voxels."""
    if path.suffix.lower() in (*NRRD_SUFFIXES, ".mha", ".mhd"):
        with suppress(OSError, TypeError, ValueError):  # reading the image reports a corrupt header
            return [path.parent / name for name in read_text_header(path).data_names]
    return []


def read_segment_names(path: Path) -> dict[int, str]:
    """Return the name of each label value, as 3D Slicer records it in an NRRD segmentation."""
    fields = read_text_header(path).fields if path.suffix.lower() in NRRD_SUFFIXES else {}
    return {
        int(value): fields.get(f"{match[1]}_name", "")
        for key, value in fields.items()
        if (match := re.fullmatch(r"(segment\d+)_labelvalue", key)) and value.isdecimal()
    }


def read_with_itk(path: Path, header_only: bool) -> tuple[np.ndarray, Grid]:
    import SimpleITK as sitk  # here, since it takes 90 MB that NIfTI files do not need

    header, reader = read_text_header(path), sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")  # ITK would not match `.MHA`
    with _prepare_for_itk(header) as readable_path:
        reader.SetFileName(str(readable_path))
        reader.ReadImageInformation()
        components = reader.GetNumberOfComponents()
        grid = build_itk_grid(path, reader, components)
        if (scale := _parse_unit_scale(header)) != 1:
            affine = np.diag([scale, scale, scale, 1]) @ grid.affine
            grid = replace(grid, affine=affine, alternatives={"ITK": grid.affine})
        if header_only:
            return np.empty(0), grid
        if header.encoding != "bzip2":  # that was verified when it was staged
            item_bytes = sitk.Image([1] * 3, reader.GetPixelID()).GetSizeOfPixelComponent()
            value_count = math.prod(reader.GetSize()) * components
            _verify_data(header, value_count * (1 if header.encoding == "text" else item_bytes))
        array = sitk.GetArrayFromImage(reader.Execute())
    return reorder_itk_array(array, grid, components), grid


def build_itk_grid(path: object, image: Any, component_count: int) -> Grid:
    """`image` is a SimpleITK `Image` or `ImageFileReader`."""
    axes, affine = image.GetDimension(), np.eye(4)
    if axes >= 3:
        affine[:3, :3] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, :3]
        affine[:3, 3] = image.GetOrigin()[:3]
    shape = [*image.GetSize(), *([component_count] if component_count > 1 and axes >= 3 else [])]
    return build_checked_grid(path, shape, affine)


def reorder_itk_array(array: np.ndarray, grid: Grid, component_count: int) -> np.ndarray:
    """Return a view (C, i, j, k) of an array in SimpleITK's axis order."""
    array = np.moveaxis(array, -1, 0) if component_count > 1 else array.reshape(-1, *grid.shape[::-1])
    return array.transpose(0, 3, 2, 1)


def _parse_unit_scale(header: TextHeader) -> float:
    """Return the millimetres in one unit of length. ITK ignores a header's units."""
    fields = header.fields
    if not header.is_nrrd:
        units = [fields.get("distanceunits", "")]
    elif "spaceunits" in fields:
        units = re.findall(r'"([^"]*)"', fields["spaceunits"])[:3]
    else:  # `units` has an entry for each array axis, also for that of the channels or of time
        units = [unit for unit in re.findall(r'"([^"]+)"', fields.get("units", "")) if _get_unit_scale(unit)]
    scale, *other_scales = {_get_unit_scale(unit) for unit in units or [""]}
    if scale is None or other_scales:
        cause = f"gives its spacing in the unknown or mixed units {units}"
        raise InputError(header.path, cause, "save it with the spacing in millimetres")
    return scale


def _get_unit_scale(unit: str) -> float | None:
    return MILLIMETRES_BY_UNIT.get(unit.strip().casefold().removesuffix("s"))


def _list_data_sources(header: TextHeader) -> list[tuple[Path, int]]:
    """Return each file that stores voxels, with the offset at which they start."""
    paths = [header.path.parent / name for name in header.data_names]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise InputError(header.path, f"names the missing data file {missing[0]}", "copy it beside the header")
    return [(path, 0) for path in paths] or [(header.path, header.byte_count)]


def _iterate_decompressed(header: TextHeader) -> Iterator[bytes]:
    """Yield the data in chunks. Each decompressor raises at the end of its stream if the checksum is wrong."""
    for path, offset in _list_data_sources(header):
        with path.open("rb") as file:
            file.seek(offset)
            for _ in range(int(header.fields.get("lineskip", 0))):
                if not file.readline(CHUNK_BYTES):
                    break
            if header.encoding == "zlib":
                file.seek(max(int(header.fields.get("headersize", 0)), offset))
                decompressor = isal_zlib.decompressobj(isal_zlib.MAX_WBITS + 16 * (file.peek(2)[:2] == b"\x1f\x8b"))
                while not decompressor.eof:
                    if not (compressed := file.read(2**14)):  # deflate expands this to 17 MB at most
                        raise EOFError("the compressed data is truncated")
                    yield decompressor.decompress(compressed)
            else:
                with bz2.BZ2File(file) if header.encoding == "bzip2" else igzip.IGzipFile(fileobj=file) as stream:
                    yield from iter(lambda: stream.read(CHUNK_BYTES), b"")


def _verify_data(header: TextHeader, expected_bytes: int) -> None:
    if header.encoding in ("gzip", "zlib"):
        actual_bytes = sum(map(len, _iterate_decompressed(header)))
    else:
        actual_bytes = sum(path.stat().st_size - offset for path, offset in _list_data_sources(header))
    require_byte_count(header.path, actual_bytes, expected_bytes)


@contextmanager
def _prepare_for_itk(header: TextHeader) -> Iterator[Path]:
    """Yield a path that ITK can read. It has no bzip2, and aborts the process on a name that is not UTF-8."""
    path = header.path
    if header.encoding != "bzip2" and os.fsencode(path) == str(path).encode(errors="replace"):
        yield path
        return
    with TemporaryDirectory() as directory:
        staged_path = Path(directory, f"staged{path.suffix.lower()}")
        if header.encoding == "bzip2":
            _write_uncompressed_nrrd(header, staged_path)
        else:
            staged_path.symlink_to(path.absolute())
            for name in {Path(name).parts[0] for name in header.data_names} - {os.sep, os.pardir}:
                Path(directory, name).symlink_to(path.absolute().parent / name)
        yield staged_path


def _write_uncompressed_nrrd(header: TextHeader, output_path: Path) -> None:
    sizes = [int(size) for size in header.fields["sizes"].split()]
    build_checked_grid(header.path, sizes, np.eye(4))
    with header.path.open("rb") as file:
        text = re.split(rb"(?im)^data ?file: *LIST", file.read(header.byte_count))[0]
    text = re.sub(rb"(?im)^(encoding|data ?file|line ?skip):.*\n?", b"", text).rstrip()
    voxel_count, byte_count = math.prod(sizes), 0
    with output_path.open("wb") as output:
        output.write(text + b"\nencoding: raw\n\n")
        for chunk in _iterate_decompressed(header):
            if (byte_count := byte_count + output.write(chunk)) > voxel_count * MAX_ITEM_BYTES + CHUNK_BYTES:
                raise ValueError(f"it contains more data than its sizes {sizes} need")
    require_byte_count(header.path, byte_count, voxel_count)
