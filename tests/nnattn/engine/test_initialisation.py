"""`train --init` with other classes or channels, and a detector on a U-Net's encoder."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import load_file

import nnattn
from nnattn_core.io.images import read_scan
from nnattn_core.runs import Run
from nnattn_core.training.transfer import NameMapping
from nnattn_planners.gated import GatedPlannerMixin
from nndet_detr.pipeline.detector import Detector
from nnunet_ag.pipeline.model_directory import ModelDirectory
from tests.helpers import TINY, draw_boxes, write_blobs, write_image, write_json

UNET = {"patch_size": [16, 16, 16], "channels": [8, 16, 16]}
MODEL_DIRECTORY, FROZEN = "nnunet_3d_fullres", {"learning_rate": 1e-12}


def train_tiny_run(dataset, out, model="nndetr", settings=None, **options):
    settings = (UNET if "unet" in model else TINY) if settings is None else settings
    is_new = "init" in options and dataset.name.startswith("new")  # its case ids are those of `source_dataset`
    options = {"folds": 0, "steps": 1, "device": "cpu", "new_patients": is_new} | options
    return nnattn.train(dataset, out=out, model=model, settings=settings, **options)


@pytest.fixture(scope="module")
def source_dataset(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("old") / "data", cases=5)


@pytest.fixture(scope="module")
def target_dataset(tmp_path_factory):
    """Other scans with the same ids, one more channel, and other classes. The shared ones have other indices."""
    directory, random = tmp_path_factory.mktemp("new"), np.random.default_rng(1)
    for index in range(5):
        low = random.integers(1, 4, (3, 3)) + np.outer(range(3), [9, 6, 3])
        mask = draw_boxes((30, 26, 18), np.hstack([low, low + 5]), (1, 2, 3))
        write_image(directory / f"labelsTr/case_{index:02d}.nii.gz", mask, (1, 1, 1.1))
        for channel in range(2):
            image = (30 * mask + random.normal(100, 8, mask.shape)).astype(np.int16)
            write_image(directory / f"imagesTr/case_{index:02d}_000{channel}.nii.gz", image, (1, 1, 1.1))
    labels = {"background": 0, "Dark": 1, "cyst": 2, "stone": 3}
    description = {"channel_names": {"0": "PET", "1": "MRI"}, "labels": labels, "file_ending": ".nii.gz"}
    return write_json(directory / "dataset.json", description).parent


@pytest.fixture(scope="module")
def unet(source_dataset):
    train_tiny_run(source_dataset, source_dataset.with_name("unet"), "attention-unet", steps=2)
    return source_dataset.with_name("unet")


@pytest.fixture(scope="module")
def detector(source_dataset):
    train_tiny_run(source_dataset, source_dataset.with_name("detector"))
    return source_dataset.with_name("detector")


@pytest.mark.parametrize(
    ("before", "after", "expected_indices"),
    [("ab", "BA", [1, 0]), ("ab", "xy", [0, 1]), ("ab", "bx", [1, None]), ("ab", "xbz", [None, 1, None])],
)
def test_names_are_matched_by_name_and_then_by_index(before, after, expected_indices):
    assert NameMapping(list(before), list(after)).source_indices == expected_indices


@pytest.mark.parametrize("model", ["nndetr", "dino", "detr"])
def test_a_detector_keeps_every_weight_that_fits_other_classes_and_channels(
    source_dataset, target_dataset, tmp_path, model, capsys
):
    train_tiny_run(source_dataset, tmp_path / "source", model, TINY | {"queries": 10}, folds="all", steps=2)
    settings = FROZEN | {"patch_size": TINY["patch_size"], "queries": 12}
    assert (
        train_tiny_run(target_dataset, tmp_path / "run", model, settings, init=tmp_path / "source", seed=1)["cases"]
        == 1
    )
    assert "PET from zero, MRI from MRI; classes: Dark from dark, cyst anew, stone anew" in capsys.readouterr().err

    before, after = (load_file(tmp_path / name / "weights.safetensors") for name in ("source/fold_all", "run/fold_0"))
    first, extra_row_counts = "backbone.stages.0.down.0.weight", set()
    expected = torch.cat([torch.zeros_like(before[first]), before.pop(first)], 1)
    torch.testing.assert_close(after[first], expected)
    mask_names = [name for name in before if name.startswith("mask_head.classify")]
    assert len(mask_names) == (2 if model == "nndetr" else 0)
    for name in mask_names:  # the channel of `dark`
        torch.testing.assert_close(after[name].chunk(3)[0], before.pop(name).chunk(2)[1])
    for name, weight in before.items():
        extra_row_counts.add(extra_row_count := len(after[name]) - len(weight))
        if extra_row_count == 1:  # the row of `dark`, and those for boxes or for no object
            torch.testing.assert_close(torch.cat([after[name][:1], after[name][3:]]), weight[1:])
        else:
            torch.testing.assert_close(after[name][: len(weight)], weight)
    assert extra_row_counts == ({0, 1} if model == "nndetr" else {0, 1, 2})


def test_a_detector_gains_and_drops_its_mask_head(source_dataset, detector, tmp_path):
    train_tiny_run(source_dataset, tmp_path / "boxes", settings=FROZEN | {"mask_channels": 0}, init=detector)
    train_tiny_run(source_dataset, tmp_path / "masks", settings=FROZEN, init=tmp_path / "boxes")
    source, without_masks, with_masks = (
        load_file(run / "fold_0/weights.safetensors") for run in (detector, tmp_path / "boxes", tmp_path / "masks")
    )
    assert without_masks.keys() < with_masks.keys() == source.keys()
    for name, weight in without_masks.items():
        torch.testing.assert_close(weight, source[name])
        torch.testing.assert_close(with_masks[name], source[name])


def test_a_unet_keeps_every_weight_that_fits_other_classes_and_channels(unet, target_dataset, tmp_path):
    scores = train_tiny_run(target_dataset, tmp_path / "run", "attention-unet", FROZEN, init=unet, folds=1, seed=1)
    assert "stone" in json.dumps(scores)
    before, after = (
        ModelDirectory(unet / MODEL_DIRECTORY).read_weights("0"),
        ModelDirectory(tmp_path / "run" / MODEL_DIRECTORY).read_weights("1"),
    )
    assert before.keys() == after.keys()
    for name, weight in before.items():
        if "seg_layers" in name:
            assert len(after[name]) == 4
            torch.testing.assert_close(after[name][:2], weight[[0, 2]])
        else:
            torch.testing.assert_close(after[name] if after[name].shape == weight.shape else after[name][:, 1:], weight)
    with pytest.raises(nnattn.InputError, match="give more than 0 steps"):
        train_tiny_run(target_dataset, tmp_path / "untrained", "attention-unet", {}, init=unet, steps=0)


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"settings": {"configuration": "2d"}}])
def test_new_ct_classes_get_a_new_intensity_window_and_spacing(source_dataset, tmp_path, options):
    def write_ct_description(directory, labels):
        return write_json(directory / "dataset.json", {"modality": {"0": "CT"}, "labels": labels}).parent

    def set_coarse_spacing(image):
        image.SetSpacing((3, 3, 3.75))
        return image

    source = write_ct_description(
        shutil.copytree(source_dataset, tmp_path / "ct"), {"0": "background", "1": "bright", "3": "dark"}
    )
    paper = {"patch_size": [32, 32, 16], "channels": [4] * 5}
    train_tiny_run(source, tmp_path / "source", "unet", **{"settings": paper} | options)
    for path in source.glob("*/*.nii.gz"):
        image = sitk.ReadImage(path)
        sitk.WriteImage(set_coarse_spacing(image + 500 if "images" in path.parent.name else image == 1), path)
    train_tiny_run(
        write_ct_description(source, {"0": "background", "1": "stone"}),
        tmp_path / "run",
        "unet",
        {},
        init=tmp_path / "source",
    )
    stored = Run(tmp_path / "run").read()
    assert stored["plan"]["spacing"]["value"][-2:] == [3, 3]
    assert stored["nnunet"]["plans"]["foreground_intensity_properties_per_channel"]["0"]["percentile_00_5"] > 600


def test_both_stages_of_a_cascade_start_on_other_classes(source_dataset, target_dataset, tmp_path, monkeypatch, capsys):
    estimate = (
        GatedPlannerMixin.static_estimate_VRAM_usage
    )  # nnU-Net plans a cascade only if a scan exceeds its memory budget
    monkeypatch.setattr(
        GatedPlannerMixin, "static_estimate_VRAM_usage", staticmethod(lambda *arguments: 1200 * estimate(*arguments))
    )
    train_tiny_run(source_dataset, tmp_path / "source", "unet", {"configuration": "3d_cascade_fullres"}, folds="all")
    assert train_tiny_run(target_dataset, tmp_path / "run", "unet", {}, init=tmp_path / "source")["cases"] == 1
    assert "coarse Dark from coarse dark, coarse cyst from zero" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["ours", "stock resenc"])
def test_a_detectors_backbone_computes_the_features_of_the_encoder(source_dataset, unet, tmp_path, kind):
    source = model_directory = unet / MODEL_DIRECTORY
    if kind != "ours":
        strides = {"strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]], "kernels": [[1, 3, 3], [3, 3, 3], [3, 3, 3]]}
        train_tiny_run(
            source_dataset, tmp_path / "resenc", "unet", UNET | strides | {"architecture": "resenc-m"}, folds="all"
        )
        source = model_directory = shutil.copytree(tmp_path / "resenc" / MODEL_DIRECTORY, tmp_path / "elsewhere/model")
        plans = json.loads((model_directory / "plans.json").read_text())
        transposition = {
            "transpose_forward": [2, 0, 1],
            "transpose_backward": [1, 2, 0],
            "image_reader_writer": "SimpleITKIO",
        }
        write_json(model_directory / "plans.json", plans | transposition)
    train_tiny_run(
        source_dataset, tmp_path / "run", settings=TINY | FROZEN, init=unet if kind == "ours" else source, folds=None
    )
    (fold,) = Run(tmp_path / "run").list_trained_folds()  # the other folds would hold out cases that the encoder saw
    assert fold.name == ("0" if kind == "ours" else "all")

    model, path = ModelDirectory(model_directory).read(), source_dataset / "imagesTr/case_00.nii.gz"
    encoder = ModelDirectory(model_directory).load_into(model.build_network(), fold.name).encoder
    backbone = Detector.from_run(Run(tmp_path / "run")).load_network(fold.weights).backbone
    scan, grid = read_scan([path])
    scan, order = scan[:, :, :, :16].astype(np.float32), (0, *(n + 1 for n in model.plans_manager.transpose_forward))
    with torch.no_grad():
        expected = encoder(torch.tensor(model.to_reader_axes(scan, grid).transpose(order).copy())[None])
        actual = backbone(torch.tensor(grid.to_standard_array(scan).copy())[None])
    assert len(actual) == 3
    for actual_features, expected_features in zip(actual, expected):
        stored = model.to_file_axes(expected_features[0].numpy().transpose(np.argsort(order)), grid)
        np.testing.assert_allclose(grid.to_file_array(actual_features[0].numpy()), stored, atol=2e-3)
    assert nnattn.predict(tmp_path / "run", path, out=tmp_path / "out", tta=False)


def copy_with_new_ids(source, target, change=lambda image: image, name=lambda index: 4 - index):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.nii.gz"))
    for path in source.glob("*/*.nii.gz"):
        image = sitk.ReadImage(path)
        written = target / path.parent.name / f"case_{name(int(path.name[5:7])):02d}.nii.gz"
        sitk.WriteImage(change(image) if path.parent.name == "imagesTr" else image, written)
    return target


@pytest.mark.parametrize(("source", "model"), [("detector", "nndetr"), ("unet", "nndetr"), ("unet", "attention-unet")])
def test_no_fold_is_scored_on_what_the_source_trained_on(source_dataset, tmp_path, request, source, model):
    start = {"init": request.getfixturevalue(source), "settings": {}}
    with pytest.raises(nnattn.InputError, match="has no fold 1"):
        train_tiny_run(source_dataset, tmp_path / "run", model, folds=1, **start)
    with pytest.raises(nnattn.InputError, match="was trained on case_"):
        train_tiny_run(
            copy_with_new_ids(source_dataset, tmp_path / "renamed", name=lambda n: (n + 1) % 5),
            tmp_path / "run",
            model,
            **start,
        )
    with pytest.raises(nnattn.InputError, match="has no fold 1"):
        train_tiny_run(
            copy_with_new_ids(source_dataset, tmp_path / "brighter", lambda image: image * 2, int),
            tmp_path / "run",
            model,
            folds=1,
            **start,
        )
    assert not (tmp_path / "run").exists()


def test_the_leakage_check_is_transitive(source_dataset, target_dataset, detector, tmp_path):
    train_tiny_run(target_dataset, tmp_path / "between", init=detector)
    with pytest.raises(nnattn.InputError, match="has no fold 1"):
        train_tiny_run(source_dataset, tmp_path / "run", init=tmp_path / "between", folds=1)


@pytest.mark.parametrize("ignored", ["nothing", "trained_on.json"])
def test_equal_ids_are_refused_unless_the_patients_are_new(source_dataset, target_dataset, detector, tmp_path, ignored):
    source = shutil.copytree(detector, tmp_path / "source", ignore=shutil.ignore_patterns(ignored))
    cropped = tmp_path / "cropped"
    shutil.copytree(source_dataset, cropped)
    for path in cropped.glob("*/*.nii.gz"):
        sitk.WriteImage(sitk.ReadImage(path)[1:], path)
    for data in (cropped, target_dataset):
        with pytest.raises(nnattn.InputError, match=r"by their ids(.|\n)*--new-patients"):
            train_tiny_run(data, tmp_path / "run", init=source, folds=1, new_patients=False)


def test_an_external_model_passes_the_leakage_check_by_its_fingerprint(source_dataset, target_dataset, unet, tmp_path):
    external_model = tmp_path / "elsewhere/model"
    shutil.copytree(unet / MODEL_DIRECTORY, external_model, ignore=shutil.ignore_patterns("trained_on.json"))
    options = {"init": external_model, "folds": 1, "new_patients": False}
    with pytest.raises(nnattn.InputError, match="does not show whether"):
        train_tiny_run(target_dataset, tmp_path / "run", **options)
    write_json(
        external_model / "dataset_fingerprint.json", {"spacings": [[1.25, 1, 1]], "shapes_after_crop": [[18, 28, 32]]}
    )
    with pytest.raises(nnattn.InputError, match="does not show whether"):
        train_tiny_run(source_dataset, tmp_path / "run", **options)
    assert train_tiny_run(target_dataset, tmp_path / "run", **options)["cases"] == 1


def test_an_incompatible_source_is_refused(source_dataset, detector, unet, tmp_path):
    with pytest.raises(nnattn.InputError, match="is a run of nndetr"):
        train_tiny_run(source_dataset, tmp_path / "run", "dino", init=detector)
    with pytest.raises(nnattn.InputError, match="width: differs from that of the --init model"):
        train_tiny_run(source_dataset, tmp_path / "run", settings={"width": 64}, init=detector)
    other = shutil.copytree(unet / MODEL_DIRECTORY, tmp_path / "model")
    (other / "plans.json").write_text((other / "plans.json").read_text().replace("LeakyReLU", "ReLU"))
    with pytest.raises(nnattn.InputError, match="an encoder that a detector cannot take"):
        train_tiny_run(source_dataset, tmp_path / "run", init=other)
