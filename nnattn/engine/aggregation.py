"""Pooling the validated folds of a run into its scores and report."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from nnattn.engine.task import Task
from nnattn.report.progress import lock_report
from nnattn_core.files import write_atomically
from nnattn_core.metrics.statistics import RESAMPLE_COUNT
from nnattn_core.outputs.directory import open_run_results
from nnattn_core.runs import Fold, Run


class RunScorer(Protocol):
    """Scores a run's out-of-fold predictions. `results` maps case ids, in sorted order, to what `read_results` read."""

    count_keys: tuple[str, ...] = ("cases",)  # kept for each fold, with the metrics

    def write_pooled_predictions(
        self, run: Run, sources: Mapping[str, tuple[Fold, Path]], directory: Path
    ) -> dict[str, Any]:
        """Write the cases' own files to `directory`, before any is scored. Return further entries of metrics.json.

        `sources` holds the fold and the prediction file of each case. It is empty if the cases share one file.
        """
        for _, path in sources.values():
            with write_atomically(directory / path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)
        return {}

    def read_results(self, fold: Fold, paths_by_case: Mapping[str, Path]) -> Mapping[str, Any]: ...

    def score_results(self, results: dict[str, Any], resample_count: int) -> dict[str, Any]: ...

    def finish_pooling(self, results: dict[str, Any], scores: dict[str, Any], directory: Path) -> dict[str, Any]:
        """Write the files that all cases share to `directory`, and return the report's figures. It may add scores."""
        return {}

    def build_training_figures(self) -> dict[str, Any]:
        """Return the report's figures that need no validated fold."""
        return {}


def aggregate_folds(run: Run, task: Task, metadata: Any, scorer: RunScorer) -> dict[str, Any]:
    """Score all validated folds together. A case that several folds hold out counts once, from the first.

    The run must be locked. Write report.html and metrics.json, and return the content of the latter.
    """
    directory, evaluator, by_fold = run.path / "predictions", task.get_evaluator(), {}
    pooled: dict[str, Any] = {}
    folds = list(run.iterate_validated_folds(task.prediction_name))
    sources = {case: (fold, path) for fold, paths in reversed(folds) for case, path in paths.items()}
    fold_keys = (*evaluator.metric_titles, *evaluator.optional_metric_titles, *scorer.count_keys)
    with lock_report(run):
        output = open_run_results(run.path)
    with output.guard_writes():
        has_case_files = "{case}" in task.prediction_name
        additions = scorer.write_pooled_predictions(
            run, dict(sorted(sources.items())) if has_case_files else {}, directory
        )
        for fold, paths_by_case in folds:
            results = dict(sorted(scorer.read_results(fold, paths_by_case).items()))
            scores = scorer.score_results(results, 0)
            by_fold[fold.name] = {key: scores[key] for key in fold_keys if key in scores}
            pooled = results | pooled
        pooled = dict(sorted(pooled.items()))
        scores = scorer.score_results(pooled, RESAMPLE_COUNT) if pooled else {"cases": 0}
        figures = scorer.finish_pooling(pooled, scores, directory) if pooled else {}
        scores |= additions | {"by_fold": by_fold}
        evaluator.write_report(run, metadata.dataset, scores, **figures, **scorer.build_training_figures())
    return scores
