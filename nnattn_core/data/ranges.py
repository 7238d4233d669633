"""The range of spacings, fields of view and intensities in a data set, and the scans that deviate from it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from pydantic import BaseModel

from nnattn_core.geometry import Grid

MAX_DEVIATION_FACTOR = 2.0  # for spacings; the spread of intensities may deviate by its square
MAX_EXTENT_FACTOR = 1.5  # for the field of view, and the size of a 2D image
AIR_HU, PADDING_HU = -1024.0, -1100.0  # CT values below PADDING_HU fill the corners outside the field of view
Span = tuple[float, float]
MAX_OUTLIER_FRACTION = 1 / 3  # a larger group is a second population, such as another scanner's
MIN_GROUP_SIZE = 3  # of similar outliers, for new scans like them not to be flagged
UNIT_ERROR_FACTOR = 8  # centimetres read as millimetres differ by a factor of 10
Spans = Sequence[Sequence[float]]


def compute_sample_step(voxel_count: int) -> int:
    return max(1, round((voxel_count / 1e6) ** (1 / 3)))


def sample_voxels(scan: np.ndarray) -> np.ndarray:
    """Return a strided view with about a million voxels per channel."""
    step = compute_sample_step(scan[0].size)
    return scan[:, ::step, ::step, ::step]


def compute_intensity_spans(scan: np.ndarray) -> list[list[float]]:
    """Return each channel's 0.5th and 99.5th percentile."""
    return np.percentile(sample_voxels(scan), [0.5, 99.5], axis=(1, 2, 3)).T.tolist()


def list_column_spans(rows: np.ndarray) -> list[Span]:
    return list(zip(rows.min(0).tolist(), rows.max(0).tolist()))


def describe_sizes(name: str, sizes: Iterable[float], unit: str, spans: Sequence[Span], factor: float) -> list[str]:
    """Return a description if one of the sorted `sizes` is outside its span by more than `factor`."""
    sizes = sorted(sizes)
    if all(minimum / factor <= size <= maximum * factor for size, (minimum, maximum) in zip(sizes, spans)):
        return []
    actual, low, high = (" x ".join(f"{float(f'{size:.3g}'):g}" for size in row) for row in (sizes, *zip(*spans)))
    return [f"its {name}, {actual} {unit}, lies far outside {low} to {high}"]


class Ranges(BaseModel):
    """The minimum and maximum over the training scans. The fields are keys of run.json.

    `spacings` and the field of view's `extents` are in ascending order of the axes. `lows`, `highs` and `spreads` are
    for each channel's intensity span. Runs of version 0.2.0 have no `extents` and no `ct_channels`; any channel may
    then contain CT padding.
    """

    spacings: list[Span]
    lows: list[Span]
    highs: list[Span]
    spreads: list[Span]
    ct_channels: list[int] | None = None
    extents: list[Span] | None = None

    @staticmethod
    def from_scans(
        grids: Sequence[Grid], spans: Sequence[Sequence[Sequence[float]]], ct_channels: Sequence[int] | None = None
    ) -> "Ranges":
        low, high = np.moveaxis(np.array(spans), -1, 0)
        values = {
            "spacings": np.sort([grid.spacing for grid in grids]),
            "extents": np.sort([grid.spacing * grid.shape for grid in grids]),
            "lows": low,
            "highs": high,
            "spreads": high - low,
        }
        bounds = {key: list_column_spans(rows) for key, rows in values.items()}
        return Ranges.model_validate({**bounds, "ct_channels": ct_channels})

    @staticmethod
    def from_nnunet(
        spacing: Sequence[float],
        foreground: Sequence[Mapping[str, Any]],
        shape: Sequence[int] | None = None,
        is_cropped: bool = False,
    ) -> "Ranges":
        """nnU-Net stores only medians, and the foreground intensities, which a scan's range must overlap.

        The median `shape` is that of the non-zero region. If that `is_cropped`, a scan may be any amount larger.
        """
        extents = np.sort(np.multiply(spacing, shape)).tolist() if shape else []
        upper_factor = np.inf if is_cropped else MAX_DEVIATION_FACTOR
        return Ranges(
            extents=[(size / MAX_DEVIATION_FACTOR, size * upper_factor) for size in extents] or None,
            spacings=[(size / MAX_DEVIATION_FACTOR, size * MAX_DEVIATION_FACTOR) for size in sorted(spacing)],
            lows=[(-np.inf, channel["percentile_99_5"]) for channel in foreground],
            highs=[(channel["percentile_00_5"], np.inf) for channel in foreground],
            spreads=[(0, 25 * (channel["max"] - channel["min"])) for channel in foreground],
        )

    def describe_deviations(self, scan: np.ndarray, grid: Grid) -> list[str]:
        """Return a description of each way in which `scan` (C, i, j, k) is unlike the training scans."""
        return [text for texts in self.describe_by_kind(grid, compute_intensity_spans(scan)).values() for text in texts]

    def describe_by_kind(self, grid: Grid, spans: Spans) -> dict[str, list[str]]:
        extents = grid.spacing * grid.shape
        return {
            "spacing": self.describe_spacing(grid),
            "field of view": describe_sizes("field of view", extents, "mm", self.extents or [], MAX_EXTENT_FACTOR),
            "intensities": self.describe_intensities(spans),
        }

    def describe_spacing(self, grid: Grid) -> list[str]:
        """Return a description if the spacing is far outside the range; otherwise an empty list."""
        return describe_sizes("spacing", grid.spacing, "mm", self.spacings, MAX_DEVIATION_FACTOR)

    def describe_intensities(self, spans: Sequence[Sequence[float]]) -> list[str]:
        """Return a description for each channel whose `compute_intensity_spans` entry is far outside the range."""
        return [
            f"the intensities of channel {channel}, {low:.4g} to {high:.4g}, lie far outside the typical range"
            for channel, (low, high) in enumerate(spans[: len(self.lows)])
            if not self._is_span_in_range(channel, low, high)
        ]

    def _is_span_in_range(self, channel: int, low: float, high: float) -> bool:
        lows, highs, spreads = self.lows[channel], self.highs[channel], self.spreads[channel]
        if _is_span_near(low, high, lows, highs, spreads):
            return True
        if (self.ct_channels is not None and channel not in self.ct_channels) or min(low, lows[1]) >= PADDING_HU:
            return False
        # CT normalisation clips the padding, in this scan and in the training scans, so only the upper end counts.
        lows = max(lows[0], AIR_HU), max(lows[1], AIR_HU)
        if low < PADDING_HU:
            low = min(lows[0], high)
        return _is_span_near(low, high, lows, highs, (min(spreads[0], highs[0] - lows[1]), spreads[1]))


def _is_span_near(low: float, high: float, lows: Span, highs: Span, spreads: Span) -> bool:
    tolerance = min(spreads[1], high - low) / 2
    return (
        lows[0] - tolerance <= low <= lows[1] + tolerance
        and highs[0] - 2 * tolerance <= high <= highs[1] + 2 * tolerance
        and spreads[0] / MAX_DEVIATION_FACTOR**2 <= high - low <= spreads[1] * MAX_DEVIATION_FACTOR**2
    )


def find_unit_errors(grids: Sequence[Grid]) -> list[int]:
    """Return the indices of the grids whose spacing differs from the medoid's by `UNIT_ERROR_FACTOR` on average.

    The extent must also differ, by half that factor: a finer scan of the same anatomy has a typical extent.
    """
    spacings = np.log(np.sort([grid.spacing for grid in grids]))
    extents = np.log(np.sort([grid.spacing * grid.shape for grid in grids]))
    is_far = np.abs(spacings - _get_medoid(spacings)).mean(1) >= np.log(UNIT_ERROR_FACTOR)
    is_far &= np.abs(extents - _get_medoid(extents)).mean(1) >= np.log(UNIT_ERROR_FACTOR / 2)
    return np.flatnonzero(is_far).tolist()


def find_outliers(grids: Sequence[Grid], spans: Sequence[Spans], ct_channels: Sequence[int]) -> dict[int, list[str]]:
    """Return the index of each outlier, with a description of each deviation from the other cases."""
    spacings = np.log(np.sort([grid.spacing for grid in grids]))

    def build_ranges(indices: Sequence[int]) -> Ranges:
        return Ranges.from_scans([grids[n] for n in indices], [spans[n] for n in indices], ct_channels)

    by_spacing = _find_unreachable(spacings, build_ranges, lambda ranges, n: ranges.describe_spacing(grids[n]))
    by_intensity = _find_unreachable(
        np.reshape(spans, (len(spans), -1)), build_ranges, lambda ranges, n: ranges.describe_intensities(spans[n])
    )
    return {n: by_spacing.get(n, []) + by_intensity.get(n, []) for n in sorted(by_spacing | by_intensity)}


def build_training_ranges(
    grids: Sequence[Grid], spans: Sequence[Spans], ct_channels: Sequence[int], outlier_indices: Collection[int]
) -> Ranges:
    """Return the ranges without the isolated outliers. A group of similar ones is part of what the model learns."""

    def is_in_group(index: int) -> bool:
        own = Ranges.from_scans([grids[index]], [spans[index]], ct_channels)
        similar = (
            n for n in outlier_indices if not own.describe_spacing(grids[n]) + own.describe_intensities(spans[n])
        )
        return len(list(islice(similar, MIN_GROUP_SIZE))) == MIN_GROUP_SIZE

    indices = [n for n in range(len(grids)) if n not in outlier_indices or is_in_group(n)]
    return Ranges.from_scans([grids[n] for n in indices], [spans[n] for n in indices], ct_channels)


def _get_medoid_index(features: np.ndarray) -> int:
    return int(np.abs(features - np.median(features, 0)).sum(1).argmin())


def _get_medoid(features: np.ndarray) -> np.ndarray:
    return features[_get_medoid_index(features)]


def _find_unreachable(
    features: np.ndarray,
    build_ranges: Callable[[Sequence[int]], Ranges],
    describe_deviations: Callable[[Ranges, int], list[str]],
) -> dict[int, list[str]]:
    """Grow a group from the medoid by each case that fits its ranges, so that two outliers cannot mask each other."""
    remaining = set(range(len(features))) - {_get_medoid_index(features)}
    while True:
        ranges = build_ranges([n for n in range(len(features)) if n not in remaining])
        deviations = {n: descriptions for n in remaining if (descriptions := describe_deviations(ranges, n))}
        if len(deviations) == len(remaining):
            return deviations if len(deviations) <= MAX_OUTLIER_FRACTION * len(features) else {}
        remaining = set(deviations)
