"""Faster subclasses of torch's layers, with the same parameters and outputs."""

from __future__ import annotations

import platform
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core.ops import fused_norm
from nnattn_core.ops.cpu import normalisation, winograd
from nnattn_core.ops.fast_paths import is_exporting

Network = TypeVar("Network", bound=nn.Module)
X86 = platform.machine().lower() in ("x86_64", "amd64")  # only there is `embedding_bag` fast


def _is_compiling() -> bool:
    return hasattr(getattr(torch, "compiler", None), "is_compiling") and torch.compiler.is_compiling()


def _is_eager_on_cpu(image: Tensor) -> bool:
    """Compilers and exporters trace torch's own operations."""
    return image.device.type == "cpu" and not _is_compiling() and image.numel() > 0


def _is_eager_on_gpu(image: Tensor) -> bool:
    return (
        image.is_cuda
        and image.dim() > 3
        and not _is_compiling()
        and image.numel() > 0
        and fused_norm.is_fused_norm_enabled()
    )


class _CpuConvolution:
    kernel_size: tuple[int, ...]
    padding: Any
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def _conv_forward(self, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if X86 and _is_eager_on_cpu(image) and image.dtype == torch.float32 and image.dim() == weight.dim():
            if set(self.kernel_size) == set(self.stride) == {1}:  # oneDNN is slow with few outputs, as in a last layer
                return F.linear(image.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
            if set(self.stride) == {1} and not _is_cpu_autocast_enabled():
                flat = (1,) * (3 - len(self.kernel_size))
                shape, kernel = (*flat, *image.shape[2:]), (*flat, *self.kernel_size)
                if tile := winograd.choose_tile(len(image), shape, kernel, weight.shape[1], len(weight)):
                    return winograd.Convolution.apply(image, weight, bias, tile)
            if len(image) == 1 and _can_call_onednn():
                # For a single small patch torch selects its own kernel, which takes several times as long.
                return torch.mkldnn_convolution(image, weight, bias, self.padding, self.stride, self.dilation, 1)
        return super()._conv_forward(image, weight, bias)  # type: ignore[misc]


def _can_call_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and not torch.is_grad_enabled() and not _is_cpu_autocast_enabled()


def _is_cpu_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cpu") if hasattr(torch, "get_autocast_dtype") else torch.is_autocast_cpu_enabled()


def normalise_groups(image: Tensor, group_count: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """`F.group_norm` in the layout and dtype of `image`, for a compiler to fuse. torch's norms change both."""
    groups = image.float().unflatten(1, (group_count, -1))
    variance, mean = torch.var_mean(groups, tuple(range(2, groups.dim())), correction=0, keepdim=True)
    normalised = ((groups - mean) * (variance + epsilon).rsqrt()).flatten(1, 2)
    shape = (-1, *[1] * (image.dim() - 2))
    return (normalised * weight.view(shape) + bias.view(shape)).to(image.dtype)


class _ChannelsLastNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def forward(self, image: Tensor) -> Tensor:
        if _is_eager_on_cpu(image) and image.dim() > 3 and image.dtype != torch.float64:
            groups = getattr(self, "num_groups", len(self.weight))
            return normalisation.GroupNorm.apply(image, groups, self.weight, self.bias, self.eps)
        if image.is_cuda and image.dim() > 3 and _is_compiling() and not is_exporting():
            return normalise_groups(image, fused_norm.count_groups(self), self.weight, self.bias, self.eps)
        output = fused_norm.apply_fused_norm(self, image) if _is_eager_on_gpu(image) else None
        return super().forward(image) if output is None else output  # type: ignore[misc]


class NormBlock(nn.Sequential):
    """A convolution, a norm and optionally a ReLU or a leaky ReLU."""

    def forward(self, image: Tensor) -> Tensor:
        if _is_eager_on_gpu(image) and not any(layer._forward_hooks for layer in self):  # fusing would skip a hook
            return fused_norm.run_fused_block(self, image)
        return super().forward(image)


class Conv2d(_CpuConvolution, nn.Conv2d):  # type: ignore[misc]
    pass


class Conv3d(_CpuConvolution, nn.Conv3d):  # type: ignore[misc]
    pass


class GroupNorm(_ChannelsLastNorm, nn.GroupNorm):  # type: ignore[misc]
    pass


class InstanceNorm2d(_ChannelsLastNorm, nn.InstanceNorm2d):  # type: ignore[misc]
    pass


class InstanceNorm3d(_ChannelsLastNorm, nn.InstanceNorm3d):  # type: ignore[misc]
    pass


FAST_LAYER_TYPES = {
    layer_type.__bases__[1]: layer_type for layer_type in (Conv2d, Conv3d, GroupNorm, InstanceNorm2d, InstanceNorm3d)
}
CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, Conv2d, Conv3d)


def _is_replaceable(layer: Any) -> bool:
    if not hasattr(layer, "kernel_size"):
        return layer.affine and not getattr(layer, "track_running_stats", False)
    is_centred = layer.padding == tuple(size // 2 for size in layer.kernel_size) and layer.padding_mode == "zeros"
    return is_centred and set(layer.kernel_size) <= {1, 3} and {*layer.dilation, layer.groups} == {1}


def _is_norm_block(layer: Any) -> bool:
    if type(layer) is not nn.Sequential or len(layer) not in (2, 3):
        return False
    convolution, norm, *activation = layer
    is_rectified = all(type(module) in (nn.ReLU, nn.LeakyReLU) for module in activation)
    return type(convolution) in CONVOLUTIONS and isinstance(norm, _ChannelsLastNorm) and is_rectified


def replace_with_fast_layers(network: Network) -> Network:
    """Replace, in place, the class of each layer that has a faster subclass. Return `network`."""
    for layer in network.modules():
        if type(layer) in FAST_LAYER_TYPES and _is_replaceable(layer):
            layer.__class__ = FAST_LAYER_TYPES[type(layer)]
    for layer in network.modules():
        if _is_norm_block(layer):
            layer.__class__ = NormBlock
    return network


def to_channels_last(network: Network) -> Network:
    """Store the kernels channels-last. Activations then take that memory format, in which convolution is faster."""
    flat = all(parameter.dim() < 5 for parameter in network.parameters())
    return network.to(memory_format=torch.channels_last if flat else torch.channels_last_3d)  # type: ignore[call-overload]
