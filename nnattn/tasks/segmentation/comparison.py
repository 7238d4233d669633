"""Scoring U-Nets' runs case by case, for `compare` and `benchmark`."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.evaluation import (
    AttentionStatistics,
    CaseScores,
    DerivedModel,
    Panel,
    ScoringOptions,
    TransferPair,
    TransferScorer,
)
from nnattn.tasks.scan_comparison import ScanComparator
from nnattn.tasks.segmentation.figures import draw_label_differences
from nnattn.tasks.segmentation.gate_statistics import read_gate_statistics
from nnattn.tasks.segmentation.scoring import list_case_files, list_labels, score_files
from nnattn_core.data.label_maps import read_label_map, to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.files import read_json, write_json
from nnattn_core.io.images import ignore_message
from nnattn_core.io.sources import LabelMap
from nnattn_core.metrics.segmentation import (
    CLASS_METRICS,
    SCORES,
    build_scorer,
    score_case,
    stack_case_scores,
    stack_columns,
)
from nnattn_core.outputs import OutputDirectory
from nnattn_core.progress import map_cases
from nnattn_core.runs import Run


class SegmentationComparator(ScanComparator, TransferScorer):
    case_metric_title = "Dice"
    class_metrics = CLASS_METRICS
    scoring_settings = ("tolerance_mm",)
    derived_models: Mapping[str, DerivedModel] = {"widened-unet": DerivedModel("unet", {"widened": True})}
    models_by_setting: Mapping[str, Collection[str]] = {
        "gates": ["attention-unet"],
        "gate_normalisation": ["attention-unet", "widened-unet"],
        "gate_finest": ["attention-unet", "widened-unet"],
        "widened": ["unet"],
    }

    def score_cases(
        self, run: Run, paths: Mapping[str, Path], metadata: DatasetMetadata, options: ScoringOptions
    ) -> CaseScores:
        """The run's pooled predictions are post-processed, unlike a fold's.

        Surface distances are slow, so the rows of metrics.json are reused if they have this tolerance and every metric.
        """
        rule, tolerance_mm = metadata.dataset.rule, options.request["tolerance_mm"]
        pooled = {case: file for case, path in paths.items() if (file := run.path / "predictions" / path.name).exists()}
        stored = read_json(metrics_path) if (metrics_path := run.path / "metrics.json").exists() else {}
        is_reusable = stored.get("tolerance_mm") == tolerance_mm and stored.keys() >= set(SCORES)
        by_case = {case: rows for case, rows in stored["by_case"].items() if case in pooled} if is_reusable else {}
        paths = {**paths, **pooled}
        if pending := {case: path for case, path in paths.items() if case not in by_case}:
            cases = {case.id: case for case in metadata.cases}
            by_case |= score_files(list_case_files(pending, cases), rule, tolerance_mm)
        labels = list_labels(rule, options.class_ids or rule.classes)
        return build_segmentation_scores({case: by_case[case] for case in paths}, labels, list(paths.values()))

    def score_transfer(self, run: Run, paths: list[Path], pair: TransferPair, cache_path: Path) -> CaseScores:
        if not cache_path.exists():
            score = partial(_score_transferred_case, pair, run.read()["request"]["tolerance_mm"])
            rows = map_cases("Scoring", score, list(zip(pair.target.cases, paths)))
            with OutputDirectory(cache_path.parent).guard_writes():
                write_json(cache_path, {case.id: row for case, row in zip(pair.target.cases, rows)})
        return build_segmentation_scores(read_json(cache_path), list(pair.class_map.values()), paths)

    def build_panels(
        self, metadata: DatasetMetadata, case_id: str, predictions: Mapping[str, LabelMap], scores: Mapping[str, float]
    ) -> list[Panel]:
        case = next(case for case in metadata.cases if case.id == case_id)
        images = draw_label_differences(case, list(predictions.values()), metadata.dataset.rule)
        return [Panel(name, f"Dice {dice:.3f}", image) for (name, dice), image in zip(scores.items(), images)]

    def read_attention(self, run: Run, folds: Sequence[str]) -> AttentionStatistics:
        return read_gate_statistics(map(run.get_fold, folds))

    def list_presets(self, model: str) -> Collection[str]:
        return ["paper"]

    def validate_reference(self, metadata: DatasetMetadata) -> None:
        if not metadata.cases[0].source.has_mask:
            raise InputError(metadata.dataset.root, "has boxes but no masks to score U-Nets on", "use it for detectors")


def build_segmentation_scores(by_case: Mapping[str, Any], labels: list[int], paths: Sequence[LabelMap]) -> CaseScores:
    """In a case's Dice, a class that is absent and not predicted counts as 1, so it outranks a spurious prediction."""
    values, _, is_present = stack_case_scores(by_case, labels)
    is_known = ~np.isnan(stack_columns(by_case, labels, ["reference_voxels"])[..., 0])
    is_counted = is_known & (is_present.any(0) | ~is_present.any())
    class_dice, class_counts = np.nan_to_num(values[..., SCORES.index("dice")], nan=1), is_counted.sum(1)
    dice = (class_dice * is_counted).sum(1) / np.where(class_counts > 0, class_counts, np.nan)
    return CaseScores(build_scorer(values, is_present, by_class=True), dice, np.nan_to_num(dice, nan=1), paths)


def _score_transferred_case(pair: TransferPair, tolerance_mm: float, item: tuple[CaseMetadata, Path]) -> dict[str, Any]:
    """Score one class at a time, because its id differs between the two data sets."""
    (case, path), source_rule, target_rule = item, pair.source.dataset.rule, pair.target.dataset.rule
    predicted = read_label_map(path, source_rule, case.grid, ignore_message)[0]
    reference, grid = read_label_map(case.source.mask, target_rule, case.grid, ignore_message)
    valid_mask, scores = reference != target_rule.ignore, {}
    for source_id, target_id in pair.class_map.items():
        masks = _get_mask(predicted, source_rule, source_id) * valid_mask, _get_mask(reference, target_rule, target_id)
        unknown = [1] if target_id in case.source.unknown_classes else []
        rows = score_case(*masks, grid.spacing, ObjectRule({1: ""}), tolerance_mm, unknown_labels=unknown)
        scores[str(target_id)] = rows["1"]
    return scores


def _get_mask(labels: np.ndarray, rule: ObjectRule, class_id: int) -> np.ndarray:
    (label,) = list_labels(rule, [class_id])
    return np.isin(labels, to_label_map_rule(rule).get_mask_values(label)).view(np.uint8)
