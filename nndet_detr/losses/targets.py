"""The padded ground-truth boxes and classes of a batch."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from nnattn_core.ops.constants import get_constant

IGNORED = -1


class Targets(NamedTuple):
    """`boxes` (B, M, 6) in voxels and `classes` (B, M) from 0. Each patch's objects come first and are `valid`.

    `instances` (B, layers, D, H, W) is m + 1 on object m, 0 on the background and `IGNORED` where nothing is known.
    It has one layer unless classes overlap, and is None if no loss needs it.

    `is_unknown` (B, classes) marks the classes that were not drawn in each patch's case, and may be in its background.
    """

    boxes: Tensor
    classes: Tensor
    valid: Tensor
    instances: Tensor | None = None
    is_unknown: Tensor | None = None

    @staticmethod
    def reduce_counts(counts: Tensor) -> Tensor:
        """Return the divisor of a loss summed over these patches. Distributed training averages `counts` over ranks."""
        return counts

    @property
    def normaliser(self) -> Tensor:
        return self.valid.sum().clamp(min=1)

    def is_ignored(self, points: Tensor) -> Tensor | None:
        """Return whether each of `points` (..., B, n, 3) lies in an ignored voxel, or None if none can."""
        if self.instances is None:
            return None
        depth, height, width = self.instances.shape[2:]
        z, y, x = points.detach().nan_to_num(0).long().unbind(-1)
        voxels = (z.clamp(0, depth - 1) * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - 1)
        return self.instances[:, 0].flatten(1).expand(*voxels.shape[:-1], -1).gather(-1, voxels) == IGNORED


def pad_targets(boxes: Sequence[Tensor], classes: Sequence[Tensor]) -> Targets:
    """Stack each patch's (n, 6) boxes and (n,) classes. Padding is a unit box, so that no formula divides by 0."""
    shape, device = (len(boxes), max(1, *map(len, boxes))), boxes[0].device
    targets = Targets(
        get_constant((0, 0, 0, 1, 1, 1), device).repeat(*shape, 1),
        torch.zeros(shape, dtype=torch.long, device=device),
        torch.zeros(shape, dtype=torch.bool, device=device),
    )
    for patch, (patch_boxes, patch_classes) in enumerate(zip(boxes, classes)):
        count = len(patch_boxes)
        targets.boxes[patch, :count], targets.classes[patch, :count] = patch_boxes, patch_classes
        targets.valid[patch, :count].fill_(True)
    return targets


def widen_targets(targets: Targets, object_count: int) -> Targets:
    padding = pad_targets(list(targets.boxes[:, :0]), list(targets.classes[:, :0]))
    added_count = object_count - targets.valid.shape[1]
    pairs = (targets.boxes, padding.boxes), (targets.classes, padding.classes), (targets.valid, padding.valid)
    boxes, classes, valid = (torch.cat([part, pad.expand(-1, added_count, *pad.shape[2:])], 1) for part, pad in pairs)
    return targets._replace(boxes=boxes, classes=classes, valid=valid)
