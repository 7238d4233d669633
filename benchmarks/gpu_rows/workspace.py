"""The generated scans that the GPU rows share, and timed commands on them."""

import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile

import ct_phantom
import numpy as np
import torch
from goal_table import GoalTable
from nnunet_task import NAME, get_nnunet_variables
from timing import CommandResult, run_command

from nnattn_core.files import read_json, write_json

TRAINING_SCAN_COUNT = 5
STEP_COUNT = 400
BUSY_WINDOW_SECONDS = 5
# In mm, for nnattn and its peers. At the scans' own spacing, the peers' 40 passes would take several minutes.
SPACING = [1.5, 1.0, 1.0]


def _write_scan(root: Path, on_gpu: bool, seed: int) -> Path:
    if not on_gpu:
        ct_phantom.BLOCK = replace(ct_phantom.BLOCK, shape=(10, 10, 10), sizes=(4, 7), vessels=0)
    return ct_phantom.write_large_scan(root / str(seed), seed)


class Workspace:
    """`dataset` and `test_dataset` are in nnU-Net's layout, with the scans in `imagesTr`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.directory, self.device, self.on_gpu = directory, device, device.type == "cuda"
        self.dataset, self.test_dataset = directory / "raw" / NAME, directory / "scans/0"
        # nnU-Net's commands have no option for a GPU's index.
        self.peer_variables = {"CUDA_VISIBLE_DEVICES": self._get_gpu_id()} if self.on_gpu else {}
        self.table, self.fallback_notices = GoalTable(), set[str]()

    def _get_gpu_id(self) -> str:
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"

    def write_datasets(self, preprocess_for_nnunet: bool) -> None:
        """Each scan has 512 x 512 x 300 voxels, five lesions, and air around the body."""
        seeds = range(TRAINING_SCAN_COUNT + 1)
        with ProcessPoolExecutor(len(seeds) if self.on_gpu else 1, get_context("spawn")) as pool:
            _, *sources = pool.map(partial(_write_scan, self.test_dataset.parent, self.on_gpu), seeds)
        for kind, suffix in (("imagesTr", "_0000"), ("labelsTr", "")):
            (self.dataset / kind).mkdir(parents=True)
            for source in sources:
                [path] = (source / kind).iterdir()
                path.rename(self.dataset / kind / f"scan{source.name}{suffix}.nii.gz")
        description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "bright": 1, "dark": 2}}
        write_json(self.dataset / "dataset.json", description | {"numTraining": len(sources), "file_ending": ".nii.gz"})
        if preprocess_for_nnunet:
            process_count = len(sources) if self.on_gpu else 1
            options = "-d", 1, "-c", "3d_fullres", "-np", process_count, "-npfp", process_count
            run_command("nnUNetv2_plan_and_preprocess", *options, **get_nnunet_variables(self.directory))

    def run_command(self, program: str, *arguments: object, **variables: object) -> CommandResult:
        """The notice of a fast path that falls back is kept for the end."""
        result = run_command(program, *arguments, **variables)
        self.fallback_notices.update(line for line in result.output.splitlines() if "NNATTN_DISABLE" in line)
        return result

    def predict_scan(self, model: Path, *options: str) -> tuple[float, Path]:
        """Return the seconds of `nnattn predict` on the test scan, and its output directory."""
        output_directory = self.directory / f"{model.name}_output{''.join(options)}"
        arguments = model, self.test_dataset / "imagesTr", "--out", output_directory, "--device", self.device
        return self.run_command("nnattn", "predict", *arguments, *options).seconds, output_directory

    def train_fold(self, model: str) -> Path:
        """Train fold 0 with the default plan at `SPACING`, and record how busy the GPU is in its last steps."""
        run = self.directory / model
        options = "--model", model, "--folds", 0, "--steps", STEP_COUNT if self.on_gpu else 3, "--device", self.device
        with self._sample_utilisation() as samples:
            settings = "--set", f"spacing={json.dumps(SPACING)}"
            result = self.run_command("nnattn", "train", self.dataset, "--out", run, *options, *settings)
        history, plan = read_json(path := run / "fold_0/history.json"), read_json(run / "plan.json")
        end_time = path.stat().st_mtime - 1  # before the last snapshot and the weights' copy to the host
        percentages = [percentage for time, percentage in samples if 0 < end_time - time < BUSY_WINDOW_SECONDS]
        note = (
            f"{plan['steps']['value']} steps of {plan['batch_size']['value']} x {plan['patch_size']['value']} in "
            f"{history['seconds']:.0f} s with the warm-up; whole command {result.seconds:.0f} s"
        )
        self.table.record_value(f"{model} busy", float(np.mean(percentages)) if percentages else None, note)
        return run

    @contextmanager
    def _sample_utilisation(self) -> Iterator[list[tuple[float, int]]]:
        """On exit the list holds times, each with the driver's percentage of time in which a kernel ran."""
        samples: list[tuple[float, int]] = []
        if not self.on_gpu:
            yield samples
            return
        query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
        with (
            TemporaryFile("w+") as log,
            subprocess.Popen(["nvidia-smi", f"--id={self._get_gpu_id()}", *query], stdout=log) as monitor,
        ):
            try:
                yield samples
            finally:
                monitor.terminate()
            monitor.wait()
            log.seek(0)
            for time, percent in (line.split(",") for line in log.readlines()[:-1]):
                samples.append((datetime.strptime(time, "%Y/%m/%d %H:%M:%S.%f").timestamp(), int(percent)))


def copy_to_five_folds(checkpoint: Path) -> None:
    """An ensemble of five copies of fold 0 takes as long to predict as five trained folds."""
    for fold in range(1, 5):
        (directory := checkpoint.parent.with_name(f"fold_{fold}")).mkdir()
        os.link(checkpoint, directory / checkpoint.name)
