"""The voxel transforms of augmentation, on any device and without host synchronisation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nnattn_core.ops.augmentation import add_noise, build_sampling_grid, sample_region
from nnattn_core.ops.fast_paths import verify_fast_path

EPSILON = 1e-7
# Each row has one entry that is an odd number of tenths, so no sample lies within 0.05 of a tie between two voxels.
CHECK_WARP = ((0.9, 0.2, 0.0), (-0.2, -1.1, 0.4), (0.2, 0.0, 0.7))


class IntensityParameters(NamedTuple):
    """Intensity transforms in the order of application, each with one value per channel, or empty to skip it.

    `noise` is a standard deviation, drawn with `seed`. A negative `gamma` applies to the inverted image.
    """

    noise: Sequence[float] = ()
    brightness: Sequence[float] = ()
    contrast: Sequence[float] = ()
    gamma: Sequence[float] = ()
    seed: int = 0


class Crop(NamedTuple):
    """A `region` (C, D, H, W) of a scan, and the augmentation parameters that turn it into a patch.

    `to_region` (3, 3) maps offsets from the patch's centre to the region's. The parameters are Python numbers, so
    that they stay on the host when `region` is copied to a device. `instances` is the same region of the case's
    instance map, whose values index `patch_ids`. Both regions are a `Region` until they are read, and then a tensor.
    """

    region: Any
    to_region: Sequence[Sequence[float]]
    intensity: IntensityParameters
    instances: Any = None
    patch_ids: Tensor | None = None


def _adjust_contrast(image: Tensor, contrast: float) -> None:
    """Scale about the mean, and clamp to the original range."""
    mean, (low, high) = image.mean(), image.aminmax()
    image.sub_(mean).mul_(contrast).add_(mean).clamp_(low, high)


def _adjust_gamma(image: Tensor, gamma: float) -> None:
    """Apply a gamma transform that preserves the mean and standard deviation."""
    mean, deviation, (low, high) = image.mean(), image.std(), image.aminmax()
    start, end = (low, high) if gamma > 0 else (high, low)
    image.sub_(start).abs_().div_((high - low).clamp(min=EPSILON)).pow_(abs(gamma)).mul_(end - start)
    image.sub_(image.mean()).mul_(deviation / image.std().clamp(min=EPSILON)).add_(mean)


def apply_augmentation(crop: Crop, patch: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """Return the patch (C, D, H, W) and its instance map, on the region's device."""
    region, to_region, intensity, instances = crop.region, np.array(crop.to_region), crop.intensity, crop.instances
    if region.shape[1:] == tuple(patch) and np.array_equal(np.abs(to_region), np.eye(3)):
        axes = (1 + np.flatnonzero(to_region.diagonal() < 0)).tolist()
        image = region.flip(axes)  # always a copy
        instances = None if instances is None else instances.flip(axes)
    else:
        grid = build_sampling_grid(region, to_region, patch)
        image = sample_region(region, grid)
        instances = None if instances is None else sample_region(instances.float(), grid, "nearest")
    if instances is not None:
        assert crop.patch_ids is not None
        instances = crop.patch_ids.take(instances.long())
    if intensity.noise:
        add_noise(image, intensity.noise, intensity.seed)
    transforms = (
        (Tensor.mul_, intensity.brightness),
        (_adjust_contrast, intensity.contrast),
        (_adjust_gamma, intensity.gamma),
    )
    for transform, values in transforms:
        for channel, value in zip(image, values):
            transform(channel, value)
    return image, instances


def verify_device_augmentation(device: torch.device) -> bool:
    """Whether `apply_augmentation` gives the same patches and instance maps on `device` as on the CPU."""
    generator, patch = torch.Generator().manual_seed(0), (8, 10, 12)
    region = torch.randn(2, 12, 14, 16, generator=generator)
    instances = torch.randint(-1, 3, (2, 12, 14, 16), generator=generator, dtype=torch.int8)
    patch_ids = torch.tensor([0, 2, 1, -1], dtype=torch.int16)
    intensity = IntensityParameters((1e-6, 1e-6), (0.8, 1.2), (1.2, 0.8), (1.4, -1.2))  # each device has its own noise
    crops = [
        Crop(region, CHECK_WARP, intensity, instances, patch_ids),
        Crop(region[:, :8, :10, :12], np.diag([1, -1, -1]).tolist(), intensity, instances[:, :8, :10, :12], patch_ids),
    ]

    def augment_patches(target_device: torch.device) -> list[Tensor]:
        device_crops = tree_map_only(Tensor, lambda tensor: tensor.to(target_device), crops)
        return tree_leaves([apply_augmentation(crop, patch) for crop in device_crops])

    return verify_fast_path(
        "augmentation", partial(augment_patches, device), partial(augment_patches, torch.device("cpu")), 1e-4
    )
