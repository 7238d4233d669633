"""The directory layouts of 3D data sets. To support another, add a `Layout` to `LAYOUTS`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nnattn_core.data.box_tables import TableBox, read_box_table
from nnattn_core.data.dataset_files import find_table_scans
from nnattn_core.data.descriptions import (
    get_channel_names,
    get_listed_cases,
    read_declared_rule,
    read_description,
    require_consistent_region_order,
    require_unambiguous_zero,
)
from nnattn_core.data.dicom_cases import contains_dicom_tree, read_labelled_cases, read_reference_cases
from nnattn_core.data.label_files import (
    CaseFiles,
    CaseQuery,
    find_case_directories,
    find_directory_cases,
    find_paired_cases,
    find_plain_labels,
)
from nnattn_core.data.label_rules import find_structure_sources, infer_rule, report_unused_settings
from nnattn_core.data.names import CaseIndex
from nnattn_core.data.objects import ObjectRule, get_instance_path, is_instance_mask
from nnattn_core.data.patient_tables import is_patient_table
from nnattn_core.data.settings import ClassSettings as ClassSettings
from nnattn_core.data.settings import DataSettings as DataSettings
from nnattn_core.data.settings import LabelSettings as LabelSettings
from nnattn_core.data.structure_overlaps import require_separable
from nnattn_core.data.structures import StructureReader, Structures
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.scan_files import FIRST_CHANNEL, FORMATS, add_detached_data, get_channel_suffix
from nnattn_core.io.sources import LabelMap, Scan
from nnattn_core.io.tables import TABLE_SUFFIXES
from nnattn_core.io.unused import list_entries, report_unused, report_unused_files
from nnattn_core.progress import print_status

TABLE_NAMES = [stem + suffix for suffix in TABLE_SUFFIXES for stem in ("boxes", "annotations")]
# `find_split_file` reads these, so they are not reported as unused.
SPLIT_FILE = re.compile(r".*split.*\.(json|pkl)|preprocessed", re.IGNORECASE)
DICOM_LAYOUT = "DICOM"
type CaseFinder = Callable[[Path, Path, CaseQuery, Problems], CaseFiles]


@dataclass(frozen=True)
class Case:
    """`unknown_classes` are the ids of the classes that were not drawn in this case, which is not to say absent."""

    id: str
    images: Sequence[Scan]
    label: LabelMap | list[TableBox]
    unknown_classes: tuple[int, ...] = ()

    @property
    def has_mask(self) -> bool:
        return not isinstance(self.label, list)

    @property
    def mask(self) -> LabelMap:
        """The label of a case that `has_mask`."""
        assert not isinstance(self.label, list)
        return self.label


@dataclass(frozen=True)
class Dataset:
    """`channels` is empty if they are unnamed. `unpaired` lists the ids of cases without a scan or without a label.

    `structures` is set if the labels are read by name.
    """

    root: Path
    layout: str
    channels: list[str]
    rule: ObjectRule
    cases: list[Case]
    unpaired: Sequence[str] = field(default_factory=list)
    structures: Structures | None = None

    @property
    def channel_suffix(self) -> str | None:
        """The suffix in the file names of a single-channel data set, unless it is `0000`."""
        suffixes = {get_channel_suffix(case.id, case.images[0]) for case in self.cases if len(case.images) == 1}
        return min((suffix for suffix in suffixes if suffix and suffix != FIRST_CHANNEL), default=None)

    def require_separable_structures(self) -> None:
        """Raise `InputError` if named structures overlap too much for one label map."""
        require_separable(self.root, self.structures.overlaps if self.structures else [])


class Layout(NamedTuple):
    """`summary` lists the layout's files, for error messages.

    `find_labels(path)` returns the box table or the directory with the labels, or None if `path` has another layout.
    `find_cases(root, labels, query, problems)` pairs the scans with their labels, for `train` and `evaluate` alike.
    """

    summary: str
    find_labels: Callable[[Path], Path | None]
    find_cases: CaseFinder


def detect_layout(path: Path) -> tuple[Layout, Path] | None:
    """Return the first of `LAYOUTS` that matches the directory or table `path`, and the path of its labels."""
    return next(((layout, labels) for layout in LAYOUTS if (labels := layout.find_labels(path))), None)


def has_volume_labels(root: Path) -> bool:
    """Return whether `root` has 3D label files beside `images`, or beside each case's scan."""
    with suppress(InputError):  # several directories of labels, which `read_dataset` reports
        return bool(find_plain_labels(root) or find_case_directories(root))
    return True


def read_dataset(path: Path, settings: DataSettings, problems: Problems, cache: Path | None = None) -> Dataset:
    """List the cases in `path`. Errors in single cases are added to `problems`; errors in the layout are raised.

    Masks are read only if the classes depend on them. With a `cache`, those that have not changed are not read again.
    """
    if not path.exists():
        raise InputError(path, "does not exist", "give the data set's directory")
    root = path if path.is_dir() else path.parent
    description_path, description = read_description(root)
    channels = settings.modality or get_channel_names(description_path, description)
    if not (match := detect_layout(path if path.suffix.lower() in TABLE_SUFFIXES else root)):
        remedy = "give a directory with " + ", or with ".join(layout.summary for layout in LAYOUTS)
        raise InputError(root, "has no supported data set layout", remedy)
    layout, labels = match
    files = layout.find_cases(root, labels, CaseQuery(len(channels) or None, settings.series), problems)
    if files.layout != DICOM_LAYOUT:
        report_unused_settings(settings, ["series"], "it applies to DICOM")
    files = replace(files, channels=channels or files.channels)
    if labels.is_file():
        dataset, used_paths = _read_table_dataset(root, labels, files, settings, problems), [labels]
    else:
        dataset, used_paths = _read_mask_dataset(root, labels, files, settings, problems, cache)
    _require_listed_cases(description_path, description, dataset, problems)
    _require_one_channel_suffix(dataset.cases, problems)
    entries = [entry for parent in {root, _get_raw_directory(root)} for entry in list_entries(parent)]
    used_paths += [entry for entry in entries if SPLIT_FILE.fullmatch(entry.name) or is_patient_table(entry)]
    report_unused_files(root, [description_path, *add_detached_data([*files.used_paths, *used_paths])])
    return dataset


def _get_raw_directory(root: Path) -> Path:
    return root / "raw_splitted" if (root / "raw_splitted").is_dir() else root


def _find_mask_directory(path: Path) -> Path | None:
    labels = _get_raw_directory(path) / "labelsTr"
    return labels if labels.is_dir() else None


def _read_mask_dataset(
    root: Path, labels: Path, files: CaseFiles, settings: DataSettings, problems: Problems, cache: Path | None
) -> tuple[Dataset, list[Path]]:
    """Return the data set, and the paths that it uses besides those of `files`."""
    (description_path, description), declared = read_description(root), read_declared_rule(root)
    case_labels = {case: files.labels[case] for case in sorted(files.scans.keys() & files.labels.keys())}
    sources, layout = find_structure_sources(case_labels, declared, settings), files.layout
    masks = {case: label for case, label in files.labels.items() if isinstance(label, Path) and case not in sources}
    if labels.name == "labelsTr" and not sources:
        if not description.get("labels") or not files.channels:
            remedy = 'write {"channel_names": {"0": "CT"}, "labels": {"background": 0, "lesion": 1}}'
            raise InputError(description_path, "is missing, or does not name the channels and labels", remedy)
        layout = (
            "nnDetection" if labels.parent != root else "nnU-Net v2" if "channel_names" in description else "Decathlon"
        )
    instance_masks = _find_instance_masks(masks.values(), layout == "nnDetection", problems)
    require_consistent_region_order(description_path, declared)
    if layout != "nnDetection":
        require_unambiguous_zero(description_path, declared, masks.values())
    if boxes := find_box_table(root):
        report_unused(root, "table(s) of boxes", [boxes.name], f"the objects come from {labels.name}")
    report_unused_settings(settings, ["frame"], "it applies to a table of boxes")
    if instance_masks:
        report_unused_settings(settings, ["one_box_per_label"], "each instance is one box")
    if not case_labels:
        problems.raise_any()

    structures, label_maps, unknown = None, dict[str, LabelMap](masks), dict[str, tuple[int, ...]]()
    if sources:
        scans = {case: files.scans[case][0] for case in sources}
        reader = StructureReader(root, sources, scans, declared, is_mixed=len(sources) < len(case_labels))
        structures = reader.read_dataset(settings, cache, problems)
        rule, unknown = structures.rule.select_classes(None, settings.one_box_per_label), structures.unknown_classes
        label_maps |= structures.label_maps
    else:
        rule = declared if description.get("labels") else infer_rule(root, list(masks.values()), cache, problems)
        rule = rule.select_classes(settings.labels, settings.one_box_per_label)
    cases = [Case(n, files.scans[n], label_maps[n], unknown.get(n, ())) for n in case_labels if n in label_maps]
    unpaired = [*files.unpaired, *(case for case in case_labels if case not in label_maps)]
    dataset = Dataset(root, layout, files.channels, rule, cases, unpaired, structures)
    return dataset, [*filter(None, [boxes]), *map(get_instance_path, instance_masks)]


def _find_instance_masks(masks: Iterable[Path], are_required: bool, problems: Problems) -> list[Path]:
    instance_masks = []
    for mask in masks:
        with problems.collect_errors():
            if is_instance_mask(mask):
                instance_masks.append(mask)
            elif are_required:
                cause = "has no 'instances'" if get_instance_path(mask).exists() else "is missing"
                problems.add(get_instance_path(mask), cause, 'give each instance a class: {"instances": {"1": 0}}')
    return instance_masks


def find_box_table(path: Path) -> Path | None:
    """Return `path` if it is a file, else the table in it that has one of `TABLE_NAMES`."""
    if path.is_file():
        return path
    paths = {entry.name.lower(): entry for entry in list_entries(path)}
    return next((paths[name] for name in TABLE_NAMES if name in paths), None)


def _find_table_cases(root: Path, table: Path, query: CaseQuery, problems: Problems) -> CaseFiles:
    scans = find_table_scans(table, query.channel_count, strict=query.predicted_ids is None)
    return CaseFiles("table of boxes", scans, {}, [file for files in scans.values() for file in files])


def _read_table_dataset(
    root: Path, path: Path, files: CaseFiles, settings: DataSettings, problems: Problems
) -> Dataset:
    if not (scans := files.scans):
        raise InputError(path, "has no scans beside it", f"put {FORMATS} files in {root / 'images'}")
    table = read_box_table(path, settings.frame, scans, read_declared_rule(root).classes)
    for name in sorted(table.boxes.keys() - scans.keys()):
        problems.add(path, f"names the case '{name}', which has no scan", "add the scan, or delete its rows")
    report_unused_settings(settings, ["one_box_per_label", "structures", "undrawn"], "each row of a table is one box")
    rule = ObjectRule(table.classes).select_classes(settings.labels, None)
    cases = [Case(name, scans[name], table.boxes.get(name, [])) for name in sorted(scans)]
    return Dataset(root, files.layout, files.channels or table.channels, rule, cases)


def _find_dicom_cases(root: Path, _: Path, query: CaseQuery, problems: Problems) -> CaseFiles:
    if query.predicted_ids is None:
        found = read_labelled_cases(root, query.series, problems)
    else:
        found = read_reference_cases(root, query.predicted_ids, problems, query.series)
    scans, labels = {case.id: case.channels for case in found.cases}, {case.id: case.structures for case in found.cases}
    return CaseFiles(DICOM_LAYOUT, scans, labels, found.paths, found.channels, found.unpaired)


def _require_listed_cases(path: Path, description: dict[str, Any], dataset: Dataset, problems: Problems) -> None:
    case_ids = [*(case.id for case in dataset.cases), *dataset.unpaired]
    index = CaseIndex(case_ids)
    listed = {name: index.find_row_id(name) for name in get_listed_cases(description)}
    if missing := [name for name, case_id in listed.items() if case_id is None]:
        cause = f"lists {len(listed)} cases, of which {len(missing)} have no scan: {format_truncated_list(missing)}"
        problems.add(path, cause, "complete the copy or download, or remove those entries")
    elif listed and (unlisted := sorted(set(case_ids) - set(listed.values()))):
        print_status(
            f"{path} does not list {len(unlisted)} case(s), which are used too: {format_truncated_list(unlisted)}"
        )
    elif str(count := description.get("numtraining", len(case_ids))) != str(len(case_ids)):
        report_unused(path, "key(s)", [f"numTraining={count}"], f"the data set has {len(case_ids)} cases")


def _require_one_channel_suffix(cases: Iterable[Case], problems: Problems) -> None:
    """`a_0000` and `b_0001` are different channels, though each case has one file."""
    suffixes = {case.images[0]: get_channel_suffix(case.id, case.images[0]) for case in cases if len(case.images) == 1}
    for expected, _ in Counter(filter(None, suffixes.values())).most_common(1):
        for path, actual in suffixes.items():
            if actual not in (None, expected):
                cause = f"is channel _{actual}, but the other cases have channel _{expected}"
                problems.add(path, cause, "give each case the same channels")


# In order of precedence. The first covers the Decathlon, nnU-Net v2 and nnDetection.
LAYOUTS = [
    Layout("dataset.json, imagesTr and labelsTr", _find_mask_directory, find_paired_cases),
    Layout("images and boxes.csv", find_box_table, _find_table_cases),
    Layout("images and labels", find_plain_labels, find_paired_cases),
    Layout(
        "<case>/ct.nii.gz and <case>/segmentations",
        lambda p: p if find_case_directories(p) else None,
        find_directory_cases,
    ),
    Layout(
        "DICOM series and RTSTRUCT or SEG files", lambda p: p if contains_dicom_tree(p) else None, _find_dicom_cases
    ),
]
