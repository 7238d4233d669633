"""What the folds of nnU-Net and nnDetection have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Protocol

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.splits import choose_splits, find_split_file
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.io.split_files import Split, read_unchecked_splits

LEAKAGE_REMEDY = "train the fold again without its validation cases"


@dataclass(frozen=True)
class HostFold(ABC):
    """The directory of one fold. `path` is absolute."""

    path: Path

    tool: ClassVar[str]
    task_model: ClassVar[str]  # any of our models whose task scores the predictions
    prefix: ClassVar[str]  # of the directory's name
    predictions_name: ClassVar[str]
    marker_patterns: ClassVar[tuple[str, ...]]  # files that identify a fold without predictions
    validation_command: ClassVar[str]

    @property
    def exists(self) -> bool:
        patterns = (self.predictions_name, *self.marker_patterns)
        is_fold_name = self.path.name.startswith(self.prefix) and self.name.isalnum()
        return is_fold_name and any(any(self.path.glob(pattern)) for pattern in patterns)

    @property
    def name(self) -> str:
        return self.path.name.removeprefix(self.prefix)

    @property
    def predictions(self) -> Path:
        return self.path / self.predictions_name

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The prediction file of each case."""
        return self.list_predictions(self.predictions) if self.predictions.is_dir() else {}

    @staticmethod
    @abstractmethod
    def list_predictions(directory: Path) -> dict[str, Path]: ...

    @property
    @abstractmethod
    def splits_path(self) -> Path: ...

    @property
    @abstractmethod
    def rule(self) -> ObjectRule | None:
        """The classes as the host numbers them, or None if their description was not copied with the fold."""

    @abstractmethod
    def list_metadata_files(self) -> list[Path]:
        """Return the files besides the predictions on which the scores depend."""

    @abstractmethod
    def list_notes(self) -> list[str]:
        """Return what a reader of a comparison must know about these predictions."""

    @abstractmethod
    def read_cost(self) -> dict[str, float | None]:
        """Return `steps`, `seconds_per_fold` and `training_cases`. An unrecorded value is None."""

    def count_parameters(self) -> int | None:
        return None

    @cached_property
    def splits(self) -> list[Split]:
        return read_unchecked_splits(self.splits_path) if self.splits_path.exists() else []

    @property
    def split(self) -> Split | None:
        return self.splits[int(self.name)] if int(self.name) < len(self.splits) else None

    @property
    def held_out_cases(self) -> set[str]:
        """The validation cases as the host recorded them. Empty without a record."""
        return set(self.split["val"]) if self.split else set()

    @property
    def is_finished(self) -> bool:
        return bool(self.paths)

    def require_held_out_predictions(self) -> None:
        """Raise `InputError` unless the predicted cases are the recorded validation cases, and none was trained on."""
        if self.split and (leaked := sorted(self.paths.keys() & set(self.split["train"]))):
            cause = f"predicts {format_truncated_list(leaked)}, which fold {self.name} trained on in {self.splits_path}"
            raise InputError(self.predictions, cause, f"move those files away, or {LEAKAGE_REMEDY}")
        if self.held_out_cases:
            self._require_cases(self.held_out_cases)

    def _require_cases(self, held_out: set[str]) -> None:
        if unexpected := sorted(self.paths.keys() - held_out):
            cause = f"predicts {format_truncated_list(unexpected)}, which fold {self.name} did not hold out"
            raise InputError(self.predictions, cause, "move those files away, since they may be training cases")
        if missing := sorted(held_out - self.paths.keys()):
            cause = f"has no prediction file for {len(missing)} held-out case(s): {format_truncated_list(missing)}"
            raise InputError(self.predictions, cause, f"copy the directory again, or run {self.validation_command}")

    def infer_held_out_cases(self, cases: Collection[str], dataset_root: Path) -> set[str]:
        """Without a record, use the data set's splits file, or else the default folds, which both hosts share."""
        if path := find_split_file(dataset_root, None):
            splits = read_unchecked_splits(path)
        else:
            splits = choose_splits(dataset_root, {case: case for case in cases}, None) if len(cases) >= 5 else []
        held_out = set(splits[int(self.name)]["val"]) if int(self.name) < len(splits) else set()
        if not self.paths.keys() <= held_out:
            cause = (
                f"does not record its held-out cases, and predicts others than those of {path or 'the default fold'}"
            )
            raise InputError(self.path, cause, f"copy the splits file that it was trained with to {self.splits_path}")
        return held_out


class HostScorer(Protocol):
    """A task's part `host_scorer`. It raises `InputError` if the fold lacks a class of the data set."""

    def __call__(self, folds: Mapping[str, HostFold], metadata: DatasetMetadata, options: ScoringOptions) -> CaseScores:
        """`folds` has the fold of each case to score, in the order of the result."""
