"""Partitioning a 2D data set into patients and folds, with all errors reported in one pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_classify.data import openi
from nnattn_classify.data.classes import find_positive_class, sort_classes
from nnattn_classify.data.examples import CaseNameIndex, Collection, CollectionSettings, encode_targets
from nnattn_classify.data.layouts import CLASS_DIRECTORY_LAYOUT, read_collection
from nnattn_classify.data.metadata import ImageMetadata, read_metadata
from nnattn_classify.data.ranges import ImageRanges
from nnattn_classify.data.splits import assign_folds, build_partition_splits, find_partition_lists, validate_partitions
from nnattn_classify.data.text import require_report
from nnattn_core.data.names import normalize_name
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.data.patient_evidence import Evidence
from nnattn_core.data.patients import Patients, check_duplicate_leakage, find_duplicates, infer_patients
from nnattn_core.data.splits import FOLD_COUNT, find_split_file
from nnattn_core.errors import Problems, format_truncated_list
from nnattn_core.files import compute_digest
from nnattn_core.io.split_files import Split, read_splits
from nnattn_core.io.unused import report_unused, report_unused_files
from nnattn_core.progress import print_status

OPENI_MIN_CASES = 20  # its MeSH terms have a long tail


@dataclass(frozen=True)
class CollectionMetadata:
    """`image_metadata` is empty if no image is used. With `has_positive`, the last class is the positive one."""

    dataset: Collection
    classes: list[str]
    image_metadata: list[ImageMetadata]
    has_positive: bool = True

    @property
    def targets(self) -> np.ndarray:
        return encode_targets([case.labels for case in self.dataset.cases], self.classes)

    @property
    def digest(self) -> str:
        rows = [(case.id, case.labels, case.report) for case in self.dataset.cases]
        return compute_digest(rows, [item.content for item in self.image_metadata])

    @property
    def record(self) -> dict[str, Any]:
        ranges = ImageRanges.from_images(self.image_metadata).model_dump() if self.image_metadata else None
        return {"data_digest": self.digest} | ({"image_ranges": ranges} if ranges else {})

    def compute_case_digests(self, index: int) -> set[str]:
        """Identify a case by its pixels, unless they are constant, and by its id together with its report."""
        case, metadata = self.dataset.cases[index], self.image_metadata[index : index + 1]
        pixel_digests = {value for item in metadata if item.fingerprint for value in (item.content, item.fingerprint)}
        return pixel_digests | ({compute_digest(case.id, case.report)} if case.report else set())

    def get_indices(self, ids: list[str]) -> list[int]:
        index_by_case_id = {case.id: index for index, case in enumerate(self.dataset.cases)}
        return [index_by_case_id[case] for case in ids]


def partition_collection(
    path: Path, settings: CollectionSettings, splits: Path | None, cache: Path | None, use_folds: bool = True
) -> PartitionedDataset[CollectionMetadata]:
    problems, images = Problems(), settings.mode != "report"
    collection = read_collection(path, problems, images)
    dataset = _drop_rare_labels(collection, settings.min_cases)
    cases, has_case_errors = dataset.cases, bool(problems.items)
    _check_mode(dataset, settings.mode, problems)
    paths = [case.image for case in cases if case.image]
    image_metadata = read_metadata(paths, cache, problems) if images and paths else []
    classes = sort_classes(sorted(dataset.count_labels(), key=normalize_name), settings.positive)
    has_positive = find_positive_class(classes, settings.positive) is not None
    metadata = CollectionMetadata(dataset, classes, image_metadata, has_positive)
    if len(classes) < 2 and not has_case_errors:
        problems.add(path, f"has only the class {format_truncated_list(classes)}", "give images of two classes or more")
    if settings.positive and (len(classes) > 2 or dataset.multi_label):
        report_unused("--set", "setting", ["positive"], "it chooses between two exclusive classes")
    source = find_split_file(dataset.root, splits if use_folds else None)
    if has_case_errors:  # patient inference would report the rejected rows a second time
        problems.raise_any()
    with problems.collect_errors():
        evidence, duplicate_groups = _find_patients(dataset, image_metadata, settings.patient_pattern)
        _report_unused_files(path, collection, [*evidence.get_table_paths(), *filter(None, [source])])
        evidence, folds = _choose_folds(path, metadata, evidence, source) if use_folds else (evidence, [])
        check_duplicate_leakage(source, folds, duplicate_groups, problems)
    problems.raise_any()
    return PartitionedDataset(
        metadata, evidence.get_patient_by_case(), folds, source if use_folds else None, duplicate_groups, evidence
    )


def _choose_folds(
    path: Path, metadata: CollectionMetadata, evidence: Patients, source: Path | None
) -> tuple[Patients, list[Split]]:
    """Use the splits file `source`, else the data set's predefined partitions, else stratified folds."""
    root, cases = metadata.dataset.root, metadata.dataset.cases
    partitions = sorted({case.partition for case in cases} - {""})
    if source:
        report_unused(root, "partition(s)", partitions, f"{source} gives the folds")
        patient_by_case = evidence.get_patient_by_case(join_duplicates=False)
        folds = read_splits(source, patient_by_case, CaseNameIndex(path, patient_by_case).find_case)
    elif partitions:
        validate_partitions(root, cases, evidence.get_patient_by_case())
        folds = build_partition_splits(root, cases)
    else:
        evidence = evidence.resolve_ambiguities()
        return evidence, _build_stratified_splits(path, metadata, evidence.get_patient_by_case())
    return evidence.resolve_ambiguities(folds), folds


def _report_unused_files(path: Path, dataset: Collection, used_paths: list[Path]) -> None:
    """A table without images may be in a directory that is not part of the data set."""
    if path.is_dir() or "images" in dataset.channels:
        used_paths += filter(None, [dataset.source, *(case.image for case in dataset.cases)])
        report_unused_files(dataset.root, [*used_paths, *find_partition_lists(dataset.root)])


def _drop_rare_labels(dataset: Collection, min_cases: int | None) -> Collection:
    min_cases = min_cases or (OPENI_MIN_CASES if dataset.layout == openi.LAYOUT else 1)
    if not (rare := {label for label, count in dataset.count_labels().items() if count < min_cases}):
        return dataset
    names = format_truncated_list(sorted(rare))
    print_status(f"Excluding {len(rare)} label(s) with fewer than {min_cases} cases (--set min_cases): {names}")
    cases = [replace(case, labels=tuple(name for name in case.labels if name not in rare)) for case in dataset.cases]
    return replace(dataset, cases=[case for case in cases if case.labels or dataset.multi_label])


def _check_mode(dataset: Collection, mode: str | None, problems: Problems) -> None:
    for kind, is_required in (("images", mode not in (None, "report")), ("reports", mode not in (None, "image"))):
        if is_required and kind not in dataset.channels:
            remedy = "add them (Open-i's images extracted, next to its reports), or choose another mode"
            problems.add(dataset.root, f"has no {kind}, which the mode {mode} needs", remedy)
        elif is_required and kind == "reports":
            require_reports(dataset, problems)


def require_reports(dataset: Collection, problems: Problems) -> None:
    for case in dataset.cases:
        with problems.collect_errors():
            require_report(f"{dataset.root}, {case.id}", case.report)


def _build_stratified_splits(path: Path, metadata: CollectionMetadata, patients: dict[str, str]) -> list[Split]:
    problems, targets, patient_ids = Problems(), metadata.targets, np.array(list(patients.values()))
    for name, column in zip(metadata.classes, targets.T):
        if (count := len(set(patient_ids[column]))) < FOLD_COUNT:
            remedy = "correct its spelling, add cases, exclude it with --set min_cases=N, or give your own --splits"
            cause = f"has the class '{name}' in only {count} patient(s), too few for {FOLD_COUNT} folds"
            problems.add(path, cause, remedy)
    problems.raise_any()
    ids, folds = np.array(list(patients)), assign_folds(targets, patient_ids.tolist())
    return [{"train": ids[folds != n].tolist(), "val": ids[folds == n].tolist()} for n in range(FOLD_COUNT)]


def collect_layout_evidence(dataset: Collection) -> list[Evidence]:
    if not (ids := {case.id: case.patient.casefold() for case in dataset.cases if case.patient}):
        return []
    if dataset.layout == CLASS_DIRECTORY_LAYOUT:
        return [Evidence("directories inside the classes", ids, is_stated=False)]
    return [Evidence(f"the patients in {(dataset.source or dataset.root).name}", ids)]


def _find_patients(
    dataset: Collection, metadata: Sequence[ImageMetadata], pattern: str | None
) -> tuple[Patients, list[list[str]]]:
    """Return the patient evidence, and the groups of cases that are duplicates of one image."""

    def infer_with_duplicates(duplicates: list[list[str]]) -> Patients:
        return infer_patients(
            dataset.root,
            [case.id for case in dataset.cases],
            pattern,
            tables=filter(None, [dataset.source]),
            evidence=collect_layout_evidence(dataset),
            image_paths={case.id: case.image for case in dataset.cases if case.image},
            duplicates=duplicates,
            class_names=list(dataset.count_labels()),
        )

    groups = find_duplicates(
        {case.id: item.fingerprint for case, item in zip(dataset.cases, metadata) if item.fingerprint}
    )
    patients = infer_with_duplicates(groups)
    patient_by_case = patients.get_patient_by_case(join_duplicates=False)
    case_counts = Counter(patient_by_case.values())
    # A title frame or a test pattern in many patients' series would merge those patients into one.
    duplicates: list[list[str]] = []
    for group in groups:
        counts = Counter(patient_by_case[case] for case in group)
        if sum(count < case_counts[patient] for patient, count in counts.items()) < FOLD_COUNT:
            duplicates.append(group)
        else:
            names = format_truncated_list(group)
            print_status(f"Warning: {len(counts)} patients have the same image ({names}). They are not merged.")
    return (patients, groups) if duplicates == groups else (infer_with_duplicates(duplicates), duplicates)
