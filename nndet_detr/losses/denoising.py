"""DINO's contrastive denoising: noised ground-truth boxes, to be reconstructed (positive) or rejected (negative)."""

from __future__ import annotations

import torch
from torch import Tensor

from nnattn_core import boxes as box
from nndet_detr.losses.set_loss import Criterion
from nndet_detr.losses.targets import Targets
from nndet_detr.models.dino import DenoisingQueries
from nndet_detr.models.heads import SetPrediction

BOX_NOISE = 0.4
CLASS_NOISE = 0.25


def build_denoising_queries(targets: Targets, query_count: int, class_count: int, patch: Tensor) -> DenoisingQueries:
    """Return about `query_count` queries per patch, ordered by group, then positive or negative, then object."""
    batch, max_objects = targets.valid.shape
    group_count = max(1, query_count // (2 * max_objects)) if query_count else 0
    shape, device = (batch, group_count, 2, max_objects), patch.device
    boxes = targets.boxes[:, None, None]
    noise_scale = torch.rand(*shape, 6, device=device) + torch.arange(2, device=device)[:, None, None]
    signs = 2 * torch.randint(2, noise_scale.shape, device=device) - 1
    noisy = boxes + signs * noise_scale * BOX_NOISE * box.from_corners(box.get_sizes(boxes), box.get_sizes(boxes)) / 2
    noisy = torch.minimum(noisy.clamp(min=0), box.from_corners(patch, patch))
    is_label_noised = torch.rand(shape, device=device) < CLASS_NOISE
    labels = torch.where(
        is_label_noised, torch.randint(class_count, shape, device=device), targets.classes[:, None, None]
    )
    group = torch.arange(group_count, device=device)[:, None].expand(-1, 2 * max_objects)
    return DenoisingQueries(labels.flatten(1), noisy.flatten(1, 3), group.flatten())


def compute_denoising_loss(prediction: SetPrediction, targets: Targets, criterion: Criterion) -> dict[str, Tensor]:
    """Denoising queries need no matching: each positive is assigned to its object, and the rest to background."""
    max_objects = targets.valid.shape[1]
    group_count = prediction.logits.shape[2] // (2 * max_objects)
    logits, boxes = (part.reshape(*part.shape[:2], group_count, 2, max_objects, part.shape[-1]) for part in prediction)
    valid, normaliser = targets.valid[:, None], targets.normaliser * max(group_count, 1)
    labels = torch.zeros_like(logits)
    one_hot = targets.classes[:, None, :, None] == torch.arange(logits.shape[-1], device=logits.device)
    labels[:, :, :, 0] = one_hot & valid[..., None]
    box_losses = criterion.compute_box_loss(boxes[:, :, :, 0], targets.boxes[:, None]) * valid
    return {
        "denoising_class": criterion.compute_class_loss(
            prediction.logits, labels.flatten(2, 4), normaliser, is_unknown=targets.is_unknown
        ),
        "denoising_box": box_losses.sum() / normaliser,
    }
