"""Cross-validation folds that keep a patient's scans together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.io.split_files import Split, read_splits
from nnattn_core.progress import print_status

FOLD_COUNT = 5
NNUNET_SPLIT_SEED = 12345
SPLIT_FILES = ("splits_final.json", "preprocessed/splits_final.pkl", "splits_final.pkl")


def find_split_file(root: Path, override: Path | None) -> Path | None:
    files = [override] if override else [root / name for name in SPLIT_FILES if (root / name).exists()]
    if len(files) > 1:
        print_status(f"Using the folds in {files[0]}. For those in {files[1]}, name it with --splits.")
    return next(iter(files), None)


def choose_splits(root: Path, patients: dict[str, str], path: Path | None, unpaired: Sequence[str] = ()) -> list[Split]:
    """Read the splits in `path`, which may list `unpaired` cases, or else split the patients as nnU-Net does."""
    if path:
        return read_splits(path, {case: case for case in unpaired} | patients)
    names = sorted(set(patients.values()))
    if len(names) < FOLD_COUNT:
        cause = f"has {len(names)} case(s) or patient(s), too few for {FOLD_COUNT} folds"
        raise InputError(root, cause, "add cases, give your own --splits, or train with --folds all")
    # nnU-Net's function for this imports scikit-learn, which takes longer than checking a small data set.
    order = np.random.RandomState(NNUNET_SPLIT_SEED).permutation(len(names))
    held_out = [{names[index] for index in indices} for indices in np.array_split(order, FOLD_COUNT)]
    return [
        {"train": [c for c in patients if patients[c] not in val], "val": [c for c in patients if patients[c] in val]}
        for val in held_out
    ]
