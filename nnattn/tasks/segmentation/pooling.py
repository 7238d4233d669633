"""Scoring the out-of-fold label maps of a run.

A fold's files are the network's own labels. Each pooling derives the run's `predictions/` from them, with
post-processing that the case's patient had no part in choosing.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnattn.engine.aggregation import RunScorer
from nnattn.engine.evaluation import ATTENTION_TITLES, SCORES_FILE
from nnattn.report.pages import read_histories
from nnattn.report.summaries import format_score
from nnattn.tasks.nnunet_source import open_model_directory
from nnattn.tasks.segmentation.figures import build_report_figures, plot_attention_history
from nnattn.tasks.segmentation.gate_statistics import read_gate_statistics
from nnattn.tasks.segmentation.postprocessing import (
    Sources,
    Steps,
    choose_postprocessing,
    describe_steps,
    has_enough_cases,
    write_postprocessed_maps,
)
from nnattn.tasks.segmentation.results import write_object_rule
from nnattn.tasks.segmentation.scoring import list_case_files, score_files
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.files import read_json, write_json
from nnattn_core.metrics.segmentation import summarise_segmentation
from nnattn_core.progress import print_status
from nnattn_core.runs import Fold, Run


class SegmentationRunScorer(RunScorer):
    def __init__(self, run: Run, dataset: PartitionedDataset[DatasetMetadata], tolerance_mm: float) -> None:
        self.run, self.dataset, self.tolerance_mm = run, dataset, tolerance_mm
        self.rule, self.cases = dataset.metadata.dataset.rule, {case.id: case for case in dataset.metadata.cases}
        self.steps: Steps | None = None
        self.changed_paths: dict[Path, Path] = {}  # a fold's file, and the pooled one if it differs
        self.unprocessed_results: dict[str, Any] = {}

    def write_pooled_predictions(self, run: Run, sources: Sources, directory: Path) -> dict[str, Any]:
        is_enabled = run.read()["plan"].get("remove_fragments", {}).get("value")
        if not (is_enabled and has_enough_cases(self.dataset, sources)):
            return super().write_pooled_predictions(run, sources, directory)
        self.steps, steps_by_case = choose_postprocessing(self.dataset, sources)
        changed_cases = write_postprocessed_maps(sources, steps_by_case, self.rule, directory)
        self.changed_paths = {(path := sources[case][1]): directory / path.name for case in changed_cases}
        open_model_directory(run.path).write_postprocessing(self.steps)
        return {}

    def read_results(self, fold: Fold, paths_by_case: Mapping[str, Path]) -> dict[str, Any]:
        """Return each case's scores. Those of the fold's files are stored, because surface distances are slow."""
        if not (scores_path := fold.path / SCORES_FILE).exists():
            write_json(scores_path, self._score_files(paths_by_case))
        results = read_json(scores_path)
        self.unprocessed_results = results | self.unprocessed_results
        changed = {case: self.changed_paths[path] for case, path in paths_by_case.items() if path in self.changed_paths}
        return results | self._score_files(changed) if changed else results

    def _score_files(self, paths_by_case: Mapping[str, Path]) -> dict[str, Any]:
        return score_files(list_case_files(paths_by_case, self.cases), self.rule, self.tolerance_mm)

    def _summarise_postprocessing(self, steps: Steps) -> dict[str, Any]:
        dice, summary = self.score_results(self.unprocessed_results, 0)["dice"], describe_steps(steps, self.rule)
        if steps or self.changed_paths:
            summary += " Each case is scored with the steps chosen without its patient."
            summary += f" Without any, Dice is {format_score(dice)}."
        print_status(summary)
        return {
            "summary": summary,
            "steps": [step.model_dump(mode="json") for step in steps],
            "dice_without": dice,
            "changed_cases": len(self.changed_paths),
        }

    def score_results(self, results: dict[str, Any], resample_count: int) -> dict[str, Any]:
        classes, patients = to_label_map_rule(self.rule).classes, [self.dataset.patients[case] for case in results]
        return summarise_segmentation(results, classes, patients, self.tolerance_mm, resample_count=resample_count)

    def finish_pooling(self, results: dict[str, Any], scores: dict[str, Any], directory: Path) -> dict[str, Any]:
        write_object_rule(directory, self.rule)
        if self.steps is not None:
            scores["postprocessing"] = self._summarise_postprocessing(self.steps)
        if statistics := read_gate_statistics(self.run.list_folds()):
            scores["attention"] = statistics
        files = list_case_files({case: directory / f"{case}.nii.gz" for case in results}, self.cases)
        return build_report_figures(scores, files, self.rule) | {"attention_titles": ATTENTION_TITLES}

    def build_training_figures(self) -> dict[str, Any]:
        for fold, history in read_histories(self.run).items():
            if history.get("snapshots"):
                image = plot_attention_history(history)
                return {"attention": {"fold": fold, "case": history["probe"]["case"], "image": image}}
        return {"attention": None}
