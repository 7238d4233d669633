"""The segmentation task: U-Nets, with or without attention gates, that predict label maps."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from nnattn.engine.config import PositiveFloat, build_plugin_validator
from nnattn.tasks.scans import KernelSize, ScanSettings, ScanTask, Stride
from nnattn_core.io.detections import contains_detections
from nnattn_core.io.scan_files import list_images
from nnunet_ag.pipeline.plan import MODELS, UNetPlan

type PerAxis[Item] = Annotated[list[Item], Field(min_length=2, max_length=3)]


class Tolerance(BaseModel):
    tolerance_mm: PositiveFloat = 1.0


class UNetSettings(ScanSettings, Tolerance):
    choices = UNetPlan.get_choice_names()

    configuration: str | None = None
    architecture: Literal["plain", "resenc-m", "resenc-l", "resenc-xl", "paper"] | None = None
    patch_size: list[Annotated[int, Field(ge=1, le=4096)]] | None = None
    strides: Annotated[list[PerAxis[Stride]], Field(min_length=2, max_length=12)] | None = None
    kernels: list[PerAxis[KernelSize]] | None = None
    gates: Annotated[int, Field(ge=0, le=16)] | None = None
    gate_normalisation: Literal["sigmoid", "softmax", "min-shifted"] | None = None
    gate_finest: bool | None = None
    widened: bool | None = None
    remove_fragments: bool | None = None
    trainer: Annotated[str, build_plugin_validator("unet_trainer")] | None = None
    optimizer: Literal["muon", "sgd", "adam", "adamw"] | None = None


class SegmentationTask(ScanTask):
    name = "segmentation"
    prediction_name = "{case}.nii.gz"
    parts = {  # noqa: RUF012
        "trainer": "training:SegmentationTrainer",
        "predictor": "prediction:SegmentationPredictor",
        "exporter": "export:export_unet",
        "evaluator": "evaluation:SegmentationEvaluator",
        "comparator": "comparison:SegmentationComparator",
        "host_scorer": "host_scoring:score_host_cases",
    }
    nnunet_roles = ("trainer", "predictor", "exporter")

    def is_external_model(self, path: Path) -> bool:
        return (path / "plans.json").exists() and (path / "dataset.json").exists()

    def can_evaluate(self, predictions: Path) -> bool:
        return predictions.is_dir() and bool(list_images(predictions)) and not contains_detections(predictions)

    def get_base_model(self, model: str) -> str:
        if model in MODELS:
            return model
        from nnunet_ag.plugins import get_base_model  # imports torch

        return get_base_model(model)

    def get_settings_type(self, model: str) -> type[UNetSettings]:
        return UNetSettings


TASK = SegmentationTask()
