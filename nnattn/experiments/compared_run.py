"""The interface through which `compare` and `benchmark` read a cross-validation, whichever tool trained it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.engine.task import Task
from nnattn_core.io.split_files import Split

COST_KEYS = ("parameters", "steps", "seconds_per_fold", "training_cases")


@dataclass(frozen=True)
class ComparedRun(ABC):
    """One argument of `compare`. The defaults are those of a directory that records only its predictions."""

    name: str
    path: Path

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def paths_by_fold(self) -> dict[str, dict[str, Path]]:
        """The prediction file of each held-out case, for the finished folds."""

    @abstractmethod
    def score_cases(self, paths: Mapping[str, Path], metadata: Any, options: ScoringOptions) -> CaseScores:
        """Score the cases of `paths`, in that order. They may be any subset of the held-out cases."""

    @abstractmethod
    def compute_cost(self, folds: list[str]) -> dict[str, Any]:
        """Return `model`, `preset`, `COST_KEYS` as means over `folds`, and any `attention`. Unknown values are None."""

    @property
    def splits(self) -> list[Split]:
        """The training and validation cases of all folds. Empty if they are not recorded."""
        return []

    @property
    def validation_cases(self) -> dict[str, list[str]]:
        """The sorted held-out cases of each fold for which they are known."""
        finished = {fold: sorted(paths) for fold, paths in self.paths_by_fold.items()}
        return finished | {str(index): sorted(split["val"]) for index, split in enumerate(self.splits)}

    @property
    def seed(self) -> int | None:
        """None for a tool that does not seed its training, so that each of its runs is an independent one."""
        return None

    @property
    def model_digest(self) -> str | None:
        """Equal for runs that differ only in their seed, which are pooled. With None the run is never pooled."""
        return None

    @property
    def plan_digest(self) -> str | None:
        """Tells apart pooled runs that a time budget gave different networks or schedules."""
        return None

    @property
    def request(self) -> Mapping[str, Any]:
        """The options of `train`, as in run.json."""
        return {}

    @property
    def data_settings(self) -> BaseModel | None:
        """How the task's reader read the data set. With None, the other runs' settings or the defaults apply."""
        return None

    @property
    def data_digest(self) -> str | None:
        return None

    @property
    def source(self) -> Mapping[str, Any]:
        """The `dataset` path and the `patients` by case, as far as they are recorded."""
        return {}

    def validate_dataset(self, metadata: Any) -> None:
        """Raise `InputError` if the predictions cannot be scored on this data set. `data_digest` is checked apart."""
        return

    def list_notes(self) -> list[str]:
        """Return what a reader of the comparison must know about this run."""
        return []

    def list_scored_files(self, paths: Mapping[str, Path]) -> Sequence[Path]:
        """Return the files that `score_cases` may read. Stored scores are reused until one of them changes."""
        return list(paths.values())

    def get_prediction_paths(self, folds: list[str]) -> dict[str, Path]:
        """Return each case's prediction file, sorted by case id, from the first fold that holds it out."""
        paths = {case: path for fold in reversed(folds) for case, path in self.paths_by_fold[fold].items()}
        return dict(sorted(paths.items()))
