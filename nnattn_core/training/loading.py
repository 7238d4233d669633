"""Loading batches in worker processes, and sending them to the training device."""

import gc
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from nnattn_core.errors import InputError
from nnattn_core.progress import get_cpu_count

LOADER_TIMEOUT_SECONDS = 600
MAX_DEFAULT_WORKERS = 12
# A forked worker starts at once and shares the parent's libraries. The others each import torch again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def count_loader_workers(device: torch.device) -> int:
    """On a CPU, loader processes would only take cores from the network."""
    if (override := os.environ.get("NNATTN_LOADERS", "")).isdecimal():
        return int(override)
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes share the machine's cores
    spare_cores = max(get_cpu_count() // local_rank_count - 1, 0)
    return min(spare_cores, MAX_DEFAULT_WORKERS) if device.type == "cuda" else 0


def _ignore_stop_signals(_: int) -> None:
    """Terminals, torchrun and Slurm signal every process. The parent needs its workers until it has saved its step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _replace_main_module() -> Iterator[None]:
    """A spawned worker would run the user's script again, unless that has a `__main__` guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


@contextmanager
def _explain_loader_errors(is_loader_error: Callable[[], bool]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError, EOFError) as error:
        if not is_loader_error():
            raise
        raise InputError(
            "A loader process",
            f"died or stalled, most often for lack of memory or of shared memory ({str(error).strip()[-200:]})",
            "repeat the command with NNATTN_LOADERS=2, or 0 for none",
        ) from error


def _send_to_gpu(batch: Any, copy_stream: torch.cuda.Stream) -> Any:
    """The copies overlap the previous step, which is still running on the current stream."""
    compute_stream = torch.cuda.current_stream()

    def send_tensor(tensor: Tensor) -> Tensor:
        tensor = tensor.to(copy_stream.device, non_blocking=True)
        tensor.record_stream(compute_stream)
        return tensor

    with torch.cuda.stream(copy_stream):
        batch = tree_map_only(Tensor, send_tensor, batch)
    compute_stream.wait_stream(copy_stream)
    return batch


@contextmanager
def load_batches(
    dataset: Dataset, steps: Sequence[int], device: torch.device, use_workers: bool = True
) -> Iterator[Iterator[Any]]:
    """Yield an iterator of `dataset[step]` on `device`, for each of `steps`. A worker's failure raises `InputError`."""
    worker_count = count_loader_workers(device) if use_workers else 0
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        timeout=LOADER_TIMEOUT_SECONDS if worker_count else 0,
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context=START_METHOD if worker_count else None,
    )
    if worker_count and device.type == "cuda":
        gc.collect()  # a forked worker that collects a dead CUDA object aborts
    other_children = set(multiprocessing.active_children())
    with _replace_main_module(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # workers use no other thread's locks
        iterator = iter(loader)
    workers = set(multiprocessing.active_children()) - other_children
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def iterate_batches() -> Iterator[Any]:
        for _ in steps:
            with _explain_loader_errors(lambda: worker_count > 0):
                batch = next(iterator)
            yield _send_to_gpu(batch, copy_stream) if copy_stream else batch

    try:
        # torch's SIGCHLD handler reports a worker's death in whatever code the main thread is running.
        with _explain_loader_errors(lambda: len(workers) < worker_count or any(worker.exitcode for worker in workers)):
            yield iterate_batches()
    finally:
        if worker_count:
            iterator._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:
            worker.kill()  # a stalled worker ignores the SIGTERM that the DataLoader sends
