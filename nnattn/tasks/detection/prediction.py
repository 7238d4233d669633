"""Prediction with detectors."""

from collections.abc import Mapping
from pathlib import Path

import torch

from nnattn.engine.prediction import PredictionOptions
from nnattn.engine.results import PredictionCase
from nnattn.onnx.directory import Export
from nnattn.tasks.detection.results import DetectionResult, DetectionWriter
from nnattn.tasks.scan_prediction import ScanLoader, ScanPredictor
from nnattn_core.data.preprocessing import require_resamplable
from nnattn_core.errors import InputError, Problems
from nnattn_core.io.detections import apply_thresholds, describe_detections
from nnattn_core.progress import print_status
from nnattn_core.runs import Run
from nnattn_core.thresholds import DEFAULT_THRESHOLD, THRESHOLDS_NAME, RunThresholds, Thresholds
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.network_runner import DetectionNetwork
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.preprocessing import preprocess_scan
from nndet_detr.pipeline.tile_screening import HeldOutScores


def _load_networks(run: Run, detector: Detector, device: torch.device) -> Mapping[str, DetectionNetwork]:
    if not isinstance(run, Export):
        return {fold.name: detector.load_network(fold.weights) for fold in run.list_trained_folds()}
    from nnattn.tasks.detection.export import OnnxDetector

    return {fold: OnnxDetector(run, fold, device) for fold in run.read()["folds"]}


def _read_thresholds(run: Run, classes: dict[int, str]) -> RunThresholds:
    source = "The default, since this model stores no thresholds; repeating its `nnattn train` command chooses them."
    stored = run.read_thresholds() or RunThresholds(
        thresholds=Thresholds(dict.fromkeys(classes, DEFAULT_THRESHOLD), source)
    )
    if stored.thresholds.by_class.keys() != classes.keys():
        remedy = "delete it, and repeat the `nnattn train` command"
        raise InputError(run.path / THRESHOLDS_NAME, "has other class ids than run.json", remedy)
    return stored


class DetectionPredictor(ScanPredictor):
    supported_options = ("nndetection", "viewers", "false_positives_per_scan", "sensitivity", "dicom", "settings")

    def __init__(self, source: Run, options: PredictionOptions, device: torch.device) -> None:
        super().__init__(source, options, device)
        self.detector = detector = Detector.from_run(source)
        stored = _read_thresholds(source, detector.rule.classes)
        self.thresholds = stored.select_thresholds(options.false_positives_per_scan, options.sensitivity)
        self.channel_count, self.ranges = len(detector.channels), source.read_ranges()
        self.prepare_inputs([channel.name for channel in detector.channels], detector.numbered_ids)
        networks = _load_networks(source, detector, device)
        thresholds = [self.thresholds.by_class[class_id] for class_id in detector.rule.classes]
        held_out = None if options.exhaustive else HeldOutScores.from_curve(stored.curve, thresholds)
        self.ensemble = Predictor(detector, list(networks.values()), device, options.tta, held_out)
        self.fold_names, self.networks = list(networks), self.ensemble.networks
        self.writer = DetectionWriter(source, options, detector.rule, self.thresholds, detector.plan.mask_channels > 0)

    def cancel_batches(self) -> None:
        self.ensemble.scheduler.cancel_passes()

    def find_cases(self, paths: list[Path], problems: Problems) -> list[PredictionCase]:
        cases = super().find_cases(paths, problems)
        print_status(self.thresholds.format_summary(self.detector.rule.classes))
        return cases

    def predict_scan(self, case: PredictionCase, load_scan: ScanLoader) -> DetectionResult:
        detector, (scan, grid) = self.detector, load_scan()
        require_resamplable(case.paths[0], grid.standard_shape, grid.standard_spacing, detector.plan.spacing)
        image = preprocess_scan(scan, grid, detector.channels, detector.plan.spacing, self.device)
        del scan
        detections, disagreement = self.ensemble.predict_scan(image, grid)
        detections = detections.sort_by_score()
        content = describe_detections(case.id, detections, grid, detector.rule)
        content, labels = apply_thresholds(content, detections.masks, grid, detector.rule, self.thresholds)
        return DetectionResult(
            case=case,
            writer=self.writer,
            detections=content["detections"],
            labels=labels,
            fold_disagreement=disagreement,
            grid=grid,
            content=content,
            unrounded=detections,
        )
