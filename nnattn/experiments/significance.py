"""Intervals and paired tests of models that were scored on the same cases, each in one or more trainings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from nnattn.engine.task import Task
from nnattn.experiments.score_cache import RunScores
from nnattn.report.summaries import format_difference
from nnattn_core.metrics.seeds import SIGNIFICANCE_LEVEL, Estimate
from nnattn_core.metrics.statistics import (
    DECIMALS,
    apply_holm_correction,
    compute_patient_means,
    get_class_key,
    run_signed_rank_test,
    to_json_number,
)


@dataclass(frozen=True)
class ModelScores:
    """The scores of a model's `runs`, one for each seed. `patients` has an element per case."""

    name: str
    runs: Sequence[RunScores]
    patients: Sequence[str]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The metrics that all seeds have."""
        patient_count = len(set(self.patients))
        return {
            key: Estimate.from_seeds(
                [run.metrics[key] for run in self.runs], [run.samples[key] for run in self.runs], patient_count
            )
            for key in self.runs[0].metrics
            if all(key in run.metrics for run in self.runs)
        }

    @cached_property
    def case_values(self) -> np.ndarray:
        return np.mean([run.values for run in self.runs], axis=0)

    def compute_sd(self, key: str) -> float | None:
        """Return the sample standard deviation over the seeds."""
        return to_json_number(np.std([run.metrics[key] for run in self.runs], ddof=1)) if len(self.runs) > 1 else None


def compare_scores(
    task: Task, scores: Mapping[str, Sequence[RunScores]], patients: Sequence[str], class_names: Sequence[str] = ()
) -> dict[str, Any]:
    """`scores` has each model's seeds, and `patients` an element per case. Differences are first minus second."""
    models = [ModelScores(name, runs, patients) for name, runs in scores.items()]
    tests = [_compare_pair(task, first, second, class_names) for first, second in combinations(models, 2)]
    for (pair, sign), corrected_p in zip(tests, apply_holm_correction([pair["p"] for pair, _ in tests])):
        pair["p_holm"] = corrected_p
        pair["better"], pair["verdict"] = _get_verdict(task, pair, sign * (corrected_p < SIGNIFICANCE_LEVEL))
    return {
        "job": task.name,
        "score": next(iter(task.get_evaluator().metric_titles)),
        "cases": len(patients),
        "patients": len(set(patients)),
        "classes": list(class_names),
        "runs": [_summarise_model(task, model, class_names) for model in models],
        "pairs": [pair for pair, _ in tests],
    }


def _describe_classes(
    task: Task, class_names: Sequence[str], describe: Callable[[str, str], dict[str, Any]]
) -> dict[str, Any]:
    """Return each class's entry for the primary metric, which holds one for each of the task's `class_metrics`.

    `describe` takes the key of a class's estimate, and the metric's name.
    """
    primary, metrics = next(iter(task.get_evaluator().metric_titles)), task.get_comparator().class_metrics
    return {
        name: describe(get_class_key(index), primary)
        | {metric: describe(get_class_key(index, metric), metric) for metric in metrics}
        for index, name in enumerate(class_names)
    }


def _summarise_model(task: Task, model: ModelScores, class_names: Sequence[str]) -> dict[str, Any]:
    keys, get_range = task.get_evaluator().get_metric_titles(model.estimates), task.get_comparator().get_metric_range
    class_keys = {name: get_class_key(index) for index, name in enumerate(class_names)}

    def describe_score(key: str, metric: str) -> dict[str, Any]:
        estimate = model.estimates[key]
        interval = estimate.compute_interval(get_range(metric))
        return {"score": to_json_number(estimate.value), "interval": interval, "sd": model.compute_sd(key)}

    return {
        "name": model.name,
        "scores": {key: to_json_number(model.estimates[key].value) for key in keys},
        "intervals": {key: model.estimates[key].compute_interval(get_range(key)) for key in keys},
        "sd": {key: model.compute_sd(key) for key in keys},
        "by_class": _describe_classes(task, class_names, describe_score),
        "by_seed": [
            {
                "scores": {key: to_json_number(run.metrics[key]) for key in keys},
                "by_class": {name: to_json_number(run.metrics[key]) for name, key in class_keys.items()},
            }
            for run in model.runs
        ],
    }


def _compare_pair(
    task: Task, first: ModelScores, second: ModelScores, class_names: Sequence[str]
) -> tuple[dict[str, Any], int]:
    """Return the pair's entry, and the sign of its signed-rank test."""
    differences = {
        key: value - second.estimates[key] for key, value in first.estimates.items() if key in second.estimates
    }
    keys = task.get_evaluator().get_metric_titles(differences)
    first_means, second_means = (compute_patient_means(model.case_values, model.patients) for model in (first, second))
    patient_differences = (first_means - second_means).round(DECIMALS)
    patient_p, sign = run_signed_rank_test(patient_differences)
    seed_p = differences[next(iter(keys))].compute_p_value()

    def describe_difference(key: str, _metric: str) -> dict[str, Any]:
        return {"difference": to_json_number(differences[key].value), "interval": differences[key].compute_interval()}

    pair = {
        "first": first.name,
        "second": second.name,
        "differences": {key: to_json_number(differences[key].value) for key in keys},
        "intervals": {key: differences[key].compute_interval() for key in keys},
        "by_class": _describe_classes(task, class_names, describe_difference),
        "wins": int((patient_differences > 0).sum()),
        "ties": int((patient_differences == 0).sum()),
        "losses": int((patient_differences < 0).sum()),
        "p_patients": patient_p,
        "p_seeds": seed_p,
        "p": max(patient_p, seed_p or 0),  # a verdict needs both tests
    }
    return pair, sign


def _get_verdict(task: Task, pair: Mapping[str, Any], test_sign: int) -> tuple[str | None, str]:
    """A model is better only if the interval and the tests agree. `test_sign` is 0 unless they are significant."""
    key, title = next(iter(task.get_evaluator().metric_titles.items()))
    first, second = pair["first"], pair["second"]
    difference, interval = pair["differences"][key], pair["intervals"][key]
    if difference is None or interval is None:
        return None, f"{first} and {second} cannot be compared: too few patients have a score."
    if interval == [0, 0] and not pair["wins"] + pair["losses"]:
        return None, f"{first} and {second} score the same."
    low, high = interval
    interval_sign = 1 if min(difference, low) > 0 else -1 if max(difference, high) < 0 else 0
    if interval_sign < 0:
        first, second, difference, low, high = second, first, -difference, -high, -low
    evidence = f"{title} {format_difference(difference, [low, high])}, corrected p = {pair['p_holm']:.2g}"
    if interval_sign and interval_sign == test_sign:
        return first, f"{first} is better than {second}: {evidence}."
    verdict = f"No clear difference between {first} and {second}: {evidence}."
    if interval_sign and not test_sign and pair["p"] < SIGNIFICANCE_LEVEL:
        verdict += f" The interval favours {first}, but it is not corrected for the number of pairs."
    elif interval_sign:
        case_metric = task.get_comparator().case_metric_title
        verdict += f" The interval favours {first}, but the test of each patient's {case_metric} does not confirm it."
    elif test_sign:
        verdict += f" The test favours {first if test_sign > 0 else second}, but the interval includes zero."
    return None, verdict
