"""The grid attention gate of Schlemper, Oktay et al. (2019), in 2D and 3D."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Normalisation = Literal["sigmoid", "softmax", "min-shifted"]
CONVOLUTIONS: dict[int, type[nn.Conv2d | nn.Conv3d]] = {2: nn.Conv2d, 3: nn.Conv3d}
INITIAL_BIAS = 3.0  # a sigmoid of 0.953


def resize_maps(maps: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(map(int, shape))  # constants in an exported graph
    if tuple(maps.shape[2:]) == shape:
        return maps
    return F.interpolate(maps, shape, mode="bilinear" if len(shape) == 2 else "trilinear")


class GridGate(nn.Module):
    """Map features (B, C, ...) and a coarser gating signal to `count` attention coefficient maps (B, count, ...).

    The `count` gates are independent and stored as groups of one convolution. They compute on a grid `stride` times
    coarser than the features, and their maps are resized to the features' grid.

    In the paper, a sigmoid is initialised to 0.95 and the other maps sum to 1. A `neutral` gate is initialised to
    exactly 1: its sigmoid is doubled, so it starts at its steepest point, and its other maps have a mean of 1.
    """

    def __init__(
        self,
        channels: int,
        gating_channels: int,
        inner_channels: int,
        stride: Sequence[int],
        count: int = 1,
        normalisation: Normalisation = "sigmoid",
        neutral: bool = True,
        gating_bias: bool = True,
    ) -> None:
        super().__init__()
        if normalisation not in ("sigmoid", "softmax", "min-shifted"):
            raise ValueError(f"The gate's normalisation is sigmoid, softmax or min-shifted, not {normalisation!r}.")
        convolution, inner = CONVOLUTIONS[len(stride)], count * inner_channels
        self.normalisation, self.neutral = normalisation, neutral
        self.theta = convolution(channels, inner, tuple(stride), tuple(stride), bias=False)  # type: ignore[arg-type]
        self.phi = convolution(gating_channels, inner, 1, bias=gating_bias)
        self.psi = convolution(inner, count, 1, groups=count)
        self.init_output_layer()

    def init_output_layer(self) -> None:
        """Initialise `psi` so that the map is constant."""
        # The paper's min-shifted map is invariant to the scale of its scores, so it cannot learn from zero weights.
        if self.neutral or self.normalisation != "min-shifted":
            for name, parameter in self.psi.named_parameters():
                nn.init.constant_(parameter, INITIAL_BIAS if name == "bias" and not self.neutral else 0)

    def forward(self, features: Tensor, gating: Tensor) -> Tensor:
        coarse = self.theta(features)
        scores = self.psi(F.relu(coarse + resize_maps(self.phi(gating), coarse.shape[2:]))).float()
        return resize_maps(self._normalise_scores(scores), features.shape[2:])

    def _normalise_scores(self, scores: Tensor) -> Tensor:
        if self.normalisation == "sigmoid":
            return scores.sigmoid() * (2 if self.neutral else 1)
        axes = tuple(range(2, scores.dim()))
        if self.normalisation == "softmax":
            weights = (scores - scores.amax(axes, keepdim=True)).exp()
        else:
            weights = scores - scores.amin(axes, keepdim=True) + (1 if self.neutral else 1e-6)
        return weights / (torch.mean if self.neutral else torch.sum)(weights, axes, keepdim=True)


def init_gates(module: nn.Module) -> None:
    """For `Module.apply`, which visits a gate after its layers and so overrides their generic initialisation."""
    if isinstance(module, GridGate):
        module.init_output_layer()
