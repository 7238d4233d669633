"""The trainer of detectors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nnattn.engine.aggregation import RunScorer
from nnattn.engine.config import TrainingConfig
from nnattn.engine.task import Stage, TaskTrainer, TrainingComponents
from nnattn.tasks.detection.pooling import DetectionRunScorer, write_fold_prediction
from nnattn.tasks.detection.validation import DetectionValidator
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.io.split_files import Split
from nnattn_core.plans import DEFAULT_MEMORY_GB, Budget
from nnattn_core.runs import Fold, Run
from nnattn_core.training import ranks
from nnattn_planners.detection import DetectionPlanner
from nndet_detr.models.backbone import validate_backbone
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.fitting import build_step_module
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.preprocessing import PreparedCase, prepare_cases
from nndet_detr.pipeline.sampling import BatchDataset
from nndet_detr.planning.presets import get_preset_choices


class DetectionTrainer(TaskTrainer):
    def __init__(self, config: TrainingConfig, device: torch.device) -> None:
        self.config, self.device, self.initialiser = config, device, None
        self.has_schedule = "steps" in get_preset_choices(config.preset, config.task.get_base_model(config.model))
        if config.init:
            from nnattn.tasks.detection.initialisation import create_initialiser  # imports the U-Nets' libraries

            self.initialiser = create_initialiser(config.init, config.model)
            self.source = self.initialiser.source

    def plan_model(self, metadata: DatasetMetadata, budget: Budget) -> Detector:
        config, overrides = self.config, self.config.settings.plan_overrides
        budget = replace(budget, memory_gb=config.settings.memory_gb or min(DEFAULT_MEMORY_GB, budget.memory_gb))
        planner = DetectionPlanner(metadata, config.cache_directory)
        plan_detector = partial(planner.plan_detector, budget, model=config.model, preset=config.preset)
        if self.initialiser:
            detector = self.initialiser.plan_detector(plan_detector, metadata, overrides)
        else:
            detector = plan_detector(overrides)
        detector.plan.require_consistent()
        if "backbone" in detector.plan.plugins:
            validate_backbone(detector.plan, len(detector.channels), self.device)
        return detector

    def serialise_model(self, model: Detector, metadata: DatasetMetadata) -> dict[str, Any]:
        """With the parameter count stored, `compare` needs no plug-in."""
        if not model.plan.plugins:
            return model.to_json()
        return model.to_json() | {"parameters": sum(weight.numel() for weight in model.build_network().parameters())}

    def _prepare_cases(self, detector: Detector, metadata: DatasetMetadata) -> list[PreparedCase]:
        arguments = (
            detector.channels,
            detector.plan.spacing,
            self.config.cache_directory,
            detector.plan.mask_channels > 0,
        )
        return ranks.fill_cache_in_parallel(
            lambda cases: prepare_cases(replace(metadata, cases=list(cases)), *arguments), metadata.cases
        )

    def build_trial(self, model: Detector, metadata: DatasetMetadata) -> tuple[TrainingComponents, int]:
        batches = BatchDataset(self._prepare_cases(model, metadata), model.plan, [0])
        return TrainingComponents(build_step_module(model, [0]), batches), 1

    def open_run(self, run: Run, dataset: PartitionedDataset[DatasetMetadata]) -> str:
        self.detector, self.metadata = Detector.from_run(run), dataset.metadata
        plan = self.detector.plan
        size, spacing = " x ".join(map(str, plan.patch_size)), " x ".join(f"{mm:.3g}" for mm in plan.spacing)
        return f"{plan.batch_size} patches of {size} voxels at {spacing} mm, {plan.queries} queries"

    def prepare_data(self) -> None:
        self.grids = {case.id: case.grid for case in self.metadata.cases}
        self.cases = dict(zip(self.grids, self._prepare_cases(self.detector, self.metadata)))

    def build_components(self, fold: Fold, split: Split, stage: Stage) -> TrainingComponents:
        detector, seed = self.detector, fold.derive_seed(self.config.seed)
        load_weights = partial(self.initialiser.load_weights, detector, fold.name) if self.initialiser else None
        module = build_step_module(detector, seed, load_weights)
        batches = BatchDataset([self.cases[case] for case in split["train"]], detector.plan, seed)
        held_out = [self.cases[case] for case in split["val"]]
        return TrainingComponents(
            module, batches, validator=DetectionValidator(detector, held_out) if held_out else None
        )

    def predict_cases(self, fold: Fold, case_ids: list[str]) -> Iterator[None]:
        predictor = Predictor(self.detector, [self.detector.load_network(fold.weights)], self.device)
        for case in case_ids:
            detections = predictor.predict_on_grid(self.cases[case].open_image()[:], self.grids[case])
            write_fold_prediction(fold, case, detections, self.grids[case], self.detector.rule)
            yield

    def create_scorer(self, run: Run, dataset: PartitionedDataset[DatasetMetadata]) -> RunScorer:
        return DetectionRunScorer(self.detector.rule, dataset.metadata, dataset.patients)
