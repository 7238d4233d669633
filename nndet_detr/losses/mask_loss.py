"""The mask losses: a dense one on the class maps, and one on sampled voxels of each matched query's mask."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from nnattn_core.ops.constants import get_constant
from nndet_detr.losses.matcher import UNMATCHED
from nndet_detr.losses.targets import IGNORED, Targets
from nndet_detr.models.mask_head import SHAPE_NODES, MaskPrediction, compute_node_weights, compute_windows, to_cells
from nndet_detr.models.query_selection import gather_rows

SAMPLES_PER_AXIS = 10
EPSILON = 1e-6
DENSE_WEIGHT, QUERY_WEIGHT = 4, 2


class SegmentationLoss(torch.autograd.Function):
    """Return (K,): the mean cross-entropy plus the Dice loss of `logits` (B, K, N), each pooled over B and N.

    `labels` and `is_known` are boolean; an unknown voxel has no label and no loss. The gradient is explicit, because
    autograd would take several times as many passes over the class maps.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, is_known: Tensor) -> Tensor:
        # torch converts bytes to floats several times as fast as booleans.
        errors, buffer = logits.sigmoid().mul_(is_known.view(torch.uint8).float()), labels.view(torch.uint8).float()
        # With a smoothing of 1, the Dice loss is the L1 distance over this total.
        total = errors.sum(2).sum(0) + buffer.sum(2).sum(0) + 1
        distances = torch.abs(errors.sub_(buffer), out=buffer)
        dice_loss = distances.sum(2).sum(0) / total
        likelihoods = torch.sub(get_constant((1 + EPSILON,), logits.device), distances, out=buffer)
        context.save_for_backward(errors, likelihoods, total, dice_loss)
        return dice_loss - likelihoods.log().mean(2).mean(0)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        errors, likelihoods, total, dice_loss = context.saved_tensors
        # The sigmoid's derivative is |error| * likelihood, whatever the label.
        result = errors.abs().mul_(-dice_loss[:, None]).add_(errors).mul_(likelihoods).mul_((gradient / total)[:, None])
        return result.addcmul_(errors, gradient[:, None] / (errors.shape[0] * errors.shape[2])), None, None


def compute_mask_losses(
    prediction: MaskPrediction, boxes: Tensor, matches: Tensor, targets: Targets
) -> dict[str, Tensor]:
    """`boxes` (B, Q, 6) and `matches` (B, M) are the last decoder layer's."""
    if targets.instances is None:
        raise ValueError("targets.instances is None, but a network with mask_channels needs it for its mask losses")
    shapes, class_maps = prediction
    channel_count, stride, cell_counts = class_maps.shape[1], class_maps.shape[2:5], class_maps.shape[5:]
    instances, channels = to_cells(targets.instances, stride, IGNORED).flatten(2), targets.classes % channel_count

    # The channel of each value of `instances`, from IGNORED on.
    voxel_channels = F.pad(channels, (2, 0), value=-1).short().gather(1, (instances.flatten(1) - IGNORED).long())
    channel_ids = get_constant(tuple(range(channel_count)), boxes.device, torch.int16)[:, None]
    labels = reduce(torch.logical_or, (layer == channel_ids for layer in voxel_channels.view_as(instances).split(1, 1)))
    is_known = instances[:, :1] != IGNORED
    if targets.is_unknown is not None:
        is_known = is_known & ~_find_unknown_channels(targets.is_unknown, channel_count)[..., None]
        labels = labels & is_known
    dense_losses = SegmentationLoss.apply(class_maps.flatten(2), labels, is_known)

    # Each object has a loss of its own, so that small and large ones have equal weight.
    queries = matches.clamp(min=0)
    coordinates, logits = _sample_shapes(
        gather_rows(shapes.flatten(2), queries), gather_rows(boxes, queries), targets.instances.shape[2:]
    )
    voxels = _to_flat_indices(coordinates, stride, cell_counts)
    class_indices = (voxels + channels[..., None] * instances.shape[2]).flatten(1)
    logits = logits + class_maps.flatten(1).gather(1, class_indices).view_as(voxels)
    ids = instances.gather(2, voxels.flatten(1)[:, None].expand(-1, instances.shape[1], -1)).unflatten(
        2, voxels.shape[1:]
    )
    labels = (ids == targets.valid.cumsum(1)[:, None, :, None]).any(1)
    query_losses = SegmentationLoss.apply(
        *(part.flatten(0, 1)[None] for part in (logits, labels, ids[:, 0] != IGNORED))
    )
    return {
        "dense_mask": DENSE_WEIGHT * dense_losses.mean(),
        "query_mask": QUERY_WEIGHT * (query_losses * (matches != UNMATCHED).flatten()).sum() / targets.normaliser,
    }


def _find_unknown_channels(is_unknown: Tensor, channel_count: int) -> Tensor:
    """Return (B, channel_count): whether any of the classes that share a class map `is_unknown` (B, classes)."""
    padded = F.pad(is_unknown, (0, -is_unknown.shape[1] % channel_count))
    return padded.view(len(padded), -1, channel_count).any(1)


def _sample_shapes(shapes: Tensor, boxes: Tensor, patch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return n voxel coordinates (B, M, 3, n) along each axis of a window, and the shape's logits (B, M, n^3) there.

    The count is fixed, so that no tensor's size depends on a value.
    """
    device = boxes.device
    patch_size = get_constant(tuple(patch), device)[:, None]
    low, high = compute_windows(boxes)[..., None].chunk(2, 2)
    first, last = low.clamp(min=0), torch.minimum(high, patch_size)
    strata = get_constant(tuple((n + 0.5) / SAMPLES_PER_AXIS for n in range(SAMPLES_PER_AXIS)), device)
    coordinates = torch.minimum((first + strata * (last - first)).nan_to_num(0).floor().clamp(min=0), patch_size - 1)
    nodes = get_constant(tuple(range(SHAPE_NODES)), device)
    for weights in compute_node_weights((coordinates + 0.5 - low) / (high - low), nodes).unbind(2):
        shapes = shapes.view(*boxes.shape[:2], SHAPE_NODES, -1).transpose(2, 3) @ weights.transpose(2, 3)
    return coordinates.long(), shapes.flatten(2)


def _to_flat_indices(coordinates: Tensor, stride: Sequence[int], cell_counts: Sequence[int]) -> Tensor:
    """Return (B, M, n^3): the index in the layout of `to_cells` of each combination of `coordinates` (B, M, 3, n)."""
    sizes = [*stride, *cell_counts]
    steps = [math.prod(sizes[axis + 1 :]) for axis in range(6)]
    z, y, x = (
        values % stride[axis] * steps[axis] + torch.div(values, stride[axis], rounding_mode="floor") * steps[axis + 3]
        for axis, values in enumerate(coordinates.unbind(2))
    )
    return (z[..., None, None] + y[:, :, None, :, None] + x[:, :, None, None]).flatten(2)
