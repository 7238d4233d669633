"""Locating the reference of `evaluate`, and the description that belongs to it."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnattn_core.data.class_matching import drop_background_class
from nnattn_core.data.dataset_files import find_masks, match_masks, refuse_unread_images
from nnattn_core.data.descriptions import read_declared_rule, read_description, require_unambiguous_zero
from nnattn_core.data.label_files import CaseQuery, find_paired_cases
from nnattn_core.data.label_rules import find_structure_sources, report_unused_settings
from nnattn_core.data.layouts import DICOM_LAYOUT, CaseFinder, detect_layout, find_box_table
from nnattn_core.data.names import is_label_directory, match_label_names
from nnattn_core.data.objects import ObjectRule, StructureRule, get_instance_path, is_instance_mask
from nnattn_core.data.patient_tables import is_patient_table
from nnattn_core.data.patients import read_evaluation_patients
from nnattn_core.data.settings import ClassSettings
from nnattn_core.data.structures import StructureReader
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import read_json
from nnattn_core.io.scan_files import add_detached_data, find_images, list_images
from nnattn_core.io.sources import LabelMap, Scan, StructureSource
from nnattn_core.io.unused import list_entries, report_unused_files

RULE_FILE = "nnattn_labels.json"


@dataclass(frozen=True)
class Reference:
    """`path` is a table of boxes, or the directory of `masks`, which are keyed by the predictions' case ids.

    `rule` is None if nothing describes the labels. `root` is the data set's directory, and `source` the description.
    `tables` may name patients. `scans` has each case's first channel under the data set's own id, if it is present.
    """

    path: Path
    masks: dict[str, LabelMap]
    rule: ObjectRule | None
    root: Path
    source: Path
    tables: list[Path]
    scans: dict[str, Scan]
    unknown_classes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as in `Case`, keyed like `masks`

    @property
    def is_semantic(self) -> bool:
        return bool(self.masks) and not is_instance_mask(next(iter(self.masks.values())))

    def match_scans(self, case_ids: Iterable[str]) -> dict[str, Scan]:
        return {case: self.scans[name] for name, case in match_label_names(self.scans, case_ids).items()}

    def read_patients(self, predictions: Path, cases: list[str], pattern: str | None, rule: ObjectRule) -> list[str]:
        """Return the patient of each of `cases`, from the same evidence as the folds."""
        scans = self.match_scans(cases)
        patients = read_evaluation_patients(
            predictions,
            self.root,
            cases,
            pattern,
            tables=self.tables,
            image_paths={case: _make_absolute(scans[case]) for case in cases if case in scans},
            class_names=rule.classes.values(),
        )
        return [patients[case] for case in cases]


def _make_absolute(scan: Scan) -> Scan:
    return Path(os.path.abspath(scan)) if isinstance(scan, Path) else scan


def read_stored_rule(directory: Path) -> ObjectRule | None:
    """Return the rule of the model that wrote its predictions to `directory`, if there is one."""
    path = directory / RULE_FILE
    try:
        return ObjectRule.from_json(read_json(path)["objects"]) if path.exists() else None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(path, "is corrupt", "delete it, and predict again") from error


def read_directory_rule(directory: Path) -> tuple[Path, ObjectRule] | None:
    """Return the description in `directory`, as `RULE_FILE` or else as dataset.json, and its path."""
    if rule := read_stored_rule(directory):
        return directory / RULE_FILE, drop_background_class(rule)
    rule = read_declared_rule(directory)
    return (read_description(directory)[0], rule) if rule.classes else None


def locate_reference(
    path: Path,
    predicted_ids: Collection[str],
    predicted: ObjectRule | None = None,
    settings: ClassSettings | None = None,
    is_run: bool = True,
) -> Reference:
    """`path` is a table of boxes, a directory of labels, or a data set in any layout.

    `predicted` is the rule of the predictions. It chooses among named structures, and gives the defaults of `settings`.
    Unless `is_run`, it has only the classes that occur in the predictions.
    """
    settings, problems = settings or ClassSettings(), Problems()
    inherited = _inherit_settings(settings, predicted)
    find_cases, path = _find_labels(path, predicted_ids)
    # The labels of the other layouts lie anywhere below `path`, which is then the data set's directory.
    is_root = find_cases is not find_paired_cases and path.is_dir()
    query = CaseQuery(None, inherited.series, predicted_ids)
    files = find_cases(path if is_root else path.parent, path, query, problems)
    problems.raise_any()
    if path.is_dir() and not files.labels:
        refuse_unread_images(path, [], recursive=False)
        raise InputError(path, "contains no label files", "give the directory that contains them, such as labelsTr")
    if files.layout != DICOM_LAYOUT:
        report_unused_settings(settings, ["series"], "it applies to DICOM")
    masks = {case: label for case, label in files.labels.items() if isinstance(label, Path)}
    roots = list(dict.fromkeys(_iterate_roots(path, list(masks.values()))))[: 1 if is_root else None]
    source, rule = next(filter(None, map(read_directory_rule, roots)), (path, None))
    entries = [entry for root in roots if os.access(root, os.R_OK) for entry in list_entries(root)]
    tables = [entry for entry in entries if entry.is_file() and is_patient_table(entry)]
    if files.labels:
        sidecars = [get_instance_path(mask) for mask in masks.values() if is_instance_mask(mask)]
        report_unused_files(path, [source, *sidecars, *tables, *add_detached_data(files.used_paths)])
    root = source.parent if rule else roots[1] if path.is_dir() and is_label_directory(path) and roots[1:] else roots[0]
    root = root.parent if root.name == "raw_splitted" else root
    scans, declared = {case: channels[0] for case, channels in files.scans.items()}, rule or ObjectRule({})
    sources = find_structure_sources(files.labels, declared, settings, predicted or ObjectRule({}))
    require_unambiguous_zero(source, declared, [mask for case, mask in masks.items() if case not in sources])
    reference = Reference(path, dict(masks), rule, root, source, [path, *tables], scans)
    return _read_structures(reference, sources, inherited, predicted, is_run) if sources else reference


def _read_structures(
    reference: Reference,
    sources: dict[str, list[StructureSource]],
    settings: ClassSettings,
    predicted: ObjectRule | None,
    is_run: bool,
) -> Reference:
    is_mixed, problems = bool(reference.masks.keys() - sources.keys()), Problems()
    # Without its scan, a case's structures are read on the grid of their first file.
    scans: dict[str, Scan] = {case: path for case, items in sources.items() for path in items[0].list_files()[:1]}
    scans |= reference.match_scans(sources)
    sources = {case: items for case, items in sources.items() if case in scans}
    reader = StructureReader(reference.path, sources, scans, reference.rule or ObjectRule({}), is_mixed)
    structures = reader.read_reference(settings, predicted, is_run, problems)
    problems.raise_any()
    masks = reference.masks | structures.label_maps
    return replace(reference, masks=masks, rule=structures.rule, unknown_classes=structures.unknown_classes)


def _inherit_settings(settings: ClassSettings, predicted: ObjectRule | None) -> ClassSettings:
    if not isinstance(predicted, StructureRule):
        return settings
    undrawn = settings.undrawn or ("absent" if predicted.undrawn_is_absent else None)
    return settings.model_copy(update={"series": settings.series or predicted.series, "undrawn": undrawn})


def _find_labels(path: Path, predicted_ids: Collection[str]) -> tuple[CaseFinder, Path]:
    """Return the `Layout.find_cases` for `path`, and its labels. A directory in no layout holds the labels itself."""

    def has_predicted_cases(directory: Path, recursive: bool = True) -> bool:
        masks = find_masks(directory, recursive) | {entry.name: entry for entry in directory.glob("*/") if recursive}
        return not match_masks(masks, predicted_ids).keys().isdisjoint(predicted_ids)

    parents = (path, path / "raw_splitted")
    subsets = [subset for parent in parents for name in ("labelsTr", "labelsTs") if (subset := parent / name).is_dir()]
    if subsets and not list_images(path):
        if len(predicted_subsets := list(filter(has_predicted_cases, subsets))) > 1:
            raise InputError(path, "has predicted cases in both labelsTr and labelsTs", "give one of the two")
        return find_paired_cases, (predicted_subsets or subsets)[0]
    if path.is_dir() and is_label_directory(path) and find_images(path):
        return find_paired_cases, path
    table = find_box_table(path)
    if not table and (subsets or has_predicted_cases(path, recursive=False)):
        return find_paired_cases, path
    match = detect_layout(table or path)
    return (match[0].find_cases, match[1]) if match else (find_paired_cases, path)


def _iterate_roots(path: Path, masks: list[Path]) -> Iterator[Path]:
    """Yield the candidate directories of the description, nearest first: around `path`, then around link targets."""
    locations = [
        Path(os.path.abspath(path)),
        path.resolve(),
        *(mask.resolve().parent for mask in masks[:1]),
    ]
    for location in locations:
        directory = location if path.is_dir() else location.parent
        yield directory
        if path.is_dir() or directory.name == "raw_splitted" or is_label_directory(directory):
            yield directory.parent
        if directory.parent.name == "raw_splitted" or is_label_directory(directory.parent):
            yield directory.parent.parent
