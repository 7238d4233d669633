import numpy as np
import pytest
from scipy import stats

from nnattn_core.metrics.seeds import Estimate
from nnattn_core.metrics.statistics import compute_percentile_interval


def build_constant_estimate(values):
    """All patients score alike, so only the seeds vary."""
    return Estimate.from_seeds(values, [np.full(10, value) for value in values], 20)


def simulate_rejections(seed_counts, seed_sds, patient_count, gain=0.0, trial_count=400):
    """Return the fraction of trials with p under 0.05, which every verdict needs."""
    generator, rejections = np.random.default_rng(0), 0
    weights = generator.multinomial(patient_count, np.full(patient_count, 1 / patient_count), 200).T / patient_count
    for _ in range(trial_count):
        estimates = []
        for mean, seed_count, seed_sd in zip((gain, 0), seed_counts, seed_sds):
            effects = generator.normal(mean, 0.02, patient_count) + generator.normal(0, seed_sd, (seed_count, 1))
            values = generator.normal(effects, 0.02)
            estimates.append(Estimate.from_seeds(values.mean(1), values @ weights, patient_count))
        rejections += (estimates[0] - estimates[1]).compute_p_value() < 0.05
    return rejections / trial_count


@pytest.mark.parametrize(
    ("seed_counts", "seed_sds", "patient_count"),
    [
        ((3, 3), (0, 0), 10),
        ((3, 3), (0.03, 0.03), 100),
        ((3, 3), (0.03, 0.005), 100),
        ((2, 2), (0.01, 0.01), 30),
        ((2, 5), (0.03, 0.01), 100),
        ((1, 3), (0.01, 0.01), 30),
    ],
)
def test_equal_models_differ_in_at_most_5_percent_of_trials(seed_counts, seed_sds, patient_count):
    assert simulate_rejections(seed_counts, seed_sds, patient_count) <= 0.05


def test_a_gain_of_six_seed_deviations_is_found_with_three_seeds():
    assert simulate_rejections((3, 3), (0.01, 0.01), 50, gain=0.06, trial_count=100) > 0.8


def test_seeds_against_a_constant_give_students_test_and_interval():
    values = [0.71, 0.74, 0.72]
    difference = build_constant_estimate(values) - build_constant_estimate([0.7, 0.7])
    expected = stats.ttest_1samp(np.array(values) - 0.7, 0)
    assert difference.compute_p_value() == pytest.approx(expected.pvalue, rel=1e-4)
    assert difference.compute_interval() == pytest.approx(list(expected.confidence_interval()))


def test_a_single_training_is_tested_as_one_more_seed():
    values = [0.71, 0.74, 0.72]
    actual = (build_constant_estimate([0.8]) - build_constant_estimate(values)).compute_p_value()
    assert actual == pytest.approx(stats.ttest_ind([0.8], values).pvalue, rel=1e-4)


def test_one_seed_keeps_the_percentile_interval_and_has_no_test():
    samples = np.random.default_rng(0).beta(20, 1, 1000)
    estimate = Estimate.from_seeds([0.95], [samples], 20)
    assert estimate.compute_interval() == compute_percentile_interval(samples) and estimate.compute_p_value() is None


def test_intervals_are_clipped_and_an_undefined_seed_gives_none():
    assert build_constant_estimate([0.5, 0.9]).compute_interval((0, 1)) == [0, 1]
    undefined = build_constant_estimate([0.5, np.nan])
    assert undefined.compute_interval() is None and undefined.compute_p_value() == 1
