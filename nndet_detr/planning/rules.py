"""The self-configuration rules. Each returns its choice and the reason for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, NamedTuple

import numpy as np

from nnattn_core.data.mirroring import choose_mirror_axes
from nnattn_core.plans import UNIT_STEPS, Budget, Chooser
from nnattn_core.plugins import BUILT_IN_NAMES
from nndet_detr.planning.plan import CELLS_PER_OBJECT, MAX_QUERIES, STEPS_PER_EPOCH, Plan
from nndet_detr.planning.plugins import get_base_model, record_plugins
from nndet_detr.planning.presets import get_preset_choices
from nndet_detr.planning.stages import (
    MODEL_TRAITS,
    choose_first_level,
    choose_kernels,
    choose_object_strides,
    choose_plain_strides,
)
from nndet_detr.planning.statistics import ObjectStatistics

UNIT_VOXELS = 2 * 48**3
MAX_PATCH_VOXELS = 160**3
PATCH_MULTIPLE = 8
MAX_PLANNED_QUERIES = MAX_QUERIES // 2  # so that prediction can double them
SMALL_OBJECT_VOXELS = 8  # the minimum size of small objects (10th percentile) at a coarser spacing
TINY_OBJECT_VOXELS = 2  # the same for the smallest objects (2nd percentile)
STRIDED_OBJECT_VOXELS = 3  # small objects below this size get a first stage at full resolution
MAX_MASK_CHANNELS = 8
MAX_MILD_PATCHES = 80  # per scan in a whole training; beyond it, mild augmentation overfits
SHORT_SCALE = 16  # `Budget.scale` of a day on two cores


class NetworkSize(NamedTuple):
    """A network size, for a `Budget.scale` of at least `scale`."""

    scale: float
    first_channels: int
    max_channels: int
    width: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    batch_size: int
    learning_rate: float


NETWORK_SIZES = (
    NetworkSize(0, 16, 64, 64, 4, 1, 2, 2, 8e-3),
    NetworkSize(4, 24, 128, 96, 4, 2, 3, 2, 4e-3),
    NetworkSize(16, 32, 192, 128, 8, 3, 3, 4, 2e-3),
    NetworkSize(200, 48, 320, 128, 8, 3, 6, 4, 1e-3),
)


def select_network_size(budget: Budget) -> NetworkSize:
    return [size for size in NETWORK_SIZES if size.scale <= budget.scale][-1]


def compute_batch_voxels(budget: Budget) -> float:
    """Return the voxels per step that `budget` allows. A step's cost is quadratic in the channel count."""
    size = select_network_size(budget)
    voxels = max(budget.scale, 0.5) * UNIT_VOXELS * (NETWORK_SIZES[0].first_channels / size.first_channels) ** 2
    return min(voxels, size.batch_size * MAX_PATCH_VOXELS)


def make_plan(
    statistics: ObjectStatistics,
    budget: Budget,
    overrides: Mapping[str, Any] | None = None,
    model: str = "nndetr",
    preset: str | None = None,
) -> Plan:
    """An override or a preset's choice replaces its rule, and the later rules use that value.

    For a time budget, `steps` is an estimate that the host calibrates.
    """
    plugins, model = record_plugins(model, overrides or {}), get_base_model(model)
    preset_values = get_preset_choices(preset, model)
    if budget.seconds is not None or budget.steps:
        preset_values.pop("steps", None)
    voxels = compute_batch_voxels(budget)
    while True:
        choose = Chooser(preset_values, overrides or {})
        plan = _apply_rules(statistics, budget, voxels, choose, model)
        can_reduce_queries = model == "nndetr" and not choose.fixed.keys() & {"patch_size", "queries"}
        is_too_dense = can_reduce_queries and plan.queries > MAX_PLANNED_QUERIES
        if (plan.memory_gb <= budget.memory_gb and not is_too_dense) or voxels < 16**3:
            return replace(plan, plugins=plugins)
        voxels *= 0.85
        if is_too_dense:  # skip the budgets that would give the same patch, since counting objects is slow
            voxels = min(voxels, 2 * plan.batch_size * float(np.prod(plan.patch_size)))


def _apply_rules(statistics: ObjectStatistics, budget: Budget, voxels: float, choose: Chooser, model: str) -> Plan:
    size, budget_reason, traits = select_network_size(budget), f"sized for {budget}", MODEL_TRAITS[model]
    if (
        traits.has_learned_queries
        and budget.scale < SHORT_SCALE
        and choose.fixed.get("backbone") not in BUILT_IN_NAMES["backbone"]
    ):
        size, voxels = size._replace(batch_size=8), voxels / 2
    patch_voxels = voxels / choose.fixed.get("batch_size", size.batch_size)
    spacing = choose("spacing", *_choose_spacing(statistics, patch_voxels))
    object_sizes = statistics.sizes / spacing
    mask_channels = int(choose("mask_channels", *_choose_mask_channels(statistics, model)))
    choose("mask_joining", *_choose_mask_joining(statistics, mask_channels))
    small_voxels = statistics.compute_size_percentile(10) / np.cbrt(spacing.prod())
    full_resolution = mask_channels > 0 and small_voxels < STRIDED_OBJECT_VOXELS
    if full_resolution and "strides" not in choose.fixed:  # that stage costs as much as all others
        voxels, patch_voxels = voxels / 2, patch_voxels / 2
    patch = choose("patch_size", *_choose_patch_size(object_sizes, statistics.extents / spacing, spacing, patch_voxels))
    batch = int(np.clip(voxels // patch.prod(), size.batch_size, 2 * size.batch_size))
    batch = choose("batch_size", batch, f"the patches that fit a step {budget_reason}")

    plain = choose("backbone", "residual", "group norm and a residual convolution, strided from the start") == "plain"
    strides = choose(
        "strides",
        *(
            choose_plain_strides(spacing, patch)
            if plain
            else choose_object_strides(statistics, spacing, patch, traits, full_resolution)
        ),
    )
    choose("kernels", *choose_kernels(spacing, strides))
    first, maximum = (32, 320) if plain else (size.first_channels, size.max_channels)
    has_narrow_stage = bool(mask_channels) and not plain and bool((strides[0] == 1).all())
    first //= 1 + has_narrow_stage
    choose(
        "channels", np.minimum(first * 2 ** np.arange(len(strides)), maximum), f"doubling from {first} up to {maximum}"
    )
    choose("first_level", *choose_first_level(statistics, spacing, strides, traits, min_level=int(has_narrow_stage)))

    is_cheap = size == NETWORK_SIZES[0] or (strides[0] == 1).all()
    choose(
        "mask_kernel", 1 if is_cheap else 3, "3, or 1 in the smallest network and at full resolution, where 3 is slow"
    )

    width = choose("width", size.width, budget_reason)
    choose("heads", size.heads, budget_reason)
    choose("feed_forward", 2 * width, "twice the width")
    choose(
        "encoder_layers",
        *((size.encoder_layers, budget_reason) if traits.levels else (0, "none: nnDETR has a pyramid")),
    )
    choose("decoder_layers", max(size.decoder_layers, traits.decoder_layers), budget_reason)
    choose("dropout", 0.0, "none: augmentation is enough")
    queries = choose(
        "queries",
        *_choose_query_count(
            statistics.count_objects_per_patch(patch * spacing), object_sizes, patch, traits.query_factor
        ),
    )
    choose(
        "denoising_queries", *((max(8, queries // 2), "half the queries") if model == "dino" else (0, "only in DINO"))
    )

    choose("object_share", round(2 / 3, 3), "two patches in three are sampled around an object")
    steps = choose("steps", *choose_steps(budget, len(object_sizes)))
    _choose_augmentation(choose, statistics, spacing, steps * batch / len(statistics.extents), mask_channels > 0)
    choose("optimizer", "muon", "learns in fewer steps than AdamW")
    choose(
        "learning_rate",
        size.learning_rate * traits.learning_rate_factor,
        "lower for larger networks, which train for longer",
    )
    choose("weight_decay", 0.05, "on the hidden weights")
    choose("gradient_clip", 1.0, "the limit of the gradient's norm")
    choose("loss", None, "the detector's own")
    return Plan(model, **choose.values, reasons=choose.reasons)


def _choose_spacing(statistics: ObjectStatistics, patch_voxels: float) -> tuple[np.ndarray, str]:
    small = statistics.compute_size_percentile(10)
    limit = min(small / SMALL_OBJECT_VOXELS, statistics.compute_size_percentile(2) / TINY_OBJECT_VOXELS)
    extent, spacing = np.median(statistics.extents, 0), statistics.spacing.astype(float)
    # Coarsen only until the median scan fits in one patch.
    while np.prod(extent / spacing) > patch_voxels and spacing.min() * 1.02 <= limit:
        spacing = np.maximum(spacing, spacing.min() * 1.02)
    # Every resampling blurs, so a change of under 15% is skipped.
    spacing = np.where(spacing > 1.15 * statistics.spacing, spacing.round(4), statistics.spacing)
    size_reason = f"small objects (10th percentile, {small:.1f} mm) span {small / spacing.min():.1f} voxels"
    if (spacing > statistics.spacing).any():
        return (
            spacing,
            f"coarser than the data's {statistics.spacing.round(2).tolist()} for a larger field of view; {size_reason}",
        )
    if np.prod(extent / spacing) <= patch_voxels * 1.15**3:
        return spacing, "the data's spacing: a scan about fits one patch already"
    return spacing, f"the data's spacing: {size_reason}, and the smallest allow no more than {limit:.2g} mm"


def _choose_patch_size(
    object_sizes: np.ndarray, shapes: np.ndarray, spacing: np.ndarray, voxels: float
) -> tuple[np.ndarray, str]:
    large, scan = np.percentile(object_sizes, 95, axis=0), np.median(shapes, 0)
    patch = np.ceil(scan / PATCH_MULTIPLE - 0.125).clip(min=1).astype(int) * PATCH_MULTIPLE
    # Shrink the axis with most room beyond a large object and a margin that is isotropic in millimetres.
    target_size = large + 16 * spacing.min() / spacing
    while patch.prod() > voxels * 1.05 and patch.max() > PATCH_MULTIPLE:
        patch[np.argmax((patch - PATCH_MULTIPLE) / target_size)] -= PATCH_MULTIPLE
    fitting = np.mean((object_sizes <= patch).all(1))
    scope = "covers the median scan" if (patch >= scan - 1).all() else "the budget's voxels, shaped like large objects"
    return patch, f"{scope}; {fitting:.0%} of the objects fit inside"


def _choose_query_count(
    objects_per_patch: np.ndarray, object_sizes: np.ndarray, patch: np.ndarray, query_factor: float
) -> tuple[int, str]:
    typical_count, maximum = int(np.percentile(objects_per_patch, 99)), int(objects_per_patch.max())
    # The more object volumes a patch contains, the more false candidates compete for queries.
    spare_count = max(8, round(np.log2(patch.prod() / np.median(object_sizes.prod(1)))))
    reason = (
        f"{CELLS_PER_OBJECT} for each of the {typical_count} objects in a dense patch ({maximum} at most), "
        f"{spare_count} spare"
    )
    queries = max(CELLS_PER_OBJECT * typical_count + spare_count, 2 * maximum)
    if query_factor < 1:
        queries = max(round(query_factor * queries), round(1.25 * maximum) + 2)
        reason = f"{query_factor:.0%} of DINO's, as in the paper: {reason}"
    return queries, reason


def _choose_mask_channels(statistics: ObjectStatistics, model: str) -> tuple[int, str]:
    if model != "nndetr" or not statistics.has_masks:
        return 0, "none: only nnDETR learns masks, and only where the labels are masks"
    return min(
        statistics.class_count, MAX_MASK_CHANNELS
    ), f"one for each class; beyond {MAX_MASK_CHANNELS}, classes share them"


def _choose_mask_joining(statistics: ObjectStatistics, mask_channels: int) -> tuple[str, str]:
    if not mask_channels or statistics.object_kind == "instances":
        return "none", "objects may touch"
    if statistics.object_kind == "classes":
        return "classes", "an object is all of its label, so a mask keeps its disconnected parts"
    if mask_channels < statistics.class_count:
        return "none", "a component of a shared class map may span several classes"
    return "components", "an object is a connected component of its label"


def _choose_augmentation(
    choose: Chooser, statistics: ObjectStatistics, spacing: np.ndarray, patches_per_scan: float, has_masks: bool
) -> None:
    mirror_axes = choose("mirror_axes", *choose_mirror_axes(statistics.find_sided_axes()))
    warp_probability, limits, scaling, reason = 0.5, [20.0] * 3, [0.8, 1.25], "mild augmentation"
    if has_masks and patches_per_scan > MAX_MILD_PATCHES:
        # Mirroring both axial axes is already a rotation by 180 degrees.
        warp_probability, limits, scaling = 0.9, [180.0 if {1, 2} <= set(mirror_axes) else 30.0, 30.0, 30.0], [0.7, 1.4]
        reason = f"strong augmentation, for about {patches_per_scan:.0f} patches from each scan"
    choose("warp_probability", warp_probability, reason)
    choose("scaling", scaling, reason)
    planes = [np.delete(spacing, axis) for axis in range(3)]
    degrees = [limit if plane.max() < 1.5 * plane.min() else 0.0 for limit, plane in zip(limits, planes)]
    choose(
        "rotation_degrees", degrees, f"{reason}, in planes of nearly square voxels; elsewhere a rotation would shear"
    )


def choose_steps(budget: Budget, object_count: int) -> tuple[int, str]:
    if budget.steps:
        return budget.steps, "given"
    if budget.seconds is not None:
        return max(1, round(UNIT_STEPS * budget.scale)), f"estimated for {budget}"
    epochs = int(np.clip(object_count // 50, 25, 75))
    return STEPS_PER_EPOCH * epochs, f"the full schedule: {epochs} epochs of 2,500 steps for {object_count} objects"
