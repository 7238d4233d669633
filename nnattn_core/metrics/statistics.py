"""Bootstrap intervals and paired tests, with the patient as the sampling unit."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # imports `scipy.stats` on first use

RESAMPLE_COUNT = 1000
DECIMALS = 9  # beyond these, two scores differ only by rounding error
# Metrics by name, as a function of each case's weight.
Scorer = Callable[[np.ndarray], dict[str, float]]


def to_json_number(value: float) -> float | None:
    """Convert a metric for JSON, where an undefined value is null."""
    return float(value) if np.isfinite(value) else None


def get_class_key(index: int, metric: str = "") -> str:
    """Return the key under which a scorer gives `metric`, by default the primary one, of the class at `index`."""
    return f"class_{index}{metric}"


def to_class_metrics(values: np.ndarray, metric: str = "") -> dict[str, float]:
    return {get_class_key(index, metric): value for index, value in enumerate(values.tolist())}


def draw_bootstrap_samples(scorer: Scorer, patients: Sequence[str], resample_count: int) -> dict[str, np.ndarray]:
    """Return each metric in each bootstrap sample. Patients are drawn, since one patient's scans are not independent.

    The draws depend only on `patients`, so the samples of two runs are paired.
    """
    names, patient_indices = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), resample_count)
    distinct_draws, draw_indices = np.unique(draws, axis=0, return_inverse=True)  # few patients allow few draws
    samples = [scorer(draw[patient_indices].astype(float)) for draw in distinct_draws]
    return {
        key: np.array([sample[key] if len(names) > 1 else np.nan for sample in samples])[draw_indices]
        for key in samples[0]
    }


def compute_percentile_interval(samples: np.ndarray) -> list[float] | None:
    """Return the 95% percentile interval of the samples that are not NaN."""
    defined = samples[~np.isnan(samples)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else None


def compute_intervals(scorer: Scorer, patients: Sequence[str], resample_count: int) -> dict[str, list[float] | None]:
    samples = draw_bootstrap_samples(scorer, patients, resample_count)
    return {key: compute_percentile_interval(values) for key, values in samples.items()}


def compute_patient_means(values: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """Return each patient's mean over the cases that are not NaN, sorted by patient. NaN if there is no such case."""
    patient_indices, is_valid = np.unique(patients, return_inverse=True)[1], ~np.isnan(values)
    counts = np.bincount(patient_indices, is_valid)
    return np.bincount(patient_indices, np.nan_to_num(values)) / np.where(counts > 0, counts, np.nan)


def run_signed_rank_test(differences: np.ndarray) -> tuple[float, int]:
    """Return Wilcoxon's two-sided p and the sign of the signed-rank sum. Zeros and NaN are excluded."""
    nonzero = np.nan_to_num(differences).round(DECIMALS)
    nonzero = nonzero[nonzero != 0]
    if len(nonzero) < 2:
        return 1.0, int(np.sign(nonzero.sum()))
    rank_sum = np.sign(nonzero) @ scipy.stats.rankdata(abs(nonzero))
    return float(scipy.stats.wilcoxon(nonzero).pvalue), int(np.sign(rank_sum))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()
