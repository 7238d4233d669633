"""What the gates cost: parameters and step time of a gated and a plain U-Net, interleaved.

python benchmarks/gates.py

For their Dice, use `nnattn benchmark DATASET --models unet,attention-unet,widened-unet --out DIR`.
"""

import time

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnattn_core.ops.layers import replace_with_fast_layers, to_channels_last
from nnattn_core.process_state import configure_allocator
from nnunet_ag.architectures import UNET_MODULE, add_gates

# Channels, and the batch's shape.
NETWORKS = {
    "3D, narrow": ([16, 32, 64, 128], (2, 1, 40, 56, 40)),
    "3D, nnU-Net's width": ([32, 64, 128, 256, 320], (1, 1, 64, 64, 64)),
    "2D, nnU-Net's width": ([32, 64, 128, 256, 512, 512], (4, 1, 128, 128)),
}


def build_plain_architecture(channels: list[int], axes: int) -> dict:
    options = {
        "n_stages": len(channels),
        "features_per_stage": channels,
        "kernel_sizes": 3,
        "strides": [1] + [2] * (len(channels) - 1),
        "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
        "conv_bias": True,
        "norm_op_kwargs": {"affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    layers = {
        "conv_op": f"torch.nn.Conv{axes}d",
        "norm_op": f"torch.nn.InstanceNorm{axes}d",
        "nonlin": "torch.nn.LeakyReLU",
    }
    return {
        "network_class_name": f"{UNET_MODULE}.PlainConvUNet",
        "arch_kwargs": options | layers,
        "_kw_requires_import": list(layers),
    }


def time_step(network: torch.nn.Module, images: torch.Tensor) -> float:
    start = time.perf_counter()
    network.zero_grad()
    sum(output.square().mean() for output in network(images)).backward()
    return time.perf_counter() - start


def main() -> None:
    configure_allocator()
    for title, (channels, shape) in NETWORKS.items():
        architecture, images = build_plain_architecture(channels, len(shape) - 2), torch.randn(shape)
        pair = [
            get_network_from_plans(*a.values(), 1, 3, deep_supervision=True)
            for a in (architecture, add_gates(architecture))
        ]
        pair = [to_channels_last(replace_with_fast_layers(network)) for network in pair]  # as `nnattn train` runs both
        before, after = (sum(parameter.numel() for parameter in network.parameters()) for network in pair)
        seconds = np.array([[time_step(network, images) for network in pair] for _ in range(10)])[1:]
        low, middle, high = np.percentile(seconds[:, 1] / seconds[:, 0] - 1, [25, 50, 75])
        print(
            f"{title}: parameters {after / before - 1:+.1%}, step {middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})"
        )


if __name__ == "__main__":
    main()
