"""nnU-Net's networks with gated skip connections. Parameter names are nnU-Net's, so ungated weights load."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import Tensor, nn

from nnattn_core.errors import InputError
from nnattn_core.ops.layers import replace_with_fast_layers, to_channels_last
from nnunet_ag.gates import CONVOLUTIONS, GridGate, Normalisation, init_gates
from nnunet_ag.host_options import accept_trainer_gate_options
from nnunet_ag.pretrained_weights import complete_pretrained_weights


class GatedSkipsMixin(nn.Module):
    """Add `gates` attention gates to each skip connection of an nnU-Net network, and average their maps.

    As in the paper, the full-resolution skip is not gated, unless it is the only one or `gate_finest` is set.
    """

    encoder: Any
    decoder: Any

    @accept_trainer_gate_options
    def __init__(
        self,
        *args: Any,
        gates: int = 1,
        gate_normalisation: Normalisation = "sigmoid",
        gate_finest: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        channels, strides = self.encoder.output_channels, self.encoder.strides
        first_level = 0 if gate_finest or len(channels) == 2 else 1
        # Half the paper's inner width keeps the gates under a tenth of the parameters in 2D too.
        self.gates: Any = nn.ModuleDict(
            {
                str(n): GridGate(
                    channels[n], channels[n + 1], math.ceil(channels[n] / 2), strides[n + 1], gates, gate_normalisation
                )
                for n in range(first_level, len(channels) - 1)
            }
        )
        replace_with_fast_layers(self)
        self.register_state_dict_post_hook(complete_pretrained_weights)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        *skips, state = self.encoder(image)
        decoder = self.decoder
        outputs: list[Tensor] = []
        for upsample, stage, head in zip(decoder.transpconvs, decoder.stages, decoder.seg_layers):
            skip = skips.pop()
            if (level := str(len(skips))) in self.gates:
                skip = skip * self.gates[level](skip, state).mean(1, keepdim=True).to(skip.dtype)
            state = stage(torch.cat([upsample(state), skip], 1))
            if decoder.deep_supervision or not skips:
                outputs.insert(0, head(state))
        return outputs if decoder.deep_supervision else outputs[0]

    def compute_conv_feature_map_size(self, input_size: Sequence[int]) -> int:
        """Return the number of activations, from which nnU-Net's planner estimates memory."""
        total = super().compute_conv_feature_map_size(input_size)  # type: ignore[misc]
        voxel_counts = [math.prod(input_size)]
        for stride in self.encoder.strides:
            voxel_counts.append(voxel_counts[-1] // math.prod(stride))
        for level, gate in self.gates.items():
            fine, coarse = voxel_counts[int(level) + 1 : int(level) + 3]
            inner, count = gate.psi.in_channels, gate.psi.out_channels
            total += coarse * (2 * inner + count) + fine * (count + self.encoder.output_channels[int(level)])
        return total

    @classmethod
    def initialize(cls, module: nn.Module) -> None:
        super().initialize(module)  # type: ignore[misc]
        init_gates(module)


class AttentionUNet(GatedSkipsMixin, PlainConvUNet):
    pass


class AttentionResEncUNet(GatedSkipsMixin, ResidualEncoderUNet):
    pass


def build_attention_unet(
    *,
    channel_count: int,
    output_count: int,
    features: Sequence[int] = (32, 64, 128, 256, 320),
    axis_count: Literal[2, 3] = 3,
    gates: int = 1,
    deep_supervision: bool = False,
) -> AttentionUNet:
    """Return a gated U-Net with nnU-Net's layers and initialisation, for isotropic images.

    It maps (B, `channel_count`, ...) to logits (B, `output_count`, ...); with `deep_supervision`, to a list of them,
    finest first. `features` has each stage's channel count. Each stage after the first halves the `axis_count`
    spatial axes, so their lengths must be multiples of `2 ** (len(features) - 1)`.
    """
    if len(features) < 2 or axis_count not in CONVOLUTIONS or gates < 1:
        cause = f"got features={list(features)}, axis_count={axis_count} and gates={gates}"
        raise InputError("build_attention_unet", cause, "give 2 or more features, 2 or 3 axes, and 1 or more gates")
    network = AttentionUNet(
        input_channels=channel_count,
        n_stages=len(features),
        features_per_stage=list(features),
        conv_op=CONVOLUTIONS[axis_count],
        kernel_sizes=3,
        strides=[[1 if stage == 0 else 2] * axis_count for stage in range(len(features))],
        n_conv_per_stage=2,
        num_classes=output_count,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d if axis_count == 3 else nn.InstanceNorm2d,
        norm_op_kwargs={"eps": 1e-5, "affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=deep_supervision,
        gates=gates,
    )
    return to_channels_last(network.apply(network.initialize))
