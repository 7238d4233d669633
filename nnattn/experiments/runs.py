"""The runs of a comparison, and the checks that they can be paired."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from nnattn.engine.config import parse_settings
from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.engine.task import DatasetReader, Task
from nnattn.experiments.compared_run import ComparedRun
from nnattn.experiments.host_runs import open_host_run
from nnattn.tasks import get_run_task
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.data.patient_evidence import Evidence
from nnattn_core.data.patients import Patients, match_patient_pattern
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import compute_digest, read_json
from nnattn_core.io.split_files import Split
from nnattn_core.runs import Run

SAME_DATA_REMEDY = "compare runs that were trained on the same data set and labels"


class PatientSettings(BaseModel):
    patient_pattern: str | None = None


@dataclass(frozen=True)
class NamedRun(ComparedRun):
    """A run of `nnattn train`."""

    @property
    def run(self) -> Run:
        return Run(self.path)

    @cached_property
    def content(self) -> dict[str, Any]:
        content = self.run.read()
        if not content.keys() >= {"request", "data_digest", "plan"}:
            raise InputError(self.path / "run.json", "is damaged", "copy the run again, unedited")
        return content

    @cached_property
    def task(self) -> Task:
        return get_run_task(self.run)

    @cached_property
    def paths_by_fold(self) -> dict[str, dict[str, Path]]:
        return {fold.name: paths for fold, paths in self.run.iterate_validated_folds(self.task.prediction_name)}

    @cached_property
    def splits(self) -> list[Split]:
        return self.run.read_splits()

    @property
    def seed(self) -> int:
        return self.request.get("seed", 0)

    @cached_property
    def model_digest(self) -> str:
        """A time budget may give each seed another plan, so the plan counts only if `steps` was given."""
        request = {key: value for key, value in self.request.items() if key != "seed" and value is not None}
        training_cases = [sorted(split["train"]) for split in self.splits]
        version = self.content.get("versions", {}).get("nnattn", "").split(".")[:2]
        if plugins := self.content.get("plugins"):
            request["plugins"] = plugins
        return compute_digest(
            self.content["model"], request, training_cases, version, "steps" in request and self.plan_digest
        )

    @property
    def plan_digest(self) -> str:
        return compute_digest({name: choice["value"] for name, choice in self.content["plan"].items()})

    @property
    def request(self) -> dict[str, Any]:
        return self.content["request"]

    @cached_property
    def data_settings(self) -> BaseModel:
        return parse_data_settings(self.task.reader, self.request)

    @property
    def data_digest(self) -> str:
        return self.content["data_digest"]

    @property
    def source(self) -> dict[str, Any]:
        return read_run_source(self.path)

    def score_cases(self, paths: Mapping[str, Path], metadata: Any, options: ScoringOptions) -> CaseScores:
        return self.task.get_comparator().score_cases(self.run, paths, metadata, options)

    def list_scored_files(self, paths: Mapping[str, Path]) -> list[Path]:
        pooled = sorted((self.path / "predictions").rglob("[!.]*"))
        return [*dict.fromkeys(paths.values()), *pooled, self.path / "metrics.json"]

    def compute_cost(self, folds: list[str]) -> dict[str, Any]:
        seconds = fmean(read_json(self.run.get_fold(fold).history)["seconds"] for fold in folds)
        return {
            "model": self.content["model"],
            "preset": self.request.get("preset"),
            "parameters": self.task.get_comparator().count_parameters(self.run),
            "steps": self.content["plan"]["steps"]["value"],
            "seconds_per_fold": round(seconds, 2),
            "training_cases": fmean(len(self.splits[int(fold)]["train"]) for fold in folds),
            "attention": self.task.get_comparator().read_attention(self.run, folds),
        }


def open_run(name: str, path: Path) -> ComparedRun:
    return (None if Run(path).exists else open_host_run(name, path)) or NamedRun(name, path)


def build_scoring_options(runs: Sequence[ComparedRun], **options: Any) -> ScoringOptions:
    """A setting that affects the scores comes from the first run that has it."""
    keys = runs[0].task.get_comparator().scoring_settings
    request = {key: run.request[key] for run in reversed(runs) for key in keys if key in run.request}
    return ScoringOptions(request, **options)


def read_run_source(run_directory: Path) -> dict[str, Any]:
    """Return the data set's path and patients from source.json, or nothing if the run has none."""
    path = run_directory / "source.json"
    content = read_json(path) if path.exists() else {}
    return content if isinstance(content, dict) else {}


def parse_data_settings(reader: DatasetReader, settings: Mapping[str, Any]) -> BaseModel:
    """Return those of a model's `settings` that control how `reader` reads the data set."""
    fields = reader.settings_type.model_fields
    return parse_settings(reader.settings_type, {key: value for key, value in settings.items() if key in fields})


def open_runs(paths: list[Path]) -> list[ComparedRun]:
    """Name the runs by the shortest path suffix that distinguishes them."""
    all_parts = [Path(os.path.abspath(path)).parts for path in paths]
    depths = range(1, max(map(len, all_parts)) + 1)
    depth = next(depth for depth in depths if len({parts[-depth:] for parts in all_parts}) == len(set(all_parts)))
    names = [Path(*parts[-depth:]).as_posix() for parts in all_parts]
    return [
        open_run(f"{name} ({index + 1})" if names.count(name) > 1 else name, path)
        for index, (name, path) in enumerate(zip(names, paths))
    ]


def find_shared_folds(runs: Sequence[ComparedRun]) -> list[str]:
    """Return the folds that all runs have finished. Raise `InputError` if the runs cannot be paired."""
    first = runs[0]
    for run in runs:
        if run.task is not first.task:
            cause = f"is a run of {run.task.name}, and {first.path} one of {first.task.name}"
            raise InputError(run.path, cause, "compare runs of one task; unet-components makes a U-Net detect")
        if not run.paths_by_fold:
            remedy = "continue it with `nnattn train`; --folds all holds no case out"
            raise InputError(run.path, "has no finished fold with held-out cases", remedy)
    expected_by_fold: dict[str, tuple[ComparedRun, list[str]]] = {}
    for run in runs:
        # Other data settings change the digest, so `read_shared_dataset` checks those runs.
        if run.data_settings == first.data_settings and run.data_digest != first.data_digest:
            raise InputError(run.path, f"was trained on other data than {first.path}", SAME_DATA_REMEDY)
        for fold, cases in run.validation_cases.items():
            other, expected = expected_by_fold.setdefault(fold, (run, cases))
            if cases != expected:
                names = format_truncated_list(sorted({*cases} ^ {*expected}))
                cause = f"has different splits than {other.path}: in fold {fold}, only one holds out {names}"
                raise InputError(run.path, cause, "train both on one splits_final.json; `nnattn train` takes --splits")
    if not (folds := [fold for fold in first.paths_by_fold if all(fold in run.paths_by_fold for run in runs)]):
        listing = "; ".join(f"{run.name} has {', '.join(run.paths_by_fold)}" for run in runs)
        raise InputError("The runs", f"have no finished fold in common ({listing})", "train the same --folds of each")
    return folds


def list_training_splits(runs: Sequence[ComparedRun], folds: list[str], cases: Collection[str]) -> list[Split]:
    """Return the splits of `folds` in all runs. One that records none is taken to train on all other `cases`."""
    return [
        run.splits[int(fold)] if run.splits else {"train": sorted({*cases} - {*held_out}), "val": list(held_out)}
        for run in runs
        for fold, held_out in run.paths_by_fold.items()
        if fold in folds
    ]


def locate_dataset(runs: Sequence[ComparedRun]) -> Path:
    paths = [Path(str(source["dataset"])) for run in runs if "dataset" in (source := run.source)]
    if existing_path := next(filter(Path.exists, paths), None):
        return existing_path
    cause = f"was trained on {paths[0]}, which is no longer there" if paths else "does not record its data set's path"
    raise InputError(runs[0].path, cause, "pass the data set with --dataset")


def read_shared_dataset(
    runs: Sequence[ComparedRun], path: Path, cache: Path, user_settings: Mapping[str, Any]
) -> PartitionedDataset[Any]:
    """Read the data set, and verify that every run was trained on it.

    Cases that any run or the `patient_pattern` of `user_settings` assigns to one patient are merged. Its other keys
    say how to read the data set, if no run records that.
    """
    reader, compute_label_digest = runs[0].task.reader, runs[0].task.get_comparator().compute_label_digest
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patient data
    recorded_settings = next((run.data_settings for run in runs if run.data_settings), None)
    given_settings = {key: value for key, value in user_settings.items() if key != "patient_pattern"}
    keys = dict.fromkeys(["patient_pattern", *(() if recorded_settings else reader.settings_type.model_fields)])
    if unknown := [key for key in given_settings if key not in keys]:
        raise InputError(f"--set {unknown[0]}", "is not a setting for these runs", f"choose from {', '.join(keys)}")
    default_settings = recorded_settings or parse_data_settings(reader, given_settings)
    patient_pattern = parse_settings(PatientSettings, user_settings).patient_pattern
    datasets: dict[str, PartitionedDataset[Any]] = {}
    for run in runs:
        settings = run.data_settings or default_settings
        if (key := settings.model_dump_json()) not in datasets:
            datasets[key] = reader.read_dataset(path, settings, None, cache, use_folds=False)
        metadata, first = datasets[key].metadata, next(iter(datasets.values()))
        if run.data_digest not in (None, metadata.digest):
            cause = f"does not hold the scans and labels that {run.path} was trained on"
            raise InputError(path, cause, "pass the unmodified data set with --dataset")
        if metadata is not first.metadata and compute_label_digest(metadata) != compute_label_digest(first.metadata):
            raise InputError(run.path, f"learned other labels than {runs[0].path}", SAME_DATA_REMEDY)
        run.validate_dataset(metadata)
    evidence = [item for dataset in datasets.values() for item in dataset.get_patient_evidence().evidence]
    for run in runs:
        stored_patients = run.source.get("patients", {})
        evidence.append(Evidence(f"the run {run.name}", stored_patients, is_stated=False, has_portable_ids=False))
    cases, ambiguities = list(first.patients), first.get_patient_evidence().ambiguities
    if patient_pattern is not None:
        evidence, ambiguities = [*evidence, match_patient_pattern(cases, patient_pattern, require_all=True)], []
    patients = Patients(cases, evidence, ambiguities).resolve_ambiguities(
        next((run.splits for run in runs if run.splits), [])
    )
    return replace(first, patients=patients.get_patient_by_case(), patient_evidence=patients)
