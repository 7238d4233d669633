"""LUNA16's metric: matching by centre distance, with excluded findings that are neither true nor false positives."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from nnattn_core.metrics.detection import FALSE_POSITIVE_RATES, RankedDetections
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, compute_intervals, to_json_number

MAX_MARKS = 100
UNMEASURED_MM = 10.0  # for findings whose diameter is given as -1


def _keep_top_marks(marks: np.ndarray, cap: int) -> np.ndarray:
    """As in the challenge's script, marks that tie with the first one over `cap` are dropped too."""
    return marks[marks[:, 3] > np.sort(marks[:, 3])[-cap - 1]] if len(marks) > cap else marks


def _is_within_radius(findings: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Return whether each mark is within each finding's radius, as (findings, marks)."""
    radii = np.where(findings[:, 3] < 0, UNMEASURED_MM, findings[:, 3]) / 2
    return cdist(findings[:, :3], marks[:, :3], "sqeuclidean") < radii[:, None] ** 2


class MarkMatches(NamedTuple):
    """One scan's `nodules`, the highest score of the marks on each or NaN, and the marks that are false positives."""

    nodules: np.ndarray
    nodule_scores: np.ndarray
    false_marks: np.ndarray
    counts: dict[str, int]


def match_marks(marks: np.ndarray, nodules: np.ndarray, excluded: np.ndarray, cap: int = MAX_MARKS) -> MarkMatches:
    """Each array has rows of x, y, z in millimetres, followed by a mark's score or a finding's diameter.

    One mark may match several nodules.
    """
    top_marks = _keep_top_marks(marks, cap)
    hits = _is_within_radius(nodules, top_marks)
    is_unmatched, is_excluded = ~hits.any(0), _is_within_radius(excluded, top_marks).any(0)
    nodule_scores = np.array([top_marks[row, 3].max() if row.any() else np.nan for row in hits])
    counts = {
        "found": int(hits.any(1).sum()),
        "false_positives": int((is_unmatched & ~is_excluded).sum()),
        "repeated": int(hits.sum() - hits.any(1).sum()),
        "ignored": int((is_unmatched & is_excluded).sum()),
        "over_cap": len(marks) - len(top_marks),
    }
    return MarkMatches(nodules, nodule_scores, top_marks[is_unmatched & ~is_excluded], counts)


def summarise_luna16(matches: Sequence[MarkMatches], patients: Sequence[str]) -> dict[str, Any]:
    counts, scored = Counter[str](), []
    for scan, scan_matches in enumerate(matches):
        scored += [(score, scan, 1) for score in scan_matches.nodule_scores if not np.isnan(score)]
        scored += [(score, scan, 0) for score in scan_matches.false_marks[:, 3]]
        counts.update(scan_matches.counts)
    scores, scans, true = np.array(sorted(scored, reverse=True)).reshape(-1, 3).T
    nodule_scans = np.repeat(np.arange(len(matches)), [len(scan_matches.nodules) for scan_matches in matches])
    ranking = RankedDetections(scores, scans.astype(int), true[None] == 1, true[None] == 0, nodule_scans)
    rates = [f"{rate:g}" for rate in FALSE_POSITIVE_RATES]

    def compute_metrics(weights: np.ndarray) -> dict[str, float]:
        sensitivities = np.interp(FALSE_POSITIVE_RATES, *ranking.compute_froc_curve(weights)[:2])
        return {"froc": sensitivities.mean(), **dict(zip(rates, sensitivities))}

    values = compute_metrics(np.ones(len(matches)))
    return {
        "froc": to_json_number(values["froc"]),
        "sensitivity": {rate: to_json_number(values[rate]) for rate in rates},
        "objects": len(nodule_scans),
        "cases": len(matches),
        "convention": "luna16",
        "intervals": compute_intervals(compute_metrics, patients, RESAMPLE_COUNT),
        "marks": dict(counts),
    }
