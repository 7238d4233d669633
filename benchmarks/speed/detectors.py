"""Shared by the detection rows: a planned data set, the peers' network design, and the scorer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from timed_training import train_for
from timing import Skipped
from torch.utils.flop_counter import FlopCounterMode

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.objects import Objects
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.data.phantom import Phantom
from nnattn_core.device import measure_convolution_gflops
from nnattn_core.files import read_json, write_json
from nnattn_core.metrics.detection import summarise_detection
from nnattn_core.metrics.matching import match_detections
from nnattn_core.plans import Budget
from nnattn_core.runs import get_cache_directory
from nnattn_core.training.loop import seed_initialisation
from nnattn_planners.detection import DetectionPlanner
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.preprocessing import PreparedCase, prepare_cases
from nndet_detr.pipeline.sampling import BatchDataset

CPU = torch.device("cpu")
MONAI, NNDETECTION = "MONAI's RetinaNet", "nnDetection's Retina U-Net"
ANCHOR_PERCENTILES = (10, 35, 60)  # of the objects' sizes. The next level's anchors are twice as long


@dataclass(frozen=True)
class DetectionSetup:
    """Our plan for a data set, and the cases to train on."""

    metadata: DatasetMetadata
    detector: Detector
    train: list[str]

    @staticmethod
    def from_metadata(
        metadata: DatasetMetadata, train: list[str], seconds: float | None = None, **choices: Any
    ) -> "DetectionSetup":
        """Planned for `seconds` on this machine, or else for a few minutes on a small one."""
        budget = Budget(gpu=False, seconds=seconds, gflops=measure_convolution_gflops(CPU) if seconds else 0)
        return DetectionSetup(
            metadata, DetectionPlanner(metadata, get_cache_directory(None)).plan_detector(budget, choices), train
        )

    def load_cases(self, ids: Sequence[str]) -> list[PreparedCase]:
        prepared = prepare_cases(
            self.metadata, self.detector.channels, self.detector.plan.spacing, get_cache_directory(None)
        )
        by_id = {case.id: case for case in prepared}
        return [by_id[case] for case in ids]

    def build_batches(self, seed: int = 0, with_masks: bool = True) -> BatchDataset:
        plan = self.detector.plan if with_masks else replace(self.detector.plan, mask_channels=0)
        return BatchDataset(self.load_cases(self.train), plan, [seed])

    def build_design(self) -> dict[str, Any]:
        """What a peer is built from. Its anchors come from the training cases alone."""
        sizes = box.get_sizes(np.concatenate([case.boxes for case in self.load_cases(self.train)]))
        return asdict(self.detector.plan) | {
            "scans": list(map(asdict, self.detector.channels)),
            "classes": len(self.detector.rule.classes),
            "object_sizes": np.percentile(sizes, ANCHOR_PERCENTILES, axis=0).tolist(),
            "train": self.train,
        }

    def compute_mean_ap(self, detections: Sequence[Detections], objects: Sequence[Objects]) -> float:
        """Over IoU 0.1 to 0.5, on exact boxes along the files' axes."""
        names = list(map(str, range(len(detections))))
        return summarise_detection(
            match_detections(detections, objects), names, self.detector.rule.classes, names, resample_count=0
        )["map_iou_0.1_0.5"]


def generate_dataset(directory: Path, phantom: Phantom, scans: int) -> tuple[DatasetMetadata, list[str]]:
    """A data set whose scans count as CT, and its case ids."""
    phantom.write(directory, training=scans)
    write_json(directory / "dataset.json", read_json(directory / "dataset.json") | {"modality": {"0": "CT"}})
    dataset = partition_dataset(directory, DataSettings(), None, get_cache_directory(None), use_folds=False)
    return dataset.metadata, list(dataset.patients)


def count_detector_flop(detector: Detector, backward: bool) -> int:
    """The work of nnDETR's convolutions on one patch. The meta device takes no shortcut that would hide any."""
    network = detector.build_network().to("meta")
    patch = torch.zeros(1, len(detector.channels), *detector.plan.patch_size, device="meta")
    with FlopCounterMode(display=False) as counter:
        stages = network.run_backbone(patch)
        maps = network.pyramid(stages[network.first_level :])
        if network.mask_head:
            fine_maps = [*stages[: network.first_level], maps[0]]
            maps = [*maps, network.mask_head.predict_class_maps(fine_maps)]
        if backward:
            sum(level.sum() for level in maps).backward()
    return counter.get_total_flops()


@contextmanager
def report_skipped(peer: str) -> Iterator[None]:
    """A missing peer leaves the rest of its row to run."""
    try:
        yield
    except Skipped as reason:
        print(f"Skipped {peer}: {reason}")


def require_peers(implementations: Mapping[str, Any]) -> None:
    if not implementations.keys() & {MONAI, NNDETECTION}:
        raise Skipped("there is no peer to compare with")


def import_monai_peer() -> ModuleType:
    if not find_spec("monai") or not find_spec("torchvision"):
        raise Skipped("install it with `pip install 'nnattn[benchmark]'`")
    return import_module("monai_peer")


def train_monai(
    task: DetectionSetup, seconds: float, seed: int = 0, light: bool = False
) -> tuple[torch.nn.Module, int]:
    """The detector and its steps. It gets our batches, which are quicker to make than its tutorial's."""
    peer, batches = import_monai_peer(), task.build_batches(seed, with_masks=False)
    with seed_initialisation([seed]):
        detector = peer.build_detector(task.build_design() | {"light": light})
        steps = train_for(
            seconds, peer.build_optimizer(detector), lambda step: peer.compute_loss(detector, *batches[step])
        )
    return detector, steps
