"""The folds that nnU-Net and nnDetection trained. Their directories are only read."""

import os
from collections.abc import Collection
from pathlib import Path

from nnattn.tasks.hosts.fold import HostFold
from nnattn.tasks.hosts.nndetection import NndetectionFold
from nnattn.tasks.hosts.nnunet import NnunetFold
from nnattn_core.progress import print_status

FOLD_TYPES = (NnunetFold, NndetectionFold)


def open_host_fold(path: Path) -> HostFold | None:
    """Return the fold whose directory, or whose directory of held-out predictions, is `path`."""
    for location in (Path(os.path.abspath(path)), path.resolve()):
        for fold_type in FOLD_TYPES:
            directory = location.parent if location.name == fold_type.predictions_name else location
            if (fold := fold_type(directory)).exists:
                return fold
    return None


def select_fold_cases(predictions: Path, cases: Collection[str], dataset_root: Path) -> list[str]:
    """Return those of a reference's `cases` that must be predicted: all, unless `predictions` are one host fold's."""
    fold = open_host_fold(predictions)
    if fold is None or not predictions.samefile(fold.predictions):
        return list(cases)
    if not fold.name.isdecimal():
        print_status(f"{fold.path} has no held-out cases, so these are the scores of its training cases.")
        return list(cases)
    fold.require_held_out_predictions()
    if set(cases) <= fold.paths.keys():
        return list(cases)
    held_out = fold.held_out_cases or fold.infer_held_out_cases(cases, dataset_root)
    if not (selected := [case for case in cases if case in held_out]):
        return list(cases)
    print_status(f"Scoring the {len(selected)} of {len(cases)} cases that {fold.tool} held out in fold {fold.name}.")
    return selected
