"""The splits of a 2D data set: its predefined partitions or fold numbers, or else stratified folds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnattn_classify.data.examples import CaseNameIndex, Example
from nnattn_core.data.names import group_by, normalize_name
from nnattn_core.data.patients import find_leaked_patients
from nnattn_core.data.splits import FOLD_COUNT
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_text
from nnattn_core.io.split_files import Split
from nnattn_core.io.unused import list_entries, report_unused

TRAIN, VALIDATION, TEST = "train", "val", "test"
PARTITION_NAMES = {
    TRAIN: r"train(ing)?(_?val)?",
    VALIDATION: r"val(id|idate|idation)?|dev",
    TEST: r"test(ing)?|hold_?out|held_?out",
}


def parse_partition(name: str) -> str:
    """Return `train`, `val` or `test` for names such as `Training`, `val_set` and `test_list`; else an empty string."""
    key = re.sub(r"(_?(set|data|list|images?|split))+$", "", normalize_name(name))
    return next((partition for partition, pattern in PARTITION_NAMES.items() if re.fullmatch(pattern, key)), "")


def find_partition_lists(root: Path) -> list[Path]:
    """Find files such as ChestX-ray14's `test_list.txt`, with one image name per line."""
    return [path for path in list_entries(root) if path.suffix.lower() == ".txt" and parse_partition(path.stem)]


def assign_partitions(root: Path, cases: list[Example]) -> list[Example]:
    """Combine the table's column, the directories and the list files. A single partition counts as none."""
    partitions = {case.id: {case.partition} - {""} for case in cases}
    for case in cases:
        is_inside = case.image is not None and case.image.is_relative_to(root)
        path = case.image.relative_to(root).as_posix() if case.image and is_inside else case.id
        # The innermost directory applies. A column overrides the directories, which often only reflect packaging.
        if not case.partition and (names := list(filter(None, map(parse_partition, re.split(r"[/\\]", path)[:-1])))):
            partitions[case.id].add(names[-1])
    lists = find_partition_lists(root)
    index = CaseNameIndex(root, partitions if lists else ())
    for list_path in lists:
        lines = [line.strip() for line in read_text(list_path).splitlines() if line.strip()]
        listed = [index.find_case(line) or index.find_case(re.split(r"[\s,]", line)[0]) for line in lines]
        report_unused(list_path, "line(s)", [line for line, case in zip(lines, listed) if not case], "no such image")
        for case_id in filter(None, listed):
            partitions[case_id].add(parse_partition(list_path.stem))
    if lists and not any(TRAIN in names for names in partitions.values()):
        partitions = {case_id: names or {TRAIN} for case_id, names in partitions.items()}
    # `train_val_list.txt` and `val_list.txt` may both name an image.
    partitions = {key: {VALIDATION} if names == {TRAIN, VALIDATION} else names for key, names in partitions.items()}
    if len(set().union(*partitions.values())) < 2:
        return [replace(case, partition="") for case in cases]
    if ambiguous_ids := [case_id for case_id, names in partitions.items() if len(names) != 1]:
        cause = f"is divided into partitions, but gives none or several for {format_truncated_list(ambiguous_ids)}"
        raise InputError(root, cause, "assign each image to one of train, val and test")
    return [replace(case, partition=next(iter(partitions[case.id]))) for case in cases]


def build_partition_splits(root: Path, cases: list[Example]) -> list[Split]:
    """Return one split that holds out `val` (`test` if there is no `val`), or a split for each fold number."""
    groups = group_by(cases, lambda case: case.partition)
    ids = {name: [case.id for case in group] for name, group in groups.items()}
    if fold_names := sorted(filter(str.isdecimal, ids), key=int):
        pool = [case for case in cases if case.partition in (*fold_names, TRAIN)]
        splits = [{"train": [c.id for c in pool if c.partition != name], "val": ids[name]} for name in fold_names]
    else:
        splits = [{"train": ids.get(TRAIN, []), "val": ids.get(VALIDATION) or ids.get(TEST, [])}]
    if not all(split["train"] for split in splits):
        cause = f"has the partitions {format_truncated_list(sorted(ids))}, and none to train on"
        raise InputError(root, cause, "add a train partition")
    used = {case for subset in splits[0].values() for case in subset}
    unused = [case.id for case in cases if case.id not in used]
    report_unused(root, "test case(s)", unused, "neither trained on nor scored; use predict and evaluate")
    return splits


def validate_partitions(root: Path, cases: list[Example], patient_by_case: Mapping[str, str]) -> None:
    """Reject a patient, or a duplicate image, that is in both a training and a held-out partition."""
    for name in sorted({case.partition for case in cases} - {TRAIN}):
        inside = [case.id for case in cases if case.partition == name]
        outside = [case.id for case in cases if case.partition not in (name, VALIDATION, TEST)]
        if leaked := find_leaked_patients(patient_by_case, [{"train": outside, "val": inside}]):
            examples = " and ".join(
                next(c for c in ids if patient_by_case[c] == leaked[0]) for ids in (outside, inside)
            )
            cause = f"has {format_truncated_list(leaked)} on both sides of the partition '{name}', as in {examples}"
            raise InputError(root, cause, "put each patient in one partition, or give your own --splits")


def assign_folds(targets: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """Return each case's fold, given `targets` (cases, classes).

    Patients are assigned greedily, rarest label first, to the fold with the fewest cases of that label.
    """
    names, patient_indices = np.unique(patients, return_inverse=True)
    counts = np.zeros((len(names), targets.shape[1] + 1))
    np.add.at(counts, patient_indices, np.c_[targets, np.ones(len(targets))])  # the last column balances the fold sizes
    totals = counts.sum(0).clip(min=1)
    rarest = np.where(counts > 0, totals, np.inf).argmin(1)
    tie_breakers = np.random.RandomState(0).permutation(len(names))  # its stream is stable across NumPy versions
    fold_counts, folds = np.zeros((FOLD_COUNT, len(totals))), np.zeros(len(names), int)
    for patient in np.lexsort((tie_breakers, -counts[:, -1], totals[rarest])):
        load = (fold_counts / totals) @ (counts[patient] / totals)
        folds[patient] = np.lexsort((load, fold_counts[:, rarest[patient]]))[0]
        fold_counts[folds[patient]] += counts[patient]
    return folds[patient_indices]
