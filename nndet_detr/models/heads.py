"""The prediction heads and their box parametrisations."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor, nn

from nnattn_core import boxes as box
from nnattn_core.ops.constants import get_constant

PRIOR_LOGIT = -math.log(99)  # scores start at 0.01


class SetPrediction(NamedTuple):
    """Every decoder layer's `logits` (layers, B, Q, classes), and `boxes` (layers, B, Q, 6) in voxels."""

    logits: Tensor
    boxes: Tensor


def build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size))


def init_constant_output(layer: nn.Module, bias: float) -> None:
    layer.starts_at_zero = True  # type: ignore[assignment]
    for name, parameter in layer.named_parameters():
        nn.init.constant_(parameter, bias if name == "bias" else 0)


def refine_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Iterative box refinement: shift and scale `boxes` relative to their size, so that one head serves all sizes."""
    size, (shift, log_scale) = box.get_sizes(boxes), deltas.chunk(2, -1)
    return box.from_centres(box.get_centres(boxes) + shift * (size / 2), size * log_scale.clamp(-4, 4).exp())


def build_box_head(width: int) -> nn.Sequential:
    return nn.Sequential(*build_mlp(width, width, width), nn.ReLU(), nn.Linear(width, 6))


def build_sigmoid_classifier(width: int, classes: int) -> nn.Linear:
    layer = nn.Linear(width, classes)
    nn.init.constant_(layer.bias, PRIOR_LOGIT)
    return layer


def get_spatial_shape(image: Tensor) -> tuple[int, ...]:
    """Return (D, H, W) as Python integers, which `torch.export` treats as constants, unlike the entries of `shape`."""
    return tuple(map(int, image.shape[2:]))


def get_patch_size(patches: Tensor) -> Tensor:
    return get_constant(get_spatial_shape(patches), patches.device)


def decode_boxes(box_logits: Tensor, patches: Tensor) -> Tensor:
    """Boxes in voxels, from the logits of their centres and sizes as fractions of the patch."""
    return box.from_centres(*(fractions * get_patch_size(patches) for fractions in box_logits.sigmoid().chunk(2, -1)))


def normalise_boxes(boxes: Tensor, patches: Tensor) -> Tensor:
    return box.from_corners(
        box.get_centres(boxes) / get_patch_size(patches), box.get_sizes(boxes) / get_patch_size(patches)
    )
