"""Deformable attention as one Triton kernel for each direction. It does not materialise the sampled values.

Importing this needs Triton. The values' gradient is summed atomically, in no fixed order, as in `grid_sample`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types.

from __future__ import annotations

import itertools
import math
from typing import Any, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnattn_core.ops.constants import get_constant
from nndet_detr.ops.deformable_attention import Shapes
from nndet_detr.ops.value_maps import ValueMaps

TILE_ELEMENTS = 1024  # elements of one program: (query, head) pairs x 8 corners x channels


@triton.jit
def _interpolate_axis(fractions, size, corner_offset):
    """Return each corner's index along one axis, its validity, its interpolation weight and that weight's slope."""
    position = tl.minimum(tl.maximum(fractions * size - 0.5, -2.0), size + 1.0)[:, None]  # so that it fits an integer
    low = tl.floor(position)
    cell = low.to(tl.int32) + corner_offset
    inside = (cell >= 0) & (cell < size)
    return (
        cell,
        inside,
        tl.where(corner_offset == 1, position - low, 1 - (position - low)),
        (2 * corner_offset - 1) * size,
    )


# One binary serves all sizes, so the one that was checked is the one that runs.
@triton.jit(do_not_specialize=["pair_count", "query_count", "cell_count", "first_level"])
def sample_kernel(
    value_map,
    levels,
    locations,
    weights,
    output,
    value_gradient,
    location_gradient,
    weight_gradient,
    pair_count,
    query_count,
    cell_count,
    first_level,
    HEADS: tl.constexpr,
    LEVELS: tl.constexpr,
    MAP_LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A pair is one head of one query. Forward, `output` (pairs, WIDTH) is written; backward, it holds the gradient."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_pair, lane, corner = pair < pair_count, tl.arange(0, LANES), tl.arange(0, 8)[None, :]
    output_pointer, output_mask = (
        output + pair[:, None] * WIDTH + lane[None, :],
        is_pair[:, None] & (lane < WIDTH)[None, :],
    )
    first_row = (pair // HEADS // query_count * cell_count * HEADS + pair % HEADS)[:, None]
    output_tile = tl.load(output_pointer, output_mask, 0.0) if BACKWARD else tl.zeros((BLOCK, LANES), tl.float32)
    for index in range(MAP_LEVELS * POINTS):
        level = levels + 4 * (first_level + index // POINTS)
        depth, height, width, start = tl.load(level), tl.load(level + 1), tl.load(level + 2), tl.load(level + 3)
        sample = (pair * LEVELS + first_level) * POINTS + index
        weight = tl.load(weights + sample, is_pair, 0.0)
        z, in_z, weight_z, slope_z = _interpolate_axis(
            tl.load(locations + 3 * sample, is_pair, 0.0), depth, corner // 4
        )
        y, in_y, weight_y, slope_y = _interpolate_axis(
            tl.load(locations + 3 * sample + 1, is_pair, 0.0), height, corner // 2 % 2
        )
        x, in_x, weight_x, slope_x = _interpolate_axis(
            tl.load(locations + 3 * sample + 2, is_pair, 0.0), width, corner % 2
        )
        row = first_row + (start + (z * height + y) * width + x).to(tl.int64) * HEADS
        entries = row[:, :, None] * WIDTH + lane[None, None, :]
        mask = (in_z & in_y & in_x)[:, :, None] & output_mask[:, None, :]
        values, corner_weight = tl.load(value_map + entries, mask, 0.0), weight_z * weight_y * weight_x
        if BACKWARD:
            tl.atomic_add(
                value_gradient + entries,
                (corner_weight * weight[:, None])[:, :, None] * output_tile[:, None, :],
                mask,
                "relaxed",
            )
            products = tl.sum(values * output_tile[:, None, :], 2)
            tl.store(weight_gradient + sample, tl.sum(products * corner_weight, 1), is_pair)
            tl.store(
                location_gradient + 3 * sample, weight * tl.sum(products * slope_z * weight_y * weight_x, 1), is_pair
            )
            tl.store(
                location_gradient + 3 * sample + 1,
                weight * tl.sum(products * weight_z * slope_y * weight_x, 1),
                is_pair,
            )
            tl.store(
                location_gradient + 3 * sample + 2,
                weight * tl.sum(products * weight_z * weight_y * slope_x, 1),
                is_pair,
            )
        else:
            output_tile += tl.sum(values * (corner_weight * weight[:, None])[:, :, None], 1)
    if not BACKWARD:
        tl.store(output_pointer, output_tile, output_mask)


def _launch_kernel(shapes: Shapes, index: int, value_maps: Sequence[Tensor], *tensors: Tensor, backward: bool) -> None:
    """Run the kernel for one of `value_maps`. `tensors` are its arguments from `locations` to `weight_gradient`."""
    value_map, (batch, query_count, heads, _, points), levels_per_map = (
        value_maps[index],
        tensors[1].shape,
        len(shapes) // len(value_maps),
    )
    starts = [0, *itertools.accumulate(map(math.prod, shapes))]
    levels = tuple(
        (*shape, starts[level] - starts[level - level % levels_per_map]) for level, shape in enumerate(shapes)
    )
    pair_count, width = batch * query_count * heads, value_map.shape[2] // heads
    lanes = triton.next_power_of_2(width)
    block = max(1, TILE_ELEMENTS // (8 * lanes))
    sizes = (
        pair_count,
        query_count,
        value_map.shape[1],
        index * levels_per_map,
        heads,
        len(shapes),
        levels_per_map,
        points,
        width,
    )
    with torch.cuda.device_of(value_map):  # Triton launches on the current device
        sample_kernel[(triton.cdiv(pair_count, block),)](
            value_map, get_constant(levels, value_map.device, torch.int32), *tensors, *sizes, lanes, block, backward
        )


class _DeformableSampling(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, shapes: Shapes, locations: Tensor, weights: Tensor, *value_maps: Tensor
    ) -> tuple[Tensor, ...]:
        context.shapes = shapes
        context.save_for_backward(locations, weights, *value_maps)
        parts = [value_map.new_empty(*weights.shape[:2], value_map.shape[2]) for value_map in value_maps]
        for index, output in enumerate(parts):
            _launch_kernel(
                shapes, index, value_maps, locations, weights, output, output, output, output, backward=False
            )
        return (torch.cat(parts, -1), *value_maps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, *accumulated_gradients: Tensor) -> tuple[Tensor | None, ...]:
        locations, weights, *value_maps = context.saved_tensors
        sample_gradients = torch.empty_like(locations), torch.empty_like(weights)
        value_gradients = [total.contiguous() for total in accumulated_gradients]
        for index, part in enumerate(gradient.split([value_map.shape[2] for value_map in value_maps], -1)):
            tensors = (locations, weights, part.contiguous(), value_gradients[index], *sample_gradients)
            _launch_kernel(context.shapes, index, value_maps, *tensors, backward=True)
        return (None, *sample_gradients, *value_gradients)


def sample_with_triton(value_maps: ValueMaps, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Equal to `sample_with_grid_sample`, for float32."""
    return value_maps.apply_function(_DeformableSampling, shapes, locations.contiguous(), weights.contiguous())
