"""The submitit job that trains one fold. On pre-emption or timeout it saves a checkpoint and is requeued."""

import os
import signal
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import submitit

from nnattn.engine.config import TrainingConfig
from nnattn.engine.cross_validation import run_cross_validation
from nnattn.launch.job_plugins import JobPlugins
from nnattn_core.errors import InputError, Problem
from nnattn_core.files import write_json
from nnattn_core.process_state import configure_allocator

SIGINT_STATUS, SIGTERM_STATUS = 130, 143
REQUEUE_SIGNAL_TIMEOUT_SECONDS = 30  # wait for the requeue signal after SIGTERM


def get_outcome_path(job_directory: Path, job_id: str) -> Path:
    """Return the JSON file with the job's input errors. The submitter reads it instead of submitit's result pickle."""
    return job_directory / f"{job_id}_outcome.json"


@dataclass(frozen=True)
class FoldJob:
    """`variables` update the job's environment, where None unsets one. `port` is MASTER_PORT for local ranks."""

    config: TrainingConfig
    fold: str
    variables: dict[str, str | None] = field(default_factory=dict)
    port: int | None = None
    plugins: JobPlugins = field(default_factory=JobPlugins)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Resubmit this job unchanged, since the training state is in the run directory."""
        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> None:
        configure_allocator()
        job, requeue_requested, finished = submitit.JobEnvironment(), threading.Event(), threading.Event()
        self._set_variables(job)
        self.plugins.install()
        requeue_signal = getattr(signal, f"SIG{job.USR_SIG}")

        def handle_requeue_signal(*_: object) -> None:
            is_repeated = requeue_requested.is_set()
            requeue_requested.set()
            if not is_repeated and not finished.is_set():
                signal.raise_signal(signal.SIGINT)  # the training loop then finishes its step and saves a checkpoint

        signal.signal(signal.SIGINT, signal.default_int_handler)
        requeue: Any = signal.signal(requeue_signal, handle_requeue_signal)
        try:
            problems = self._train_fold(finished)
        except (KeyboardInterrupt, SystemExit) as error:
            # SIGTERM may precede the requeue signal, and another rank may receive that signal first.
            exit_status = error.code if isinstance(error, SystemExit) else SIGINT_STATUS
            may_follow = exit_status == SIGTERM_STATUS or job.num_tasks > 1
            if not requeue_requested.wait(REQUEUE_SIGNAL_TIMEOUT_SECONDS if may_follow else 0):
                sys.exit(exit_status)
        if requeue_requested.is_set():
            if job.global_rank == 0:
                requeue(requeue_signal, None)
            sys.exit(0)  # a non-zero status would kill rank 0 before it has requeued the job
        if problems or job.global_rank == 0:
            write_json(get_outcome_path(job.paths.folder, job.job_id), problems)
        if problems:
            sys.exit(2)

    def _train_fold(self, finished: threading.Event) -> list[Problem]:
        try:
            run_cross_validation(self.config, self.fold)
        except InputError as error:
            return error.problems
        except OSError as error:
            return [Problem(str(self.config.out), str(error), "fix the error, then repeat the command")]
        finally:
            finished.set()
        return []

    def _set_variables(self, job: submitit.JobEnvironment) -> None:
        variables = dict(self.variables)
        if self.port:
            variables |= {
                "RANK": str(job.global_rank),
                "LOCAL_RANK": str(job.local_rank),
                "WORLD_SIZE": str(job.num_tasks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self.port),
            }
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
