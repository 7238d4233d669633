"""Prediction with U-Nets, from a run, an export or an nnU-Net model directory."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnattn.engine.prediction import PredictionOptions
from nnattn.engine.results import PredictionCase
from nnattn.onnx.directory import Export
from nnattn.tasks.nnunet_source import open_model_directory
from nnattn.tasks.scan_prediction import ScanLoader, ScanPredictor
from nnattn.tasks.segmentation.results import SegmentationResult, SegmentationWriter
from nnattn.tasks.segmentation.results import write_object_rule as write_object_rule
from nnattn_core.data.descriptions import get_channel_names
from nnattn_core.data.label_maps import remap_labels
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image
from nnattn_core.runs import Run
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.preprocessing import validate_resampled_size


def write_labels(directory: Path, case: str, labels: np.ndarray, grid: Grid, model: ModelSpec) -> Path:
    write_image(path := directory / f"{case}.nii.gz", remap_labels(labels, model.label_ids), grid)
    return path


def _open_model(run: Run) -> tuple[Any, type[Segmenter]]:
    if not isinstance(run, Export):
        return open_model_directory(run.path), Segmenter
    from nnattn.tasks.segmentation.export import ExportedUNet, OnnxSegmenter

    return ExportedUNet(run), OnnxSegmenter


class SegmentationPredictor(ScanPredictor):
    supported_options = ("attention", "probabilities", "postprocessing", "dicom", "settings")

    def __init__(self, source: Run, options: PredictionOptions, device: torch.device) -> None:
        super().__init__(source, options, device)
        directory, segmenter_type = _open_model(source)
        self.model = model = directory.read()
        self.fold_names = directory.list_ensemble_folds()
        stored_ranges = source.read_ranges() if source.exists and "ranges" in source.read() else None
        self.channel_count, self.ranges = model.channel_count, model.complete_ranges(stored_ranges)
        channel_names = get_channel_names(source.path, model.dataset)
        self.prepare_inputs(channel_names, bool(model.dataset.get("nnattn", {}).get("numbered_ids")))
        margin = None if options.exhaustive else directory.read_margin()
        postprocessing = directory.read_postprocessing() if options.postprocessing else ()
        self.segmenter = segmenter_type(directory, model, self.fold_names, device, options.tta, margin, postprocessing)
        if options.attention and not self.segmenter.has_gates:
            raise InputError(source.path, "has no attention gates", "omit --attention")
        self.networks = self.segmenter.networks
        self.writer = SegmentationWriter(source, options, directory.read_object_rule(model), model.probability_labels)

    def cancel_batches(self) -> None:
        self.segmenter.cancel_passes()

    def predict_scan(self, case: PredictionCase, load_scan: ScanLoader) -> SegmentationResult:
        scan, grid = load_scan()
        validate_resampled_size(case.paths[0], grid, self.model)
        segmentation = self.segmenter.segment_scan(scan, grid, self.options.attention, self.options.probabilities)
        return SegmentationResult(
            case=case,
            writer=self.writer,
            labels=remap_labels(segmentation.labels, self.model.label_ids),
            probabilities=segmentation.probabilities,
            attention=segmentation.attention_maps,
            fold_disagreement=segmentation.disagreement,
            grid=grid,
        )
