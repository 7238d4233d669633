"""`nnattn train`: from a data set to a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnattn.engine.cross_validation import run_cross_validation
from nnattn.launch.scheduling import resolve_training_config, should_submit_jobs, submit_trainings
from nnattn.tasks import DEFAULT_MODEL
from nnattn_core.files import read_json
from nnattn_core.process_state import preserve_process_state
from nnattn_core.training.launching import init_process_group

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger


@preserve_process_state()
def train(
    dataset: str | Path,
    *,
    out: str | Path,
    model: str = DEFAULT_MODEL,
    folds: str | int | Sequence[int | str] | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    splits: str | Path | None = None,
    preset: str | None = None,
    plan: str | Path | None = None,
    init: str | Path | None = None,
    new_patients: bool = False,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    seed: int = 0,
    cache: str | Path | None = None,
    slurm: Mapping[str, Any] | None = None,
    logger: "Logger | Sequence[Logger] | None" = None,
) -> dict[str, Any]:
    """Check, plan, preprocess, train and validate the `folds`, and write the report. A repeated call resumes.

    Args:
        dataset: A directory or a table, in any layout that `check` accepts.
        out: The run directory. Its report.html and each fold's history.csv follow the training.
        model: The name of a detector, a U-Net or a 2D system.
        folds: Such as `0` or `"0,1"`; by default each. `"all"` trains one model on every case.
        time: The training time of each fold, such as `"10m"`. A number is in seconds.
        steps: The steps of each fold, instead of `time`.
        splits: A file with your own folds.
        preset: `"paper"`, or the settings of one of a detector's papers.
        plan: A plan.json to repeat, edited or not.
        init: A run or nnU-Net model directory with the initial weights.
        new_patients: States that the model in `init` saw none of these patients, even where their ids are equal.
        settings: The keys of `--set`: data settings and choices of the plan.
        device: Such as `"cpu"`. Folds train in parallel on `"cuda:0,cuda:1"`, and by default on all GPUs. Under
            torchrun or srun, all ranks train each fold together.
        seed: Seeds the weights and the batches.
        cache: The directory for preprocessed scans; by default `$NNATTN_CACHE`, or the user's cache.
        slurm: The keys of `--slurm`. Each fold is then a cluster job.
        logger: Lightning loggers that receive each new row of history.csv, as `fold_<n>/<column>`. They stay in
            this process, also if the folds are jobs, and are finalised when the call ends.

    Return the scores of the held-out cases, as in `out/metrics.json`.
    """
    arguments = {name: value for name, value in locals().items() if name != "slurm"}
    if should_submit_jobs([device], slurm):
        submit_trainings([resolve_training_config(arguments)], slurm)
        return read_json(Path(out) / "metrics.json")
    with init_process_group():  # first, so that one rank's invalid argument ends all ranks
        return run_cross_validation(resolve_training_config(arguments))
