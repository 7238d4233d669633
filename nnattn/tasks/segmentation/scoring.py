"""Scoring the label maps of cases, for `evaluate`, a run's report and `compare`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnattn_core.data.label_maps import read_label_map, to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError, Problems
from nnattn_core.geometry import Grid, is_same_volume
from nnattn_core.io.images import read_grid
from nnattn_core.io.sources import LabelMap, Notify, Scan
from nnattn_core.metrics.segmentation import ComponentCallback, score_case
from nnattn_core.progress import map_cases, print_status

# Takes a case's id, its reference's voxels and their grid.
CallbackFactory = Callable[[str, np.ndarray, Grid], ComponentCallback]


class CaseFiles(NamedTuple):
    """`scan` is the first channel, which only pictures need."""

    prediction: Path
    reference: LabelMap
    unknown_classes: tuple[int, ...] = ()
    scan: Scan | None = None


@dataclass(frozen=True)
class PredictedLabels:
    """The `rule` of the predicted label maps, and their `values` for each of the reference's labels.

    With `on_scan_grid` (nnattn's maps) the reference is aligned to them as in training; otherwise they are to it.
    """

    rule: ObjectRule
    values: dict[int, list[int]] | None = None
    on_scan_grid: bool = True

    def get_values(self, label: int) -> list[int]:
        return self.values[label] if self.values else to_label_map_rule(self.rule).get_mask_values(label)


def list_case_files(paths: Mapping[str, Path], cases: Mapping[str, CaseMetadata]) -> dict[str, CaseFiles]:
    """Pair the predictions at `paths` with the files of a data set's `cases`."""
    sources = {case: cases[case].source for case in paths}
    return {
        case: CaseFiles(paths[case], source.mask, source.unknown_classes, source.images[0])
        for case, source in sources.items()
    }


def list_labels(rule: ObjectRule, class_ids: Iterable[int]) -> list[int]:
    """Return the label map value of each of `class_ids` that `rule` selects."""
    label_by_id = dict(zip(rule.classes, to_label_map_rule(rule).classes))
    return [label_by_id[class_id] for class_id in class_ids if class_id in label_by_id]


def score_files(
    files: Mapping[str, CaseFiles],
    rule: ObjectRule,
    tolerance_mm: float,
    labels: PredictedLabels | None = None,
    create_callback: CallbackFactory | None = None,
) -> dict[str, Any]:
    """Return each case's result of `score_case`. Without `labels`, the predictions follow `rule` too."""
    problems, predicted_labels = Problems(), labels or PredictedLabels(rule)

    def score(case: str) -> dict[str, Any] | None:
        with problems.collect_errors():
            predicted, reference, grid = read_label_pair(files[case], rule, predicted_labels)
            return score_case(
                *(predicted, reference, grid.spacing, to_label_map_rule(rule), tolerance_mm, predicted_labels.values),
                unknown_labels=list_labels(rule, files[case].unknown_classes),
                on_components=create_callback(case, reference, grid) if create_callback else None,
            )
        return None

    scores = dict(zip(files, map_cases("Scoring", score, list(files))))
    problems.raise_any()
    return scores


def read_label_pair(
    files: CaseFiles, rule: ObjectRule, labels: PredictedLabels, notify: Notify = print_status
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Return the predicted and the reference's label map on one grid."""
    if labels.on_scan_grid:
        predicted, grid = read_label_map(files.prediction, labels.rule)
        return predicted, *read_label_map(files.reference, rule, grid, notify)
    (reference, grid), predicted_grid = read_label_map(files.reference, rule, None, notify), read_grid(files.prediction)
    if not grid.is_equivalent(predicted_grid) and not is_same_volume(predicted_grid, grid):
        cause = f"is on another grid than {files.reference}\n    this:  {predicted_grid}\n    other: {grid}"
        raise InputError(files.prediction, cause, "write the predictions on their scans' grids, or correct the header")
    return read_label_map(files.prediction, labels.rule, grid, notify)[0], reference, grid
