"""Reduce nnU-Net's patch size, batch size and channels to the budget."""

from typing import Any

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.mirroring import LEFT_AXIS
from nnattn_core.errors import InputError
from nnattn_core.plans import Budget, Chooser
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.plan import MIN_PATCH_LENGTH

PAPER_STAGES = 5
REFERENCE_COST = 16e6  # patch voxels times the squared first-stage channels, at budget.scale 1
SIDED_PATCH_RATIO = 1.5


def compute_patch_proportions(metadata: DatasetMetadata, axes: list[int]) -> np.ndarray:
    """Return the relative lengths, in millimetres, towards which the budget shrinks the patch.

    Left and right organs look alike, so the patch stays longest along the axis on which only context separates them.
    """
    context_axes = {LEFT_AXIS} & metadata.sided_axes.keys() or metadata.sided_axes.keys()
    return np.array([SIDED_PATCH_RATIO if axis in context_axes else 1 for axis in axes])


def choose_size(
    choose: Chooser, nnunet_model: ModelSpec, budget: Budget, is_paper: bool, proportions: np.ndarray
) -> None:
    configuration, budget_reason = nnunet_model.configuration, f"sized for {budget}"
    spacing, patch = np.array(configuration.spacing), np.array(configuration.patch_size)
    # 8 channels cost half the time of 16, not a quarter, so their larger patch soon leaves too few steps.
    base_channels = 16 if is_paper else 8 if budget.scale < 0.5 else 16 if budget.scale < 6 else 32
    voxels = REFERENCE_COST * max(budget.scale, 0.5) / choose.fixed.get("channels", [base_channels])[0] ** 2
    min_batch_size = 2 if len(patch) == 3 else 8
    target_size = np.array(choose.fixed.get("patch_size", patch))
    if len(target_size) != len(patch):
        raise InputError(
            "--set patch_size", f"has {len(target_size)} axes", f"give {len(patch)} for this configuration"
        )

    def compute_topology(size: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        if is_paper:
            pool_stride, total = [2] * len(size), 2 ** (PAPER_STAGES - 1)
            return (
                [[1] * len(size), *[pool_stride] * (PAPER_STAGES - 1)],
                [[3] * len(size)] * PAPER_STAGES,
                -(-size // total) * total,
            )
        if (size == patch).all():  # replanning a padded patch could add a stage
            return configuration.pool_op_kernel_sizes, configuration.network_arch_init_kwargs["kernel_sizes"], patch
        _, strides, kernels, padded, _ = get_pool_and_conv_props(spacing, size.tolist(), 4, 99)
        return strides, kernels, np.array(padded)

    if "patch_size" not in choose.fixed:
        while compute_topology(target_size)[2].prod() > 1.1 * 2 * voxels / min_batch_size and target_size.max() > 32:
            target_size[np.argmax(target_size * spacing / proportions * (target_size > 32))] -= 1
        target_size = target_size.clip(min=MIN_PATCH_LENGTH)
    strides, kernels, padded = compute_topology(target_size)
    size = choose(
        "patch_size",
        padded,
        "nnU-Net's" if (target_size == patch).all() else f"nnU-Net's {patch.tolist()}, {budget_reason}",
    )
    batch = min(
        configuration.batch_size, max(min_batch_size, 2 * voxels // size.prod() if budget.scale < np.inf else np.inf)
    )
    choose("batch_size", int(batch), "nnU-Net's" if batch == configuration.batch_size else budget_reason)
    rule = "five levels, as in the paper" if is_paper else "nnU-Net's rule for this patch"
    stages = len(choose("strides", strides, rule))
    choose("kernels", kernels, rule)
    max_channels = base_channels * (16 if is_paper or len(patch) == 2 else 10)
    choose(
        "channels",
        np.minimum(base_channels * 2 ** np.arange(stages), max_channels),
        "nnU-Net's" if base_channels == 32 else rule if is_paper else budget_reason,
    )
