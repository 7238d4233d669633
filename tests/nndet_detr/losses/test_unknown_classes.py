from dataclasses import replace

import numpy as np
import pytest
import torch

from nnattn_core.data.objects import ObjectRule
from nnattn_core.device import CPU
from nndet_detr.losses import total
from nndet_detr.losses.mask_loss import compute_mask_losses
from nndet_detr.losses.set_loss import DETR
from nndet_detr.losses.targets import pad_targets
from nndet_detr.models import build_network
from nndet_detr.models.mask_head import SHAPE_NODES, MaskPrediction
from nndet_detr.pipeline.fitting import pad_batch
from nndet_detr.pipeline.instance_maps import assign_layers
from nndet_detr.pipeline.sampling import BatchDataset
from nndet_detr.planning.plan import MODELS
from tests.helpers import build_tiny_plan, draw_boxes
from tests.nndet_detr.losses.test_mask_loss import build_targets
from tests.nndet_detr.pipeline.test_sampling import prepare_mask_case

BOX = [2, 3, 4, 8, 9, 12]


def list_class_rows(network, class_index):
    """Return the gradients of the biases that produce one class's logits, in every head."""
    rows = []
    for name, parameter in network.named_parameters():
        if name.endswith("bias") and ("classify" in name or name.startswith("selection.heads")):
            is_class_map = name.startswith("mask_head")
            gradient = parameter.grad.view(2, -1) if is_class_map else parameter.grad
            rows += [] if "selection.heads" in name and not gradient.any() else [gradient[class_index]]
    return rows


@pytest.mark.parametrize("model", [model for model in MODELS if model != "detr"])
def test_no_sigmoid_head_trains_an_unknown_class(model):
    torch.manual_seed(0)
    plan = build_tiny_plan(model, mask_channels=2 * (model == "nndetr"))
    network, patches = build_network(plan, 1, 2), torch.randn(1, 1, *plan.patch_size)

    def compute_losses(is_unknown):
        network.zero_grad()
        torch.manual_seed(0)
        targets = build_targets(plan.patch_size, [BOX], [0])._replace(is_unknown=is_unknown)
        losses = total.compute_detector_losses(network, patches, targets)
        sum(losses.values()).backward()
        return losses

    expected = compute_losses(None)
    torch.testing.assert_close(compute_losses(torch.tensor([[False, False]])), expected)
    assert list_class_rows(network, 1) and all(row.any() for row in list_class_rows(network, 1))
    compute_losses(torch.tensor([[False, True]]))
    assert not any(row.any() for row in list_class_rows(network, 1))
    assert all(row.any() for row in list_class_rows(network, 0))


def test_detr_trains_no_unmatched_query_against_an_unknown_class():
    plan = build_tiny_plan("detr")
    network, patches = build_network(plan, 1, 2), torch.randn(1, 1, *plan.patch_size)
    targets = pad_targets([torch.zeros(0, 6)], [torch.zeros(0)])._replace(is_unknown=torch.tensor([[False, True]]))
    total.compute_detector_losses(network, patches, targets)["class"].backward()
    assert network.classify.bias.grad.sign().tolist() == [1, -1, -1]  # a positive gradient lowers the logit


def test_detr_merges_unknown_classes_with_no_object_in_their_patch_only():
    logits = torch.randn(1, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    is_unknown, probabilities = torch.tensor([[False, True, True], [False] * 3]), logits[0].softmax(-1)
    expected = -torch.cat([probabilities[0, :, 1:].sum(-1), probabilities[1, :, 3]]).log().mean()
    actual = DETR.compute_class_loss(logits, torch.zeros_like(logits), torch.ones(()), is_unknown=is_unknown)
    torch.testing.assert_close(actual, expected)


def test_a_class_map_shared_with_an_unknown_class_has_no_dense_loss():
    targets = build_targets((9, 10, 12), [BOX], [0])._replace(is_unknown=torch.tensor([[False, False, True]]))
    class_maps = torch.zeros(1, 2, 1, 1, 1, 9, 10, 12, requires_grad=True)
    prediction = MaskPrediction(torch.zeros(1, 1, *[SHAPE_NODES] * 3), class_maps)
    compute_mask_losses(prediction, targets.boxes, torch.tensor([[0]]), targets)["dense_mask"].backward()
    assert not class_maps.grad[0, 0].any() and class_maps.grad[0, 1].all()


def test_padding_keeps_the_unknown_classes():
    targets = pad_targets([torch.tensor([BOX] * 5)], [torch.zeros(5)])._replace(
        is_unknown=torch.tensor([[False, True]])
    )
    padded = pad_batch((None, targets, None))[1]
    assert padded.valid.shape == (1, 6) and padded.is_unknown is targets.is_unknown


def test_each_patch_has_the_unknown_classes_of_its_case(tmp_path):
    # A case's image is constant, and equals the label of its only object.
    first, second = (
        replace(prepare_mask_case(tmp_path / str(n), np.full((40, 30, 20), n)), id=str(n), unknown_classes=(2 - n,))
        for n in (1, 2)
    )
    unlabelled = replace(first, id="3", unknown_classes=(0, 1))
    dataset = BatchDataset([first, unlabelled, second], build_tiny_plan(batch_size=8), [0])
    deferred = dataset.defer_augmentation(CPU)
    for _, targets, _ in (dataset[0], deferred.augment_batch(deferred[1])):
        assert set(targets.classes[:, 0].tolist()) == {0, 1}
        assert targets.is_unknown.equal(targets.classes[:, :1] != torch.arange(2))


def test_data_without_unknown_classes_has_no_mask(tmp_path):
    case = prepare_mask_case(tmp_path, draw_boxes((40, 30, 20), [BOX], [1]))
    assert BatchDataset([case], build_tiny_plan(), [0])[0][1].is_unknown is None


def test_only_classes_that_share_a_value_need_separate_layers():
    rule = ObjectRule(dict.fromkeys(range(1, 6), ""), {2: [2, 3, 4], 3: [3, 4]})
    assert assign_layers(rule) == {1: 0, 2: 0, 3: 1, 4: 2, 5: 0}
