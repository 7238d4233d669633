"""The submitit backends: a Slurm cluster, and this machine's devices."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest.mock import patch

import submitit
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from nnattn.engine.config import parse_settings, parse_time
from nnattn.launch.worker import FoldJob, get_outcome_path
from nnattn_core.device import choose_device, parse_device_names
from nnattn_core.errors import InputError
from nnattn_core.progress import get_cpu_count, print_status

SIGNAL_DELAY_SECONDS = 120  # between the requeue signal and the time limit, to finish a step and save it
MIN_TIME_LIMIT_MINUTES = 10
UNLIMITED_MINUTES = 10**7
QUEUE_POLL_SECONDS = 30
# submitit quotes a value, but a line break would end its #SBATCH line.
SingleLineText = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")]

RANK_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
# These describe the cluster or the user, though they have a job's prefix.
SITE_VARIABLES = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET", "SLURM_MPI_TYPE"),
    *("SLURM_ACCOUNT", "SLURM_QOS", "SLURM_EXPORT_ENV", "SUBMITIT_PREEMPT_SIGNAL"),
)
GPU_VARIABLES = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK")
# sbatch prefers a variable to the script's #SBATCH line. nnattn needs these lines to find, follow and requeue a job.
RESERVED_VARIABLES = (
    *("SBATCH_JOB_NAME", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_OPEN_MODE", "SBATCH_SIGNAL", "SBATCH_NO_REQUEUE"),
    *("SBATCH_ARRAY_INX", "SBATCH_WAIT"),
)
VARIABLES_BY_OPTION = {
    "partition": ("SBATCH_PARTITION",),
    "account": ("SBATCH_ACCOUNT", "SLURM_ACCOUNT"),
    "qos": ("SBATCH_QOS", "SLURM_QOS"),
    "constraint": ("SBATCH_CONSTRAINT",),
    "time": ("SBATCH_TIMELIMIT",),
    "memory_gb": ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"),
}


def find_gpu_variables(environment: Mapping[str, str]) -> list[str]:
    """Return the variables through which the user or the site requests GPUs."""
    names = [name for name in GPU_VARIABLES if environment.get(name)]
    return [*names, "SBATCH_GRES"] if "gpu" in environment.get("SBATCH_GRES", "") else names


def build_sbatch_environment(environment: Mapping[str, str], option_names: Collection[str]) -> dict[str, str]:
    """Remove what describes an enclosing job, and what would override the `--slurm` options in `option_names`."""
    excluded = {*RANK_VARIABLES, *RESERVED_VARIABLES}
    if "SLURM_JOB_ID" in environment or "SLURM_JOBID" in environment:
        excluded |= {name for name in environment if name.startswith(JOB_PREFIXES) and name not in SITE_VARIABLES}
    for option in option_names:
        excluded.update(find_gpu_variables(environment) if option == "gpus" else VARIABLES_BY_OPTION.get(option, ()))
    return {name: value for name, value in environment.items() if name not in excluded}


def build_squeue_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Remove the user's SQUEUE_* filters, which could hide a queued job."""
    cluster = {"SLURM_CLUSTERS": environment["SBATCH_CLUSTERS"]} if "SBATCH_CLUSTERS" in environment else {}
    return {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")} | cluster


class SlurmOptions(BaseModel):
    """The `--slurm` options. `gpus` and `tasks` are per node, and `cpus` is per task."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    cluster: Literal["slurm", "local"] = "slurm"
    partition: SingleLineText | None = None
    account: SingleLineText | None = None
    qos: SingleLineText | None = None
    constraint: SingleLineText | None = None
    exclude: SingleLineText | None = None
    time: str | None = None
    nodes: PositiveInt = 1
    gpus: NonNegativeInt | None = None
    tasks: PositiveInt | None = None
    cpus: PositiveInt = 8
    memory_gb: PositiveInt | None = None
    requeues: NonNegativeInt = 100

    @field_validator("partition", "constraint", "exclude", mode="before")
    @classmethod
    def _join_list(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @property
    def minutes(self) -> float | None:
        try:
            return None if self.time is None else parse_time(self.time) / 60
        except InputError as error:
            raise InputError(f"--slurm time={self.time}", *error.problems[0][1:]) from None

    @property
    def tasks_per_node(self) -> int:
        return self.tasks or self.gpus or 1


class SlurmCluster:
    """A job's name identifies its run and fold, so a repeated command does not submit a queued job again."""

    def __init__(self, options: SlurmOptions) -> None:
        self.options, self.minutes = options, round(options.minutes or 24 * 60)
        if self.minutes < MIN_TIME_LIMIT_MINUTES:
            raise InputError(
                f"--slurm time={options.time}", "leaves no time to train", f"give {MIN_TIME_LIMIT_MINUTES}m or more"
            )
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            remedy = "run this on a cluster's login node, or try it here with --slurm cluster=local"
            raise InputError("--slurm", f"finds no {missing[0]} command on PATH", remedy)
        self.queue: dict[str, str] = {}
        self._refresh_queue(required=True)

    def _refresh_queue(self, required: bool = False) -> None:
        """Query squeue. submitit would use sacct, which clusters without accounting lack."""
        command = ["squeue", "--all", "--noheader", "--format=%i %j", f"--user={getpass.getuser()}"]
        process = subprocess.run(command, capture_output=True, text=True, env=build_squeue_environment(os.environ))
        self.last_poll_time = time.monotonic()
        if not process.returncode:
            self.queue = dict(line.strip().partition(" ")[::2] for line in process.stdout.splitlines())
        elif required:  # later failures are retried at the next poll
            raise InputError(
                "squeue", f"failed ({process.stderr.strip()})", "repeat the command when the Slurm controller responds"
            )

    def require_usable(self, device: str | None, job_directory: Path) -> None:
        if "%" in str(job_directory) or "\\" in str(job_directory) or not str(job_directory).isprintable():
            raise InputError(job_directory, "has a %, \\ or line break, which Slurm misreads", "choose another --out")
        if device not in (None, "auto", "cpu", "cuda"):
            raise InputError(f"--device {device}", "conflicts with --slurm", "leave it out, and give --slurm gpus=N")

    def submit_job(self, job: FoldJob, name: str, job_directory: Path) -> str | None:
        if queued_ids := [job_id for job_id, queued_name in self.queue.items() if queued_name == name]:
            return queued_ids[0]
        options = self.options
        gpu_count = int(job.config.device != "cpu") if options.gpus is None else options.gpus
        option_names = {*options.model_dump(exclude_none=True), *([] if gpu_count else ["gpus"])}
        environment = build_sbatch_environment(os.environ, option_names)
        executor = submitit.SlurmExecutor(job_directory, max_num_timeout=options.requeues)
        executor.update_parameters(
            **options.model_dump(include={"partition", "account", "qos", "constraint", "exclude", "nodes"}),
            job_name=name,
            time=self.minutes,
            ntasks_per_node=options.tasks_per_node,
            gpus_per_node=gpu_count if gpu_count and not find_gpu_variables(environment) else None,
            cpus_per_task=options.cpus,
            mem=options.memory_gb and f"{options.memory_gb}G",
            signal_delay_s=SIGNAL_DELAY_SECONDS,
            stderr_to_stdout=True,
            srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={options.cpus}"],
            additional_parameters={"requeue": True},
        )
        job = replace(job, config=job.config.model_copy(update={"device": "cuda" if gpu_count else "cpu"}))
        try:
            with patch.dict(os.environ, environment, clear=True):
                job_id = executor.submit(job).job_id
        except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
            raise InputError(
                "sbatch", f"rejected the job ({str(error).strip()})", "correct the --slurm options"
            ) from error
        self.queue[job_id] = name
        return job_id

    def is_running(self, job_id: str) -> bool:
        if time.monotonic() - self.last_poll_time > QUEUE_POLL_SECONDS:
            self._refresh_queue()
        return job_id in self.queue

    def handle_interrupt(self) -> None:
        print_status("The jobs keep running. Repeat the command to wait for them, or cancel them with scancel.")


class LocalCluster:
    """Runs jobs as subprocesses, with one task at a time on each device."""

    def __init__(self, options: SlurmOptions) -> None:
        if options.nodes > 1:
            raise InputError(f"--slurm nodes={options.nodes}", "needs a cluster", "leave it out with cluster=local")
        self.options, self.minutes = options, options.minutes or UNLIMITED_MINUTES
        self.jobs: dict[str, tuple[Any, list[str]]] = {}

    def _list_devices(self, device: str | None) -> list[str]:
        names = parse_device_names("cpu" if self.options.gpus == 0 else device)
        devices = [str(choose_device(name)) for name in names]
        return devices * self.options.tasks_per_node if devices == ["cpu"] else devices

    def require_usable(self, device: str | None, job_directory: Path) -> None:
        if (count := len(self._list_devices(device))) < self.options.tasks_per_node:
            cause = f"requests {self.options.tasks_per_node} devices, but {count} are available"
            raise InputError("--slurm", cause, "lower gpus or tasks")

    def submit_job(self, job: FoldJob, name: str, job_directory: Path) -> str | None:
        """Return the job id, or None while too few devices are idle."""
        available, task_count = self._list_devices(job.config.device), self.options.tasks_per_node
        busy = Counter(device for _, devices in self.jobs.values() for device in devices)
        if len(devices := list((Counter(available) - busy).elements())[:task_count]) < task_count:
            return None
        executor = submitit.LocalExecutor(job_directory, max_num_timeout=self.options.requeues)
        signal_delay = min(SIGNAL_DELAY_SECONDS, 15 * self.minutes)
        executor.update_parameters(
            timeout_min=self.minutes, signal_delay_s=signal_delay, tasks_per_node=task_count, stderr_to_stdout=True
        )
        variables = {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),  # submitit would renumber them
            "LOCAL_WORLD_SIZE": str(len(available)),
        }
        config = job.config.model_copy(update={"device": ",".join(devices)})
        thread_count = max(1, get_cpu_count() // len(available))
        with socket.create_server(("127.0.0.1", 0)) as server:
            free_port = server.getsockname()[1]
        with patch.dict(os.environ, {"OMP_NUM_THREADS": str(thread_count), **os.environ}):
            submitted = executor.submit(replace(job, config=config, variables=variables, port=free_port))
        # An earlier process with the same pid may have left this file.
        get_outcome_path(job_directory, submitted.job_id).unlink(missing_ok=True)
        self.jobs[submitted.job_id] = submitted, devices
        return submitted.job_id

    def is_running(self, job_id: str) -> bool:
        if self.jobs[job_id][0].done():
            del self.jobs[job_id]
        return job_id in self.jobs

    def handle_interrupt(self) -> None:
        for job, _ in self.jobs.values():
            job.cancel()


def create_cluster(slurm: Mapping[str, Any] | None) -> SlurmCluster | LocalCluster:
    options = parse_settings(SlurmOptions, {"cluster": "local"} if slurm is None else slurm, "--slurm")
    return LocalCluster(options) if options.cluster == "local" else SlurmCluster(options)
