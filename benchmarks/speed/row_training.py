"""The training time that reaches the mAP which a peer has after `--minutes`, on the held-out cases of fold 0.

Times are those of the training loops, data loading included, and of nothing else. No one mirrors when predicting.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from detectors import MONAI, NNDETECTION, DetectionSetup, import_monai_peer, report_skipped, require_peers, train_monai
from nndetection_host import Nndetection
from timing import BenchmarkOptions, Skipped, print_comparison

import nnattn
from nnattn_core.boxes import Detections
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.files import read_json, write_json
from nnattn_core.io.detections import read_prediction
from nnattn_core.runs import Run, get_cache_directory
from nndet_detr.pipeline.predictor import to_file_detections

TARGETS = {NNDETECTION: 20, MONAI: 4}
BUDGET_FRACTIONS = (1 / 48, 1 / 24, 1 / 12, 1 / 5, 2 / 5)  # nnattn's budgets, as fractions of the peers' time
# A peer's step time over nnattn's. Its patch is planned for a correspondingly shorter budget.
RELATIVE_STEP_COSTS = {NNDETECTION: 8, MONAI: 2}


class TrainingResult(NamedTuple):
    seconds: float
    steps: int
    mean_ap: float

    def __str__(self) -> str:
        return f"{self.mean_ap:.3f} after {self.seconds:.0f} s ({self.steps} steps)"


class TrainingComparison:
    """One data set, fold and seed."""

    def __init__(self, setting: BenchmarkOptions, dataset: Path, fold: int, seed: int) -> None:
        self.setting, self.dataset, self.seed, self.seconds = setting, dataset, seed, 60 * setting.minutes
        self.work = setting.work / f"{dataset.name}_{seed}"
        partitioned = partition_dataset(dataset, DataSettings(), None, get_cache_directory(None))
        self.task = DetectionSetup.from_metadata(partitioned.metadata, partitioned.splits[fold]["train"], self.seconds)
        self.held_out: list[CaseMetadata] = [
            c for c in partitioned.metadata.cases if c.id in partitioned.splits[fold]["val"]
        ]

    def _score_detections(self, seconds: float, steps: int, predictions: list[Detections]) -> TrainingResult:
        return TrainingResult(
            seconds, steps, self.task.compute_mean_ap(predictions, [case.objects for case in self.held_out])
        )

    def _plan_for_peer(self, peer: str) -> DetectionSetup:
        spacing = self.task.detector.plan.spacing
        return DetectionSetup.from_metadata(
            self.task.metadata, self.task.train, self.seconds / RELATIVE_STEP_COSTS[peer], spacing=spacing
        )

    def run_monai(self) -> TrainingResult:
        (detector, steps), predictions = (
            train_monai(self._plan_for_peer(MONAI), self.seconds, self.seed, light=True),
            [],
        )
        for case, prepared in zip(self.held_out, self.task.load_cases([case.id for case in self.held_out])):
            detections = Detections(
                *import_monai_peer().detect_boxes(detector, torch.from_numpy(prepared.open_image()[:]))
            )
            predictions.append(to_file_detections(self.task.detector, detections, prepared.shape, case.grid))
        return self._score_detections(self.seconds, steps, predictions)

    def run_nndetection(self) -> TrainingResult:
        peer = Nndetection(self.setting, self._plan_for_peer(NNDETECTION), self.work / "nndetection", self.seed)
        steps = peer.train(self.seconds)
        for case in self.held_out:
            peer.add_scan(case)
        peer.predict()
        return self._score_detections(
            self.seconds, steps, [peer.read_detections(case.id, case.grid) for case in self.held_out]
        )

    def run_nnattn(self, seconds: float) -> TrainingResult:
        run, splits = Run(self.work / f"run_{seconds:g}"), self.work / "splits.json"
        # The run's own validation mirrors, so it gets one case only.
        write_json(splits, [{"train": self.task.train, "val": [self.held_out[0].id]}])
        nnattn.train(self.dataset, out=run.path, folds=0, time=seconds, splits=splits, seed=self.seed)
        scans = [path for case in self.held_out for path in case.source.images]
        nnattn.predict(run.path, scans, out=run.path / "out", tta=False)
        predictions = [read_prediction(run.path / "out" / f"{case.id}.json").detections for case in self.held_out]
        history = read_json(run.get_fold("0").history)
        return self._score_detections(history["seconds"], history["losses"][-1]["step"], predictions)

    def run(self) -> tuple[dict[str, TrainingResult], list[TrainingResult]]:
        """Return the peers' results, and nnattn's at increasing budgets up to the first that matches both."""
        peers, nnattn_results = {}, []
        for name, train in {NNDETECTION: self.run_nndetection, MONAI: self.run_monai}.items():
            with report_skipped(name):
                peers[name] = train()
        require_peers(peers)
        for fraction in BUDGET_FRACTIONS:
            nnattn_results.append(self.run_nnattn(fraction * self.seconds))
            if all(nnattn_results[-1].mean_ap >= peer.mean_ap for peer in peers.values()):
                break
        return peers, nnattn_results


def measure_row(setting: BenchmarkOptions, fold: int = 0) -> None:
    if not setting.detection_data:
        raise Skipped("name one or more data sets with --detection-data")
    for dataset in setting.detection_data:
        rounds = defaultdict(list)
        for seed in range(setting.repeats or 1):
            peers, nnattn_results = TrainingComparison(setting, dataset, fold, seed).run()
            for name, peer in peers.items():
                rounds[name].append((peer, nnattn_results))
        for name, results in rounds.items():
            _report_rounds(f"Training to the peer's mAP, {dataset.name}", name, results)


def _report_rounds(work: str, name: str, rounds: list[tuple[TrainingResult, list[TrainingResult]]]) -> None:
    note = ". ".join(f"Peer: {peer}. nnattn: {', '.join(map(str, nnattn_results))}" for peer, nnattn_results in rounds)
    nnattn_seconds = [
        next((result.seconds for result in nnattn_results if result.mean_ap >= peer.mean_ap), None)
        for peer, nnattn_results in rounds
    ]
    peer_seconds = [peer.seconds for peer, _ in rounds]
    if None in nnattn_seconds:
        cells = "never reached", f"{peer_seconds[0]:.3g} s", "none", f"{TARGETS[name]}x, **missed**"
        print("", work, name, *cells, note, "", sep=" | ", flush=True)
    else:
        print_comparison(work, name, nnattn_seconds, peer_seconds, TARGETS[name], note)
