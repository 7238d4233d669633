"""Runs a block of convolution, norm and activation through the fused Triton norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core.ops.fast_paths import append_gradients, is_fast_path_enabled, verify_fast_path

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # the output is rounded to its type
# Without the kernels, autocast runs group norm in float32. A block then saves two float32 maps and a 16-bit copy for
# the next convolution, instead of two 16-bit maps.
UNFUSED_BITS_PER_ACTIVATION = 40
_verified: dict[tuple[Any, ...], bool] = {}


def _run_fused(*arguments: Any) -> Tensor:
    from nnattn_core.ops.fused_norm_triton import NormActivation  # here, because Triton may be missing

    return NormActivation.apply(*arguments)


def _run_reference(
    image: Tensor, group_count: int, weight: Tensor, bias: Tensor, epsilon: float, slope: float
) -> Tensor:
    return F.leaky_relu(F.group_norm(image.float(), group_count, weight, bias, epsilon), slope)


def verify_fused_norm(device: torch.device, dtype: torch.dtype, channel_count: int, group_count: int) -> bool:
    """Whether the kernels for these sizes give torch's values, and its gradients where those are being recorded."""
    training = torch.is_grad_enabled()
    key = (device, dtype, channel_count, group_count, training)

    def compute_results(function: Any) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        shapes = ((2, channel_count, 5, 7, 9), (channel_count,), (channel_count,))
        image, weight, bias = ((torch.randn(shape, generator=generator) + 1).to(device) for shape in shapes)
        leaves = [tensor.requires_grad_(training) for tensor in (image.to(dtype), weight, bias)]
        output = function(leaves[0], group_count, weight, bias, 1e-5, 0.25)
        # The gradient of a norm's own squares nearly vanishes, so they are weighted.
        weighted = output.float() * torch.rand(shapes[0], generator=generator).to(device)
        return append_gradients([weighted], *([leaf] for leaf in leaves)) if training else [weighted]

    if key not in _verified:
        _verified[key] = verify_fast_path(
            "norm", lambda: compute_results(_run_fused), lambda: compute_results(_run_reference), TOLERANCES[dtype]
        )
    return _verified[key]


def is_fused_norm_enabled() -> bool:
    """Return False after any failed verification: other sizes would only repeat its notice."""
    return is_fast_path_enabled("norm") and all(_verified.values())


def count_groups(norm: Any) -> int:
    return getattr(norm, "num_groups", len(norm.weight))


def apply_fused_norm(norm: Any, image: Tensor, slope: float = 1.0, bias: Tensor | None = None) -> Tensor | None:
    """`leaky_relu(norm(image), slope)`, or None if the kernels cannot be used. `bias` replaces the norm's own."""
    group_count = count_groups(norm)
    if image.dtype not in TOLERANCES or not verify_fused_norm(image.device, image.dtype, image.shape[1], group_count):
        return None
    return _run_fused(image, group_count, norm.weight, norm.bias if bias is None else bias, norm.eps, slope)


def run_fused_block(block: nn.Sequential, image: Tensor) -> Tensor:
    """`block` is a convolution, a norm and optionally a ReLU or a leaky ReLU."""
    layers: list[Any] = list(block)
    convolution, norm, *activation = layers
    bias = norm.bias
    if convolution.bias is not None and count_groups(norm) == len(bias):
        # Instance norm cancels the convolution's bias, and adding it would take a pass over the image each way.
        # It still gets its gradient of zero, which DistributedDataParallel waits for.
        bias = bias.add(convolution.bias, alpha=0) if torch.is_grad_enabled() else bias
        image = convolution._conv_forward(image, convolution.weight, None)
    else:
        image = convolution(image)
    slope = getattr(activation[0], "negative_slope", 0.0) if activation else 1.0
    output = apply_fused_norm(norm, image, slope, bias)
    return output if output is not None else F.leaky_relu(norm(image), slope)
