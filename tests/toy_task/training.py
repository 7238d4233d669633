from dataclasses import dataclass, field

import torch
from torch import nn

from nnattn.engine.leakage import PretrainedSource
from nnattn.engine.task import TaskTrainer, TrainingComponents
from nnattn_core.files import write_json
from nnattn_core.io.checkpoints import load_weights
from nnattn_core.plans import Choices
from nnattn_core.runs import Run
from nnattn_core.training.loop import StepModule, seed_initialisation
from tests.toy_task.evaluation import RegressionRunScorer


@dataclass(frozen=True)
class RegressionPlan(Choices):
    model: str
    feature_count: int
    batch_size: int = 8
    optimizer: str = "adam"
    learning_rate: float = 0.1
    weight_decay: float = 0.0
    gradient_clip: float = 10.0
    steps: int = 300
    reasons: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Regressor:
    plan: RegressionPlan

    @staticmethod
    def from_run(run):
        return Regressor(RegressionPlan.from_json(run.read()["model"], run.read()["plan"]))

    def build_network(self):
        if self.plan.model == "linear":
            return nn.Linear(self.plan.feature_count, 1)
        return nn.Sequential(nn.Linear(self.plan.feature_count, 1), nn.Tanh())

    def to_json(self):
        return {"plan": self.plan.to_json(), "parameters": self.plan.feature_count + 1}


@dataclass(frozen=True)
class BatchDataset(torch.utils.data.Dataset):
    features: torch.Tensor
    targets: torch.Tensor
    batch_size: int

    def __getitem__(self, step):
        indices = (step * self.batch_size + torch.arange(self.batch_size)) % len(self.targets)
        return self.features[indices], self.targets[indices]


def compute_losses(network, features, targets):
    return {"squared_error": (network(features)[:, 0] - targets).square().mean()}


class RegressionTrainer(TaskTrainer):
    has_schedule = True

    def __init__(self, config, device):
        self.config = config
        self.source = PretrainedSource.from_run(Run(config.init)) if config.init else None

    def plan_model(self, metadata, budget):
        feature_count = metadata.stack_column("features", metadata.dataset.cases).shape[1]
        return Regressor(RegressionPlan(self.config.model, feature_count, **self.config.settings.plan_overrides))

    def _build_parts(self, model, metadata, case_ids, seed):
        with seed_initialisation(seed):
            module = StepModule(model.build_network(), compute_losses, model.plan)
        columns = (torch.from_numpy(metadata.stack_column(key, case_ids)) for key in ("features", "target"))
        return TrainingComponents(module, BatchDataset(*columns, model.plan.batch_size))

    def build_trial(self, model, metadata):
        return self._build_parts(model, metadata, metadata.dataset.cases, [0]), 1

    def open_run(self, run, dataset):
        self.model, self.metadata = Regressor.from_run(run), dataset.metadata
        return f"{self.model.plan.batch_size} feature vectors"

    def build_components(self, fold, split, stage):
        components = self._build_parts(self.model, self.metadata, split["train"], fold.derive_seed(self.config.seed))
        if self.source:
            load_weights(components.module.network, self.source.open_fold(fold.name).weights)
        return components

    def predict_cases(self, fold, case_ids):
        network = load_weights(self.model.build_network(), fold.weights)
        for case, features in zip(case_ids, self.metadata.stack_column("features", case_ids)):
            write_json(fold.predictions / f"{case}.value", network(torch.from_numpy(features)).item())
            yield

    def create_scorer(self, run, dataset):
        return RegressionRunScorer(dataset.metadata)
