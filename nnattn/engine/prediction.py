"""The protocols through which `predict`, `load_model` and `export` use a task."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from nnattn.engine.results import PredictionCase, Result, ResultWriter
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import list_directory
from nnattn_core.outputs import OutputDirectory
from nnattn_core.runs import Run

DEFAULT_MIN_SCORE = 0.5
OPTION_NAMES = {"settings": "--set", "postprocessing": "--no-postprocessing"}  # the others are named like their field
GraphWriter = Callable[[str, bytes], None]  # takes a file name and a serialised graph
# Writes the graphs of a run or an external model, and returns the task's entries of export.json. These include `folds`,
# and for an external model also `model`.
TaskExporter = Callable[[Run, GraphWriter], dict[str, Any]]


@dataclass(frozen=True)
class PredictionOptions:
    """The keywords of `nnattn.predict` and `nnattn.load_model` that select what is computed and written.

    `is_per_call` is set by `load_model`: results then keep the pixels that they draw, and are saved one at a time.
    """

    tta: bool = True
    attention: bool = False
    nndetection: bool = False
    viewers: bool = False
    min_score: float | None = None
    false_positives_per_scan: float | None = None
    sensitivity: float | None = None
    exhaustive: bool = False
    probabilities: bool = False
    dicom: bool = False
    postprocessing: bool = True
    settings: Mapping[str, Any] | None = None
    is_per_call: bool = False

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any]) -> "PredictionOptions":
        """Ignore the `keywords` that are not fields."""
        names = {field.name for field in fields(PredictionOptions)}
        return PredictionOptions(**{name: value for name, value in keywords.items() if name in names})

    def validate_for_task(self, task_name: str, supported_options: Collection[str]) -> None:
        flags = ("attention", "nndetection", "viewers", "probabilities", "dicom", "settings")
        names = [name for name in flags if getattr(self, name)] + ["postprocessing"] * (not self.postprocessing)
        names += [name for name in ("false_positives_per_scan", "sensitivity") if getattr(self, name) is not None]
        for name in names:
            if name not in supported_options:
                option = OPTION_NAMES.get(name, f"--{name.replace('_', '-')}")
                raise InputError(option, f"is not supported by {task_name} models", "omit it")
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise InputError(f"--min-score {self.min_score}", "is out of range", "choose a value from 0 to 1")
        if self.min_score not in (None, DEFAULT_MIN_SCORE) and not self.viewers:
            remedy = "add --viewers, or omit it; --sensitivity and --false-positives-per-scan set what is accepted"
            raise InputError("--min-score", "applies only to the files of --viewers", remedy)
        rate, sensitivity = self.false_positives_per_scan, self.sensitivity
        if rate is not None and sensitivity is not None:
            raise InputError("--sensitivity", "and --false-positives-per-scan both set the threshold", "omit one")
        if rate is not None and not rate >= 0:
            raise InputError(f"--false-positives-per-scan {rate:g}", "is out of range", "choose 0 or more")
        if sensitivity is not None and not 0 < sensitivity <= 1:
            remedy = "choose a fraction above 0 and up to 1, such as 0.9"
            raise InputError(f"--sensitivity {sensitivity:g}", "is out of range", remedy)


class CallArguments(NamedTuple):
    """The arguments of `Model.__call__`."""

    image: Any
    affine: Any = None
    case_id: str | None = None
    report: str | None = None


def measure_file_bytes(cases: Sequence[PredictionCase]) -> int:
    try:
        return sum(file.stat().st_size for case in cases for file in case.list_files())
    except OSError:
        return 0  # reported when the case is read


class TaskPredictor(Protocol):
    """The fold ensemble of `source` on one device. `source` is a run, an `Export` or an external model directory.

    `predict_batch` runs on every rank, in several threads. `find_cases` runs on rank zero. No method writes a file.
    """

    supported_options: ClassVar[Collection[str]] = ()  # fields of `PredictionOptions` that only some tasks take
    source: Run
    options: PredictionOptions
    device: torch.device
    fold_names: list[str]
    networks: Sequence[Any]  # of each fold
    writer: ResultWriter[Any, Any]
    batch_size: int = 1

    def __init__(self, source: Run, options: PredictionOptions, device: torch.device) -> None:
        self.source, self.options, self.device = source, options, device

    @abstractmethod
    def find_cases(self, paths: list[Path], problems: Problems) -> list[PredictionCase]:
        """Return the cases in the command's inputs. Add those that cannot be parsed to `problems`."""

    @abstractmethod
    def create_case(self, arguments: CallArguments) -> PredictionCase:
        """Return the case of a call from Python."""

    @abstractmethod
    def predict_batch(self, cases: Sequence[PredictionCase]) -> Iterable[Result | InputError]:
        """Return each case's result or error, in order. A raised `InputError` is that of all remaining cases."""

    def count_threads(self, cases: Sequence[PredictionCase], device_count: int) -> int:
        """Return the number of concurrent calls of `predict_batch` in a process, which is at least `device_count`."""
        return device_count

    def cancel_batches(self) -> None:
        """End the running calls of `predict_batch` early, with any exception. Another thread calls this."""


def require_shared_files(output: OutputDirectory, directory: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if rank zero cannot see the files that other ranks wrote into `directory`."""
    list_directory(directory)  # refreshes the cache of a network file system
    if missing_names := [name for name in names if not (directory / name).exists()]:
        cause = f"lacks {format_truncated_list(missing_names)}, which other ranks wrote"
        raise InputError(output.path, cause, "choose an --out on a file system that all ranks share")
