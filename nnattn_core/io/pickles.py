"""nnDetection's pickles: read without executing code, and written so that any numpy version can read them."""

from __future__ import annotations

import codecs
import io
import math
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.files import validate_file_size, write_atomically


class _Dtype:
    """Accepts only a dtype's name and byte order. `np.dtype` would trust the file's flags and offsets."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(name)
        if self.dtype.kind not in "biufSUO":
            raise pickle.UnpicklingError(f"it holds an array of type {name}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, pickled_dtype, is_fortran, data = state
        if len(data) != math.prod(shape) * (1 if pickled_dtype.dtype.hasobject else pickled_dtype.dtype.itemsize):
            raise pickle.UnpicklingError("an array's size does not match its shape")
        super().__setstate__((version, shape, pickled_dtype.dtype, is_fortran, data))


def _create_empty_array(*_: object) -> _Array:
    return _Array((0,))


ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),  # bytes, before protocol 3
    ("__builtin__", "bytes"): lambda: b"",
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _create_empty_array,
    ("numpy.core.multiarray", "_reconstruct"): _create_empty_array,
    ("numpy.core.multiarray", "scalar"): lambda pickled_dtype, data: np.frombuffer(data, pickled_dtype.dtype).item(),
    ("numpy.core.numeric", "_frombuffer"): lambda data, pickled_dtype, shape, order: np.frombuffer(
        data, pickled_dtype.dtype
    ).reshape(shape, order=order),
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        constructor = ALLOWED_GLOBALS.get((module.replace("numpy._core", "numpy.core"), name))
        if constructor is None:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain data and arrays are allowed")
        return constructor


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # numpy 2 would name numpy._core, which nnDetection's numpy 1.24 lacks.
        return (np.ndarray, ((0,),), item.__reduce__()[2]) if isinstance(item, np.ndarray) else NotImplemented


def read_pickle(path: Path) -> Any:
    validate_file_size(path)
    try:
        return _PlainUnpickler(io.BytesIO(path.read_bytes())).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise InputError(path, f"cannot be read ({error})", "give the file as nnDetection wrote it") from error


def write_pickle(path: Path, content: object) -> None:
    with write_atomically(path) as partial, partial.open("wb") as file:
        _PortablePickler(file, protocol=4).dump(content)
