"""The model of --init, and its leakage check: each fold's training manifest against the new validation cases."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.data.patient_evidence import normalize_patient_id
from nnattn_core.data.patient_names import read_name_evidence
from nnattn_core.data.patients import Patients
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import compute_digest, read_json, write_json
from nnattn_core.io.split_files import Split
from nnattn_core.runs import Fold, Run

MANIFEST_NAME = "trained_on.json"


def hash_identifiers(identifiers: Iterable[str]) -> frozenset[str]:
    """Hashes keep DICOM's PatientID out of the run directory."""
    return frozenset(compute_digest(normalize_patient_id(identifier)) for identifier in identifiers)


@dataclass(frozen=True)
class TrainingManifest:
    """`scans` holds content digests, and `identifiers` hashes of the ids of the cases and of their patients.

    `is_complete` is false if the fold started from a model whose training cases are unknown.
    """

    scans: frozenset[str] = frozenset()
    identifiers: frozenset[str] = frozenset()
    is_complete: bool = True

    def __or__(self, other: "TrainingManifest") -> "TrainingManifest":
        is_complete = self.is_complete and other.is_complete
        return TrainingManifest(self.scans | other.scans, self.identifiers | other.identifiers, is_complete)

    def write(self, fold_directory: Path) -> None:
        content = {
            "scans": sorted(self.scans),
            "identifiers": sorted(self.identifiers),
            "is_complete": self.is_complete,
        }
        write_json(fold_directory / MANIFEST_NAME, content)


def build_manifest(
    case_ids: Iterable[str], patients: Patients, digests_by_case: Mapping[str, Collection[str]]
) -> TrainingManifest:
    cases = list(case_ids)
    scans = frozenset(value for case in cases for value in digests_by_case.get(case, ()))
    return TrainingManifest(scans, hash_identifiers(key for case in cases for key in patients.get_identifiers(case)))


def read_manifest(fold_directory: Path) -> TrainingManifest | None:
    """Return what a fold of a run was trained on, or None if the run does not record it.

    A manifest of nnattn 0.2.0 has no `identifiers`. The run's splits and its source.json then supply them.
    """
    path = fold_directory / MANIFEST_NAME
    content = read_json(path) if path.exists() else None
    stored = {"scans": content} if isinstance(content, list) else content or {}
    scans = frozenset(stored.get("scans", ()))
    if "identifiers" in stored:
        return TrainingManifest(scans, frozenset(stored["identifiers"]), bool(stored.get("is_complete", True)))
    names = [*stored.get("patients", ()), *_read_training_names(fold_directory)]
    return TrainingManifest(scans, hash_identifiers(names)) if scans or names else None


def _read_training_names(fold_directory: Path) -> list[str]:
    source_path, splits_path = (fold_directory.with_name(name) for name in ("source.json", "splits_final.json"))
    patient_by_case = read_json(source_path).get("patients", {}) if source_path.exists() else {}
    splits, fold = read_json(splits_path) if splits_path.exists() else [], fold_directory.name.removeprefix("fold_")
    if fold == "all":
        cases = [*patient_by_case, *(case for split in splits for subset in split.values() for case in subset)]
    else:
        cases = splits[int(fold)]["train"] if int(fold) < len(splits) else []
    return [*list_name_identifiers(cases), *(patient_by_case[case] for case in cases if case in patient_by_case)]


def list_name_identifiers(case_ids: list[str]) -> list[str]:
    """Return the ids of cases that are known by name alone, and the patients that those names show."""
    evidence = read_name_evidence({case: case for case in case_ids}, ())
    return [*case_ids, *(name for source in evidence for name in source.ids.values())]


def describe_duplicates(case_ids: list[str]) -> str:
    return f"Warning: the same scan is stored as {format_truncated_list(case_ids)}. No fold separates the copies."


@dataclass(frozen=True)
class LeakageGuard:
    """Compares manifests with a data set. With `new_patients`, equal ids mean nothing, and only content counts."""

    patients: Patients
    digests_by_case: Mapping[str, Collection[str]]
    new_patients: bool = False

    def find_leaked_cases(self, manifest: TrainingManifest, held_out: Iterable[str], by_id: bool = True) -> list[str]:
        """Return the `held_out` cases whose patient has a scan, or with `by_id` an id, in `manifest`."""
        patient_by_case = self.patients.get_patient_by_case()

        def is_known(case: str) -> bool:
            if manifest.scans.intersection(self.digests_by_case.get(case, ())):
                return True
            identifiers = self.patients.get_identifiers(case) if by_id and not self.new_patients else ()
            return not manifest.identifiers.isdisjoint(hash_identifiers(identifiers))

        seen_patients = {patient for case, patient in patient_by_case.items() if is_known(case)}
        return sorted(case for case in held_out if patient_by_case[case] in seen_patients)

    def require_unseen(self, source: Path, fold: str, manifest: TrainingManifest | None, held_out: list[str]) -> None:
        """Raise `InputError` unless the model in `source` saw no patient of the cases that `fold` holds out."""
        remedy = "give its folds with --splits and --folds, or train with --folds all"
        known = manifest or TrainingManifest(is_complete=False)
        if leaked := self.find_leaked_cases(known, held_out, by_id=False):
            raise InputError(
                source, f"was trained on {format_truncated_list(leaked)}, which fold {fold} now holds out", remedy
            )
        if leaked := self.find_leaked_cases(known, held_out):
            names = format_truncated_list(leaked)
            cause = f"was trained on {names} or their patients, by their ids, and fold {fold} now holds them out"
            raise InputError(source, cause, f"{remedy}. If equal ids name other patients here, add --new-patients")
        if held_out and not known.is_complete and not self.new_patients:
            cause = f"does not show whether it was trained on the patients that fold {fold} holds out"
            remedy = "if they are all new to it, add --new-patients; otherwise train with --folds all"
            if manifest is None:
                remedy += ", or copy the splits_final.json of its training into it"
            raise InputError(source, cause, remedy)


@dataclass(frozen=True)
class PretrainedSource:
    """The model of --init. `folds` are its finished folds. `run` is None if another tool trained it."""

    path: Path
    folds: list[str]
    run: Run | None

    @staticmethod
    def from_run(run: Run) -> "PretrainedSource":
        return PretrainedSource(run.path, [fold.name for fold in run.list_trained_folds()], run)

    def match_fold(self, name: str) -> str:
        return name if name in self.folds else self.folds[0]

    def open_fold(self, name: str) -> Fold:
        return Run(self.path).get_fold(self.match_fold(name))

    def infer_manifest(self, fold: str, metadata: Any) -> TrainingManifest | None:
        """The fallback of `find_manifest`, for subclasses that have other evidence than a run's."""
        return None

    def find_manifest(
        self, dataset: PartitionedDataset[Any], guard: LeakageGuard, name: str
    ) -> TrainingManifest | None:
        """Return the training cases of the weights that initialise fold `name`, or None if they are unknown."""
        source_fold = self.match_fold(name)
        if self.run and (manifest := read_manifest(self.run.get_fold(source_fold).path)):
            return manifest
        if self.run and self.run.read()["data_digest"] == dataset.metadata.digest:
            return build_manifest(dataset.patients, guard.patients, guard.digests_by_case)
        return self.infer_manifest(source_fold, dataset.metadata)

    def list_safe_folds(self, dataset: PartitionedDataset[Any], guard: LeakageGuard) -> list[str]:
        """Return all folds of `dataset` if none of them leaks, and otherwise the source's folds."""
        for index, split in enumerate(dataset.splits):
            manifest = self.find_manifest(dataset, guard, str(index))
            if manifest and guard.find_leaked_cases(manifest, split["val"]):
                return [name for name in self.folds if name != "all"] or self.folds
        return list(map(str, range(len(dataset.splits))))

    def check_leakage(
        self, dataset: PartitionedDataset[Any], guard: LeakageGuard, splits_by_fold: Mapping[str, Split]
    ) -> None:
        for name, split in splits_by_fold.items():
            manifest = self.find_manifest(dataset, guard, name)
            if manifest and name not in self.folds and guard.find_leaked_cases(manifest, split["val"], by_id=False):
                cause = f"has no fold {name} to start from, and was trained on cases that fold {name} holds out"
                raise InputError(self.path, cause, f"choose --folds {','.join(self.folds)}")
            guard.require_unseen(self.path, name, manifest, split["val"])
