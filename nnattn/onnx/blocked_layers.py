"""3D layers as ONNX nodes, in the channel-blocked layout of onnxruntime's fast 2D convolutions.

onnxruntime has no fast 3D convolution, and reorders the input and output of each 2D convolution that it is given. Here
the slices of a feature map are a batch of 2D images that stay in the kernels' layout from layer to layer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnattn.onnx.graph_editor import GraphEditor
from nnattn_core.ops.cpu.winograd import POINTS, build_toom_cook_matrices

BLOCKED_DOMAIN = "com.microsoft.nchwc"
MIN_WINOGRAD_CHANNELS = 8, 64  # along the depth and the height; with fewer, the transforms cost more than they save
CHUNK_VALUES = 2**22  # limits the memory of Winograd's transformed tiles


class FeatureMap(NamedTuple):
    """The value `name` is (B, D, blocks, H, W * block_size), with the channels of a block innermost.

    The channels that fill the last block are zero.
    """

    name: str
    channel_count: int
    shape: tuple[int, ...]
    block_size: int

    @property
    def block_count(self) -> int:
        return math.ceil(self.channel_count / self.block_size)

    @property
    def padded_channel_count(self) -> int:
        return self.block_count * self.block_size

    @property
    def slice_size(self) -> int:
        return self.padded_channel_count * self.shape[1] * self.shape[2]


def _pad_array(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Append zeros, so that the leading axes have `sizes`."""
    widths = [(0, size - length) for size, length in zip((*sizes, *array.shape[len(sizes) :]), array.shape)]
    return np.pad(array, widths) if np.any(widths) else array


def _list_tile_indices(length: int, tile_size: int) -> np.ndarray:
    """Return (tiles, points): the indices that each tile reads, some of which lie outside the axis."""
    offsets = np.arange(-1, tile_size + 1) if tile_size > 1 else 0
    return np.arange(0, length, tile_size)[:, None] + offsets


def _choose_tile(shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, int] | None:
    """Return the depth and height of a Winograd tile, or None for direct convolution."""
    (outputs, inputs, *kernel), tile = weight_shape, [1, 1]
    # Winograd multiplies the number of weights, which on a small feature map costs more than it saves.
    if math.prod(shape) >= 8 * outputs:
        for axis, min_channel_count in enumerate(MIN_WINOGRAD_CHANNELS):
            if kernel[axis] == 3 and min(outputs, inputs) >= min_channel_count:
                tile[axis] = min(POINTS, key=lambda size: math.ceil(shape[axis] / size) * (size + 2))
    return (tile[0], tile[1]) if max(tile) > 1 else None


class BlockedLayers:
    """Adds nodes to `editor`. `block_size` is the CPU's vector width, or 1 for standard operators only."""

    def __init__(self, editor: GraphEditor, block_size: int, batch_size: int) -> None:
        self.add_node, self.add_reshape, self.add_constant = editor.add_node, editor.add_reshape, editor.add_constant
        self.block_size, self.batch_size, self.domain = block_size, batch_size, BLOCKED_DOMAIN if block_size > 1 else ""
        self.affine_arguments: dict[str, tuple[FeatureMap, Any, Any]] = {}  # by the name of the result

    def _create_map(self, name: str, channel_count: int, shape: Sequence[int], block_size: int = 0) -> FeatureMap:
        """`name` has the element order of a `FeatureMap`, in any shape."""
        result = FeatureMap(name, channel_count, tuple(shape), block_size or self.block_size)
        return result._replace(
            name=self.add_reshape(name, -1, shape[0], result.block_count, shape[1], shape[2] * result.block_size)
        )

    def _add_transpose(self, name: str, shape: Sequence[int], *order: int) -> str:
        return self.add_node("Transpose", self.add_reshape(name, -1, *shape), perm=[0, *order])

    def from_standard(self, name: str, channel_count: int, shape: Sequence[int], block_size: int) -> FeatureMap:
        """Convert (B, C, D, H, W). onnxruntime transposes quickly only if one axis moves."""
        block_count, voxel_count = math.ceil(channel_count / block_size), math.prod(shape)
        if padding := -channel_count % block_size:
            name = self.add_node("Pad", name, [0, padding], "", [1])
        if block_size > 1:
            name = self._add_transpose(name, (block_size, voxel_count), 2, 1)
        if block_count > 1:
            name = self._add_transpose(name, (block_count, shape[0], voxel_count // shape[0] * block_size), 2, 1, 3)
        return self._create_map(name, channel_count, shape, block_size)

    def to_standard(self, source: FeatureMap) -> str:
        name = self.add_node("Transpose", source.name, perm=[0, 2, 1, 3, 4]) if source.block_count > 1 else source.name
        name = self._add_transpose(name, (math.prod(source.shape), source.block_size), 2, 1)
        name = self.add_reshape(name, -1, source.padded_channel_count, *source.shape)
        return self._remove_padded_channels(name, source, 1)

    def to_channels_last(self, source: FeatureMap) -> str:
        shape = source.block_count, math.prod(source.shape[1:]), source.block_size
        name = self._add_transpose(source.name, shape, 2, 1, 3) if source.block_count > 1 else source.name
        return self._remove_padded_channels(
            self.add_reshape(name, -1, *source.shape, source.padded_channel_count), source, 4
        )

    def _remove_padded_channels(self, name: str, source: FeatureMap, axis: int) -> str:
        is_padded = source.channel_count < source.padded_channel_count
        return self.add_node("Slice", name, [0], [source.channel_count], [axis]) if is_padded else name

    def _prepare_conv2d(
        self, weight: np.ndarray, bias: np.ndarray, input_block_size: int, plane: Sequence[int], **attributes: Any
    ) -> Callable[[str], str]:
        """Store `weight` (groups, outputs, inputs, h, w). The result convolves images of the shape `plane` with it."""
        groups, outputs, inputs, *kernel = weight.shape
        blocks = weight.reshape(-1, self.block_size, inputs // input_block_size, input_block_size, *kernel)
        weight = blocks.transpose(0, 2, 4, 5, 3, 1).reshape(groups * outputs, inputs, *kernel)
        constants = self.add_constant(weight), self.add_constant(bias.ravel())
        attributes |= {"domain": self.domain, "group": groups}
        return lambda name: self.add_node(
            "Conv", self.add_reshape(name, -1, groups * inputs, *plane), *constants, **attributes
        )

    def add_convolution(
        self, source: FeatureMap, weight: np.ndarray, bias: np.ndarray, strides: Sequence[int], pads: Sequence[int]
    ) -> FeatureMap:
        """The slices under the kernel become the channels of one 2D image.

        `source` may have a `block_size` of 1 if those channels are fewer than a block.
        """
        (channel_count, _, *kernel), depth = weight.shape, source.shape[0]
        shape = ((np.add(source.shape, pads[:3]) + pads[3:] - kernel) // strides + 1).tolist()
        weight = _pad_array(weight, channel_count + -channel_count % self.block_size, source.padded_channel_count)
        bias = _pad_array(bias, len(weight))
        keeps_shape = max(strides) == 1 and list(pads) == [(size - 1) / 2 for size in kernel] * 2
        if keeps_shape and source.block_size == self.block_size and (tile := _choose_tile(shape, weight.shape)):
            return self._add_winograd_convolution(source, weight, bias, tile)._replace(channel_count=channel_count)
        name = self.add_reshape(source.name, -1, depth, source.slice_size)
        if pads[0] or pads[3]:
            name = self.add_node("Pad", name, [pads[0], pads[3]], "", [1])
        indices = (strides[0] * np.arange(shape[0])[:, None] + np.arange(kernel[0])).ravel()
        if not np.array_equal(indices, np.arange(depth + pads[0] + pads[3])):
            name = self.add_node("Gather", name, indices, axis=1)
        weight = weight.swapaxes(1, 2).reshape(1, len(weight), -1, *kernel[1:])
        add_conv2d = self._prepare_conv2d(
            weight, bias, source.block_size, source.shape[1:], strides=strides[1:], pads=[*pads[1:3], *pads[4:]]
        )
        return self._create_map(add_conv2d(name), channel_count, shape)

    def _add_winograd_convolution(
        self, source: FeatureMap, weight: np.ndarray, bias: np.ndarray, tile: tuple[int, int]
    ) -> FeatureMap:
        """Winograd's algorithm along the depth and the height, where `tile` is above 1. Each point is one group."""
        (depth, height, width), (outputs, inputs) = source.shape, weight.shape[:2]
        depth_matrices, height_matrices = map(build_toom_cook_matrices, tile)
        slice_indices, row_indices = map(_list_tile_indices, (depth, height), tile)
        row_count, row_size = len(row_indices), width * self.block_size
        point_counts = slice_indices.shape[1], row_indices.shape[1]

        def transform_kernels(kernels: np.ndarray, axis: int) -> np.ndarray:
            """Replace the kernel's `axis` by a size of 1, and prepend the points."""
            matrix = build_toom_cook_matrices(tile[axis])["kernel"].astype(np.float32)
            if tile[axis] == 1:
                return kernels[None]
            return np.expand_dims(np.tensordot(matrix, kernels, (1, axis - 3)), axis - 3)

        weight = transform_kernels(transform_kernels(weight, 1), 0)
        weight = weight.reshape(-1, outputs, inputs, *weight.shape[-2:])
        # These values at the points interpolate to ones.
        ones = np.kron(*(np.linalg.pinv(matrices["tile"].T).sum(1) for matrices in (depth_matrices, height_matrices)))
        pads = [size // 2 for size in weight.shape[3:]] * 2
        add_conv2d = self._prepare_conv2d(weight, np.outer(ones, bias), self.block_size, (row_count, width), pads=pads)

        # Zero columns in the outer tiles' matrices replace padding along the depth.
        indices = slice_indices.clip(0, depth - 1)
        input_matrices = depth_matrices["rim"] * (indices == slice_indices)[:, None]
        rows = self.add_reshape(source.name, -1, depth, source.slice_size)
        if tile[1] > 1:
            rows = self.add_node("Pad", self.add_reshape(rows, 0, -1, row_size), [0, 1], "", [1])
            first_rows = height * (indices[..., None, None] * source.block_count + np.arange(source.block_count))
            offsets = row_indices.T[:, None]
            # (tiles, depth points, height points, blocks, tiles), where -1 is the appended row of zeros
            indices = np.where((offsets >= 0) & (offsets < height), first_rows[..., None] + offsets, -1)

        def add_transform(matrix: np.ndarray, name: str, *shape: int) -> str:
            return self.add_node("MatMul", matrix, self.add_reshape(name, -1, *shape)) if matrix.shape[-1] > 1 else name

        input_size, output_size = inputs * row_count * width, outputs * row_count * width
        chunk_size, chunks = max(1, CHUNK_VALUES // (len(weight) * max(input_size, output_size))), []
        for start in range(0, len(indices), chunk_size):
            matrices = input_matrices[start : start + chunk_size]
            name = self.add_node("Gather", rows, indices[start : start + chunk_size], axis=1)
            name = add_transform(matrices, name, *matrices.shape[:2], point_counts[1] * input_size)
            name = add_conv2d(add_transform(height_matrices["rim"], name, point_counts[1], input_size))
            name = add_transform(height_matrices["tile"].T, name, point_counts[1], output_size)
            name = add_transform(depth_matrices["tile"].T, name, point_counts[0], tile[1] * output_size)
            if tile[1] > 1:
                name = self._add_transpose(name, (tile[1], output_size // row_size, row_size), 2, 1, 3)
            chunks.append(self.add_reshape(name, -1, len(matrices) * math.prod(tile) * output_size))
        name = self.add_node("Concat", *chunks, axis=1) if len(chunks) > 1 else chunks[0]
        tiled = self._create_map(name, outputs, (len(indices) * tile[0], row_count * tile[1], width))
        return self.add_crop(tiled, source.shape)

    def add_transposed_convolution(self, source: FeatureMap, weight: np.ndarray, bias: np.ndarray) -> FeatureMap:
        """For strides equal to the kernel: a pointwise convolution computes all output voxels of an input voxel."""
        (_, channel_count, *kernel), block_size = weight.shape, self.block_size
        padded_count = channel_count + -channel_count % block_size
        weight = _pad_array(weight, source.padded_channel_count, padded_count)
        # The outputs are ordered (d, blocks, h, w, block_size).
        weight = weight.reshape(len(weight), -1, block_size, *kernel).transpose(3, 1, 4, 5, 2, 0)
        bias = np.broadcast_to(_pad_array(bias, padded_count).reshape(-1, 1, 1, block_size), weight.shape[:-1])
        add_conv2d = self._prepare_conv2d(
            weight.reshape(1, bias.size, -1, 1, 1), bias, source.block_size, source.shape[1:]
        )
        name = self._add_transpose(add_conv2d(source.name), (*kernel[1:], *source.shape[1:], block_size), 3, 1, 4, 2, 5)
        return self._create_map(name, channel_count, np.multiply(source.shape, kernel).tolist())

    def add_nearest_upsampling(self, source: FeatureMap, factors: Sequence[int]) -> FeatureMap:
        depth, height, width = source.shape
        name = self.add_reshape(source.name, -1, 1, source.block_count * height, 1, width, 1, source.block_size)
        name = self.add_node("Expand", name, [1, factors[0], 1, factors[1], 1, factors[2], 1])
        return self._create_map(
            name, source.channel_count, (depth * factors[0], height * factors[1], width * factors[2])
        )

    def add_crop(self, source: FeatureMap, shape: tuple[int, ...]) -> FeatureMap:
        if shape == source.shape:
            return source
        stops = [*shape[:2], shape[2] * source.block_size]
        return source._replace(name=self.add_node("Slice", source.name, [0, 0, 0], stops, [1, 3, 4]), shape=shape)

    def add_concatenation(self, sources: Sequence[FeatureMap]) -> FeatureMap:
        """Only the last of the `sources` may have padded channels."""
        name = self.add_node("Concat", *(source.name for source in sources), axis=2)
        return sources[0]._replace(name=name, channel_count=sum(source.channel_count for source in sources))

    def add_voxel_scaling(self, source: FeatureMap, factors: str) -> FeatureMap:
        """Multiply all channels by `factors` (B, 1, D, H, W)."""
        repeated = self.add_node("MatMul", self.add_reshape(factors, -1, 1), np.ones((1, source.block_size)))
        return source._replace(name=self.add_node("Mul", source.name, self._create_map(repeated, 1, source.shape).name))

    def add_group_norm(
        self, source: FeatureMap, group_count: int, weight: np.ndarray, bias: np.ndarray, epsilon: float
    ) -> FeatureMap:
        """The means reduce one axis at a time, since onnxruntime sums sequentially in float32."""
        (depth, height, width), block_size, channel_count = source.shape, self.block_size, source.padded_channel_count
        group_size = source.channel_count // group_count
        averaging = _pad_array(np.kron(np.eye(group_count), np.ones((group_size,) * 2)), channel_count, channel_count)

        def add_group_means(name: str, line_count: int, factor: float) -> str:
            """`name` is (B, D, blocks, `line_count`, block_size). Return (B, C), multiplied by `factor`."""
            for shape in ((line_count, block_size), (depth, channel_count)):
                name = self.add_node("ReduceMean", self.add_reshape(name, -1, *shape), [1], keepdims=0)
            return self.add_node("MatMul", name, averaging * factor / group_size)

        negated_means = add_group_means(self.add_node("ReduceMean", source.name, [3]), width, -1)
        centred = self._add_affine(source, np.ones((self.batch_size, channel_count)), negated_means)
        variances = add_group_means(self._add_squared_row_norms(centred), height, 1 / width)
        sigmas = self.add_node("Sqrt", self.add_node("Add", variances, epsilon))
        scales = self.add_node("Div", _pad_array(weight, channel_count), sigmas)
        return self._add_affine(centred, scales, np.tile(_pad_array(bias, channel_count), (self.batch_size, 1)))

    def _add_squared_row_norms(self, source: FeatureMap) -> str:
        """Return (B, D, blocks, H, block_size). A convolution of each row with itself needs no array of squares."""
        width = source.shape[2]
        if self.block_size == 1:
            return self.add_node("ReduceSumSquare", source.name, [4])
        group_count = self.batch_size * source.shape[0] * source.slice_size // width
        rows, kernels = (self.add_reshape(source.name, *sizes, 1, width) for sizes in ((1, -1), (-1, 1)))
        return self.add_node("Conv", rows, kernels, domain=BLOCKED_DOMAIN, group=group_count)

    def _add_affine(self, source: FeatureMap, scales: Any, shifts: Any, **attributes: Any) -> FeatureMap:
        """Apply `scales` and `shifts` (B, C) in one pass, as a depthwise convolution over all slices."""
        items = np.arange(self.batch_size).repeat(source.shape[0])
        weight, bias = (self.add_node("Gather", values, items) for values in (scales, shifts))
        name = self.add_node(
            "Conv",
            self.add_reshape(source.name, 1, -1, *source.shape[1:]),
            self.add_reshape(weight, -1, 1, 1, 1),
            self.add_reshape(bias, -1),
            domain=self.domain,
            group=len(items) * source.padded_channel_count,
            **attributes,
        )
        result = self._create_map(name, source.channel_count, source.shape)
        if not attributes:
            self.affine_arguments[result.name] = source, scales, shifts
        return result

    def add_rectifier(self, source: FeatureMap, slope: float) -> FeatureMap:
        """A ReLU, which is leaky if `slope` is not 0. After a norm, it is fused into the norm's last pass."""
        if self.block_size > 1 and (arguments := self.affine_arguments.get(source.name)):
            attributes = {"activation": "LeakyRelu", "activation_params": [slope]} if slope else {"activation": "Relu"}
            return self._add_affine(*arguments, **attributes)
        return source._replace(name=self.add_node("LeakyRelu", source.name, alpha=slope))
