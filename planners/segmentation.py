"""Plan a U-Net: run nnU-Net's planner, then reduce the network and the patch to the budget."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.mirroring import choose_mirror_axes
from nnattn_core.errors import InputError
from nnattn_core.plans import Budget, Chooser
from nnattn_planners import gated as planners
from nnattn_planners.fingerprint import load_fingerprint
from nnattn_planners.unet_sizes import choose_size, compute_patch_proportions
from nnunet_ag.architectures import (
    GATED_CLASS_NAMES,
    PAPER_CLASS_NAME,
    add_gates,
    count_parameters,
    get_gate_options,
    update_architecture,
    widen_architecture,
)
from nnunet_ag.pipeline.model import ModelSpec, describe_labels
from nnunet_ag.pipeline.nnunet_internals import run_planner
from nnunet_ag.pipeline.plan import UNetPlan

PLANNERS: dict[str, type] = {
    "plain": planners.AttentionGatedPlanner,
    "resenc-m": planners.AttentionGatedPlannerResEncM,
    "resenc-l": planners.AttentionGatedPlannerResEncL,
    "resenc-xl": planners.AttentionGatedPlannerResEncXL,
    "paper": planners.AttentionGatedPlanner,
}
PAPER_CHOICES = {
    "architecture": "paper",
    "batch_size": 2,
    "remove_fragments": False,
    "optimizer": "adam",
    "learning_rate": 1e-4,
    "weight_decay": 1e-6,
}
PAPER_GATES = 2
NNUNET_STEP_COUNT = 250_000
MIN_SGD_STEPS = 25_000  # from this step count, nnU-Net's SGD is the default optimiser


def plan_unet(
    metadata: DatasetMetadata, budget: Budget, overrides: Mapping[str, Any], model: str, preset: str | None, cache: Path
) -> tuple[UNetPlan, ModelSpec]:
    """The gated planner sizes plain networks too, so that the two can be compared on one patch."""
    choose = Chooser(PAPER_CHOICES if preset else {}, overrides)
    architecture_name = str(choose("architecture", "plain", "nnU-Net's default"))
    dataset = describe_dataset(metadata)
    # nnU-Net's SimpleITK writer stores labels in 8 bits.
    reader = "SimpleITKIOWithReorient" if len(dataset["nnattn"]["label_ids"]) < 255 else "NibabelIOWithReorient"
    planner, plans = run_planner(
        PLANNERS[architecture_name],
        dataset | {"overwrite_image_reader_writer": reader},
        load_fingerprint(metadata, cache),
        overrides.get("spacing"),
        overrides.get("memory_gb"),
        budget.memory_gb,
    )
    choose("spacing", planner.determine_fullres_target_spacing(), "nnU-Net's target spacing")
    default_name = "3d_fullres" if "3d_fullres" in plans["configurations"] else "2d"
    name = str(choose("configuration", default_name, "nnU-Net's default for these scans"))
    if name not in plans["configurations"]:
        remedy = f"choose from {', '.join(plans['configurations'])}"
        raise InputError(f"--set configuration={name}", "is not planned by nnU-Net for scans of this size", remedy)

    nnunet_model = ModelSpec(plans, dataset, name, ())
    axes = plans["transpose_forward"][-len(nnunet_model.configuration.patch_size) :]
    choose_size(choose, nnunet_model, budget, architecture_name == "paper", compute_patch_proportions(metadata, axes))
    choose("mirror_axes", *choose_mirror_axes(metadata.sided_axes, axes))
    choose("remove_fragments", True, "nnU-Net's post-processing, where it improves the held-out Dice")
    plan = _finalize_plan(choose, model, budget, PAPER_GATES if architecture_name == "paper" else 1)

    stages = {
        stage.configuration_name: _build_configuration(stage, plan, nnunet_model, planner)
        for stage in nnunet_model.stages
    }
    return plan, ModelSpec({**plans, "configurations": stages}, dataset, name, tuple(plan.mirror_axes))


def plan_unet_from_pretrained(
    source: ModelSpec,
    metadata: DatasetMetadata,
    budget: Budget,
    overrides: Mapping[str, Any],
    model: str,
    new_task: bool = False,
) -> tuple[UNetPlan, ModelSpec]:
    """Plan to continue `source`, adding gates if it has none. A `new_task` uses the full learning rate."""
    configuration = source.configuration
    network, name = configuration.network_arch_init_kwargs, configuration.network_arch_class_name
    encoder_name = "resenc" if "n_blocks_per_stage" in network else "plain"
    inherited = {
        "configuration": source.configuration_name,
        "architecture": "paper" if name == PAPER_CLASS_NAME else encoder_name,
        "spacing": configuration.spacing,
        "patch_size": configuration.patch_size,
        "strides": network["strides"],
        "kernels": network["kernel_sizes"],
        "channels": network["features_per_stage"],
        "widened": False,
        **get_gate_options(source.architecture),
    }
    if conflicts := [
        key for key in inherited if key in overrides and overrides[key] != np.array(inherited[key]).tolist()
    ]:
        raise InputError(f"The setting {conflicts[0]}", "differs from that of the --init model", "leave it out")
    choose = Chooser(inherited, overrides, "from --init")
    for key, value in inherited.items():
        choose(key, value, "")
    mirror_axes = choose("mirror_axes", *_inherit_mirror_axes(source, metadata, is_trained=overrides.get("steps") != 0))
    choose("batch_size", configuration.batch_size if budget.gpu else 2, "that of --init on a GPU, else 2")
    choose("remove_fragments", overrides.get("steps") != 0, "chosen on held-out cases; with 0 steps, that of --init")
    plan = _finalize_plan(choose, model, budget, 1, learning_rate_factor=1 if new_task else 0.1)

    stages = {}
    for stage in source.stages:
        entry = stages[stage.configuration_name] = stage.configuration.configuration | {"batch_size": plan.batch_size}
        if plan.gates and not inherited.get("gates"):
            entry["architecture"] = _add_planned_gates(entry["architecture"], plan)
    label_metadata = describe_dataset(metadata)["nnattn"] | {"label_ids": None} | source.dataset.get("nnattn", {})
    return plan, replace(
        source,
        plans={**source.plans, "configurations": stages},
        dataset=source.dataset | {"nnattn": label_metadata},
        mirror_axes=tuple(mirror_axes.tolist()),
        trainer="nnUNetTrainer",
    )


def _inherit_mirror_axes(source: ModelSpec, metadata: DatasetMetadata, is_trained: bool) -> tuple[list[int], str]:
    """Return the source's axes that are safe for this data. With no steps, the run predicts as its source does."""
    axes = find_orientation(source, metadata)[0][-len(source.configuration.patch_size) :]
    safe_indices, reason = choose_mirror_axes(metadata.sided_axes, axes)
    if not is_trained or set(source.mirror_axes) <= set(safe_indices):
        return list(source.mirror_axes), "from --init"
    return [index for index in source.mirror_axes if index in safe_indices], f"from --init, but {reason}"


def find_orientation(model: ModelSpec, metadata: DatasetMetadata) -> tuple[list[int], list[int]]:
    """Return the standard axes in the order in which `model` reads most scans, and the axes that it flips."""
    probe, orientation_counts = np.zeros((1, 2, 3, 4)), Counter[tuple[tuple[int, ...], tuple[int, ...]]]()
    for case in metadata.cases:
        standard = case.grid.to_standard_array(probe)[0]
        reader_array = model.to_reader_axes(probe, case.grid)[0].transpose(model.plans_manager.transpose_forward)
        axes = tuple(map(standard.shape.index, reader_array.shape))
        reversed_axes = tuple(axis for axis, step in zip(axes, reader_array.strides) if step != standard.strides[axis])
        orientation_counts[axes, reversed_axes] += 1
    axes, flipped = orientation_counts.most_common(1)[0][0]
    return list(axes), sorted(flipped)


def describe_dataset(metadata: DatasetMetadata) -> dict[str, Any]:
    """nnU-Net's dataset.json. It names no file of the user's."""
    description, first = describe_labels(metadata.dataset.rule), metadata.cases[0].source.images[0].name.lower()
    description["nnattn"]["numbered_ids"] = metadata.numbered_ids
    return {
        "channel_names": {str(number): name for number, name in enumerate(metadata.dataset.channels)},
        "numTraining": len(metadata.cases),
        "file_ending": next((ending for ending in (".nrrd", ".mha", ".nii") if first.endswith(ending)), ".nii.gz"),
        **description,
    }


def _finalize_plan(
    choose: Chooser, model: str, budget: Budget, gates: int, learning_rate_factor: float = 1
) -> UNetPlan:
    choose("gates", *((gates, "on each gated skip") if model == "attention-unet" else (0, "none in a plain U-Net")))
    choose("gate_normalisation", "sigmoid", "the paper's for segmentation")
    choose("gate_finest", False, "the paper leaves the full-resolution skip ungated")
    choose("widened", False, "if set, a plain U-Net gets the parameters of the gated one")
    steps = choose("steps", NNUNET_STEP_COUNT, "nnU-Net's 1,000 epochs of 250 steps")
    is_long_run = budget.scale >= 16 if budget.seconds is not None else steps >= MIN_SGD_STEPS
    name = choose(
        "optimizer", *(("sgd", "nnU-Net's") if is_long_run else ("muon", "learns in fewer steps than nnU-Net's SGD"))
    )
    rate = {"sgd": 1e-2, "muon": 8e-3}.get(str(name), 1e-3)
    choose(
        "learning_rate",
        rate * learning_rate_factor,
        f"the default for {name}" + ", less for --init" * (learning_rate_factor < 1),
    )
    choose("weight_decay", 0.05 if name in ("muon", "adamw") else 3e-5, f"the default for {name}")
    choose("gradient_clip", 12.0, "nnU-Net's limit of the gradient's norm")
    plan = UNetPlan(model, **choose.values, reasons=choose.reasons)
    plan.require_consistent()
    return plan


def _add_planned_gates(architecture: Mapping[str, Any], plan: UNetPlan, gates: int | None = None) -> dict[str, Any]:
    return add_gates(
        architecture,
        gates=gates or plan.gates,
        gate_normalisation=plan.gate_normalisation,
        gate_finest=plan.gate_finest,
    )


def _build_configuration(stage: ModelSpec, plan: UNetPlan, final: ModelSpec, planner: Any) -> dict[str, Any]:
    """Return a stage's entry in nnU-Net's plans. A cascade's first stage is resized only if `final` was."""
    entry, base = dict(stage.configuration.configuration), final.configuration
    planned = base.patch_size, base.pool_op_kernel_sizes, base.network_arch_init_kwargs["features_per_stage"]
    architecture = entry["architecture"]
    if stage is final or (plan.patch_size, plan.strides, plan.channels) != planned:
        stages, depth = len(plan.strides), "n_blocks_per_stage" if "resenc" in plan.architecture else "n_conv_per_stage"
        entry |= {"patch_size": plan.patch_size, "batch_size": plan.batch_size}
        architecture = update_architecture(
            architecture,
            None,
            n_stages=stages,
            features_per_stage=plan.channels,
            strides=plan.strides,
            kernel_sizes=plan.kernels,
            n_conv_per_stage_decoder=list(planner.UNet_blocks_per_stage_decoder[: stages - 1]),
            **{depth: list(planner.UNet_blocks_per_stage_encoder[:stages])},
        )
    is_paper = plan.architecture == "paper"
    ungated = {name: plain for plain, name in GATED_CLASS_NAMES.items()}[architecture["network_class_name"]]
    architecture = update_architecture(architecture, PAPER_CLASS_NAME if is_paper else ungated)
    if plan.gates:
        architecture = _add_planned_gates(architecture, plan)
    elif plan.widened:
        sizes = stage.channel_count, stage.label_manager.num_segmentation_heads
        parameters = count_parameters(_add_planned_gates(architecture, plan, PAPER_GATES if is_paper else 1), *sizes)
        architecture = widen_architecture(architecture, parameters, *sizes)
    return entry | {"architecture": architecture}
