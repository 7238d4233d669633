"""An nnU-Net model directory as the source of --init, and the evidence of what it was trained on."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnattn.engine.leakage import (
    MANIFEST_NAME,
    PretrainedSource,
    TrainingManifest,
    hash_identifiers,
    list_name_identifiers,
    read_manifest,
)
from nnattn.onnx.directory import Export
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nnattn_core.io.split_files import read_unchecked_splits
from nnattn_core.runs import Run, build_unknown_model_error
from nnunet_ag.pipeline.model_directory import ModelDirectory


def open_model_directory(path: Path) -> ModelDirectory:
    """Return the model directory in a U-Net's run, or `path` itself."""
    if Run(path).exists:
        name = Run(path).read().get("model_folder")
        if not isinstance(name, str):
            raise InputError(path, "is not the run of a U-Net", "give a run of attention-unet or unet")
        return ModelDirectory(path / Path(name).name)
    if Export(path).exists:
        raise InputError(path, "is an export, which can only predict", "give the run that it was exported from")
    if not ModelDirectory(path).exists:
        raise build_unknown_model_error(path)
    return ModelDirectory(path)


@dataclass(frozen=True)
class NnunetSource(PretrainedSource):
    @staticmethod
    def from_directory(directory: ModelDirectory) -> "NnunetSource":
        directory.list_ensemble_folds()  # raises if no fold is finished
        run = Run(directory.path.parent)
        is_in_run = run.exists and directory.path.name.startswith("nnunet_")
        return NnunetSource(directory.path, directory.list_finished_folds(), run if is_in_run else None)

    def infer_manifest(self, fold: str, metadata: DatasetMetadata) -> TrainingManifest | None:
        """Return the cases that `fold` may have been trained on, or None if the directory does not show them.

        The splits of the new data set are no evidence of them.
        """
        if (self.path / f"fold_{fold}" / MANIFEST_NAME).exists():
            return read_manifest(self.path / f"fold_{fold}")
        dataset, case_ids = read_json(self.path / "dataset.json"), {case.id for case in metadata.cases}
        training_count = dataset.get("numTraining")
        splits = read_unchecked_splits(path) if (path := self.path / "splits_final.json").exists() else []
        if splits and (fold == "all" or int(fold) < len(splits)):
            known = {case for split in splits for subset in split.values() for case in subset}
            trained, is_complete = known if fold == "all" else set(splits[int(fold)]["train"]), True
        else:
            validated = _list_validated_cases(self.path, dataset.get("file_ending", ".nii.gz"))
            known = {case for cases in validated.values() for case in cases}
            # The fold `all` is validated on its training cases.
            held_out = set() if fold == "all" else validated.get(fold, set())
            is_complete = bool(known) and len(known) == training_count
            trained = known - held_out
            if not is_complete and held_out & case_ids:  # the same data set, whose other cases may all have been used
                trained |= case_ids - held_out

        manifest = TrainingManifest(identifiers=hash_identifiers(list_name_identifiers(sorted(trained))))
        has_same_count = training_count == len(case_ids)
        if trained & case_ids or (is_complete and known & case_ids):
            is_settled = is_complete or trained >= case_ids - known
            return manifest if is_settled else None
        if known and not is_complete and _get_name_shapes(known) & _get_name_shapes(case_ids):
            return None  # these may be the cases that its validation directories do not list
        if known and not has_same_count:
            return manifest
        # Equal numbers of cases and equal classes suggest a copy that was resampled or renamed.
        labels = {str(name) for name in dataset.get("labels", ())}
        is_same_task = has_same_count and labels.issuperset(metadata.dataset.rule.classes.values())
        return manifest if not is_same_task and _has_other_spacings(self.path, metadata) else None


def _list_validated_cases(directory: Path, file_ending: str) -> dict[str, set[str]]:
    return {
        path.parent.name.removeprefix("fold_"): {
            file.name.removesuffix(file_ending) for file in path.glob(f"[!.]*{file_ending}")
        }
        for path in directory.glob("fold_*/validation")
    }


def _get_name_shapes(case_ids: set[str]) -> set[str]:
    return {re.sub(r"\d+", "0", case.casefold()) for case in case_ids}


def _has_other_spacings(directory: Path, metadata: DatasetMetadata) -> bool:
    """Return whether no scan has a spacing of the model's fingerprint. Shapes are ignored, as cropping alters them."""
    path = directory / "dataset_fingerprint.json"
    try:
        spacings = np.sort(np.array((read_json(path) if path.exists() else {})["spacings"], float), 1)
        return not any(np.isclose(spacings, np.sort(case.grid.spacing), 1e-3).all(1).any() for case in metadata.cases)
    except (KeyError, TypeError, ValueError):  # fmt: skip
        return False
