"""The trainer of the 2D systems, and the scorer of their runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnattn.engine.aggregation import RunScorer
from nnattn.engine.config import TrainingConfig
from nnattn.engine.leakage import PretrainedSource
from nnattn.engine.task import Stage, TaskTrainer, TrainingComponents
from nnattn.tasks.classification.evaluation import (
    get_scoring_properties,
    report_unknown_positive_class,
    score_predictions,
)
from nnattn.tasks.classification.explanations import result_to_prediction
from nnattn.tasks.classification.figures import build_examples, build_report_figures
from nnattn.tasks.classification.validation import ClassificationValidator
from nnattn_classify.baselines import predict_baselines
from nnattn_classify.data.partitioning import CollectionMetadata, require_reports
from nnattn_classify.data.splits import TEST
from nnattn_classify.outputs import PREDICTIONS, Prediction, read_predictions, write_predictions
from nnattn_classify.pipeline.fitting import build_training_components
from nnattn_classify.pipeline.predictor import Predictor
from nnattn_classify.pipeline.system import VOCABULARY_FILE, System
from nnattn_classify.planning import PAPER, get_default_mode, make_plan
from nnattn_classify.plans import IMPLICIT_CHOICES
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import read_json, write_json
from nnattn_core.io.checkpoints import write_weights
from nnattn_core.io.split_files import Split
from nnattn_core.io.unused import report_unused
from nnattn_core.metrics.classification import compute_mean_auc
from nnattn_core.plans import Budget, Chooser
from nnattn_core.runs import Fold, Run
from nnattn_core.training import ranks

BASELINES_FILE = "baselines.json"
# With --init, these follow the new data, since the old values could discard what separates the new classes.
REPLANNED_CHOICES = ("steps", "max_words", "vectors", "crop", "mirror", "channels", *IMPLICIT_CHOICES)
NETWORK_CHOICES = (
    *("channels", "width", "backbone", "stride", "features"),
    *("embedding", "hidden", "attention", "summary", "rows"),
)


class ClassificationTrainer(TaskTrainer):
    def __init__(self, config: TrainingConfig, device: torch.device) -> None:
        self.config, self.device, self.has_schedule = config, device, bool(config.preset)
        self.parameter_count = 0
        if config.preset not in (None, "paper"):
            raise InputError(f"The preset {config.preset}", f"is not known for {config.model}", "choose paper")
        self.preset = PAPER[config.model] if config.preset else {}
        if config.init:
            run, overrides = Run(config.init), config.settings.plan_overrides
            if (model := run.read().get("model")) != config.model:
                raise InputError(run.path, f"is a run of {model}", f"give --init a run of {config.model}")
            plan = System.from_run(run).plan
            self.preset = {key: getattr(plan, key) for key in plan.get_choice_names() if key not in REPLANNED_CHOICES}
            if plan.channels == 3:  # greyscale weights extend to colour, but not the reverse
                self.preset["channels"] = 3
            if changed := [key for key in NETWORK_CHOICES if key in overrides and overrides[key] != getattr(plan, key)]:
                raise InputError(f"--set {changed[0]}", "would change the network of --init", "leave out one of them")
            self.source = PretrainedSource.from_run(run)

    def validate_dataset(self, metadata: CollectionMetadata) -> None:
        collection, problems, model = metadata.dataset, Problems(), self.config.model
        mode, root = "image", collection.root
        if model == "tienet":
            mode = self.config.settings.mode or self.preset.get("mode") or get_default_mode(metadata)
        if mode != "report" and not metadata.image_metadata:
            problems.add(root, f"has no images for {model}", "train on the reports with --model tienet")
        if mode != "image":
            require_reports(collection, problems)
        elif "reports" in collection.channels:
            report_unused(collection.source or root, "column(s)", ["report"], f"this {model} learns from images alone")
        if model == "egdcl" and collection.multi_label:
            problems.add(root, "has cases with several labels, and egdcl takes one", "choose tienet or ag-sononet")
        problems.raise_any()

    def choose_default_folds(self, dataset: PartitionedDataset[CollectionMetadata]) -> list[str]:
        return list(map(str, range(len(dataset.splits))))

    def plan_model(self, metadata: CollectionMetadata, budget: Budget) -> System:
        reason = "from --init" if self.source else "the paper's"
        chooser = Chooser(self.preset, self.config.settings.plan_overrides, reason)
        plan = make_plan(self.config.model, metadata, budget, chooser)
        return System(plan, metadata.classes, metadata.dataset.multi_label)

    def _build_parts(
        self, system: System, metadata: CollectionMetadata, indices: list[int], seed: list[int], fold_name: str
    ) -> tuple[Any, ...]:
        with ranks.run_rank_zero_first():
            pretrained = None
            if self.source:
                source_system = System.from_run(Run(self.source.path))
                network, vocabulary = source_system.load_network(self.source.open_fold(fold_name))
                pretrained = network.state_dict(), vocabulary
            return build_training_components(system, metadata, indices, self.config.cache_directory, seed, pretrained)

    def build_trial(self, model: System, metadata: CollectionMetadata) -> tuple[TrainingComponents, int]:
        # With steps=1, every batch lies past the end of EGDCL's curriculum.
        trial, indices = replace(model, plan=replace(model.plan, steps=1)), list(range(len(metadata.dataset.cases)))
        module, batches, _ = self._build_parts(trial, metadata, indices, [0], "0")
        module.config = model.plan
        self.parameter_count = sum(weight.numel() for weight in module.network.parameters())
        return TrainingComponents(module, batches), 1

    def serialise_model(self, model: System, metadata: CollectionMetadata) -> dict[str, Any]:
        if not self.parameter_count:  # also refuses a bad backbone or file before the run exists
            self.build_trial(model, metadata)
        return model.to_json() | {"parameters": self.parameter_count}

    def open_run(self, run: Run, dataset: PartitionedDataset[CollectionMetadata]) -> str:
        self.system = System.from_run(run)
        self.metadata = replace(dataset.metadata, classes=self.system.classes)  # keep the run's class order
        plan = self.system.plan
        return f"{plan.batch_size} " + (
            "images of {} x {} pixels".format(*plan.size) if plan.uses_images else "reports"
        )

    def select_training_cases(self, fold: Fold, case_ids: list[str]) -> list[str]:
        collection = self.metadata.dataset
        test_ids = {case.id for case in collection.cases if case.partition == TEST and fold.name == "all"}
        report_unused(collection.root, "test case(s)", sorted(test_ids), "--folds all does not train on them")
        return [case for case in case_ids if case not in test_ids]

    def build_components(self, fold: Fold, split: Split, stage: Stage) -> TrainingComponents:
        indices, seed = self.metadata.get_indices(split["train"]), fold.derive_seed(self.config.seed)
        module, batches, vocabulary = self._build_parts(self.system, self.metadata, indices, seed, fold.name)

        def save_network(network: torch.nn.Module) -> None:
            if self.system.plan.uses_reports:
                write_json(fold.path / VOCABULARY_FILE, vocabulary.words)
            write_weights(stage.weights, network)

        validator = None
        if split["val"]:
            validator = ClassificationValidator(
                self.system, self.metadata, split["val"], batches.image_cache, vocabulary
            )
        return TrainingComponents(module, batches, save_network, validator=validator)

    def prepare_validation(self, fold: Fold, split: Split) -> None:
        indices = [self.metadata.get_indices(split[key]) for key in ("train", "val")]
        baselines = predict_baselines(self.metadata, self.system.plan, *indices)
        content = {name: dict(zip(split["val"], rows.round(6).tolist())) for name, rows in baselines.items()}
        write_json(fold.path / BASELINES_FILE, content)

    def predict_cases(self, fold: Fold, case_ids: list[str]) -> Iterator[Prediction]:
        cases = [self.metadata.dataset.cases[index] for index in self.metadata.get_indices(case_ids)]
        predictor, problems = Predictor.from_folds(self.system, [fold], self.device), Problems()
        yield from predictor(cases, lambda result: result_to_prediction(result, self.system), problems)
        problems.raise_any()

    def finish_validation(self, fold: Fold, results: list[Prediction]) -> None:
        write_predictions(fold.predictions, self.system.classes, results)

    def create_scorer(self, run: Run, dataset: PartitionedDataset[CollectionMetadata]) -> RunScorer:
        return ClassificationRunScorer(run, self.system, replace(dataset, metadata=self.metadata), self.device)


class ClassificationRunScorer(RunScorer):
    def __init__(
        self, run: Run, system: System, dataset: PartitionedDataset[CollectionMetadata], device: torch.device
    ) -> None:
        self.run, self.system, self.dataset, self.device = run, system, dataset, device
        self.cases = {case.id: case for case in dataset.metadata.dataset.cases}
        self.examples: dict[str, Any] = {}

    def read_results(self, fold: Fold, paths_by_case: Mapping[str, Path]) -> dict[str, Any]:
        """Return each case's row, and its probabilities by baseline. The first fold also gives the examples."""
        rows, baselines = read_predictions(fold.predictions / PREDICTIONS)[1], read_json(fold.path / BASELINES_FILE)
        if not self.examples:
            self.examples["examples"] = build_examples(
                Predictor.from_folds(self.system, [fold], self.device), rows, self.cases
            )
        return {row.image: (row, {name: by_case[row.image] for name, by_case in baselines.items()}) for row in rows}

    def score_results(self, results: dict[str, Any], resample_count: int) -> dict[str, Any]:
        rows, cases = [row for row, _ in results.values()], [self.cases[case] for case in results]
        system, positive = self.system, get_scoring_properties(self.run)["positive"]
        return score_predictions(
            rows,
            cases,
            system.classes,
            self.dataset.patients,
            system.multi_label,
            positive=positive,
            resample_count=resample_count,
        )

    def finish_pooling(self, results: dict[str, Any], scores: dict[str, Any], directory: Path) -> dict[str, Any]:
        (rows, baselines), metadata = zip(*results.values()), self.dataset.metadata
        write_predictions(directory, self.system.classes, list(rows))
        targets = metadata.targets[metadata.get_indices(list(results))]
        scores["baselines"] = {
            name: compute_mean_auc(targets, np.array([case[name] for case in baselines])) for name in baselines[0]
        }
        report_unknown_positive_class(scores)
        cases = [self.cases[case] for case in results]
        return build_report_figures(list(rows), cases, self.system.classes, scores) | self.examples
