import numpy as np
import pytest

from nnattn.experiments.score_cache import bootstrap_scores
from nnattn.experiments.significance import compare_scores
from nnattn.tasks import get_task
from nnattn.tasks.detection.comparison import build_detection_scores
from nnattn.tasks.detection.scoring import CaseResult
from nnattn.tasks.segmentation.comparison import build_segmentation_scores
from nnattn_core.data.objects import Objects
from nnattn_core.metrics.segmentation import SCORES
from nnattn_core.metrics.statistics import apply_holm_correction, compute_patient_means, run_signed_rank_test
from tests.helpers import build_detections


def build_dice_outcome(values):
    """None stands for a class that is absent and not predicted."""
    rows = [dict.fromkeys(SCORES, d) | {"predicted_voxels": 1, "reference_voxels": int(bool(d))} for d in values]
    return build_segmentation_scores({str(n): {"1": row} for n, row in enumerate(rows)}, [1], [])


def compare_pairs(patients, **runs):
    patients = list(patients)
    scores = {name: [bootstrap_scores(build_dice_outcome(dice), patients)] for name, dice in runs.items()}
    return compare_scores(get_task("unet"), scores, patients)["pairs"]


def test_holm_steps_down_and_never_reorders():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert apply_holm_correction([0.7, 0.6]) == [1, 1]


def test_the_signed_rank_test_is_exact_and_leaves_out_zeros_and_rounding():
    assert run_signed_rank_test(np.array([1, 2, 3, 4, 5, 6, 0, np.nan])) == (pytest.approx(2 / 2**6), 1)
    assert run_signed_rank_test(np.array([1, -2, -3, -4, -5, -6.0])) == (pytest.approx(4 / 2**6), -1)
    assert run_signed_rank_test(np.full(40, 1e-15)) == (1, 0)


def test_a_patient_scores_the_mean_of_the_cases_that_have_a_score():
    means = compute_patient_means(np.array([1, np.nan, 0.5, 0, np.nan]), ["b", "a", "a", "b", "c"])
    np.testing.assert_equal(means, [0.5, 0.5, np.nan])


def test_pairing_finds_a_small_steady_gain_among_very_different_cases():
    generator = np.random.default_rng(0)
    dice = generator.uniform(0.2, 0.9, 30)
    (pair,) = compare_pairs(map(str, range(30)), old=dice, new=dice + generator.uniform(0.005, 0.015, 30))
    assert pair["better"] == "new" and pair["verdict"].startswith("new is better than old: Dice +0.0")
    assert -0.015 < pair["intervals"]["dice"][0] < pair["differences"]["dice"] < pair["intervals"]["dice"][1] < -0.005


def test_the_sample_size_is_the_patient_count():
    gains = np.repeat([0.1, 0.08, -0.05, 0.06], 15)
    runs = {"old": np.full(60, 0.5), "new": 0.5 + gains}
    (independent,), (grouped,) = (
        compare_pairs(map(str, range(60)), **runs),
        compare_pairs(np.repeat(list("abcd"), 15), **runs),
    )
    assert independent["better"] == "new" and grouped["better"] is None
    assert np.ptp(grouped["intervals"]["dice"]) > 3 * np.ptp(independent["intervals"]["dice"])
    assert (grouped["wins"], grouped["losses"]) == (1, 3)


def test_a_significant_gain_can_fail_the_holm_correction():
    old = np.full(6, 0.5)
    new = old + np.arange(1, 7) / 100
    assert compare_pairs("abcdef", old=old, new=new)[0]["better"] == "new"
    pair = compare_pairs("abcdef", old=old, new=new, again=old)[0]
    assert pair["better"] is None and pair["p_holm"] == pytest.approx(3 * pair["p"])


def test_a_run_is_not_better_if_the_interval_and_the_test_disagree():
    gains = np.r_[np.linspace(0.001, 0.002, 27), [-0.4] * 3]
    (pair,) = compare_pairs(map(str, range(30)), old=np.full(30, 0.5), new=0.5 + gains)
    assert pair["p_holm"] < 0.01 and pair["better"] is None and "The test favours new" in pair["verdict"]


def test_one_patient_gives_no_verdict():
    assert "too few patients" in compare_pairs("aa", old=[0.1, 0.2], new=[0.9, 0.8])[0]["verdict"]


def test_an_empty_case_that_is_left_empty_beats_a_spurious_label():
    (pair,) = compare_pairs("ab", clean=[0.8, None], spurious=[0.8, 0.0])
    assert (pair["wins"], pair["ties"], pair["losses"]) == (1, 1, 0)


def test_a_false_positive_in_an_empty_scan_lowers_only_the_pooled_ap():
    box = [0, 0, 0, 4, 4, 4]
    objects = [Objects(np.array([box]), np.array([0])), Objects(np.zeros((0, 6)), np.zeros(0, int))]
    results = {
        str(score): CaseResult(build_detections([box], [score]), part) for score, part in zip((0.5, 0.9), objects)
    }
    outcome = build_detection_scores(results, [0])
    assert outcome.compute_metrics(np.ones(2))["ap_iou_0.1"] == 0.5
    np.testing.assert_equal(outcome.values, [1, np.nan])
