"""Group and instance norm for channels-last images.

On a CPU, torch's instance norm copies such images to the other memory format and back. Its group norm keeps the
format, but accumulates all voxels in one float32, which loses the variance of a large, mostly background patch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _flatten_to_rows(image: Tensor) -> Tensor:
    """View (B, C, ..., W) as (B, rows, W * C). Long rows fill the SIMD registers even with few channels."""
    return image.detach().movedim(1, -1).contiguous().view(len(image), -1, image.shape[1] * image.shape[-1])


def _unflatten_rows(rows: Tensor, image: Tensor) -> Tensor:
    # Detached, since autograd forbids changing a view in place.
    return rows.view(len(image), *image.shape[2:], -1).movedim(-1, 1).detach()


def _compute_channel_means(rows: Tensor, channels: int) -> Tensor:
    """Return (B, C). torch uses pairwise summation here."""
    return rows.mean(1).view(len(rows), -1, channels).float().mean(1)


def _average_groups(means: Tensor, groups: int) -> Tensor:
    members = means.view(len(means), groups, -1)
    return means if members.shape[2] == 1 else members.mean(2, keepdim=True).expand_as(members).reshape_as(means)


def _broadcast_to_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Repeat `values` (B, C) to the length of a row."""
    repeats = rows.shape[2] // values.shape[1]
    return values.to(rows.dtype)[:, None].expand(-1, repeats, -1).reshape(len(values), 1, -1)


class GroupNorm(torch.autograd.Function):
    """`apply(image, groups, weight, bias, epsilon)` is `group_norm`."""

    @staticmethod
    def forward(context: Any, image: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        rows, channels = _flatten_to_rows(image), len(weight)
        centred = rows - _broadcast_to_rows(_average_groups(_compute_channel_means(rows, channels), groups), rows)
        result = centred * centred
        scale = (_average_groups(_compute_channel_means(result, channels), groups) + epsilon).rsqrt()
        context.groups = groups
        context.save_for_backward(centred, scale, weight)
        torch.addcmul(
            _broadcast_to_rows(bias[None], rows), centred, _broadcast_to_rows(scale * weight, rows), out=result
        )
        return _unflatten_rows(result, image)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None]:
        (centred, scale, weight), rows = context.saved_tensors, _flatten_to_rows(gradient)
        result = rows * centred
        gradient_mean, gradient_covariance = (
            _compute_channel_means(rows, len(weight)),
            _compute_channel_means(result, len(weight)) * scale,
        )
        shift, slope = (
            -scale * _average_groups(means * weight, context.groups)
            for means in (gradient_mean, gradient_covariance * scale)
        )
        torch.addcmul(_broadcast_to_rows(shift, rows), centred, _broadcast_to_rows(slope, rows), out=result)
        result.addcmul_(rows, _broadcast_to_rows(scale * weight, rows))
        voxels = gradient.shape[2:].numel()
        return (
            _unflatten_rows(result, gradient),
            None,
            gradient_covariance.sum(0) * voxels,
            gradient_mean.sum(0) * voxels,
            None,
        )
