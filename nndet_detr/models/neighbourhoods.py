"""The queries that each query is compared with, so that nnDETR's decoder takes linear time in the query count."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnattn_core import boxes as box
from nnattn_core.ops.fast_paths import is_exporting
from nndet_detr.planning.plan import ALL_PAIRS_QUERIES

BLOCK_SIZE, NEIGHBOUR_COUNT = 32, 256  # the queries of a block, and the neighbours that they share


class Neighbourhoods(NamedTuple):
    """Blocks of adjacent queries, as indices into the flattened (B, Q).

    `members` (blocks, BLOCK_SIZE) has the queries of each block, `neighbours` (blocks, n) the queries nearest to it,
    and `positions` (B, Q) each query's index in the flattened `members`. All are None if a patch is one block.
    """

    members: Tensor | None = None
    neighbours: Tensor | None = None
    positions: Tensor | None = None

    def gather_members(self, values: Tensor) -> Tensor:
        """(B, Q, c) as (blocks, BLOCK_SIZE, c)."""
        return _select_rows(values, self.members)

    def gather_neighbours(self, values: Tensor) -> Tensor:
        """(B, Q, c) as (blocks, n, c)."""
        return _select_rows(values, self.neighbours)

    def restore_order(self, values: Tensor) -> Tensor:
        """The inverse of `gather_members`."""
        return _select_rows(values, self.positions)


def _select_rows(values: Tensor, indices: Tensor | None) -> Tensor:
    if indices is None:
        return values
    if is_exporting():  # one ONNX node, with no arithmetic on shapes
        return torch.embedding(values.flatten(0, 1), indices)
    return values.flatten(0, 1).index_select(0, indices.flatten()).view(*indices.shape, values.shape[2])


def _sort_spatially(points: Tensor, point_count: Tensor) -> Tensor:
    """Return the order (B, Q) of a serpentine path through `points` (B, Q, 3), on which each block is compact.

    The points are split into slabs of equal count, and those into rows, as in sort-tile-recursive packing.
    """
    z, y, x = points.argsort(1).argsort(1).unbind(2)  # ranks, so that the keys below are exact
    split_count = (point_count / BLOCK_SIZE + 0.5).pow(1 / 3).ceil().long()

    def compute_keys(ranks: Tensor, part_count: Tensor, next_ranks: Tensor) -> Tensor:
        parts = torch.div(ranks * part_count, point_count, rounding_mode="trunc")
        return parts * 2 * point_count + (1 - 2 * (parts % 2)) * next_ranks

    ranks = compute_keys(z, split_count, y).argsort(1).argsort(1)
    return compute_keys(ranks, split_count * split_count, x).argsort(1)


def _compute_exported_sizes(query_count: int, count: Tensor) -> tuple[Any, Any]:
    """Return the block and neighbour counts as symbolic integers, since an export cannot branch on `query_count`.

    They are read from `count`, the same number as a tensor, because expressions of a symbol are slow to capture.
    """
    block_count = ((count + BLOCK_SIZE - 1) // BLOCK_SIZE).item()
    neighbour_count = torch.where(count <= ALL_PAIRS_QUERIES, count, NEIGHBOUR_COUNT).item()
    for condition in (block_count >= 1, neighbour_count >= 1, neighbour_count <= query_count):
        torch._check(condition)
    return block_count, neighbour_count


@torch.no_grad()
def find_neighbourhoods(boxes: Tensor) -> Neighbourhoods:
    """Group the queries by their `boxes` (B, Q, 6). Up to `ALL_PAIRS_QUERIES`, all of a patch are neighbours.

    No shape depends on a value, and no value is read on the host.
    """
    (batch_size, query_count, _), device = boxes.shape, boxes.device
    if not is_exporting() and query_count <= ALL_PAIRS_QUERIES:
        return Neighbourhoods()
    count = torch.ones(query_count, dtype=torch.long, device=device).sum()
    block_count, neighbour_count = (
        _compute_exported_sizes(query_count, count)
        if is_exporting()
        else (-(-query_count // BLOCK_SIZE), NEIGHBOUR_COUNT)
    )
    centres, first_rows = box.get_centres(boxes), torch.arange(batch_size, device=device)[:, None] * count
    order = _sort_spatially(centres, count)
    # The last block repeats its last query.
    slots = torch.minimum(torch.arange(block_count * BLOCK_SIZE, device=device), count - 1)
    members = (order.index_select(1, slots) + first_rows).view(batch_size, block_count, BLOCK_SIZE)

    # The gap between a box and the bounds of a block's centres is negative if they intersect.
    block_centres = _select_rows(centres, members).permute(3, 0, 1, 2).contiguous()
    low, high = boxes.permute(2, 0, 1).contiguous()[:, :, None].chunk(2)
    gaps = torch.maximum(low - block_centres.amax(3, True), block_centres.amin(3, True) - high).amax(0)
    neighbours = gaps.topk(neighbour_count, largest=False, sorted=False).indices + first_rows[:, None]
    positions = order.argsort(1) + torch.arange(batch_size, device=device)[:, None] * (block_count * BLOCK_SIZE)
    return Neighbourhoods(members.flatten(0, 1), neighbours.flatten(0, 1), positions)
