import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.training.optimizers import compute_learning_rate_factor, compute_orthogonal_update, make_optimizer
from nndet_detr.losses import set_loss
from nndet_detr.losses.matcher import match_hungarian
from nndet_detr.losses.proposal_loss import assign_cells
from nndet_detr.losses.set_loss import compute_set_loss
from nndet_detr.losses.targets import pad_targets
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.models.heads import SetPrediction
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.models.query_selection import gather_rows
from nndet_detr.planning.plan import MODELS
from tests.helpers import build_tiny_plan, draw_boxes, generate_boxes


def generate_random_boxes(*shape):
    return box.from_centres(4 + 8 * torch.rand(*shape, 3), 1 + 6 * torch.rand(*shape, 3))


def generate_random_targets(*counts):
    return pad_targets([generate_random_boxes(n) for n in counts], [torch.randint(2, (n,)) for n in counts])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@given(st.integers(1, 4), st.integers(0, 4), st.integers(0, 999))
def test_the_matcher_equals_brute_force(queries, objects, seed):
    cost = torch.rand(1, 1, queries, 5, generator=torch.Generator().manual_seed(seed))
    matches = match_hungarian(cost, torch.arange(5)[None] < objects)[0, 0]
    rows, columns = matches[matches >= 0], (matches >= 0).nonzero()[:, 0]
    matrix = cost[0, 0, :, :objects] if queries <= objects else cost[0, 0, :, :objects].T
    choices = itertools.permutations(range(matrix.shape[1]), len(matrix))
    best = min(sum(matrix[row, column].item() for row, column in enumerate(choice)) for choice in choices)
    assert len(rows) == min(queries, objects)
    assert cost[0, 0, rows, columns].sum().item() == pytest.approx(best)


@pytest.mark.parametrize("criterion", [set_loss.NNDETR, set_loss.DETR._replace(patch=torch.tensor(16)), set_loss.DINO])
def test_the_set_loss_ignores_the_order_of_queries_and_objects(criterion):
    logits, boxes, order = torch.randn(2, 1, 9, 3), generate_random_boxes(2, 1, 9), torch.randperm(9)
    targets = generate_random_targets(4)
    shuffled = pad_targets([targets.boxes[0].flip(0)], [targets.classes[0].flip(0)])
    before = compute_set_loss(SetPrediction(logits, boxes), targets, criterion)
    after = compute_set_loss(SetPrediction(logits[:, :, order], boxes[:, :, order]), shuffled, criterion)
    assert all(torch.isclose(before[key], after[key]) for key in before)


@pytest.mark.parametrize("counts", [(0, 0), (0, 3), (20, 1)])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_empty_and_overfull_patches_give_finite_gradients(model, counts, mixed):
    network, targets = build_network(build_tiny_plan(model), channels=2, classes=2), generate_random_targets(*counts)
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        scores, boxes = network.detect(patches := torch.randn(2, 2, 16, 20, 17))
        losses = compute_detector_losses(network, patches, targets, torch.ones(2, 3))
    sum(losses.values()).backward()
    assert (scores.shape, boxes.shape) == ((2, 12, 2), (2, 12, 6))
    assert boxes.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.fixture(scope="module")
def proposals():
    with torch.no_grad():
        return NnDetr(build_tiny_plan(), 1, 1).eval()(torch.zeros(1, 1, 16, 24, 32))[1]


@given(generate_boxes((16, 24, 32)))
def test_every_object_gets_cells_around_its_centre(proposals, bounds):
    proposals = proposals._replace(regress=0 * proposals.regress)
    cells, is_assigned = assign_cells(proposals, pad_targets([torch.tensor(bounds)[None]], [torch.zeros(1)]))
    cells = cells[is_assigned][None]
    offsets = box.get_centres(proposals.decode_boxes(cells)) - torch.tensor(box.get_centres(bounds))
    assert cells.numel() == len(cells.unique()) > 0
    assert (offsets.abs() <= proposals.strides[proposals.find_levels(cells)]).all()


@given(st.integers(1, 40), st.integers(0, 999))
def test_a_contested_cell_goes_to_the_nearest_object(proposals, count, seed):
    torch.manual_seed(seed)
    centres = (8 + 4 * torch.rand(count, 3)).mul(4).round() / 4  # rounding makes ties
    targets = pad_targets([box.from_centres(centres, torch.full((3,), 4.0))], [torch.zeros(count)])
    proposals = proposals._replace(regress=0 * proposals.regress)
    cells, is_assigned = (part.flatten(1) for part in assign_cells(proposals, targets))
    offsets = box.get_centres(proposals.decode_boxes(cells))[0] - centres.repeat_interleave(4, 0)
    distances = offsets.square().sum(-1)
    is_closer = (cells == cells.T) & (distances < distances[:, None])
    assert torch.equal(is_assigned[0], ~is_closer.any(1))


@pytest.mark.parametrize("chunk_pairs", [1, 100, 2**16])
def test_the_matching_cost_is_that_of_each_pair_in_chunks_of_any_size(monkeypatch, chunk_pairs):
    monkeypatch.setattr(set_loss, "CPU_CHUNK_PAIRS", chunk_pairs)
    logits, boxes, targets = torch.randn(2, 2, 9, 2), generate_random_boxes(2, 2, 9), generate_random_targets(5, 5)
    cost = set_loss.compute_matching_cost(SetPrediction(logits, boxes), targets, set_loss.NNDETR)
    for patch, index in itertools.product(range(2), range(5)):
        class_cost = set_loss.NNDETR.classes.compute_cost(logits[:, patch, :, targets.classes[patch, index]])
        box_cost = set_loss.NNDETR.compute_box_loss(boxes[:, patch], targets.boxes[patch, index])
        torch.testing.assert_close(cost[:, patch, :, index], class_cost + box_cost)


def test_small_objects_go_to_fine_levels_and_large_ones_to_coarse(proposals):
    targets = pad_targets([torch.tensor([[4.0, 4, 4, 6, 6, 6], [1, 1, 1, 15, 23, 30]])], [torch.zeros(2)])
    assert proposals.find_levels(assign_cells(proposals, targets)[0])[0, :, 0].tolist() == [0, 2]


def test_orthogonalisation_equalises_the_singular_values():
    values = torch.linalg.svdvals(compute_orthogonal_update(torch.randn(2, 16, 50) * torch.logspace(0, 1, 16)[:, None]))
    assert 0.6 < values.min() < values.max() < 1.3


@pytest.mark.parametrize("steps", [1, 50, 5000])
def test_the_learning_rate_is_positive_in_every_step(steps):
    factors = np.array([compute_learning_rate_factor(build_tiny_plan(steps=steps), step) for step in range(steps)])
    assert 0 < factors.min() <= factors[-1] < 0.05
    assert factors.max() <= 1


@pytest.mark.parametrize("model", MODELS)
def test_each_model_overfits_two_patches(model):
    plan, target_boxes = (
        build_tiny_plan(model, steps=150),
        torch.tensor([[[2, 3, 4, 8, 9, 12], [9, 14, 20, 14, 21, 26]], [[8, 2, 18, 15, 9, 27], [1, 13, 3, 7, 22, 10]]]),
    )
    patches = torch.from_numpy(
        np.stack([draw_boxes(plan.patch_size, boxes.tolist(), [2, -2]) for boxes in target_boxes])[:, None]
    ).float()
    network, targets = build_network(plan, 1, 2), pad_targets(list(target_boxes), [torch.arange(2)] * 2)
    optimizer = make_optimizer(network, plan)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: compute_learning_rate_factor(plan, step))
    for _ in range(plan.steps):
        optimizer.zero_grad()
        sum(compute_detector_losses(network, patches, targets).values()).backward()
        optimizer.step()
        schedule.step()
    scores, boxes = network.eval().detect(patches)
    assert box.compute_iou(gather_rows(boxes, scores.argmax(1)), target_boxes).min() > 0.7
