"""A fourth task, as small as the protocols allow: regression of one number from a feature vector.

A data set is a directory with `samples.json`, which maps each case id to its `features` and its `target`.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnattn import tasks
from nnattn.engine.config import PlanSettings
from nnattn.engine.task import DatasetReader, Task
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.files import compute_digest, read_json, write_json
from nnattn_core.io.split_files import read_splits

SAMPLES_FILE, FOLD_COUNT = "samples.json", 3


@dataclass(frozen=True)
class Samples:
    root: Path
    cases: dict
    channels = ("features",)


@dataclass(frozen=True)
class SampleMetadata:
    dataset: Samples

    @property
    def digest(self):
        return compute_digest(self.dataset.cases)

    @property
    def record(self):
        return {"data_digest": self.digest}

    def stack_column(self, key, case_ids):
        return np.array([self.dataset.cases[case][key] for case in case_ids], np.float32)


class RegressionSettings(PlanSettings, extra="forbid"):
    choices = ["learning_rate", "steps"]  # noqa: RUF012

    learning_rate: float | None = None
    steps: int | None = None


class SampleReader(DatasetReader):
    description = "feature vectors"
    settings_type = PlanSettings

    def can_identify(self, path):
        return (path / SAMPLES_FILE).exists()

    def read_dataset(self, path, settings, splits, cache, use_folds=True):
        cases = read_json(path / SAMPLES_FILE)
        patients, validation_sets = dict(zip(cases, cases)), [list(cases)[n::FOLD_COUNT] for n in range(FOLD_COUNT)]
        folds = [{"train": sorted(cases.keys() - set(ids)), "val": ids} for ids in validation_sets]
        folds = read_splits(splits, patients) if splits else folds
        return PartitionedDataset(SampleMetadata(Samples(path, cases)), patients, folds, splits, [])

    def compute_case_digests(self, metadata):
        return {case: [compute_digest(sample)] for case, sample in metadata.dataset.cases.items()}

    def summarise_dataset(self, dataset):
        return {"cases": len(dataset.patients)}

    def format_summary(self, summary):
        return [f"Ready to train: {summary['cases']} feature vectors"], "every third case"


class RegressionTask(Task):
    name = "regression"
    prediction_name = "{case}.value"
    parts = {  # noqa: RUF012
        "trainer": "training:RegressionTrainer",
        "predictor": "prediction:RegressionPredictor",
        "exporter": "prediction:export_run",
        "evaluator": "evaluation:RegressionEvaluator",
        "comparator": "evaluation:RegressionComparator",
    }
    reader = SampleReader()

    def can_evaluate(self, predictions):
        return any(predictions.glob("*.value"))

    def get_settings_type(self, model):
        return RegressionSettings


TASK = RegressionTask()


def register_task(monkeypatch):
    """Add the task's line to the registry."""
    monkeypatch.setitem(tasks.MODELS_BY_PACKAGE, __name__, ("linear", "bounded"))


def write_samples(directory):
    features = np.random.default_rng(0).normal(size=(18, 2)).tolist()
    samples = {f"s{n:02}": {"features": [x, y], "target": 2 * x - y + 1} for n, (x, y) in enumerate(features)}
    write_json(directory / SAMPLES_FILE, samples)
    return directory
