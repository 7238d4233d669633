import pytest
import torch

from nnattn_core.data.unknown_classes import build_unknown_masks
from nnattn_core.device import CPU
from nnunet_ag.architectures import PAPER_CLASS_NAME
from nnunet_ag.partial_labels import mask_unknown_classes
from nnunet_ag.pipeline.trainer_adapter import BatchDataset, TrainerAdapter
from tests.nnunet_ag.pipeline.test_fast_paths import build_cases, build_tiny_model

MODELS = {
    "labels": ("labels", {}),
    "sample dice": ("labels", {"batch_dice": False}),
    "paper": ("labels", {"network": PAPER_CLASS_NAME}),
    "ignore": ("ignore", {}),
    "regions": ("regions", {}),
}


def build_loss_inputs(name):
    """In the first of two samples, the last output is unknown. `is_background` is that sample's."""
    labels, options = MODELS[name]
    adapter = TrainerAdapter(model := build_tiny_model("2d", labels, **options))
    generator, output_count = torch.Generator().manual_seed(0), model.label_manager.num_segmentation_heads
    logits = torch.randn(2, output_count, 8, 8, generator=generator).requires_grad_()
    values = torch.randint(4, (2, 1, 8, 8), generator=generator).short()
    values[0][values[0] == (3 if labels == "labels" else 2)] = 0
    is_background = values[0, 0] == 0
    if labels == "regions":
        values = torch.cat([(values == 1) | (values == 2), values == 2, values == 3], 1)

    def compute_loss(logits, is_unknown):
        outputs, targets = ([logits] * 2, [values] * 2) if adapter.enable_deep_supervision else (logits, values)
        return adapter.compute_losses(lambda _: outputs, logits, targets, is_unknown)["segmentation"]

    is_unknown = torch.zeros(2, output_count, dtype=torch.bool)
    is_unknown[0, -1] = True
    return compute_loss, logits, is_unknown, is_background


@pytest.mark.parametrize("name", MODELS)
def test_the_background_has_no_gradient_against_an_unknown_class(name):
    compute_loss, logits, is_unknown, is_background = build_loss_inputs(name)
    assert compute_loss(logits, is_unknown & False) == compute_loss(logits, None)
    masked, unmasked = (torch.autograd.grad(compute_loss(logits, mask), logits)[0] for mask in (is_unknown, None))
    # A positive gradient lowers the logit.
    assert masked[0, -1][is_background].max() <= 0 < unmasked[0, -1][is_background].max()
    assert masked[1, -1].max() > 0 and masked.isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_predicting_an_unknown_class_in_place_of_the_background_costs_nothing(name):
    compute_loss, logits, is_unknown, _ = build_loss_inputs(name)
    changed = logits.detach().clone()
    if name == "regions":
        changed[0, -1] += 5
    else:
        changed[0, [0, -1]] = changed[0, [-1, 0]]
    torch.testing.assert_close(compute_loss(changed, is_unknown), compute_loss(logits, is_unknown))
    assert not compute_loss(changed, None).isclose(compute_loss(logits, None))


def test_the_background_gets_the_marginal_probability():
    logits, labels = torch.randn(1, 4, 5, generator=torch.Generator().manual_seed(0)), torch.zeros(1, 1, 5)
    actual = mask_unknown_classes(logits, labels, torch.tensor([[False, True, False, True]]))[0].softmax(1)[0]
    known = logits.softmax(1)[0, 2]
    torch.testing.assert_close(actual, torch.stack([1 - known, 0 * known, known, 0 * known]))


@pytest.mark.parametrize(
    ("unknown_by_case", "expected"),
    [
        ({"a": (), "b": ()}, {}),
        ({"a": (2,), "b": (2,)}, {}),
        ({"a": (1, 2, 3), "b": (2,), "c": ()}, {"b": [2], "c": []}),
        ({"a": (1, 3), "b": (2, 3), "c": (1, 2, 3)}, {"a": [1], "b": [2]}),
    ],
    ids=["all drawn", "never drawn", "case without a class", "disjoint cases"],
)
def test_masks_omit_unlabelled_cases_and_never_drawn_classes(unknown_by_case, expected):
    masks = build_unknown_masks(unknown_by_case, range(1, 4), 4)
    assert {case: mask.nonzero()[0].tolist() for case, mask in masks.items()} == expected


@pytest.mark.parametrize("is_cascade", [False, True])
def test_each_patch_has_the_unknown_classes_of_its_case(is_cascade):
    cases = build_cases(is_cascade, {"a": (1,), "b": (2, 3), "c": (1, 2, 3)})
    model = build_tiny_model(batch_size=6, **({"previous_stage": "coarse"} if is_cascade else {}))
    batches, loaded_ids, load_case = BatchDataset(TrainerAdapter(model).build_loader(cases), [0]), [], cases.load_case
    cases.load_case = lambda case: loaded_ids.append(case) or load_case(case)
    is_unknown = batches[0][2]
    assert set(loaded_ids) == {"a", "b"}
    assert [tuple(row.nonzero()[:, 0].tolist()) for row in is_unknown] == [cases.unknown_outputs[n] for n in loaded_ids]
    if not is_cascade:
        deferred = batches.defer_augmentation(CPU)
        assert deferred.augment_batch(deferred[0])[2].equal(is_unknown)
