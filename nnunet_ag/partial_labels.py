"""Leaving the classes that were not drawn in a case out of nnU-Net's losses."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from nnattn_core.ops.marginal import EXCLUDED_LOGIT, marginalise_logits


def mask_unknown_classes(
    logits: Tensor | list[Tensor], targets: Any, is_unknown: Tensor, *, has_regions: bool = False
) -> tuple[Any, Any]:
    """Return the `logits` (B, outputs, ...) and `targets` to give to a Dice or cross-entropy loss.

    An output that `is_unknown` (B, outputs) gets a probability of 0 and an empty target, so it adds nothing to the
    sums of Dice. In a softmax, its probability goes to the background. With deep supervision, the first two are lists.
    `targets` are labels (B, 1, ...), or with `has_regions` a mask for each region and, last, for the ignore label.
    """
    if not isinstance(logits, Tensor):
        pairs = [mask_unknown_classes(*pair, is_unknown, has_regions=has_regions) for pair in zip(logits, targets)]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    shape = len(logits), -1, *[1] * (logits.dim() - 2)
    if not has_regions:
        return marginalise_logits(logits, is_unknown.view(shape), dim=1, background_index=0), targets
    is_unknown_target = F.pad(is_unknown, (0, targets.shape[1] - logits.shape[1])).view(shape)
    return logits.masked_fill(is_unknown.view(shape), EXCLUDED_LOGIT), targets.masked_fill(is_unknown_target, 0)
