"""A 2D system's decisions as the rows of matches.csv."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnattn.engine.evaluation import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE, Match
from nnattn_classify.data.examples import Example, encode_targets
from nnattn_classify.outputs import Prediction


class LabelMatrices(NamedTuple):
    """Arrays (cases, classes)."""

    targets: np.ndarray
    probabilities: np.ndarray
    decisions: np.ndarray


def stack_labels(
    rows: Sequence[Prediction], cases: Sequence[Example], columns: list[str], classes: list[str]
) -> LabelMatrices:
    """`rows` and `cases` are in the same order. `columns` are the classes of the rows' probabilities."""
    return LabelMatrices(
        encode_targets([case.labels for case in cases], classes),
        np.stack([row.probabilities for row in rows])[:, list(map(columns.index, classes))],
        encode_targets([row.labels or [columns[row.probabilities.argmax()]] for row in rows], classes),
    )


def iterate_matches(
    rows: Sequence[Prediction], cases: Sequence[Example], columns: list[str], scores: Mapping[str, Any]
) -> Iterator[Match]:
    """Yield a row for each image and each finding that it has or is given. The size is that of a box."""
    findings = list(scores["at_threshold"]["by_class"])
    targets, probabilities, decisions = stack_labels(rows, cases, columns, findings)
    for index, column in np.argwhere(targets | decisions).tolist():
        is_present, is_predicted = targets[index, column], decisions[index, column]
        outcome = FALSE_POSITIVE if not is_present else TRUE_POSITIVE if is_predicted else FALSE_NEGATIVE
        bounds = cases[index].box if is_present else rows[index].box
        size = round(max(bounds[2] - bounds[0], bounds[3] - bounds[1]), 3) if bounds else None
        yield Match(cases[index].id, outcome, None, findings[column], float(probabilities[index, column]), None, size)
