"""Cached arrays in nnU-Net's blosc2 layout, from which a patch can be read without decompressing the rest."""

from pathlib import Path

import blosc2
import numpy as np
from isal import isal_zlib
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params

from nnattn_core.files import read_json, write_bytes, write_json

BLOCK_PATCH = (96, 96, 96)  # one block shape for all plans, so that they can share the cache


def write_array(path: Path, array: np.ndarray) -> None:
    """Write (C, D, H, W). It is compressed in memory, since blosc2 does not report a full disk."""
    blocks, chunks = comp_blosc2_params(array.shape, BLOCK_PATCH, array.itemsize)
    settings = {"codec": blosc2.Codec.LZ4, "nthreads": 1}
    content = blosc2.asarray(np.ascontiguousarray(array), chunks=chunks, blocks=blocks, cparams=settings).to_cframe()
    _get_checksum_path(path).unlink(missing_ok=True)
    write_bytes(path, content)
    write_json(_get_checksum_path(path), {"crc32": isal_zlib.crc32(content), "stamp": _get_stamp(path)})


def open_array(path: Path) -> blosc2.NDArray:
    return blosc2.open(str(path), mode="r", dparams={"nthreads": 1})


def verify_array(path: Path) -> Path:
    """Raise if the file is corrupt. It is read in full only if its size or modification time has changed."""
    if not _get_checksum_path(path).exists():  # a truncated file still fails, since blosc2 keeps its index at the end
        array = open_array(path)
        array[tuple(slice(size - 1, size) for size in array.shape)]
        return path
    expected = read_json(_get_checksum_path(path))
    if expected["stamp"] != _get_stamp(path) and isal_zlib.crc32(path.read_bytes()) != expected["crc32"]:
        raise ValueError(f"{path} fails its CRC-32")
    return path


def _get_checksum_path(path: Path) -> Path:
    return path.with_suffix(".crc.json")


def _get_stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
