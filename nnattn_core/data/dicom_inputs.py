"""The DICOM cases of `predict`."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from nnattn_core.data.dicom_cases import (
    ABSENT_REMEDY,
    add_damaged_files,
    find_referenced_series,
    list_scan_series,
    read_labels,
)
from nnattn_core.data.dicom_names import name_after_directories
from nnattn_core.data.names import group_by, strip_channel_suffix
from nnattn_core.data.series_selection import (
    REMEDY,
    Candidate,
    SeriesChoice,
    build_choice_error,
    choose_in_studies,
    group_studies,
    match_selector,
    report_unused_series,
)
from nnattn_core.errors import InputError, Problems
from nnattn_core.io.dicom.index import DicomTree
from nnattn_core.io.dicom.series import Series, UnresolvedStudy, derive_case_id
from nnattn_core.io.scan_files import has_channel_suffix
from nnattn_core.io.sources import Scan
from nnattn_core.io.unused import report_unused
from nnattn_core.progress import print_status

Studies = list[list[Candidate]]


def find_dicom_scans(
    tree: DicomTree,
    inputs: Sequence[Path],
    channel_count: int,
    choice: SeriesChoice,
    reserved_ids: Collection[str],
    problems: Problems,
) -> dict[str, list[Scan]]:
    """Return the channels of each case in `tree`, which indexes `inputs`. `reserved_ids` are those of other cases."""
    root = Path(os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in inputs]))
    series = list_scan_series(tree, inputs)
    tree.report_set_aside(root)
    add_damaged_files(tree, problems)
    labelled = _find_labelled_series(tree, series, root)
    studies, selectors = group_studies(series), _get_selectors(series, channel_count, choice)
    candidates = {item.series: item for study in studies for item in study}
    cases = _take_named_series(studies, inputs, channel_count, choice)
    taken = {item for channels in cases for item in channels}
    studies = [rest for study in studies if (rest := [item for item in study if item.series not in taken])]
    if channel_count > 1 and not selectors:
        cause = f"does not show which series are the model's {channel_count} channels"
        failures: Sequence[tuple[Sequence[Candidate], InputError]] = [
            (study, build_choice_error(study, cause)) for study in studies
        ]
    else:
        chosen, failures = choose_in_studies(studies, selectors, labelled)
        cases += chosen
    accounted = {*(item for channels in cases for item in channels), *(c.series for s, _ in failures for c in s)}
    report_unused_series(root, [item for item in tree.series if item not in accounted], "not chosen; see --set series")

    series_counts = Counter(item.directory for item in tree.series)
    unlabelled = [] if choice.was_trained_on_dicom else [case[0] for case in cases if labelled.isdisjoint(case)]
    sole = [item for item in unlabelled if series_counts[item.directory] == 1 and _is_in_one_directory(item)]
    names = name_after_directories({item: candidates[item] for item in sole}, inputs)
    names = {item: name for item, name in names.items() if name not in reserved_ids}
    scans: dict[str, list[Scan]] = {names.get(channels[0], channels[0].id): list(channels) for channels in cases}
    for study, error in failures:
        case_id = derive_case_id(study[0].series.study_uid, study[0].series.id)
        scans[case_id] = [UnresolvedStudy(case_id, error.problems[0], tuple(c.series.frames[0].path for c in study))]
    return scans


def _is_in_one_directory(series: Series) -> bool:
    return all(frame.path.parent == series.directory and not frame.number for frame in series.frames)


def _find_labelled_series(tree: DicomTree, series: Sequence[Series], root: Path) -> set[Series]:
    """Labels only show which series is the scan, so a faulty one fails no case."""
    label_problems = Problems()
    labels = read_labels(tree, series, label_problems, has_selectors=False)
    for label in labels:
        if not label.options:
            label_problems.add(label.structures.path, label.describe_absence(), ABSENT_REMEDY)
    for problem in label_problems.items:
        print_status(f"Warning: {problem}")
    names = [os.path.relpath(label.structures.path, root) for label in labels if label.options]
    report_unused(root, "DICOM label(s)", names, "they only show which series is the scan")
    return find_referenced_series(labels)


def _get_selectors(series: Sequence[Series], channel_count: int, choice: SeriesChoice) -> Sequence[str]:
    """Without the setting, the modalities in the model's channel names select, as far as the input has them."""
    if choice.selectors:
        if len(choice.selectors) != channel_count:
            cause = f"names {len(choice.selectors)} series, but the model has {channel_count} channel(s)"
            raise InputError("--set series", cause, REMEDY)
        return choice.selectors
    modalities = [name for name in dict.fromkeys(choice.modalities) if name]
    is_usable = len(modalities) == channel_count and {item.modality for item in series}.issuperset(modalities)
    return modalities if is_usable else []


def _take_named_series(
    studies: Studies, inputs: Sequence[Path], channel_count: int, choice: SeriesChoice
) -> list[tuple[Series, ...]]:
    """Return the cases that the paths decide: an input that is one series, or directories `ct_0000`, `ct_0001`."""
    if choice.selectors and not choice.is_inherited:
        return []
    by_directory = group_by((item.series for study in studies for item in study), lambda item: item.directory)
    sole = {directory: items[0] for directory, items in sorted(by_directory.items()) if len(items) == 1}
    if channel_count > 1:
        numbered = [directory for directory in sole if has_channel_suffix(directory.name)]
        groups = group_by(numbered, lambda directory: (directory.parent, strip_channel_suffix(directory.name)))
        suffixes = [f"{index:04d}" for index in range(channel_count)]
        complete = [group for group in groups.values() if [directory.name[-4:] for directory in group] == suffixes]
        return [tuple(sole[directory] for directory in group) for group in complete]
    input_paths = set(inputs)
    named = {item for directory, item in sole.items() if directory in input_paths}
    multi_frame = [item for items in by_directory.values() for item in items if item.frames[0].number]
    named |= {item for item in multi_frame if item.frames[0].path in input_paths}
    cases: list[tuple[Series, ...]] = []
    for study in studies:
        # The run's selector still chooses among the series of a study that a shell pattern listed.
        if not (choice.selectors and match_selector(choice.selectors[0], study)):
            cases += [(item.series,) for item in study if item.series in named and not item.series.part]
    return cases
