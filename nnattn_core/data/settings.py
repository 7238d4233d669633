"""The `--set` keys that control how a 3D data set is read."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from nnattn_core.data.structure_names import parse_selection


class ClassSettings(BaseModel):
    """The settings that `train`, `check` and `evaluate` share."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    labels: list[int | str] | None = Field(default=None, min_length=1)
    structures: Annotated[
        Annotated[dict[str, list[str]], Field(min_length=1)] | None, BeforeValidator(parse_selection)
    ] = None
    undrawn: Literal["unknown", "absent"] | None = None
    series: list[str] | None = Field(default=None, min_length=1)
    patient_pattern: str | None = None

    @field_validator("labels", "modality", "series", mode="before", check_fields=False)
    @classmethod
    def _wrap_scalar(cls, value: object) -> object:
        return [value] if isinstance(value, int | float | str) else value


class LabelSettings(ClassSettings):
    """Adds the settings that convert labels to boxes."""

    one_box_per_label: bool | None = None
    frame: Literal["voxel", "LPS", "RAS"] | None = None

    @field_validator("frame", mode="before")
    @classmethod
    def _normalize_frame(cls, value: object) -> object:
        return {"voxel": "voxel", "voxels": "voxel", "lps": "LPS", "ras": "RAS"}.get(str(value).lower(), value)


class DataSettings(LabelSettings):
    modality: list[str] | None = Field(default=None, min_length=1)
