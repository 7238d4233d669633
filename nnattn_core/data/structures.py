"""From the named structures of all cases to classes, label maps and the classes that are unknown in each case."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnattn_core.data.class_matching import has_class_names, match_classes
from nnattn_core.data.descriptions import BACKGROUND_NAMES
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.names import choose_spellings, normalize_name
from nnattn_core.data.objects import ObjectRule, StructureRule
from nnattn_core.data.settings import ClassSettings
from nnattn_core.data.structure_maps import CaseStructures, StructureLabelMap, load_structures
from nnattn_core.data.structure_names import (
    WILDCARD,
    Selection,
    StructureClass,
    format_selection,
    match_keys,
    number_classes,
    report_similar_names,
    select_structures,
)
from nnattn_core.data.structure_overlaps import (
    Overlap,
    copy_regions,
    find_regions,
    get_members,
    measure_overlaps,
    report_overlaps,
)
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.image_checks import inspect_in_threads
from nnattn_core.io.sources import Scan, StructureSource
from nnattn_core.io.unused import report_unused
from nnattn_core.progress import print_status

OUTLINE_NAME = re.compile(r"(body|external|skin|patient|outer)(_?(contour|outline))?(_?\d+)?|outline")
MAX_LISTED_NAMES = 100


@dataclass(frozen=True)
class NamedStructure:
    """One row of the table that `check` shows: a name's `spellings`, its classes, and the cases that draw it."""

    spellings: list[str]
    class_ids: list[int]
    cases: list[str]


@dataclass(frozen=True)
class Structures:
    """`unknown_classes` has only the cases with some. A case whose structures cannot be read has no label map."""

    rule: ObjectRule
    label_maps: dict[str, StructureLabelMap] = field(default_factory=dict)
    unknown_classes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    names: dict[str, NamedStructure] = field(default_factory=dict)
    overlaps: list[Overlap] = field(default_factory=list)


class StructureReader:
    """Reads the `sources` of each case onto the grid of its entry in `scans`.

    `declared` holds the classes of the data set's description, if it has one. With `is_mixed`, other cases have label
    maps with those classes.
    """

    def __init__(
        self,
        root: Path,
        sources: Mapping[str, Sequence[StructureSource]],
        scans: Mapping[str, Scan],
        declared: ObjectRule,
        is_mixed: bool,
    ) -> None:
        self.root, self.sources, self.scans, self.is_mixed = root, sources, scans, is_mixed
        self.declared = to_label_map_rule(declared)
        self.names = {case: [name for item in items for name in item.list_names()] for case, items in sources.items()}
        self.spellings = choose_spellings(name for names in self.names.values() for name in names)
        self.default_selection: Selection = {name: [] for name in declared.declared.values() or [WILDCARD]}
        if not self.spellings:
            raise InputError(root, "has no drawn structure in any case", "export the labels with their structures")

    def read_dataset(self, settings: ClassSettings, cache: Path | None, problems: Problems) -> Structures:
        """Choose the classes to train, and derive their nesting from their masks."""
        classes = number_classes(self._select_classes(settings.structures), self.declared.declared)
        rule = self._build_rule(classes, settings).select_classes(settings.labels, None)
        cases, unknown = self._load_cases(classes, rule, cache, problems)

        def measure_nesting(rule: ObjectRule) -> ObjectRule:
            regions = find_regions(rule.classes, list(cases.values()), [unknown[case] for case in cases])
            return replace(rule, values=regions)

        has_regions = self.declared.values and not settings.structures
        rule = replace(rule, values=self.declared.values) if has_regions else measure_nesting(rule)
        if not (settings.structures or settings.labels or self.declared.classes) and (outlines := _find_outlines(rule)):
            reason = f"an outline around the others; {format_selection({WILDCARD: []})} trains it too"
            report_unused(self.root, "structure(s)", [rule.classes[n] for n in outlines], reason)
            rule = measure_nesting(rule.select_classes([n for n in rule.classes if n not in outlines], None))
        report_similar_names(rule.classes, [rule.classes.keys() - unknown[case] for case in cases])
        report_overlaps(overlaps := measure_overlaps(rule, list(cases.values())))
        return replace(self._build_structures(classes, rule, cases, unknown), overlaps=overlaps)

    def read_reference(
        self, settings: ClassSettings, predicted: ObjectRule | None, is_run: bool, problems: Problems
    ) -> Structures:
        """Draw the classes of `predicted` as they were drawn for its training, so that a perfect prediction scores 1.

        Unless `is_run`, `predicted` has only the classes that occur in the predictions, and the others count too.
        """
        model = to_label_map_rule(predicted or ObjectRule({}))
        is_named = has_class_names(model.classes)
        aliases = model.aliases if isinstance(model, StructureRule) else {}
        if settings.structures or not is_named:
            selected = self._select_classes(settings.structures)
            if len(selected) > 1 and not (settings.structures or self.declared.classes):
                cause = f"names its structures ({self._format_names()}), and the predictions have only class ids"
                remedy = "list the structures in the order of those ids, from 1: --set structures=NAME,NAME"
                raise InputError(self.root, cause, remedy)
        else:
            selection = {name: aliases.get(class_id, []) for class_id, name in model.classes.items()}
            if self.declared.classes or not is_run:
                selection = self.default_selection | selection
            selected = [entry for entry in select_structures(selection, self.spellings) if entry.keys or self.is_mixed]
        classes = number_classes(selected, self.declared.declared or (model.declared if is_named else {}))
        rule = self._build_rule(classes, settings)
        pairs = match_classes(self.root, model.classes, rule.declared)
        if is_named and not pairs:
            names = list(model.classes.values())
            cause = f"has {self._format_names()}, but the predictions have {format_truncated_list(names, 20)}"
            raise InputError(self.root, cause, f"map the names with {format_selection({names[0]: ['NAME']})}")
        rule = replace(rule, values=copy_regions(model, pairs) if pairs else self.declared.values)
        drawn_rule = rule.select_classes(list(pairs.values()), None) if is_run else rule
        cases, unknown = self._load_cases(classes, drawn_rule, None, problems)
        report_overlaps(measure_overlaps(drawn_rule, list(cases.values())))
        unknown = {case: ids | drawn_rule.skipped.keys() for case, ids in unknown.items()}
        return self._build_structures(classes, rule, cases, unknown)

    def _format_names(self) -> str:
        return format_truncated_list(sorted(self.spellings.values(), key=normalize_name), MAX_LISTED_NAMES)

    def _select_classes(self, setting: Selection | None) -> list[StructureClass]:
        classes = select_structures(setting or self.default_selection, self.spellings)
        if not (setting or self.declared.classes):
            classes = [entry for entry in classes if normalize_name(entry.name) not in BACKGROUND_NAMES] or classes
        if not self.is_mixed and (missing := [entry.name for entry in classes if not entry.keys]):
            cause = (
                f"names {format_truncated_list(missing)}, which no case draws. The cases have {self._format_names()}"
            )
            remedy = f"use those names, or merge them into a class: {format_selection({missing[0]: ['NAME', 'NAME']})}"
            raise InputError("--set structures" if setting else f"The description of {self.root}", cause, remedy)
        unmatched = [alias for entry in classes for alias in entry.aliases if not match_keys(alias, self.spellings)]
        report_unused("--set structures", "name(s)", unmatched, "no case draws them")
        return classes

    def _build_rule(self, classes: Mapping[int, StructureClass], settings: ClassSettings) -> ObjectRule:
        used_keys = {key for entry in classes.values() for key in entry.keys}
        unused_names = sorted(name for key, name in self.spellings.items() if key not in used_keys)
        report_unused(self.root, "structure(s)", unused_names, "no class has that name")
        sources = [source for items in self.sources.values() for source in items]
        point_names = sorted({name for source in sources for name in getattr(source, "unused_names", ())})
        report_unused(self.root, "structure(s)", point_names, "points or open contours")
        return StructureRule(
            {class_id: entry.name for class_id, entry in classes.items()},
            ignore=self.declared.ignore if self.is_mixed else None,
            aliases={class_id: entry.aliases for class_id, entry in classes.items() if entry.aliases},
            undrawn_is_absent=settings.undrawn == "absent",
            series=settings.series,
        )

    def _load_cases(
        self, classes: Mapping[int, StructureClass], rule: ObjectRule, cache: Path | None, problems: Problems
    ) -> tuple[dict[str, CaseStructures], dict[str, set[int]]]:
        """Return each case's masks of `rule.classes`, and which of those classes are unknown in it."""
        ids_by_key = {key: [n for n in rule.classes if key in classes[n].keys] for key in self.spellings}
        ids_by_case = {
            case: {name: class_ids for name in names if (class_ids := ids_by_key[normalize_name(name)])}
            for case, names in self.names.items()
        }

        def load_case(case: str) -> tuple[str, CaseStructures]:
            return case, load_structures(self.sources[case], self.scans[case], ids_by_case[case], cache)

        cases = dict(inspect_in_threads(load_case, list(self.sources), problems))
        for message in (message for case in cases.values() for message in case.warnings):
            print_status(message)
        expected_ids = set() if isinstance(rule, StructureRule) and rule.undrawn_is_absent else set(rule.classes)
        return cases, {case: expected_ids.difference(*ids_by_case[case].values()) for case in cases}

    def _build_structures(
        self,
        classes: Mapping[int, StructureClass],
        rule: ObjectRule,
        cases: Mapping[str, CaseStructures],
        unknown: Mapping[str, set[int]],
    ) -> Structures:
        members = get_members(rule)
        label_maps = {
            case: StructureLabelMap(
                tuple(self.sources[case]), entry.grid, {n: entry.masks[n] for n in entry.sort_classes(members)}
            )
            for case, entry in cases.items()
        }
        rows = {
            key: NamedStructure([name], [n for n in rule.classes if key in classes[n].keys], [])
            for key, name in sorted(self.spellings.items())
        }
        for case, names in self.names.items():
            for name in names:
                row = rows[normalize_name(name)]
                row.spellings.extend([] if name in row.spellings else [name])
                row.cases.extend([] if row.cases[-1:] == [case] else [case])
        unknown_ids = {case: tuple(sorted(ids & rule.classes.keys())) for case, ids in unknown.items()}
        return Structures(
            rule,
            label_maps,
            {case: ids for case, ids in unknown_ids.items() if ids},
            {row.spellings[0]: row for row in rows.values()},
        )


def _find_outlines(rule: ObjectRule) -> list[int]:
    """Return the classes that are named like a patient's outline and contain most of the other classes."""
    return [
        class_id
        for class_id, members in rule.values.items()
        if OUTLINE_NAME.fullmatch(normalize_name(rule.classes[class_id])) and len(members) > len(rule.classes) / 2
    ]
