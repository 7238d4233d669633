"""Boxes from a U-Net's connected components."""

import json
import shutil

import numpy as np
import pytest
import torch

import nnattn
from nnattn.tasks.detection.components import components_to_detections, write_component_run
from nnattn_core.data.objects import ObjectRule, extract_objects
from nnattn_core.io.checkpoints import read_tensors, write_tensors
from nnattn_core.io.detections import read_prediction
from nnattn_core.io.images import read_mask
from nnattn_planners.gated import GatedPlannerMixin
from tests.helpers import draw_boxes, write_blobs, write_image, write_json

SMALL = {"patch_size": [16, 16, 16], "mirror_axes": []}


def read_json(path):
    return json.loads(path.read_text())


def test_components_are_26_connected_and_scored_by_mean_probability():
    labels = draw_boxes(
        (9, 9, 9), [[0, 0, 0, 2, 2, 2], [2, 2, 2, 3, 3, 3], [6, 6, 6, 7, 7, 8], [0, 5, 5, 1, 6, 6]], [1, 1, 1, 2]
    )
    probabilities = np.full(labels.shape, 0.9)
    probabilities[6, 6, 6] = 0.5
    detections = components_to_detections(labels, {1: probabilities}, ObjectRule({0: "cell"}, skipped={1: "dust"}))
    assert detections.boxes.tolist() == [[0, 0, 0, 3, 3, 3], [6, 6, 6, 7, 7, 8]]
    assert (detections.classes.tolist(), detections.scores.round(6).tolist()) == ([0, 0], [0.9, 0.7])
    assert [int(mask.values.sum()) for mask in detections.masks] == [9, 2]
    merged = components_to_detections(
        labels, {1: probabilities, 5: probabilities}, ObjectRule({1: "a", 5: "b"}, one_box_per_label=True)
    )
    assert (merged.boxes.tolist(), merged.classes.tolist()) == ([[0, 0, 0, 7, 7, 8]], [1])


def test_a_unet_is_scored_as_a_detector_and_resumed(tmp_path):
    data, unet, out = write_blobs(tmp_path / "data", cases=10), tmp_path / "unet", tmp_path / "boxes"
    for path in list((data / "labelsTr").iterdir()):
        write_json(path.with_name(path.name.replace(".nii.gz", ".json")), {"instances": {"1": 0, "3": 4}})
    write_json(data / "dataset.json", {"modalities": {"0": "MRI"}, "labels": {"0": "bright", "4": "dark"}})
    nnattn.train(data, out=unet, model="unet", folds=0, steps=60, settings=SMALL, device="cpu")
    write_json(unet / "source.json", {"dataset": "here"})
    scores = write_component_run(unet, data, out, "cpu")
    assert scores == read_json(out / "metrics.json")
    assert (scores["cases"], list(scores["by_class"])) == (2, ["0", "4"])
    assert scores["ap_iou_0.1"] > 0.5 and scores["dice"] > 0.3
    assert read_json(out / "run.json")["model"] == "unet-components"
    for name in ("source.json", "splits_final.json", "fold_0/history.json"):
        assert read_json(out / name) == read_json(unet / name)

    first, second = sorted((out / "fold_0/predictions").iterdir())
    labels = unet / f"predictions/{first.stem}.nii.gz"
    expected = extract_objects(read_mask(labels)[0], labels, ObjectRule({1: "bright", 5: "dark"}))
    detections = read_prediction(first).detections
    assert sorted(zip(detections.classes + 1, detections.boxes.tolist())) == sorted(
        zip(expected.classes, expected.boxes.tolist())
    )
    assert 1 / 3 < detections.scores.min() < detections.scores.max() < 1
    modification_time = first.stat().st_mtime_ns
    second.unlink()
    assert write_component_run(unet, data, out, "cpu") == scores
    assert first.stat().st_mtime_ns == modification_time
    with pytest.raises(nnattn.InputError, match="another model"):
        write_component_run(unet, data, shutil.copytree(unet, tmp_path / "taken"), "cpu")
    write_image(data / "imagesTr/case_00.nii.gz", np.ones((32, 28, 18)), (1, 1, 1.25), (10, -20, 30))
    with pytest.raises(nnattn.InputError, match="other scans or labels"):
        write_component_run(unet, data, out, "cpu")


def test_each_region_is_scored_by_its_sigmoid_probability(dataset, tmp_path):
    labels = {"background": 0, "dark": 3, "both": [1, 3]}
    write_json(
        dataset / "dataset.json", {"channel_names": {"0": "MRI"}, "labels": labels, "regions_class_order": [3, 1]}
    )
    nnattn.train(dataset, out=tmp_path / "unet", model="unet", folds=0, steps=1, settings=SMALL, device="cpu")
    checkpoint = read_tensors(path := next(tmp_path.rglob("checkpoint_final.pth")))
    for name, values in checkpoint["network_weights"].items():
        if "seg_layers" in name:  # constant logits, the outer region's first
            values.copy_(torch.tensor([2.0, 1.0] if name.endswith("bias") else 0.0))
    write_tensors(path, checkpoint)
    write_component_run(tmp_path / "unet", dataset, tmp_path / "boxes", "cpu")
    detections = read_json(next((tmp_path / "boxes/predictions").glob("*.json")))["detections"]
    assert [(detection["label"], round(detection["score"], 3)) for detection in detections] == [
        ("both", 0.881),
        ("dark", 0.731),
    ]


def test_a_cascade_is_scored_too(dataset, tmp_path, monkeypatch):
    # nnU-Net plans a cascade only if the scans exceed its memory budget.
    estimate = GatedPlannerMixin.static_estimate_VRAM_usage
    monkeypatch.setattr(GatedPlannerMixin, "static_estimate_VRAM_usage", staticmethod(lambda *a: 1200 * estimate(*a)))
    settings = {"configuration": "3d_cascade_fullres", "mirror_axes": []}
    nnattn.train(
        dataset, out=tmp_path / "unet", model="attention-unet", folds=0, steps=1, settings=settings, device="cpu"
    )
    assert write_component_run(tmp_path / "unet", dataset, tmp_path / "boxes", "cpu")["objects"] == 2
