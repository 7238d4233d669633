"""Hungarian (bipartite) matching of queries to objects."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from nnattn_core.ops.fast_paths import verify_fast_path

MAX_COST = 1e6
UNMATCHED = -1


def match_hungarian(cost: Tensor, valid: Tensor) -> Tensor:
    """Return the minimum-cost assignment for each layer and patch, from `cost` (layers, B, Q, M) and `valid` (B, M).

    The result is each object's query index (layers, B, M). Padding is `UNMATCHED`, as are the objects of highest
    cost if there are more objects than queries.
    """
    cost = cost.float().nan_to_num(MAX_COST, MAX_COST, -MAX_COST)
    on_device = cost.is_cuda and verify_device_matcher(cost.device, cost.shape[2])
    return (_match_on_device if on_device else match_on_host)(cost, valid)


def match_on_host(cost: Tensor, valid: Tensor) -> Tensor:
    # Padding is marked in the cost itself, so that a step needs one transfer from the device.
    costs = cost.transpose(2, 3).masked_fill(~valid[..., None], np.inf).cpu().numpy()
    matches = np.full(costs.shape[:3], UNMATCHED, np.int64)
    for layer, patch in np.ndindex(*costs.shape[:2]):
        matrix = costs[layer, patch]
        queries, objects = linear_sum_assignment(matrix[np.isfinite(matrix[:, 0])].T)
        matches[layer, patch, objects] = queries
    return torch.from_numpy(matches).to(cost.device, non_blocking=True)


def _match_on_device(cost: Tensor, valid: Tensor) -> Tensor:
    from nndet_detr.losses.matcher_triton import match_on_device  # here, because Triton may be missing

    return match_on_device(cost, valid)


@lru_cache(maxsize=None)
def verify_device_matcher(device: torch.device, query_count: int) -> bool:
    """Whether the kernel for this many queries gives scipy's pairs, on random and on tied costs."""
    object_count = min(query_count, 12)
    cost = torch.rand(2, 3, query_count, object_count, generator=torch.Generator().manual_seed(0))
    cost[1] = (3 * cost[1]).floor()
    valid = torch.arange(object_count) < torch.tensor([[object_count], [object_count // 2], [0]])
    return verify_fast_path(
        "matching",
        lambda: [_match_on_device(cost.to(device), valid.to(device))],
        lambda: [match_on_host(cost, valid)],
        0,
    )
