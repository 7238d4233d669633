"""The published Attention U-Net, with the arguments by which nnU-Net builds a network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnattn_core.ops.layers import replace_with_fast_layers
from nnunet_ag.gates import CONVOLUTIONS, GridGate, Normalisation, init_gates, resize_maps
from nnunet_ag.host_options import accept_trainer_gate_options

NORMS = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
POOLS = {2: nn.MaxPool2d, 3: nn.MaxPool3d}


def build_conv_layer(in_channels: int, out_channels: int, kernel: Sequence[int]) -> nn.Sequential:
    convolution = CONVOLUTIONS[len(kernel)](in_channels, out_channels, tuple(kernel), padding="same")  # type: ignore[arg-type]
    return nn.Sequential(convolution, NORMS[len(kernel)](out_channels), nn.ReLU(inplace=True))


def build_conv_block(in_channels: int, out_channels: int, kernel: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(
        build_conv_layer(in_channels, out_channels, kernel), build_conv_layer(out_channels, out_channels, kernel)
    )


class GatedSkip(nn.Module):
    """Each gate has an output convolution and a batch norm; a 1x1 layer merges the gates' outputs."""

    def __init__(
        self, channels: int, gating: int, stride: Sequence[int], count: int, normalisation: Normalisation
    ) -> None:
        super().__init__()
        axes, joint = len(stride), count * channels
        self.gate = GridGate(channels, gating, channels, stride, count, normalisation, neutral=False)
        self.output = nn.Sequential(CONVOLUTIONS[axes](joint, joint, 1, groups=count), NORMS[axes](joint))
        self.join = build_conv_layer(joint, channels, [1] * axes)

    def forward(self, skip: Tensor, gating: Tensor) -> Tensor:
        return self.join(self.output((self.gate(skip, gating)[:, :, None] * skip[:, None]).flatten(1, 2)))


class Decoder(nn.Module):
    """The outputs of all levels are fused into one, and only that has a loss."""

    def __init__(
        self,
        channels: Sequence[int],
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        classes: int,
        gates: int,
        normalisation: Normalisation,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        axes, levels = len(kernels[0]), range(len(channels) - 1)
        self.deep_supervision = deep_supervision
        self.gating = build_conv_layer(channels[-1], channels[-1], [1] * axes) if gates else nn.Identity()
        self.skips = nn.ModuleDict(
            {
                str(n): GatedSkip(channels[n], channels[n + 1], strides[n + 1], gates, normalisation)
                for n in levels
                if n and gates
            }
        )
        self.blocks = nn.ModuleList(
            build_conv_block(channels[n] + channels[n + 1], channels[n], kernels[n]) for n in levels
        )
        self.heads = nn.ModuleList(CONVOLUTIONS[axes](channels[n], classes, 1) for n in levels)
        self.fuse = CONVOLUTIONS[axes](len(levels) * classes, classes, 1)

    def forward(self, maps: list[Tensor]) -> Tensor | list[Tensor]:
        state, gating, level_logits = maps[-1], self.gating(maps[-1]), []
        for level in reversed(range(len(self.blocks))):
            skip = self.skips[str(level)](maps[level], gating) if str(level) in self.skips else maps[level]
            state = gating = self.blocks[level](torch.cat([skip, resize_maps(state, skip.shape[2:])], 1))
            level_logits.append(resize_maps(self.heads[level](state), maps[0].shape[2:]))
        fused = self.fuse(torch.cat(level_logits, 1))
        return [fused] if self.deep_supervision else fused


class PaperUNet(nn.Module):
    """Max-pooling, batch norm and linear upsampling. With no `gates` it is the paper's baseline."""

    @accept_trainer_gate_options
    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        features_per_stage: Sequence[int],
        kernel_sizes: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        gates: int = 0,
        gate_normalisation: Normalisation = "sigmoid",
        deep_supervision: bool = False,
        **_: Any,
    ) -> None:
        super().__init__()
        stages = zip([input_channels, *features_per_stage], features_per_stage, kernel_sizes, strides)
        self.encoder = nn.ModuleList(
            nn.Sequential(POOLS[len(stride)](tuple(stride)), build_conv_block(in_channels, out_channels, kernel))  # type: ignore[arg-type]
            for in_channels, out_channels, kernel, stride in stages
        )
        self.decoder = Decoder(
            features_per_stage, kernel_sizes, strides, num_classes, gates, gate_normalisation, deep_supervision
        )
        replace_with_fast_layers(self)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        maps = [image]
        for stage in self.encoder:
            maps.append(stage(maps[-1]))
        return self.decoder(maps[1:])

    @staticmethod
    def initialize(module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.normal_(module.weight, 1, 0.02)
        init_gates(module)
