"""Translation of nnDetection's plan and config into a `Plan`. Triples are in the order of its transposed axes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.data.mirroring import find_sided_names
from nnattn_core.errors import InputError
from nnattn_core.plans import Budget, describe_plugins
from nndet_detr.planning.plan import CHOICES, STEPS_PER_EPOCH, Plan
from nndet_detr.planning.plugins import get_base_model
from nndet_detr.planning.presets import get_preset_choices
from nndet_detr.planning.rules import make_plan
from nndet_detr.planning.statistics import ObjectStatistics

# nnDetection's own plan, loader and augmentation decide these.
HOST_CHOICES = (
    *("spacing", "patch_size", "batch_size", "steps"),
    *("object_share", "mirror_axes", "warp_probability", "rotation_degrees", "scaling", "mask_joining"),
)
PLAN_KEY = "nnattn_mirror_axes"  # in the host's `architecture`; a model without it was trained with all three axes
PLUGINS_KEY = "nnattn_plugins"


def get_host_stages(architecture: Mapping[str, Any]) -> dict[str, Any]:
    strides = [[1, 1, 1], *architecture["strides"]]
    channels = architecture["start_channels"] * 2 ** np.arange(len(strides))
    return {
        "strides": [np.broadcast_to(stride, 3).tolist() for stride in strides],
        "kernels": [np.broadcast_to(kernel, 3).tolist() for kernel in architecture["conv_kernels"]],
        "channels": np.minimum(channels, architecture.get("max_channels", 320)).tolist(),
    }


def compute_object_statistics(host_plan: Mapping[str, Any]) -> ObjectStatistics:
    order = list(host_plan["transpose_forward"])
    spacing = np.array(host_plan["target_spacing"], float)[order]
    cases = host_plan["dataset_properties"]["instance_props_per_patient"]
    extents, boxes, classes = [], [], []
    for case in cases.values():
        case_spacing = np.array(case["original_spacing"], float)
        millimetres = box.from_nndetection(np.reshape(case["boxes"], (-1, 6))) * np.tile(case_spacing, 2)
        boxes.append(millimetres[:, order + [axis + 3 for axis in order]])
        extents.append((np.array(case["size_after_cropping"]) * case_spacing)[order])
        classes.append(np.array([int(case["instances"][key]) for key in sorted(case["instances"], key=int)], int))
    return ObjectStatistics(spacing, np.array(extents), boxes, classes, has_masks=True)


def _get_overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    allowed = [name for name in CHOICES if name not in HOST_CHOICES]
    for name in config.keys() - {"gpus", "mode", "preset", "detector", *allowed}:
        raise InputError(f"model_cfg.nnattn.{name}", "is not a setting", f"choose from preset, {', '.join(allowed)}")
    return {name: config[name] for name in allowed if config.get(name) is not None}


def store_plan(plan: Plan) -> dict[str, Any]:
    """Return the entries that the host's `architecture` gains."""
    return {"nnattn": plan.to_json(), **({PLUGINS_KEY: describe_plugins(plan)} if plan.plugins else {})}


def read_stored_plan(model: str, architecture: Mapping[str, Any]) -> Plan:
    stored = architecture.get(PLUGINS_KEY, {})
    plan = Plan.from_json(stored.get("base_model", model), architecture["nnattn"])
    return replace(plan, plugins=stored.get("plugins", {}))


def restore_plan(model: str, host_plan: Mapping[str, Any], config: Mapping[str, Any]) -> Plan:
    """Return the plan stored in a model's `host_plan`, with the overrides in `config`."""
    plan, overrides = read_stored_plan(model, host_plan["architecture"]), _get_overrides(config)
    changes = {name: value for name, value in overrides.items() if value != getattr(plan, name)}
    if changes.keys() & {"backbone", "loss"}:
        raise InputError(
            "model_cfg.nnattn", "changes the backbone or the loss of a resumed fold", "set another exp.tag"
        )
    return replace(plan, **changes, reasons={**plan.reasons, **dict.fromkeys(changes, "set on resuming")})


def translate_plan(model: str, host_plan: Mapping[str, Any], config: Mapping[str, Any]) -> Plan:
    """`config` is `model_cfg.nnattn`: `gpus`, `mode`, `preset`, `detector`, and any choice not in `HOST_CHOICES`."""
    if len(host_plan["patch_size"]) != 3:
        raise InputError("nnDetection's plan", "is not for 3D scans", "use a plan whose name ends in _3d")
    overrides, preset, statistics = _get_overrides(config), config.get("preset"), compute_object_statistics(host_plan)
    preset_values = get_preset_choices(preset, get_base_model(model))
    host_values = {
        "spacing": statistics.spacing,
        "patch_size": host_plan["patch_size"],
        "batch_size": host_plan["batch_size"],
    }
    if {**preset_values, **overrides}.get("backbone") == "plain" and "strides" not in overrides:
        host_values.update(get_host_stages(host_plan["architecture"]))
    budget = Budget(gpu=bool(config["gpus"]))
    plan = make_plan(statistics, budget, {**host_values, **overrides}, model, preset)
    plan.require_consistent()
    if "steps" in preset_values or budget.gpu:
        return plan
    return replace(plan, steps=STEPS_PER_EPOCH, reasons={**plan.reasons, "steps": "one epoch, since there is no GPU"})


def choose_host_mirror_axes(host_plan: Mapping[str, Any]) -> list[int]:
    """Return the transposed axes along which no class stays on one side, by its boxes or by its name.

    nnDetection's own configs mirror all three.
    """
    properties = host_plan["dataset_properties"]
    sided_axes = set(compute_object_statistics(host_plan).find_sided_axes())
    class_names = [str(name) for name in properties["class_dct"].values()]
    for standard_axis in range(3):
        if find_sided_names(class_names, standard_axis):
            # The host does not reorient scans. Both the standard axes and its arrays reverse ITK's order.
            for case in properties["instance_props_per_patient"].values():
                direction = np.reshape(case["itk_direction"], (3, 3))[::-1, ::-1]
                sided_axes.add(list(host_plan["transpose_forward"]).index(np.abs(direction[standard_axis]).argmax()))
    return [axis for axis in range(3) if axis not in sided_axes]
