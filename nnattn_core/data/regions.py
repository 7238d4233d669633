"""Regions of cached arrays. A batch names its regions, so that a loader or a GPU can read them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

ArrayOpener = Callable[[Any], Any]  # from a key to a numpy array, a blosc2 array or a tensor, of shape (C, D, H, W)


@dataclass(frozen=True, eq=False)
class Region:
    """A box of `size` (3,) voxels from `start` (3,) in the array named `key`. It may extend beyond that array."""

    key: Hashable
    start: np.ndarray
    size: np.ndarray
    padding_value: int = 0


def crop_array(array: Any, start: np.ndarray, size: np.ndarray, padding_value: int = 0) -> Tensor:
    """Return a padded copy of a box of `array` (C, D, H, W), with its dtype and device. Only that box is read."""
    shape = np.array(array.shape[1:])
    low, high = start.clip(0, shape), (start + size).clip(0, shape)
    overlaps = bool((high > low).all())
    values = torch.as_tensor(array[:, *map(slice, low.tolist(), high.tolist())] if overlaps else array[:, :1, :1, :1])
    result = values.new_full((len(values), *size.tolist()), padding_value)
    if overlaps:
        result[:, *map(slice, (low - start).tolist(), (high - start).tolist())].copy_(values)
    return result


def read_regions(batch: Any, open_array: ArrayOpener) -> Any:
    """Return `batch` with a tensor in place of each `Region`."""

    def read_region(region: Region) -> Tensor:
        return crop_array(open_array(region.key), region.start, region.size, region.padding_value)

    return tree_map_only(Region, read_region, batch)
