import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nnattn_core import boxes as box
from nndet_detr.models.neighbourhoods import NEIGHBOUR_COUNT, Neighbourhoods, find_neighbourhoods
from nndet_detr.models.nndetr import NnDetr, compute_iou_with_higher_scored
from nndet_detr.planning.plan import ALL_PAIRS_QUERIES
from tests.helpers import build_tiny_plan


def generate_query_boxes(query_count, extent, seed):
    """Two patches with four queries for each object, and objects that fill about a third of `extent`."""
    generator, extent = torch.Generator().manual_seed(seed), torch.tensor(extent, dtype=torch.float32)
    size = (extent.prod() / query_count) ** (1 / 3)
    centres = (extent * torch.rand(2, query_count, 3, generator=generator))[:, torch.arange(query_count) // 4]
    offsets, scales = 0.1 * torch.randn(2, *centres.shape, generator=generator)
    return box.from_centres(centres + size * offsets, size * scales.exp())


@settings(max_examples=15)
@given(st.integers(ALL_PAIRS_QUERIES + 1, 3000), st.booleans(), st.integers(0, 999))
def test_blocks_hold_every_query_and_stay_within_their_patch(query_count, is_degenerate, seed):
    boxes = generate_query_boxes(query_count, (32, 32, 32), seed) * (not is_degenerate)
    neighbourhoods, ids = find_neighbourhoods(boxes), torch.arange(2 * query_count).view(2, -1, 1)
    members, neighbours = neighbourhoods.gather_members(ids), neighbourhoods.gather_neighbours(ids)
    assert torch.equal(neighbourhoods.restore_order(members), ids)
    assert (neighbours // query_count == members[:, :1] // query_count).all()
    assert neighbours.shape[1] == NEIGHBOUR_COUNT


@pytest.mark.parametrize("extent", [(32, 32, 32), (16, 64, 48)])
def test_a_duplicate_among_many_queries_has_the_iou_of_all_pairs(extent):
    boxes = generate_query_boxes(1100, extent, 0)
    boxes[:, :4] = torch.tensor([[2.0, 2, 2, 14, 28, 28]]) + torch.arange(4)[:, None] / 2  # one large object
    logits = torch.randn(2, 1100, 1, generator=torch.Generator().manual_seed(0))
    actual = compute_iou_with_higher_scored(boxes, logits, find_neighbourhoods(boxes))
    expected = compute_iou_with_higher_scored(boxes, logits, Neighbourhoods())
    is_duplicate = expected[..., 0] > 0.2
    assert is_duplicate.float().mean() > 0.7
    assert torch.equal(actual[..., 0][is_duplicate], expected[..., 0][is_duplicate])
    assert torch.isclose(actual, expected).float().mean() > 0.99


def test_up_to_the_limit_a_patch_is_one_block():
    boxes = generate_query_boxes(ALL_PAIRS_QUERIES, (32, 32, 32), 0)
    assert find_neighbourhoods(boxes).gather_neighbours(boxes) is boxes


def test_finding_neighbourhoods_reads_no_value():
    assert find_neighbourhoods(torch.zeros(2, 2048, 6, device="meta")).neighbours.shape == (128, NEIGHBOUR_COUNT)


def test_the_decoders_products_are_linear_in_the_queries():
    network, flop_counts = NnDetr(build_tiny_plan(decoder_layers=1), 1, 1), []
    maps = network.encode_patches(torch.zeros(1, 1, 16, 24, 32))[0]
    for query_count in (1024, 2048):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the CPU's kernel is not counted
            network.decode_queries(maps, query_count)
        flop_counts.append(counter.get_total_flops())
    assert 1.9 < flop_counts[1] / flop_counts[0] <= 2
