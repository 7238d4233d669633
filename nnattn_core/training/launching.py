"""Connecting the ranks that torchrun or srun started, and stopping all of them when one fails.

Lightning is imported only if there are several ranks, because its import takes seconds.
"""

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from nnattn_core.device import choose_device, parse_device_names
from nnattn_core.errors import InputError, Problem
from nnattn_core.progress import console
from nnattn_core.training import ranks

STEP_TIMEOUT = timedelta(minutes=30)  # the first step may compile
BARRIER_TIMEOUT = timedelta(days=7)  # a rank that dies closes its connections, which ends any wait immediately
PUBLISH_TIMEOUT_SECONDS = 10
_group_counter = itertools.count()


class Launch(NamedTuple):
    """Rank 0 listens at `address` and `port`."""

    rank: int
    world_size: int
    local_rank: int
    address: str
    port: int


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Return None for a single process. That includes a batch script or a shell in an allocation of several tasks."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        rank, world_size, port = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        launch = Launch(rank, world_size, int(environment.get("LOCAL_RANK", 0)), environment["MASTER_ADDR"], port)
        return launch if world_size > 1 else None
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PTY_PORT" in environment:
        return None
    from lightning.fabric.plugins.environments import SLURMEnvironment

    rank, world_size, local_rank, job_id, step_id = (
        int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    )
    host = SLURMEnvironment.resolve_root_node_address(environment["SLURM_STEP_NODELIST"])
    port = int(environment.get("MASTER_PORT", 15000 + (job_id + 997 * step_id) % 15000))  # below the ephemeral ports
    return Launch(rank, world_size, local_rank, environment.get("MASTER_ADDR", host), port)


def select_local_device(names: str | None) -> torch.device:
    """Local rank n uses the nth device of `names`."""
    launch, device_names = detect_launch(), parse_device_names(names)
    if not launch or ranks.state.world_size == 1:
        return choose_device(device_names[0])
    if names == "cuda" and torch.cuda.device_count():
        device_names = parse_device_names(None)
    device = choose_device(device_names[launch.local_rank % len(device_names)])
    gpu_id = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        gpu_id = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    if any(gpu_ids := ranks.all_gather_object(gpu_id)) and (not all(gpu_ids) or len(set(gpu_ids)) < len(gpu_ids)):
        cause = f"does not give each of the {launch.world_size} ranks a separate GPU"
        raise InputError(f"--device {names or 'auto'}", cause, "launch one process for each GPU, and omit --device")
    return device


@cache
def _connect_store(launch: Launch) -> Any:
    url = f"tcp://{f'[{launch.address}]' if ':' in launch.address else launch.address}:{launch.port}"
    return next(dist.rendezvous(url, launch.rank, launch.world_size, timeout=STEP_TIMEOUT))[0]


class FailureListener(threading.Thread):
    """Polls the store for another rank's error, which this rank would otherwise see only as a closed connection."""

    def __init__(self, store: Any) -> None:
        super().__init__(daemon=True)
        self.store, self.stop_event = store, threading.Event()
        self.remote_errors: list[Problem] = []

    def run(self) -> None:
        with suppress(RuntimeError):  # the store closes when rank 0 exits
            while not self.remote_errors and not self.stop_event.wait(0.5):
                if self.store.check(["errors"]):
                    self.remote_errors = [Problem(*problem) for problem in json.loads(self.store.get("errors"))]
                    self.store.add("acknowledgements", 1)

    def publish_errors(self, problems: list[Problem]) -> bool:
        """Return whether every rank acknowledged an error within `PUBLISH_TIMEOUT_SECONDS`."""
        with suppress(RuntimeError):
            self.store.compare_set("errors", "", json.dumps(problems))  # the first error is the cause of the others
            deadline = time.monotonic() + PUBLISH_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                if self.store.add("acknowledgements", 0) == ranks.state.world_size:
                    return True
                time.sleep(0.1)
        return False


@contextmanager
def _propagate_errors(store: Any) -> Iterator[None]:
    (listener := FailureListener(store)).start()
    try:
        yield
    except InputError as error:
        listener.publish_errors(error.problems)
        raise
    except Exception as error:
        # gloo reports a lost connection as a plain RuntimeError. Only a missing acknowledgement distinguishes it.
        may_be_remote = isinstance(error, RuntimeError)
        if may_be_remote and listener.remote_errors:
            raise InputError(*listener.remote_errors[0], *listener.remote_errors[1:]) from None
        text, remedy = str(error).strip()[:300], "see its log, then repeat the command"
        problem = Problem(f"Rank {ranks.state.rank}", f"raised {type(error).__name__}: {text}", remedy)
        if (listener.publish_errors([problem]) or not may_be_remote) and not isinstance(error, dist.DistError):
            raise
        raise InputError("Another rank of this job", f"died or is unreachable ({text})", remedy) from error
    finally:
        listener.stop_event.set()
        listener.join()


@contextmanager
def init_process_group() -> Iterator[None]:
    """Within this context, `ranks` spans the launched processes, and only rank 0 prints status messages."""
    if not (launch := detect_launch()) or ranks.state.world_size > 1:
        yield
        return
    from lightning.fabric.plugins.collectives import TorchCollective

    # The store outlives a process group, and under torchrun a restart, so each group has its own key prefix.
    prefix = f"nnattn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_group_counter)}"
    store, was_quiet = dist.PrefixStore(prefix, _connect_store(launch)), console.quiet
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    group = TorchCollective()
    group.init_group(backend=backend, store=store, rank=launch.rank, world_size=launch.world_size, timeout=STEP_TIMEOUT)
    long_timeout_group = TorchCollective().create_group(backend="gloo", timeout=BARRIER_TIMEOUT)
    ranks.state = ranks.DistributedState(launch.rank, launch.world_size, group, long_timeout_group)
    console.quiet = was_quiet or launch.rank > 0
    try:
        with _propagate_errors(store):
            yield
            ranks.barrier()
        dist.destroy_process_group()
    finally:
        ranks.state, console.quiet = ranks.DistributedState(), was_quiet
        # After a failure, destroying an NCCL group can block on unfinished work, so it is left to the process's exit.
        if dist.is_initialized() and backend == "gloo":
            dist.destroy_process_group()
