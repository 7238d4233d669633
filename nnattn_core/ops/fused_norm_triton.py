"""Group or instance norm with its (leaky) ReLU, as Triton kernels for images stored channels last.

On a GPU, torch's norms copy such images to the other layout and back, and autocast runs group norm in float32. These
kernels read 16-bit images in their layout, compute in float32, and save only their input for the backward pass.
Importing this needs Triton.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types.

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

TILE_ELEMENTS = 4096
MAX_LANES = 64
MAX_CHUNKS = 512  # an image's voxels are summed in at most this many chunks, one for each program


@triton.jit(do_not_specialize=["voxel_count", "chunk_size"])
def sum_kernel(
    image,
    gradient,
    coefficients,
    sums,
    slope,
    voxel_count,
    chunk_size,
    channel_count,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Write two numbers for each channel of a chunk into `sums` (B, C, 2, chunks).

    Forward, these are the mean and the sum of squared deviations from it. Backward, they are the sums of the gradient
    before the activation, and of its product with the centred image.
    """
    chunk, sample, chunk_count = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.num_programs(0)
    channel, row = tl.program_id(1) * LANES + tl.arange(0, LANES), tl.arange(0, ROWS)
    is_channel, index = channel < channel_count, sample * channel_count + channel
    start = chunk * chunk_size
    size = tl.minimum(chunk_size, voxel_count - start)
    offsets = (sample * voxel_count + start + row)[:, None] * channel_count + channel[None, :]
    if BACKWARD:
        centre = tl.load(coefficients + 4 * index, is_channel, 0.0)
        scale = tl.load(coefficients + 4 * index + 1, is_channel, 0.0)
        shift = tl.load(coefficients + 4 * index + 2, is_channel, 0.0)
    else:
        # Deviations from the first tile's mean keep the variance of a nearly constant image.
        first_tile = tl.load(image + offsets, (row < size)[:, None] & is_channel[None, :], 0.0).to(tl.float32)
        centre = tl.sum(first_tile, 0) / tl.minimum(size, ROWS)
    total, product = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for row_offset in range(0, size, ROWS):
        mask, tile = (row_offset + row < size)[:, None] & is_channel[None, :], offsets + row_offset * channel_count
        centred = tl.where(mask, tl.load(image + tile, mask, 0.0).to(tl.float32) - centre[None, :], 0.0)
        factor = centred
        if BACKWARD:
            factor = tl.load(gradient + tile, mask, 0.0).to(tl.float32)
            factor = tl.where(centred * scale[None, :] + shift[None, :] > 0, factor, factor * slope)
        total += factor
        product += factor * centred
    first, second = tl.sum(total, 0), tl.sum(product, 0)
    if not BACKWARD:
        first, second = centre + first / size, second - first * first / size
    tl.store(sums + 2 * index * chunk_count + chunk, first, is_channel)
    tl.store(sums + (2 * index + 1) * chunk_count + chunk, second, is_channel)


@triton.jit(do_not_specialize=["voxel_count", "chunk_size", "chunk_count", "group_size"])
def combine_kernel(
    sums,
    weight,
    bias,
    coefficients,
    backward_terms,
    epsilon,
    voxel_count,
    chunk_size,
    chunk_count,
    group_size,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Combine the chunks of one group of one image.

    Forward, `coefficients` (B, C, 4) gets the mean, the scale, the bias and the inverse deviation. Backward,
    `backward_terms` (B, C, 4) gets the input gradient's offset and slope, and the weight's and the bias's gradient.
    """
    lane, chunk = tl.arange(0, LANES), tl.arange(0, CHUNKS)[None, :]
    channel, is_channel = tl.program_id(0) * group_size + lane, lane < group_size
    index = tl.program_id(1) * tl.num_programs(0) * group_size + channel
    mask, count = is_channel[:, None] & (chunk < chunk_count), voxel_count.to(tl.float32) * group_size
    first = tl.load(sums + 2 * index[:, None] * chunk_count + chunk, mask, 0.0)
    second = tl.load(sums + (2 * index[:, None] + 1) * chunk_count + chunk, mask, 0.0)
    gain, zeros = tl.load(weight + channel, is_channel, 0.0).to(tl.float32), tl.zeros((LANES,), tl.float32)
    if BACKWARD:
        inverse = tl.load(coefficients + 4 * index + 3, is_channel, 0.0)
        bias_gradient, weight_gradient = tl.sum(first, 1), tl.sum(second, 1) * inverse
        tl.store(backward_terms + 4 * index, -inverse * tl.sum(gain * bias_gradient, 0) / count, is_channel)
        tl.store(
            backward_terms + 4 * index + 1, -inverse * inverse * tl.sum(gain * weight_gradient, 0) / count, is_channel
        )
        tl.store(backward_terms + 4 * index + 2, weight_gradient, is_channel)
        tl.store(backward_terms + 4 * index + 3, bias_gradient, is_channel)
    else:
        sizes = tl.where(mask, tl.minimum(chunk_size, voxel_count - chunk * chunk_size), 0).to(tl.float32)
        mean = tl.sum(tl.sum(sizes * first, 1), 0) / count
        variance = tl.sum(tl.sum(second + sizes * (first - mean) * (first - mean), 1), 0) / count
        inverse = zeros + 1 / tl.sqrt(tl.maximum(variance, 0.0) + epsilon)
        tl.store(coefficients + 4 * index, zeros + mean, is_channel)
        tl.store(coefficients + 4 * index + 1, gain * inverse, is_channel)
        tl.store(coefficients + 4 * index + 2, tl.load(bias + channel, is_channel, 0.0).to(tl.float32), is_channel)
        tl.store(coefficients + 4 * index + 3, inverse, is_channel)


@triton.jit(do_not_specialize=["voxel_count"])
def apply_kernel(
    image,
    gradient,
    coefficients,
    backward_terms,
    result,
    slope,
    voxel_count,
    channel_count,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Write one tile of the output, or backward of the input's gradient."""
    sample, row = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    is_channel, index = channel < channel_count, 4 * (sample * channel_count + channel)
    mask, tile = (
        (row < voxel_count)[:, None] & is_channel,
        (sample * voxel_count + row)[:, None] * channel_count + channel,
    )
    centred = tl.load(image + tile, mask, 0.0).to(tl.float32) - tl.load(coefficients + index, is_channel, 0.0)
    scale = tl.load(coefficients + index + 1, is_channel, 0.0)
    output = centred * scale + tl.load(coefficients + index + 2, is_channel, 0.0)
    if BACKWARD:
        output_gradient = tl.load(gradient + tile, mask, 0.0).to(tl.float32)
        output = tl.where(output > 0, output_gradient, output_gradient * slope) * scale
        output += tl.load(backward_terms + index, is_channel, 0.0)
        output += centred * tl.load(backward_terms + index + 1, is_channel, 0.0)
    else:
        output = tl.where(output > 0, output, output * slope)
    tl.store(result + tile, output.to(result.dtype.element_ty), mask)


def _launch_kernels(context: Any, image: Tensor, gradient: Tensor | None, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    """One pass over `image` (B, ..., C). `parameters` are the weight, the bias and the coefficients."""
    (weight, bias, coefficients), backward = parameters, gradient is not None
    batch_size, channel_count = image.shape[0], image.shape[-1]
    voxel_count, group_size = image.numel() // (batch_size * channel_count), channel_count // context.group_count
    lanes = min(triton.next_power_of_2(channel_count), MAX_LANES)
    rows, block_count = TILE_ELEMENTS // lanes, triton.cdiv(channel_count, lanes)
    chunk_size = rows * triton.cdiv(voxel_count, rows * MAX_CHUNKS)
    chunk_count = triton.cdiv(voxel_count, chunk_size)
    sums, result = coefficients.new_empty(batch_size, channel_count, 2, chunk_count), torch.empty_like(image)
    terms = torch.empty_like(coefficients) if backward else coefficients
    inputs = (image, image if gradient is None else gradient, coefficients)
    with torch.cuda.device_of(image):  # Triton launches on the current device
        sum_kernel[chunk_count, block_count, batch_size](
            *inputs, sums, context.slope, voxel_count, chunk_size, channel_count, rows, lanes, backward
        )
        sizes = (voxel_count, chunk_size, chunk_count, group_size, MAX_CHUNKS, triton.next_power_of_2(group_size))
        combine_kernel[context.group_count, batch_size](
            sums, weight, bias, coefficients, terms, context.epsilon, *sizes, backward, num_warps=8
        )
        apply_kernel[triton.cdiv(voxel_count, rows), block_count, batch_size](
            *inputs, terms, result, context.slope, voxel_count, channel_count, rows, lanes, backward
        )
    return result.movedim(-1, 1), terms


class NormActivation(torch.autograd.Function):
    """`apply(image, group_count, weight, bias, epsilon, slope)` is `leaky_relu(group_norm(...), slope)`."""

    @staticmethod
    def forward(
        context: Any, image: Tensor, group_count: int, weight: Tensor, bias: Tensor, epsilon: float, slope: float
    ) -> Tensor:
        context.group_count, context.epsilon, context.slope = group_count, float(epsilon), float(slope)
        coefficients = image.new_empty(*image.shape[:2], 4, dtype=torch.float32)
        image = image.movedim(1, -1).contiguous()
        context.save_for_backward(image, weight, bias, coefficients)
        # Detached, since autograd forbids changing a view in place.
        return _launch_kernels(context, image, None, weight, bias, coefficients)[0].detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        image, *parameters = context.saved_tensors
        image_gradient, terms = _launch_kernels(context, image, gradient.movedim(1, -1).contiguous(), *parameters)
        weight_gradient, bias_gradient = terms[..., 2:].permute(2, 0, 1).sum(1).contiguous()
        return image_gradient, None, weight_gradient, bias_gradient, None, None
