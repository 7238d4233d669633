"""The U-Nets' GPU code paths, on meta tensors, which raise an error when their values are read."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nnattn_core.data.regions import Region, read_regions
from nnattn_core.disagreement import FoldComparison
from nnattn_core.geometry import Grid
from nnattn_core.training import loop
from nnunet_ag.architectures import GATED_CLASS_NAMES, PAPER_CLASS_NAME, UNET_MODULE
from nnunet_ag.pipeline import blending, device_augmentation, predictor
from nnunet_ag.pipeline import predictor as export
from nnunet_ag.pipeline.attention import run_with_maps
from nnunet_ag.pipeline.fitting import build_training_components
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.trainer_adapter import BatchDataset, TrainerAdapter
from tests.nnattn_core.ops.test_fast_paths import find_synchronisations
from tests.nndet_detr.pipeline.test_preprocessing import CT, preprocess_as_on_a_gpu

CPU, META = torch.device("cpu"), torch.device("meta")
PLAIN = f"{UNET_MODULE}.PlainConvUNet"
PATCHES = {"3d": [12, 16, 20], "by slice": [4, 16, 20], "2d": [16, 20]}
LABELS = {
    "labels": {"a": 1, "b": 2, "c": 3},
    "ignore": {"a": 1, "b": 2, "ignore": 3},
    "regions": {"a": [1, 2], "b": 2, "ignore": 3},
}
KINDS = [("3d", "labels"), ("by slice", "regions"), ("2d", "ignore")]


def build_tiny_model(patch="3d", labels="labels", network=GATED_CLASS_NAMES[PLAIN], **changes):
    axes = len(PATCHES[patch])
    options = {"n_stages": 3, "features_per_stage": [2, 4, 4], "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1}
    options |= {"kernel_sizes": [[3] * axes] * 3, "strides": [[1] * axes, [2] * axes, [2] * axes]}
    options |= {"conv_op": f"torch.nn.Conv{axes}d", "norm_op": f"torch.nn.InstanceNorm{axes}d"}
    options |= {"norm_op_kwargs": {"affine": True}}
    configuration = {
        "architecture": {
            "network_class_name": network,
            "arch_kwargs": options,
            "_kw_requires_import": ["conv_op", "norm_op"],
        },
        "patch_size": PATCHES[patch],
        "batch_size": 2,
        "batch_dice": True,
        "use_mask_for_norm": [True, False],
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": {"order": 1},
    }
    dataset = {"labels": {"background": 0, **LABELS[labels]}, "channel_names": {"0": "a", "1": "b"}}
    dataset |= {"regions_class_order": [1, 2]} if labels == "regions" else {}
    return ModelSpec({"configurations": {"tiny": configuration | changes}}, dataset, "tiny", tuple(range(axes)))


def build_cases(coarse=False, unknown_outputs=None):
    """One scan, smaller than the region under a warp, with labels -1 to 3 in blocks. All cases are copies of it."""
    unknown_outputs = unknown_outputs or {"a": ()}
    random = np.random.default_rng(0)
    image = random.normal(size=(2, 15, 18, 21)).astype(np.float32)
    mask = ndimage.zoom(random.integers(-1, 4, (1, 5, 6, 7)), (1, 3, 3, 3), order=0).astype(np.int16)
    locations = {key: np.argwhere(mask == 1) for key in (1, (-1, 0, 1, 2))}
    case = image, mask, mask[0].clip(0) if coarse else None, {"class_locations": locations}
    return SimpleNamespace(
        identifiers=list(unknown_outputs),
        unknown_outputs=unknown_outputs,
        load_case=lambda _: case,
        open_arrays=lambda _: case[:2],
        coarse_label_paths=coarse,
    )


def build_batches(*kind):
    return BatchDataset(TrainerAdapter(build_tiny_model(*kind)).build_loader(build_cases()), [0])


class RejectHostSynchronisation(TorchDispatchMode):
    """Refuses the host's arrays in an operation on the device, blocking copies, and indexing by masks."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()}
        assert len(devices) < 2 and not (META in devices and name.startswith("index")), name
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs["device"] == META and kwargs.get("non_blocking")
        return function(*args, **kwargs)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_deferred_augmentation_matches_nnunet(kind):
    batches, seen = build_batches(*kind), set()
    transforms = batches.loader.transforms.transforms
    transforms[:] = [step for step in transforms if "Noise" not in type(getattr(step, "transform", None)).__name__]
    deferred = batches.defer_augmentation(CPU)
    for number in range(20):
        crops = pickle.loads(pickle.dumps(deferred[number]))
        seen |= {"cropped" if crop.parameters.affine is None else "warped" for crop in crops}
        seen |= {step for crop in crops for step, _ in crop.parameters.transform_parameters}
        torch.testing.assert_close(deferred.augment_batch(crops), batches[number], atol=1e-3, rtol=0)
    assert seen == {"cropped", "warped", *range(len(device_augmentation.DeviceAugmenter(transforms).transforms))}


def test_noise_has_the_drawn_strength_and_repeats():
    spatial, noise, *_ = build_batches().loader.transforms.transforms
    noise.apply_probability, noise.transform.noise_variance = 1, 0.07
    augmenter = device_augmentation.DeviceAugmenter([spatial, noise])
    arrays = {count: torch.zeros(count, 30, 30, 30) for count in (2, 1)}

    def augment_patch(step):
        loop.seed_batch([0], step)
        crop = augmenter.sample_crop(*(Region(count, np.zeros(3, int), np.full(3, 30)) for count in (2, 1)), arrays.get)
        return augmenter.augment_crop(read_regions(crop, arrays.get))[0]

    assert augment_patch(0).std((1, 2, 3)).tolist() == pytest.approx([0.07] * 2, rel=0.1)
    assert augment_patch(0).equal(augment_patch(0)) and not augment_patch(0).equal(augment_patch(1))


@pytest.mark.parametrize("name", ["GaussianBlurTransform", "MaskImageTransform", "RemoveLabelTransform"])
def test_a_wrong_augmentation_is_left_to_the_loaders(name, monkeypatch, capsys):
    monkeypatch.setitem(device_augmentation.DEVICE_TRANSFORMS, name, lambda *_: None)
    assert build_batches().defer_augmentation(CPU) is None
    assert "Augmentation on the GPU differs" in capsys.readouterr().err


def test_a_cascades_later_stage_is_left_to_the_loaders(capsys):
    loader = TrainerAdapter(build_tiny_model(previous_stage="coarse")).build_loader(build_cases(coarse=True))
    assert BatchDataset(loader, [0]).defer_augmentation(CPU) is None and not capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_augmentation_network_and_loss_never_synchronise(kind, monkeypatch):
    model = build_tiny_model(*kind)
    adapter, network = TrainerAdapter(model), model.build_network(True).to(META)
    batches, generator = BatchDataset(adapter.build_loader(build_cases()), [0]), torch.Generator()
    batches.loader.transforms.transforms = device_augmentation._enable_all_transforms(
        batches.loader.transforms.transforms
    )
    deferred = batches.defer_augmentation(CPU)
    crops = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), deferred[0])
    with monkeypatch.context() as patch, RejectHostSynchronisation():
        patch.setattr(torch, "Generator", lambda device: generator)  # meta has none
        images, targets = deferred.augment_batch(crops)
    assert images.is_meta and images.shape[2:] == tuple(PATCHES[kind[0]])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # nor that
    assert not find_synchronisations(
        lambda: adapter.compute_losses(network, images, targets)["segmentation"].backward()
    )


@pytest.mark.parametrize("lowest", [0, 3], ids=["partly labelled", "unlabelled"])
def test_the_sync_free_loss_matches_nnunet(lowest):
    torch.manual_seed(0)
    adapter = TrainerAdapter(build_tiny_model("2d", "ignore"))
    outputs, targets = [torch.randn(2, 3, 8, 8, requires_grad=True)] * 2, [torch.randint(lowest, 4, (2, 1, 8, 8))] * 2
    actual, expected = (
        loss(outputs, [target.short() for target in targets]) for loss in (adapter.gpu_loss, adapter.loss)
    )
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, outputs[0])) for loss in (actual, expected)))


@pytest.mark.parametrize("name", [PLAIN, GATED_CLASS_NAMES[PLAIN], PAPER_CLASS_NAME])
def test_no_layer_of_a_unet_breaks_its_graph(name):
    network, graphs = build_tiny_model(network=name).build_network(name != PAPER_CLASS_NAME), []
    forward = torch.compile(network.forward, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    forward(torch.zeros(2, 2, 8, 8, 8))
    assert len(graphs) == 1


def test_a_long_run_compiles_its_steps_but_not_its_probe(tmp_path, monkeypatch, capsys):
    plan = SimpleNamespace(optimizer="sgd", learning_rate=0.01, weight_decay=0, gradient_clip=12, steps=3, plugins={})
    (module, batches), calls = build_training_components(plan, build_tiny_model(), build_cases(), [0]), []
    monkeypatch.setattr(loop, "_is_gpu", lambda device: True)
    monkeypatch.setattr(loop, "MIN_COMPILE_STEPS", 3)
    monkeypatch.setenv("NNATTN_LOADERS", "1")
    monkeypatch.setattr(torch, "compile", lambda eager, **_: lambda x: calls.append(len(x)) or eager(x))

    @torch.no_grad()
    def run_probe(network):
        return list(run_with_maps(network, torch.zeros(1, 2, 8, 8, 8))[1])

    history = loop.fit(module, batches, CPU, tmp_path / "checkpoint", "", run_probe)
    assert module.augment_batch and calls == [2] * 4 and history["snapshots"][-1]["maps"] == ["gate1"]
    assert "NNATTN_DISABLE" not in capsys.readouterr().err


@pytest.mark.parametrize("spacing", [(1, 1.3, 0.7), (1, 1, 4)], ids=["isotropic", "thick slices"])
def test_preprocessing_on_a_device_equals_the_cpus(spacing):
    resampling = {"resampling_fn_data": "resample_data_or_seg_to_shape", "spacing": [1.5, 0.8, 0.9]}
    resampling["resampling_fn_data_kwargs"] = {"order": 3, "force_separate_z": None}
    model = build_tiny_model(normalization_schemes=["ZScoreNormalization", "CTNormalization"], **resampling)
    model.plans.update(
        image_reader_writer="SimpleITKIOWithReorient",
        transpose_forward=[0, 2, 1],
        transpose_backward=[0, 2, 1],
        foreground_intensity_properties_per_channel={"0": {}, "1": CT.foreground},
    )
    scan = np.pad(np.random.default_rng(0).integers(-400, 400, (2, 9, 10, 7), np.int16), [(0, 0), *[(1, 2)] * 3])
    scan[:, :4, :4] = 0
    arguments = scan, None, Grid(scan.shape[1:], np.diag([*spacing, 1]))
    (actual, _, properties), is_on_device = preprocess_as_on_a_gpu(model.preprocess_scan, *arguments)
    expected, _, expected_properties = model.preprocess_scan(*arguments)
    assert is_on_device and properties == expected_properties
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_resampling_is_checked_against_the_cpu(kind, monkeypatch, capsys):
    model = build_tiny_model(*kind)
    assert export.verify_device_resampling(model, CPU)
    labels, changes = export._decode_labels, iter([0] * 9 + [1] * 9)  # the reference's slices come first
    monkeypatch.setattr(export, "_decode_labels", lambda *arguments: labels(*arguments) + next(changes))
    assert (
        not export.verify_device_resampling(model, CPU) and "resampling on the GPU differs" in capsys.readouterr().err
    )


@pytest.mark.parametrize("agrees", [True, False])
def test_tiles_and_maps_stay_on_a_device_only_if_it_agrees(agrees, monkeypatch):
    monkeypatch.setattr(predictor, "verify_device_resampling", lambda *_: agrees)
    monkeypatch.setattr(predictor, "create_autocast", lambda device: torch.no_grad())
    monkeypatch.setattr(blending, "_has_free_memory", lambda device, size: device == META)
    model, names = build_tiny_model("2d", "regions", normalization_schemes=["ZScoreNormalization"] * 2), []
    model.plans["foreground_intensity_properties_per_channel"] = {}
    state = predictor.ScanState(FoldComparison(1), names)
    segmenter = predictor.Segmenter(SimpleNamespace(load_into=lambda network, _: network), model, ["0"], META, False)
    with torch.inference_mode():
        slices = segmenter._predict_slices(torch.zeros(2, 2, 16, 24), state)
        if agrees:
            planes = list(model.configuration.resample_slices(slices, (2, 16, 24), (3, 9, 9), np.ones(3), np.ones(3)))
            assert [(plane.device, plane.shape) for plane in planes] == [(META, (9, 9, 3))] * 3 and names == ["gate1"]
        else:
            with pytest.raises(NotImplementedError, match="copy out of meta"):
                next(
                    segmenter._predict_tiles(
                        torch.zeros(2, 1, 16, 20), blending.Tiling((1, 16, 20), (1, 16, 20)), state
                    )
                )
