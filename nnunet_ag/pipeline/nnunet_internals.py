"""All use of nnU-Net beyond its public interface: private names, skipped constructors and temporary patches.

nnU-Net is imported inside the functions, since importing its trainer takes seconds and prediction does not need it.
"""

import copy
import inspect
import io
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from nnattn_core.errors import InputError
from nnattn_core.files import read_json, write_json

TRAINER_MODULE = "nnunetv2.training.nnUNetTrainer.nnUNetTrainer"
LOADER_MODULE = "nnunetv2.run.load_pretrained_weights"
DATASET_NAME, PLANS_NAME = "Dataset001_nnattn", "nnattnPlans"
FOREGROUND_FRACTION = 0.33  # set by nnUNetTrainer's constructor
# The methods of a user's trainer that nnattn's training calls.
TRAINER_HOOKS = NETWORK_HOOK, LOSS_HOOK, TRANSFORMS_HOOK = (
    "build_network_architecture",
    "_build_loss",
    "get_training_transforms",
)


def import_trainer_class() -> Any:
    """Return `nnUNetTrainer`. Its logger module would switch the user's matplotlib backend on import."""
    with patch("matplotlib.use"):
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    return nnUNetTrainer


def list_trainer_overrides(trainer_type: type) -> set[str]:
    """Return the methods of `nnUNetTrainer` that `trainer_type` overrides, beyond those of the gated trainer."""
    base_type = import_trainer_class()
    parents = (
        parent for parent in trainer_type.__mro__ if parent.__module__ not in (TRAINER_MODULE, "nnunet_ag.trainer")
    )
    names = {name for parent in parents if parent is not object for name in vars(parent)}
    return {name for name in names if callable(getattr(base_type, name, None))}


def _create_uninitialised(nnunet_class: Any, **attributes: Any) -> Any:
    """Skip the constructor, which needs nnU-Net's directories. `attributes` are those that the called methods read."""
    instance = object.__new__(nnunet_class)
    vars(instance).update(attributes)
    return instance


def plan_preprocessing(fingerprint: dict[str, Any], channel_names: Sequence[str]) -> tuple[np.ndarray, list[bool]]:
    """Return nnU-Net's target spacing, and whether each channel is normalised within its non-zero mask."""
    from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner as module

    planner = _create_uninitialised(
        module.ExperimentPlanner,
        dataset_json={"channel_names": dict(enumerate(channel_names))},
        dataset_fingerprint=fingerprint,
        anisotropy_threshold=module.ANISO_THRESHOLD,
        overwrite_target_spacing=None,
    )
    use_masks = planner.determine_normalization_scheme_and_whether_mask_is_used_for_norm()[1]
    return planner.determine_fullres_target_spacing(), use_masks


def run_planner(
    planner_class: type,
    dataset_json: dict[str, Any],
    fingerprint: dict[str, Any],
    spacing: list[float] | None,
    memory_gb: float | None,
    max_memory_gb: float,
) -> tuple[Any, dict[str, Any]]:
    """Return the planner and its plans. `memory_gb` defaults to the planner's target, capped at `max_memory_gb`."""
    from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner as module

    with TemporaryDirectory() as root, redirect_stdout(io.StringIO()):
        raw, preprocessed = Path(root, "raw"), Path(root, "preprocessed")
        unread_cases = {"dataset": {"case": {"images": ["unread"], "label": "unread"}}}
        write_json(raw / DATASET_NAME / "dataset.json", dataset_json | unread_cases)
        write_json(preprocessed / DATASET_NAME / "dataset_fingerprint.json", fingerprint)
        with patch.multiple(module, nnUNet_raw=str(raw), nnUNet_preprocessed=str(preprocessed)):
            planner = planner_class(DATASET_NAME, plans_name=PLANS_NAME, overwrite_target_spacing=spacing)
            planner.UNet_vram_target_GB = memory_gb or min(planner.UNet_vram_target_GB, max_memory_gb)
            # A single-slice axis goes first, since nnU-Net plans in 2D only if the first axis has one voxel.
            shape = np.median(planner.dataset_fingerprint["shapes_after_crop"], 0)
            axes = sorted(map(int, planner.determine_transpose()[0]), key=lambda axis: shape[axis] > 1)
            with patch.object(planner, "determine_transpose", return_value=(axes, np.argsort(axes).tolist())):
                planner.plan_experiment()
        return planner, read_json(preprocessed / DATASET_NAME / f"{PLANS_NAME}.json")


def sample_foreground_locations(mask: np.ndarray, labels: list[Any]) -> dict[Any, np.ndarray]:
    """Return the voxel indices on which nnU-Net's loader centres patches, for each label or region."""
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    return DefaultPreprocessor._sample_foreground_locations(mask, labels)


def build_blur_kernel(sigma: float) -> list[float]:
    from batchgeneratorsv2.transforms.noise import gaussian_blur

    return gaussian_blur._build_kernel(sigma, truncate=6).tolist()


class TrainerDefaults(NamedTuple):
    """What `nnUNetTrainer` derives from a configuration. `batch_size` and `foreground_fraction` are this rank's."""

    batch_size: int
    foreground_fraction: float
    loss: Any
    deep_supervision_scales: list[list[float]] | None
    rotation_range: tuple[float, float]
    is_augmented_by_slice: bool
    region_size: np.ndarray


def derive_trainer_defaults(model: Any, deep_supervision: bool, is_distributed: bool) -> TrainerDefaults:
    """`model` is a `ModelSpec`. If `is_distributed`, the default process group must be initialised."""
    trainer = _create_uninitialised(
        model.load_trainer_type(),
        device=torch.device("cpu"),
        plans_manager=model.plans_manager,
        dataset_json=model.dataset,
        configuration_manager=model.configuration,
        label_manager=model.label_manager,
        enable_deep_supervision=deep_supervision,
        is_ddp=is_distributed,
        oversample_foreground_percent=FOREGROUND_FRACTION,
        _do_i_compile=lambda: False,
        print_to_log_file=lambda *_: None,
    )
    with redirect_stdout(io.StringIO()):
        trainer._set_batch_size_and_oversample()
    return TrainerDefaults(
        trainer.batch_size,
        trainer.oversample_foreground_percent,
        trainer._build_loss(),
        trainer._get_deep_supervision_scales(),
        *import_trainer_class().configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)[:3],
    )


def find_trainer_class(name: str) -> Any:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    import_trainer_class()  # before the search imports it unpatched
    try:
        return recursive_find_trainer_class_by_name(name)
    except (RuntimeError, AssertionError, TypeError) as error:
        remedy = "set nnUNet_extTrainer to the directory with its code, since it may build a custom network"
        raise InputError(f"The trainer {name}", "is not installed", remedy) from error


def build_trainer_network(
    trainer_type: Any,
    plans_manager: Any,
    configuration: Any,
    input_count: int,
    output_count: int,
    deep_supervision: bool,
) -> nn.Module:
    """Call the trainer's `build_network_architecture`, with either signature that nnU-Net accepts."""
    build = trainer_type.build_network_architecture
    configuration = type(configuration)(copy.deepcopy(configuration.configuration))  # trainers edit it in place
    if "plans_manager" in inspect.signature(build).parameters:
        plans = [plans_manager, configuration]
    else:
        plans = [
            configuration.network_arch_class_name,
            configuration.network_arch_init_kwargs,
            configuration.network_arch_init_kwargs_req_import,
        ]
    return build(*plans, input_count, output_count, enable_deep_supervision=deep_supervision)


def find_calling_trainer(method_name: str) -> Any:
    """Return the `nnUNetTrainer` whose method `method_name` is on the call stack, or None."""
    if module := sys.modules.get(TRAINER_MODULE):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            caller = frame.f_locals.get("self") if frame.f_code.co_name == method_name else None
            if isinstance(caller, module.nnUNetTrainer):
                return caller
    return None


def find_pretrained_checkpoint() -> tuple[dict[str, Any], Any] | None:
    """While `-pretrained_weights` is being loaded, return the loader's checkpoint and its caller's trainer, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (LOADER_MODULE, "load_pretrained_weights"):
            return frame.f_locals["saved_model"], frame.f_back and frame.f_back.f_locals.get("nnunet_trainer")
    return None


def is_compiling(trainer: Any) -> bool:
    return trainer._do_i_compile()


@contextmanager
def rename_trainer_class(trainer: Any, name: str) -> Iterator[None]:
    """Set the class name that `save_checkpoint` stores. A temporary subclass keeps every mixin's overrides."""
    trainer_class = type(trainer)
    trainer.__class__ = type(name, (trainer_class,), {})
    try:
        yield
    finally:
        trainer.__class__ = trainer_class
