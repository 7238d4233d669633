"""What is particular to DETR, Conditional DETR and DINO."""

import math

import pytest
import torch

from nnattn_core import boxes as box
from nnattn_core.training.optimizers import compute_learning_rate_factor, make_optimizer
from nndet_detr.losses import set_loss
from nndet_detr.losses.denoising import build_denoising_queries, compute_denoising_loss
from nndet_detr.losses.set_loss import compute_set_loss
from nndet_detr.losses.targets import pad_targets
from nndet_detr.models import build_network
from nndet_detr.models.conditional_detr import ConditionalAttention
from nndet_detr.models.dino import build_attention_mask
from nndet_detr.models.heads import SetPrediction, normalise_boxes
from nndet_detr.models.position_encoding import encode_map_positions
from tests.helpers import build_tiny_plan

PATCH = torch.tensor([16.0, 24, 32])
BOXES = torch.tensor([[4.0, 6, 8, 10, 14, 18], [8, 12, 20, 12, 18, 26]])
TARGETS = pad_targets([BOXES, BOXES[:1]], [torch.tensor([0, 1]), torch.tensor([1])])


@pytest.fixture
def patches():
    torch.manual_seed(0)
    return torch.randn(2, 1, 16, 24, 32)


def perturb_weights(network):
    """Add noise to all parameters, so that no head is zero, as after training."""
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize(("width", "per_axis"), [(120, 40), (128, 44)])
def test_the_position_encoding(width, per_axis):
    encoding = encode_map_positions(torch.empty(1, 1, 2, 4, 8), width)[0].view(2, 4, 8, width)
    angle = 2 * math.pi * 3 / 4 / 10000 ** (2 * 5 / per_axis)
    assert encoding[1, 2, 6, per_axis + 10 : per_axis + 12].tolist() == pytest.approx(
        [math.sin(angle), math.cos(angle)]
    )


def test_the_papers_losses_on_one_object():
    target, boxes = pad_targets([BOXES[:1]], [torch.zeros(1)]), BOXES[None, None] + torch.tensor([2.0, 0, 0, 2, 0, 0])
    softmax = compute_set_loss(
        SetPrediction(torch.tensor([[[[0.8, 0.2], [0.4, 0.6]]]]).log(), boxes),
        target,
        set_loss.DETR._replace(patch=PATCH),
    )
    assert softmax["class"].item() == pytest.approx(-(math.log(0.8) + 0.1 * math.log(0.6)) / 1.1)
    assert softmax["box"].item() == pytest.approx(5 * 2 / 16 + 2 * (1 - 4 / 8))
    focal = compute_set_loss(
        SetPrediction(torch.tensor([[[[0.8], [0.4]]]]).logit(), boxes), target, set_loss.CONDITIONAL_DETR
    )
    assert focal["class"].item() == pytest.approx(-2 * (0.25 * 0.2**2 * math.log(0.8) + 0.75 * 0.4**2 * math.log(0.6)))


def test_conditional_scores_are_a_content_product_plus_a_spatial_product():
    attention = ConditionalAttention(build_tiny_plan("conditional-detr"), is_first_layer=False)
    (state, other_state, spatial, other_spatial), (memory, encoding) = (
        torch.randn(4, 1, 5, 32),
        torch.randn(2, 1, 7, 32),
    )

    def compute_spatial_effect(content):
        pairs = (
            attention.project_queries_and_keys(content, None, spatial_query, memory, encoding)
            for spatial_query in (spatial, other_spatial)
        )
        return torch.sub(*(queries @ keys.mT / 4 for queries, keys in pairs))

    assert compute_spatial_effect(state).abs().max() > 0.1
    assert torch.allclose(compute_spatial_effect(state), compute_spatial_effect(other_state), atol=1e-5)


def test_conditional_boxes_start_on_their_reference_points_in_every_layer(patches):
    network = build_network(build_tiny_plan("conditional-detr"), 1, 2)
    logits, boxes = network(patches)
    assert torch.allclose(
        box.get_centres(boxes) / PATCH, network.reference(network.query_positions.weight).sigmoid(), atol=1e-5
    )
    assert 0.005 < logits.sigmoid().median() < 0.02


def test_dino_starts_on_its_anchors_with_low_scores(patches):
    sets, selected, _ = build_network(build_tiny_plan("dino"), 1, 2)(patches)
    assert torch.allclose(sets.boxes, selected.boxes, atol=1e-4)
    fractions = normalise_boxes(sets.boxes, patches)
    level = (fractions[..., 3:] / 0.05).log2()
    cell = box.get_centres(sets.boxes) / (torch.tensor([2, 4, 4]) * 2**level) - 0.5
    assert torch.allclose(level, level.round(), atol=1e-3)
    assert torch.allclose(cell, cell.round(), atol=1e-2)
    assert 0.01 < fractions.min() < fractions.max() < 0.99
    assert 0.005 < sets.logits.sigmoid().median() < 0.02


def test_look_forward_twice_reaches_the_previous_layer_and_never_query_selection(patches):
    network, deltas = perturb_weights(build_network(build_tiny_plan("dino", decoder_layers=3), 1, 2)), []
    for head in (network.token_regress, network.regress):
        head.register_forward_hook(lambda module, inputs, output: deltas.append(output))
    boxes = network(patches).sets.boxes
    for layer, reached in enumerate([[1], [1, 2], [2, 3]]):
        gradients = torch.autograd.grad(boxes[layer].sum(), deltas, retain_graph=True, allow_unused=True)
        assert [n for n, gradient in enumerate(gradients) if gradient is not None and gradient.any()] == reached


def test_denoising_queries_do_not_change_the_matching_queries(patches):
    network = perturb_weights(build_network(build_tiny_plan("dino"), 1, 2)).eval()
    without_denoising, with_denoising = (
        network(patches),
        network(patches, build_denoising_queries(TARGETS, 8, 2, PATCH)),
    )
    assert with_denoising.denoised.boxes.shape == (2, 2, 8, 6)
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(without_denoising.sets, with_denoising.sets))


def test_denoising_groups_attend_to_the_matching_queries_but_not_each_other():
    assert (~build_attention_mask(1, torch.tensor([0, 0, 1]))).tolist() == [
        [1, 0, 0, 0],
        [1, 1, 1, 0],
        [1, 1, 1, 0],
        [1, 0, 0, 1],
    ]


def test_positive_denoising_queries_have_less_noise_than_negative_ones():
    torch.manual_seed(0)
    denoising = build_denoising_queries(TARGETS, 2000, 2, PATCH)
    moved = (denoising.boxes[0].view(500, 2, 2, 6) - BOXES).abs() / (0.2 * box.get_sizes(BOXES).repeat(1, 2))
    assert 0.99 < moved[:, 0].max() < 1.001
    assert 0.999 < moved[:, 1].min() < moved[:, 1].max() < 2.001
    assert (denoising.classes[0].view(-1, 2) != torch.arange(2)).float().mean() == pytest.approx(0.25 / 2, abs=0.03)
    assert len(build_denoising_queries(TARGETS, 1, 2, PATCH).groups) == 4


def test_the_denoising_loss_of_exact_predictions_is_zero():
    logits = torch.full((1, 2, 3, 2, 2, 2), -20.0)
    logits[:, 0, :, 0, 0, 0] = logits[:, 0, :, 0, 1, 1] = logits[:, 1, :, 0, 0, 1] = 20
    boxes = TARGETS.boxes.repeat(1, 6, 1)[None]
    assert (
        sum(compute_denoising_loss(SetPrediction(logits.flatten(2, 4), boxes), TARGETS, set_loss.DINO).values()) < 1e-4
    )
    swapped = compute_denoising_loss(SetPrediction(logits.flip(3).flatten(2, 4), boxes), TARGETS, set_loss.DINO)
    assert swapped["denoising_class"].item() == pytest.approx(20)


def test_the_papers_optimiser_clips_and_decays_polynomially():
    plan, layer = build_tiny_plan(optimizer="adamw", gradient_clip=0.1), torch.nn.Linear(4, 4)
    (100 * layer.weight.sum()).backward()
    make_optimizer(layer, plan).step()
    assert layer.weight.grad.norm() == pytest.approx(0.1)
    assert compute_learning_rate_factor(plan, 75) == pytest.approx(0.25**0.9)
