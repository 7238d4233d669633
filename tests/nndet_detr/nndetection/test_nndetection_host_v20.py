"""The plug-in inside the real nnDetection 2.0, through that tool's own commands."""

import json
import os
import shutil
from pathlib import Path

import pytest

import nnattn
from nndet_detr.nndetection.wrapper import MODULE_NAMES
from tests.nndet_detr.nndetection.host import SHORT, Host

PYTHON = os.environ.get("NNATTN_NNDET2_PYTHON")
PLAN_NAME = "D3V002Blosc_3d"
pytestmark = pytest.mark.skipif(not PYTHON, reason="NNATTN_NNDET2_PYTHON does not name nnDetection 2.0's interpreter")


class HostV20(Host):
    def train(self, config, *overrides, fold=0, epochs=1, flags=()):
        return self(
            "nndet_train", 7, config, fold, *flags, "-o", f"trainer_cfg.max_num_epochs={epochs}", *SHORT, *overrides
        )


def read_json(path):
    return json.loads(path.read_text())


def assert_equal_metrics(host, directory):
    expected = read_json(directory / "test_results/results_boxes.json")
    actual = nnattn.evaluate(
        directory / "test_predictions", host.task / "raw_splitted/labelsTs", convention="nndetection"
    )
    assert actual["map_iou_0.1_0.5"] == pytest.approx(float(expected["mAP_IoU_0.10_0.50_0.05"]), abs=1e-6)
    assert actual["ap_iou_0.1"] > 0.4


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    # The anchor search drops boxes with an extreme size on any axis, and fails if none remain, as with seed 0.
    host = HostV20(tmp_path_factory.mktemp("nndetection"), PYTHON, seed=4)
    host("nndet_prep", 7, "-np", 1, "-npp", 1)
    shutil.copy(host.task / "splits_final.json", host.task / "preprocessed")
    return host


def test_mirrored_cubes_of_two_voxels_are_detected_exactly(host):
    result = json.loads(host("python", Path(__file__).with_name("exact_cubes.py")).splitlines()[-1])
    assert result == {"views": 8, "boxes": [[2, 4, 5, 7, 3, 6], [8, 14, 11, 17, 33, 36]]}


def test_the_full_pipeline_and_equal_metrics_for_its_predictions(host):
    model = f"NnattnNnDETR_{PLAN_NAME}"
    for fold in (0, 1):
        log = host.train("nnattn_nndetr", "trainer_cfg.num_train_batches_per_epoch=60", fold=fold, flags=["--sweep"])
        assert "nnattn mirror_axes: [" in log and "nnattn mirror_axes: [0, 1, 2]" not in log  # the classes are sided
        assert "nnattn mask_channels: 2 " in log
    host.assert_fold_scores(model, "mAP_IoU_0.10_0.50_0.05")
    host("nndet_consolidate", 7, model, "--sweep", "--num_folds", 2)
    host("nndet_predict_with_imagesTs", 7, model, -1, "-npp", 1)
    host("nndet_eval", 7, model, -1, "--boxes", "--test")
    assert_equal_metrics(host, host.models / model / "consolidated")


@pytest.mark.parametrize("detector", ["dino", "conditional-detr", "detr"])
def test_each_detector_trains_and_validates(host, detector):
    log = host.train(f"nnattn_{detector.replace('-', '_')}")
    assert log.count("Train: loss") == 1 and "Val: loss" in log
    assert (host.models / f"{MODULE_NAMES[detector]}_{PLAN_NAME}/fold0/model_last.ckpt").exists()


def test_nndetr_without_masks_continues_with_its_stored_plan(host):
    host.train("nnattn_nndetr", "exp.tag=_boxes", "+model_cfg.nnattn.mask_channels=0")
    log = host.train("nnattn_nndetr", "exp.tag=_boxes", epochs=2, flags=["--continue_training"])
    assert "nnattn mask_channels: 0 " in log and log.count("Train: loss") == 1


def test_its_evaluator_accepts_our_predictions(host, tmp_path):
    output_directory = host.models / "ours/fold0/test_predictions"
    nnattn.train(host.task, out=tmp_path / "run", folds=0, steps=60)
    nnattn.predict(tmp_path / "run", host.task / "raw_splitted/imagesTs", out=output_directory, nndetection=True)
    host("nndet_eval", 7, "ours", 0, "--boxes", "--test")
    assert_equal_metrics(host, output_directory.parent)
