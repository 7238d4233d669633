"""The dense loss for query selection: each object is assigned the cells nearest to its centre."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from nnattn_core import boxes as box
from nnattn_core.ops.constants import get_constant
from nndet_detr.losses.set_loss import NNDETR
from nndet_detr.losses.targets import IGNORED, Targets
from nndet_detr.models.query_selection import CELLS_ACROSS, Proposals
from nndet_detr.planning.plan import CELLS_PER_OBJECT

CORNERS = tuple(itertools.product((0, 1), repeat=3))


@torch.no_grad()
def assign_cells(proposals: Proposals, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return each object's cell indices (B, M, k) on the level that matches its size, and a mask of the assigned ones.

    A cell that two objects select is assigned to the nearer object.
    """
    log_volume_ratio = (
        box.compute_volumes(targets.boxes)[..., None].log() - (CELLS_ACROSS * proposals.strides).prod(-1).log()
    )
    level = log_volume_ratio.abs().argmin(-1)
    shape, stride = proposals.sizes[level][:, :, None], proposals.strides[level][:, :, None]
    centre = box.get_centres(targets.boxes)[:, :, None] / stride - 0.5
    position = centre.floor().long() + get_constant(CORNERS, shape.device, torch.long)  # (B, M, 8, 3)
    is_valid = ((position >= 0) & (position < shape)).all(-1) & targets.valid[..., None]
    distance = ((position - centre) * stride / box.get_sizes(targets.boxes)[:, :, None]).norm(dim=-1)
    distance, nearest = distance.masked_fill(~is_valid, float("inf")).topk(CELLS_PER_OBJECT, largest=False)
    index = (position * proposals.index_strides[level][:, :, None]).sum(-1)
    cells = ((index + proposals.level_starts[level][..., None]) * is_valid).gather(-1, nearest)

    flat_cells, flat_distance = cells.flatten(1), distance.flatten(1)
    # Sorted by cell and then by distance, a cell's first entry is its minimum. torch 1.11 cannot scatter minima.
    sorted_distance, order = flat_distance.sort()
    keys = flat_cells.gather(1, order) * order.shape[1] + torch.arange(order.shape[1], device=order.device)
    keys, order = keys.sort()
    first_indices = torch.searchsorted(keys, flat_cells * order.shape[1])
    min_distance = sorted_distance.gather(1, order.gather(1, first_indices))
    return cells, distance.isfinite() & (distance <= min_distance.view_as(distance))


def _find_ignored_cells(proposals: Proposals, targets: Targets) -> Tensor | None:
    """Return (B, N): whether each cell's first voxel is ignored."""
    if targets.instances is None:
        return None
    is_ignored = targets.instances[:, 0] == IGNORED
    return torch.cat([is_ignored[:, ::z, ::y, ::x].flatten(1) for z, y, x in proposals.level_strides], 1)


def compute_proposal_loss(proposals: Proposals, targets: Targets) -> dict[str, Tensor]:
    cells, is_assigned = assign_cells(proposals, targets)
    label_indices = (cells * proposals.logits.shape[-1] + targets.classes[..., None]).flatten(1)
    logits = proposals.logits.flatten(1)
    labels = (
        torch.zeros_like(logits).scatter_add_(1, label_indices, is_assigned.flatten(1).to(logits.dtype)).clamp_(max=1)
    )
    boxes = proposals.decode_boxes(cells.flatten(1)).view(*cells.shape, 6)
    scale, is_ignored = targets.normaliser * cells.shape[-1], _find_ignored_cells(proposals, targets)
    return {
        "proposal_class": NNDETR.compute_class_loss(
            proposals.logits, labels.view_as(proposals.logits), scale, is_ignored, targets.is_unknown
        ),
        "proposal_box": (NNDETR.compute_box_loss(boxes, targets.boxes[:, :, None]) * is_assigned).sum() / scale,
    }
