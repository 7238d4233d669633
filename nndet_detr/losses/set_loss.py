"""The set prediction loss: Hungarian matching, then class and box terms for each decoder layer."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnattn_core import boxes as box
from nnattn_core.ops.marginal import marginalise_logits
from nndet_detr.losses.matcher import UNMATCHED, match_hungarian
from nndet_detr.losses.targets import Targets
from nndet_detr.models.heads import SetPrediction

# The pairs of a query and an object whose costs are computed at once: within a CPU's cache, or 0.4 GB on a GPU.
CPU_CHUNK_PAIRS, GPU_CHUNK_PAIRS = 2**16, 2**22


class FocalLoss(NamedTuple):
    """Sigmoid focal loss with gamma = 2, and separate weights for positive and negative labels."""

    positive_weight: float
    negative_weight: float

    @staticmethod
    def _compute_focal_term(error_logits: Tensor) -> Tensor:
        """`error_logits` are the logits of the incorrect label."""
        score = error_logits.sigmoid()
        return F.softplus(error_logits) * score * score

    def compute_cost(self, logits: Tensor) -> Tensor:
        """Return the increase in the loss if a query is matched instead of unmatched."""
        positive_term, negative_term = self._compute_focal_term(-logits), self._compute_focal_term(logits)
        return self.positive_weight * positive_term - self.negative_weight * negative_term

    def compute_loss(
        self, logits: Tensor, labels: Tensor, normaliser: Tensor, is_ignored: Tensor | None, is_unknown: Tensor | None
    ) -> Tensor:
        """The sum, divided by `normaliser`. `labels`, shaped like `logits`, is 1 for each matched query and class."""
        negative_weights = self.negative_weight if is_ignored is None else self.negative_weight * ~is_ignored[..., None]
        if is_unknown is not None:
            negative_weights = negative_weights * ~is_unknown[:, None]
        weights = negative_weights + (self.positive_weight - negative_weights) * labels
        return (weights * self._compute_focal_term(logits * (1 - 2 * labels))).sum() / normaliser


class SoftmaxLoss(NamedTuple):
    """Softmax cross-entropy whose last class is "no object", with the weight `no_object_weight`."""

    no_object_weight: float
    reduce_counts: Callable[[Tensor], Tensor] = Targets.reduce_counts

    def compute_cost(self, logits: Tensor) -> Tensor:
        return -logits.softmax(-1)

    def compute_loss(
        self, logits: Tensor, labels: Tensor, normaliser: Tensor, is_ignored: Tensor | None, is_unknown: Tensor | None
    ) -> Tensor:
        """The weighted mean for each layer of (layers, B, Q, classes + 1), summed."""
        is_unmatched = 1 - labels.sum(-1, keepdim=True)
        if is_unknown is not None:
            logits = marginalise_logits(logits, F.pad(is_unknown, (0, 1))[:, None], dim=-1, background_index=-1)
        if is_ignored is not None:
            is_unmatched = is_unmatched * ~is_ignored[..., None]
        weights = torch.cat([labels[..., :-1], self.no_object_weight * is_unmatched], -1).flatten(1)
        totals = self.reduce_counts(weights.sum(1)).clamp(min=box.EPSILON)
        return -((weights * logits.log_softmax(-1).flatten(1)).sum(1) / totals).sum()


class Criterion(NamedTuple):
    """The class term with its weights in matching and in the loss, and the unit of the boxes' L1 term.

    With a `patch` size (3,), centres and sizes are normalised by it, as in the papers. Without, corners are
    normalised by the target's size, so that small and large objects have equal weight.
    """

    classes: FocalLoss | SoftmaxLoss
    cost_weight: float
    loss_weight: float
    patch: Tensor | None = None

    def compute_class_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        normaliser: Tensor,
        is_ignored: Tensor | None = None,
        is_unknown: Tensor | None = None,
    ) -> Tensor:
        """`logits` are (..., B, Q, classes). A query that `is_ignored` (..., B, Q) is never trained as background.

        An unmatched query is never trained against a class that `is_unknown` (B, classes).
        """
        return self.loss_weight * self.classes.compute_loss(logits, labels, normaliser, is_ignored, is_unknown)

    def compute_box_loss(self, boxes: Tensor, targets: Tensor) -> Tensor:
        error = boxes - targets
        if self.patch is None:
            scale = box.get_sizes(targets) + 2  # labels are accurate to about one voxel
            l1 = (error.abs() / box.from_corners(scale, scale)).sum(-1)
        else:
            l1 = 5 * ((box.get_centres(error).abs() + box.get_sizes(error).abs()) / self.patch).sum(-1)
        return l1 + 2 * (1 - box.compute_generalized_iou(boxes, targets))


NNDETR = Criterion(FocalLoss(1, 1), cost_weight=1, loss_weight=2)
DETR = Criterion(SoftmaxLoss(0.1), cost_weight=1, loss_weight=1)
CONDITIONAL_DETR = Criterion(FocalLoss(0.25, 0.75), cost_weight=2, loss_weight=2)
DINO = Criterion(FocalLoss(0.25, 0.75), cost_weight=2, loss_weight=1)


@torch.no_grad()
def compute_matching_cost(prediction: SetPrediction, targets: Targets, criterion: Criterion) -> Tensor:
    """Return the matching cost (layers, B, Q, M)."""
    logits, boxes = prediction
    # Queries are innermost in memory: arithmetic along 6 coordinates is slow, and the solvers read by object.
    class_costs = (criterion.cost_weight * criterion.classes.compute_cost(logits)).transpose(2, 3)
    cost = class_costs.gather(2, targets.classes[None, :, :, None].expand(len(logits), -1, -1, logits.shape[2]))
    boxes, target_boxes = (part.movedim(-1, 0).contiguous().movedim(0, -1) for part in (boxes, targets.boxes))
    chunk_size = max(1, (CPU_CHUNK_PAIRS if cost.device.type == "cpu" else GPU_CHUNK_PAIRS) // logits[..., 0].numel())
    for chunk, chunk_boxes in zip(cost.split(chunk_size, 2), target_boxes.split(chunk_size, 1)):
        chunk += criterion.compute_box_loss(boxes[:, :, None], chunk_boxes[None, :, :, None])
    return cost.transpose(2, 3)


def match_queries(prediction: SetPrediction, targets: Targets, criterion: Criterion) -> Tensor:
    """Return each object's query (layers, B, M), or `UNMATCHED`."""
    return match_hungarian(compute_matching_cost(prediction, targets, criterion), targets.valid)


def compute_set_loss(
    prediction: SetPrediction, targets: Targets, criterion: Criterion, matches: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the class and box losses per object, summed over the decoder layers (DETR's auxiliary losses)."""
    logits, boxes = prediction
    if matches is None:
        matches = match_queries(prediction, targets, criterion)
    # Unmatched objects are masked instead of dropped, so that no shape depends on a value.
    is_matched, queries = matches != UNMATCHED, matches.clamp(min=0)
    label_indices = queries * logits.shape[3] + targets.classes
    labels = torch.zeros_like(logits.flatten(2)).scatter_add_(2, label_indices, is_matched.to(logits.dtype))
    matched_boxes = boxes.gather(2, queries[..., None].expand(-1, -1, -1, 6))
    normaliser, is_ignored = targets.normaliser, targets.is_ignored(box.get_centres(boxes))
    return {
        "class": criterion.compute_class_loss(
            logits, labels.view_as(logits), normaliser, is_ignored, targets.is_unknown
        ),
        "box": (criterion.compute_box_loss(matched_boxes, targets.boxes[None]) * is_matched).sum() / normaliser,
    }
