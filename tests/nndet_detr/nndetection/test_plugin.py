"""The parts of the nnDetection plug-in that need no nnDetection."""

import importlib
import os
import pickle
import shutil
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from hypothesis import given
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_summary import ModelSummary

import nnattn
import nndet_detr
from nnattn_core import boxes as box
from nnattn_core.io.pickles import read_pickle, write_pickle
from nndet_detr.nndetection.translation import (
    choose_host_mirror_axes,
    compute_object_statistics,
    restore_plan,
    translate_plan,
)
from nndet_detr.nndetection.wrapper import MODULE_NAMES, HostedNetwork, IndexInstances
from nndet_detr.nndetection_version import MODULE_FILES_BY_VERSION
from tests.helpers import TINY, build_tiny_plan, draw_boxes, generate_boxes, write_image, write_json

ARCHITECTURE = {
    "classifier_classes": 3,
    "start_channels": 32,
    "conv_kernels": [[1, 3, 3], *[[3, 3, 3]] * 3],
    "strides": [[1, 2, 2], [2, 2, 2], 2],
}
CASE = {"original_spacing": [1, 4, 1], "size_after_cropping": (200, 40, 100)}
PLAN = {
    "patch_size": np.array([16, 64, 64]),
    "batch_size": 4,
    "target_spacing": np.array([1, 4, 1]),
    "transpose_forward": [1, 0, 2],
    "architecture": ARCHITECTURE,
    "dataset_properties": {
        "instance_props_per_patient": {
            "a": CASE | {"boxes": np.array([[9, 4, 20, 8, 29, 50]]), "instances": {"1": 0}},
            "empty": CASE | {"boxes": [], "instances": {}},
        }
    },
}


def write_test_pickle(path, content, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol))
    return path


@given(generate_boxes((9, 8, 7)))
def test_boxes_convert_to_first_voxel_less_one_and_last_plus_one(bounds):
    voxels = np.argwhere(draw_boxes((9, 8, 7), [bounds], [1]))
    low, high = voxels.min(0) - 1, voxels.max(0) + 1
    assert box.to_nndetection(bounds).tolist() == [low[0], low[1], high[0], high[1], low[2], high[2]]
    assert box.from_nndetection(box.to_nndetection(torch.tensor(bounds))).tolist() == bounds.tolist()


def test_the_hosts_boxes_become_millimetres_along_its_transposed_axes():
    statistics = compute_object_statistics(PLAN)
    assert statistics.boxes[0].tolist() == [[20, 10, 30, 32, 20, 50]]
    assert (statistics.spacing.tolist(), statistics.extents[0].tolist()) == ([4, 1, 1], [160, 200, 100])


@pytest.mark.parametrize("model", MODULE_NAMES)
def test_the_hosts_patch_and_batch_sizes_are_used(model):
    plan = translate_plan(model, PLAN, {"gpus": 1, "queries": 17})
    assert (plan.patch_size, plan.batch_size, plan.queries, plan.strides[0]) == ([16, 64, 64], 4, 17, [1, 2, 2])
    assert plan.mask_channels == (model == "nndetr")


def test_a_resumed_model_keeps_its_stored_plan_except_for_overrides():
    stored = build_tiny_plan().to_json()
    del stored["mask_channels"]  # as version 0.2.0 stored it
    plan = restore_plan("nndetr", {"architecture": {"nnattn": stored}}, {"gpus": 1, "mode": "resume", "queries": 20})
    assert plan == build_tiny_plan(queries=20, mask_channels=0)


def test_the_papers_preset_takes_the_hosts_backbone():
    plan = translate_plan("dino", PLAN, {"gpus": 0, "preset": "paper-lidc"})
    assert (plan.strides, plan.channels) == ([[1, 1, 1], [1, 2, 2], [2, 2, 2], [2, 2, 2]], [32, 64, 128, 256])
    assert (plan.queries, plan.steps, plan.first_level) == (40, 75 * 2500, 1)


@pytest.mark.parametrize(("case_count", "epochs"), [(90, 25), (2000, 40), (4000, 75)])
def test_the_schedule_follows_the_object_count(case_count, epochs):
    case = PLAN["dataset_properties"]["instance_props_per_patient"]["a"]
    host_plan = PLAN | {"dataset_properties": {"instance_props_per_patient": dict.fromkeys(range(case_count), case)}}
    assert translate_plan("dino", host_plan, {"gpus": 1}).steps == epochs * 2500
    assert translate_plan("dino", host_plan, {"gpus": 0}).steps == 2500


@pytest.mark.parametrize("model", MODULE_NAMES)
def test_lightnings_model_summary_runs_as_version_2_runs_it(model):
    class Summarised(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = HostedNetwork(build_tiny_plan(model, mask_channels=2 * (model == "nndetr")), 1, 2)
            self.example_input_array = torch.zeros(1, 1, 16, 24, 32)

        def forward(self, images):
            return self.model.inference_step(images)

    assert ModelSummary(Summarised(), max_depth=10).total_flops > 0


@pytest.mark.parametrize(
    ("names", "direction", "expected"),
    [
        (["nodule"], np.eye(3), [0, 1, 2]),
        (["kidney_left"], np.eye(3), [0, 1]),
        (["kidney_left"], np.eye(3)[[2, 0, 1]], [0, 2]),  # sagittal: the first array axis, which is transposed to 1
    ],
)
def test_the_host_does_not_mirror_an_axis_that_a_class_name_specifies(names, direction, expected):
    case = CASE | {"boxes": np.array([[89, 14, 110, 25, 39, 60]]), "instances": {"1": 0}, "itk_direction": direction}
    properties = {"class_dct": dict(enumerate(names)), "instance_props_per_patient": {"a": case}}
    assert choose_host_mirror_axes(PLAN | {"dataset_properties": properties}) == expected


def test_a_setting_that_is_the_hosts_or_unknown_is_refused():
    with pytest.raises(nnattn.InputError, match="patch_size: is not a setting"):
        translate_plan("dino", PLAN, {"gpus": 1, "patch_size": [8, 8, 8]})


def test_the_wrapper_takes_the_empty_targets_of_both_versions():
    network = HostedNetwork(build_tiny_plan("dino"), 1, 2)
    targets = {
        "target_boxes": [torch.tensor([[]]), torch.zeros(0, 6), torch.tensor([[-1.0, 2, 4, 8, 3, 9]])],
        "target_classes": [torch.tensor([]), torch.tensor([]), torch.tensor([1])],
    }
    losses, predictions = network.validation_step(images=torch.randn(3, 1, 16, 24, 32), targets=targets, batch_num=0)
    assert sum(losses.values()).isfinite()
    assert [boxes.shape[1] for boxes in predictions["pred_boxes"]] == [6, 6, 6]
    assert all(
        0 < len(boxes) == len(scores) for boxes, scores in zip(predictions["pred_boxes"], predictions["pred_scores"])
    )


def test_nndetr_learns_from_the_hosts_instance_ids():
    bounds = [[1, 2, 3, 5, 8, 9], [5, 2, 3, 9, 8, 9]]  # they touch
    masks = np.stack([draw_boxes((16, 24, 32), bounds, ids) for ids in ([7, 40_000], [0, 0])])[:, None]
    targets = IndexInstances()(
        target=torch.from_numpy(masks).float(),
        present_instances=[torch.tensor([7, 40_000], dtype=torch.int), torch.zeros(0, dtype=torch.int)],
        target_boxes=[box.to_nndetection(torch.tensor(bounds).float()), torch.tensor([[]])],
        target_classes=[torch.tensor([1, 0]), torch.tensor([])],
    )
    assert (targets["target_instances"][0, 0].numpy() == draw_boxes((16, 24, 32), bounds, [1, 2])).all()
    assert not targets["target_instances"][1].any()
    model = HostedNetwork(build_tiny_plan(mask_channels=2), 1, 2)
    losses, predictions = model.validation_step(torch.randn(2, 1, 16, 24, 32), targets)
    sum(losses.values()).backward()
    assert model.network.mask_head.classify.weight.grad.any() and len(predictions["pred_boxes"]) == 2


def install_layout(directory, files, monkeypatch):
    """Create only the files that identify a version."""
    for name in ("__init__.py", *files):
        write_json(directory / "nndet" / name, {})
    monkeypatch.syspath_prepend(directory)


@pytest.mark.parametrize("version", MODULE_FILES_BY_VERSION)
@pytest.mark.parametrize("model", MODULE_NAMES)
def test_hydra_finds_the_configs_of_the_installed_version(tmp_path, monkeypatch, version, model):
    install_layout(tmp_path, MODULE_FILES_BY_VERSION[version], monkeypatch)
    groups = ["augment_cfg/more_modular_ord1", "io_cfg/offsetV2_obj_bal", "accelerator_cfg/gpu1_mixed16"]
    for name in ["v001"] if version == "v01" else groups:
        write_json(tmp_path / f"conf/train/{name}.yaml", {"name": "theirs", "rotation_x": [-30, 30]})
    write_json(tmp_path / "conf/config.yaml", {"defaults": [{"train": "v001"}]})
    with initialize_config_dir(str(tmp_path / "conf"), version_base="1.3"):
        config = compose("config.yaml", [f"train=nnattn_{model.replace('-', '_')}"])
    assert config.module == MODULE_NAMES[model]
    assert config.plan == {"v01": "NnattnD3V001_3d", "v20": "D3V002Blosc_3d"}[version]
    assert config.additional_imports[0] == "nndet_detr.nndetection"
    assert config.model_cfg.nnattn.preset is None
    if version == "v20":
        assert (config.augment_cfg.name, config.augment_cfg.rotation_x) == ("theirs", [-20, 20])


@pytest.mark.parametrize(
    ("module", "files", "message"),
    [
        ("nnattn_planners.nndetection", None, "is not installed"),
        ("nnattn_planners.nndetection", ["other.py"], "is neither"),
        ("nndet_detr.nndetection", ["other.py"], "is neither"),
        ("nnattn_planners.nndetection", MODULE_FILES_BY_VERSION["v20"], "is incompatible"),
        ("nndet_detr.nndetection", MODULE_FILES_BY_VERSION["v20"], "is incompatible"),
    ],
)
def test_importing_the_plug_in_names_the_required_versions(tmp_path, monkeypatch, module, files, message):
    for name in [name for name in sys.modules if name.startswith("nndet_detr.nndetection.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "nndet_detr.nndetection")
    monkeypatch.setattr(nndet_detr, "nndetection", nndet_detr.nndetection)  # a new import rebinds it
    if files:
        install_layout(tmp_path, files, monkeypatch)
    with pytest.raises(ImportError, match=rf"needs nnDetection 0\.1 or 2\.0.*{message}"):
        importlib.import_module(module)
    for name in [name for name in sys.modules if name.partition(".")[0] == "nndet"]:
        del sys.modules[name]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_and_arrays_unpickle(tmp_path, protocol):
    arrays = [
        np.arange(6, dtype=">f4").reshape(2, 3).T,
        np.zeros((0, 6)),
        np.array(["a", "bc"]),
        np.array(["d"], object),
    ]
    content = read_pickle(
        write_test_pickle(tmp_path / "a.pkl", OrderedDict(arrays=arrays, number=np.float32(2)), protocol)
    )
    assert [(a.shape, a.tolist()) for a in content["arrays"]] == [(a.shape, a.tolist()) for a in arrays]
    assert content["number"] == 2


def test_reading_a_pickle_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(nnattn.InputError, match="only plain data"):
        read_pickle(write_test_pickle(tmp_path / "a.pkl", {"pred_boxes": np.array([Payload()])}))
    assert not (tmp_path / "made").exists()


def test_written_pickles_reference_no_module_of_numpy_2(tmp_path):
    write_pickle(tmp_path / "a.pkl", np.zeros((0, 6), np.float32))
    assert b"_core" not in (tmp_path / "a.pkl").read_bytes()
    assert pickle.loads((tmp_path / "a.pkl").read_bytes()).shape == (0, 6)


@pytest.mark.parametrize("instances", [True, False])
def test_evaluate_reads_nndetections_predictions(tmp_path, instances):
    write_image(tmp_path / "labels/a_b.nii.gz", draw_boxes((12, 10, 8), [[1, 2, 3, 3, 5, 7]], [2]))
    if instances:
        write_json(tmp_path / "labels/a_b.json", {"instances": {"2": 1}})
    content = {"pred_boxes": np.array([[2.0, 1, 7, 5, 0, 3]]), "pred_scores": np.ones(1), "pred_labels": np.ones(1)}
    write_test_pickle(tmp_path / "out/a_b_boxes.pkl", content | {"restore": True})
    assert nnattn.evaluate(tmp_path / "out", tmp_path / "labels")["ap_iou_0.5"] == 1
    write_test_pickle(tmp_path / "out/a_b_boxes.pkl", content | {"restore": False})
    with pytest.raises(nnattn.InputError, match="preprocessed grid"):
        nnattn.evaluate(tmp_path / "out", tmp_path / "labels")


def test_both_formats_of_a_prediction_score_the_same(trained, tmp_path):
    data, run = trained
    nnattn.predict(run, data / "imagesTr", out=tmp_path / "both", tta=False, nndetection=True)
    only = shutil.copytree(tmp_path / "both", tmp_path / "only", ignore=shutil.ignore_patterns("*.json"))
    json_scores, pickle_scores = (
        nnattn.evaluate(directory, data / "labelsTr") for directory in (tmp_path / "both", only)
    )
    assert pickle_scores["by_class"]["3"]["ap_iou_0.5"] == json_scores["by_class"]["3"]["ap_iou_0.5"] > 0.8
    nnattn.predict(run, data / "imagesTr/case_00.nii.gz", out=only, tta=False)
    assert not (only / "case_00_boxes.pkl").exists()


def test_nndetections_folds_are_honoured(dataset, tmp_path):
    fold = OrderedDict(train=np.array(["case_00", "case_01", "case_02"]), val=np.array(["case_03", "case_04"]))
    write_test_pickle(dataset / "preprocessed/splits_final.pkl", [fold])
    assert list(nnattn.train(dataset, out=tmp_path / "run", steps=1, settings=TINY)["scan_scores"]) == list(fold["val"])
