"""Partitioning a data set into patients and folds, with all errors reported in one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnattn_core.data.layouts import DataSettings, read_dataset
from nnattn_core.data.metadata import DatasetMetadata, inspect_cases
from nnattn_core.data.patient_evidence import Evidence
from nnattn_core.data.patients import Patients, check_duplicate_leakage, find_duplicates, infer_patients
from nnattn_core.data.splits import choose_splits, find_split_file
from nnattn_core.errors import Problems
from nnattn_core.io.dicom.index import use_index_cache
from nnattn_core.io.sources import Scan
from nnattn_core.io.split_files import Split


@dataclass(frozen=True)
class PartitionedDataset[Metadata]:
    """A data set's metadata, patients and splits. Each of `duplicate_groups` is copies of one scan, so one patient.

    `patients` is derived from `patient_evidence`. A task without that evidence may leave it None. `scans` has the
    channels of each 3D case.
    """

    metadata: Metadata
    patients: dict[str, str]
    splits: list[Split]
    split_file: Path | None
    duplicate_groups: list[list[str]]
    patient_evidence: Patients | None = None
    scans: Mapping[str, Sequence[Scan]] = field(default_factory=dict)

    def get_patient_evidence(self) -> Patients:
        return self.patient_evidence or Patients(list(self.patients), [Evidence("the caller", self.patients)], [])


def partition_dataset(
    path: Path, settings: DataSettings, splits: Path | None, cache: Path | None, use_folds: bool = True
) -> PartitionedDataset[DatasetMetadata]:
    problems = Problems()
    with use_index_cache(cache):
        dataset = read_dataset(path, settings, problems, cache)
    is_complete = not problems.items
    metadata = inspect_cases(dataset, cache, problems)
    duplicate_groups = find_duplicates({case.id: case.content for case in metadata.cases})
    splits_path = find_split_file(dataset.root, splits) if use_folds else None
    evidence = Patients([], [], [])
    folds: list[Split] = []
    with problems.collect_errors():
        evidence = infer_patients(
            dataset.root,
            [case.id for case in dataset.cases],
            settings.patient_pattern,
            tables=[path],
            image_paths={case.id: case.images[0] for case in dataset.cases},
            duplicates=duplicate_groups,
            class_names=list(dataset.rule.classes.values()),
        )
        if splits_path:
            folds = choose_splits(dataset.root, evidence.get_patient_by_case(False), splits_path, dataset.unpaired)
        if use_folds:
            evidence = evidence.resolve_ambiguities(folds)
        if use_folds and is_complete and not splits_path:  # a missing file must not also be reported as too few cases
            folds = choose_splits(dataset.root, evidence.get_patient_by_case(), None)
    check_duplicate_leakage(splits_path, folds, duplicate_groups, problems)
    problems.raise_any()
    patients, scans = evidence.get_patient_by_case(), {case.id: case.images for case in dataset.cases}
    return PartitionedDataset(metadata, patients, folds, splits_path, duplicate_groups, evidence, scans)
