"""Detection on one generated scan of 512 x 512 x 300, from its file to a file of boxes, start-up included.

All three are first trained on small scans of the same kind. They share the spacing and the patch, and none mirrors.
Each overlaps its tiles as it does by default.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ct_phantom import BLOCK, LAYOUT
from detectors import (
    MONAI,
    NNDETECTION,
    DetectionSetup,
    count_detector_flop,
    generate_dataset,
    import_monai_peer,
    report_skipped,
    require_peers,
    train_monai,
)
from nndetection_host import Nndetection
from timing import BenchmarkOptions, CommandResult, format_utilisation, print_comparison, run_command, run_interleaved

import nnattn
from nnattn_core.boxes import Detections
from nnattn_core.data.mirroring import list_flip_combinations
from nnattn_core.data.objects import Objects, extract_objects
from nnattn_core.data.preprocessing import compute_resampled_shape
from nnattn_core.files import read_json, write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import read_prediction
from nnattn_core.io.images import write_image
from nnattn_core.runs import Run
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.predictor import to_file_detections
from nndet_detr.pipeline.tiling import compute_tile_boxes

TARGETS = {NNDETECTION: 5, MONAI: 2}
CHOICES = {"spacing": [1.25, 1.25, 1.25], "patch_size": [64, 64, 64], "batch_size": 2}
TRAINING_FRACTIONS = {"nnattn": 1 / 30, MONAI: 1 / 15, NNDETECTION: 1 / 8}  # of `--minutes`


class Scan(NamedTuple):
    path: Path
    grid: Grid
    objects: Objects


class Implementation(NamedTuple):
    predict: Callable[[], CommandResult]
    read_detections: Callable[[], Detections]


def _write_scan(task: DetectionSetup, path: Path) -> Scan:
    """Mirrored copies of a few new phantoms side by side, with fewer lesions than the 100 that are scored."""
    flips, sparse = list_flip_combinations(range(3)), replace(BLOCK, lesions=2)
    blocks = [sparse.generate_scan(np.random.default_rng([1, n])) for n in range(np.prod(LAYOUT) // len(flips))]
    image, labels = (
        np.reshape([np.flip(block, flip) for flip in flips for block in kind], (*LAYOUT, *BLOCK.shape))
        .transpose(0, 3, 1, 4, 2, 5)
        .reshape(np.multiply(LAYOUT, BLOCK.shape))
        .T
        for kind in zip(*blocks)
    )
    grid = Grid(image.shape, np.diag([*BLOCK.spacing[::-1], 1]))
    write_image(path, image, grid)
    return Scan(path, grid, extract_objects(labels, path, task.detector.rule, outlines=False))


def _prepare_nnattn(run: Path, task: DetectionSetup, scan: Scan, seconds: float) -> Implementation:
    nnattn.train(task.metadata.dataset.root, out=run, folds="all", time=seconds, settings=CHOICES)
    return Implementation(
        lambda: run_command("nnattn", "predict", run, scan.path, "--out", run / "out", "--no-tta"),
        lambda: read_prediction(run / "out/scan.json").detections,
    )


def read_monai_detections(directory: Path, task: DetectionSetup, grid: Grid) -> Detections:
    boxes, classes, scores = read_json(directory / "found.json")
    fractions = Detections(np.reshape(boxes, (-1, 6)), np.array(classes, int), np.array(scores))
    return to_file_detections(task.detector, fractions, (1, 1, 1), grid)


def _prepare_monai(directory: Path, task: DetectionSetup, scan: Scan, seconds: float) -> Implementation:
    weights = train_monai(task, seconds)[0].state_dict()
    write_json(directory / "design.json", task.build_design())
    torch.save(weights, directory / "weights.pt")
    return Implementation(
        lambda: run_command("python", import_monai_peer().__file__, directory, scan.path),
        lambda: read_monai_detections(directory, task, scan.grid),
    )


def _prepare_nndetection(peer: Nndetection, scan: Scan, seconds: float) -> Implementation:
    peer.train(seconds)
    (peer.directory / "imagesTs").mkdir()
    (peer.directory / "imagesTs" / scan.path.name).symlink_to(scan.path)
    return Implementation(peer.predict, lambda: peer.read_detections("scan", scan.grid))


def _count_scan_flop(run: Path, grid: Grid) -> float:
    detector = Detector.from_run(Run(run))
    plan = detector.plan
    tiles = compute_tile_boxes(
        compute_resampled_shape(grid.standard_shape, grid.standard_spacing, plan.spacing), plan.patch_size
    )
    return len(tiles) * count_detector_flop(detector, backward=False)


def measure_row(setting: BenchmarkOptions) -> None:
    work, seconds = (
        setting.work,
        {name: 60 * setting.minutes * fraction for name, fraction in TRAINING_FRACTIONS.items()},
    )
    task = DetectionSetup.from_metadata(*generate_dataset(work / "data", BLOCK, scans=4), **CHOICES)
    scan, implementations = _write_scan(task, work / "scan_0000.nii.gz"), {}
    with report_skipped(NNDETECTION):
        peer = Nndetection(setting, task, work / "nndetection")
        implementations[NNDETECTION] = _prepare_nndetection(peer, scan, seconds[NNDETECTION])
    with report_skipped(MONAI):
        implementations[MONAI] = _prepare_monai(work / "monai", task, scan, seconds[MONAI])
    require_peers(implementations)
    implementations["nnattn"] = _prepare_nnattn(work / "run", task, scan, seconds["nnattn"])

    rounds = run_interleaved(
        {name: implementation.predict for name, implementation in implementations.items()}, setting.repeats or 2
    )
    times = {name: [run.seconds for run in runs] for name, runs in rounds.items()}
    peaks = {name: max(run.peak_gb for run in runs) for name, runs in rounds.items()}
    scores = {
        name: task.compute_mean_ap([implementation.read_detections()], [scan.objects])
        for name, implementation in implementations.items()
    }
    rate = format_utilisation(_count_scan_flop(work / "run", scan.grid), times["nnattn"])
    for name in (name for name in TARGETS if name in implementations):
        fraction = peaks["nnattn"] / peaks[name]
        memory = f"Peak {peaks['nnattn']:.2f} GB against {peaks[name]:.2f} ({fraction:.0%}" + (
            ", **over half**)" if fraction > 0.5 else ")"
        )
        note = f"{memory}; mAP {scores['nnattn']:.3f} against {scores[name]:.3f}; {rate}"
        print_comparison("Detection on 512 x 512 x 300", name, times["nnattn"], times[name], TARGETS[name], note)
