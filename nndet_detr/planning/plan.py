"""The plan: everything that shapes a detector and its training."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Sequence

import numpy as np

from nnattn_core.plans import Choices, check_odd_kernels, check_stage_counts, validate_constraints

MODELS = ("nndetr", "dino", "conditional-detr", "detr")
CELLS_PER_OBJECT = 4  # cells that are trained to propose each object
MAX_QUERIES = 4096
ALL_PAIRS_QUERIES = 512  # with more, nnDETR compares a query only with its neighbours
STEPS_PER_EPOCH = 2500


@dataclass(frozen=True)
class Plan(Choices):
    """Triples follow the standard axes: superior, posterior, left. `reasons` has a line for each choice.

    `model` is always built in. `plugins` has the record of a user's detector, backbone or loss, by kind.
    """

    model: str
    spacing: list[float]
    patch_size: list[int]
    batch_size: int
    backbone: str
    strides: list[list[int]]
    kernels: list[list[int]]
    channels: list[int]
    first_level: int
    width: int
    heads: int
    feed_forward: int
    encoder_layers: int
    decoder_layers: int
    dropout: float
    queries: int
    denoising_queries: int
    object_share: float
    mirror_axes: list[int]
    rotation_degrees: list[float]
    scaling: list[float]
    optimizer: str
    learning_rate: float
    weight_decay: float
    gradient_clip: float
    steps: int
    warp_probability: float = 0.5
    mask_channels: int = 0
    mask_kernel: int = 1
    mask_joining: str = "none"
    loss: str | None = None
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)

    implicit_choices: ClassVar = {
        "warp_probability": 0.5,
        "mask_channels": 0,
        "mask_kernel": 1,
        "mask_joining": "none",
        "loss": None,
    }

    @property
    def memory_gb(self) -> float:
        """A float32 estimate from the activations that a step stores, plus 1 GB for the runtime."""
        tokens = count_map_cells(self.patch_size, self.strides)[self.first_level :].sum()
        # Deformable attention stores 4 samples per level, twice; dense attention stores a score per pair, three times.
        attention = 24 * self.width if self.model == "dino" else 3 * self.heads * tokens
        encoder = self.encoder_layers * tokens * (attention + 10 * self.width + 2 * self.feed_forward)
        neighbour_count = min(self.queries, ALL_PAIRS_QUERIES) if self.model == "nndetr" else self.queries
        transformer = self.batch_size * (1.5 * encoder + 200 * self.queries * neighbour_count)
        masks = self.batch_size * 8 * self.mask_channels * np.prod(self.patch_size, dtype=float)
        return (
            estimate_backbone_memory_gb(self.patch_size, self.batch_size, self.strides, self.channels)
            + 4 * (transformer + masks) / 2**30
        )

    def require_consistent(self) -> None:
        stages, head_channels = len(self.strides), self.channels[self.first_level :] if self.model == "nndetr" else []
        constraints = {
            **check_stage_counts(stages, self.channels, self.kernels),
            f"'first_level' must be below the number of stages, {stages}": self.first_level < stages,
            f"{self.model} reads only the last map, so 'first_level' must be {stages - 1}": (
                self.model in ("nndetr", "dino") or self.first_level == stages - 1
            ),
            f"'width' and nnDETR's 'channels' must be multiples of the {self.heads} heads": (
                not any(count % self.heads for count in (self.width, *head_channels))
            ),
            **check_odd_kernels(self.kernels),
            "'mirror_axes' must not repeat an axis": len(set(self.mirror_axes)) == len(self.mirror_axes),
            "'backbone' is residual, plain or a plug-in, and 'optimizer' is muon or adamw": (
                (self.backbone in ("residual", "plain") or "backbone" in self.plugins)
                and self.optimizer in ("muon", "adamw")
            ),
            "nndetr has no 'encoder_layers' and no 'dropout'": (
                self.model != "nndetr" or not (self.encoder_layers or self.dropout)
            ),
            "only nndetr has 'mask_channels'": self.model == "nndetr" or not self.mask_channels,
            "only dino has 'denoising_queries'": self.model == "dino" or not self.denoising_queries,
            f"a patch needs {self.queries} queries, over the limit of {MAX_QUERIES}; set a smaller 'patch_size'": (
                self.queries <= MAX_QUERIES
            ),
        }
        validate_constraints(constraints)


CHOICES = Plan.get_choice_names()


def count_map_cells(patch: Sequence[int], strides: Sequence[Sequence[int]]) -> np.ndarray:
    return np.ceil(np.array(patch) / np.cumprod(strides, 0)).prod(1)


def estimate_backbone_memory_gb(
    patch: Sequence[int], batch: int, strides: Sequence[Sequence[int]], channels: Sequence[int], bits: int = 32
) -> float:
    # A stage and its pyramid level store 8 maps; the backward pass and workspaces add 50%.
    activations = batch * (2 * np.prod(patch, dtype=float) + 12 * count_map_cells(patch, strides) @ channels)
    weights = 4 * 3 * 27 * np.square(channels).sum()
    return float(1 + (bits / 8 * activations + 4 * weights) / 2**30)
