"""Multi-scale deformable attention in 3D: the sampling offsets and attention weights of Deformable DETR."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from nndet_detr.models.heads import init_constant_output
from nndet_detr.ops.deformable_attention import POINTS, Shapes, sample_values
from nndet_detr.ops.value_maps import ValueMaps


def generate_directions(count: int) -> Tensor:
    """(count, 3) points spread over the surface of the cube [-1, 1]^3, along a golden spiral."""
    index = torch.arange(count) + 0.5
    height, angle = 1 - 2 * index / count, index * math.pi * (3 - math.sqrt(5))
    radius = (1 - height**2).sqrt()
    directions = torch.stack([height, radius * angle.cos(), radius * angle.sin()], -1)
    return directions / directions.abs().amax(-1, keepdim=True)


class DeformableSampling(nn.Module):
    """Each head of each query samples `POINTS` locations per level, with attention weights from one softmax."""

    def __init__(self, width: int, levels: int, heads: int) -> None:
        super().__init__()
        self.layout = (heads, levels, POINTS)
        self.offsets = nn.Linear(width, math.prod(self.layout) * 3)
        self.weights = nn.Linear(width, math.prod(self.layout))
        init_constant_output(self.offsets, 0)
        init_constant_output(self.weights, 0)
        # Each head's sampling offsets are initialised along its own direction, one step apart.
        rays = generate_directions(heads)[:, None, None] * torch.arange(1, POINTS + 1)[:, None]
        self.offsets.bias = nn.Parameter(rays.expand(*self.layout, 3).flatten().clone())

    def forward(
        self, queries: Tensor, centres: Tensor, steps: Tensor, value_maps: ValueMaps, shapes: Shapes, extents: Tensor
    ) -> Tensor:
        """Return the values that `queries` (B, Q, d) sample from each of the `value_maps`, concatenated.

        Offsets from `centres` (B, Q, 3) are in units of `steps` (B, Q, levels or 1, 3). `extents` (levels, 3) is each
        level's size in the unit of `centres`. See `sample_with_grid_sample` for the layout of `value_maps`.
        """
        heads, levels, points = self.layout

        def move_axis_first(triples: Tensor) -> Tensor:
            """(..., levels or 1, 3) as (3, ..., samples), since torch is slow along a last axis of three."""
            return triples.movedim(-1, 0)[..., None, :, None].expand(3, *triples.shape[:-2], *self.layout).flatten(-3)

        matrices, biases = self.offsets.weight.unflatten(0, (-1, 3)), self.offsets.bias.view(-1, 3)
        offsets = torch.baddbmm(biases.T[:, None], queries.flatten(0, 1).expand(3, -1, -1), matrices.permute(1, 2, 0))
        positions = torch.addcmul(
            centres.movedim(-1, 0)[..., None], offsets.unflatten(1, queries.shape[:2]), move_axis_first(steps)
        )
        locations = (positions / move_axis_first(extents[None, None])).unflatten(-1, self.layout).movedim(0, -1)
        weights = self.weights(queries).unflatten(-1, (heads, -1)).softmax(-1).unflatten(-1, (levels, points))
        return sample_values(value_maps, shapes, locations, weights)
