"""The training losses of each detector."""

from __future__ import annotations

from functools import partial
from typing import Callable, Dict

import torch
from torch import Tensor

from nnattn_core.plugins import load_recorded_plugin
from nndet_detr.losses.denoising import build_denoising_queries, compute_denoising_loss
from nndet_detr.losses.mask_loss import compute_mask_losses
from nndet_detr.losses.proposal_loss import compute_proposal_loss
from nndet_detr.losses.set_loss import (
    CONDITIONAL_DETR,
    DETR,
    DINO,
    NNDETR,
    SoftmaxLoss,
    compute_set_loss,
    match_queries,
)
from nndet_detr.losses.targets import Targets
from nndet_detr.models.detr import Detr
from nndet_detr.models.dino import Dino
from nndet_detr.models.heads import SetPrediction, get_patch_size
from nndet_detr.models.network import Network, disable_autocast
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.planning.plan import Plan

DetectorLoss = Callable[[Network, Tensor, Targets], Dict[str, Tensor]]


def load_planned_loss(plan: Plan) -> DetectorLoss | None:
    """Return the user's loss, if `plan` has one."""
    return load_recorded_plugin("loss", plan.plugins["loss"]) if "loss" in plan.plugins else None


def _compute_nndetr_losses(network: NnDetr, patches: Tensor, targets: Targets) -> dict[str, Tensor]:
    prediction, proposals, masks = network(patches)
    # Computed first, so that it is queued on the GPU before matching synchronises.
    other_losses = compute_proposal_loss(proposals, targets)
    matches = match_queries(prediction, targets, NNDETR)
    if masks is not None:
        with disable_autocast(patches):
            other_losses.update(compute_mask_losses(masks, prediction.boxes[-1].detach(), matches[-1], targets))
    losses = compute_set_loss(prediction, targets, NNDETR, matches)
    return {**{name: loss / len(matches) for name, loss in losses.items()}, **other_losses}


def compute_detector_losses(
    network: Network,
    patches: Tensor,
    targets: Targets,
    directions: Tensor | None = None,
    loss: DetectorLoss | None = None,
) -> dict[str, Tensor]:
    """Run `network` on `patches` (B, C, D, H, W), and return the weighted terms of its loss, to be summed.

    `directions` (B, 3) is -1 where a patch was mirrored, 1 where it was not, and 0 on axes that never are.
    A user's `loss` takes precedence over a `compute_losses` method of a user's network, and both over the default.
    """
    if directions is not None:
        targets = targets._replace(boxes=targets.boxes - (directions * network.label_shift).repeat(1, 2)[:, None])
    if loss is not None:
        return loss(network, patches, targets)
    return (getattr(network, "compute_losses", None) or partial(compute_default_losses, network))(patches, targets)


def compute_default_losses(network: Network, patches: Tensor, targets: Targets) -> dict[str, Tensor]:
    """The loss of the built-in detector that `network` derives from. A user's loss may add terms to it."""
    if isinstance(network, NnDetr):
        return _compute_nndetr_losses(network, patches, targets)

    patch = get_patch_size(patches)
    if isinstance(network, Dino):
        criterion = DINO._replace(patch=patch)
        with torch.no_grad():
            denoising_queries = build_denoising_queries(targets, network.denoising_queries, network.classes, patch)
        sets, selected, denoised = network(patches, denoising_queries)
        matched = SetPrediction(*map(torch.cat, zip(selected, sets)))
        return {**compute_set_loss(matched, targets, criterion), **compute_denoising_loss(denoised, targets, criterion)}

    criterion = DETR if isinstance(network, Detr) and network.base_model == "detr" else CONDITIONAL_DETR
    if isinstance(criterion.classes, SoftmaxLoss):
        criterion = criterion._replace(classes=criterion.classes._replace(reduce_counts=targets.reduce_counts))
    return compute_set_loss(network.predict_sets(patches, network.queries), targets, criterion._replace(patch=patch))
