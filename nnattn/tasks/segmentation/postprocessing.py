"""Choosing a run's post-processing, and applying to each held-out case a choice that its patient had no part in."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnattn.tasks.segmentation.scoring import list_labels
from nnattn_core.cross_fitting import assign_cross_fitting_groups
from nnattn_core.data.label_maps import read_label_map, to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.errors import format_truncated_list
from nnattn_core.files import write_atomically
from nnattn_core.geometry import Grid
from nnattn_core.io.images import ignore_message, write_image
from nnattn_core.progress import iterate_case_results, map_cases
from nnattn_core.runs import Fold
from nnunet_ag.pipeline.postprocessing import RemovalStep, apply_postprocessing
from nnunet_ag.pipeline.postprocessing_selection import (
    MIN_HELD_OUT_COUNT,
    MIN_PATIENT_COUNT,
    CaseEvidence,
    PostprocessingSelector,
)

Steps = Sequence[RemovalStep]
Sources = Mapping[str, tuple[Fold, Path]]  # the fold and the prediction file of each held-out case


def has_enough_cases(dataset: PartitionedDataset[DatasetMetadata], sources: Sources) -> bool:
    return len(sources) >= MIN_HELD_OUT_COUNT and len(set(dataset.patients.values())) >= MIN_PATIENT_COUNT


def choose_postprocessing(
    dataset: PartitionedDataset[DatasetMetadata], sources: Sources
) -> tuple[Steps, dict[str, Steps]]:
    """Return the run's steps, and the cross-fitted ones of each held-out case."""
    rule = dataset.metadata.dataset.rule
    selector = PostprocessingSelector(to_label_map_rule(rule))

    def measure_case(case: CaseMetadata) -> CaseEvidence:
        reference, grid = read_label_map(case.source.mask, rule, case.grid, ignore_message)
        predicted = read_label_map(sources[case.id][1], rule)[0] if case.id in sources else None
        unknown_labels = list_labels(rule, case.source.unknown_classes)
        return selector.measure_case(dataset.patients[case.id], reference, grid, predicted, unknown_labels)

    evidence = map_cases("Choosing post-processing", measure_case, dataset.metadata.cases)
    patients = [dataset.patients[case] for case in sources]
    groups = assign_cross_fitting_groups([fold.name for fold, _ in sources.values()], patients).tolist()
    steps_by_group = {}
    for group in set(groups):
        excluded_patients = {patient for patient, n in zip(patients, groups) if n == group}
        others = [case for case in evidence if case.patient not in excluded_patients]
        steps_by_group[group] = selector.choose_steps(others)
    return selector.choose_steps(evidence), {case: steps_by_group[group] for case, group in zip(sources, groups)}


def write_postprocessed_maps(
    sources: Sources, steps_by_case: Mapping[str, Steps], rule: ObjectRule, directory: Path
) -> list[str]:
    """Write each held-out case's label map to `directory`. Return the cases that differ from their fold's."""

    def process_case(case: str) -> tuple[np.ndarray, Grid] | None:
        if not (steps := steps_by_case.get(case)):
            return None
        labels, grid = read_label_map(sources[case][1], rule)
        result = apply_postprocessing(labels, grid, steps)
        return None if np.array_equal(result, labels) else (result, grid)

    changed_cases = []
    # Only this thread writes, since only its writes are recorded as the run's own.
    for image, (case, (_, path)) in zip(
        iterate_case_results("Pooling", process_case, list(sources)), sources.items(), strict=True
    ):
        if image:
            write_image(directory / path.name, *image)
            changed_cases.append(case)
        else:
            with write_atomically(directory / path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)
    return changed_cases


def describe_steps(steps: Steps, rule: ObjectRule) -> str:
    """Return a sentence for the terminal and the report."""
    if not steps:
        return "No post-processing improves the held-out Dice."
    label_rule = to_label_map_rule(rule)
    names = {frozenset(label_rule.get_mask_values(n)): name for n, name in label_rule.classes.items()}
    entries = [f"{names.get(frozenset(step.labels), 'the foreground')} ({step.min_volume_ml:g} ml)" for step in steps]
    targets = format_truncated_list(entries, 10)
    return f"Post-processing keeps the largest component, and any of at least the stated volume, of {targets}."
