"""Sinusoidal position encoding."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from nndet_detr.models.heads import get_spatial_shape


def encode_positions(fractions: Tensor, width: int) -> Tensor:
    """Encode (..., n) values in [0, 1] as (..., width): for each value, sines and cosines of increasing period."""
    pairs = math.ceil(int(width) / (2 * int(fractions.shape[-1])))
    angles = 2 * math.pi * fractions[..., None] / 10000 ** (torch.arange(pairs, device=fractions.device) / pairs)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)[..., :width]


def compute_cell_coordinates(shape: Sequence[int], offset: float, device: torch.device) -> Tensor:
    """Return (cells, 3): each cell's index plus `offset`, divided by `shape`."""
    axes = [(torch.arange(length, device=device) + offset) / length for length in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)


def encode_map_positions(feature_map: Tensor, width: int) -> Tensor:
    """Return the position encoding (1, cells, width) of `feature_map` (B, c, D, H, W). Cell indices start at 1."""
    return encode_positions(compute_cell_coordinates(get_spatial_shape(feature_map), 1, feature_map.device), width)[
        None
    ]
