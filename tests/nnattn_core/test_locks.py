"""Locks on file systems whose `flock` fails, or is local to a node."""

import errno
import os
import socket
import threading
import time

import pytest

import nnattn
from nnattn_core import locks
from nnattn_core.runs import Run

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(
    params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, None], ids=["lustre", "nfs", "fuse", "localflock"]
)
def fold(request, tmp_path, monkeypatch):
    def flock(*_):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    for name, seconds in {"LEASE_SECONDS": 1.0, "HEARTBEAT_SECONDS": 0.05, "NOTICE_SECONDS": 0.3}.items():
        monkeypatch.setattr(locks, name, seconds)
    return Run(tmp_path).get_fold("0")


def test_a_live_holder_blocks_other_processes(fold):
    with fold.lock(), pytest.raises(nnattn.InputError, match="another process"), fold.lock():
        pass
    with fold.lock():
        assert (fold.path / ".lease").exists()
    assert not (fold.path / ".lease").exists()


def test_the_marker_of_a_dead_node_expires_and_the_wait_is_reported(fold, monkeypatch):
    messages = []
    monkeypatch.setattr(locks, "print_status", messages.append)
    with fold.lock():
        marker = (fold.path / ".lease").read_text()
    assert socket.gethostname() in marker
    (fold.path / ".lease").write_text(marker.replace(socket.gethostname(), "dead-node"))
    (fold.path / ".lock").write_text("4242\ndead-node\n")  # a stale lock file
    with fold.lock():
        assert len(messages) == 1 and "Waiting" in messages[0]


def test_a_waiting_thread_does_not_acquire_a_live_holders_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    events = []

    def wait_for_lock():
        with locks.lock_directory(tmp_path):
            events.append("acquired")

    with locks.lock_directory(tmp_path):
        (thread := threading.Thread(target=wait_for_lock)).start()
        time.sleep(1.5)
        events.append("released")
    thread.join()
    assert events == ["released", "acquired"]


def test_a_holder_that_lost_its_lease_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    with pytest.raises(nnattn.InputError, match="taken over"), locks.lock_directory(tmp_path):
        (tmp_path / ".lease").unlink()
        for _ in range(500):
            time.sleep(0.01)
