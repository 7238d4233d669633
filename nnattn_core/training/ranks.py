"""Collectives and work partitioning for the ranks that train one fold. With one rank, nothing is communicated.

Every rank must make the same calls in the same order. `launching.init_process_group` connects the ranks.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nnattn_core.errors import InputError


@dataclass
class DistributedState:
    """The groups are Fabric's `TorchCollective`s. `Fabric.all_reduce` would add a barrier, which blocks the host.

    `long_timeout_group` is for waits that last as long as another rank's preprocessing or validation.
    """

    rank: int = 0
    world_size: int = 1
    group: Any = None
    long_timeout_group: Any = None


state = DistributedState()


def is_rank_zero() -> bool:
    """Rank 0 makes the plan and writes the run's files."""
    return state.rank == 0


def all_gather_object[Item](local_value: Item) -> list[Item]:
    values = [local_value] * state.world_size
    return state.long_timeout_group.all_gather_object(values, local_value) if state.world_size > 1 else values


def barrier() -> None:
    all_gather_object(None)


def broadcast_from_rank_zero[Item](function: Callable[[], Item]) -> Item:
    """Call `function` on rank 0 only, and return its result on every rank."""
    result: list[Any] = [function() if is_rank_zero() else None]
    if state.world_size > 1:
        state.long_timeout_group.broadcast_object_list(result, 0)
    return result[0]


def all_reduce_mean(values: Tensor) -> Tensor:
    """Return the mean over the ranks, without a gradient. It does not synchronise the host with a GPU."""
    if state.world_size == 1:
        return values
    return state.group.all_reduce(values.detach().to(torch.float32, copy=True)) / state.world_size


def all_reduce_max(*numbers: int) -> list[int]:
    """Return each number's maximum over the ranks. For a flag, that is whether any rank has set it."""
    if state.world_size == 1:
        return list(numbers)
    return state.group.all_reduce(torch.tensor(numbers, dtype=torch.long), "max").tolist()


def require_equal_across_ranks(local_value: object) -> None:
    """The ranks divide one task, so the different arguments of one rank would otherwise be ignored silently."""
    if any(value != local_value for value in all_gather_object(local_value)):
        remedy = "give all the same command; to run srun's tasks separately, prefix `env -u SLURM_STEP_NUM_TASKS`"
        raise InputError("The ranks of this job", "differ in their options or their data", remedy)


def lock_on_rank_zero(lock: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    return lock() if is_rank_zero() else nullcontext()


@contextmanager
def run_rank_zero_first() -> Iterator[None]:
    """For a block that fills a cache. The other ranks then read that cache, or fill their own node's."""
    if not is_rank_zero():
        barrier()
    yield
    if is_rank_zero():
        barrier()
    barrier()


def get_local_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's contiguous slice. The lowest ranks each get one item of the remainder, as in nnU-Net."""
    shard_size, remainder = divmod(len(items), state.world_size)
    start = state.rank * shard_size + min(state.rank, remainder)
    return items[start : start + shard_size + (state.rank < remainder)]


def fill_cache_in_parallel[Item, Result](function: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> Result:
    """Return `function(items)`, which must cache each item. Every rank first computes its own shard."""
    if state.world_size > 1:
        function(get_local_shard(items))
        barrier()
    return function(items)


def get_shard_weight(batch_size: int) -> float:
    """Return the factor for a mean over this rank's shard, such that the mean over ranks is the mean over the batch."""
    return len(get_local_shard(range(batch_size))) * state.world_size / batch_size


def derive_rank_seed(seed: Sequence[int]) -> Sequence[int]:
    return seed if state.world_size == 1 else [*seed, state.world_size, state.rank]


def validate_batch_size(batch_size: int) -> None:
    if batch_size < state.world_size:
        remedy = f"launch at most {batch_size} processes, or start a new run with --set batch_size={state.world_size}"
        raise InputError(f"batch_size={batch_size}", f"is less than world_size={state.world_size}", remedy)


def adjust_batch_size(plan: Any, overrides: Container[str]) -> Any:
    """Return the plan with `batch_size` raised to the world size, unless the user's `overrides` fix it."""
    if plan.batch_size < state.world_size and "batch_size" not in overrides:
        reasons = plan.reasons | {"batch_size": "one for each process"}
        return replace(plan, batch_size=state.world_size, reasons=reasons)
    validate_batch_size(plan.batch_size)
    return plan
