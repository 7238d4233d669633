"""Classification metrics. Cases have weights, so that a bootstrap sample needs no new sort."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnattn_core.metrics.outcomes import OutcomeCounts, summarise_outcomes
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, compute_intervals, to_json_number

DECISION_THRESHOLD = 0.5


class RocRanking:
    """The area under each class's ROC curve, from `targets` and `scores` of shape (cases, classes).

    It sorts once, whereas scikit-learn's `roc_auc_score` would sort again for each class and bootstrap sample.
    """

    def __init__(self, targets: np.ndarray, scores: np.ndarray) -> None:
        self.classes = []
        for is_positive, score in zip(targets.T, scores.T):
            positives, negatives = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
            negatives = negatives[np.argsort(score[negatives])]
            ranks = np.stack(
                [np.searchsorted(score[negatives], score[positives], tie_rule) for tie_rule in ("left", "right")]
            )
            self.classes.append((positives, negatives, ranks))

    def compute_auc(self, weights: np.ndarray) -> np.ndarray:
        """Return each class's AUC, or NaN for a class that is in no case or in all. A tie counts half."""
        areas = []
        for positives, negatives, ranks in self.classes:
            negative_weights_below, positive_weights = np.r_[0, weights[negatives].cumsum()], weights[positives]
            areas.append(
                _compute_ratio(
                    negative_weights_below[ranks].mean(0) @ positive_weights,
                    negative_weights_below[-1] * positive_weights.sum(),
                )
            )
        return np.array(areas)


def _compute_ratio(numerator: Any, denominator: Any) -> Any:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _compute_mean(values: np.ndarray, weights: Any = 1.0) -> float:
    valid_weights = np.isfinite(values) * weights
    return float(_compute_ratio(np.nan_to_num(values) @ valid_weights, valid_weights.sum()))


def compute_mean_auc(targets: np.ndarray, scores: np.ndarray) -> float | None:
    return to_json_number(_compute_mean(RocRanking(targets, scores).compute_auc(np.ones(len(targets)))))


class ClassificationMetrics:
    """The arrays are (cases, classes). Of two exclusive classes, the second is the positive one if `has_positive`.

    Otherwise the rates are means over the classes that are present. With `multi_label` they exclude the class at
    index `normal`, which is the absence of a finding. Accuracy requires all of a case's labels to be correct.
    """

    def __init__(
        self,
        targets: np.ndarray,
        scores: np.ndarray,
        decisions: np.ndarray,
        multi_label: bool,
        has_positive: bool = True,
        normal: int | None = None,
    ) -> None:
        self.ranking = RocRanking(targets, scores)
        self.is_binary = targets.shape[1] == 2 and has_positive and not multi_label
        self.is_finding = np.arange(targets.shape[1]) != (normal if multi_label else None)
        outcomes = [targets & decisions, targets & ~decisions, ~targets & decisions, ~targets & ~decisions]
        self.is_correct, self.outcomes = (targets == decisions).all(1), np.stack(outcomes).astype(float)

    def compute_by_class(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        tp, fn, fp, tn = weights @ self.outcomes
        return {
            "cases": tp + fn,
            "auc": self.ranking.compute_auc(weights),
            "sensitivity": _compute_ratio(tp, tp + fn),
            "specificity": _compute_ratio(tn, tn + fp),
            "precision": _compute_ratio(tp, tp + fp),
            "f1": _compute_ratio(2 * tp, 2 * tp + fn + fp),
            "f2": _compute_ratio(5 * tp, 5 * tp + 4 * fn + fp),
        }

    def compute_overall(self, weights: np.ndarray) -> dict[str, float]:
        rates = self.compute_by_class(weights)
        case_counts = rates.pop("cases")
        included = {key: (case_counts > 0) & (self.is_finding | (key == "auc")) for key in rates}
        means = {
            key: values[1] if self.is_binary else _compute_mean(values, included[key]) for key, values in rates.items()
        }
        return means | {
            "weighted_auc": _compute_mean(rates["auc"], case_counts),
            "accuracy": weights @ self.is_correct / weights.sum(),
        }


def _describe_threshold(
    scores: np.ndarray, decisions: np.ndarray, findings: list[int], multi_label: bool
) -> dict[str, Any]:
    """State the threshold only if the decisions follow it, since another tool's labels may not."""
    is_top = scores == scores.max(1, keepdims=True)
    is_above, is_below = scores > DECISION_THRESHOLD, (scores < DECISION_THRESHOLD) & ~(is_top & multi_label)
    is_contradicted = np.where(decisions, is_below, is_above)[:, findings]
    if (multi_label or scores.shape[1] == 2) and not is_contradicted.any():
        fallback = " An image with no finding that reaches it gets its most probable class." * multi_label
        return {"threshold": DECISION_THRESHOLD, "source": f"Fixed, and not chosen on any data.{fallback}"}
    return {"threshold": None, "source": "The predicted labels count as they are."}


def summarise_classification(
    targets: np.ndarray,
    scores: np.ndarray,
    decisions: np.ndarray,
    classes: Sequence[str],
    patients: Sequence[str],
    multi_label: bool,
    resample_count: int = RESAMPLE_COUNT,
    has_positive: bool = True,
    normal: int | None = None,
) -> dict[str, Any]:
    metrics = ClassificationMetrics(targets, scores, decisions, multi_label, has_positive, normal)
    unit_weights = np.ones(len(targets))
    rates, counts = metrics.compute_by_class(unit_weights), metrics.outcomes.sum(1).astype(int).T.tolist()
    rows = [
        {key: to_json_number(values[n]) for key, values in rates.items()}
        | {"cases": int(rates["cases"][n]), **dict(zip(("found", "missed", "false", "rejected"), counts[n]))}
        for n in range(len(classes))
    ]
    findings = [1] if metrics.is_binary else [n for n in range(len(classes)) if n != normal]
    true, missed, false, _ = metrics.outcomes[..., findings].transpose(0, 2, 1)
    outcomes, finding_names = OutcomeCounts(true, missed, false, np.ones_like(true)), [classes[n] for n in findings]
    return {key: to_json_number(value) for key, value in metrics.compute_overall(unit_weights).items()} | {
        "cases": len(targets),
        "positive": classes[1] if metrics.is_binary else None,
        "normal": classes[normal] if multi_label and normal is not None else None,
        "intervals": compute_intervals(metrics.compute_overall, patients, resample_count) if resample_count else {},
        "at_threshold": _describe_threshold(scores, decisions, findings, multi_label)
        | summarise_outcomes(outcomes, finding_names, patients, resample_count),
        "by_class": dict(zip(classes, rows)),
        "confusion": None if multi_label else (targets.T.astype(int) @ decisions).tolist(),
    }
