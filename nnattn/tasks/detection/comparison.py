"""Scoring detectors' runs case by case, for `compare` and `benchmark`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnattn.engine.evaluation import CaseScores, DerivedModel, Panel, ScoringOptions, TransferPair, TransferScorer
from nnattn.tasks.detection.figures import draw_top_detections
from nnattn.tasks.detection.scoring import CaseResult, build_dice_scorer, report_missing_masks, score_prediction
from nnattn.tasks.scan_comparison import ScanComparator
from nnattn_core.boxes import Detections
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.objects import Objects
from nnattn_core.io.detections import read_prediction
from nnattn_core.metrics.detection import build_scorer, compute_scan_scores
from nnattn_core.metrics.matching import match_detections
from nnattn_core.progress import map_cases
from nnattn_core.runs import Run
from nndet_detr.planning.presets import PAPER_MODELS, PRESETS


class DetectionComparator(ScanComparator, TransferScorer):
    case_metric_title = "AP at IoU 0.1"
    example_legend = f"{ScanComparator.example_legend} Each run shows as many top detections as the scan has objects."
    derived_models: Mapping[str, DerivedModel] = {"unet-components": DerivedModel("unet")}
    models_by_setting: Mapping[str, Collection[str]] = {
        "denoising_queries": ["dino"],
        "encoder_layers": PAPER_MODELS,
        "dropout": PAPER_MODELS,
    }

    def score_cases(
        self, run: Run, paths: Mapping[str, Path], metadata: DatasetMetadata, options: ScoringOptions
    ) -> CaseScores:
        """A fold's files have only boxes. The run's pooled predictions add the flags and the masks."""
        cases, rule = {case.id: case for case in metadata.cases}, metadata.dataset.rule
        rule = rule.select_classes(options.class_ids, None)

        def score_case(case: str) -> CaseResult:
            result = score_prediction(read_prediction(paths[case]), cases[case], rule)
            if not (pooled_path := run.path / "predictions" / paths[case].name).exists():
                return result
            pooled = score_prediction(read_prediction(pooled_path), cases[case], rule)
            return replace(pooled, detections=result.detections)

        results = dict(zip(paths, map_cases("Scoring", score_case, list(paths))))
        report_missing_masks(results)
        return build_detection_scores(results, list(rule.classes), options.convention == "nndetection")

    def score_transfer(self, run: Run, paths: list[Path], pair: TransferPair, cache_path: Path) -> CaseScores:
        cases, class_ids = pair.target.cases, list(pair.class_map.values())
        rule = pair.target.dataset.rule.select_classes(class_ids, None)

        def score_case(index: int) -> CaseResult:
            return score_prediction(read_prediction(paths[index]), cases[index], rule, pair.class_map)

        results = map_cases("Scoring", score_case, range(len(cases)))
        return build_detection_scores({case.id: result for case, result in zip(cases, results)}, class_ids)

    def count_parameters(self, run: Run) -> int:
        """Only the run.json of a baseline or a plug-in stores the count."""
        from nndet_detr.pipeline.detector import Detector

        stored_count = run.read().get("parameters")
        return stored_count or sum(weight.numel() for weight in Detector.from_run(run).build_network().parameters())

    def build_panels(
        self,
        metadata: DatasetMetadata,
        case_id: str,
        predictions: Mapping[str, Detections],
        scores: Mapping[str, float],
    ) -> list[Panel]:
        case = next(case for case in metadata.cases if case.id == case_id)
        return [
            Panel(name, f"mAP {score:.2f}" if len(case.objects) else f"no object; top score {1 - score:.2f}", image)
            for (name, score), image in zip(scores.items(), draw_top_detections(case, list(predictions.values())))
        ]

    def list_presets(self, model: str) -> Collection[str]:
        return PRESETS if model in PAPER_MODELS else ()

    def write_baseline_run(self, base_run: Path, dataset: Path, out: Path, device: str) -> None:
        from nnattn.tasks.detection.components import write_component_run  # imports nnU-Net

        write_component_run(base_run, dataset, out, device)


def build_detection_scores(
    results: Mapping[str, CaseResult], class_ids: list[int], nndetection: bool = False
) -> CaseScores:
    """The AP of a scan without objects is undefined, so its false positives count only in the pooled metrics."""
    detections = [result.detections for result in results.values()]
    objects = [
        Objects(part.boxes[mask := np.isin(part.classes, class_ids)], part.classes[mask], ignored=part.ignored)
        for part in (result.objects for result in results.values())
    ]
    matches = match_detections(detections, objects, nndetection, [part.unknown_classes for part in results.values()])
    compute_metrics = build_scorer(matches, class_ids, (0, np.inf), nndetection, by_class=True)
    by_scan = [compute_metrics(1.0 * (np.arange(len(objects)) == scan)) for scan in range(len(objects))]
    ap, mean_ap = (np.array([metrics[key] for metrics in by_scan]) for key in ("ap_iou_0.1", "map_iou_0.1_0.5"))
    example_scores = np.where(np.isnan(mean_ap), 1 - compute_scan_scores(matches)[0], mean_ap)
    detections = [
        result.detections[~np.isin(result.detections.classes, result.unknown_classes)] for result in results.values()
    ]
    if compute_dice := build_dice_scorer(results, class_ids):
        return CaseScores(
            lambda weights: compute_metrics(weights) | compute_dice(weights), ap, example_scores, detections
        )
    return CaseScores(compute_metrics, ap, example_scores, detections)
