"""Winograd's minimal filtering for kernels of 3: up to 8 times fewer multiplications than direct convolution.

Tiles and kernels are evaluated at a few points per axis, multiplied there as matrices over the channels, and
interpolated back (Lavin and Gray 2016). These transforms are sparse matrices. Images are (B, D, H, W, C), and are
processed in blocks that fit in the CPU's cache.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple, Sequence, Tuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

Triple = Tuple[int, ...]
Pass = Tuple[int, Tensor, Tensor, Tensor]  # a CSR matrix: column count, indices, row offsets, weights
# Interpolation points by tile length; the last is infinity. Longer tiles lose much precision and gain little time.
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 2 / 3, -2 / 3, 1.5, -1.5)}
BLOCK_VALUES = 2**19
# Nanoseconds on one core with AVX2. Only their ratios count.
PLAIN_PRODUCT, TILED_PRODUCT, TILE_VALUE, KERNEL_VALUE = 0.02, 0.028, 0.45, 0.8
# Points, tiles and length are "azd" for the depth, "byh" for the height and "cxw" for the width. A pass has its axis,
# and the orders of its rows before and after tiling. These orders keep rows that are read together in the cache.
AXES = "azdbyhcxwH"
FORWARD_PASSES = ("azd", "dH", "zha"), ("cxw", "zhaw", "zhacx"), ("byh", "zhac", "acbzy")
INVERSE_PASSES = ("byh", "aczh", "acbzy"), ("cxw", "zhaw", "aczhx"), ("azd", "hd", "zha")


@lru_cache(None)
def choose_tile(batch: int, shape: Triple, kernel: Triple, inputs: int, outputs: int) -> Triple | None:
    """Return the cheapest tile, or None for direct convolution. The cost is analytic, so that runs are reproducible."""

    def estimate_cost(tile: Triple) -> float:
        tiles = batch * math.prod(-(-length // tile_size) for length, tile_size in zip(shape, tile))
        tile_cost = inputs * outputs * TILED_PRODUCT + (max(inputs, 16) + max(outputs, 16)) * TILE_VALUE
        return 4e5 + _count_points(tile) * (tiles * tile_cost + inputs * outputs * KERNEL_VALUE)

    best = min(itertools.product(*(POINTS if tile_size == 3 else [1] for tile_size in kernel)), key=estimate_cost)
    direct_cost = batch * math.prod(shape) * math.prod(kernel) * inputs * outputs * PLAIN_PRODUCT
    return best if estimate_cost(best) < 0.8 * direct_cost else None


def _count_points(tile: Triple) -> int:
    return math.prod(tile_size + 2 for tile_size in tile if tile_size > 1)


@lru_cache(None)
def build_toom_cook_matrices(tile_size: int) -> dict[str, np.ndarray]:
    """Return the matrices that evaluate a "kernel", a "tile", and a tile with a one-voxel "rim" at the points."""
    if tile_size == 1:  # along an axis where the kernel is 1
        return dict.fromkeys(("kernel", "tile", "rim"), np.ones((1, 1)))

    def build_vandermonde(count: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[tile_size], count, increasing=True), np.eye(count)[-1]])

    return {
        "kernel": build_vandermonde(3),
        "tile": build_vandermonde(tile_size),
        "rim": np.linalg.inv(build_vandermonde(tile_size + 2)).T.round(12),
    }


def _expand_to_tiles(matrix: np.ndarray, tile_size: int, length: int) -> np.ndarray:
    """(points, tiles, length): the matrix applied to each tile of an axis, with zeros beyond its ends."""
    tiles, rim = -(-length // tile_size), (matrix.shape[1] - tile_size) // 2
    expanded = np.zeros((len(matrix), tiles, tiles * tile_size + 2 * rim))
    for tile in range(tiles):
        expanded[:, tile, tile * tile_size : (tile + 1) * tile_size + 2 * rim] = matrix
    return expanded[..., rim : rim + length]


@lru_cache(1024)
def _build_pass(values: bytes, letters: str, order: str, tiled: str, sizes: Triple, backwards: bool) -> Pass:
    """Expand `values` (points, tiles, length), whose axes are `letters`, to map rows in `order` to rows in `tiled`."""
    size = dict(zip(AXES, sizes))
    others = [letter for letter in tiled if letter not in letters]

    def compute_indices(axes: str, last_axes: str) -> np.ndarray:
        indices = np.arange(math.prod(size[letter] for letter in axes)).reshape([size[letter] for letter in axes])
        indices = indices.transpose([axes.replace("H", "h").index(letter) for letter in (*others, *last_axes)])
        return indices[: size[others[0]]].ravel()  # "H" counts a slice's lines, of which a block reads the first "h"

    coefficients = np.frombuffer(values).reshape(-1, size[letters[2]])
    matrix = sparse.kron(sparse.eye(math.prod(size[letter] for letter in others)), coefficients, "coo")
    rows, columns = compute_indices(tiled, letters[:2]), compute_indices(order, letters[2])
    matrix = sparse.coo_matrix((matrix.data, (rows[matrix.row], columns[matrix.col])), (len(rows), columns[-1] + 1))
    matrix = sparse.csr_matrix(matrix.T if backwards else matrix, dtype=np.float32)
    matrix.eliminate_zeros()
    indices, offsets, weights = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    return matrix.shape[1], indices, offsets, weights


class _Transform(NamedTuple):
    """Takes a region of (slices, lines, W, C) to (points, tiles, C), or back."""

    slices: slice
    lines: slice
    passes: list[Pass]

    def transform_region(self, image: Tensor) -> Tensor:
        (slices, lines), height = self[:2], image.shape[1]
        return self._apply_passes(
            image.flatten(0, 1)[slices.start * height + lines.start : (slices.stop - 1) * height + lines.stop]
        )

    def restore_region(self, values: Tensor) -> Tensor:
        """The region, as (slices, lines, W * C)."""
        return (
            self._apply_passes(values)
            .view(self.lines.stop - self.lines.start, self.slices.stop - self.slices.start, -1)
            .transpose(0, 1)
        )

    def _apply_passes(self, values: Tensor) -> Tensor:
        # On a CPU, `embedding_bag` multiplies by a sparse matrix at about the speed of a copy.
        for column_count, indices, offsets, weights in self.passes:
            rows = values.view(column_count, -1)
            values = F.embedding_bag(
                indices, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
            )
        return values


def _build_transform(depth: np.ndarray, height: np.ndarray, width: np.ndarray, backwards: bool) -> _Transform:
    """From each axis's (points, tiles, length)."""
    used = (np.flatnonzero(matrix.any((0, 1))).tolist() for matrix in (depth, height))
    slices, lines = (slice(indices[0], indices[-1] + 1) for indices in used)
    matrices = {"azd": depth[..., slices], "byh": height[..., lines], "cxw": width}
    sizes = (*(size for matrix in matrices.values() for size in matrix.shape), height.shape[2])
    passes = [
        _build_pass(matrices[step[0]].tobytes(), *step, sizes, backwards)
        for step in (INVERSE_PASSES if backwards else FORWARD_PASSES)
    ]
    return _Transform(slices, lines, passes)


@lru_cache(None)
def _build_kernel_transform(tile: Triple, backwards: bool) -> _Transform:
    depth, height, width = (build_toom_cook_matrices(tile_size)["kernel"][:, None] for tile_size in tile)
    return _build_transform(depth, height, width, backwards)


@lru_cache(256)
def _build_block_transforms(shape: Triple, tile: Triple, tiles: int, kind: str, backwards: bool) -> list[_Transform]:
    """Split one image (D, H, W), or several stacked along D, into blocks of about `tiles` tiles."""
    stacked, *image_shape = shape
    depth, height, width = (
        _expand_to_tiles(build_toom_cook_matrices(tile_size)[kind], tile_size, length)
        for tile_size, length in zip(tile, image_shape)
    )
    depth = np.stack([np.kron(np.eye(stacked), point) for point in depth])
    row_tile_count = tiles / width.shape[1]

    def split_axis(axis: np.ndarray, size: float) -> Sequence[np.ndarray]:
        return np.array_split(axis, int(np.clip(round(axis.shape[1] / size), 1, axis.shape[1])), 1)

    parts = itertools.product(split_axis(depth, row_tile_count / height.shape[1]), split_axis(height, row_tile_count))
    return [_build_transform(*part, width, backwards) for part in parts]


def _filter_image(
    image: Tensor, kernel: Tensor, bias: Tensor | None, tile: Triple, output_gradient: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Correlate (B, D, H, W, C) with (d, h, w, K, C), which may be stored with its last two axes swapped.

    The second result is the kernel's gradient for `output_gradient` (B, D, H, W, K). It reuses the image's transform.
    """
    (batch, *shape, inputs), outputs, points = image.shape, kernel.shape[3], _count_points(tile)
    tiles = max(BLOCK_VALUES * torch.get_num_threads() // (points * max(inputs, outputs)), min(inputs, outputs, 128))
    group_size = max(1, tiles * math.prod(tile) // math.prod(shape))
    # Transposing a kernel is slow, and the matrix product accepts both layouts.
    swapped = kernel.stride(3) < kernel.stride(4)
    stored = (kernel.transpose(3, 4) if swapped else kernel).contiguous()
    spectrum = _build_kernel_transform(tile, False).transform_region(stored).view(points, *stored.shape[3:])
    spectrum = spectrum if swapped else spectrum.transpose(1, 2)
    result, line = image.new_empty(batch, *shape, outputs), 0 if bias is None else bias.repeat(shape[2])
    gradient = kernel.new_empty(0) if output_gradient is None else kernel.new_zeros(points, inputs, outputs)
    for start in range(0, batch, group_size):
        group = slice(start, start + group_size)
        source, target = image[group].flatten(0, 1), result[group].flatten(0, 1).flatten(2)
        layout = (len(image[group]), *shape), tile, tiles
        blocks = zip(_build_block_transforms(*layout, "rim", False), _build_block_transforms(*layout, "tile", True))
        for index, (transform, inverse) in enumerate(blocks):
            values = transform.transform_region(source).view(points, -1, inputs)
            region = target[inverse.slices, inverse.lines]
            torch.add(inverse.restore_region(torch.bmm(values, spectrum)), line, out=region)
            if output_gradient is not None:
                gradient_transform = _build_block_transforms(*layout, "tile", False)[index]
                transformed = gradient_transform.transform_region(output_gradient[group].flatten(0, 1))
                gradient.baddbmm_(values.transpose(1, 2), transformed.view(points, -1, outputs))
    if output_gradient is not None:
        gradient = (
            _build_kernel_transform(tile, True)
            .restore_region(gradient)
            .view(*kernel.shape[:3], inputs, outputs)
            .transpose(3, 4)
        )
    return result, gradient


def _to_channels_last(array: Tensor) -> Tensor:
    """(B, C, ...) in 2D or 3D as (B, D, H, W, C)."""
    return (array if array.dim() == 5 else array[:, :, None]).detach().movedim(1, -1)


def _to_channels_first(array: Tensor, axes: int) -> Tensor:
    # Detached, since autograd forbids changing a view in place.
    return (array if axes == 5 else array[:, 0]).movedim(-1, 1).detach()


class Convolution(torch.autograd.Function):
    """`apply(image, weight, bias, tile)` is `conv2d` or `conv3d` with stride 1 and the padding that keeps the shape."""

    @staticmethod
    def forward(context: Any, image: Tensor, weight: Tensor, bias: Tensor | None, tile: Triple) -> Tensor:
        context.tile = tile
        context.save_for_backward(image, weight)
        kernel = _to_channels_last(weight).movedim(0, 3)
        output, _ = _filter_image(_to_channels_last(image).contiguous(), kernel, bias, tile)
        return _to_channels_first(output, image.dim())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (image, weight), axes = context.saved_tensors, gradient.dim()
        gradient = _to_channels_last(gradient).contiguous()
        flipped = _to_channels_last(weight).movedim(0, 3).flip(0, 1, 2).transpose(3, 4)
        image_gradient, flipped_gradient = _filter_image(
            gradient, flipped, None, context.tile, _to_channels_last(image).contiguous()
        )
        weight_gradient = flipped_gradient.transpose(3, 4).flip(0, 1, 2).movedim(3, 0)
        bias_gradient = gradient.flatten(0, 2).sum(0).sum(0) if context.needs_input_grad[2] else None
        return _to_channels_first(image_gradient, axes), _to_channels_first(weight_gradient, axes), bias_gradient, None
