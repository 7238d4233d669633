"""Running an ensemble's passes, one for each fold and mirroring, on the tiles that still need them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched, pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nnattn_core.data.mirroring import list_flip_combinations
from nnattn_core.progress import create_torch_pool, limit_torch_threads, map_in_order
from nnattn_core.screening import AirFilter

CPU_BATCH_CELLS = 2**18  # of the finest feature map; larger batches exceed the CPU cache
CPU_CELLS = 2**20  # summed over concurrent batches
MAX_CPU_WORKERS = 4
# The tiles of a chunk advance together, so that their passes fill batches. The bytes are those of their outputs.
MAX_CHUNK_TILES, MAX_CHUNK_BYTES = 64, 2**27
CHECKPOINTS = (1, 2, 4, 6, 10, 16, 24)  # the pass counts after which a tile may be settled
# Takes a network's index and patches (B, C, D, H, W), and returns the output of each patch.
BatchFunction = Callable[[int, Tensor], Sequence[Any]]


class Pass(NamedTuple):
    """`flip` holds negative axes."""

    network_index: int
    flip: tuple[int, ...]


class Tile(Protocol):
    """Accumulates the outputs of one `patch` (C, D, H, W)."""

    patch: Tensor

    def add_output(self, output: Any, ensemble_pass: Pass) -> None:
        """`output` is still mirrored, and must not be modified, since the tiles of air share one."""

    def is_settled(self) -> bool:
        """Return whether to skip the remaining passes. It is called after each count in `CHECKPOINTS`."""


def list_passes(network_count: int, mirror_axes: Sequence[int]) -> list[Pass]:
    """Return every pass once. Consecutive ones differ in both network and flip, so that a few represent all."""
    flips = list_flip_combinations(mirror_axes)
    # A flip is followed by its complement, which mirrors each axis the other way.
    flips = [flip for pair in zip(flips, reversed(flips)) for flip in pair][: len(flips)]
    period = math.lcm(network_count, len(flips))
    return [Pass((n + n // period) % network_count, flips[n % len(flips)]) for n in range(network_count * len(flips))]


def _split_into_batches[Job](jobs: list[Job], batch_size: int) -> Iterator[list[Job]]:
    """Yield full batches, then powers of two, since cuDNN tunes itself anew for each batch size."""
    start = 0
    while remaining_count := len(jobs) - start:
        size = batch_size if remaining_count >= batch_size else 1 << remaining_count.bit_length() - 1
        yield jobs[start : start + size]
        start += size


class PassScheduler:
    """Batches the passes of all scans that are predicted concurrently, and runs them in its own threads.

    `mirror_axes` are negative. A GPU has one thread, so concurrent scans do not multiply the network's memory.
    """

    def __init__(
        self,
        network_count: int,
        mirror_axes: Sequence[int],
        patch_size: Sequence[int],
        training_batch_size: int,
        device: torch.device,
        first_stride: Sequence[int] = (1,),
    ) -> None:
        self.passes, self.device = list_passes(network_count, mirror_axes), device
        # The first pass of each network, from which the folds' disagreement is measured. One fold has none.
        self.compared_passes = self.passes[:network_count] if network_count > 1 else []
        self.voxel_count = math.prod(patch_size)
        # Without gradients, twice the training batch needs less memory than training did.
        self.batch_size, self.worker_count = 2 * training_batch_size, 1
        if device.type == "cpu":
            cell_count = math.ceil(self.voxel_count / math.prod(first_stride))
            self.worker_count = max(1, min(torch.get_num_threads(), CPU_CELLS // cell_count, MAX_CPU_WORKERS))
            self.batch_size = max(1, min(CPU_BATCH_CELLS // cell_count, 8 // self.worker_count))
        self.pool = create_torch_pool(self.worker_count)
        if device.type == "cuda":  # Triton launches its kernels on the thread's current device
            self.pool.submit(torch.cuda.set_device, torch.empty(0, device=device).device).result()

    def cancel_passes(self) -> None:
        """Make every running and later call of `run_passes` raise an exception."""
        self.pool.shutdown(wait=False, cancel_futures=True)

    def run_passes[T: Tile](
        self,
        tiles: Iterable[T],
        run_batch: BatchFunction,
        output_channel_count: int,
        air_filter: AirFilter,
        *,
        exhaustive: bool,
    ) -> Iterator[T]:
        """Yield the tiles in order, with their outputs. If `exhaustive`, every tile gets every pass."""
        chunk_size = MAX_CHUNK_BYTES // (4 * self.voxel_count * max(1, output_channel_count))
        checkpoints = [] if exhaustive else [count for count in CHECKPOINTS if count < len(self.passes)]
        reuse_air = partial(self._reuse_air, air_filter, {}, run_batch)
        for chunk in batched(tiles, max(1, min(chunk_size, MAX_CHUNK_TILES))):  # noqa: B911 (no strict= on 3.12)
            # The workers occupy the cores, so each parallel operation of this thread would wait for one.
            with limit_torch_threads(1) if self.worker_count > 1 else nullcontext():
                pending = list(chunk)
                for start, stop in pairwise([0, *checkpoints, len(self.passes)]):
                    if start:
                        pending = selected = [tile for tile in pending if not tile.is_settled()]
                    else:
                        selected = [tile for tile in chunk if exhaustive or not reuse_air(tile)]
                    self._add_outputs(selected, self.passes[start:stop], run_batch)
            yield from chunk

    def _reuse_air(
        self, air_filter: AirFilter, outputs: dict[tuple[int, ...], Any], run_batch: BatchFunction, tile: Tile
    ) -> bool:
        """Give a uniform tile its first pass, which is computed once for each value. Return whether it is uniform."""
        if (key := air_filter.find_uniform_values(tile.patch)) is None:
            return False
        if key not in outputs:
            patch = air_filter.build_uniform_patch(key, tile.patch)
            [outputs[key]] = self.pool.submit(self._run_batch, run_batch, [(patch, self.passes[0])]).result()
        tile.add_output(outputs[key], self.passes[0])
        return True

    def _add_outputs(self, tiles: Sequence[Tile], passes: Sequence[Pass], run_batch: BatchFunction) -> None:
        for tile in tiles:  # once for all its passes
            tile.patch = tile.patch.to(self.device)
        batches: list[list[tuple[Tile, Pass]]] = []
        for network_index in sorted({item.network_index for item in passes}):
            jobs = [(tile, item) for tile in tiles for item in passes if item.network_index == network_index]
            batches += _split_into_batches(jobs, self.batch_size)
        inputs = ([(tile.patch, item) for tile, item in batch] for batch in batches)
        results = map_in_order(partial(self._run_batch, run_batch), inputs, self.pool, self.worker_count)
        for batch in batches:
            for (tile, item), output in zip(batch, next(results)):
                tile.add_output(output, item)

    @torch.inference_mode()
    def _run_batch(self, run_batch: BatchFunction, jobs: Sequence[tuple[Tensor, Pass]]) -> Sequence[Any]:
        patches = torch.stack([patch.to(self.device).flip(item.flip) for patch, item in jobs])
        return run_batch(jobs[0][1].network_index, patches)
