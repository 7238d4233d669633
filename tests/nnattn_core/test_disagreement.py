from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.disagreement import (
    FoldComparison,
    Moments,
    compute_class_disagreement,
    describe_disagreement,
    read_max_disagreement,
)
from nnattn_core.runs import Run
from tests.helpers import write_json


@given(st.integers(2, 6), st.integers(0, 99))
def test_the_moments_give_the_soft_dice_of_all_pairs(fold_count, seed):
    vectors, comparison = np.random.default_rng(seed).random((fold_count, 8)), FoldComparison(prior_size=0.5)
    for part in np.split(vectors, 2, axis=1):
        comparison.add_moments(Moments(fold_count, (part**2).sum(), (part.sum(0) ** 2).sum()))
    sizes, overlaps = np.mean([(a @ a + b @ b, 2 * a @ b) for a, b in combinations(vectors, 2)], 0)
    assert comparison.compute_disagreement() == pytest.approx(1 - (overlaps + 0.5) / (sizes + 0.5))


@pytest.mark.parametrize(
    ("positive_probabilities", "is_flagged"),
    [
        ([0.99, 0.99, 0.99, 0.01, 0.01], True),
        ([0.99] * 4 + [0.01], False),
        ([0.7, 0.3], False),
        ([1, 0], True),
        ([1], False),
    ],
    ids=["a confident split", "one dissenting fold", "an uncertain image", "two opposite folds", "one fold"],
)
def test_only_confident_contradictions_flag_an_image(positive_probabilities, is_flagged):
    probabilities = np.array([[1 - value, value] for value in positive_probabilities])
    assert bool(describe_disagreement(compute_class_disagreement(probabilities, multi_label=False))) == is_flagged


def test_one_finding_of_one_fold_does_not_flag_an_image_without_findings():
    probabilities = np.zeros((5, 14))
    probabilities[0, 3] = 1
    assert 0 < compute_class_disagreement(probabilities, multi_label=True) < 0.5


@pytest.mark.parametrize(
    ("scores", "expected"),
    [({"dice": 0.4}, 0.8), ({"dice": 0.4, "ap_iou_0.1": 0.9}, 0.55), ({"cases": 0}, 0.5), ([], 0.5), (None, 0.5)],
    ids=["a weak U-Net", "a detector", "no held-out case", "damaged", "no scores"],
)
def test_the_limit_follows_the_held_out_score(tmp_path, scores, expected):
    if scores is not None:
        write_json(tmp_path / "metrics.json", scores)
    assert read_max_disagreement(Run(tmp_path)) == expected
    assert describe_disagreement(expected + 0.01, expected) and not describe_disagreement(expected, expected)
