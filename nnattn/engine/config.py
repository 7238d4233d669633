"""The typed configuration of a training, and the parsers of its options."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, Field, PlainValidator, ValidationError

from nnattn.engine.task import Task
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import read_json
from nnattn_core.plugins import BUILT_IN_NAMES, find_plugin, get_plugin
from nnattn_core.runs import get_cache_directory

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class PlanSettings(BaseModel):
    """The base of a model's `--set` keys. Those in `choices` override the plan, unless they are None."""

    choices: ClassVar[list[str]] = []

    @property
    def plan_overrides(self) -> dict[str, Any]:
        return self.model_dump(include=set(self.choices), exclude_none=True)


def build_plugin_validator(kind: str) -> AfterValidator:
    """Accept a built-in name of `kind`, or the name of a plug-in that loads."""

    def validate_name(name: str) -> str:
        if find_plugin(kind, name) or name not in BUILT_IN_NAMES.get(kind, ()):
            _ = get_plugin(kind, name).target
        return name

    return AfterValidator(validate_name)


def parse_settings[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any] | None, source: object = "--set"
) -> Model:
    try:
        return model.model_validate(values or {})
    except ValidationError as error:
        problems = Problems()
        for detail in error.errors():
            location = f"{source} {detail['loc'][0]}"
            if detail["type"] == "extra_forbidden":
                problems.add(location, "is not a setting", f"choose from {', '.join(model.model_fields)}")
            else:
                problems.add(location, f"cannot be {detail['input']!r}", detail["msg"])
        problems.raise_any()
        raise


def read_plan(settings_type: type[PlanSettings], path: Path) -> dict[str, Any]:
    """Return the choices in a plan.json or run.json. Each entry is `{"value": ...}` or the value alone."""
    content = read_json(path / "run.json" if path.is_dir() else path)
    content = content.get("plan", content) if isinstance(content, dict) else None
    if not isinstance(content, dict) or not content:
        raise InputError(path, "is not a plan", "give a run's plan.json")
    if unknown := [name for name in content if name not in settings_type.choices]:
        raise InputError(path, f"has the unknown entry '{unknown[0]}'", f"use only {', '.join(settings_type.choices)}")
    values = {name: entry.get("value", entry) if isinstance(entry, dict) else entry for name, entry in content.items()}
    return parse_settings(settings_type, values, f"{path}:").plan_overrides


def parse_time(time: str | float) -> float:
    """Return the seconds in `90s`, `10m`, `1h30m` or `2d`. A number is in seconds."""
    seconds = 0.0 if isinstance(time, str) else float(time)
    pattern = r"(\d+(?:\.\d+)?)\s*([smhd])(?:ec|in|our|r|ay)?s?\s*"
    if isinstance(time, str) and re.fullmatch(f"(?:{pattern})+", time.strip().lower()):
        seconds = sum(float(count) * SECONDS_BY_UNIT[unit] for count, unit in re.findall(pattern, time.lower()))
    if not 0 < seconds < float("inf"):
        raise InputError(f"--time {time}", "is not a duration with a unit", "write it as 90s, 10m or 1h30m")
    return seconds


def parse_folds(folds: str | int | Sequence[int | str] | None) -> list[str] | None:
    if folds is None:
        return None
    parts = str(folds).split(",") if isinstance(folds, str | int) else folds
    names = [str(part).strip().lower() for part in parts]
    if not names or not all(name == "all" or name.isdecimal() for name in names):
        raise InputError(f"--folds {folds}", "is not a list of folds", "write it as 0, as 0,1,2 or as all")
    return list(dict.fromkeys(name if name == "all" else str(int(name)) for name in names))


def parse_loggers(value: Any) -> tuple[Any, ...]:
    loggers = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
    for logger in (logger for logger in loggers if not hasattr(logger, "log_metrics") or isinstance(logger, type)):
        remedy = "give an instance of a Lightning logger, such as CSVLogger(directory), or a list of them"
        raise InputError(f"The argument logger={logger!r}", "is not a logger", remedy)
    return loggers


# pydantic's own validator refuses path-like objects, and file names that are not UTF-8.
AnyPath = Annotated[Path, PlainValidator(lambda path: Path(path))]
OptionalPath = Annotated[Path | None, PlainValidator(lambda path: Path(path) if path else None)]


class TrainingConfig(BaseModel, frozen=True, extra="forbid"):
    """The resolved arguments of `nnattn.train`. `settings` includes `steps` and `plan`, and `seconds` is `time`."""

    task: Annotated[Task, PlainValidator(lambda task: task)]
    model: str
    dataset: AnyPath
    out: AnyPath
    settings: Any
    seconds: float | None
    folds: Annotated[list[str] | None, PlainValidator(parse_folds)] = None
    splits: OptionalPath = None
    preset: Annotated[str | None, PlainValidator(lambda name: name and name.lower())] = None
    init: Annotated[Path | None, PlainValidator(lambda path: Path(path).resolve() if path else None)] = None
    new_patients: bool = False
    device: str | None = None
    seed: int = 0
    cache: OptionalPath = None
    logger: Annotated[tuple[Any, ...], PlainValidator(parse_loggers)] = ()

    @staticmethod
    def from_arguments(task: Task, model: str, arguments: Mapping[str, Any]) -> "TrainingConfig":
        """`steps` overrides `settings`, and both override the `plan` file."""
        find_plugin("detector", model)  # raises if a plug-in has the name of another model, of any task
        task.get_base_model(model)  # raises if the plug-in does not load
        values, settings_type = dict(arguments), task.get_settings_type(model)
        settings, plan, time, steps = (values.pop(key, None) for key in ("settings", "plan", "time", "steps"))
        overrides = {**(settings or {}), **({} if steps is None else {"steps": steps})}
        planned = read_plan(settings_type, Path(plan)) if plan else {}
        if time is not None:
            if "steps" in overrides:
                raise InputError("--time and --steps", "contradict each other", "give one of them")
            planned.pop("steps", None)
        values["settings"] = parse_settings(settings_type, planned | overrides)
        values |= {"task": task, "model": model, "seconds": None if time is None else parse_time(time)}
        config = parse_settings(TrainingConfig, values, "The argument")
        if not 0 <= config.seed < 2**32:
            raise InputError(f"--seed {config.seed}", "is out of range", f"choose from 0 to {2**32 - 1}")
        if config.new_patients and not config.init:
            raise InputError("--new-patients", "only applies to the model of --init", "add --init, or leave it out")
        if config.preset and config.init:
            raise InputError("--preset and --init", "both set the network", "give one of them")
        return config

    @property
    def stored_request(self) -> dict[str, Any]:
        """`request` in run.json: the options that must not change when a run is continued."""
        options = {"model": self.model, "preset": self.preset, "init": self.init and str(self.init)}
        return options | {"seed": self.seed, "seconds": self.seconds} | self.settings.model_dump()

    @property
    def cache_directory(self) -> Path:
        return get_cache_directory(self.cache)
