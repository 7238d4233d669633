"""The plan of a U-Net run: nnU-Net's choices, adjusted by the budget and the user's settings."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from nnattn_core.plans import Choices, check_odd_kernels, check_stage_counts, validate_constraints

MODELS = ("attention-unet", "unet")
MIN_PATCH_LENGTH = 4  # the Gaussian blur of the augmentation pads by reflecting 3 voxels


@dataclass(frozen=True)
class UNetPlan(Choices):
    """`spacing` is along the standard axes. The other lists are along the network's axes, coarsest spacing first."""

    model: str
    configuration: str
    architecture: str
    spacing: list[float]
    patch_size: list[int]
    batch_size: int
    strides: list[list[int]]
    kernels: list[list[int]]
    channels: list[int]
    gates: int
    gate_normalisation: str
    gate_finest: bool
    widened: bool
    mirror_axes: list[int]
    optimizer: str
    learning_rate: float
    weight_decay: float
    gradient_clip: float
    steps: int
    remove_fragments: bool = False
    trainer: str | None = None
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)

    implicit_choices: ClassVar = {"remove_fragments": False, "trainer": None}

    def require_consistent(self) -> None:
        axes, stages = 2 if self.configuration == "2d" else 3, len(self.strides)
        validate_constraints(
            {
                f"'patch_size', 'strides' and 'kernels' need {axes} axes": (
                    {len(item) for item in (self.patch_size, *self.strides, *self.kernels)} == {axes}
                ),
                f"'patch_size' must be at least {MIN_PATCH_LENGTH} along each axis": (
                    min(self.patch_size) >= MIN_PATCH_LENGTH
                ),
                **check_stage_counts(stages, self.channels, self.kernels),
                "a U-Net needs two stages or more; set a larger 'patch_size'": stages > 1,
                "the first of the 'strides' must be 1": set(self.strides[0]) == {1},
                **check_odd_kernels(self.kernels),
                f"'mirror_axes' must be distinct and below {axes}": (
                    len(set(self.mirror_axes) & set(range(axes))) == len(self.mirror_axes)
                ),
                "attention-unet has 'gates', and unet has none": bool(self.gates) == (self.model == "attention-unet"),
                "'widened' is the control for the gates, so it goes with --model unet": not (
                    self.widened and self.gates
                ),
                "the paper's network never gates its finest skip": not (
                    self.gate_finest and self.architecture == "paper"
                ),
            }
        )
        total = np.prod(self.strides, 0)
        fits = not (self.patch_size % total).any() and (self.patch_size // total).prod() > 1
        validate_constraints(
            {f"'patch_size' must be a multiple of the total stride {total.tolist()}, and larger": bool(fits)}
        )
