"""The description of an nnU-Net model, and the conversion between scans and its arrays."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.normalization import default_normalization_schemes as schemes
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from nnattn_core.data.device_preprocessing import can_preprocess_on, normalise_on_device, to_host_array
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.preprocessing import compute_nonzero_bounds, compute_outside_mask, normalise_scan
from nnattn_core.data.ranges import Ranges
from nnattn_core.device import CPU
from nnattn_core.geometry import Grid
from nnattn_core.ops.layers import replace_with_fast_layers, to_channels_last
from nnattn_core.plugins import load_recorded_plugin
from nnunet_ag.architectures import NETWORK_RECORD_KEY, build_network, require_recorded_class_name
from nnunet_ag.pipeline.nnunet_internals import build_trainer_network, find_trainer_class, import_trainer_class
from nnunet_ag.pipeline.resampling import FastConfiguration

TRAINER_RECORD_KEY = "nnattn_trainer"  # in the plans
# Whether each of nnU-Net's 3D readers reorients to RAS.
READERS = {"SimpleITKIO": False, "NibabelIO": False, "SimpleITKIOWithReorient": True, "NibabelIOWithReorient": True}


def describe_labels(rule: ObjectRule) -> dict[str, Any]:
    """Return the label entries of dataset.json. nnU-Net needs consecutive labels, so `nnattn` holds the originals."""
    label_rule = to_label_map_rule(rule)
    ids = [0, *sorted({value for n in label_rule.classes for value in (n, *label_rule.get_mask_values(n))})]
    # Later regions overwrite earlier ones, so the inner regions come last.
    order = sorted(label_rule.classes, key=lambda n: -len(label_rule.get_mask_values(n)))
    labels: dict[str, Any] = {"background": 0}
    for class_id in order:
        name, values = (
            label_rule.classes[class_id],
            [ids.index(value) for value in label_rule.get_mask_values(class_id)],
        )
        labels[f"{name} {class_id}" if name in (*labels, "ignore") else name] = values if len(values) > 1 else values[0]
    description: dict[str, Any] = {"labels": labels, "nnattn": {"objects": asdict(rule), "label_ids": ids}}
    if any(isinstance(values, list) for values in labels.values()):
        description["regions_class_order"] = [ids.index(class_id) for class_id in order]
    if rule.ignore is not None:
        labels["ignore"] = len(ids)
    return description


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """nnU-Net's plans.json and dataset.json, and what its checkpoints add to them."""

    plans: dict[str, Any]
    dataset: dict[str, Any]
    configuration_name: str
    mirror_axes: tuple[int, ...]
    trainer: str = "nnUNetTrainer"

    @cached_property
    def plans_manager(self) -> Any:
        return PlansManager(self.plans)

    @cached_property
    def configuration(self) -> Any:
        entries = self.plans_manager.get_configuration(self.configuration_name).configuration
        return FastConfiguration({key: value for key, value in entries.items() if key != "inherits_from"})

    @cached_property
    def label_manager(self) -> Any:
        return self.plans_manager.get_label_manager(self.dataset)

    @property
    def channel_count(self) -> int:
        return len(self.configuration.normalization_schemes)

    @property
    def network_input_count(self) -> int:
        """`channel_count`, plus the one-hot labels of a cascade's previous stage."""
        return determine_num_input_channels(self.plans_manager, self.configuration, self.dataset)

    @property
    def architecture(self) -> dict[str, Any]:
        return self.configuration.configuration["architecture"]

    @property
    def label_ids(self) -> dict[int, int]:
        """The data set's label value for each of the network's labels."""
        stored_ids = self.dataset.get("nnattn", {}).get("label_ids")
        label_values = [*self.label_manager.all_labels, *self.dataset.get("regions_class_order", [])]
        return dict(enumerate(stored_ids)) if stored_ids else {int(value): int(value) for value in label_values}

    @property
    def probability_labels(self) -> list[int]:
        """The data set's label value for each output channel. A region has the value that it is written as."""
        manager = self.label_manager
        labels = manager.regions_class_order if manager.has_regions else manager.all_labels
        return [self.label_ids[label] for label in labels]

    def complete_ranges(self, stored: Ranges | None) -> Ranges:
        """Return the `stored` ranges of a run. Those that it lacks are estimated from the plans."""
        estimated = Ranges.from_nnunet(
            self.plans["original_median_spacing_after_transp"],
            list(self.plans_manager.foreground_intensity_properties_per_channel.values()),
            self.plans.get("original_median_shape_after_transp"),
            any(self.configuration.use_mask_for_norm),
        )
        return stored.model_copy(update={"extents": stored.extents or estimated.extents}) if stored else estimated

    @property
    def stages(self) -> list["ModelSpec"]:
        """The models of a cascade, coarse first, or just this one."""
        previous = self.configuration.previous_stage_name
        return [*(replace(self, configuration_name=previous).stages if previous else []), self]

    def load_trainer_type(self) -> Any:
        """Return the user's trainer of the plans, or else `nnUNetTrainer`."""
        base_type, record = import_trainer_class(), self.plans.get(TRAINER_RECORD_KEY)
        return base_type if record is None else load_recorded_plugin("unet_trainer", record)

    def build_network(self, deep_supervision: bool = False) -> nn.Module:
        configuration = self.configuration
        counts = self.network_input_count, self.label_manager.num_segmentation_heads
        if self.trainer == "nnUNetTrainer":  # as that class does; importing it takes seconds
            network = build_network(self.architecture, *counts, deep_supervision=deep_supervision)
        else:
            if NETWORK_RECORD_KEY in self.architecture:  # the trainer imports the name in the plans
                require_recorded_class_name(self.architecture)
            trainer_type = (
                self.load_trainer_type() if TRAINER_RECORD_KEY in self.plans else find_trainer_class(self.trainer)
            )
            network = build_trainer_network(trainer_type, self.plans_manager, configuration, *counts, deep_supervision)
        return to_channels_last(replace_with_fast_layers(network))

    def to_reader_axes(self, array: np.ndarray, grid: Grid) -> np.ndarray:
        """Return `array` (C, i, j, k) in the axis order and direction of the model's image reader."""
        return grid.to_standard_array(array)[..., ::-1, ::-1] if self._reorients else array.transpose(0, 3, 2, 1)

    def to_file_axes(self, array: np.ndarray, grid: Grid) -> np.ndarray:
        return grid.to_file_array(array[..., ::-1, ::-1]) if self._reorients else array.transpose(0, 3, 2, 1)

    @property
    def _reorients(self) -> bool:
        return READERS[self.plans["image_reader_writer"]]

    def get_reader_spacing(self, grid: Grid) -> np.ndarray:
        return (grid.standard_spacing if self._reorients else grid.spacing[::-1]).astype(np.float32).astype(float)

    def compute_target_spacing(self, grid: Grid) -> list[float]:
        """Return the spacing along the reader's axes. A 2D model keeps the scan's slice spacing."""
        transposed = self.get_reader_spacing(grid)[self.plans_manager.transpose_forward]
        transposed[-len(self.configuration.spacing) :] = self.configuration.spacing
        return transposed[self.plans_manager.transpose_backward].tolist()

    def preprocess_scan(
        self, scan: np.ndarray, labels: np.ndarray | None, grid: Grid, device: torch.device = CPU
    ) -> tuple[np.ndarray, np.ndarray | None, dict[str, Any]]:
        """nnU-Net's cropping, normalisation and resampling of a scan (C, i, j, k) and its `labels` (i, j, k).

        The labels come back as (1, D, H, W), with -1 outside the scan's non-zero region. A GPU `device` normalises and
        resamples the scan, if it has the memory.
        """
        configuration, order = self.configuration, self.plans_manager.transpose_forward
        axes = (0, *(axis + 1 for axis in order))
        volume = self.to_reader_axes(scan, grid).transpose(axes)
        bounds = compute_nonzero_bounds(volume)
        crop_slices = (slice(None), *(slice(*bound) for bound in bounds))
        cropped, mask = volume[crop_slices], None
        if labels is not None or any(configuration.use_mask_for_norm):
            mask = np.zeros((1, *cropped.shape[1:]), np.min_scalar_type(-2 - max(self.label_ids)))
            if labels is not None:
                mask[:] = self.to_reader_axes(labels[None], grid).transpose(axes)[crop_slices]
            mask[compute_outside_mask(cropped)[None] & (mask == 0)] = -1
        foreground = self.plans_manager.foreground_intensity_properties_per_channel
        channel_schemes = [
            getattr(schemes, name)(configuration.use_mask_for_norm[channel], foreground[str(channel)])
            for channel, name in enumerate(configuration.normalization_schemes)
        ]

        spacings = self.get_reader_spacing(grid)[order], np.array(self.compute_target_spacing(grid))[order]
        shape = compute_new_shape(cropped.shape[1:], *spacings).clip(min=1).tolist()
        properties = {
            "shape_before_cropping": volume.shape[1:],
            "bbox_used_for_cropping": bounds,
            "shape_after_cropping_and_before_resampling": cropped.shape[1:],
            "shape": shape,
        }
        is_on_device = configuration.can_resample_tensors and can_preprocess_on(device, cropped.shape, shape)
        arguments = cropped, channel_schemes, None if mask is None else mask[0]
        normalised = normalise_on_device(*arguments, device) if is_on_device else normalise_scan(*arguments)
        image = to_host_array(configuration.resampling_fn_data(normalised, shape, *spacings))
        return image, None if labels is None else configuration.resampling_fn_seg(mask, shape, *spacings), properties
