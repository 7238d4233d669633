"""nnU-Net's sliding window and Gaussian blending, streamed by slice to limit memory with many classes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor

from nnattn_core.device import get_free_bytes

TILE_STEP = 0.5
IN_MEMORY_BYTES = 2**30
WORKING_SLICES = 6  # allocated by resampling in addition to the ring buffer, which is one slice in 2D


def _compute_tile_weights(length: int, tile_length: int) -> dict[int, Tensor]:
    """Map each tile's start on one axis to its normalised weights. The Gaussian is separable over the axes."""
    starts = (
        compute_steps_for_sliding_window([length], [tile_length], TILE_STEP)[0] if tile_length > 1 else range(length)
    )
    gaussian, total = (
        torch.exp(-0.5 * ((torch.arange(tile_length) - tile_length // 2) / (tile_length / 8)) ** 2),
        torch.zeros(length),
    )
    for start in starts:
        total[start : start + tile_length] += gaussian
    return {start: gaussian / total[start : start + tile_length] for start in starts}


def _has_free_memory(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size < get_free_bytes(device) / 4


class _RingBuffer:
    """The slices under one layer of tiles: on the GPU if they fit, else in memory, else in a temporary file."""

    def __init__(self, shape: Sequence[int], device: torch.device, exit_stack: ExitStack) -> None:
        self.shape, self.slice_bytes = tuple(shape), 4 * math.prod(shape[1:])
        size = shape[0] * self.slice_bytes
        self.device = device if _has_free_memory(device, size + WORKING_SLICES * self.slice_bytes) else "cpu"
        self.buffer = (
            torch.zeros(self.shape, device=self.device) if self.device != "cpu" or size <= IN_MEMORY_BYTES else None
        )
        if self.buffer is None:
            self.file = exit_stack.enter_context(TemporaryFile())  # noqa: SIM115
            # Allocate now: on a full disk, a write to mapped memory would crash the process.
            self.file.writelines([bytes(self.slice_bytes)] * shape[0])
            self.file.flush()

    def __getitem__(self, index: int) -> Tensor:
        index %= self.shape[0]
        if self.buffer is not None:
            return self.buffer[index]
        return torch.from_numpy(np.memmap(self.file, np.float32, "r+", index * self.slice_bytes, self.shape[1:]))

    def pop_slice(self, index: int) -> Tensor:
        plane = self[index]
        result = plane.clone()
        plane.zero_()
        return result


class Tiling:
    """Tiles of `patch` (d, h, w) over a `shape` that is no smaller. `starts` lists them layer by layer."""

    def __init__(self, shape: Sequence[int], patch: Sequence[int]) -> None:
        self.shape, self.weights_by_axis = shape, list(map(_compute_tile_weights, shape, patch))
        self.starts = list(itertools.product(*self.weights_by_axis))

    def iterate_tiles(self, image: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield each tile of `image` (C, D, H, W), and its weights along each axis."""
        for start in self.starts:
            weights = [weights_by_start[index] for weights_by_start, index in zip(self.weights_by_axis, start)]
            z, y, x = (slice(index, index + len(item)) for index, item in zip(start, weights))
            yield image[:, z, y, x], weights

    def blend_tiles(self, outputs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Convert each tile's (d, h, w, C) to each slice's (H, W, C), yielded once no later tile overlaps it."""
        ring, next_index, outputs = None, 0, iter(outputs)
        with ExitStack() as exit_stack:
            for top, row, column in self.starts:
                output = next(outputs)
                ring = ring or _RingBuffer((len(output), *self.shape[1:], output.shape[-1]), output.device, exit_stack)
                yield from map(ring.pop_slice, range(next_index, top))
                next_index, output = top, output.to(ring.device)
                weight = torch.outer(self.weights_by_axis[1][row], self.weights_by_axis[2][column])[..., None].to(
                    ring.device
                )
                region = slice(row, row + len(weight)), slice(column, column + weight.shape[1])
                for offset, depth_weight in enumerate(self.weights_by_axis[0][top].tolist()):
                    ring[top + offset][region].addcmul_(output[offset], weight, value=depth_weight)
                del output  # free it before the next one is computed
            assert ring
            yield from map(ring.pop_slice, range(next_index, self.shape[0]))
