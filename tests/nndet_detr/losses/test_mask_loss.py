import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from nnattn_core.boxes import Detections
from nndet_detr.losses.mask_loss import SegmentationLoss, compute_mask_losses
from nndet_detr.losses.targets import IGNORED, pad_targets
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.models.mask_head import SHAPE_NODES, MaskPrediction, to_cells, to_voxels
from nndet_detr.pipeline.mask_decoding import decode_masks
from nndet_detr.planning.plan import MODELS
from tests.helpers import build_tiny_plan, draw_boxes, generate_triples


def build_targets(shape, boxes, classes):
    instances = torch.from_numpy(draw_boxes(shape, boxes, range(1, len(boxes) + 1))).short()[None, None]
    return pad_targets([torch.tensor(boxes).float()], [torch.tensor(classes)])._replace(instances=instances)


@given(generate_triples(st.integers(1, 9)), generate_triples(st.integers(1, 4)))
def test_cells_hold_every_voxel_once(shape, stride):
    image = torch.arange(1, 2 * shape.prod() + 1).view(1, 2, *shape)
    cells = to_cells(image, stride.tolist(), 0)
    assert cells.shape[2:5] == tuple(stride) and cells.count_nonzero() == image.numel()
    assert torch.equal(to_voxels(cells, shape), image)


@given(st.integers(0, 1000))
def test_the_explicit_gradient_equals_autograd(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = (2 * torch.randn(2, 3, 40, generator=generator)).requires_grad_()
    is_known = torch.rand(2, 1, 40, generator=generator) > 0.2
    labels = (torch.rand(2, 3, 40, generator=generator) > 0.7) & is_known
    probabilities = logits.sigmoid() * is_known
    cross_entropy = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none") * is_known
    dice = (2 * (probabilities * labels).sum((0, 2)) + 1) / ((probabilities + labels).sum((0, 2)) + 1)
    expected, actual = cross_entropy.mean((0, 2)) + 1 - dice, SegmentationLoss.apply(logits, labels, is_known)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    weights = torch.tensor([1.0, -2, 0.5])
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, weights) for loss in (actual, expected)))


@pytest.mark.parametrize("channel_count", [1, 2])
def test_the_dense_loss_vanishes_for_the_right_channels_only(channel_count):
    targets = build_targets((9, 10, 11), [[1, 1, 1, 4, 5, 6], [5, 5, 5, 9, 8, 11]], [1, 2])
    labels = torch.cat([targets.instances == 2, targets.instances == 1], 1)
    labels = labels.any(1, keepdim=True) if channel_count == 1 else labels

    def compute_dense_loss(labels):
        prediction = MaskPrediction(torch.zeros(1, 2, *[SHAPE_NODES] * 3), to_cells(40.0 * labels - 20, [1, 2, 2], 20))
        return compute_mask_losses(prediction, targets.boxes, torch.tensor([[0, 1]]), targets)["dense_mask"]

    assert compute_dense_loss(labels) < 1e-3 and compute_dense_loss(labels.flip(1, 2)) > 1


def test_shapes_learn_to_separate_touching_objects_of_one_class():
    shape, boxes = (20, 22, 24), [[2, 3, 4, 10, 13, 16], [10, 3, 4, 17, 13, 16]]
    targets = build_targets(shape, boxes, [0, 0])
    class_maps, shapes = 6.0 * (targets.instances > 0) - 3, torch.zeros(1, 2, *[SHAPE_NODES] * 3, requires_grad=True)

    def count_wrong_voxels():
        detections = Detections(np.array(boxes, float), np.zeros(2, int), np.ones(2), shapes[0].detach().numpy())
        masks = decode_masks(detections, class_maps[0].numpy(), np.array([0, 0, 0, *shape]), shape).masks
        instances = targets.instances[0, 0].numpy()
        return sum(((m.values > 0) != (instances[m.region] == index)).sum() for index, m in enumerate(masks, 1))

    initial_count, optimizer = count_wrong_voxels(), torch.optim.Adam([shapes], 0.5)
    prediction = MaskPrediction(shapes, to_cells(class_maps, [2, 2, 2], 0))
    for jitter in 0.4 * torch.randn(60, 1, 2, 6, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        compute_mask_losses(prediction, targets.boxes + jitter, torch.tensor([[0, 1]]), targets)[
            "query_mask"
        ].backward()
        optimizer.step()
    assert initial_count > 600 and count_wrong_voxels() < initial_count / 10


@pytest.mark.parametrize("model", MODELS)
def test_ignored_voxels_are_not_trained_as_background(model):
    plan = build_tiny_plan(model, mask_channels=2 * (model == "nndetr"))
    network, patches = build_network(plan, 1, 2), torch.randn(1, 1, *plan.patch_size)
    targets = pad_targets([torch.zeros(0, 6)], [torch.zeros(0)])

    def compute_gradient_norm(value):
        network.zero_grad()
        instances = torch.full(patches.shape, value, dtype=torch.int16)
        losses = compute_detector_losses(network, patches, targets._replace(instances=instances))
        sum(loss for name, loss in losses.items() if "denoising" not in name).backward()  # those queries are synthetic
        return sum(parameter.grad.norm() for parameter in network.parameters() if parameter.grad is not None)

    assert compute_gradient_norm(IGNORED) == 0 < compute_gradient_norm(0)
