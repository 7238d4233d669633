"""Default prediction with five folds and mirroring, on a generated scan of 512 x 512 x 300, from file to file."""

import shutil
from pathlib import Path

import numpy as np
import torch
from ct_phantom import write_large_scan, write_training_scans
from detectors import MONAI, DetectionSetup, import_monai_peer, report_skipped, train_monai
from row_scan import read_monai_detections
from row_segmentation import compare_predictors
from timing import BenchmarkOptions, print_comparison, run_command, run_interleaved

import nnattn
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.objects import extract_objects
from nnattn_core.files import read_json, write_json
from nnattn_core.io.detections import read_prediction
from nnattn_core.io.images import read_mask
from nnattn_core.runs import Run
from nndet_detr.pipeline.detector import Detector

STEP_COUNT, UNET_STEP_COUNT = 600, 400  # of each fold
MIRRORING = {"mirror_axes": [0, 1, 2]}  # among so few lesions, a class may seem to keep to one side
CHOICES = {"spacing": [1.25, 1.25, 1.25], "patch_size": [48, 48, 48], "batch_size": 2} | MIRRORING
UNET_SETTINGS = {"spacing": [3, 3, 3], "patch_size": [32, 32, 32], "remove_fragments": False} | MIRRORING


def measure_detection(dataset: Path, large: Path, setting: BenchmarkOptions) -> None:
    work, [scan], [label_file] = setting.work, (large / "imagesTr").iterdir(), (large / "labelsTr").iterdir()
    run, one_fold = Run(work / "nndetr"), work / "one_fold"
    nnattn.train(dataset, out=run.path, folds=0, steps=STEP_COUNT, settings=CHOICES)
    shutil.copytree(run.path, one_fold)
    nnattn.train(dataset, out=run.path, steps=STEP_COUNT, settings=CHOICES)
    task = DetectionSetup(
        inspect_dataset(dataset, DataSettings()), Detector.from_run(run), run.read_splits()[0]["train"]
    )
    mask, grid = read_mask(label_file)
    objects = extract_objects(mask, label_file, task.detector.rule, outlines=False)

    def predict_scan(model: Path, *options: str) -> tuple[float, float]:
        """Return the seconds and the mAP."""
        output_directory = work / f"{model.name}_output{''.join(options)}"
        seconds = run_command("nnattn", "predict", model, scan, "--out", output_directory, *options).seconds
        [path] = output_directory.glob("*.json")
        return seconds, task.compute_mean_ap([read_prediction(path).detections], [objects])

    def compare_results(description: str, peer: str, ours: np.ndarray, theirs: np.ndarray, target: float) -> None:
        note = f"mAP {ours[0, 1]:.3f} against {theirs[0, 1]:.3f}"
        print_comparison(f"Detection, {description}", peer, ours[:, 0], theirs[:, 0], target, note)

    commands = {
        "one fold": lambda: predict_scan(one_fold),
        "--no-tta": lambda: predict_scan(one_fold, "--no-tta"),
        "five folds": lambda: predict_scan(run.path),
    }
    results = {name: np.array(rounds) for name, rounds in run_interleaved(commands, setting.repeats or 3).items()}
    compare_results("one fold", "`--no-tta`", results["one fold"], results["--no-tta"], round(1 / 1.5, 2))
    # These take minutes, so they run once.
    exhaustive = np.array([predict_scan(run.path, "--exhaustive")])
    compare_results("five folds", "`--exhaustive`", results["five folds"], exhaustive, 10)
    with report_skipped(MONAI):
        peer_script, directory = import_monai_peer().__file__, work / "monai"
        write_json(directory / "design.json", task.build_design() | {"device": "cpu", "folds": 5})
        detector = train_monai(task, read_json(run.get_fold("0").history)["seconds"])[0]
        torch.save(detector.state_dict(), directory / "weights.pt")
        seconds = run_command("python", peer_script, directory, scan).seconds
        score = task.compute_mean_ap([read_monai_detections(directory, task, grid)], [objects])
        compare_results("five folds", MONAI, results["five folds"], np.array([[seconds, score]]), 10)


def measure_row(setting: BenchmarkOptions) -> None:
    work = setting.work
    measure_detection(write_training_scans(work), write_large_scan(work / "large", seed=2), setting)
    dataset = write_training_scans(work / "organs", has_organs=True)
    large = write_large_scan(work / "organs/large", has_organs=True)
    nnattn.train(dataset, out=work / "unet", model="unet", steps=UNET_STEP_COUNT, settings=UNET_SETTINGS)
    compare_predictors("Segmentation, five folds", work / "unet/nnunet_3d_fullres", large, setting, 10, 1)
