import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn import functional as F

from nnattn import InputError
from nnattn_classify.boxes import compute_paired_iou, extract_box
from nnattn_classify.data.examples import Collection, Example
from nnattn_classify.data.intensity import IntensityStatistics
from nnattn_classify.data.metadata import ImageMetadata
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import END, PADDING, START
from nnattn_classify.models import Batch, egdcl, tienet
from nnattn_classify.models.backbone import Backbone, timm
from nnattn_classify.models.sononet import GatedSononet, Sononet
from nnattn_classify.pipeline.batches import augment_images, compute_sampling_weights
from nnattn_classify.planning import PAPER, make_plan
from nnattn_core.plans import Budget, Chooser
from tests.nnattn_core.ops.test_fast_paths import find_synchronisations

SMALL = {"backbone": "test_resnet", "weights": "none", "size": [64, 64]}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def build_plan(model, preset=None, **overrides):
    cases = [Example("a", None, ("a",), report="one two three four five six")]
    metadata = ImageMetadata("", [64, 64], False, [0, 0, 0], IntensityStatistics("uint8", [0, 255]))
    collection_metadata = CollectionMetadata(Collection(None, "table", cases), ["a", "b"], [metadata])
    return make_plan(model, collection_metadata, Budget(False, steps=10), Chooser(preset or {}, SMALL | overrides))


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def build_batch(classes=2, progress=1.0, words=None):
    return Batch(torch.rand(4, 1, 64, 64), words, torch.eye(classes)[torch.arange(4) % classes], progress)


@pytest.mark.parametrize(("width", "plain", "gated"), [(8, 162_954, 177_068), (32, 2_583_978, 2_787_884)])
def test_sononets_have_the_published_networks_parameters(width, plain, gated):
    assert (count_parameters(Sononet(1, 14, width)), count_parameters(GatedSononet(1, 14, width, "mean"))) == (
        plain,
        gated,
    )


def test_gates_sum_to_one_on_two_scales_and_constant_scores_pool_evenly():
    network, images = GatedSononet(1, 3, 4, "mean").eval(), torch.rand(2, 1, 64, 96)
    maps = network(images).maps
    assert [tuple(item.shape) for item in maps] == [(2, 16, 24), (2, 8, 12)]
    assert all(torch.allclose(item.sum((1, 2)), torch.ones(2)) for item in maps)
    for gate in network.gates:
        gate.psi.weight.data.zero_()
    for vector, features in zip(network.compute_pooled_features(images)[0], network.stages(images)):
        assert torch.allclose(vector, features.mean((2, 3)), atol=1e-5)


@pytest.mark.parametrize(
    ("aggregation", "progress", "weight"),
    [("mean", 1, 3), ("concat", 1, 1), ("deep-supervision", 1, 1.3), ("fine-tune", 0.5, 3), ("fine-tune", 1, 1)],
)
def test_each_aggregation_weighs_its_heads_as_the_paper_does(aggregation, progress, weight):
    network = GatedSononet(1, 4, 4, aggregation)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data.zero_(), layer.bias.data.zero_()
    assert network.compute_losses(build_batch(4, progress))["class"].item() == pytest.approx(weight * np.log(4))


def test_background_is_drawn_half_the_time_and_each_plane_equally():
    labels = np.repeat(np.arange(14), np.arange(14, 0, -1) * 3)
    sampling_weights = compute_sampling_weights(np.eye(14, dtype=bool)[labels], ["Background", *"abcdefghijklm"])
    assert np.bincount(labels, sampling_weights) == pytest.approx([1 / 2] + [1 / 26] * 13, rel=1e-6)


def test_a_rotated_disc_stays_round_in_a_wide_image():
    y, x = np.mgrid[-15.5:16, -31.5:32]
    disc = torch.tensor(np.hypot(y, x) < 10).float().expand(8, 1, -1, -1)
    rotated = augment_images(disc, build_plan("sononet", rotation_degrees=90, zoom=0, shift=0, contrast=0))
    assert 0 < (rotated - disc).abs().mean() < 0.02


@given(st.integers(0, 16), st.integers(0, 8), st.integers(8, 16), st.integers(6, 12), st.sampled_from([0.6, 0.8, 1]))
def test_the_box_is_where_the_scales_agree_in_uncropped_image_coordinates(left, top, width, height, crop):
    fine = np.zeros((20, 32))
    fine[top : top + height, left : left + width] = 1
    box = extract_box([fine, fine * 0.1], (640, 400), crop)
    expected = 20 * crop * np.array([left, top, left + width, top + height]) + (1 - crop) * np.array([320, 200] * 2)
    assert compute_paired_iou(np.array([box]), expected[None]) > 0.8


def test_a_lower_threshold_includes_the_faint_rim():
    values = np.zeros((24, 24))
    values[4:20, 4:20], values[9:15, 9:15] = 0.3, 1
    assert np.allclose(extract_box([values], (240, 240), 1, 0.15), [40, 40, 200, 200], atol=5)
    assert np.allclose(extract_box([values], (240, 240), 1, 0.65), [90, 90, 150, 150], atol=5)


def test_a_larger_region_on_one_scale_only_is_ignored():
    both, one = np.zeros((2, 24, 24))
    both[2:7, 2:7], one[11:23, 11:23] = 1, 1
    assert np.allclose(extract_box([both + one, both], (240, 240), 1), [20, 20, 70, 70], atol=5)


def test_evidence_equals_replacing_one_location_at_a_time():
    student = egdcl.Egdcl(build_plan("egdcl"), 2, True).student.eval()
    student.bank.normal_(), student.head.weight.data.normal_()
    features = torch.randn(2, student.bank.shape[1], 3, 4)
    evidence = student.compute_evidence(features)
    for row, column in np.ndindex(3, 4):
        replaced = features[:, None].repeat(1, len(student.bank), 1, 1, 1)
        replaced[..., row, column] = student.bank
        drop = student.head(features.mean((2, 3))).softmax(1) - student.head(replaced.mean((3, 4))).softmax(2).mean(1)
        assert torch.allclose(evidence[..., row, column], drop, atol=1e-5)
    assert evidence.sum(1).abs().max() < 1e-6 < evidence.abs().max() <= 1
    student.bank[:] = features[0, :, 1, 1]
    assert student.compute_evidence(features)[0, :, 1, 1].abs().max() < 1e-6
    weights = student.attention(features)
    assert weights.shape == features.shape and weights.min() > 0 and weights.max() < 1


def compute_alpha(teacher, evidence, label, **options):
    teacher, evidence = (torch.tensor([[1 - p, p]], requires_grad=True) for p in (teacher, evidence))
    weight = egdcl.compute_sample_weights(teacher, evidence, torch.tensor([label]), **options)
    assert not weight.requires_grad
    return weight.item()


def test_alpha_rises_for_low_confidence_and_for_wrong_evidence():
    assert (compute_alpha(0.5, 0.5, 1), compute_alpha(1.0, 0.9, 1)) == (2, 0.5)
    assert (
        compute_alpha(0.7, 0.6, 1)
        == compute_alpha(0.7, 0.99, 1)
        < compute_alpha(0.7, 0.01, 1)
        < compute_alpha(0.7, 0.4, 1)
        < compute_alpha(0.6, 0.4, 1)
    )
    assert compute_alpha(0.01, 0.9, 1, confidence="true-class") == pytest.approx(5)


def test_beta_starts_at_one_so_the_teachers_loss_is_plain_cross_entropy():
    network, batch = egdcl.Egdcl(build_plan("egdcl", curriculum="feature"), 2, True), build_batch()
    plain = F.cross_entropy(network.head(network.teacher(batch.images).mean((2, 3))), batch.targets)
    assert network.compute_losses(batch)["class"].item() == pytest.approx(plain.item())


@pytest.mark.parametrize(("adjustment", "expected_gradient"), [(1, 0), (0, 0.25)])
def test_with_logit_adjustment_a_rare_class_does_not_lower_its_logit(adjustment, expected_gradient):
    network = egdcl.Egdcl(build_plan("egdcl", curriculum="none", logit_adjustment=adjustment), 2, True)
    network.head.weight.data.zero_(), network.head.bias.data.zero_()
    batch = build_batch()._replace(targets=torch.eye(2)[[0, 0, 0, 1]])
    network.set_class_frequencies(batch.targets.mean(0))
    network.compute_losses(batch)["class"].backward()
    assert network.head.bias.grad[1].item() == pytest.approx(expected_gradient, abs=1e-6)
    assert network.eval()(batch.images).probabilities.unique().tolist() == [0.5]


def test_each_loss_trains_only_its_subnetwork():
    network = egdcl.Egdcl(build_plan("egdcl", curriculum="both"), 3, True)
    modules_by_term = {"student": {"student"}, "evidence": {"reader"}, "class": {"teacher", "head", "beta"}}
    for term, expected in modules_by_term.items():
        network.zero_grad()
        network.compute_losses(build_batch(3))[term].backward()
        assert {name.split(".")[0] for name, p in network.named_parameters() if p.grad is not None} == expected


def test_egdcls_prediction_does_not_depend_on_the_rest_of_the_batch():
    network, batch = egdcl.Egdcl(build_plan("egdcl", curriculum="both"), 2, True), build_batch()
    network.compute_losses(batch), network.beta.last.weight.data.normal_(), network.eval()
    batched, single = network(batch.images), network(batch.images[:1])
    assert torch.allclose(batched.probabilities[:1], single.probabilities, atol=1e-5)
    assert torch.allclose(batched.maps[0][:1], single.maps[0], atol=1e-6)


def test_a_backbone_starts_from_a_local_file_and_a_bad_one_is_refused(tmp_path):
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    backbone = Backbone(build_plan("egdcl", weights=str(tmp_path / "w.safetensors"), channels=3), True)
    assert torch.equal(backbone.network.conv1[0].weight, source.conv1[0].weight)
    (tmp_path / "bad.pth").write_text("no weights")
    for settings, cause in [
        ({"weights": str(tmp_path / "bad.pth")}, "does not contain the weights"),
        ({"weights": str(tmp_path / "w.safetensors"), "backbone": "resnet10t"}, "does not contain the weights"),
        ({"backbone": "local-dir:somewhere"}, "not a model of timm"),
        ({"backbone": "vit_tiny_patch16_224"}, "one size only"),
    ]:
        with pytest.raises(InputError, match=cause):
            Backbone(build_plan("egdcl", **settings), True)


def build_tienet(mode, **settings):
    return tienet.TieNet(build_plan("tienet", mode=mode, **settings), 2, 12, True).eval()


WORDS = torch.tensor([[START, 5, 6, 7, 8], [START, 9, 0, 0, 0], [START, 4, 4, 0, 0], [START, 1, 11, 10, 0]])


def test_tienet_has_the_papers_sizes():
    network = tienet.TieNet(build_plan("tienet", PAPER["tienet"], mode="image+report"), 15, 12, True)
    assert (count_parameters(network.text), count_parameters(network.head)) == (522_000, 19_215)
    assert not network.train().backbone.training and not any(p.requires_grad for p in network.backbone.parameters())


@pytest.mark.parametrize("mode", ["report", "image+report", "image+generated"])
def test_more_padding_changes_no_loss(mode):
    network, batch = build_tienet(mode), build_batch(words=WORDS)
    plain, longer = (network.compute_losses(batch._replace(words=F.pad(WORDS, (0, padding)))) for padding in (0, 3))
    assert all(torch.allclose(plain[term], longer[term], atol=1e-6) for term in plain)


def test_tienets_weights_sum_to_one_and_states_ignore_later_words():
    network = build_tienet("image+report")
    grid = network.encode_images(torch.rand(4, 1, 64, 64))
    trace = network.encode_report(grid, WORDS)
    _, weights, (saliency_map,) = network.compute_logits(grid, trace)
    assert torch.allclose(trace.attention_weights.sum(2), torch.ones(())) and torch.allclose(
        weights.sum(2), torch.ones(())
    )
    assert not weights.transpose(1, 2)[WORDS == PADDING].any()
    assert torch.allclose(saliency_map.sum((1, 2)), weights.amax(1).sum(1))
    assert torch.allclose(network.encode_report(grid, WORDS[:, :2]).states, trace.states[:, :2])
    locations = grid.flatten(1, 2)
    pooled = tienet.apply_saliency_pooling(
        weights, torch.full_like(trace.attention_weights, 1 / locations.shape[1]), locations
    )[0]
    assert torch.allclose(pooled, weights.amax(1).sum(1, keepdim=True) * locations.mean(1), atol=1e-5)


def test_the_penalty_is_zero_only_for_rows_on_different_words():
    assert tienet.compute_overlap_penalty(torch.eye(5, 9)[None]) == 0
    assert tienet.compute_overlap_penalty(torch.full((1, 5, 9), 1 / 9)).item() == pytest.approx(
        5 * (8 / 9) ** 2 + 20 / 81
    )


def test_the_loss_balances_positive_against_normal_cases_and_favours_rare_findings():
    targets = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 1, 1], [0, 1, 0.0]])
    assert torch.allclose(
        tienet.compute_class_weights(targets, 0), torch.tensor([[0.25], [0.75]]) * torch.tensor([0.75, 0.25, 0.75])
    )
    logits = torch.randn(4, 3)
    plain = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / 4
    assert torch.allclose(tienet.compute_balanced_loss(logits, targets, torch.full((2, 3), 0.5)), plain / 2)


def test_with_all_weight_on_the_findings_the_word_layer_learns_nothing():
    network = build_tienet("image+generated", class_weight=1)
    sum(network.compute_losses(build_batch(words=WORDS)).values()).backward()
    assert not network.next_word.weight.grad.any() and network.head.weight.grad.any()


@pytest.mark.parametrize("end_bias", [-9, 0.3, 9])
def test_generation_stops_ignores_the_input_report_and_matches_teacher_forcing(end_bias):
    network, images = build_tienet("image+generated"), torch.rand(4, 1, 64, 64)
    network.next_word.bias.data[[PADDING, START, END]] = torch.tensor([99, 99.0, end_bias])
    generated = network(images, WORDS)
    assert torch.equal(generated.probabilities, network(images, WORDS.flip(0)).probabilities)
    assert generated.words.shape[1] == {-9: 7, 9: 1}.get(end_bias, generated.words.shape[1]) <= 7
    assert not (generated.words[:, 1:] == START).any()
    reader = copy.copy(network)
    reader.generates_reports = False
    assert torch.allclose(reader(images, generated.words).probabilities, generated.probabilities, atol=1e-6)


@pytest.mark.parametrize("end_bias", [-9, 0.3, 9])
def test_generation_on_a_gpu_synchronises_rarely_and_returns_the_same_report(end_bias, monkeypatch):
    network = build_tienet("image+generated")
    network.next_word.bias.data[END], grid = end_bias, network.encode_images(torch.rand(4, 1, 64, 64))
    expected = network.generate_report(grid)
    monkeypatch.setattr(tienet, "count_words_per_check", lambda device: 4)
    torch.testing.assert_close(network.generate_report(grid), expected, rtol=0, atol=0)
    assert len(find_synchronisations(lambda: network.generate_report(grid))) == 3  # at words 0 and 4, and the length


def test_tienet_encodes_brightness_that_its_frozen_backbone_ignores():
    network = tienet.TieNet(build_plan("tienet", mode="image", backbone_rate=0), 2, 0, False).eval()
    network.transition[0].weight.data.zero_()
    dark, bright = network.encode_images(torch.tensor([0.3, 0.4]).view(2, 1, 1, 1).expand(2, 1, 64, 64))
    assert (dark - bright).abs().max() > 0.1
