"""Scans that are already in memory, as sources for the readers: SimpleITK and nibabel images, and arrays."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import isal_zlib
from nibabel.spatialimages import SpatialImage

from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest
from nnattn_core.geometry import RAS_TO_LPS, Grid
from nnattn_core.io.image_checks import build_checked_grid, translate_read_errors
from nnattn_core.io.itk_formats import build_itk_grid, reorder_itk_array
from nnattn_core.io.nifti import read_nibabel_image
from nnattn_core.io.sources import Notify, ScanSource

if TYPE_CHECKING:
    import SimpleITK as sitk
    from numpy.typing import ArrayLike
    from PIL.Image import Image

    type ChannelInput = (
        str | os.PathLike[str] | sitk.Image | SpatialImage | Image | ArrayLike | tuple[ArrayLike, ArrayLike]
    )
    type ScanInput = ChannelInput | Sequence[ChannelInput]

AFFINE_REMEDY = "give nibabel's 4 x 4 matrix from the indices (i, j, k) to RAS millimetres"


@dataclass(frozen=True, eq=False, repr=False)
class MemoryScan(ScanSource):
    """`voxels` (C, i, j, k) may be a view of the caller's array. `file` is where a nibabel image was loaded from."""

    location: str
    voxels: np.ndarray
    grid: Grid
    file: Path | None = None

    @property
    def name(self) -> str:
        return self.location

    @cached_property
    def digest(self) -> str:
        """Identifies the grid and all voxels. A CRC-32 for each of 16 chunks is much faster than SHA-256."""
        chunks = np.array_split(self.voxels.ravel(order="K").view(np.uint8), 16)
        return compute_digest(
            [isal_zlib.crc32(chunk.data) for chunk in chunks], self.voxels.strides, self.grid.to_json()
        )

    def list_files(self) -> list[Path]:
        return [self.file] if self.file else []

    def read_volume(self, header_only: bool, notify: Notify) -> tuple[np.ndarray, Grid]:
        return np.empty(0) if header_only else self.voxels, self.grid

    def __repr__(self) -> str:
        return self.location


def is_simpleitk_image(image: object) -> bool:
    return isinstance(image, getattr(sys.modules.get("SimpleITK"), "Image", ()))  # its import takes 90 MB


def to_array(location: str, values: Any) -> np.ndarray:
    """Convert an array, or a torch tensor on any device."""
    if not hasattr(values, "__array__"):
        remedy = "give a path, a SimpleITK or nibabel image, or an array"
        raise InputError(location, f"is of type {type(values).__name__}", remedy)
    if np.ma.is_masked(values):
        raise InputError(location, "has masked elements", "fill them with the background value")
    with translate_read_errors(location, "an array", "convert it to a numpy array"):
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _is_pair(image: Any) -> bool:
    """Return whether `image` is an array with its affine, and not two channels."""
    if not (isinstance(image, list | tuple) and len(image) == 2 and hasattr(image[0], "__array__")):
        return False
    return isinstance(image[1], list) or getattr(image[1], "ndim", None) == 2


def open_channels(image: Any, affine: Any, channel_count: int) -> list[Path | MemoryScan]:
    """Return the sources of a model's `image` and `affine`, in channel order. Paths are not opened."""
    items = list(image) if isinstance(image, list | tuple) and not _is_pair(image) else [image]
    if not items:
        raise InputError("The image", "is an empty list", "give one image for each channel")
    if len(items) == 1:
        return [_open_channel("The image", items[0], affine, channel_count)]
    return [_open_channel(f"Channel {index}", item, affine, 1) for index, item in enumerate(items)]


def _open_channel(location: Any, image: Any, affine: Any, channel_count: int) -> Path | MemoryScan:
    has_geometry = isinstance(image, str | os.PathLike | SpatialImage) or is_simpleitk_image(image) or _is_pair(image)
    if not has_geometry:
        return _open_array(location, to_array(location, image), affine, channel_count)
    if affine is not None:
        raise InputError(location, "has its own geometry, and `affine` is given too", "omit `affine`")
    if _is_pair(image):
        return _open_channel(location, image[0], image[1], channel_count)
    if isinstance(image, str | os.PathLike):
        return Path(image)
    with translate_read_errors(location, remedy="load it again"):
        if isinstance(image, SpatialImage):
            file = Path(name).absolute() if (name := image.get_filename()) else None
            return MemoryScan(location, *read_nibabel_image(location, image), file)
        component_count = image.GetNumberOfComponentsPerPixel()
        grid = build_itk_grid(location, image, component_count)
        voxels = sys.modules["SimpleITK"].GetArrayViewFromImage(image)  # the caller holds `image` during the call
        return MemoryScan(location, reorder_itk_array(voxels, grid, component_count), grid)


def _open_array(location: str, array: np.ndarray, affine: Any, channel_count: int) -> MemoryScan:
    if affine is None:
        raise InputError(location, "is an array without an affine", AFFINE_REMEDY)
    with translate_read_errors("The affine", "a matrix", AFFINE_REMEDY):
        matrix = np.array(to_array("The affine", affine) if hasattr(affine, "detach") else affine, float)
    if matrix.shape != (4, 4):
        raise InputError("The affine", f"has shape {list(matrix.shape)}", AFFINE_REMEDY)
    if not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise InputError("The affine", f"has the last row {matrix[3].tolist()}, not [0, 0, 0, 1]", AFFINE_REMEDY)
    if array.ndim == 4 and len(array) == channel_count:
        if array.shape[3] == channel_count:
            cause = f"has shape {list(array.shape)}, so its {channel_count} channel(s) could be first or last"
            raise InputError(location, cause, "give a list with a 3D array for each channel")
        array = np.moveaxis(array, 0, 3)
    grid = build_checked_grid(location, array.shape, RAS_TO_LPS @ matrix)
    return MemoryScan(location, array[None] if array.ndim == 3 else np.moveaxis(array, 3, 0), grid)
