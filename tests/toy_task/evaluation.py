from dataclasses import dataclass

import numpy as np

from nnattn.engine.aggregation import RunScorer
from nnattn.engine.evaluation import CaseScores, ScoredCases, TaskComparator, TaskEvaluator
from nnattn_core.files import read_json
from nnattn_core.metrics.statistics import compute_intervals
from tests.toy_task import TASK, SampleMetadata


def score_cases(paths_by_case, metadata):
    """A case scores exp(-|error|), so 1 is exact."""
    predictions = np.array([read_json(path) for path in paths_by_case.values()])
    values = np.exp(-abs(predictions - metadata.stack_column("target", paths_by_case)))
    return CaseScores(lambda weights: {"closeness": np.average(values, weights=weights)}, values, values, predictions)


def summarise_cases(paths_by_case, metadata):
    compute_metrics, case_ids = score_cases(paths_by_case, metadata).compute_metrics, list(paths_by_case)
    intervals = compute_intervals(compute_metrics, case_ids, 50)
    return {"cases": len(case_ids), **compute_metrics(np.ones(len(case_ids))), "intervals": intervals}


class RegressionEvaluator(TaskEvaluator):
    metric_titles = {"closeness": "Closeness"}  # noqa: RUF012

    def score_predictions(self, request):
        dataset = TASK.reader.read_dataset(request.reference, request.settings, None, None)
        return ScoredCases(
            dataset.patients,
            lambda cases: summarise_cases(
                {case: request.predictions / f"{case}.value" for case in cases}, dataset.metadata
            ),
        )


class RegressionComparator(TaskComparator):
    case_metric_title = "closeness"

    def score_cases(self, run, paths, metadata, options):
        return score_cases(paths, metadata)


@dataclass(frozen=True)
class RegressionRunScorer(RunScorer):
    metadata: SampleMetadata

    def read_results(self, fold, paths_by_case):
        return paths_by_case

    def score_results(self, results, resample_count):
        return summarise_cases(results, self.metadata)
