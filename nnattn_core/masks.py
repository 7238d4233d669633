"""Instance masks, each stored only within a box, so that their cost follows the objects' volume."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mask:
    """A 3D array of `values` whose first voxel has the index `start` (3,) in the scan."""

    start: np.ndarray
    values: np.ndarray

    @property
    def stop(self) -> np.ndarray:
        return self.start + self.values.shape

    @property
    def region(self) -> tuple[slice, ...]:
        """The index of `values` in the scan."""
        return tuple(map(slice, self.start.tolist(), self.stop.tolist()))

    def crop_values(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return a view of the scan's voxels from `start` to `stop`, which must lie within the mask's box."""
        return self.values[tuple(map(slice, start - self.start, stop - self.start))]


def to_object_array(masks: Sequence[Mask]) -> np.ndarray:
    """(N,), so that masks are indexed together with their boxes."""
    return np.fromiter(masks, object, len(masks))


@dataclass(frozen=True)
class CompressedMask:
    """A boolean (i, j, k) array as compressed bits, so that those of all cases fit in memory."""

    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def from_array(mask: np.ndarray) -> CompressedMask:
        return CompressedMask(mask.shape, zlib.compress(np.packbits(mask.ravel(order="F")).tobytes(), 1))

    def to_array(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(self.data), np.uint8), count=math.prod(self.shape))
        return bits.view(bool).reshape(self.shape, order="F")
