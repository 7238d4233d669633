"""Reading a training's data set and choosing its folds: all that is validated before planning."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from nnattn.engine.config import TrainingConfig
from nnattn.engine.leakage import LeakageGuard, describe_duplicates
from nnattn.engine.task import TaskTrainer
from nnattn.report.progress import lock_report
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.data.patients import find_leaked_patients
from nnattn_core.data.source_table import update_source_table
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json, remove_partials, validate_output_path, write_json
from nnattn_core.io.split_files import Split
from nnattn_core.outputs.directory import find_enclosing_run, open_run_results, require_outside_runs
from nnattn_core.progress import print_status
from nnattn_core.runs import Run
from nnattn_core.training import ranks


@dataclass(frozen=True)
class TrainingContext:
    """`splits_by_fold` holds only the folds to train."""

    config: TrainingConfig
    device: torch.device
    trainer: TaskTrainer
    run: Run
    dataset: PartitionedDataset[Any]
    splits_by_fold: dict[str, Split]
    guard: LeakageGuard

    def adopt_run(self) -> None:
        """Check that the run began with this request and data, and write source.json. The run must be locked."""
        self.run.require_same_request(self.config.stored_request, self.dataset.metadata.digest)
        self.run.store_splits(self.dataset.splits)
        source: dict[str, Any] = {"dataset": str(self.config.dataset.resolve()), "patients": self.dataset.patients}
        if not _has_legacy_folds(self.run):
            source["patient_sources"] = self.dataset.get_patient_evidence().describe_sources()
        with lock_report(self.run):
            output = open_run_results(self.run.path)
        with output.guard_writes():
            write_json(self.run.path / "source.json", source)
        update_source_table(output, self.dataset.scans)

    def adopt_existing_run(self) -> bool:
        """Lock and adopt the run if it exists, and return whether it does."""
        if exists := self.run.exists:
            with self.run.lock():
                self.adopt_run()
        return exists


def build_training_context(config: TrainingConfig, device: torch.device) -> TrainingContext:
    """Validate the options, the data set and the folds. Only the cache is written."""
    trainer, run = config.task.get_trainer_type()(config, device), Run(config.out)
    prepare_directories(config, run)
    dataset = _read_dataset(config, run)
    digests_by_case = config.task.reader.compute_case_digests(dataset.metadata)
    guard = LeakageGuard(dataset.get_patient_evidence(), digests_by_case, config.new_patients)

    splits = {str(index): split for index, split in enumerate(dataset.splits)}
    names = config.folds or trainer.choose_default_folds(dataset)
    names = names or (trainer.source.list_safe_folds(dataset, guard) if trainer.source else list(splits))
    splits["all"] = {"train": list(dataset.patients), "val": []}
    if unknown := [name for name in names if name not in splits]:
        raise InputError(f"--folds {unknown[0]}", "is not among the splits", f"choose from {', '.join(splits)}")
    splits_by_fold = {name: splits[name] for name in names}
    trainer.validate_dataset(dataset.metadata)
    if trainer.source:
        trainer.source.check_leakage(dataset, guard, splits_by_fold)
    return TrainingContext(config, device, trainer, run, dataset, splits_by_fold, guard)


def prepare_directories(config: TrainingConfig, run: Run) -> None:
    run.require_unused_or_run()
    if find_enclosing_run(run.path) != run.path.resolve():
        require_outside_runs(run.path)
    if config.dataset.is_dir():
        validate_output_path(run.path, config.dataset)
        validate_output_path(config.cache_directory, config.dataset)
    config.cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' scans
    remove_partials(config.cache_directory)


def _read_dataset(config: TrainingConfig, run: Run) -> PartitionedDataset[Any]:
    use_stored_splits = _has_legacy_folds(run) and not config.splits
    use_folds = config.folds != ["all"] and not use_stored_splits
    with ranks.run_rank_zero_first():
        dataset = config.task.reader.read_dataset(
            config.dataset, config.settings, config.splits, config.cache_directory, use_folds
        )
    if use_stored_splits:
        dataset = replace(dataset, splits=run.read_splits())
        if leaked := find_leaked_patients(dataset.patients, dataset.splits):
            names = format_truncated_list(leaked)
            print_status(f"Warning: {run.path} began with {names} on both sides of a fold, so its scores are too good.")
            print_status("For valid scores, train again with another --out.")
    if sources := dataset.get_patient_evidence().describe_sources():
        print_status(f"{len(set(dataset.patients.values()))} patients, from {'; '.join(sources)}")
    for case_ids in dataset.duplicate_groups:
        print_status(describe_duplicates(case_ids))
    return dataset


def _has_legacy_folds(run: Run) -> bool:
    """nnattn 0.2.0 read fewer sources of patient ids, so the splits of its runs may not be reproducible."""
    path = run.path / "source.json"
    return path.exists() and "patient_sources" not in read_json(path) and bool(run.read_splits())
