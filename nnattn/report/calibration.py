"""Reliability diagrams: how often the predictions of a score are true."""

import numpy as np
from matplotlib.figure import Figure

from nnattn.report.plots import render_plot

BIN_COUNT = 10


def bin_scores(scores: np.ndarray, is_true: np.ndarray) -> np.ndarray:
    """Return (3, BIN_COUNT): each bin's count, sum of scores and count of true ones. Those of several cases add up.

    The result is NaN if a score is not a probability.
    """
    if scores.min(initial=0) < 0 or scores.max(initial=0) > 1:
        return np.full((3, BIN_COUNT), np.nan)
    indices = np.minimum((scores * BIN_COUNT).astype(np.intp), BIN_COUNT - 1)
    return np.array([np.bincount(indices, weights, BIN_COUNT) for weights in (None, scores, is_true)])


def plot_calibration(bins: np.ndarray, unit: str) -> str | None:
    """Plot the result of `bin_scores`, whose items `unit` names in the plural. Return None if it has no valid score."""
    if not bins[0].sum() > 0:
        return None
    counts, score_sums, true_counts = bins[:, bins[0] > 0]
    error = np.abs(score_sums - true_counts).sum() / counts.sum()
    figure = Figure((11, 3.4), layout="constrained")
    axes, count_axes = figure.subplots(1, 2)
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=0.8)
    axes.plot(score_sums / counts, true_counts / counts, "o-")
    axes.set(title=f"Calibration error {error:.3f}", xlabel="Mean score", ylabel=f"Fraction of {unit} that are true")
    count_axes.bar((np.arange(BIN_COUNT) + 0.5) / BIN_COUNT, bins[0], 0.9 / BIN_COUNT, log=True)
    count_axes.set(title=f"{counts.sum():,.0f} {unit}", xlabel="Score", ylabel="Count", xlim=(0, 1))
    count_axes.set_ylim(0.5, max(1.5 * counts.max(), 12))
    return render_plot(figure)
