"""One monotonic intensity mapping for all images of a data set, so that their brightness stays comparable.

`value_ranges` first brings each encoding to a unit scale, on which 8-bit images span 0 to 1. `intensity_levels` then
lists the unit values that map to evenly spaced outputs from 0 to 1.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnattn_classify.data.decoding import BYTE_ENCODING, DecodedImage
from nnattn_core.data.names import group_by

LEVEL_COUNT = 33
OUTLIER_FRACTION = 0.001  # of an image's pixels at each end: hot and dead pixels
MIN_OUTLIER_COUNT = 4
MAX_SAMPLE_COUNT = 2**16
WHITE_LEVELS = (1, 255, 4095, 65535)


class IntensityStatistics(NamedTuple):
    """`quantiles` are evenly spaced and exclude outliers. An 8-bit image has only its minimum and maximum."""

    encoding: str
    quantiles: Sequence[float]
    window: Sequence[float] | None = None
    white_level: float | None = None


def measure_intensity(image: DecodedImage) -> IntensityStatistics:
    if image.encoding == BYTE_ENCODING:
        return IntensityStatistics(BYTE_ENCODING, [int(image.pixels.min()), int(image.pixels.max())])
    values = fill_padding(image).ravel()
    values = np.sort(values[:: len(values) // MAX_SAMPLE_COUNT | 1])
    outlier_count = max(MIN_OUTLIER_COUNT * np.atleast_3d(image.pixels).shape[2], int(OUTLIER_FRACTION * len(values)))
    first = min(outlier_count, (len(values) - 1) // 2)
    quantiles = values[np.linspace(first, len(values) - 1 - first, LEVEL_COUNT).round().astype(int)]
    return IntensityStatistics(image.encoding, quantiles.astype(float).tolist(), image.window, image.white_level)


def fill_padding(image: DecodedImage) -> np.ndarray:
    """Return the pixels, with DICOM padding replaced by the lowest other value."""
    mask = image.padding_mask
    return image.pixels if mask is None or mask.all() else np.where(mask, image.pixels[~mask].min(), image.pixels)


def _has_windows(statistics: Sequence[IntensityStatistics]) -> bool:
    return 2 * sum(item.window is not None for item in statistics) >= len(statistics)


def _compute_extent(quantiles: Sequence[Sequence[float] | np.ndarray]) -> tuple[float, float]:
    """Return the value range of all images, excluding the most extreme 2% at each end."""
    low = np.percentile([row[0] for row in quantiles], 2, method="higher")
    return float(low), float(np.percentile([row[-1] for row in quantiles], 98, method="lower"))


def estimate_value_range(statistics: Sequence[IntensityStatistics]) -> list[float]:
    """Estimate the values of one encoding that an 8-bit export would map to 0 and 255."""
    if _has_windows(statistics):
        lows, highs = zip(*(item.window for item in statistics if item.window))
        return [float(np.percentile(lows, 25)), float(np.percentile(highs, 75))]
    low, high = _compute_extent([item.quantiles for item in statistics])
    white_levels = [statistics[0].white_level] if statistics[0].white_level else WHITE_LEVELS
    if low >= 0 and high <= white_levels[-1]:
        return [0.0, float(next(level for level in white_levels if level >= high))]
    return [low, high if high > low else low + max(1, abs(low))]


def fit_value_ranges(statistics: Sequence[IntensityStatistics]) -> dict[str, list[float]]:
    groups = sorted(group_by(statistics, lambda item: item.encoding).items())
    return {encoding: estimate_value_range(items) for encoding, items in groups if encoding != BYTE_ENCODING}


def fit_intensity_levels(
    statistics: Sequence[IntensityStatistics], value_ranges: Mapping[str, Sequence[float]]
) -> list[float]:
    """Return linear levels for 8-bit images. At higher bit depths, a tissue's contrast can span 1% of the range.

    For those, half of the output range is linear, so no contrast falls by more than half. The other half goes to the
    DICOM window or, without one, to the most frequent values.
    """
    quantiles = [_scale_to_unit(np.array(item.quantiles), _get_value_range(item, value_ranges)) for item in statistics]
    high_depth_indices = [index for index, item in enumerate(statistics) if item.encoding != BYTE_ENCODING]
    if not quantiles:
        return [0.0, 1.0]
    low, high = _compute_extent(quantiles) if high_depth_indices else (np.min(quantiles), np.max(quantiles))
    if high <= low:
        return [float(low), float(low + max(1, abs(low)))]
    if not high_depth_indices:
        return [float(low), float(high)]
    if _has_windows([statistics[index] for index in high_depth_indices]):
        low, high = min(low, 0), max(high, 1)
        values = np.unique([low, 0, 1, high])
        emphasis = values.clip(0, 1)
    else:
        pooled = np.concatenate([[low, high], *(quantiles[index] for index in high_depth_indices)]).clip(low, high)
        values, counts = np.unique(pooled, return_counts=True)
        ranks = counts.cumsum() - counts / 2
        emphasis = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    outputs = (emphasis + (values - low) / (high - low)) / 2
    return np.interp(np.linspace(0, 1, LEVEL_COUNT), outputs, values).tolist()


def _get_value_range(statistics: IntensityStatistics, value_ranges: Mapping[str, Sequence[float]]) -> Sequence[float]:
    if statistics.encoding == BYTE_ENCODING:
        return 0, 255
    if statistics.encoding in value_ranges:
        return value_ranges[statistics.encoding]
    if value_ranges and statistics.quantiles[0] < 0:  # signed values are in physical units, such as Hounsfield's
        return next(iter(value_ranges.values()))
    return estimate_value_range([statistics])


def select_value_range(image: DecodedImage, value_ranges: Mapping[str, Sequence[float]]) -> Sequence[float]:
    """Return the training set's range for the image's encoding, or an estimate if that encoding did not occur."""
    return value_ranges.get(image.encoding) or _get_value_range(measure_intensity(image), value_ranges)


def _scale_to_unit(values: np.ndarray, value_range: Sequence[float]) -> np.ndarray:
    return (values.astype(np.float64) - value_range[0]) / (value_range[1] - value_range[0])


def map_intensity(pixels: np.ndarray, value_range: Sequence[float], levels: Sequence[float]) -> np.ndarray:
    """Map to [0, 1]. Values beyond `levels` keep their order and approach -1 or 2, which bounds hot pixels."""
    values = _scale_to_unit(pixels, value_range)
    excess = (values - values.clip(levels[0], levels[-1])) / (levels[-1] - levels[0])
    mapped = np.interp(values, levels, np.linspace(0, 1, len(levels))) + excess / (1 + np.abs(excess))
    return mapped.astype(np.float32)
