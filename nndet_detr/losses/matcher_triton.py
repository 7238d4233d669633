"""The assignment problem as a Triton kernel, so that a training step need not wait for the host.

It is the shortest augmenting path method (Crouse 2016) in float64, and breaks ties as scipy does.
Importing this needs Triton.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types.

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _select_lane(values, is_selected):
    return tl.sum(tl.where(is_selected, values, 0), 0)


@triton.jit(do_not_specialize=["batch_size", "query_count", "padded_count"])
def match_kernel(costs, valid, matches, batch_size, query_count, padded_count, LANES: tl.constexpr):
    """One program solves one matrix of `costs` (layers, B, M, Q). The rows are its shorter side, a lane is a column."""
    problem, column = tl.program_id(0), tl.arange(0, LANES)
    is_object = tl.load(valid + problem % batch_size * padded_count + column, column < padded_count, 0)
    object_count = tl.sum(is_object.to(tl.int32), 0)
    rows_are_objects = object_count < query_count
    row_count, column_count = tl.minimum(object_count, query_count), tl.maximum(object_count, query_count)
    row_stride, column_stride = tl.where(rows_are_objects, query_count, 1), tl.where(rows_are_objects, 1, query_count)
    first_row = costs + problem.to(tl.int64) * padded_count * query_count + column * column_stride

    # A row's potential is stored at the column that the row is assigned to.
    assigned_row = tl.full((LANES,), -1, tl.int32)
    row_potential, column_potential = tl.zeros((LANES,), tl.float64), tl.zeros((LANES,), tl.float64)
    for new_row in range(row_count):
        distance, predecessor = tl.full((LANES,), float("inf"), tl.float64), tl.full((LANES,), -1, tl.int32)
        # scipy scans a list of the unvisited columns, and a column's rank in it decides ties.
        is_open, rank, open_count = column < column_count, column_count - 1 - column, column_count
        row, current = tl.full((), 0, tl.int32) + new_row, tl.full((), -1, tl.int32)
        shortest = tl.zeros((), tl.float64)
        while row >= 0:
            cost = tl.load(first_row + row * row_stride, is_open, 0.0).to(tl.float64)
            reduced = shortest + cost - _select_lane(row_potential, column == current) - column_potential
            is_closer = is_open & (reduced < distance)
            distance, predecessor = tl.where(is_closer, reduced, distance), tl.where(is_closer, current, predecessor)
            shortest = tl.min(tl.where(is_open, distance, float("inf")), 0)
            # Among the nearest columns, the last unassigned one wins, or else the first.
            priority = tl.where(assigned_row < 0, LANES + rank, LANES - 1 - rank)
            current = tl.max(tl.where(is_open & (distance == shortest), priority * LANES + column, 0), 0) % LANES
            row = _select_lane(assigned_row, column == current)
            is_open, open_count = is_open & (column != current), open_count - 1
            rank = tl.where(is_open & (rank == open_count), _select_lane(rank, column == current), rank)
        change = tl.where(is_open | (column >= column_count), 0.0, shortest - distance)
        row_potential += change
        column_potential -= change
        while current >= 0:
            previous = _select_lane(predecessor, column == current)
            moved_row = tl.where(previous < 0, new_row, _select_lane(assigned_row, column == previous)).to(tl.int32)
            moved_potential = tl.where(previous < 0, shortest, _select_lane(row_potential, column == previous))
            assigned_row = tl.where(column == current, moved_row, assigned_row)
            row_potential = tl.where(column == current, moved_potential, row_potential)
            current = previous

    objects, queries = (
        tl.where(rows_are_objects, assigned_row, column),
        tl.where(rows_are_objects, column, assigned_row),
    )
    tl.store(matches + problem * padded_count + objects, queries.to(tl.int64), assigned_row >= 0)


def match_on_device(cost: Tensor, valid: Tensor) -> Tensor:
    """Equal to `match_on_host`, for finite float32 costs."""
    layer_count, batch_size, query_count, padded_count = cost.shape
    matches = torch.full((layer_count, batch_size, padded_count), -1, device=cost.device)
    lanes = max(32, triton.next_power_of_2(max(query_count, padded_count)))
    inputs = cost.transpose(2, 3).contiguous(), valid.contiguous()
    with torch.cuda.device_of(cost):  # Triton launches on the current device
        match_kernel[(layer_count * batch_size,)](
            *inputs, matches, batch_size, query_count, padded_count, lanes, num_warps=min(max(lanes // 256, 1), 16)
        )
    return matches
