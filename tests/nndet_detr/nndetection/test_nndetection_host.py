"""The plug-in inside the real nnDetection 0.1, through that tool's own commands."""

import json
import os
import shutil
from pathlib import Path

import pytest

import nnattn
from nnattn_core.io.pickles import read_pickle
from tests.nndet_detr.nndetection.host import SHORT, SPLITS, Host

PYTHON = os.environ.get("NNATTN_NNDET_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="NNATTN_NNDET_PYTHON does not name nnDetection 0.1's interpreter")


class HostV01(Host):
    def train(self, config, *overrides, epochs=1, sweep=False):
        options = [f"train={config}", f"trainer_cfg.max_num_epochs={epochs}", *SHORT, *overrides]
        return self("nndet_train", 7, "-o", *options, *["--sweep"] * sweep)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = HostV01(tmp_path_factory.mktemp("nndetection"), PYTHON)
    host("nndet_prep", 7, "-o", "train=nnattn_dino", "-np", 1, "-npp", 1)
    host("nndet_unpack", host.task / "preprocessed/NnattnD3V001_3d/imagesTr", 1)
    return host


def test_the_planner_uses_a_separate_plan_name_and_converts_the_folds(host):
    assert not list((host.task / "preprocessed").glob("D3V001*"))
    assert [s["val"] for s in read_pickle(host.task / "preprocessed/splits_final.pkl")] == [s["val"] for s in SPLITS]


def test_mirrored_cubes_of_two_voxels_are_detected_exactly(host):
    result = json.loads(host("python", Path(__file__).with_name("exact_cubes.py")).splitlines()[-1])
    assert result == {"views": 8, "boxes": [[2, 4, 5, 7, 3, 6], [8, 14, 11, 17, 33, 36]]}


def test_the_full_pipeline_and_equal_metrics_for_its_predictions(host):
    model = "NnattnNnDETR_NnattnD3V001_3d"
    for fold in (0, 1):
        log = host.train("nnattn_nndetr", f"exp.fold={fold}", "trainer_cfg.num_train_batches_per_epoch=60", sweep=True)
        assert "nnattn mirror_axes: [" in log and "nnattn mirror_axes: [0, 1, 2]" not in log  # the classes are sided
        assert "nnattn mask_channels: 2 " in log
    host.assert_fold_scores(model, "mAP_IoU_0.10_0.50_0.05_MaxDet_100")
    host("nndet_consolidate", 7, model, "--sweep_boxes", "--num_folds", 2)
    host("nndet_predict", 7, model, "-npp", 1)
    host("nndet_eval", 7, model, -1, "--boxes", "--test")
    directory = host.models / model / "consolidated"
    expected = json.loads((directory / "test_results/results_boxes.json").read_text())
    actual = nnattn.evaluate(
        directory / "test_predictions", host.task / "raw_splitted/labelsTs", convention="nndetection"
    )
    assert actual["map_iou_0.1_0.5"] == pytest.approx(float(expected["mAP_IoU_0.10_0.50_0.05_MaxDet_100"]), abs=1e-6)
    assert actual["ap_iou_0.1"] > 0.4


@pytest.mark.parametrize("name", ["dino", "conditional_detr", "detr"])
def test_each_detector_trains_continues_and_sweeps(host, name):
    host.train(f"nnattn_{name}")
    assert host.train(f"nnattn_{name}", "train.mode=resume", epochs=2, sweep=True).count("Train loss reached") == 1
    (directory,) = host.models.glob(
        f"Nnattn{name.replace('_', '').upper().replace('CONDITIONAL', 'Conditional')}_NnattnD3V001_3d"
    )
    assert len(list(directory.glob("fold0/val_predictions/*_boxes.pkl"))) == 2


def test_nndetr_without_masks_resumes_with_its_stored_plan(host):
    host.train("nnattn_nndetr", "exp.tag=_boxes", "+model_cfg.nnattn.mask_channels=0")
    log = host.train("nnattn_nndetr", "exp.tag=_boxes", "train.mode=resume", epochs=2)
    assert "nnattn mask_channels: 0 " in log and log.count("Train loss reached") == 1


def test_a_users_detector_and_backbone_train_and_sweep(host):
    directory = Path(host.environment["PYTHONPATH"])
    (metadata := directory / "my_models-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-models\nVersion: 1.0\n")
    points = "[nnattn.detectors]\nmy-detr = my_models:MyDetr\n[nnattn.backbones]\nmine = my_models:MyBackbone\n"
    (metadata / "entry_points.txt").write_text(points)
    (directory / "my_models.py").write_text(
        "from nndet_detr.models import NnDetr\nfrom nndet_detr.models.backbone import Backbone\n"
        "class MyDetr(NnDetr): pass\nclass MyBackbone(Backbone): pass\n"
    )
    host.train("nnattn_plugin", "model_cfg.nnattn.detector=my-detr", "+model_cfg.nnattn.backbone=mine", sweep=True)
    fold = host.models / "NnattnPlugin_my-detr_NnattnD3V001_3d/fold0"
    assert len(list(fold.glob("val_predictions/*_boxes.pkl"))) == 2
    shutil.rmtree(metadata)
    with pytest.raises(AssertionError, match=r"install my-models==1\.0"):
        host("nndet_sweep", 7, fold.parent.name, 0)


def test_a_plan_under_nndetections_default_name_and_the_papers_preset(host):
    # The default planner needs a GPU. Its plan differs from NnattnD3V001's only in its name and anchors.
    shutil.copy(host.task / "preprocessed/NnattnD3V001_3d.pkl", host.task / "preprocessed/D3V001_3d.pkl")
    log = host.train("nnattn_detr", "plan=D3V001_3d", "model_cfg.nnattn.preset=paper-cada")
    (host.task / "preprocessed/D3V001_3d.pkl").unlink()
    assert "nnattn queries: 6 " in log
    assert (host.models / "NnattnDETR_D3V001_3d/fold0/model_last.ckpt").exists()


def test_its_evaluator_accepts_our_predictions(host, tmp_path):
    labels, out = host.task / "raw_splitted/labelsTs", host.models / "ours/fold0/test_predictions"
    nnattn.train(host.task, out=tmp_path / "run", folds=0, steps=60)
    nnattn.predict(tmp_path / "run", host.task / "raw_splitted/imagesTs", out=out, nndetection=True)
    host("nndet_eval", 7, "ours", 0, "--boxes", "--test")
    expected = json.loads((out.parent / "test_results/results_boxes.json").read_text())
    actual = nnattn.evaluate(out, labels, convention="nndetection")
    assert actual["map_iou_0.1_0.5"] == pytest.approx(float(expected["mAP_IoU_0.10_0.50_0.05_MaxDet_100"]), abs=1e-6)
    assert actual["ap_iou_0.1"] > 0.4
