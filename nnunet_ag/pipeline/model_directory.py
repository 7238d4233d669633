"""nnU-Net's model directory. Unlike nnU-Net's predictor, reading one executes no code from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor, nn

from nnattn_core.data.layouts import read_declared_rule
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json, write_json
from nnattn_core.io.checkpoints import read_tensors, write_tensors
from nnunet_ag.architectures import (
    GATED_CLASS_NAMES,
    NETWORK_RECORD_KEY,
    PAPER_CLASS_NAME,
    build_meta_network,
    get_gate_options,
    read_architecture,
    read_configuration,
    update_architecture,
)
from nnunet_ag.gates import GridGate
from nnunet_ag.pipeline.model import READERS, ModelSpec
from nnunet_ag.pipeline.postprocessing import PostprocessingRecord, RemovalStep, read_nnunet_postprocessing
from nnunet_ag.pipeline.tile_logits import choose_margin
from nnunet_ag.plugins import identify_network_plugin

INTENSITIES, OLD_INTENSITIES = (f"foreground_intensity_properties_{end}" for end in ("per_channel", "by_modality"))
SCREENING_FILE, POSTPROCESSING_FILE = "screening.json", "nnattn_postprocessing.json"
FINAL_CHECKPOINT = "checkpoint_final.pth"
ALLOWED_LAYERS = re.compile(
    r"torch\.nn\.(modules\.[a-z]+\.)?"
    r"((Conv|InstanceNorm|BatchNorm|Dropout)[123]d|Dropout|GroupNorm|ReLU|LeakyReLU|PReLU|ELU|GELU|SiLU|Mish)"
    r"|dynamic_network_architectures\.building_blocks\.residual\.(BasicBlockD|BottleneckD)"
)
ALLOWED_RESAMPLERS = ("resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack")
ALLOWED_NORMALISATIONS = (
    "ZScoreNormalization",
    "CTNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)


def get_trained_gate_options(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in the plans that nnU-Net stored in `checkpoint`. Its plans.json is only the last fold's."""
    arguments = checkpoint.get("init_args", {})
    if "plans" not in arguments:
        return {}
    return get_gate_options(read_architecture(arguments["plans"], arguments["configuration"]))


def resolve_plans(plans: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return `plans` in nnU-Net's current format, with the gates and the norm layers that `checkpoint` trained."""
    name = checkpoint["init_args"]["configuration"]
    architecture = identify_network_plugin(read_architecture(plans, name))
    planned_gates, trained_gates = get_gate_options(architecture), get_trained_gate_options(checkpoint)
    if planned_gates and trained_gates and planned_gates != trained_gates:
        architecture = update_architecture(architecture, **trained_gates)
    # nnUNetTrainerBN and its subclasses replace the planned norm, and do not record that in the plans.
    options = architecture["arch_kwargs"]
    has_batch_norm = any(key.endswith(".norm.running_mean") for key in checkpoint.get("network_weights", {}))
    is_tracking = (options.get("norm_op_kwargs") or {}).get("track_running_stats")
    if has_batch_norm and not is_tracking and "InstanceNorm" in str(options.get("norm_op")):
        norm = f"torch.nn.modules.batchnorm.BatchNorm{options['norm_op'][-2:]}"
        architecture = update_architecture(architecture, norm_op=norm, norm_op_kwargs={"eps": 1e-5, "affine": True})
    architectures = {name: architecture}
    if previous := read_configuration(plans, name).get("previous_stage"):
        architectures[previous] = identify_network_plugin(read_architecture(plans, previous))
    configurations = {
        key: entry | ({"architecture": architectures[key]} if key in architectures else {})
        for key, entry in plans["configurations"].items()
    }
    renamed = {INTENSITIES if key == OLD_INTENSITIES else key: value for key, value in plans.items()}
    return renamed | {"configurations": configurations}


def require_allowed_names(path: Path, model: ModelSpec) -> None:
    """Raise if the plans name a class or function outside the allowlists, since nnU-Net imports and calls it."""
    configuration = model.configuration.configuration
    layers = [model.architecture["arch_kwargs"][key] for key in model.architecture["_kw_requires_import"]]
    names_and_allowed: list[tuple[Any, Any]] = [
        (model.plans["image_reader_writer"], READERS),
        (model.plans.get("label_manager", "LabelManager"), ["LabelManager"]),
        (configuration["preprocessor_name"], ["DefaultPreprocessor"]),
        *((configuration[f"resampling_fn_{kind}"], ALLOWED_RESAMPLERS) for kind in ("data", "seg", "probabilities")),
        *((scheme, ALLOWED_NORMALISATIONS) for scheme in configuration["normalization_schemes"]),
    ]
    if NETWORK_RECORD_KEY not in model.architecture:  # a plug-in's class comes from the registry
        network_names = (*GATED_CLASS_NAMES, *GATED_CLASS_NAMES.values(), PAPER_CLASS_NAME)
        names_and_allowed.insert(0, (model.architecture["network_class_name"], network_names))
    unknown = [name for name, allowed in names_and_allowed if name not in allowed]
    if unknown := unknown + [layer for layer in layers if layer is not None and not ALLOWED_LAYERS.fullmatch(layer)]:
        remedy = "if you trust this model, run it with nnUNetv2_predict, or add its network class as a plug-in"
        raise InputError(path, f"names {format_truncated_list(unknown)}, which is not on nnattn's allowlist", remedy)


class ScreeningRecord(BaseModel):
    object_count: Annotated[int, Field(ge=0, le=10**8)]
    deficits: list[FiniteFloat]


@dataclass(frozen=True)
class ModelDirectory:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "plans.json").exists() and (self.path / "dataset.json").exists()

    def get_checkpoint_path(self, fold: str) -> Path:
        return self.path / f"fold_{fold}" / FINAL_CHECKPOINT

    def list_finished_folds(self) -> list[str]:
        return [path.parent.name.removeprefix("fold_") for path in sorted(self.path.glob(f"fold_*/{FINAL_CHECKPOINT}"))]

    def list_ensemble_folds(self) -> list[str]:
        """Return the finished folds. As in nnU-Net, fold `all` is used only if there is no other."""
        folds = self.list_finished_folds()
        if not folds:
            raise InputError(
                self.path, f"has no finished fold, that is, no fold_*/{FINAL_CHECKPOINT}", "continue its training"
            )
        return [fold for fold in folds if fold != "all"] or folds

    def get_stage_directory(self, model: ModelSpec, stage: ModelSpec) -> "ModelDirectory":
        """A cascade's stages are sibling directories whose names end with their configuration names."""
        name = self.path.resolve().name.removesuffix(model.configuration_name) + stage.configuration_name
        return (
            self
            if stage.configuration_name == model.configuration_name
            else ModelDirectory(self.path.resolve().with_name(name))
        )

    def read(self) -> ModelSpec:
        checkpoint, path = (
            read_tensors(self.get_checkpoint_path(self.list_ensemble_folds()[0])),
            self.path / "plans.json",
        )
        try:
            model = ModelSpec(
                resolve_plans(read_json(path), checkpoint),
                read_json(self.path / "dataset.json"),
                checkpoint["init_args"]["configuration"],
                tuple(checkpoint.get("inference_allowed_mirroring_axes") or ()),
                checkpoint["trainer_name"],
            )
            for stage in model.stages:
                require_allowed_names(path, stage)
        except (KeyError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise InputError(
                self.path, f"is not a complete nnU-Net v2 model ({error})", "copy it again, unedited"
            ) from error
        return model

    def read_object_rule(self, model: ModelSpec) -> ObjectRule:
        metadata = model.dataset.get("nnattn")
        return ObjectRule.from_json(metadata["objects"]) if metadata else read_declared_rule(self.path)

    def write_deficits(self, fold: str, deficits: list[float]) -> None:
        """Store the count of the held-out objects, and the deficits of those that the first pass missed."""
        content = ScreeningRecord(object_count=len(deficits), deficits=[round(value, 2) for value in deficits if value])
        write_json(self.path / f"fold_{fold}" / SCREENING_FILE, content.model_dump())

    def read_margin(self) -> float:
        """Return the margin for settling tiles, from the held-out objects of all folds."""
        deficits: list[float] = []
        for path in self.path.glob(f"fold_*/{SCREENING_FILE}"):
            try:
                record = ScreeningRecord.model_validate(read_json(path))
            except ValueError as error:
                raise InputError(path, "is damaged", "delete it, or predict with --exhaustive") from error
            deficits += record.deficits + [0.0] * (record.object_count - len(record.deficits))
        return choose_margin(deficits)

    def write_postprocessing(self, steps: Sequence[RemovalStep]) -> None:
        write_json(self.path / POSTPROCESSING_FILE, PostprocessingRecord(steps=list(steps)).model_dump())

    def read_postprocessing(self) -> list[RemovalStep]:
        """Return the steps that nnattn chose, or else those that nnU-Net chose."""
        if not (path := self.path / POSTPROCESSING_FILE).exists():
            return read_nnunet_postprocessing(self.path, self.list_ensemble_folds())
        try:
            return PostprocessingRecord.model_validate(read_json(path)).steps
        except ValueError as error:
            raise InputError(path, "is damaged", "delete it, and repeat the `nnattn train` command") from error

    def _read_checkpoint(self, fold: str) -> dict[str, Any]:
        if not (path := self.get_checkpoint_path(fold)).exists():
            raise InputError(path, "does not exist", "train that fold, or leave it out")
        return read_tensors(path)

    def read_weights(self, fold: str) -> dict[str, Tensor]:
        return self._read_checkpoint(fold).get("network_weights", {})

    def require_planned_weights(self, prefix: str = "") -> None:
        """For `--init`, which builds the plans' network: its weights under `prefix` must be in the checkpoint."""
        model, fold = self.read(), self.list_ensemble_folds()[0]
        network = build_meta_network(
            model.architecture, model.network_input_count, model.label_manager.num_segmentation_heads
        )
        expected, actual = (
            {(name, value.shape) for name, value in weights.items() if name.startswith(prefix)}
            for weights in (network.state_dict(), self.read_weights(fold))
        )
        if names := sorted({name for name, _ in expected ^ actual}):
            difference = format_truncated_list(names, 2)
            cause = f"does not fit the network in plans.json, at {difference}; its trainer is {model.trainer}"
            raise InputError(
                self.get_checkpoint_path(fold), cause, "give --init a model whose plans describe its network"
            )

    def load_into(
        self,
        network: nn.Module,
        fold: str,
        optional_prefix: str | None = None,
        weights: dict[str, Tensor] | None = None,
    ) -> nn.Module:
        """Load the fold's weights, or `weights` if given. Parameters under `optional_prefix` may be missing."""
        path = self.get_checkpoint_path(fold)
        if not weights:
            checkpoint = self._read_checkpoint(fold)
            weights = checkpoint.get("network_weights", {})
            # The folds of one directory may have been trained with different normalisations.
            if gate_options := get_trained_gate_options(checkpoint):
                for gate in network.modules():
                    if isinstance(gate, GridGate):
                        gate.normalisation = gate_options["gate_normalisation"]
        initial_weights = {
            name: value
            for name, value in network.state_dict().items()
            if optional_prefix and name.startswith(optional_prefix)
        }
        try:
            network.load_state_dict(initial_weights | weights)
        except RuntimeError as error:
            cause = f"does not fit the planned network ({str(error).splitlines()[1].strip()[:200]})"
            raise InputError(path, cause, "use the model and the gate settings that it was trained with") from error
        return network

    def write(self, model: ModelSpec, fold: str, network: nn.Module) -> None:
        write_json(self.path / "plans.json", model.plans)
        write_json(self.path / "dataset.json", model.dataset)
        checkpoint = {
            "network_weights": {name: value.cpu().contiguous() for name, value in network.state_dict().items()},
            "init_args": {"configuration": model.configuration_name},
            "trainer_name": model.trainer,
            "inference_allowed_mirroring_axes": model.mirror_axes,
        }
        write_tensors(self.get_checkpoint_path(fold), checkpoint)
