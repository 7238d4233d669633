"""The marginal loss for classes that were not drawn in a case, as a transform of a softmax's logits."""

from __future__ import annotations

import torch
from torch import Tensor

EXCLUDED_LOGIT = -1e4  # a probability of exactly 0; unlike -inf, it stays finite when a loss multiplies it by 0


def marginalise_logits(logits: Tensor, is_unknown: Tensor, *, dim: int, background_index: int) -> Tensor:
    """Return logits whose softmax along `dim` moves the unknown classes' probability to `background_index`.

    The other classes keep their probability. `is_unknown` broadcasts to `logits`.
    """
    unknown_logit = logits.masked_fill(~is_unknown, EXCLUDED_LOGIT).logsumexp(dim, keepdim=True)
    background_logit = torch.logaddexp(logits.narrow(dim, background_index, 1), unknown_logit)
    result = logits.masked_fill(is_unknown, EXCLUDED_LOGIT)
    result.narrow(dim, background_index, 1).copy_(background_logit)
    return result
