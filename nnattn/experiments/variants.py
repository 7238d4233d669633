"""The models of a benchmark, and the arguments of `train` that each receives."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nnattn.engine.config import TrainingConfig, parse_settings
from nnattn.engine.evaluation import DerivedModel
from nnattn.engine.task import Task
from nnattn.experiments.datasets import DatasetSource
from nnattn.launch.clusters import SlurmOptions
from nnattn.report.summaries import format_duration
from nnattn.tasks import get_task, list_models, list_tasks
from nnattn_core.assignments import parse_assignments
from nnattn_core.device import choose_device, parse_device_names
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import compute_digest
from nnattn_core.training.launching import detect_launch

QUARTER_SUFFIX = "-quarter"
NO_PRESET = "none"
SINGLE_RUN_ARGUMENTS = ("dataset", "model", "plan", "init", "new_patients", "logger")
MAX_SLUG_LENGTH = 60
SETTING_SEPARATOR = re.compile(r"[:,](?=\s*\w+\s*=)")
# What follows a comma and is no model: another setting, or a number in a list.
CONTINUATION = re.compile(r"\s*(\w+\s*=|[-+]?[\d.]+(e[-+]?\d+)?\s*(:|$))")


@dataclass(frozen=True)
class ModelVariant:
    """A name in --models. With `is_quarter`, it trains on a quarter of each fold's training patients.

    `assignments` are its own `KEY=VALUE` settings, sorted.
    """

    model: str
    task: Task
    is_quarter: bool = False
    assignments: tuple[str, ...] = ()

    @property
    def base_name(self) -> str:
        return self.model + QUARTER_SUFFIX * self.is_quarter

    @property
    def name(self) -> str:
        return ":".join((self.base_name, *self.assignments))

    @property
    def settings(self) -> dict[str, Any]:
        return parse_assignments(self.assignments, f"--models {self.base_name}:")

    @property
    def directory_name(self) -> str:
        """Valid on any file system. A digest keeps apart the settings that the slug does not spell out."""
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.settings.items()}
        slug = "".join(f"_{key}-{re.sub(r'[^a-z0-9.]+', '-', text.lower()).strip('-.')}" for key, text in texts.items())
        if len(slug) > MAX_SLUG_LENGTH or slug != "".join(f"_{key}-{text}" for key, text in texts.items()):
            slug = f"{slug[:MAX_SLUG_LENGTH]}_{compute_digest(self.settings)[:8]}"
        return self.base_name + slug

    @property
    def definition(self) -> DerivedModel:
        return self.task.get_comparator().derived_models.get(self.model, DerivedModel(self.model))

    @property
    def is_baseline(self) -> bool:
        return self.model in self.task.baseline_models

    @property
    def trained_variant(self) -> "ModelVariant":
        """The variant whose run a baseline is derived from, or else this one."""
        base_model = self.definition.base_model
        return replace(self, model=base_model, task=get_task(base_model)) if self.is_baseline else self

    def list_presets(self) -> Collection[str]:
        task = self.trained_variant.task
        return task.get_comparator().list_presets(task.get_base_model(self.definition.base_model))

    def list_settings(self) -> list[str]:
        model, task = self.trained_variant.model, self.trained_variant.task
        fields = task.get_settings_type(self.definition.base_model).model_fields
        model = model if model in task.get_comparator().derived_models else task.get_base_model(model)
        return [key for key in fields if model in task.get_comparator().models_by_setting.get(key, [model])]

    def build_arguments(self, arguments: Mapping[str, Any], source: DatasetSource) -> dict[str, Any]:
        """Return the arguments of `train`, without `out`.

        The variant's own settings override the user's `arguments`, and those override the recipe's `source`.
        """
        keys, own_settings = self.list_settings(), self.settings
        preset = str(own_settings.pop("preset", None) or arguments.get("preset") or source.preset or NO_PRESET).lower()
        settings = {**source.settings, **(arguments.get("settings") or {})}
        shared_settings = {key: value for key, value in settings.items() if key in keys}
        return {
            **arguments,
            **({"steps": None, "time": None} if "steps" in own_settings else {}),
            "dataset": source.path,
            "model": self.definition.base_model,
            "preset": preset if preset in self.list_presets() else None,
            "settings": {**shared_settings, **self.definition.settings, **own_settings},
        }

    def validate_settings(self) -> None:
        prefix, settings, problems = f"--models {self.base_name}:", self.settings, Problems()
        keys, presets = [*self.list_settings(), "preset"], [*self.list_presets(), NO_PRESET]
        for key in (key for key in settings if key not in keys):
            problems.add(prefix + key, "is not a setting of this model", f"choose from {', '.join(keys)}")
        if str(preset := settings.pop("preset", NO_PRESET)).lower() not in presets:
            problems.add(f"{prefix}preset", f"cannot be {preset!r}", f"choose from {', '.join(presets)}")
        problems.raise_any()
        parse_settings(self.trained_variant.task.get_settings_type(self.definition.base_model), settings, prefix)


@dataclass(frozen=True)
class BenchmarkOptions:
    """The user's `arguments` of `train`. `config` resolves them for one variant: read only shared fields from it.

    `listed_seeds` are those of --seeds.
    """

    arguments: Mapping[str, Any]
    config: TrainingConfig
    uses_slurm: bool
    listed_seeds: Sequence[int] = ()

    @property
    def seeds(self) -> Sequence[int]:
        return self.listed_seeds or [self.config.seed]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.arguments.get("settings") or {}

    @property
    def local_device(self) -> torch.device:
        """The device of this process. With Slurm, this machine may lack the device that trains."""
        is_local = not self.uses_slurm or self.config.device == "cpu"
        return choose_device(parse_device_names(self.config.device)[0] if is_local else None)

    def describe_budget(self, variants: Sequence[ModelVariant]) -> str:
        if self.config.seconds is not None:
            budget = f"{format_duration(self.config.seconds)} of training for each fold of each model"
        elif (steps := self.config.settings.steps) is not None:
            budget = f"{steps:,} steps for each fold of each model"
        else:
            budget = "each model's default schedule for its device or preset"
        budget += ", unless its name sets steps" * any("steps" in variant.settings for variant in variants)
        seeds = f"seed{'s' * (len(self.seeds) > 1)} {', '.join(map(str, self.seeds))}"
        overrides = [f"{key}={value}" for key, value in self.settings.items() if key != "steps"]
        return "; ".join([f"Budget: {budget}", seeds, *overrides]) + "."


def split_model_list(text: str) -> list[str]:
    """Split at the commas that separate models, and not at those within a model's settings."""
    items: list[str] = []
    for part in text.split(","):
        last = items[-1] if items else ""
        is_open = last.count("[") + last.count("{") > last.count("]") + last.count("}")
        if ":" in last and (is_open or CONTINUATION.match(part)):
            items[-1] += f",{part}"
        elif part.strip():
            items.append(part)
    return items


def parse_seeds(seeds: str | int | Sequence[int] | None) -> list[int]:
    if seeds is None:
        return []
    parts = [str(part).strip() for part in (str(seeds).split(",") if isinstance(seeds, str | int) else seeds)]
    if not parts or not all(re.fullmatch(r"[0-9]{1,10}", part) and int(part) < 2**32 for part in parts):
        raise InputError(f"--seeds {seeds}", f"is not a list of seeds from 0 to {2**32 - 1}", "write it as 0,1,2")
    return sorted(set(map(int, parts)))


def parse_variants(models: str | Sequence[str] | None) -> list[ModelVariant]:
    items = [
        item for text in ([models] if isinstance(models, str) else models or []) for item in split_model_list(text)
    ]
    tasks = {
        model: task for task in list_tasks() for model in (*list_models(task), *task.get_comparator().derived_models)
    }
    remedy = f"choose from {', '.join(tasks)}; each may end in {QUARTER_SUFFIX}"
    if not items:
        raise InputError("--models", "names no model, and there is no --recipe", remedy)
    variants: dict[str, ModelVariant] = {}
    problems = Problems()
    for item in items:
        head, _, text = item.partition(":")
        name = head.strip().lower()
        pairs = (
            re.sub(r"\s*=\s*", "=", pair.strip(), count=1) for pair in SETTING_SEPARATOR.split(text) if pair.strip()
        )
        with problems.collect_errors():
            if (model := name.removesuffix(QUARTER_SUFFIX)) not in tasks:
                hint = "; put a list of words in brackets, as in KEY=[A,B]" * any(":" in other for other in items)
                raise InputError(f"--models {name}", "is not a known model", remedy + hint)
            variant = ModelVariant(model, tasks[model], model != name, tuple(sorted(set(pairs))))
            variant.validate_settings()
            variants.setdefault(variant.directory_name, variant)
    problems.raise_any()
    return list(variants.values())


def resolve_options(
    arguments: Mapping[str, Any],
    slurm: Mapping[str, Any] | None,
    variants: Sequence[ModelVariant],
    seeds: Sequence[int],
) -> BenchmarkOptions:
    """Raise `InputError` for all that is invalid whatever the data, before any download is converted."""
    problems, configs = Problems(), []
    for name in (name for name in SINGLE_RUN_ARGUMENTS if name in arguments):
        problems.add(f"The argument {name}", "is not supported by benchmark", "leave it out, or call nnattn.train")
    if seeds and "seed" in arguments:
        problems.add("--seed and --seeds", "contradict each other", "give one of them")
    problems.raise_any()
    keys = dict.fromkeys(key for variant in variants for key in variant.list_settings())
    for key in (key for key in arguments.get("settings") or {} if key not in keys):
        problems.add(f"--set {key}", "is not a setting of these models", f"choose from {', '.join(keys)}")
    presets = dict.fromkeys([*(preset for variant in variants for preset in variant.list_presets()), NO_PRESET])
    if (preset := arguments.get("preset")) and preset.lower() not in presets:
        problems.add(f"--preset {preset}", "covers none of these models", f"choose from {', '.join(presets)}")
    for variant in dict.fromkeys(replace(variant, assignments=()) for variant in variants):
        with problems.collect_errors():
            training: dict[str, Any] = variant.build_arguments(arguments, DatasetSource(Path())) | {"out": Path()}
            configs.append(TrainingConfig.from_arguments(variant.trained_variant.task, training["model"], training))
    if any("all" in (config.folds or []) for config in configs):
        problems.add("--folds all", "holds no case out, so there would be no scores", "pass numbers, such as 0,1")
    with problems.collect_errors():
        if slurm is None:
            list(map(choose_device, parse_device_names(arguments.get("device"))))
        else:
            parse_settings(SlurmOptions, slurm, "--slurm")
    if detect_launch():
        problems.add("benchmark", "schedules its folds itself", "run it once, without torchrun or srun; see --slurm")
    problems.raise_any()
    return BenchmarkOptions(arguments, configs[0], slurm is not None, seeds)
