"""The plan of each 2D system. The field types also validate `--set` values."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, PositiveInt

from nnattn_classify.data.examples import Mode
from nnattn_classify.data.text import Tokenizer
from nnattn_core.plans import Choices

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[int, Field(ge=1, le=8192)]
ImageSize = Annotated[
    list[Annotated[int, Field(ge=32, le=4096)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(lambda size: [size, size] if isinstance(size, int) else size),
]
# Values for stored plans that have no entry for these fields.
IMPLICIT_CHOICES = {
    "resize": "stretch",
    "intensity": "per-image",
    "value_ranges": {},
    "intensity_levels": [0.0, 1.0],
    "augmented_fraction": 1.0,
    "tokenizer": "words",
    "boxes": "attention",
    "logit_adjustment": 0.0,
    "highlights": "saliency",
}


def _validate_increasing(values: list[float]) -> list[float]:
    if len(values) < 2 or values != sorted(set(values)):
        raise ValueError("give two or more increasing numbers")
    return values


Increasing = Annotated[list[FiniteFloat], AfterValidator(_validate_increasing)]


@dataclass(frozen=True, kw_only=True)
class Plan(Choices):
    """`size` is the height and width that the centre `crop` of an image is resized to."""

    box_threshold: ClassVar[float | None] = None  # box threshold, as a fraction of a map's maximum

    model: str
    channels: Literal[1, 3]
    size: ImageSize
    crop: Annotated[float, Field(ge=0.1, le=1)]
    resize: Literal["pad", "stretch"]
    intensity: Literal["dataset", "per-image"]
    value_ranges: dict[str, Increasing]
    intensity_levels: Increasing
    mirror: bool
    augmented_fraction: Fraction
    rotation_degrees: Annotated[float, Field(ge=0, le=180)]
    zoom: Annotated[float, Field(ge=0, le=0.75)]
    shift: Annotated[float, Field(ge=0, le=0.5)]
    contrast: Fraction
    sampling: Literal["balanced", "uniform"]
    batch_size: Annotated[int, Field(ge=2)]
    optimizer: Literal["muon", "adamw", "adam", "sgd"]
    learning_rate: Positive
    weight_decay: Fraction
    gradient_clip: Positive
    steps: PositiveInt
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)

    implicit_choices: ClassVar = IMPLICIT_CHOICES

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.size

    @property
    def uses_images(self) -> bool:
        return getattr(self, "mode", "image") != "report"  # only TieNet has a mode

    @property
    def has_maps(self) -> bool:
        return self.uses_images and self.model != "sononet"

    @property
    def uses_reports(self) -> bool:
        """Whether it is trained on reports."""
        return getattr(self, "mode", "image") != "image"

    @property
    def requires_reports(self) -> bool:
        """Whether it needs the report to predict."""
        return getattr(self, "mode", "image") in ("report", "image+report")


@dataclass(frozen=True, kw_only=True)
class SononetPlan(Plan):
    width: Annotated[int, Field(ge=1, le=256)]


@dataclass(frozen=True, kw_only=True)
class GatedPlan(SononetPlan):
    box_threshold = 0.15  # at 0.5, the box contains only the centre of the object

    aggregation: Literal["mean", "concat", "deep-supervision", "fine-tune"]
    boxes: Literal["contour", "attention"]


@dataclass(frozen=True, kw_only=True)
class BackbonePlan(Plan):
    """`weights` is `pretrained`, `none` or a file."""

    backbone: str
    weights: str
    stride: Literal[4, 8, 16, 32]


@dataclass(frozen=True, kw_only=True)
class EgdclPlan(BackbonePlan):
    curriculum: Literal["both", "sample", "feature", "none"]
    confidence: Literal["highest", "true-class"]
    focal: Annotated[float, Field(ge=0, le=10)]
    residual: bool
    logit_adjustment: Annotated[float, Field(ge=0, le=4)]

    @property
    def has_maps(self) -> bool:
        return self.curriculum != "none"


@dataclass(frozen=True, kw_only=True)
class TieNetPlan(BackbonePlan):
    """`vectors` is `none` or a word2vec file."""

    box_threshold = 0.5

    mode: Mode
    backbone_rate: Fraction
    vectors: str
    tokenizer: Tokenizer
    features: Annotated[int, Field(ge=4, le=8192)]
    embedding: Width
    hidden: Width
    attention: Width
    summary: Width
    rows: Annotated[int, Field(ge=1, le=64)]
    penalty: Annotated[float, Field(ge=0, le=100)]
    class_weight: Fraction
    own_reports: bool
    dropout: DropoutRate
    word_dropout: DropoutRate
    max_words: Annotated[int, Field(ge=1, le=5000)]
    highlights: Literal["evidence", "saliency"]


PLANS: dict[str, type[Plan]] = {
    "ag-sononet": GatedPlan,
    "sononet": SononetPlan,
    "egdcl": EgdclPlan,
    "tienet": TieNetPlan,
}
