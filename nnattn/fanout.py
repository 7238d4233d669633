"""Training several runs at once, on this machine's devices or on a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnattn.engine.cross_validation import run_cross_validation
from nnattn.launch.scheduling import resolve_training_config, should_submit_jobs, submit_trainings
from nnattn_core.process_state import preserve_process_state


@preserve_process_state()
def train_all(trainings: Sequence[Mapping[str, Any]], slurm: Mapping[str, Any] | None = None) -> None:
    """Each training holds the arguments of `nnattn.train`. One whose `init` is an earlier one's run waits for that.

    On one device they run sequentially in this process. Otherwise each fold is a job, and jobs fail independently.
    """
    if should_submit_jobs([training.get("device") for training in trainings], slurm):
        submit_trainings(list(map(resolve_training_config, trainings)), slurm)
    else:
        for training in trainings:
            run_cross_validation(resolve_training_config(training))
