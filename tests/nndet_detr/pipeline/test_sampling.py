import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.objects import build_ellipsoid_outlines
from nnattn_core.data.regions import read_regions
from nnattn_core.io.arrays import open_array
from nnattn_core.ops.augmentation import sample_region
from nnattn_core.training import loop
from nndet_detr.losses.targets import IGNORED
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.pipeline import device_augmentation
from nndet_detr.pipeline.augmentation import Augmentation, find_visible_objects
from nndet_detr.pipeline.device_augmentation import Crop, IntensityParameters, apply_augmentation
from nndet_detr.pipeline.preprocessing import Channel, PreparedCase, prepare_cases
from nndet_detr.pipeline.sampling import BatchDataset
from tests.helpers import build_tiny_plan, draw_boxes, generate_boxes, write_image, write_json


def prepare_mask_case(directory, mask, spacing=(1, 1, 1)):
    """A case whose image is its mask."""
    for kind in ("imagesTr", "labelsTr"):
        write_image(directory / kind / "a.nii.gz", mask.astype(np.uint8), direction=np.diag([-1.0, 1, 1]))
    write_json(directory / "dataset.json", {"modality": {"0": "noNorm"}, "labels": {"1": "a", "2": "b"}})
    return prepare_cases(
        inspect_dataset(directory, DataSettings()), [Channel("noNorm", False, {})], spacing, directory / "cache"
    )[0]


def build_spatial_augmentation(plan, warp_probability):
    augment = Augmentation(plan, 1)
    augment.warp_probability, augment.intensity = warp_probability, lambda channels: IntensityParameters()

    def augment_patch(*arguments):
        crop, *rest = augment(*arguments)
        return apply_augmentation(read_regions(crop, open_array), plan.patch_size)[0], *rest

    return augment_patch


def compute_bounding_box(inside):
    voxels = np.argwhere(inside)
    return np.concatenate([voxels.min(0), voxels.max(0) + 1])


@pytest.mark.parametrize("bounds", [[14, 11, 9, 15, 12, 10], [5, 6, 9, 25, 20, 10], [0, 0, 0, 22, 18, 12]])
def test_cropping_and_mirroring_keep_boxes_exact(tmp_path, bounds):
    case, augment = (
        prepare_mask_case(tmp_path, draw_boxes((40, 30, 20), [bounds], [1])),
        build_spatial_augmentation(build_tiny_plan(), 0),
    )
    np.random.seed(0)
    for _ in range(16):
        patch, boxes, *_ = augment(case, np.array([2, 3, 4]))
        assert boxes[0] == pytest.approx(compute_bounding_box(patch[0].numpy() > 0))


def test_boxes_stay_tight_under_rotation_and_scaling(tmp_path):
    offsets = (np.indices((40, 40, 40)).T - [20, 18, 21]) / [11, 4, 6]
    case = prepare_mask_case(tmp_path, ((offsets**2).sum(-1) <= 1).T)
    augment = build_spatial_augmentation(build_tiny_plan(patch_size=[32, 40, 40], rotation_degrees=[45, 45, 45]), 1)
    np.random.seed(0)
    errors = []
    for _ in range(30):
        patch, boxes, *_ = augment(case, np.array([4, 0, 1]))
        errors.append(np.abs(boxes[0] - compute_bounding_box(patch[0].numpy() > 0.4)))
    assert np.max(errors) < 1.5
    assert np.mean(errors) < 0.5


def test_coarse_resampling_loses_no_object(tmp_path):
    case = prepare_mask_case(tmp_path, draw_boxes((40, 32, 20), [[13, 9, 5, 14, 10, 6]], [2]), spacing=(4, 4, 4))
    _, boxes, classes, _ = build_spatial_augmentation(build_tiny_plan(mirror_axes=[]), 0)(case, np.zeros(3, int))
    assert boxes[0] * 4 == pytest.approx([5, 9, 26, 6, 10, 27])
    assert classes.tolist() == [1]


@given(generate_boxes((16, 16, 16)), st.floats(0.5, 1))
def test_boxes_without_masks_scale_exactly(bounds, scale):
    boxes, patch = bounds[None].astype(float), np.full(3, 16)
    case = PreparedCase("a", None, patch, boxes, np.zeros(1, int), build_ellipsoid_outlines(boxes))
    visible_boxes, _ = find_visible_objects(case, patch / 2, scale * np.eye(3), patch)
    assert visible_boxes == pytest.approx((boxes - 8) * scale + 8, abs=1e-4)


def test_a_rare_class_is_sampled_as_often_as_a_common_one(tmp_path):
    common = [[x, 2, 2, x + 2, 4, 4] for x in range(0, 120, 6)]
    case = prepare_mask_case(tmp_path, draw_boxes((120, 120, 20), [*common, [60, 110, 9, 62, 112, 11]], [1] * 20 + [2]))
    batches = BatchDataset([case], build_tiny_plan(batch_size=150), [0])
    targets = batches[0][1]
    fractions = [((targets.classes == label) & targets.valid).any(1).float().mean() for label in (0, 1)]
    assert 0.2 < min(fractions) <= max(fractions) < 0.55
    assert (box.get_sizes(targets.boxes) > 0).all()
    assert torch.equal(batches[3][0], batches[3][0])
    assert not torch.equal(batches[3][0], batches[4][0])


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1.5, 1, 2)])
def test_instance_maps_follow_the_patches_and_their_boxes(tmp_path, spacing):
    boxes = [[2, 3, 4, 14, 12, 11], [14, 3, 4, 22, 12, 11], [28, 18, 8, 38, 28, 18]]
    case = prepare_mask_case(tmp_path, draw_boxes((40, 30, 20), boxes, [1, 2, 1]), spacing)
    batches = BatchDataset([case], build_tiny_plan(batch_size=12, mask_channels=2), [0])
    batches.augment.intensity = lambda channels: IntensityParameters()
    patches, targets, _ = batches[0]
    assert ((patches > 0.5) != (targets.instances != 0)).sum() < 0.15 * (patches > 0.5).sum()
    for patch, index in targets.valid.nonzero().tolist():
        is_inside = targets.instances[patch, 0] == index + 1
        assert patches[patch, 0][is_inside].median() == pytest.approx(targets.classes[patch, index] + 1, abs=0.5)
        assert compute_bounding_box(is_inside.numpy()) == pytest.approx(targets.boxes[patch, index].numpy(), abs=2.5)


def test_nested_regions_get_a_layer_each_and_the_ignore_label_reaches_a_detector_without_masks(tmp_path):
    mask = draw_boxes((32, 24, 16), [[2, 2, 2, 12, 12, 12], [4, 4, 4, 8, 8, 8], [20, 0, 0, 32, 24, 16]], [1, 2, 3])
    write_image(tmp_path / "imagesTr/a_0000.nii.gz", mask)
    write_image(tmp_path / "labelsTr/a.nii.gz", mask)
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    description = {"channel_names": {"0": "noNorm"}, "labels": labels, "regions_class_order": [1, 2]}
    write_json(tmp_path / "dataset.json", description | {"file_ending": ".nii.gz", "numTraining": 1})
    metadata = inspect_dataset(tmp_path, DataSettings())
    [case] = prepare_cases(metadata, [Channel("noNorm", False, {})], (1, 1, 1), tmp_path / "cache")
    outer, core = open_array(case.instance_path)[:]
    assert np.array_equal(outer.T, np.choose(mask, [0, 1, 1, IGNORED]))
    assert np.array_equal(core.T, np.choose(mask, [0, 0, 2, IGNORED]))
    assert (BatchDataset([case], build_tiny_plan("detr"), [0])[0][1].instances == IGNORED).any()


def test_a_warp_samples_the_coordinates_that_the_matrix_maps_to():
    to_region, patch = np.array([[0.9, 0.2, 0], [-0.1, -1.1, 0.3], [0.2, 0, 0.8]]), np.array([4, 6, 8])
    centre = np.array([12, 14, 16]) / 2
    coordinates = torch.tensor(np.indices((12, 14, 16)) + 0.5, dtype=torch.float32)  # linear, so sampled exactly
    offsets = np.moveaxis(np.indices(patch), 0, -1) + 0.5 - patch / 2
    warped = apply_augmentation(Crop(coordinates, to_region, IntensityParameters()), patch)[0]
    assert warped.movedim(0, -1).numpy() == pytest.approx(offsets @ to_region.T + centre, 1e-5)


@given(st.floats(0.75, 1.25), st.floats(0.7, 1.5), st.booleans())
def test_contrast_and_gamma_are_those_of_batchgenerators(contrast, gamma, inverted):
    image, options = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0)), (False, 1)
    intensity = IntensityParameters(contrast=[contrast] * 2, gamma=[-gamma if inverted else gamma] * 2)
    actual = apply_augmentation(Crop(image, np.eye(3), intensity), image.shape[1:])[0]
    expected = GammaTransform(gamma, inverted, *options, 1)(**ContrastTransform(contrast, True, *options)(image=image))[
        "image"
    ]
    assert torch.allclose(actual, expected, atol=1e-4)


def test_a_region_that_happens_to_have_the_patchs_size_is_still_warped():
    ramp = torch.arange(4.0).expand(1, 4, 4, 4)
    assert apply_augmentation(Crop(ramp, np.eye(3) / 2, IntensityParameters()), (4, 4, 4))[0][0, 1, 1].tolist() == [
        0.75,
        1.25,
        1.75,
        2.25,
    ]


def test_noise_has_its_channels_strength_and_depends_on_its_seed_alone():
    crop = Crop(torch.zeros(2, 16, 16, 16), np.eye(3), IntensityParameters(noise=[0.1, 0.02], brightness=[1, 2]))
    reseeded = crop._replace(intensity=crop.intensity._replace(seed=1))
    first, again, other = (apply_augmentation(item, (16, 16, 16))[0] for item in (crop, crop, reseeded))
    assert first.std((1, 2, 3)).tolist() == pytest.approx([0.1, 0.04], rel=0.1)
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_training_as_on_a_gpu_defers_augmentation_and_compiles_to_the_same_weights(tmp_path, monkeypatch):
    plan, is_deferred, compiled = build_tiny_plan(steps=3), [], []
    batches = BatchDataset(
        [prepare_mask_case(tmp_path, draw_boxes((40, 30, 20), [[5, 6, 9, 15, 12, 14]], [1]))], plan, [0]
    )

    def train_weights():
        with loop.seed_initialisation([0]):
            module = loop.StepModule(build_network(plan, 1, 2), compute_detector_losses, plan)
        loop.fit(module, batches, torch.device("cpu"), tmp_path / "checkpoint", "")
        is_deferred.append(module.augment_batch is not None)
        return module.network.state_dict()

    plain = train_weights()
    monkeypatch.setattr(loop, "_is_gpu", lambda device: True)
    monkeypatch.setattr(loop, "MIN_COMPILE_STEPS", 3)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compiled.append(forward) or forward)
    torch.testing.assert_close(train_weights(), plain, rtol=0, atol=0)
    assert is_deferred == [False, True] and len(compiled) == 2


def test_the_device_check_compares_instance_maps(monkeypatch, capsys):
    assert device_augmentation.verify_device_augmentation(torch.device("cpu"))
    offsets = iter([0, 1])  # the reference comes first

    def sample_with_wrong_ids(region, grid, mode="bilinear"):
        values = sample_region(region, grid, mode)
        return values - next(offsets) if mode == "nearest" else values

    monkeypatch.setattr(device_augmentation, "sample_region", sample_with_wrong_ids)
    assert not device_augmentation.verify_device_augmentation(torch.device("cpu"))
    assert "Augmentation on the GPU differs" in capsys.readouterr().err
