"""Plans, which hold named choices with their reasons, and the compute budget that they are made for."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Mapping, Sequence, Sized, TypeVar

import numpy as np

from nnattn_core.errors import InputError

Self = TypeVar("Self", bound="Choices")
DEFAULT_MEMORY_GB = 11.0
# Scale 1 is the step that suits five minutes on two cores. Step size and step count both grow with the square root
# of the available computation.
UNIT_GFLOP = 300 * 190
UNIT_STEPS = 3000


@dataclass(frozen=True)
class Budget:
    """Either `seconds` at a measured convolution rate `gflops`, or `steps`, or neither for the full schedule."""

    gpu: bool
    memory_gb: float = DEFAULT_MEMORY_GB
    seconds: float | None = None
    gflops: float = 0.0
    steps: int | None = None

    @property
    def scale(self) -> float:
        if self.seconds is not None:
            return math.sqrt(self.seconds * self.gflops / UNIT_GFLOP)
        if self.gpu:
            return math.inf
        return min((self.steps or UNIT_STEPS) / UNIT_STEPS, 4)

    def __str__(self) -> str:
        device = "a GPU" if self.gpu else "a CPU"
        if self.seconds is not None:
            return f"{self.seconds:.0f} s on {device} at {self.gflops:.0f} GFLOP/s"
        return f"{self.steps} steps on {device}" if self.steps else f"the full schedule on {device}"


class Choices:
    """Base class of a dataclass whose fields are `model`, the choices, their `reasons`, and optionally `plugins`.

    `implicit_choices` has the values of the choices that a plan stored by an earlier release lacks. A choice
    whose value is None is not stored.
    """

    implicit_choices: ClassVar[Mapping[str, Any]] = {}
    reasons: dict[str, str]

    @classmethod
    def get_choice_names(cls) -> list[str]:
        return [choice.name for choice in fields(cls) if choice.name not in ("model", "reasons", "plugins")]  # type: ignore[arg-type]

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"value": getattr(self, name), "reason": self.reasons.get(name, "")}
            for name in self.get_choice_names()
            if getattr(self, name) is not None
        }

    @classmethod
    def from_json(cls: type[Self], model: str, stored: Mapping[str, Any]) -> Self:
        implicit = {name: {"value": value, "reason": "implicit"} for name, value in cls.implicit_choices.items()}
        stored = {**implicit, **stored}
        reasons = {name: stored[name]["reason"] for name in cls.get_choice_names()}
        return cls(model=model, **{name: stored[name]["value"] for name in cls.get_choice_names()}, reasons=reasons)  # type: ignore[call-arg]


class Chooser:
    """Records a planner's choices. The user's `overrides` take precedence over `preset`, and `preset` over the rule."""

    def __init__(self, preset: Mapping[str, Any], overrides: Mapping[str, Any], source: str = "the paper's") -> None:
        self.fixed = {**preset, **overrides}
        self.values: dict[str, Any] = {}
        self.reasons = {**dict.fromkeys(preset, source), **dict.fromkeys(overrides, "given")}

    def __call__(self, name: str, value: Any, reason: str) -> Any:
        chosen = np.array(self.fixed.get(name, value))
        self.values[name] = chosen.tolist()
        self.reasons.setdefault(name, reason)
        return chosen


def describe_plugins(plan: Any) -> dict[str, Any]:
    """Return the entries of run.json that record the plug-ins of `plan`, if it has any."""
    return {"base_model": plan.model, "plugins": plan.plugins} if plan.plugins else {}


def validate_constraints(constraints: Mapping[str, bool]) -> None:
    """Raise `InputError` for the first violated constraint. Values that are each valid can still conflict."""
    for description, is_met in constraints.items():
        if not is_met:
            raise InputError("The plan", description, "change that in the settings, or in the --plan file")


def check_stage_counts(stage_count: int, channels: Sized, kernels: Sized) -> dict[str, bool]:
    description = f"'channels' and 'kernels' need an entry for each of the {stage_count} strides"
    return {description: len(channels) == len(kernels) == stage_count}


def check_odd_kernels(kernels: Sequence[Sequence[int]]) -> dict[str, bool]:
    return {"'kernels' must be odd": all(size % 2 for kernel in kernels for size in kernel)}
