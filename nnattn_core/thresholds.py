"""The score thresholds from which a detector's detections are accepted, and how a run stores them."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from nnattn_core.errors import InputError, format_truncated_list

THRESHOLDS_NAME = "score_thresholds.json"
DEFAULT_THRESHOLD = 0.5
SCORE_DECIMALS = 6  # as in <case>.json, so that `accepted` follows from the numbers in that file
MIN_OBJECTS = 5  # that held-out cases must have for any score to be chosen on them
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Thresholds:
    """The inclusive minimum score of each class id. `source` tells users how they were chosen."""

    by_class: dict[int, Fraction]
    source: str

    def format_summary(self, class_names: dict[int, str]) -> str:
        if len(values := set(self.by_class.values())) == 1:
            return f"Score threshold: {values.pop():g}. {self.source}"
        entries = [f"{class_names[class_id]} {value:g}" for class_id, value in self.by_class.items()]
        return f"Score thresholds: {format_truncated_list(entries, 10)}. {self.source}"

    def to_json(self) -> dict[str, Any]:
        return {"by_class": {str(class_id): value for class_id, value in self.by_class.items()}, "source": self.source}


class FrocCurve(BaseModel):
    """The out-of-fold detections of all classes that reach each of the descending `scores`, in cumulative counts."""

    case_count: Annotated[int, Field(ge=1)]
    object_count: int
    scores: list[Fraction]
    true_positives: list[int]
    false_positives: list[int]

    @model_validator(mode="after")
    def _require_equal_lengths(self) -> Self:
        if not len(self.scores) == len(self.true_positives) == len(self.false_positives):
            raise ValueError("scores, true_positives and false_positives differ in length")
        return self

    def find_rate_threshold(self, false_positives_per_scan: float) -> float:
        """Return the lowest score that stays within `false_positives_per_scan`."""
        option, rates = f"--false-positives-per-scan {false_positives_per_scan:g}", self._compute_rates()
        if not len(rates):
            raise InputError(option, "cannot be used: the run has no out-of-fold detection", "train for longer")
        if rates[0] > false_positives_per_scan:
            cause = f"is unreachable: the top out-of-fold detection on {self.case_count} case(s) is a false positive"
            raise InputError(option, cause, f"choose at least {np.ceil(1000 * rates[0]) / 1000:g}")
        return self.scores[np.count_nonzero(rates <= false_positives_per_scan) - 1]

    def find_sensitivity_threshold(self, sensitivity: float) -> float:
        """Return the highest score that reaches `sensitivity`."""
        option, detected_count = f"--sensitivity {sensitivity:g}", max(self.true_positives, default=0)
        cause = f"is unreachable: the run found {detected_count} of {self.object_count} out-of-fold object(s)"
        if not detected_count:
            raise InputError(option, cause, "train for longer, or train more folds")
        sensitivities = np.array(self.true_positives) / self.object_count
        if sensitivities[-1] < sensitivity:
            raise InputError(option, cause, f"choose at most {1000 * detected_count // self.object_count / 1000:g}")
        return self.scores[np.count_nonzero(sensitivities < sensitivity)]

    def _compute_rates(self) -> np.ndarray:
        return np.array(self.false_positives) / self.case_count


class RunThresholds(BaseModel):
    """The content of score_thresholds.json. A run without a held-out case has no `curve`."""

    thresholds: Thresholds
    curve: FrocCurve | None = None

    def select_thresholds(self, false_positives_per_scan: float | None, sensitivity: float | None) -> Thresholds:
        """Return the run's own thresholds, or the one for all classes that meets a request. At most one is given."""
        if false_positives_per_scan is None and sensitivity is None:
            return self.thresholds
        if self.curve is None:
            option = "--false-positives-per-scan" if sensitivity is None else "--sensitivity"
            remedy = (
                "repeat the run's `nnattn train` command with --device cpu if it has a finished fold other than "
                "'all', or else add --folds 0; then repeat any export"
            )
            raise InputError(option, "needs the scores of held-out cases, and this model stores none", remedy)
        if sensitivity is not None:
            value, target = self.curve.find_sensitivity_threshold(sensitivity), f"a sensitivity of {sensitivity:g}"
        else:
            assert false_positives_per_scan is not None
            value = self.curve.find_rate_threshold(false_positives_per_scan)
            target = f"at most {false_positives_per_scan:g} false positives per scan"
        source = f"Chosen for {target} on the run's {self.curve.case_count} held-out case(s)."
        return Thresholds(dict.fromkeys(self.thresholds.by_class, value), source)
