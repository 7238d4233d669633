"""Intervals and tests that cover both the choice of patients and the variance between trainings.

A few seeds estimate their variance poorly. Resampling them ignores that, and Welch's degrees of freedom overrate them,
so both call equal models different too often. Banerjee's interval weights each variance by its own t quantile instead,
which holds the level at any ratio of the variances. `benchmarks/seed_errors.py` simulates it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # imports its subpackages on first use

from nnattn_core.metrics.statistics import DECIMALS, compute_percentile_interval

SIGNIFICANCE_LEVEL = 0.05
MIN_P_VALUE = 1e-12


class VarianceTerm(NamedTuple):
    variance: float
    degrees_of_freedom: int


@dataclass(frozen=True)
class Estimate:
    """A metric's mean over seeds, or the difference of two such means.

    `samples` has its value in each bootstrap sample of the patients. `seed_terms` is empty for single trainings.
    """

    value: float
    samples: np.ndarray
    patient_count: int
    seed_terms: tuple[VarianceTerm, ...] = ()

    @staticmethod
    def from_seeds(values: Sequence[float], samples: Sequence[np.ndarray], patient_count: int) -> "Estimate":
        """The seeds' `samples` must be of the same draws of patients."""
        count = len(values)
        terms = (VarianceTerm(float(np.var(values, ddof=1)) / count, count - 1),) if count > 1 else ()
        return Estimate(float(np.mean(values)), np.mean(samples, axis=0), patient_count, terms)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Patients are paired and seeds are not. A single training is taken to vary like the other model's."""
        terms = self.seed_terms + other.seed_terms
        if len(terms) == 1:
            variance, degrees = terms[0]
            terms = (VarianceTerm(variance * (degrees + 2), degrees),)  # s² / n + s², with n = degrees + 1
        samples = (self.samples - other.samples).round(DECIMALS)
        return Estimate(round(self.value - other.value, DECIMALS), samples, self.patient_count, terms)

    def compute_interval(self, limits: tuple[float, float] = (-math.inf, math.inf)) -> list[float] | None:
        """Return the 95% interval. It contains the patients' percentile interval, and equals it without seeds."""
        interval = compute_percentile_interval(self.samples)
        if interval is None or not self.seed_terms:
            return interval
        if not math.isfinite(radius := _compute_radius(self._list_terms(), SIGNIFICANCE_LEVEL)):
            return None
        return np.clip([min(interval[0], self.value - radius), max(interval[1], self.value + radius)], *limits).tolist()

    def compute_p_value(self) -> float | None:
        """Return the two-sided level at which the interval's radius reaches zero. None for single trainings."""
        if not self.seed_terms:
            return None
        terms = self._list_terms()

        def compute_margin(log_level: float) -> float:
            return abs(self.value) - _compute_radius(terms, math.exp(log_level))

        if not self.value or not compute_margin(0) > 0:  # also if it is NaN
            return 1.0
        if compute_margin(math.log(MIN_P_VALUE)) >= 0:
            return MIN_P_VALUE
        return math.exp(scipy.optimize.brentq(compute_margin, math.log(MIN_P_VALUE), 0, xtol=1e-6))

    def _list_terms(self) -> list[VarianceTerm]:
        """The noise of one seed on one patient enters both kinds of term, which errs towards a wider interval."""
        defined, degrees = self.samples[~np.isnan(self.samples)], self.patient_count - 1
        variance = float(defined.var()) * self.patient_count / degrees if len(defined) and degrees else math.nan
        return [VarianceTerm(variance, degrees), *self.seed_terms]


def _compute_radius(terms: Sequence[VarianceTerm], level: float) -> float:
    return math.sqrt(sum(variance * scipy.special.stdtrit(degrees, level / 2) ** 2 for variance, degrees in terms))
