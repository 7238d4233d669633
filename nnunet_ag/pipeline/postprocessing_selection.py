"""nnU-Net's choice of post-processing on held-out predictions, limited to components that no true object resembles."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid
from nnunet_ag.pipeline.component_tables import ComponentTable, Labels, ReferenceSize, measure_reference
from nnunet_ag.pipeline.postprocessing import RemovalStep

MIN_PATIENT_COUNT = 20  # whose references show how small an object can be
MIN_HELD_OUT_COUNT = 5  # cases whose predictions show the effect on Dice
# A component is kept if it has this fraction of the smallest true object's volume. That object is taken at this
# quantile of the cases, so it is the minimum for up to 50.
VOLUME_FRACTION, VOLUME_QUANTILE = 0.5, 0.02


class CaseEvidence(NamedTuple):
    """`sizes` and `known_groups` omit each group with an undrawn class. Only a held-out case has a `table`."""

    patient: str
    known_groups: Collection[Labels]
    sizes: dict[Labels, ReferenceSize]
    table: ComponentTable | None


class PostprocessingSelector:
    """Tries the whole foreground, and then each class. `rule` is in label map values."""

    def __init__(self, rule: ObjectRule) -> None:
        self.classes = {class_id: tuple(sorted(rule.get_mask_values(class_id))) for class_id in rule.classes}
        self.foreground = tuple(sorted({value for values in self.classes.values() for value in values}))
        self.groups, self.ignore_label = list(dict.fromkeys([self.foreground, *self.classes.values()])), rule.ignore

    def measure_case(
        self,
        patient: str,
        reference: np.ndarray,
        grid: Grid,
        predicted: np.ndarray | None = None,
        unknown_classes: Collection[int] = (),
    ) -> CaseEvidence:
        unknown_groups = {self.classes[class_id] for class_id in unknown_classes if class_id in self.classes}
        known_groups = set(self.groups) - unknown_groups - ({self.foreground} if unknown_groups else set())
        table = None if predicted is None else ComponentTable.from_label_maps(predicted, reference, grid, self.groups)
        return CaseEvidence(patient, known_groups, measure_reference(reference, grid, known_groups), table)

    def choose_steps(self, cases: Sequence[CaseEvidence]) -> list[RemovalStep]:
        """Accept each step that raises the mean Dice of a class and lowers that of none, after the steps before it."""
        held_out, tables = [case for case in cases if case.table], [case.table for case in cases if case.table]
        steps, kept_rows = [], [np.ones(len(table.labels), bool) for table in tables]
        for group in self.groups:
            held_out_count = sum(group in case.known_groups for case in held_out)
            if held_out_count < MIN_HELD_OUT_COUNT or (step := _propose_step(group, cases)) is None:
                continue
            candidate_rows = [table.apply_step(step, rows) for table, rows in zip(tables, kept_rows)]
            changes = [
                self._compute_mean_dice(labels, held_out, candidate_rows)
                - self._compute_mean_dice(labels, held_out, kept_rows)
                for labels in self.classes.values()
                if set(labels) & set(group)
            ]
            if any(change > 0 for change in changes) and not any(change < 0 for change in changes):
                steps.append(step)
                kept_rows = candidate_rows
        return steps

    def _compute_mean_dice(self, labels: Labels, cases: Sequence[CaseEvidence], kept_rows: list[np.ndarray]) -> float:
        scores = [
            case.table.compute_dice(
                labels, case.sizes.get(labels, ReferenceSize(0, 0)).voxel_count, rows, self.ignore_label
            )
            for case, rows in zip(cases, kept_rows)
            if case.table and labels in case.known_groups
        ]
        defined_scores = [score for score in scores if not np.isnan(score)]
        return float(np.mean(defined_scores)) if defined_scores else np.nan


def _propose_step(group: Labels, cases: Sequence[CaseEvidence]) -> RemovalStep | None:
    """Return None if too few patients have `group` to tell a fragment from a second object."""
    present = [case for case in cases if group in case.sizes]
    if len({case.patient for case in present}) < MIN_PATIENT_COUNT:
        return None
    volume_ml = np.quantile([case.sizes[group].smallest_object_ml for case in present], VOLUME_QUANTILE, method="lower")
    return RemovalStep(labels=group, min_volume_ml=float(f"{VOLUME_FRACTION * volume_ml:.4g}"))
