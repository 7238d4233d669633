"""Segmentation from file to file against nnU-Net's predictor, with the plain U-Net that nnU-Net plans."""

from pathlib import Path

import numpy as np
import torch
from nnunet_task import NAME, Labelled, build_ras_grid, plan_and_preprocess, read_small_cases, write_task
from timing import BenchmarkOptions, print_comparison, run_command, run_interleaved
from torch.nn import functional as F

import nnattn
from nnattn_core.files import read_json
from nnattn_core.io.images import read_mask
from nnattn_core.io.scan_files import list_images
from nnunet_ag.pipeline.model_directory import ModelDirectory

TRAINED, PREDICTED, STEPS = 30, 30, 60
MOSAIC, LARGE_SHAPE = (3, 2, 2), (512, 512, 300)


def build_large_scan(cases: list[Labelled]) -> Labelled:
    """Small scans side by side, each normalised, and stored at the size of a CT."""
    size = np.min([labels.shape for _, labels, _ in cases], 0)
    block = (..., *map(slice, size))
    parts = [np.concatenate([(scan / scan.mean())[block], labels[block][None]]) for scan, labels, _ in cases]
    parts = np.array(parts[: np.prod(MOSAIC)], np.float32).reshape(*MOSAIC, -1, *size)
    mosaic = torch.from_numpy(parts.transpose(3, 0, 4, 1, 5, 2, 6).reshape(1, -1, *(size * MOSAIC)))
    scan = F.interpolate(1000 * mosaic[:, :-1], LARGE_SHAPE, mode="trilinear")[0].short()
    labels = F.interpolate(mosaic[:, -1:], LARGE_SHAPE, mode="nearest-exact")[0, 0].byte()
    return scan.numpy(), labels.numpy(), build_ras_grid(LARGE_SHAPE, cases[0][2].spacing * size * MOSAIC / LARGE_SHAPE)


def compare_predictors(
    work: str, model_directory: Path, task: Path, setting: BenchmarkOptions, target: float, repeats: int = 2
) -> None:
    scans, nnattn_output, peer_output = task / "imagesTr", task / "nnattn", task / "peer"
    workers = min(setting.threads, 3)
    peer_arguments = ["-m", model_directory, "-i", scans, "-o", peer_output, "-device", "cpu"]
    peer_arguments += ["-f", *ModelDirectory(model_directory).list_ensemble_folds()]
    peer_arguments += ["-npp", workers, "-nps", workers]
    timers = {
        "peer": lambda: (
            run_command("nnUNetv2_predict_from_modelfolder", *peer_arguments, nnUNet_def_n_proc=setting.threads).seconds
        ),
        "nnattn": lambda: run_command("nnattn", "predict", model_directory, scans, "--out", nnattn_output).seconds,
    }
    seconds = run_interleaved(timers, setting.repeats or repeats)
    equal = min(
        np.mean(read_mask(path)[0] == read_mask(peer_output / path.name)[0]) for path in list_images(nnattn_output)
    )
    for other in peer_output.glob("*.json"):
        other.unlink()
    nnattn_dice, peer_dice = (
        nnattn.evaluate(output, task / "labelsTr")["dice"] for output in (nnattn_output, peer_output)
    )
    note = f"{equal:.3%} of voxels equal or more; Dice {nnattn_dice:.4f} against {peer_dice:.4f}"
    print_comparison(work, "`nnUNetv2_predict`", seconds["nnattn"], seconds["peer"], target, note)


def measure_row(setting: BenchmarkOptions) -> None:
    (cases, channels), work = read_small_cases(setting, TRAINED + PREDICTED), setting.work
    data, unseen = write_task(work / "raw" / NAME, cases[:TRAINED], channels), cases[TRAINED:]
    plan_and_preprocess(work, setting.threads)
    configuration = read_json(work / "preprocessed" / NAME / "nnUNetPlans.json")["configurations"]["3d_fullres"]
    sizes = {
        "patch_size": configuration["patch_size"],
        "channels": configuration["architecture"]["arch_kwargs"]["features_per_stage"],
    }
    settings = sizes | {"mirror_axes": [0, 1, 2], "remove_fragments": False}
    nnattn.train(data, out=work / "run", model="unet", folds="all", steps=STEPS, settings=settings)
    model_directory = work / "run/nnunet_3d_fullres"
    compare_predictors(
        f"Segmenting {len(unseen)} small scans",
        model_directory,
        write_task(work / "small", unseen, channels),
        setting,
        5,
    )
    large = write_task(work / "large", [build_large_scan(unseen)], channels)
    compare_predictors("Segmenting a scan of 512 x 512 x 300", model_directory, large, setting, 3)
