"""Plan for a new data set around a pretrained network."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme

from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError
from nnattn_core.training.transfer import NameMapping
from nnattn_planners.fingerprint import load_fingerprint
from nnattn_planners.segmentation import describe_dataset, find_orientation
from nndet_detr.pipeline.detector import Detector, Encoder
from nnunet_ag.architectures import GATE_OPTIONS, PAPER_CLASS_NAME
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.nnunet_internals import plan_preprocessing

DetectorPlanFunction = Callable[[Mapping[str, Any]], Detector]
BACKBONE_KEYS = ("backbone", "strides", "kernels", "channels")
TRANSFORMER_KEYS = ("first_level", "width", "heads", "feed_forward", "encoder_layers", "decoder_layers")
SHAPE_OPTIONS = ("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage")
STANDARD_LAYERS = {
    "conv_op": "Conv3d",
    "conv_bias": True,
    "norm_op": "InstanceNorm3d",
    "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    "nonlin": "LeakyReLU",
    "nonlin_kwargs": {"inplace": True},
}


def _is_spacing_close(trained: Any, planned: Any) -> bool:
    """Return whether the spacings are within a factor of 2. The trained one is then kept, for its feature scales."""
    return bool(np.abs(np.log2(np.divide(trained, planned))).max() <= 1)


def adapt_unet_to_dataset(
    source: ModelSpec, metadata: DatasetMetadata, overrides: Mapping[str, Any], cache: Path
) -> ModelSpec:
    """The source's network with this data set's labels and normalisation."""
    fingerprint, trained = load_fingerprint(metadata, cache), source.configuration.spacing
    target_spacing, use_masks = plan_preprocessing(fingerprint, metadata.dataset.channels)
    axes = find_orientation(source, metadata)[0][-len(trained) :]
    spacing = overrides.get(
        "spacing", trained if _is_spacing_close(trained, target_spacing[axes]) else target_spacing[axes].tolist()
    )[-len(trained) :]
    stages = {
        stage.configuration_name: {
            **stage.configuration.configuration,
            "spacing": (np.divide(stage.configuration.spacing, trained) * spacing).tolist(),
            "normalization_schemes": [get_normalization_scheme(name).__name__ for name in metadata.dataset.channels],
            "use_mask_for_norm": use_masks,
        }
        for stage in source.stages
    }
    foreground = fingerprint["foreground_intensity_properties_per_channel"]
    plans = {**source.plans, "configurations": stages, "foreground_intensity_properties_per_channel": foreground}
    return replace(source, plans=plans, dataset=describe_dataset(metadata))


def _plan_with_inherited(
    plan: DetectorPlanFunction, inherited: dict[str, Any], spacing: list[float], overrides: Mapping[str, Any]
) -> Detector:
    if conflicts := [key for key in inherited if overrides.get(key, inherited[key]) != inherited[key]]:
        raise InputError(f"The setting {conflicts[0]}", "differs from that of the --init model", "leave it out")
    detector = plan({**inherited, **overrides})
    if "spacing" not in overrides and _is_spacing_close(spacing, detector.plan.spacing):
        inherited = inherited | {"spacing": spacing}
        detector = plan({**inherited, **overrides})
    reasons = detector.plan.reasons | dict.fromkeys(inherited, "from --init")
    return replace(detector, plan=replace(detector.plan, reasons=reasons))


def plan_from_detector(plan: DetectorPlanFunction, source: Detector, overrides: Mapping[str, Any]) -> Detector:
    """`plan` returns a detector for the new data set, given overrides."""
    inherited = {name: getattr(source.plan, name) for name in (*BACKBONE_KEYS, *TRANSFORMER_KEYS)}
    if source.plan.mask_channels:
        inherited["mask_kernel"] = source.plan.mask_kernel
    detector = _plan_with_inherited(plan, inherited, source.plan.spacing, overrides)
    # Learned queries are weights, so their count must not shrink.
    if source.plan.model != "nndetr" and "queries" not in overrides and detector.plan.queries < source.plan.queries:
        detector = _plan_with_inherited(
            plan, inherited | {"queries": source.plan.queries}, source.plan.spacing, overrides
        )
    channels = NameMapping(source.channel_names, detector.channel_names)
    classes = NameMapping(*(list(item.rule.classes.values()) for item in (source, detector)))
    # CT is clipped to the foreground's intensity range, which depends on the classes.
    is_same_task = classes.has_equal_names and channels.has_equal_normalisation
    return replace(detector, encoder=source.encoder, channels=source.channels if is_same_task else detector.channels)


def require_standard_encoder(source: ModelSpec, path: Path) -> None:
    layers = {
        key: value.rpartition(".")[2] if isinstance(value, str) else value
        for key, value in source.architecture["arch_kwargs"].items()
        if value is not None and key not in (*SHAPE_OPTIONS, *GATE_OPTIONS, "n_conv_per_stage_decoder")
    }
    if layers != STANDARD_LAYERS or source.architecture["network_class_name"] == PAPER_CLASS_NAME:
        remedy = "give --init a 3D U-Net with the layers of nnU-Net's own planners, plain or ResEnc"
        raise InputError(path, "has an encoder that a detector cannot take", remedy)


def plan_from_encoder(
    plan: DetectorPlanFunction, source: ModelSpec, metadata: DatasetMetadata, overrides: Mapping[str, Any]
) -> Detector:
    """Drop the stages whose feature maps would be under two voxels long for the detector's patch."""
    options, (axes, flipped) = source.configuration.network_arch_init_kwargs, find_orientation(source, metadata)
    residual, standard = "n_blocks_per_stage" in options, np.argsort(axes)
    strides, kernels = (np.array(options[key])[:, standard].tolist() for key in ("strides", "kernel_sizes"))
    spacing = np.array(source.configuration.spacing)[standard].tolist()

    def plan_with_stages(count: int) -> Detector:
        inherited = {"strides": strides, "kernels": kernels, "channels": list(options["features_per_stage"])}
        return _plan_with_inherited(
            plan, {"backbone": "plain"} | {k: v[:count] for k, v in inherited.items()}, spacing, overrides
        )

    detector = plan_with_stages(stages := min(len(strides), len(overrides.get("strides", strides))))
    max_stage_count = max(2, int((2 * np.cumprod(strides, 0) <= detector.plan.patch_size).all(1).sum()))
    if max_stage_count < stages and "strides" not in overrides:
        detector = plan_with_stages(stages := max_stage_count)
    depths = np.broadcast_to(options["n_blocks_per_stage" if residual else "n_conv_per_stage"], len(strides))
    return replace(detector, encoder=Encoder(residual, depths[:stages].tolist(), axes, flipped))
