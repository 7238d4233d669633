"""Opening a trained model of any task, calling it from Python, and the prediction loop."""

from pathlib import Path

import torch

from nnattn.engine.prediction import PredictionOptions, TaskPredictor
from nnattn.engine.task import Task
from nnattn.onnx.directory import Export
from nnattn.tasks import get_run_task, list_tasks
from nnattn_core.errors import InputError
from nnattn_core.runs import Run, build_unknown_model_error


def open_model(path: Path) -> tuple[Run, Task]:
    """Return the run or the export at `path`, and its task. For an external model, the run does not `exist`."""
    source = Export(path) if Export(path).exists else Run(path)
    if not source.exists:
        for task in list_tasks():
            if task.is_external_model(path):
                return source, task
        raise build_unknown_model_error(path)
    task = get_run_task(source)
    if source.read()["model"] in task.baseline_models:
        remedy = "give the run that the baseline was computed from, or another trained run"
        raise InputError(path, "contains the scores of a baseline, and no weights", remedy)
    return source, task


def open_predictor_type(path: Path, options: PredictionOptions) -> tuple[Run, type[TaskPredictor]]:
    """Return the model at `path` and its task's predictor, which must support `options`."""
    source, task = open_model(path)
    predictor_type = task.get_predictor_type()
    options.validate_for_task(task.name, predictor_type.supported_options)
    return source, predictor_type


def select_runtime_devices(source: Run, devices: list[torch.device], names: str | None) -> list[torch.device]:
    """Return `devices`, or for an export those that onnxruntime supports. `names` is the user's `--device`."""
    if not isinstance(source, Export):
        return devices
    from nnattn.onnx.runtime import select_supported_devices  # a run does not need onnxruntime

    return select_supported_devices(devices, is_explicit=names not in (None, "auto"))
