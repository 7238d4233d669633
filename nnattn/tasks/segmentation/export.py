"""ONNX export of U-Nets."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from nnattn.engine.prediction import GraphWriter
from nnattn.onnx.capture import ExportableModule, Tensors
from nnattn.onnx.directory import MANIFEST, Export, get_graph_name
from nnattn.onnx.runtime import OnnxGraph
from nnattn.tasks.nnunet_source import open_model_directory
from nnattn_core.data.objects import ObjectRule
from nnattn_core.progress import show_progress
from nnattn_core.runs import Run
from nnunet_ag.gates import GridGate
from nnunet_ag.pipeline.attention import run_with_maps
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.model_directory import require_allowed_names
from nnunet_ag.pipeline.postprocessing import RemovalStep
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.tile_logits import DEFAULT_MARGIN

# The keys that prediction reads. The other keys of nnU-Net's files may list case ids and paths.
DATASET_KEYS = ("channel_names", "modality", "labels", "regions_class_order", "nnattn")
PLANS_KEYS = (
    *("image_reader_writer", "transpose_forward", "transpose_backward", "label_manager"),
    *("original_median_spacing_after_transp", "original_median_shape_after_transp"),
    "foreground_intensity_properties_per_channel",
)
CONFIGURATION_KEYS = (
    *("spacing", "patch_size", "batch_size", "normalization_schemes", "use_mask_for_norm"),
    *("preprocessor_name", "architecture", "previous_stage"),
    *(f"resampling_fn_{kind}{end}" for kind in ("data", "seg", "probabilities") for end in ("", "_kwargs")),
)


class ExportableUNet(ExportableModule):
    def compute_outputs(self, *inputs: Tensor) -> Tensors:
        logits, maps = run_with_maps(self.network, *inputs)
        return {"logits": logits, **maps}


def _select_keys(content: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key in keys}


def _describe_stage(model: ModelSpec) -> dict[str, Any]:
    name = model.configuration_name
    configurations = {name: _select_keys(model.configuration.configuration, CONFIGURATION_KEYS)}
    return {
        "configuration": name,
        "mirror_axes": [int(axis) for axis in model.mirror_axes],
        "plans": _select_keys(model.plans, PLANS_KEYS) | {"configurations": configurations},
        "dataset": _select_keys(model.dataset, DATASET_KEYS),
    }


def export_unet(source: Run, write_graph: GraphWriter) -> dict[str, Any]:
    model_directory = open_model_directory(source.path)
    last_model, folds = model_directory.read(), model_directory.list_ensemble_folds()
    stage_directories = [model_directory.get_stage_directory(last_model, stage) for stage in last_model.stages]
    models = [stage.read() for stage in stage_directories]
    with show_progress("Exporting", len(folds) * len(models)) as advance:
        for stage_index, (stage, model) in enumerate(zip(stage_directories, models)):
            exportable = ExportableUNet(
                model.build_network(), [model.network_input_count, *model.configuration.patch_size]
            )
            gates = [module for module in exportable.modules() if isinstance(module, GridGate)]
            for fold in folds:
                normalisations = [gate.normalisation for gate in gates]
                stage.load_into(exportable.network, fold)
                if normalisations != [gate.normalisation for gate in gates]:
                    exportable.captured_graph = None
                name = get_graph_name(fold, None if model is models[-1] else stage_index)
                write_graph(name, exportable.export_verified_graph(stage.get_checkpoint_path(fold)))
                advance()
    return {
        **({"ranges": source.read_ranges().model_dump()} if source.exists else {"model": "unet"}),
        "folds": folds,
        "objects": asdict(model_directory.read_object_rule(last_model)),
        "screening_margin": model_directory.read_margin(),
        "postprocessing": [step.model_dump() for step in model_directory.read_postprocessing()],
        "stages": list(map(_describe_stage, models)),
    }


@dataclass(frozen=True)
class ExportedUNet:
    """One stage of an export, with the interface of an nnU-Net model directory."""

    export: Export
    earlier_stage: int | None = None

    def read(self) -> ModelSpec:
        stages = self.export.read()["stages"]
        description = stages[-1 if self.earlier_stage is None else self.earlier_stage]
        configurations = {
            name: configuration for stage in stages for name, configuration in stage["plans"]["configurations"].items()
        }
        plans = description["plans"] | {"configurations": configurations}
        model = ModelSpec(
            plans, description["dataset"], description["configuration"], tuple(description["mirror_axes"])
        )
        require_allowed_names(self.export.path / MANIFEST, model)  # the checksum does not authenticate the file
        return model

    def list_ensemble_folds(self) -> list[str]:
        return self.export.read()["folds"]

    def read_margin(self) -> float:
        return self.export.read().get("screening_margin", DEFAULT_MARGIN)

    def read_postprocessing(self) -> list[RemovalStep]:
        return list(map(RemovalStep.model_validate, self.export.read().get("postprocessing", [])))

    def read_object_rule(self, model: ModelSpec) -> ObjectRule:
        return ObjectRule.from_json(self.export.read()["objects"])

    def get_stage_directory(self, model: ModelSpec, stage: ModelSpec) -> "ExportedUNet":
        return replace(self, earlier_stage=len(stage.stages) - 1)


class OnnxSegmenter(Segmenter):
    def _load_network(self, exported_unet: ExportedUNet, fold: str) -> OnnxGraph:
        return OnnxGraph(
            exported_unet.export.read_graph(get_graph_name(fold, exported_unet.earlier_stage)), self.device
        )

    def _run_network(self, network: OnnxGraph, images: Tensor, with_maps: bool) -> tuple[Tensor, Tensors]:
        maps = network(patches=images)
        return maps.pop("logits"), maps

    @property
    def has_gates(self) -> bool:
        return len(self.networks[0].outputs) > 1
