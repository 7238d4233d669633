"""The run directory. It holds only JSON and plain tensors, so opening one executes no code."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from nnattn_core import __version__
from nnattn_core.data.ranges import Ranges
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import list_directory, read_json, write_json
from nnattn_core.locks import LockHeldError, lock_directory
from nnattn_core.outputs.record import OutputRecord
from nnattn_core.plugins import load_recorded_plugin
from nnattn_core.thresholds import THRESHOLDS_NAME, RunThresholds

FORMAT_VERSION = 1
JOB_DIRECTORY_NAME = "jobs"  # logs of submitit jobs, which exist before run.json does
PRELIMINARY_MARKER = b"<!-- preliminary -->"  # starts a report.html that was written before any scoring


@dataclass(frozen=True)
class Fold:
    """`name` is the index of a split, or `all` for the model that trains on every case."""

    path: Path
    name: str

    @property
    def weights(self) -> Path:
        """The final weights of a detector or a 2D system."""
        return self.path / "weights.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def history(self) -> Path:
        """Written when the training ends."""
        return self.path / "history.json"

    @property
    def history_table(self) -> Path:
        """Grows during the training."""
        return self.path / "history.csv"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    def get_mask_path(self, case: str) -> Path:
        """The masks of all detections of a held-out case."""
        return self.path / "masks" / f"{case}.npz"

    def get_prediction_paths(self, prediction_name: str, case_ids: list[str]) -> dict[str, Path]:
        """`prediction_name` is a file name in which `{case}` stands for the case id."""
        return {case: self.predictions / prediction_name.format(case=case) for case in case_ids}

    def derive_seed(self, run_seed: int) -> list[int]:
        return [run_seed, 0 if self.name == "all" else int(self.name) + 1]

    @contextmanager
    def lock(self, wait: bool = False) -> Iterator[None]:
        self.path.mkdir(exist_ok=True)
        try:
            with lock_directory(self.path, blocking=wait):
                yield
        except LockHeldError as error:
            cause = "is being trained by another process"
            raise InputError(self.path, cause, "wait for it, or choose other --folds") from error


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def has_report(self) -> bool:
        """Whether report.html exists, and is more than the preliminary page of a run that was never scored."""
        with suppress(FileNotFoundError), self.report.open("rb") as file:
            return PRELIMINARY_MARKER not in file.read(64)
        return False

    @property
    def progress_directory(self) -> Path:
        """Holds the status of each process that trains the run."""
        return self.path / ".progress"

    def get_fold(self, name: str) -> Fold:
        return Fold(self.path / f"fold_{name}", name)

    def list_folds(self) -> list[Fold]:
        return [self.get_fold(path.name.removeprefix("fold_")) for path in sorted(self.path.glob("fold_*"))]

    def list_trained_folds(self) -> list[Fold]:
        if not (trained := [fold for fold in self.list_folds() if fold.weights.exists()]):
            raise InputError(self.path, "has no finished fold", "repeat the `nnattn train` command to continue it")
        return trained

    def iterate_validated_folds(self, prediction_name: str) -> Iterator[tuple[Fold, dict[str, Path]]]:
        """Yield each fold that has predicted all its validation cases, with the prediction file of each case."""
        for index, split in enumerate(self.read_splits()):
            fold = self.get_fold(str(index))
            paths = fold.get_prediction_paths(prediction_name, split["val"])
            if paths and all(path.exists() for path in set(paths.values())):
                yield fold, paths

    def has_scored(self, fold: str) -> bool:
        metrics_path = self.path / "metrics.json"
        has_files = metrics_path.exists() and self.has_report and self.get_fold(fold).predictions.exists()
        return has_files and fold in read_json(metrics_path).get("by_fold", {})

    def lock(self) -> AbstractContextManager[None]:
        """Lock the files that all folds share."""
        self.path.mkdir(parents=True, exist_ok=True)
        return lock_directory(self.path)

    def require_unused_or_run(self) -> None:
        def is_own(name: str) -> bool:  # these are written before run.json
            return name == JOB_DIRECTORY_NAME or (name == self.report.name and bool(record.read_entry(name)))

        record = OutputRecord(self.path)
        is_used = not self.path.is_dir() or not all(is_own(path.name) for path in list_directory(self.path))
        if self.path.exists() and is_used and not self.exists:
            raise InputError(self.path, "exists and is not a run", "choose a new or empty directory for --out")

    def create(self, content: dict[str, Any]) -> None:
        versions = {name: version(name) for name in ("torch", "lightning", "nnunetv2", "batchgeneratorsv2")}
        versions |= {"nnattn": __version__, "python": platform.python_version()}
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, "versions": versions, **content})

    def read(self) -> dict[str, Any]:
        path = self.path / "run.json"
        if not self.exists:
            raise InputError(
                self.path, "is not a run: it has no run.json", "give the --out directory of `nnattn train`"
            )
        content = read_json(path)
        format_version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(format_version, int):
            raise InputError(path, "has no format_version", "give the --out directory of `nnattn train`, unedited")
        if format_version != FORMAT_VERSION:
            cause = f"has format_version {format_version}, and nnattn {__version__} reads {FORMAT_VERSION}"
            raise InputError(path, cause, "upgrade nnattn")
        return content

    def read_ranges(self) -> Ranges:
        try:
            return Ranges.model_validate(self.read().get("ranges"))
        except ValueError as error:
            raise InputError(self.path / "run.json", "has damaged 'ranges'", "copy the run again, unedited") from error

    def read_thresholds(self) -> RunThresholds | None:
        """Return None if none are stored, as before the first fold ends or by nnattn 0.2.0."""
        if not (path := self.path / THRESHOLDS_NAME).exists():
            return None
        try:
            return RunThresholds.model_validate(read_json(path))
        except ValueError as error:
            raise InputError(path, "is damaged", "delete it, and repeat the `nnattn train` command") from error

    def require_same_request(self, request: dict[str, Any], data_digest: str) -> None:
        """Raise `InputError` if `request`, `data_digest` or a plug-in differs from that in run.json."""
        stored, problems = self.read(), Problems()
        for key, actual in json.loads(json.dumps(request)).items():
            if (expected := stored["request"].get(key)) != actual:
                cause = f"began with {key} = {expected}, but the command now gives {actual}"
                problems.add(self.path, cause, "repeat the first command to continue, or choose another --out")
        problems.raise_any()
        for kind, record in stored.get("plugins", {}).items():  # all folds must be trained by the same code
            load_recorded_plugin(kind, record)
        if (expected := stored["data_digest"]) != data_digest:
            cause = f"began on other scans or labels: data_digest is {expected} in run.json, but {data_digest} now"
            raise InputError(self.path, cause, "restore the original scans and labels, or choose another --out")

    def read_splits(self) -> list[dict[str, list[str]]]:
        path = self.path / "splits_final.json"
        return read_json(path) if path.exists() else []

    def store_splits(self, splits: list[dict[str, list[str]]]) -> None:
        """Write splits_final.json on first use. Raise `InputError` if `splits` differs from it later."""
        if splits and not self.read_splits():
            write_json(self.path / "splits_final.json", splits)
        elif splits and splits != self.read_splits():
            cause = "began with other folds, which are in its splits_final.json"
            raise InputError(self.path, cause, "use the same splits, or choose another --out")


def get_cache_directory(override: Path | None) -> Path:
    return override or Path(os.environ.get("NNATTN_CACHE") or user_cache_path("nnattn"))


def build_unknown_model_error(path: Path) -> InputError:
    remedy = "give the --out directory of `nnattn train`, or the directory with plans.json, dataset.json and fold_0"
    return InputError(path, "is neither a run nor an nnU-Net v2 model directory", remedy)
