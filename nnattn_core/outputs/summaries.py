"""The tables that summarise an output directory: findings.csv and scans.csv. Neither holds the path of a DICOM file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.io.tables import write_table
from nnattn_core.outputs.record import OutputRecord

FINDINGS, SCANS = "findings.csv", "scans.csv"
POSITIVE, NEGATIVE, FAILED = "positive", "negative", "failed"
UNIDENTIFIED_CASE = "(unidentified input)"
UNRECORDED_WARNING = "nnattn has no record of its warnings, so predict it again to check it"
# The columns of findings.csv for each key of a finding that holds three numbers.
VECTOR_COLUMNS = {
    "center_mm": ("center_x_mm", "center_y_mm", "center_z_mm"),
    "size_mm": ("size_i_mm", "size_j_mm", "size_k_mm"),
    "voxel_min": ("i_min", "j_min", "k_min"),
    "voxel_max": ("i_max", "j_max", "k_max"),
}
Finding = dict[str, Any]


@dataclass(frozen=True)
class ScanSummary:
    """A row of scans.csv. `cells` are the task's own columns. With a `decision`, `error` is that of a later call."""

    case: str
    decision: str = FAILED
    cells: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    fold_disagreement: float | None = None
    error: str = ""


def get_finding_box(finding: Mapping[str, Any]) -> np.ndarray:
    return np.array([*finding["voxel_min"], *finding["voxel_max"]], float)


def get_decision(findings: Sequence[Finding]) -> str:
    return POSITIVE if findings else NEGATIVE


def summarise_findings(findings: Sequence[Finding], class_names: Iterable[str], has_volumes: bool) -> dict[str, Any]:
    """Return the cells of a scan's row: the count and the total volume of each class's findings."""
    counts, volumes = Counter(dict.fromkeys(class_names, 0)), defaultdict[str, float](float)
    for finding in findings:
        counts[finding["label"]] += 1
        volumes[finding["label"]] += finding.get("volume_ml", 0)
    cells: dict[str, Any] = {f"count_{name}": count for name, count in counts.items()}
    return cells | {f"volume_ml_{name}": float(f"{volumes[name]:.7g}") for name in counts if has_volumes}


def write_scan_table(directory: Path, summaries: Sequence[ScanSummary]) -> None:
    columns = list(dict.fromkeys(column for summary in summaries for column in summary.cells))
    rows = (
        [
            *(summary.case, summary.decision, *map(summary.cells.get, columns)),
            None if summary.fold_disagreement is None else round(summary.fold_disagreement, 4),
            *("; ".join(summary.warnings), " ".join(summary.error.split())),
        ]
        for summary in summaries
    )
    write_table(directory / SCANS, ["case", "decision", *columns, "fold_disagreement", "warnings", "error"], rows)


def write_finding_table(directory: Path, keys: Sequence[str], findings: Mapping[str, Sequence[Finding]]) -> None:
    """Write the `keys` of each case's `findings`. A key that a finding lacks is an empty cell."""
    header = ["case", *(column for key in keys for column in VECTOR_COLUMNS.get(key, [key]))]
    rows = (
        [case, *(cell for key in keys for cell in (finding[key] if key in VECTOR_COLUMNS else [finding.get(key)]))]
        for case, case_findings in findings.items()
        for finding in case_findings
    )
    write_table(directory / FINDINGS, header, rows)


def require_not_summary(path: Path) -> None:
    """Refuse to score a summary table: findings.csv lacks the rejected detections, which AP and FROC need."""
    if path.name in (FINDINGS, SCANS) and OutputRecord(path.parent).read_entry(path.name):
        raise InputError(path, "summarises predictions, and does not hold all of them", "give its directory")
