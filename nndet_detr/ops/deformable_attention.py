"""The sampling step of multi-scale deformable attention: a weighted sum of trilinear samples."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Callable, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnattn_core.ops.fast_paths import append_gradients, is_exporting, verify_fast_path
from nndet_detr.ops.value_maps import ValueMaps

POINTS = 4  # sampling points per head and level
Shapes = Tuple[Tuple[int, ...], ...]
Sampler = Callable[[ValueMaps, Shapes, Tensor, Tensor], Tensor]


def sample_with_grid_sample(value_maps: ValueMaps, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """The reference implementation. Return each head's sum over each value map, as (B, Q, channels of all maps).

    The levels, whose `shapes` are in cells, are divided equally among the `value_maps` (B, cells, heads * c), and
    concatenated along `cells`. A head sums over the levels and points of a value map, with zero padding.
    `locations` is (B, Q, heads, levels, points, 3), normalised per level, and `weights` lacks the last axis.
    """
    (batch, queries, heads), levels_per_map = weights.shape[:3], len(shapes) // len(value_maps)
    grids = (2 * locations - 1).flip(-1).transpose(1, 2).flatten(0, 1).unbind(2)  # grid_sample reverses the axes
    sample_weights = weights.transpose(1, 2).flatten(0, 1).unbind(2)
    sums = []
    for map_index, value_map in enumerate(value_maps):
        levels, parts = range(map_index * levels_per_map, (map_index + 1) * levels_per_map), []
        for level, cells in zip(levels, value_map.split([math.prod(shapes[level]) for level in levels], 1)):
            volume = cells.transpose(1, 2).contiguous().view(batch * heads, -1, *shapes[level])
            samples = F.grid_sample(volume, grids[level][:, None], align_corners=False)  # (B * heads, c, 1, Q, points)
            parts.append((samples * sample_weights[level][:, None, None]).sum(-1))
        sums.append(sum(parts[1:], parts[0]).view(batch, -1, queries))
    return torch.cat(sums, 1).transpose(1, 2)


def _locate_corners(
    shape: tuple[int, ...], heads: int, locations: Tensor, first_row: Tensor, weights: Tensor
) -> list[Tensor]:
    """Return the row indices and weights (N, corners) of the cells around `locations` (3, N)."""
    rows, sample_weights = first_row[None], weights[None]
    for axis, size in enumerate(shape):
        positions = locations[axis] * size - 0.5
        # The two cells are clamped into the map. For a location outside it, their weights fall to zero.
        cells = positions.floor().clamp(0, max(size - 2, 0)) + torch.tensor([[0.0], [1.0]][:size])
        row_stride = torch.tensor(heads * math.prod(shape[axis + 1 :]), dtype=torch.int32)
        rows = (rows[:, None] + cells.int() * row_stride).flatten(0, 1)
        sample_weights = (sample_weights[:, None] * (1 - (positions - cells).abs()).relu()).flatten(0, 1)
    return [rows.t(), sample_weights.t()]


def sample_with_gather(value_maps: ValueMaps, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """`sample_with_grid_sample` for exported graphs. Only the batch size and query count may vary after tracing.

    Not every runtime has a 3D GridSample, and onnxruntime's recomputes each sample's position for every channel.
    """
    (batch, queries), heads, points = weights.shape[:2], int(weights.shape[2]), int(weights.shape[4])
    levels_per_map, sums = len(shapes) // len(value_maps), []
    for map_index, value_map in enumerate(value_maps):
        cells, width = int(value_map.shape[1]), int(value_map.shape[2]) // heads
        by_head, parts = value_map.reshape(-1, width), []
        first_row = torch.arange(batch)[:, None, None, None] * (cells * heads) + torch.arange(heads)[:, None]
        first_row = first_row.int().expand(batch, queries, heads, points).flatten()
        for level in range(map_index * levels_per_map, (map_index + 1) * levels_per_map):
            shape = shapes[level]
            positions = locations[:, :, :, level].reshape(-1, 3).t()
            rows, sample_weights = _locate_corners(
                shape, heads, positions, first_row, weights[:, :, :, level].flatten()
            )
            samples = points * math.prod(min(size, 2) for size in shape)
            parts.append(sample_weights.reshape(-1, 1, samples) @ torch.embedding(by_head, rows.reshape(-1, samples)))
            first_row = first_row + torch.tensor(heads * math.prod(shape), dtype=torch.int32)
        sums.append(sum(parts[1:], parts[0]).reshape(batch, queries, heads * width))
    return torch.cat(sums, -1)


def generate_check_inputs(
    shapes: Shapes, widths: Sequence[int], batch: int, heads: int, centres: Tensor, points: int = POINTS
) -> list[Tensor]:
    """Return seeded random locations, weights and value maps. Points are about two cells from `centres` (Q, 3)."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor(shapes)[:, None]
    positions = (
        centres[:, None, None, None] * sizes + 2 * normal(batch, len(centres), heads, len(shapes), points, 3) - 0.5
    )
    # The gradient is discontinuous at a cell's centre, where rounding of a location would decide a comparison.
    locations = (positions.floor() + (positions % 1).clamp(0.001, 0.999) + 0.5) / sizes
    weights = normal(positions.shape[:-1]).flatten(3).softmax(-1).view(positions.shape[:-1])
    cells = sizes.prod(-1).view(len(widths), -1).sum(1).tolist()
    return [locations, weights, *(normal(batch, count, heads * width) for count, width in zip(cells, widths))]


def compute_check_outputs(sampler: Sampler, shapes: Shapes, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the output of `sampler` on `generate_check_inputs`, and the gradient of each input."""
    locations, weights, *value_maps = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return append_gradients([sampler(ValueMaps(value_maps), shapes, locations, weights)], *([leaf] for leaf in leaves))


def _sample_with_triton(value_maps: ValueMaps, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    from nndet_detr.ops.deformable_attention_triton import sample_with_triton  # here, because Triton may be missing

    return sample_with_triton(value_maps, shapes, locations, weights)


@lru_cache(maxsize=None)
def select_gpu_sampler(device: torch.device, heads: int, levels: int, widths: tuple[int, ...]) -> Sampler:
    """Return the Triton kernel if, compiled for these sizes, it matches the reference's outputs and gradients."""
    shapes = tuple((max(1, 3 - level), 5 + level, 4) for level in range(levels))

    def compute_outputs(sampler: Sampler) -> list[Tensor]:
        inputs = generate_check_inputs(shapes, widths, 2, heads, torch.linspace(0, 1, 15).view(5, 3))
        return compute_check_outputs(sampler, shapes, [tensor.to(device) for tensor in inputs])

    is_verified = verify_fast_path(
        "triton", partial(compute_outputs, _sample_with_triton), partial(compute_outputs, sample_with_grid_sample), 1e-4
    )
    return _sample_with_triton if is_verified else sample_with_grid_sample


def sample_values(value_maps: ValueMaps, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Compute `sample_with_grid_sample` with the fastest implementation for the device."""
    sampler: Sampler = sample_with_grid_sample
    if is_exporting():
        sampler = sample_with_gather
    elif weights.is_cuda and weights.dtype == torch.float32:
        heads = weights.shape[2]
        widths = tuple(value_map.shape[2] // heads for value_map in value_maps)
        sampler = select_gpu_sampler(weights.device, heads, len(shapes), widths)
    return sampler(value_maps, shapes, locations, weights)
