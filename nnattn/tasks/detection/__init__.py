"""The detection task: 3D DETR models that predict boxes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from nnattn.engine.config import build_plugin_validator
from nnattn.tasks.scans import KernelSize, ScanSettings, ScanTask, Stride, Triple
from nndet_detr.planning.plan import MAX_QUERIES, Plan
from nndet_detr.planning.plugins import get_base_model


class DetectorSettings(ScanSettings):
    choices = Plan.get_choice_names()

    patch_size: Triple[Annotated[int, Field(ge=8, le=1024)]] | None = None
    backbone: Annotated[str, build_plugin_validator("backbone")] | None = None
    loss: Annotated[str, build_plugin_validator("loss")] | None = None
    strides: Annotated[list[Triple[Stride]], Field(min_length=1)] | None = None
    kernels: list[Triple[KernelSize]] | None = None
    first_level: Annotated[int, Field(ge=0)] | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    feed_forward: PositiveInt | None = None
    encoder_layers: NonNegativeInt | None = None
    decoder_layers: PositiveInt | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    queries: Annotated[int, Field(ge=1, le=MAX_QUERIES)] | None = None
    denoising_queries: Annotated[int, Field(ge=0, le=MAX_QUERIES)] | None = None
    mask_channels: Annotated[int, Field(ge=0, le=128)] | None = None
    mask_kernel: Literal[1, 3] | None = None
    mask_joining: Literal["none", "components", "classes"] | None = None
    object_share: Annotated[float, Field(ge=0, le=1)] | None = None
    warp_probability: Annotated[float, Field(ge=0, le=1)] | None = None
    rotation_degrees: Triple[Annotated[float, Field(ge=0, le=180)]] | None = None
    scaling: Annotated[list[Annotated[float, Field(ge=0.25, le=4)]], Field(min_length=2, max_length=2)] | None = None
    optimizer: Literal["muon", "adamw"] | None = None
    steps: PositiveInt | None = None


class DetectionTask(ScanTask):
    name = "detection"
    prediction_name = "{case}.json"
    parts = {  # noqa: RUF012
        "trainer": "training:DetectionTrainer",
        "predictor": "prediction:DetectionPredictor",
        "exporter": "export:export_detector",
        "evaluator": "evaluation:DetectionEvaluator",
        "comparator": "comparison:DetectionComparator",
        "host_scorer": "host_scoring:score_host_cases",
    }
    baseline_models = ("unet-components",)
    conventions = ("nndetection", "luna16")

    def get_base_model(self, model: str) -> str:
        return get_base_model(model)

    def get_settings_type(self, model: str) -> type[DetectorSettings]:
        return DetectorSettings


TASK = DetectionTask()
