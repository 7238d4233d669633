"""Status messages and progress bars, on standard error so that results can be piped, and ordered parallel maps."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from threading import Barrier
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
LOG_INTERVAL_SECONDS = 30
_active_bars: list[Progress] = []


def print_status(message: str) -> None:
    console.print(message)


@contextmanager
def show_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`. Without a terminal, as in a Slurm log, print a line every `LOG_INTERVAL_SECONDS`."""
    time_column = TimeRemainingColumn()
    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), time_column, "{task.fields[note]}")
    with Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal) as bar:
        task, log_time = bar.add_task(title, total=total, completed=completed, note=""), monotonic()

        def advance(note: str = "") -> None:
            nonlocal log_time
            bar.update(task, advance=1, note=note)
            if not console.is_terminal and monotonic() - log_time > LOG_INTERVAL_SECONDS:
                log_time, state = monotonic(), bar.tasks[0]
                time_left = time_column.render(state).plain
                print_status(f"{title} {state.completed:.0f}/{total}, {time_left} left  {note}".rstrip())

        _active_bars.append(bar)
        try:
            yield advance
        finally:
            _active_bars.remove(bar)


def describe_current_task() -> str | None:
    """Return the state of the newest progress bar, for another thread to report."""
    for bar in _active_bars[-1:]:
        task = bar.tasks[0]
        return f"{task.description}: {task.completed:,.0f} of {task.total:,.0f}"
    return None


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], pool: Executor, prefetch_count: int
) -> Iterator[Result]:
    """Map in order with a bounded queue, which limits memory and the delay after an error or Ctrl-C."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def iterate_case_results[Item, Result](
    title: str, function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Map in order over at most 4 threads, with a progress bar. More threads would mostly hold more scans in memory."""
    from threadpoolctl import ThreadpoolController  # its import writes to os.environ

    thread_count = min(get_cpu_count(), 4)
    # Without a limit, each thread's BLAS calls would use all cores and oversubscribe them.
    blas = ThreadpoolController().select(user_api="blas")
    limits = [max(1, get_cpu_count() // thread_count), *(library["num_threads"] for library in blas.info())]
    blas_limit = blas.limit(limits=min(limits)) if len(items) > 1 else nullcontext()
    with blas_limit, show_progress(title, len(items)) as advance, ThreadPoolExecutor(thread_count) as pool:
        for result in map_in_order(function, items, pool, 2 * thread_count - 1):
            yield result
            advance()


def map_cases[Item, Result](title: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(iterate_case_results(title, function, items))


@contextmanager
def limit_torch_threads(limit: int) -> Iterator[None]:
    """Limit torch's threads in the calling thread. On exit, new threads inherit that thread's former count."""
    import torch  # not needed by the other users of this module

    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(limit, thread_count))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def create_torch_pool(worker_count: int) -> ThreadPoolExecutor:
    """Start `worker_count` threads, with torch's threads divided among them. They end when the pool is collected.

    This suits small batches on a CPU, whose operations are too short to parallelise.
    """
    import torch

    barrier, pool = Barrier(worker_count), ThreadPoolExecutor(worker_count)

    def initialise_worker(_: int) -> None:
        torch.get_num_threads()  # a thread's first call fixes its count at the one that was set last
        barrier.wait()  # so that each call has its own thread

    with limit_torch_threads(max(1, torch.get_num_threads() // worker_count)):
        try:
            list(pool.map(initialise_worker, range(worker_count)))
        finally:
            barrier.abort()  # after Ctrl-C, releases the threads that have started
    return pool


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    cancel_calls: Callable[[], None] = lambda: None,
) -> Iterator[Result]:
    """Map in order on a `create_torch_pool`. After an error or Ctrl-C, `cancel_calls` may end the running calls."""
    if worker_count < 2:
        yield from map(function, items)
        return
    # The limit changes nothing on entry. On exit it restores the inherited count, which `function` may have set.
    with limit_torch_threads(sys.maxsize), create_torch_pool(worker_count) as pool:
        try:
            yield from map_in_order(function, items, pool, worker_count)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            cancel_calls()
            raise
