"""Sending a scan to a GPU and normalising it there. `apply_weights` then resamples it on that device."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.normalization.default_normalization_schemes import CTNormalization
from torch import Tensor

from nnattn_core.data.preprocessing import normalise_scan, resample_image
from nnattn_core.device import get_free_bytes
from nnattn_core.ops.fast_paths import verify_fast_path

WORKING_COPIES = 4  # the normalised scan, and a matrix product's input, transposed input and output
MAX_FREE_MEMORY_FRACTION = 0.25  # the network runs on the previous scan meanwhile


def _send_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` in its own dtype and memory order. Converting and transposing it is much faster on `device`."""
    reversed_axes = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    values = np.flip(array, reversed_axes).astype(array.dtype.newbyteorder("="), copy=False)
    return torch.tensor(values, device=device).float().flip(reversed_axes)


def normalise_on_device(
    scan: np.ndarray, schemes: Sequence[Any], mask: np.ndarray | None, device: torch.device
) -> Tensor:
    """Return `normalise_scan(scan, schemes, mask)` on `device`. Schemes other than CT's run on the CPU."""
    image = torch.empty(scan.shape, dtype=torch.float32, device=device)
    for values, channel, scheme in zip(image, scan, schemes):
        if isinstance(scheme, CTNormalization):
            foreground = scheme.intensityproperties
            values.copy_(_send_array(channel, device))
            values.clamp_(foreground["percentile_00_5"], foreground["percentile_99_5"])
            values.sub_(foreground["mean"]).div_(max(foreground["std"], 1e-8))
        else:
            values.copy_(torch.from_numpy(normalise_scan(channel[None], [scheme], mask)[0]))
    return image


@cache
def verify_device_preprocessing(device: torch.device) -> bool:
    """Return whether normalising and resampling a small reoriented CT scan on `device` matches the CPU."""
    scan = np.random.default_rng(0).integers(-1000, 1000, (1, 40, 36, 12), np.int16).transpose(0, 3, 2, 1)[:, :, ::-1]
    foreground = {"mean": 40.0, "std": 200.0, "percentile_00_5": -500.0, "percentile_99_5": 600.0}
    schemes, shape = [CTNormalization(False, foreground)], (20, 24, 32)
    return verify_fast_path(
        "preprocessing",
        lambda: [resample_image(normalise_on_device(scan, schemes, None, device), shape)],
        lambda: [torch.from_numpy(resample_image(normalise_scan(scan, schemes, None), shape))],
        1e-5,
    )


def to_host_array(image: np.ndarray | Tensor) -> np.ndarray:
    return image if isinstance(image, np.ndarray) else image.contiguous().cpu().numpy()


def can_preprocess_on(device: torch.device, scan_shape: Sequence[int], resampled_shape: Sequence[int]) -> bool:
    """Return whether `device` is a verified GPU with memory for a scan of `scan_shape` (C, D, H, W)."""
    voxel_count = scan_shape[0] * max(math.prod(scan_shape[1:]), math.prod(resampled_shape))
    has_memory = 4 * WORKING_COPIES * voxel_count < MAX_FREE_MEMORY_FRACTION * get_free_bytes(device)
    return has_memory and verify_device_preprocessing(device)
