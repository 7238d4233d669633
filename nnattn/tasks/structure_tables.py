"""The table of structures' names against cases that `check` shows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from nnattn.report.summaries import format_table
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import format_truncated_list

MAX_LISTED_CASES = 3


def summarise_structures(metadata: DatasetMetadata) -> dict[str, Any]:
    """Return the entries of `nnattn.check` on named structures; {} for other labels."""
    if not (structures := metadata.dataset.structures):
        return {}
    present = {case.id: set(case.objects.classes.tolist()) for case in metadata.cases}
    rows = {
        name: asdict(row)
        | {"empty_cases": [case for case in row.cases if row.class_ids and present[case].isdisjoint(row.class_ids)]}
        for name, row in structures.names.items()
    }
    rule = structures.rule
    return {
        "structures": rows,
        "unknown_classes": {case: list(class_ids) for case, class_ids in structures.unknown_classes.items()},
        "nested_classes": {
            outer: [n for n in rule.classes if n != outer and set(rule.get_mask_values(n)) <= set(values)]
            for outer, values in rule.values.items()
            if outer in rule.classes
        },
        "overlaps": [overlap._asdict() for overlap in structures.overlaps],
    }


def format_structures(summary: Mapping[str, Any]) -> list[str]:
    """Return a row for each name, which stays short for any number of cases."""
    if "structures" not in summary:
        return []
    labels = {class_id: row["label"] for class_id, row in summary["classes"].items()}
    rows = [["Structure", "Class", "Drawn", "Empty", "Cases", "Also spelled"]]
    for name, row in summary["structures"].items():
        classes = ", ".join(f"{class_id} {labels[class_id]}" for class_id in row["class_ids"]) or "not used"
        cases, spellings = _describe_cases(row["cases"], list(summary["names"])), row["spellings"][1:]
        counts = len(row["cases"]), len(row["empty_cases"]) or ""
        rows.append([name, classes, *map(str, counts), cases, format_truncated_list(spellings, 3)])
    lines = ["", format_table(rows, left_columns=(0, 1, 4, 5)), ""]
    for outer, inner in summary["nested_classes"].items():
        names = format_truncated_list([labels[class_id] for class_id in inner], 10)
        lines.append(f"  Nested: {labels[outer]} contains {names}, and includes those voxels")
    if unknown := summary["unknown_classes"]:
        counts_by_label = {label: sum(n in class_ids for class_ids in unknown.values()) for n, label in labels.items()}
        listing = format_truncated_list([f"{label} in {n}" for label, n in counts_by_label.items() if n], 10)
        lines.append(f"  Not drawn, so unknown and neither learned nor scored, in {len(unknown)} case(s): {listing}")
    return lines


def _describe_cases(drawn: Sequence[str], case_ids: Sequence[str]) -> str:
    """Name the cases that draw a structure or those that do not, whichever are fewer."""
    if not (undrawn := sorted(set(case_ids) - set(drawn))):
        return "all"
    prefix, listed = ("only", drawn) if len(drawn) < len(undrawn) else ("all but", undrawn)
    return f"{prefix} {format_truncated_list(listed, MAX_LISTED_CASES)}"
