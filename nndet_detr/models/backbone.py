"""The convolutional backbone and its feature pyramid."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core.errors import InputError
from nnattn_core.ops.layers import replace_with_fast_layers
from nnattn_core.plugins import load_recorded_plugin
from nndet_detr.planning.plan import Plan


def build_convolution_block(
    input_channels: int,
    output_channels: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (1, 1, 1),
    instance_norm: bool = False,
) -> nn.Module:
    """Convolution, group or instance norm, and ReLU. Batches are too small for batch norm."""
    depth, height, width = kernel
    padding = (depth // 2, height // 2, width // 2)
    layers = nn.Sequential(
        nn.Conv3d(
            input_channels,
            output_channels,
            (depth, height, width),
            (stride[0], stride[1], stride[2]),
            padding,
            bias=False,
        ),
        nn.GroupNorm(output_channels if instance_norm else math.gcd(output_channels, 8), output_channels),
        nn.ReLU(inplace=True),
    )
    return replace_with_fast_layers(layers)


class Stage(nn.Module):
    def __init__(
        self, input_channels: int, output_channels: int, kernel: Sequence[int], stride: Sequence[int], plain: bool
    ) -> None:
        super().__init__()
        self.plain = plain
        self.down = build_convolution_block(input_channels, output_channels, kernel, stride, instance_norm=plain)
        self.refine = build_convolution_block(output_channels, output_channels, kernel, instance_norm=plain)

    def forward(self, image: Tensor) -> Tensor:
        image = self.down(image)
        return self.refine(image) if self.plain else image + self.refine(image)


class Backbone(nn.Module):
    """Two convolutions per stage. Takes (B, C, D, H, W); returns all feature maps, finest first.

    The second convolution is residual, unless the backbone is `plain` as in the paper, with instance norm.
    """

    def __init__(
        self,
        input_channels: int,
        channels: Sequence[int],
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        plain: bool = False,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            Stage(*stage, plain) for stage in zip([input_channels, *channels], channels, kernels, strides)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            image = stage(image)
            maps.append(image)
        return maps


def build_backbone(plan: Plan, input_channels: int) -> nn.Module:
    arguments = input_channels, plan.channels, plan.kernels, plan.strides
    if "backbone" in plan.plugins:
        return load_recorded_plugin("backbone", plan.plugins["backbone"])(*arguments)
    return Backbone(*arguments, plan.backbone == "plain")


@torch.no_grad()
def validate_backbone(plan: Plan, input_channels: int, device: torch.device) -> None:
    """Run a user's backbone on one patch. Maps of another shape would misplace the boxes."""
    size, expected = plan.patch_size, []
    for width, stride in zip(plan.channels, plan.strides):
        size = [math.ceil(length / step) for length, step in zip(size, stride)]
        expected.append([1, width, *size])
    backbone = build_backbone(plan, input_channels).to(device).eval()
    maps = backbone(torch.zeros(1, input_channels, *plan.patch_size, device=device))
    actual = [list(level.shape) for level in maps] if isinstance(maps, (list, tuple)) else type(maps).__name__
    if actual != expected:
        cause = f"returns {actual} for a patch of {plan.patch_size} voxels"
        raise InputError(f"The backbone {plan.backbone}", cause, f"return a list of maps with the shapes {expected}")


def repeat_voxels(image: Tensor, factors: Sequence[int]) -> Tensor:
    """Nearest-neighbour upsampling of (B, C, D, H, W). On a GPU, `interpolate` would change its layout and type."""
    voxels = image.movedim(1, -1)[:, :, None, :, None, :, None]
    repeated = voxels.expand(-1, -1, factors[0], -1, factors[1], -1, factors[2], -1)
    return repeated.contiguous().flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


class FeaturePyramid(nn.Module):
    """A top-down feature pyramid (FPN). Each level retains its channel count, so that the fine levels stay cheap."""

    def __init__(
        self, channels: Sequence[int], kernels: Sequence[Sequence[int]], strides: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self.strides = [[int(step) for step in stride] for stride in strides[1:]]
        self.narrow = nn.ModuleList(nn.Conv3d(coarse, fine, 1) for fine, coarse in zip(channels, channels[1:]))
        self.blend = nn.ModuleList(
            build_convolution_block(width, width, kernel) for width, kernel in zip(channels[:-1], kernels)
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        fused = [maps[-1]]
        for level in reversed(range(len(maps) - 1)):
            depth, height, width = maps[level].shape[2:]
            coarse, factors = self.narrow[level](fused[0]), self.strides[level]
            context = repeat_voxels(coarse, factors) if coarse.is_cuda else F.interpolate(coarse, scale_factor=factors)
            fused.insert(0, self.blend[level](maps[level] + context[..., :depth, :height, :width]))
        return fused
