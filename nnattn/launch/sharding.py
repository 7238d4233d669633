"""Sharding batches of cases across devices, and across the ranks that torchrun or srun started."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue

import torch

from nnattn_core.device import choose_devices
from nnattn_core.progress import console, map_in_threads, show_progress
from nnattn_core.training import ranks
from nnattn_core.training.launching import init_process_group, select_local_device


@contextmanager
def join_launcher() -> Iterator[None]:
    """Initialise the process group, if a launcher started this process."""
    quiet = console.quiet
    with init_process_group():
        console.quiet = quiet  # each rank prints the warnings for its cases
        yield


def select_local_devices(names: str | None) -> list[torch.device]:
    return choose_devices(names) if ranks.state.world_size == 1 else [select_local_device(names)]


def use_device(device: torch.device) -> AbstractContextManager[None]:
    """Make a GPU the current device of this thread."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def map_sharded[Batch: Sized, Result](
    title: str,
    workers: Sequence[tuple[Callable[[Batch], Result], torch.device]],
    batches: Sequence[Batch],
    estimate_cost: Callable[[Batch], int],
    cancel_calls: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Return the result of each batch, in order, after all ranks have finished.

    Batches are assigned to the ranks round-robin. Within a rank, each worker has a thread and takes the next batch.
    """
    idle_workers: SimpleQueue[tuple[Callable[[Batch], Result], torch.device]] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def process_batch(index: int) -> Result:
        function, device = worker = idle_workers.get()
        try:
            with use_device(device):
                return function(batches[index])
        finally:
            idle_workers.put(worker)

    indices: Sequence[int] = range(len(batches))
    if len(workers) * ranks.state.world_size > 1:  # largest first, so that the workers finish at about the same time
        indices = ranks.broadcast_from_rank_zero(lambda: sorted(indices, key=lambda n: -estimate_cost(batches[n])))
    local_indices, local_results = indices[ranks.state.rank :: ranks.state.world_size], {}
    case_count = sum(len(batches[index]) for index in local_indices)
    with show_progress(title, case_count) if ranks.is_rank_zero() else nullcontext(lambda: None) as advance:
        results = map_in_threads(process_batch, local_indices, min(len(workers), len(local_indices)), cancel_calls)
        for index, result in zip(local_indices, results, strict=True):
            local_results[index] = result
            for _ in range(len(batches[index])):
                advance()
    all_results = ChainMap(*ranks.all_gather_object(local_results))
    return [all_results[index] for index in range(len(batches))]
