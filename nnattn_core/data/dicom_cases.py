"""The labelled cases of a DICOM tree. An RTSTRUCT or a SEG pairs with its series by reference."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nnattn_core.data.dicom_names import match_predicted_ids
from nnattn_core.data.names import group_by, is_label_directory
from nnattn_core.data.series_selection import (
    REMEDY,
    choose_in_studies,
    group_studies,
    match_selector,
    report_unused_series,
)
from nnattn_core.errors import InputError, Problems
from nnattn_core.io.dicom.files import is_dicom, may_be_dicom, read_dicom_header
from nnattn_core.io.dicom.index import DicomTree, index_tree
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.dicom.structures import DicomStructures, open_structures
from nnattn_core.io.scan_files import walk_files
from nnattn_core.io.sources import locate_source
from nnattn_core.io.unused import report_unused
from nnattn_core.outputs import exclude_outputs
from nnattn_core.progress import print_status, show_progress

ABSENT_REMEDY = "export that series into the tree, or move this file out of it"


@dataclass(frozen=True)
class DicomCase:
    id: str
    channels: tuple[Series, ...]
    structures: tuple[DicomStructures, ...]


@dataclass(frozen=True)
class LabelledCases:
    """`channels` are the modalities. `paths` are all DICOM files, each of which is used or has been reported.

    `unpaired` are the ids of the series that are not used.
    """

    cases: list[DicomCase]
    channels: list[str]
    paths: list[Path]
    unpaired: list[str]


class Label(NamedTuple):
    """`options` are the series that the references of `structures` allow. It is empty if their series is absent."""

    structures: DicomStructures
    options: list[Series]

    def describe_absence(self) -> str:
        structures = self.structures
        uids = ", ".join(sorted(structures.series_uids)) or "none"
        return f"this {structures.modality} refers to a series that is absent (SeriesInstanceUID: {uids})"


def contains_dicom_tree(path: Path) -> bool:
    """Return whether any file at any depth is DICOM."""
    files = walk_files(path) if path.is_dir() else ()
    return any(may_be_dicom(file) and is_dicom(file) for file in files)


def list_scan_series(tree: DicomTree, roots: Iterable[Path]) -> list[Series]:
    """Return the series that are not in a directory such as `masks` below one of `roots`."""
    absolute_roots = {Path(os.path.abspath(root)) for root in roots}

    def is_scan(series: Series) -> bool:
        for directory in (path := Path(os.path.abspath(series.directory)), *path.parents):
            if directory in absolute_roots:
                break
            if is_label_directory(directory) and not absolute_roots.isdisjoint(directory.parents):
                return False
        return True

    return list(filter(is_scan, tree.series))


def read_labels(tree: DicomTree, series: Sequence[Series], problems: Problems, has_selectors: bool) -> list[Label]:
    """With `has_selectors`, a label whose series is absent may pair with another one in its frame of reference."""
    by_uid = group_by(series, lambda item: item.uid)
    by_frame_of_reference = group_by(series, lambda item: item.frame_of_reference_uid)
    paths, labels = exclude_outputs(tree.label_paths), []
    by_instance = {frame.sop_instance_uid: item for item in series for frame in item.frames} if paths else {}
    with show_progress("Reading structure sets", len(paths)) as advance:
        for path in paths:
            with problems.collect_errors():
                structures = open_structures(path)
                instance_uids = structures.instance_uids
                options = [item for uid in sorted(structures.series_uids) for item in by_uid.get(uid, ())]
                if len(options) != 1:  # an anonymiser may replace the series' UID, and a series may have several parts
                    referenced = {by_instance[uid] for uid in instance_uids if uid in by_instance}
                    is_multi_frame = any(item.frames[0].number for item in options)
                    options = options if is_multi_frame else sorted(referenced, key=str) or options
                if not options and (has_selectors or not (structures.series_uids or instance_uids)):
                    uids = sorted(structures.frame_of_reference_uids)
                    options = [item for uid in uids for item in by_frame_of_reference.get(uid, ())]
                if len({item.study_uid for item in options}) > 1:  # an anonymiser may give all patients one UID
                    study_uid = read_dicom_header(path).get("StudyInstanceUID")
                    options = [item for item in options if item.study_uid == study_uid]
                labels.append(Label(structures, options))
            advance()
    return labels


def add_damaged_files(tree: DicomTree, problems: Problems) -> None:
    for path in tree.damaged_paths:
        cause = "cannot be read as DICOM: it is unreadable, or its header is incomplete or corrupt"
        problems.add(path, cause, "copy or export the file again, or move it out of the tree")


def find_referenced_series(labels: Iterable[Label]) -> set[Series]:
    return {label.options[0] for label in labels if len(label.options) == 1}


class _LabelledTree:
    def __init__(self, root: Path, selectors: Sequence[str], problems: Problems) -> None:
        self.root, self.problems, self.tree = root, problems, index_tree(root)
        series = list_scan_series(self.tree, [root])
        self.labels = read_labels(self.tree, series, problems, bool(selectors))
        self.tree.report_set_aside(root)
        add_damaged_files(self.tree, problems)
        if not self.labels and not problems.items:
            cause = f"contains {len(series)} DICOM series, but no RTSTRUCT or SEG"
            raise InputError(root, cause, "export the structure sets or segmentations into it, at any depth")
        self.labels_by_series: dict[Series, list[Label]] = {item: [] for item in series}
        for label in self.labels:
            if not label.options:
                problems.add(label.structures.path, label.describe_absence(), ABSENT_REMEDY)
            for item in label.options:
                self.labels_by_series[item].append(label)
        self.studies = [s for s in group_studies(series) if any(self.labels_by_series[item.series] for item in s)]
        self.study_by_series = {item.series: study for study in self.studies for item in study}

    def find_labels(self, channels: Sequence[Series]) -> list[Label]:
        """Return the labels of `channels`, or else those of the study's other series in their frame of reference."""
        frames_of_reference = {item.frame_of_reference_uid for item in channels} - {""}
        neighbours = [item.series for item in self.study_by_series[channels[0]]]
        neighbours = [item for item in neighbours if item.frame_of_reference_uid in frames_of_reference]
        own, shared = (
            [label for item in group for label in self.labels_by_series[item]] for group in (channels, neighbours)
        )
        return list({label.structures.path: label for label in own or shared}.values())

    def build_cases(self, chosen: Iterable[tuple[Series, ...]], failed: Collection[Series] = ()) -> LabelledCases:
        cases = []
        for channels in chosen:
            if labels := self.find_labels(channels):
                structures = tuple(_bind_label(label, channels) for label in labels)
                cases.append(DicomCase(channels[0].id, channels, structures))
            else:
                cause = "has no label: those of its study were drawn in another frame of reference"
                self.problems.add(locate_source(channels[0]), cause, "choose the series that they refer to")
        used_series = {item for case in cases for item in case.channels}
        unused_series = [item for item in self.tree.series if item not in used_series and item not in failed]
        report_unused_series(self.root, unused_series, "no label refers to them, or --set series chooses others")
        used_paths = {structures.path for case in cases for structures in case.structures}
        unused_names = [
            os.path.relpath(label.structures.path, self.root)
            for label in self.labels
            if label.options and label.structures.path not in used_paths and label.options[0] not in failed
        ]
        report_unused(self.root, "DICOM label(s)", unused_names, "their series is not chosen")
        cases.sort(key=lambda case: case.id)
        channel_names = [item.modality or "unnamed" for item in cases[0].channels] if cases else []
        return LabelledCases(cases, channel_names, self.tree.paths, [item.id for item in (*unused_series, *failed)])


def _bind_label(label: Label, channels: Sequence[Series]) -> DicomStructures:
    structures, series = label.structures, next((item for item in channels if item in label.options), label.options[0])
    absent_uids = structures.instance_uids - {frame.sop_instance_uid for frame in series.frames}
    if series not in channels or (structures.series_uids and series.uid not in structures.series_uids):
        print_status(f"Note: {structures.path} refers to another series, and is applied to {channels[0]}.")
    elif absent_uids and len(label.options) == 1 and len(absent_uids) < len(structures.instance_uids):
        print_status(
            f"Warning: {structures.path} refers to {len(absent_uids)} slice(s) that {locate_source(series)} lacks, "
            f"such as SOPInstanceUID {min(absent_uids)}. Export the series again if they are missing."
        )
    return structures.bind_series(series)


def read_labelled_cases(root: Path, selectors: Sequence[str] | None, problems: Problems) -> LabelledCases:
    """Return the cases to train on. `selectors` is the `series` setting, with one entry for each channel."""
    labelled = _LabelledTree(root, selectors or (), problems)
    chosen, failures = choose_in_studies(labelled.studies, selectors or (), find_referenced_series(labelled.labels))
    problems.items += [problem for _, error in failures for problem in error.problems]
    result = labelled.build_cases(chosen, {item.series for study, _ in failures for item in study})
    counts = Counter(" + ".join(item.modality for item in case.channels) for case in result.cases)
    if len(counts) > 1:
        modalities = ", ".join(f"{name} in {count} case(s)" for name, count in counts.most_common())
        raise InputError(root, f"has labelled series of several modalities: {modalities}", REMEDY)
    return result


def read_reference_cases(
    root: Path, predicted_ids: Collection[str], problems: Problems, selectors: Sequence[str] | None = None
) -> LabelledCases:
    """Return the cases to score, under the ids of their predictions. Each has its first channel only.

    A labelled series that has no prediction is a case too, unless `selectors` exclude it.
    """
    labelled = _LabelledTree(root, selectors or (), problems)
    predicted = match_predicted_ids(labelled.tree.series, predicted_ids)
    chosen: list[tuple[Series, ...]] = []
    for study in labelled.studies:
        scored = [item.series for item in study if item.series in predicted and labelled.find_labels([item.series])]
        used_paths = {label.structures.path for item in scored for label in labelled.find_labels([item])}
        for item in match_selector(selectors[0] if selectors else "", study):
            labels = labelled.labels_by_series[item.series]
            if item.series not in scored and {label.structures.path for label in labels} - used_paths:
                scored.append(item.series)
                used_paths |= {label.structures.path for label in labels}
        chosen += [(item,) for item in scored]
    result = labelled.build_cases(chosen)
    return replace(result, cases=[replace(case, id=predicted.get(case.channels[0], case.id)) for case in result.cases])
