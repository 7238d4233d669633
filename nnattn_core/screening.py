"""The rules by which detectors and U-Nets skip passes: which tiles are air, and how a margin shrinks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

UNIFORM_RANGE = 1e-3  # in normalised intensities; covers the rounding errors of resampling
AIR_HU, MAX_AIR_HU = -1000, -900


def shrink_margin(margin: float, pass_count: int) -> float:
    """The mean of `pass_count` passes deviates from the ensemble's by at most this, if one pass does by `margin`."""
    return margin / math.sqrt(pass_count)


@dataclass(frozen=True)
class AirFilter:
    """Identifies tiles that are constant, or in CT only noisy air.

    `ct_statistics` holds each channel's foreground statistics in nnU-Net's format, or None if it is not CT.
    """

    ct_statistics: Sequence[Mapping[str, float] | None]

    def find_uniform_values(self, patch: Tensor) -> tuple[int, ...] | None:
        """Return each channel's value in units of `UNIFORM_RANGE`, or None if `patch` (C, D, H, W) has contrast."""
        values, statistics = [], [*self.ct_statistics, *[None] * (len(patch) - len(self.ct_statistics))]
        for channel, foreground in zip(patch, statistics):
            low, high = map(float, channel.aminmax())
            if high - low > UNIFORM_RANGE:
                # Where the objects themselves are about as dark as air, its noise may hide one.
                if foreground is None or high > (limit := _normalise_ct(MAX_AIR_HU, foreground)) or limit > -1:
                    return None
                high = _normalise_ct(AIR_HU, foreground)
            values.append(round(high / UNIFORM_RANGE))
        return tuple(values)

    def build_uniform_patch(self, values: Sequence[int], template: Tensor) -> Tensor:
        return (UNIFORM_RANGE * torch.tensor(values))[:, None, None, None].expand_as(template)


def _normalise_ct(hounsfield_units: float, foreground: Mapping[str, float]) -> float:
    clipped = min(max(hounsfield_units, foreground["percentile_00_5"]), foreground["percentile_99_5"])
    return (clipped - foreground["mean"]) / max(foreground["std"], 1e-8)
