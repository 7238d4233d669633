"""Resampling and writing a result of 100 classes, and the memory that predicting one takes."""

import numpy as np
import torch
from nnunet_task import build_ras_grid, write_task
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from timing import BenchmarkOptions, make_timer, print_comparison, run_command, run_interleaved
from torch.nn import functional as F

import nnattn
from nnattn.tasks.segmentation.prediction import write_labels
from nnattn_core.io.images import read_mask, read_scan, write_image
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.predictor import restore_label_map

CLASSES, SPACING, PATCH = 100, 1.5, 96  # the scans are at 1 mm
LIMIT_GB = 4


def measure_row(setting: BenchmarkOptions) -> None:
    work, random = setting.work, np.random.default_rng(0)
    blocks = np.kron(np.arange(8**3).reshape(8, 8, 8) % CLASSES, np.ones((PATCH // 8,) * 3)).astype(np.uint8)
    case = (
        1 + blocks[None] + random.random(blocks.shape, np.float32),
        blocks,
        build_ras_grid(blocks.shape, [SPACING] * 3),
    )
    sizes = {"patch_size": [PATCH] * 3, "channels": [4, 8, 8, 8, 8]}
    data = write_task(work / "data", [case], ["MRI"])
    nnattn.train(data, out=work / "run", model="unet", folds="all", steps=1, settings=sizes)
    model = ModelDirectory(work / "run/nnunet_3d_fullres").read()
    for name, shape in {"small": (256, 256, 150), "large": (512, 512, 300)}.items():
        write_image(work / f"{name}.nii.gz", random.integers(1, 100, shape, np.int16), build_ras_grid(shape, [1] * 3))

    scan, grid = read_scan([work / "small.nii.gz"])
    properties = model.preprocess_scan(scan, None, grid)[2]
    peer_properties = (
        properties | model.plans_manager.image_reader_writer_class().read_images([work / "small.nii.gz"])[1]
    )
    coarse = torch.from_numpy(random.normal(size=(1, CLASSES, 8, 8, 8)).astype(np.float32))
    # Each gets the logits as its own predictor leaves them.
    logits = F.interpolate(coarse, properties["shape"], mode="trilinear")[0].half()
    slices = logits.movedim(0, -1).contiguous().float()
    peer_arguments = (
        ConfigurationManager(model.configuration.configuration),
        model.plans_manager,
        model.dataset,
        str(work / "peer"),
    )
    timers = {
        "peer": make_timer(
            lambda: export_prediction_from_logits(logits, peer_properties, *peer_arguments, False, setting.threads)
        ),
        "nnattn": make_timer(
            lambda: write_labels(work, "nnattn", restore_label_map(model, slices, properties, grid)[0], grid, model)
        ),
    }
    seconds = run_interleaved(timers, setting.repeats or 2)
    equal = np.mean(read_mask(work / "nnattn.nii.gz")[0] == read_mask(work / "peer.nii.gz")[0])
    large = run_command("nnattn", "predict", work / "run", work / "large.nii.gz", "--out", work / "out", "--no-tta")
    note = f"{equal:.3%} of voxels equal. Predicting 512 x 512 x 300 peaks at {large.peak_gb:.1f} GB"
    note += f" and takes {large.seconds:.0f} s" + (f", **over {LIMIT_GB} GB**" if large.peak_gb > LIMIT_GB else "")
    print_comparison(
        "Exporting 100 classes at 256 x 256 x 150", "nnU-Net's export", seconds["nnattn"], seconds["peer"], 10, note
    )
