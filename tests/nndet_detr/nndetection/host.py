"""A small task and a command runner for the tests in a real nnDetection."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnattn
from tests.helpers import REPOSITORY_ROOT, draw_boxes, write_image, write_json

SPLITS = [{"train": ["c2", "c3"], "val": ["c0", "c1"]}, {"train": ["c0", "c1"], "val": ["c2", "c3"]}]
SHORT = ["trainer_cfg.num_train_batches_per_epoch=3", "trainer_cfg.num_val_batches_per_epoch=2"]


class Host:
    """A task with two classes and an empty scan, and nnDetection's commands with this checkout as the plug-in."""

    def __init__(self, directory, python, seed=0):
        self.python = python
        self.task, self.models = directory / "data/Task007_Cubes", directory / "models/Task007_Cubes"
        for name in ("nnattn_core", "nndet_detr", "nnattn_planners", "hydra_plugins"):
            (directory / name).symlink_to(REPOSITORY_ROOT / name.removeprefix("nnattn_" if "planners" in name else ""))
        self.environment = os.environ | {"det_data": str(directory / "data"), "det_models": str(directory / "models")}
        self.environment |= {
            "OMP_NUM_THREADS": "1",
            "det_num_threads": "2",
            "det_verbose": "0",
            "PYTHONPATH": str(directory),
        }
        random = np.random.default_rng(seed)
        for case, split in [("c0", "Tr"), ("c1", "Tr"), ("c2", "Tr"), ("c3", "Tr"), ("t0", "Ts"), ("empty", "Tr")]:
            low = random.integers(1, 8, (2, 3)) + np.array([[0, 0, 0], [16, 8, 0]])
            mask = draw_boxes((32, 24, 16), np.hstack([low, low + random.integers(4, 8, (2, 3))]), [1, 2])
            mask *= case != "empty"
            scan = (100 + 50 * mask + random.normal(0, 5, mask.shape)).astype(np.float32)
            write_image(self.task / f"raw_splitted/images{split}/{case}_0000.nii.gz", scan)
            write_image(self.task / f"raw_splitted/labels{split}/{case}.nii.gz", mask)
            instances = {"1": 0, "2": 1} if mask.any() else {}
            write_json(self.task / f"raw_splitted/labels{split}/{case}.json", {"instances": instances})
        description = {"task": "Task007_Cubes", "dim": 3, "target_class": None, "test_labels": True}
        description["annotation_style"] = "seg"  # required by version 2.0
        write_json(
            self.task / "dataset.json", description | {"labels": {"0": "a", "1": "b"}, "modalities": {"0": "MR"}}
        )
        write_json(self.task / "splits_final.json", [s | {"train": [*s["train"], "empty"]} for s in SPLITS])

    def __call__(self, command, *arguments):
        program = [self.python] if command == "python" else [Path(self.python).with_name(command)]
        process = subprocess.run(
            [*program, *map(str, arguments)],
            env=self.environment,
            capture_output=True,
            encoding="utf-8",
            cwd=self.task.parent,
        )
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
        return process.stdout

    def assert_fold_scores(self, model, metric_key):
        """`evaluate` equals the host's own result for a fold, and `compare` equals `evaluate`."""
        fold = self.models / model / "fold1"
        expected = float(json.loads((fold / "val_results/results_boxes.json").read_text())[metric_key])
        actual = nnattn.evaluate(fold / "val_predictions", self.task, convention="nndetection")
        assert actual["map_iou_0.1_0.5"] == pytest.approx(expected, abs=1e-6)
        result = nnattn.compare([fold.parent, fold], dataset=self.task, out=self.task.parents[1] / "comparison")
        assert list(result["by_case"]) == SPLITS[1]["val"]
        exact = nnattn.evaluate(fold / "val_predictions", self.task)
        assert result["runs"][0]["scores"]["map_iou_0.1_0.5"] == pytest.approx(exact["map_iou_0.1_0.5"], abs=1e-5)
