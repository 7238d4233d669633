"""The trainer of U-Nets, and the scorer of their runs."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from nnattn.engine.aggregation import RunScorer
from nnattn.engine.config import TrainingConfig
from nnattn.engine.leakage import MANIFEST_NAME
from nnattn.engine.task import Stage, TaskTrainer, TrainingComponents
from nnattn.tasks.nnunet_source import NnunetSource, open_model_directory
from nnattn.tasks.segmentation.gate_statistics import MEASURED_SCAN_COUNT, write_gate_sums
from nnattn.tasks.segmentation.pooling import SegmentationRunScorer
from nnattn.tasks.segmentation.prediction import write_labels, write_object_rule
from nnattn.tasks.segmentation.validation import SegmentationValidator, select_validation_cases
from nnattn_core.data.descriptions import require_writable_regions
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.errors import InputError
from nnattn_core.files import read_text, write_text
from nnattn_core.io.split_files import Split
from nnattn_core.plans import Budget, describe_plugins
from nnattn_core.runs import Fold, Run
from nnattn_core.training import ranks
from nnattn_core.training.transfer import NameMapping
from nnattn_planners.initialisation import adapt_unet_to_dataset
from nnattn_planners.segmentation import plan_unet, plan_unet_from_pretrained
from nnattn_planners.unet_plugins import apply_plugins, require_same_plugins
from nnunet_ag.architectures import count_parameters
from nnunet_ag.pipeline.attention import AttentionProbe
from nnunet_ag.pipeline.fitting import build_training_components, get_input_names, predict_coarse_labels
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.plan import UNetPlan
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.preprocessing import CachedCase, PreparedCases, preprocess_cases
from nnunet_ag.plugins import validate_trainer

COARSE_LABEL_DIRECTORY = "coarse_labels"


@dataclass(frozen=True)
class PlannedUNet:
    plan: UNetPlan
    spec: ModelSpec

    def to_json(self) -> dict[str, Any]:
        spec, architecture = self.spec, self.spec.configuration.configuration["architecture"]
        if self.plan.plugins:
            parameter_count = sum(weight.numel() for weight in spec.build_network().parameters())
        else:
            parameter_count = count_parameters(
                architecture, spec.channel_count, spec.label_manager.num_segmentation_heads
            )
        return {
            "plan": self.plan.to_json(),
            **describe_plugins(self.plan),
            "parameters": parameter_count,
            "model_folder": f"nnunet_{self.plan.configuration}",
            "nnunet": {"plans": spec.plans, "dataset": spec.dataset}
            | ({"trainer": spec.trainer} if self.plan.trainer else {}),
        }


class SegmentationTrainer(TaskTrainer):
    def __init__(self, config: TrainingConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self.pretrained = open_model_directory(config.init) if config.init else None
        if config.preset not in (None, "paper"):
            raise InputError(f"The preset {config.preset}", "is not known for U-Nets", "choose paper")
        if config.settings.steps == 0 and not config.init:
            raise InputError("--steps 0", "would leave the network untrained", "give more steps, or --init")
        self.base_model = config.task.get_base_model(config.model)
        if config.settings.trainer:
            validate_trainer(config.settings.trainer, self.base_model)
        if self.pretrained:
            require_same_plugins(self.pretrained, config.model, config.settings.trainer)
            self.source = NnunetSource.from_directory(self.pretrained)
            self.pretrained.require_planned_weights()

    def validate_dataset(self, metadata: DatasetMetadata) -> None:
        if not metadata.cases[0].source.has_mask:
            raise InputError(metadata.dataset.root, "has boxes but no masks to learn from", "train a detector on it")
        metadata.dataset.require_separable_structures()
        require_writable_regions(metadata.dataset.root, metadata.dataset.rule)
        self._requires_adaptation(metadata)

    def choose_default_folds(self, dataset: PartitionedDataset[DatasetMetadata]) -> list[str] | None:
        if self.pretrained and not self._requires_adaptation(dataset.metadata):
            return self.pretrained.list_ensemble_folds()
        return None

    def _requires_adaptation(self, metadata: DatasetMetadata) -> bool:
        """Return whether the classes or channels differ from those of --init. With steps=0, only their names may."""
        if not self.pretrained:
            return False
        spec, dataset = self.pretrained.read(), metadata.dataset
        rule = self.pretrained.read_object_rule(spec)
        expected = spec.channel_count, _get_label_values(rule)
        actual = len(dataset.channels), _get_label_values(dataset.rule)
        if self.config.settings.steps == 0:
            if expected != actual:
                cause = "has {} channel(s) and the labels {}, but the data set has {} and {}".format(*expected, *actual)
                raise InputError(self.pretrained.path, cause, "give more than 0 steps, so that it can learn them")
            return False
        classes = NameMapping(*([name for _, name in sorted(item.classes.items())] for item in (rule, dataset.rule)))
        channels = NameMapping(get_input_names(spec.stages[0]), dataset.channels)
        return expected != actual or not classes.has_equal_names or not channels.has_equal_normalisation

    def plan_model(self, metadata: DatasetMetadata, budget: Budget) -> PlannedUNet:
        config, overrides, cache = self.config, self.config.settings.plan_overrides, self.config.cache_directory
        if self.pretrained:
            spec, is_adapted = self.pretrained.read(), self._requires_adaptation(metadata)
            spec = adapt_unet_to_dataset(spec, metadata, overrides, cache) if is_adapted else spec
            plan, spec = plan_unet_from_pretrained(spec, metadata, budget, overrides, self.base_model, is_adapted)
        else:
            overrides["memory_gb"] = config.settings.memory_gb
            plan, spec = plan_unet(metadata, budget, overrides, self.base_model, config.preset, cache)
        plan, spec = apply_plugins(plan, spec, config.model, config.settings.trainer)
        configurations = {
            name: configuration | {"batch_size": max(configuration["batch_size"], ranks.state.world_size)}
            for name, configuration in spec.plans["configurations"].items()
        }
        return PlannedUNet(plan, replace(spec, plans=spec.plans | {"configurations": configurations}))

    def _preprocess_cases(
        self, cases: Sequence[CaseMetadata], rule: ObjectRule, spec: ModelSpec
    ) -> dict[str, CachedCase]:
        cache = self.config.cache_directory
        return ranks.fill_cache_in_parallel(lambda shard: preprocess_cases(shard, rule, spec, cache), cases)

    def build_trial(self, model: PlannedUNet, metadata: DatasetMetadata) -> tuple[TrainingComponents, int]:
        spec = model.spec.stages[0]
        cases = PreparedCases(self._preprocess_cases(metadata.cases, metadata.dataset.rule, spec))
        return TrainingComponents(*build_training_components(model.plan, spec, cases, [0])), len(model.spec.stages)

    def open_run(self, run: Run, dataset: PartitionedDataset[DatasetMetadata]) -> str:
        content, self.rule = run.read(), dataset.metadata.dataset.rule
        self.cases, self.splits = {case.id: case for case in dataset.metadata.cases}, dataset.splits
        self.directory = ModelDirectory(run.path / content["model_folder"])
        self.plan = plan = replace(
            UNetPlan.from_json(self.base_model, content["plan"]), plugins=content.get("plugins", {})
        )
        nnunet = content["nnunet"]
        self.spec = ModelSpec(
            nnunet["plans"],
            nnunet["dataset"],
            plan.configuration,
            tuple(plan.mirror_axes),
            nnunet.get("trainer", "nnUNetTrainer"),
        )
        size = " x ".join(map(str, plan.patch_size))
        return f"{plan.batch_size} patches of {size} voxels, {plan.configuration}, {content['parameters']:,} parameters"

    def _get_directory(self, spec: ModelSpec) -> ModelDirectory:
        return self.directory.get_stage_directory(self.spec, spec)

    def list_stages(self, fold: Fold) -> list[Stage]:
        return [
            Stage(
                self._get_directory(spec).get_checkpoint_path(fold.name),
                fold.path / f"checkpoint_{spec.configuration_name}.pt",
                spec.configuration_name if len(self.spec.stages) > 1 else "",
            )
            for spec in self.spec.stages
        ]

    def build_components(self, fold: Fold, split: Split, stage: Stage) -> TrainingComponents:
        spec = self.spec.stages[self.list_stages(fold).index(stage)]
        probed_case = max([*split["val"], *split["train"]], key=lambda case: len(self.cases[case].objects) > 0)
        sampled_ids = select_validation_cases([self.cases[case] for case in split["val"]], spec, self.plan.steps)
        cases = [self.cases[case] for case in dict.fromkeys([*split["train"], *sampled_ids, probed_case])]
        directories, coarse_labels, pretrained = self._preprocess_cases(cases, self.rule, spec), None, None
        if len(spec.stages) > 1:
            previous = spec.stages[-2]
            segmenter = Segmenter(self._get_directory(previous), previous, [fold.name], self.device, mirror=False)
            predict = partial(
                predict_coarse_labels, segmenter, spec, output_directory=fold.path / COARSE_LABEL_DIRECTORY
            )
            coarse_labels = ranks.fill_cache_in_parallel(predict, cases)
        if self.pretrained and self.source:
            pretrained = self.pretrained.get_stage_directory(self.spec, spec), self.source.match_fold(fold.name)
        training_cases = PreparedCases({case: directories[case] for case in split["train"]}, coarse_labels)
        seed = fold.derive_seed(self.config.seed)
        module, batches = build_training_components(self.plan, spec, training_cases, seed, pretrained)
        save = partial(self._get_directory(spec).write, spec, fold.name)
        held_out = PreparedCases({case: directories[case] for case in sampled_ids}, coarse_labels)
        validator = SegmentationValidator(spec, held_out, self.plan.steps) if sampled_ids else None
        if not self.plan.gates:
            return TrainingComponents(module, batches, save, validator=validator)
        probe = AttentionProbe(spec, *PreparedCases(directories, coarse_labels).load_case(probed_case))
        return TrainingComponents(
            module, batches, save, probe, {"probe": probe.background | {"case": probed_case}}, validator
        )

    def finish_training(self, fold: Fold) -> None:
        shutil.rmtree(fold.path / COARSE_LABEL_DIRECTORY, ignore_errors=True)
        for stage in self.list_stages(fold):  # a model directory that is copied out of the run keeps its manifest
            if not (path := stage.weights.with_name(MANIFEST_NAME)).exists():
                write_text(path, read_text(fold.path / MANIFEST_NAME))
        if self.pretrained and self.plan.steps == 0 and not self.plan.remove_fragments:  # it predicts as --init does
            self.directory.write_postprocessing(self.pretrained.read_postprocessing())

    def prepare_validation(self, fold: Fold, split: Split) -> None:
        write_object_rule(fold.predictions, self.rule)

    def predict_cases(self, fold: Fold, case_ids: list[str]) -> Iterator[list[float]]:
        segmenter = Segmenter(self.directory, self.spec, [fold.name], self.device)
        measured_ids = sorted(self.splits[int(fold.name)]["val"])[:MEASURED_SCAN_COUNT] if self.plan.gates else []
        for case in case_ids:
            scan, grid = self.cases[case].read_scan()
            segmentation = segmenter.segment_scan(scan, grid, attention=case in measured_ids, deficits=True)
            if segmentation.attention_maps:  # before the labels, whose file marks the case as validated
                write_gate_sums(fold, self.cases[case], self.rule, segmentation.attention_maps)
            write_labels(fold.predictions, case, segmentation.labels, grid, self.spec)
            yield segmentation.deficits

    def finish_validation(self, fold: Fold, results: list[list[float]]) -> None:
        self.directory.write_deficits(fold.name, [deficit for deficits in results for deficit in deficits])

    def create_scorer(self, run: Run, dataset: PartitionedDataset[DatasetMetadata]) -> RunScorer:
        return SegmentationRunScorer(run, dataset, self.config.settings.tolerance_mm)


def _get_label_values(rule: ObjectRule) -> dict[Any, Any]:
    label_rule = to_label_map_rule(rule)
    values = {label: sorted(label_rule.get_mask_values(label)) for label in sorted(label_rule.classes)}
    return values if rule.ignore is None else values | {"ignore": rule.ignore}
