"""The task registry. A task's package is imported on first use, and exposes its `Task` as `TASK`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from nnattn_core.errors import InputError
from nnattn_core.plugins import find_plugin, list_plugins

if TYPE_CHECKING:
    from nnattn.engine.task import DatasetReader, Task
    from nnattn_core.runs import Run

DEFAULT_MODEL = "nndetr"
MODELS_BY_PACKAGE: dict[str, tuple[str, ...]] = {
    "nnattn.tasks.detection": ("nndetr", "dino", "conditional-detr", "detr"),
    "nnattn.tasks.segmentation": ("attention-unet", "unet"),
    "nnattn.tasks.classification": ("ag-sononet", "sononet", "egdcl", "tienet"),
}
PACKAGES_BY_PLUGIN_KIND = {"detector": "nnattn.tasks.detection", "unet": "nnattn.tasks.segmentation"}


def _map_built_in_models() -> dict[str, str]:
    return {model: package for package, models in MODELS_BY_PACKAGE.items() for model in models}


def list_models(task: "Task | None" = None) -> list[str]:
    """Return the built-in models, then those of plug-ins, which are not imported."""
    packages = _map_built_in_models()
    for kind, package in PACKAGES_BY_PLUGIN_KIND.items():
        for plugin in list_plugins(kind):
            packages.setdefault(plugin.name, package)
    return [model for model, package in packages.items() if task is None or import_module(package).TASK is task]


def list_tasks() -> "list[Task]":
    return [import_module(package).TASK for package in MODELS_BY_PACKAGE]


def get_task(model: str) -> "Task":
    if model in (packages := _map_built_in_models()):
        return import_module(packages[model]).TASK
    for kind, package in PACKAGES_BY_PLUGIN_KIND.items():
        if find_plugin(kind, model):
            return import_module(package).TASK
    raise InputError(f"--model {model}", "is not a known model", f"choose from {', '.join(list_models())}")


def get_run_task(run: "Run") -> "Task":
    """Return the task of a run or an export, also if its model is one of `Task.baseline_models`."""
    content = run.read()
    if (model := content.get("base_model", content.get("model"))) in list(_map_built_in_models()):
        return get_task(model)
    for task in list_tasks():
        if model in task.baseline_models:
            return task
    raise InputError(run.path, f"is damaged or names the unknown model {model!r}", "copy it again, or upgrade nnattn")


def find_dataset_reader(path: Path) -> "DatasetReader":
    """Return the reader that identifies `path`. Otherwise the first task's, whose errors describe its layouts."""
    default, *readers = (task.reader for task in list_tasks())
    return next((reader for reader in reversed(readers) if reader.can_identify(path)), default)
