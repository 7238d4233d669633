"""The range of sizes, brightness and colour in a 2D data set, and the images that deviate from it."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from nnattn_classify.data.decoding import DecodedImage
from nnattn_classify.data.intensity import IntensityStatistics, measure_intensity
from nnattn_classify.data.metadata import ImageMetadata, compute_mean_colour
from nnattn_core.data.names import group_by
from nnattn_core.data.ranges import MAX_DEVIATION_FACTOR, MAX_EXTENT_FACTOR, Span, describe_sizes, list_column_spans
from nnattn_core.errors import InputError
from nnattn_core.runs import Run

LEVEL_TOLERANCE = 0.1  # of the highest contrast trained on


class IntensityRanges(BaseModel):
    """In the unit of one encoding. `chroma` is the difference between the highest and the lowest channel's mean."""

    brightness: Span
    chroma: Span
    contrast: Span

    def describe_deviations(self, mean: Sequence[float], intensity: IntensityStatistics) -> list[str]:
        tolerance, descriptions = LEVEL_TOLERANCE * self.contrast[1], []
        for name, value in _compute_features(mean, intensity).items():
            low, high = getattr(self, name)
            if name == "contrast":
                is_in_range = low / MAX_DEVIATION_FACTOR**2 <= value <= high * MAX_DEVIATION_FACTOR**2
            else:
                is_in_range = low - tolerance <= value <= high + tolerance
            if not is_in_range:
                descriptions.append(f"its {name}, {value:.4g}, lies far outside {low:.4g} to {high:.4g}")
        return descriptions


class ImageRanges(BaseModel):
    """The minimum and maximum over the training images. `sizes` is for the shorter and the longer side."""

    sizes: tuple[Span, Span]
    by_encoding: dict[str, IntensityRanges]

    @staticmethod
    def from_images(images: Sequence[ImageMetadata]) -> "ImageRanges":
        by_encoding = {}
        for encoding, items in sorted(group_by(images, lambda item: item.intensity.encoding).items()):
            features = [_compute_features(item.mean, item.intensity) for item in items]
            spans = list_column_spans(np.array([list(row.values()) for row in features]))
            by_encoding[encoding] = dict(zip(features[0], spans))
        sizes = list_column_spans(np.sort([item.size for item in images]))
        return ImageRanges.model_validate({"sizes": sizes, "by_encoding": by_encoding})

    def describe_deviations(self, image: DecodedImage) -> list[str]:
        descriptions = describe_sizes("size", image.size, "pixels", self.sizes, MAX_EXTENT_FACTOR)
        if (ranges := self.by_encoding.get(image.encoding)) is None:
            return [*descriptions, f"its encoding, '{image.encoding}', is that of no training image"]
        return descriptions + ranges.describe_deviations(compute_mean_colour(image.pixels), measure_intensity(image))


def _compute_features(mean: Sequence[float], intensity: IntensityStatistics) -> dict[str, float]:
    contrast = intensity.quantiles[-1] - intensity.quantiles[0]
    return {"brightness": sum(mean) / len(mean), "chroma": max(mean) - min(mean), "contrast": contrast}


def read_image_ranges(run: Run) -> ImageRanges | None:
    """Return None for a run that learned from reports alone, or that nnattn 0.2.0 began."""
    if (stored := run.read().get("image_ranges")) is None:
        return None
    try:
        return ImageRanges.model_validate(stored)
    except ValueError as error:
        raise InputError(run.path / "run.json", "has damaged 'image_ranges'", "copy the run again, unedited") from error
