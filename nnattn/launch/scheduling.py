"""Submitting each unfinished fold of one or more trainings as a job, and waiting for the jobs."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nnattn.engine.config import TrainingConfig
from nnattn.engine.context import build_training_context
from nnattn.engine.cross_validation import run_cross_validation
from nnattn.engine.tracking import follow_run, forward_rows
from nnattn.launch.job_plugins import JobPlugins
from nnattn.tasks import DEFAULT_MODEL, find_dataset_reader, get_task, list_models, list_tasks
from nnattn_core.device import parse_device_names
from nnattn_core.errors import InputError, Problem, Problems
from nnattn_core.files import compute_digest, read_json
from nnattn_core.progress import print_status
from nnattn_core.runs import JOB_DIRECTORY_NAME
from nnattn_core.training.launching import detect_launch

if TYPE_CHECKING:  # submitit is imported only to submit a job
    from nnattn.launch.clusters import LocalCluster, SlurmCluster

POLL_INTERVAL_SECONDS = 0.5
LOG_TAIL_LINE_COUNT = 15


def resolve_training_config(arguments: Mapping[str, Any]) -> TrainingConfig:
    """Look up the task, and parse the keyword arguments of `nnattn.train` other than `slurm`."""
    task = get_task(model := arguments.get("model", DEFAULT_MODEL))
    config = TrainingConfig.from_arguments(task, model, arguments)
    if not (expected := task.reader).can_identify(config.dataset):
        actual = find_dataset_reader(config.dataset)
        if actual is not expected and actual.can_identify(config.dataset):
            models = [name for other in list_tasks() if other.reader is actual for name in list_models(other)]
            cause = f"holds no {expected.description} for {model}"
            raise InputError(config.dataset, cause, f"choose a --model of {', '.join(models)}")
    return config


def should_submit_jobs(devices: Sequence[str | None], slurm: Mapping[str, Any] | None) -> bool:
    """`devices` holds the `device` argument of each training."""
    if detect_launch():
        if slurm is not None:
            raise InputError("--slurm", "submits jobs of its own", "run the command once, without torchrun or srun")
        return False
    # submitit needs signals that Windows lacks.
    return slurm is not None or (os.name == "posix" and any(len(parse_device_names(names)) > 1 for names in devices))


def submit_trainings(configs: Sequence[TrainingConfig], slurm: Mapping[str, Any] | None) -> None:
    from nnattn.launch.clusters import create_cluster

    cluster = create_cluster(slurm)
    for config in configs:
        _collect_plugins(config)  # raises before any job is submitted
        cluster.require_usable(config.device, config.out.absolute())
    for group in group_by_dependency(configs):
        for config in _submit_group(group, cluster, always_submits=slurm is not None):
            run_cross_validation(config)


def _collect_plugins(config: TrainingConfig) -> JobPlugins:
    return JobPlugins.collect(list(config.stored_request.values()))


def _submit_group(
    configs: Sequence[TrainingConfig], cluster: "SlurmCluster | LocalCluster", always_submits: bool
) -> list[TrainingConfig]:
    """Run the unfinished folds as jobs. Unless `always_submits`, return a lone fold's training instead."""
    with ExitStack() as stack:
        reports = [stack.enter_context(follow_run(config)) for config in configs]
        # The first job to start plans the run, since it has the training device.
        contexts = [build_training_context(config, torch.device("cpu")) for config in configs]
        submissions = []
        for context, report in zip(contexts, reports):
            context.adopt_existing_run()
            report.folds = [fold for fold in context.splits_by_fold if not context.run.has_scored(fold)]
            report.activity = "Waiting for the jobs to start"
            submissions += [_Submission(context.config, fold) for fold in report.folds]
        if len(submissions) == 1 and not always_submits:
            return [submissions[0].config]
        _run_jobs(submissions, cluster, [stack.enter_context(forward_rows(config)) for config in configs])
        for context in contexts:  # jobs that were queued earlier may have had other options
            context.adopt_existing_run()
    return []


def group_by_dependency(configs: Sequence[TrainingConfig]) -> list[list[TrainingConfig]]:
    """Return groups to run in order, such that each training comes after the one that produces its `init`."""
    depths: list[int] = []
    for config in configs:
        source_depths = [
            depth
            for depth, earlier in zip(depths, configs)
            if config.init and config.init.is_relative_to(earlier.out.resolve())
        ]
        depths.append(max(source_depths, default=-1) + 1)
    return [[config for depth, config in zip(depths, configs) if depth == level] for level in sorted(set(depths))]


@dataclass
class _Submission:
    config: TrainingConfig
    fold: str
    job_id: str = ""
    log_offset: int = 0

    @cached_property
    def plugins(self) -> JobPlugins:
        return _collect_plugins(self.config)

    @property
    def job_directory(self) -> Path:
        return self.config.out.absolute() / JOB_DIRECTORY_NAME

    @property
    def log_path(self) -> Path:
        return self.job_directory / f"{self.job_id}_0_log.out"

    def __str__(self) -> str:
        return f"Fold {self.fold} of {self.config.out}"

    def try_submit(self, cluster: "SlurmCluster | LocalCluster") -> bool:
        from nnattn.launch.worker import FoldJob

        name = f"nnattn-{self.config.model}-{self.fold}-{compute_digest(self.job_directory.resolve())[:10]}"
        config = self.config.model_copy(update={"logger": ()})  # a logger may hold credentials, or an open file
        job = FoldJob(config, self.fold, plugins=self.plugins)
        self.job_id = cluster.submit_job(job, name, self.job_directory) or ""
        if self.job_id:
            print_status(f"{self} is job {self.job_id}, with the log {self.log_path}")
        return bool(self.job_id)

    def print_new_log_lines(self) -> None:
        if self.log_path.exists() and self.log_path.stat().st_size > self.log_offset:
            with self.log_path.open("rb") as file:
                file.seek(self.log_offset)
                lines = [line for line in file if line.endswith(b"\n")]
            self.log_offset += sum(map(len, lines))
            for line in lines:
                if not line.startswith(b"submitit INFO"):
                    print_status(f"[{self.job_id}] {line.decode(errors='replace').rstrip()}")

    def collect_problems(self) -> list[Problem]:
        from nnattn.launch.worker import get_outcome_path

        for path in self.job_directory.glob(f"{self.job_id}_*.pkl"):  # a run directory keeps no pickle
            path.unlink(missing_ok=True)
        log_path, outcome_path = self.log_path, get_outcome_path(self.job_directory, self.job_id)
        if outcome_path.exists():
            rows = read_json(outcome_path)
            return [Problem(where, cause, f"{remedy} (the log is {log_path})") for where, cause, remedy in rows]
        lines = log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINE_COUNT:] if log_path.exists() else []
        tail = "".join(f"\n    {line}" for line in lines) or " nothing; do the nodes share the run directory?"
        cause = f"was not finished by job {self.job_id}, whose log ends with:{tail}"
        return [Problem(str(self), cause, f"see {log_path}, then repeat the command to continue")]


def _run_jobs(
    pending: list[_Submission], cluster: "SlurmCluster | LocalCluster", callbacks: Sequence[Callable[[], None]]
) -> None:
    running: list[_Submission] = []
    problems = Problems()
    try:
        while pending or running:
            running += [submission for submission in pending if submission.try_submit(cluster)]
            pending = [submission for submission in pending if not submission.job_id]
            time.sleep(POLL_INTERVAL_SECONDS)
            for submission in list(running):
                has_ended = not cluster.is_running(submission.job_id)
                submission.print_new_log_lines()
                if has_ended:
                    running.remove(submission)
                    problems.items += submission.collect_problems()
            for callback in callbacks:
                callback()
    except BaseException:
        cluster.handle_interrupt()
        raise
    problems.raise_any()
