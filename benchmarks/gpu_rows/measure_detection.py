"""`nnattn train` of nnDETR, and its default prediction from file to file against MONAI's and `--exhaustive`."""

import monai_peer
import torch
from detectors import DetectionSetup
from row_scan import read_monai_detections
from timed_training import train_for
from timing import run_command
from workspace import Workspace, copy_to_five_folds

from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.objects import extract_objects
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.device import create_autocast, tune_cuda_backends
from nnattn_core.files import read_json, write_json
from nnattn_core.io.detections import read_prediction
from nnattn_core.io.images import read_mask
from nnattn_core.runs import Run, get_cache_directory
from nnattn_core.training.device_data import WARM_UP_STEPS, load_deferred_batches
from nndet_detr.pipeline.detector import Detector


def train_monai(task: DetectionSetup, seconds: float, device: torch.device) -> dict[str, torch.Tensor]:
    """On our batches."""
    detector, batches = (
        monai_peer.build_detector(task.build_design()).to(device),
        task.build_batches(with_masks=False).defer_augmentation(device),
    )
    with tune_cuda_backends(device), load_deferred_batches(batches, range(10**6), device) as loaded_batches:

        def compute_loss(_: int) -> torch.Tensor:
            batch = batches.augment_batch(next(loaded_batches))
            with create_autocast(device):
                return monai_peer.compute_loss(detector, *batch)

        for step in range(WARM_UP_STEPS + 1):  # so that neither the loaders' start nor cuDNN's trials count
            compute_loss(step).backward()
        train_for(seconds, monai_peer.build_optimizer(detector), compute_loss)
    return detector.cpu().state_dict()


def measure_row(workspace: Workspace) -> None:
    run, peer_directory = Run(workspace.train_fold("nndetr")), workspace.directory / "monai"
    metadata = partition_dataset(
        workspace.dataset, DataSettings(), None, get_cache_directory(None), use_folds=False
    ).metadata
    task = DetectionSetup(metadata, Detector.from_run(run), run.read_splits()[0]["train"])
    [scan], [label_file] = ((workspace.test_dataset / kind).iterdir() for kind in ("imagesTr", "labelsTr"))
    mask, grid = read_mask(label_file)
    objects = extract_objects(mask, label_file, task.detector.rule, outlines=False)
    copy_to_five_folds(run.get_fold("0").weights)

    def predict_scan(*options: str) -> tuple[float, float]:
        """Return the seconds and the mAP."""
        seconds, output_directory = workspace.predict_scan(run.path, *options)
        [path] = output_directory.glob("*.json")
        return seconds, task.compute_mean_ap([read_prediction(path).detections], [objects])

    seconds, mean_ap = predict_scan()

    def record_speedup(key: str, peer_seconds: float, peer_mean_ap: float) -> None:
        note = f"5 x {2 ** len(task.detector.plan.mirror_axes)} passes; mAP {mean_ap:.3f} against {peer_mean_ap:.3f}"
        workspace.table.record_speedup(key, [seconds], [peer_seconds], note)

    record_speedup("exhaustive detection", *predict_scan("--exhaustive"))
    write_json(peer_directory / "design.json", task.build_design() | {"device": str(workspace.device), "folds": 5})
    weights = train_monai(task, read_json(run.get_fold("0").history)["seconds"], workspace.device)
    torch.save(weights, peer_directory / "weights.pt")
    torch.cuda.empty_cache()
    peer_seconds = run_command("python", monai_peer.__file__, peer_directory, scan).seconds
    peer_detections = read_monai_detections(peer_directory, task, grid)
    record_speedup("detection", peer_seconds, task.compute_mean_ap([peer_detections], [objects]))
