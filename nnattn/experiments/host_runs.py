"""The cross-validations of nnU-Net and nnDetection as arguments of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.engine.task import Task
from nnattn.experiments.compared_run import ComparedRun
from nnattn.tasks import get_task
from nnattn.tasks.hosts import open_host_fold
from nnattn.tasks.hosts.fold import HostFold, HostScorer
from nnattn.tasks.hosts.nndetection import CONSOLIDATED_NAME
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.io.split_files import Split


@dataclass(frozen=True)
class HostRun(ComparedRun):
    """`folds` are finished, and predict only held-out cases. `skipped_names` are the other folds' directories."""

    folds: tuple[HostFold, ...]
    skipped_names: tuple[str, ...]

    @property
    def task(self) -> Task:
        return get_task(self.folds[0].task_model)

    @property
    def paths_by_fold(self) -> dict[str, dict[str, Path]]:
        return {fold.name: fold.paths for fold in self.folds}

    @cached_property
    def splits(self) -> list[Split]:
        """nnDetection stores the splits with each fold, and they may have been edited between two trainings."""
        own_splits = {int(fold.name): fold.split for fold in self.folds}
        splits = max((fold.splits for fold in self.folds), key=len)
        if max(own_splits) >= len(splits):
            return []
        return [own_splits.get(index) or split for index, split in enumerate(splits)]

    @property
    def validation_cases(self) -> dict[str, list[str]]:
        return super().validation_cases | {fold.name: sorted(fold.paths) for fold in self.folds}

    def validate_dataset(self, metadata: DatasetMetadata) -> None:
        predicted = {case for fold in self.folds for case in fold.paths}
        if unknown := sorted(predicted - {case.id for case in metadata.cases}):
            cause = f"lacks {len(unknown)} case(s) that {self.path} predicts: {format_truncated_list(unknown)}"
            raise InputError(metadata.dataset.root, cause, "pass the data set that it was trained on with --dataset")

    def score_cases(self, paths: Mapping[str, Path], metadata: DatasetMetadata, options: ScoringOptions) -> CaseScores:
        fold_by_directory = {fold.predictions: fold for fold in self.folds}
        score: HostScorer = self.task.load_part("host_scorer")
        return score({case: fold_by_directory[path.parent] for case, path in paths.items()}, metadata, options)

    def list_scored_files(self, paths: Mapping[str, Path]) -> Sequence[Path]:
        metadata_files = {path for fold in self.folds for path in fold.list_metadata_files() if path.exists()}
        return [*paths.values(), *sorted(metadata_files)]

    def compute_cost(self, folds: list[str]) -> dict[str, Any]:
        first = self.folds[0]
        costs = [fold.read_cost() for fold in self.folds if fold.name in folds]
        result: dict[str, Any] = {"model": first.tool, "preset": None, "parameters": first.count_parameters()}
        for key in costs[0]:
            values = [value for cost in costs if (value := cost[key]) is not None]
            result[key] = round(fmean(values), None if key == "steps" else 2) if len(values) == len(costs) else None
        return result

    def list_notes(self) -> list[str]:
        notes = [note for fold in self.folds for note in fold.list_notes()]
        if self.skipped_names:
            names = ", ".join(self.skipped_names)
            notes.append(f"{self.name} has no complete held-out predictions in {names}, so that is left out.")
        if not all(fold.rule for fold in self.folds):
            notes.append(f"{self.name} does not record its classes, so they are paired by number.")
        if not all(fold.held_out_cases for fold in self.folds):
            notes.append(f"{self.name} does not record its splits, so its predicted cases are assumed to be held out.")
        return list(dict.fromkeys(notes))


def open_host_run(name: str, path: Path) -> HostRun | None:
    """`path` is a model's directory or one of its folds. Return None if no host wrote it."""
    if path.resolve().name == CONSOLIDATED_NAME and (path / "config.yaml").exists():
        raise InputError(path, "has post-processing that was chosen on all folds", "pass its parent directory")
    single_fold = open_host_fold(path)
    folds = [single_fold] if single_fold else list(filter(None, map(open_host_fold, sorted(path.glob("fold*/")))))
    if not folds:
        return None
    numbered = sorted((fold for fold in folds if fold.name.isdecimal()), key=lambda fold: int(fold.name))
    if not numbered:
        cause = f"has only {folds[0].path.name}, which is validated on its training cases"
        raise InputError(path, cause, "train numbered folds, which hold cases out")
    if not (finished := tuple(fold for fold in numbered if fold.is_finished)):
        cause = f"has no fold with a complete {folds[0].predictions_name} directory"
        raise InputError(path, cause, f"finish the training, or run {folds[0].validation_command}")
    for fold in finished:
        fold.require_held_out_predictions()
    name = f"{single_fold.path.parent.name}/{name}" if single_fold and "/" not in name else name
    return HostRun(name, path, finished, tuple(fold.path.name for fold in folds if fold not in finished))
