"""The trainer that `nnUNetv2_train -tr` finds."""

import copy
import pydoc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnattn_core.data.mirroring import find_sided_names, limit_sided_rotation
from nnattn_core.device import create_autocast
from nnattn_core.ops.layers import to_channels_last
from nnattn_core.process_state import configure_malloc
from nnunet_ag.architectures import (
    add_gates,
    read_architecture,
    read_configuration,
    require_supported_nnunet,
)
from nnunet_ag.pipeline.nnunet_internals import is_compiling, rename_trainer_class

SCHEDULE_KEYS = ("num_epochs", "num_iterations_per_epoch", "num_val_iterations_per_epoch")


def _run_with_autocast(forward: Callable[..., Any], images: torch.Tensor) -> Any:
    """The outputs are float32 again, since Dice sums more voxels than 16 bits can count."""
    with create_autocast(images.device):
        outputs = forward(images)
    return [output.float() for output in outputs] if isinstance(outputs, list) else outputs.float()


class nnUNetTrainerAttentionGated(nnUNetTrainer):
    """nnU-Net's training, with gates added to the network of any existing plans.

    A configuration may hold `attention_gates`, with the gates' options, and any of `SCHEDULE_KEYS`.
    """

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net's own signature)
    ) -> None:
        require_supported_nnunet()
        plans = copy.deepcopy(plans)
        overrides = read_configuration(plans, configuration)
        # These plans are saved in the model directory, and nnU-Net's predictor builds the gated network from them.
        architecture = read_architecture(plans, configuration)
        pydoc.locate(
            architecture["network_class_name"]
        )  # as nnU-Net will; it may be a user's subclass of AttentionUNet
        architecture = add_gates(architecture, **overrides.get("attention_gates", {}))
        plans["configurations"][configuration]["architecture"] = architecture
        super().__init__(plans, configuration, fold, dataset_json, device)
        for key in overrides.keys() & SCHEDULE_KEYS:
            setattr(self, key, int(overrides[key]))

    def initialize(self) -> None:
        super().initialize()
        if self.device.type in ("cpu", "cuda") and not is_compiling(self):  # compiled code chooses its own layout
            to_channels_last(self.network)
        if self.device.type == "cpu":  # on a GPU, nnU-Net itself mixes precision
            configure_malloc(of_any_size=True)
            self.network.forward = partial(_run_with_autocast, self.network.forward)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        """nnU-Net keeps each file's own axes, so none is mirrored if a class is named for the left or the right."""
        rotation, by_slice, region, axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if sided_names := find_sided_names(self.label_manager.label_dict):
            self.print_to_log_file(f"Mirroring is off, as the class name {sided_names[0]!r} states a side.")
            rotation, axes, self.inference_allowed_mirroring_axes = limit_sided_rotation(rotation), None, None
        return rotation, by_slice, region, axes

    def save_checkpoint(self, filename: str) -> None:
        """Store `nnUNetTrainer` as the trainer's name, so that prediction needs no registration."""
        is_base_network = type(self).build_network_architecture is nnUNetTrainer.build_network_architecture
        with rename_trainer_class(self, nnUNetTrainer.__name__ if is_base_network else type(self).__name__):
            super().save_checkpoint(filename)
