"""The masks of all of a scan's detections. A label image cannot replace them, since they may overlap."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.files import write_atomically
from nnattn_core.masks import Mask, to_object_array


def write_mask_archive(path: Path, masks: np.ndarray) -> None:
    starts = np.array([mask.start for mask in masks], int).reshape(-1, 3)
    shapes = np.array([mask.values.shape for mask in masks], int).reshape(-1, 3)
    bits = np.concatenate([np.zeros(0, np.uint8), *(np.packbits(mask.values) for mask in masks)])
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, starts=starts, shapes=shapes, bits=bits)


def read_mask_archive(path: Path, mask_count: int, remedy: str) -> np.ndarray:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            starts, shapes, bits = archive["starts"], archive["shapes"], archive["bits"]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(path, f"cannot be read ({error})", remedy) from error
    if len(starts) != mask_count:
        raise InputError(path, f"has {len(starts)} masks for {mask_count} detections", remedy)
    parts = np.split(bits, np.cumsum(-(-shapes.prod(1) // 8)))
    return to_object_array(
        [
            Mask(start, np.unpackbits(part, count=shape.prod()).view(bool).reshape(shape))
            for start, shape, part in zip(starts, shapes, parts)
        ]
    )
