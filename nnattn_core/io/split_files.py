"""Reading splits files: nnU-Net's splits_final.json and nnDetection's splits_final.pkl."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Dict, List

from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import match_unicode_form, read_json
from nnattn_core.io.pickles import read_pickle

Split = Dict[str, List[str]]


def read_unchecked_splits(path: Path, to_case_id: Callable[[str], str] = str) -> list[Split]:
    """Validate the file's structure, but not its case IDs."""
    content = read_pickle(path) if path.suffix.lower() == ".pkl" else read_json(path)
    try:
        splits = [
            {subset: sorted({to_case_id(str(case)) for case in fold[subset]}) for subset in ("train", "val")}
            for fold in content
        ]
    except (KeyError, TypeError):
        splits = []
    if not splits:
        raise InputError(path, "is not a list of folds", 'write [{"train": ["a", "b"], "val": ["c"]}, ...]')
    return splits


def read_splits(
    path: Path, patients: dict[str, str], resolve_case_id: Callable[[str], str | None] | None = None
) -> list[Split]:
    """`patients` maps each case ID of the data set to its patient. `resolve_case_id` maps other names to case IDs."""
    splits = read_unchecked_splits(
        path, lambda name: (resolve_case_id and resolve_case_id(name)) or match_unicode_form(name, patients)
    )
    problems = Problems()
    for fold_index, split in enumerate(splits):
        where = f"{path}, fold {fold_index}"
        if unknown_ids := sorted({*split["train"], *split["val"]} - patients.keys()):
            problems.add(
                where,
                f"names {format_truncated_list(unknown_ids)}, which the data set lacks",
                "use the data set's case ids",
            )
        elif not split["train"] or not split["val"]:
            problems.add(where, "has an empty train or val list", "list cases under both train and val")
        elif leaked := sorted({patients[case] for case in split["train"]} & {patients[case] for case in split["val"]}):
            problems.add(
                where,
                f"has {format_truncated_list(leaked)} on both sides of the split",
                "list each patient in either train or val",
            )
    problems.raise_any()
    return splits
