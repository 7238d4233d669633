"""Locks between processes, which may run on different nodes of a cluster.

`flock` alone is not enough there: Lustre and NFS may refuse it, or honour it only within a node. So a lock is also a
lease, a marker file whose holder keeps touching it, and which expires when the holder's node dies.
"""

import _thread
import errno
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from nnattn_core.errors import InputError
from nnattn_core.progress import print_status

LEASE_SECONDS = 60.0  # must be equal in all processes
HEARTBEAT_SECONDS = 2.0
NOTICE_SECONDS = 5.0
POLL_SECONDS = 0.1
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class LockHeldError(Exception):
    """A live process holds the lock."""


class _Waiter:
    """filelock's `cancel_check`: reports a long wait once, and cancels a non-blocking wait at a heartbeat."""

    def __init__(self, marker: Path, blocking: bool) -> None:
        self.marker, self.blocking = marker, blocking
        self.notice_time = time.monotonic() + NOTICE_SECONDS
        self.modification_times: set[int] = set()

    def __call__(self) -> bool:
        if time.monotonic() > self.notice_time:
            self.notice_time = math.inf
            print_status(
                f"Waiting for the process that holds the lock of {self.marker.parent}. "
                f"If that process has died, the lock expires within {LEASE_SECONDS:.0f} seconds."
            )
        if self.blocking:
            return False
        try:
            with self.marker.open("rb"):  # NFS revalidates its cached attributes on open
                self.modification_times.add(self.marker.stat().st_mtime_ns)
        except FileNotFoundError:
            self.modification_times.clear()
        return len(self.modification_times) > 1


@contextmanager
def lock_directory(directory: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the exclusive lock of `directory`. If not `blocking`, raise `LockHeldError` when its holder is alive."""
    marker, lost_leases = directory / ".lease", []

    def raise_interrupt(compromise: LeaseCompromise) -> None:
        if compromise.reason != "refresh-failed":  # a stalled file system also blocks the other processes
            lost_leases.append(compromise)
            _thread.interrupt_main()

    flock = FileLock(directory / ".lock", fallback_to_soft=False)
    lease = SoftFileLease(
        marker, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, on_compromise=raise_interrupt
    )
    waiter, lease_timeout = _Waiter(marker, blocking), -1 if blocking else 2 * LEASE_SECONDS
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(flock.acquire(blocking=blocking, poll_interval=POLL_SECONDS, cancel_check=waiter))
            except OSError as error:
                if error.errno not in FLOCK_UNSUPPORTED:
                    raise
            stack.enter_context(lease.acquire(lease_timeout, poll_interval=POLL_SECONDS, cancel_check=waiter))
        except Timeout as error:
            raise LockHeldError(directory) from error
        try:
            yield
        except KeyboardInterrupt:
            if not lost_leases:
                raise
        if lost_leases:  # also without the interrupt, which a shell's background job ignores
            cause = "was removed, or taken over by another process while this one was suspended"
            raise InputError(marker, cause, "repeat the command to continue")
