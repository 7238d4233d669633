"""Warping and noise for patches, on any device and without host synchronisation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def build_sampling_grid(region: Tensor, to_region: np.ndarray, patch: Sequence[int]) -> Tensor:
    """Return `grid_sample`'s grid in `region` (C, D, H, W). `to_region` (3, 3) maps offsets from the patch's centre."""
    steps = (2 * to_region / np.array(region.shape[1:])[:, None])[::-1]  # grid_sample takes the axes in reverse
    offsets = np.concatenate([np.outer(np.arange(size) - (size - 1) / 2, step) for size, step in zip(patch, steps.T)])
    depth_offsets, height_offsets, width_offsets = (
        torch.from_numpy(offsets).float().to(region.device, non_blocking=True).split(list(patch))
    )
    # Broadcast addition of rows is much faster than a matrix product over coordinate triples.
    grid = (depth_offsets[:, None] + width_offsets).flatten(1)[:, None] + height_offsets.repeat(1, len(width_offsets))
    return grid.view(1, *patch, 3)


def sample_region(region: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `region` at `grid`, with zero padding."""
    return F.grid_sample(region[None], grid, mode, align_corners=False)[0]


def add_noise(channels: Tensor | Sequence[Tensor], deviations: Sequence[float], seed: int) -> None:
    generator = torch.Generator(channels[0].device).manual_seed(seed)
    for channel, deviation in zip(channels, deviations):
        channel.add_(torch.empty_like(channel).normal_(0, deviation, generator=generator))
