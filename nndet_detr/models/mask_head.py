"""nnDETR's masks. A query's mask logit is the sum of two terms.

The class map has the patch's resolution and is shared by all queries, so it draws the boundaries. The query's shape is
a coarse grid over a window around its box, and excludes the neighbouring objects. A mask is only evaluated inside that
window, so its cost follows the object's volume.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core import boxes as box
from nndet_detr.models.backbone import FeaturePyramid
from nndet_detr.models.heads import PRIOR_LOGIT, build_mlp, init_constant_output
from nndet_detr.models.network import flatten_to_tokens
from nndet_detr.planning.plan import Plan

SHAPE_NODES = 6  # along each axis of a window


class MaskPrediction(NamedTuple):
    """Logits: the queries' `shapes` (B, Q, nodes, nodes, nodes), and the `class_maps` in the layout of `to_cells`."""

    shapes: Tensor
    class_maps: Tensor


def to_cells(image: Tensor, stride: Sequence[int], padding_value: int) -> Tensor:
    """(B, C, D, H, W) as (B, C, *stride, *cells). Training rearranges the labels, which is cheaper than the logits."""
    padding = [amount for size, step in zip(image.shape[2:], stride) for amount in (-size % step, 0)]
    image = F.pad(image, padding[::-1], value=padding_value)
    for axis in (4, 3, 2):
        image = image.unflatten(axis, (-1, stride[axis - 2]))
    return image.permute(0, 1, 3, 5, 7, 2, 4, 6).contiguous()


def to_voxels(cells: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `to_cells`."""
    voxels = cells.permute(0, 1, 5, 2, 6, 3, 7, 4).contiguous().flatten(6, 7).flatten(4, 5).flatten(2, 3)
    return voxels[..., : shape[0], : shape[1], : shape[2]]


def compute_windows(boxes: box.Array) -> box.Array:
    """Enlarge boxes, so that a mask can correct a box that is too small."""
    return box.from_centres(box.get_centres(boxes), 1.5 * box.get_sizes(boxes) + 3)


def compute_node_weights(fractions: box.Array, nodes: box.Array) -> box.Array:
    """Return the weights (..., nodes) that interpolate a shape at `fractions` of its window. `nodes` is 0, 1, 2, ..."""
    return (1 - abs(fractions.clip(0, 1)[..., None] * (SHAPE_NODES - 1) - nodes)).clip(min=0)


class MaskHead(nn.Module):
    """Continues the pyramid to the first stage, whose cells each predict the logits of all their voxels."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        levels = slice(plan.first_level + 1)
        self.stride = [int(step) for step in plan.strides[0]]
        kernels = [[min(size, plan.mask_kernel) for size in plan.kernels[0]], *plan.kernels[levels][1:]]
        self.pyramid = FeaturePyramid(plan.channels[levels], kernels, plan.strides[levels])
        self.classify = nn.Linear(plan.channels[0], plan.mask_channels * math.prod(self.stride))
        self.shape = build_mlp(plan.width, plan.width, SHAPE_NODES**3)
        init_constant_output(self.classify, PRIOR_LOGIT)
        init_constant_output(self.shape[-1], 0)

    def predict_class_maps(self, maps: list[Tensor]) -> Tensor:
        """Take the backbone's maps below `first_level`, then the pyramid's finest one."""
        features = self.pyramid(maps)[0]
        weight = self.classify.weight.expand(features.shape[0], -1, -1)
        logits = torch.baddbmm(self.classify.bias[:, None], weight, flatten_to_tokens(features).transpose(1, 2))
        return logits.float().unflatten(2, features.shape[2:]).unflatten(1, (-1, *self.stride))

    def predict_shapes(self, state: Tensor) -> Tensor:
        return self.shape(F.layer_norm(state, state.shape[-1:])).unflatten(-1, (SHAPE_NODES,) * 3)
