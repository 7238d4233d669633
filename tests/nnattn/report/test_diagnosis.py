import numpy as np
import pytest

from nnattn.report.curves import build_chart, compute_ticks
from nnattn.report.diagnosis import diagnose_learning, diagnose_loader

PROGRESS = np.linspace(0.01, 1, 100)
NOISE = np.random.default_rng(0).normal(0, 0.05, 100)


def build_history(**columns):
    values = {"step": 10 * np.arange(1, 101), "seconds": 60 * PROGRESS} | columns
    return [dict(zip(values, row)) for row in np.column_stack(np.broadcast_arrays(*values.values())).tolist()]


@pytest.mark.parametrize(
    ("loss", "scores", "expected"),
    [
        (1 - PROGRESS, {"val_dice": 0.8 * PROGRESS}, None),
        (-0.2 - PROGRESS / 2, {}, None),
        (-0.8, {"val_dice": 0.9}, None),
        (1 + PROGRESS, {"val_auc": 0.5 + PROGRESS / 5}, None),
        (1, {}, "loss has not decreased"),
        (1, {"val_dice": 0.1}, "loss has not decreased"),
        (1 - PROGRESS, {"val_dice": 0.01}, "near that of guessing"),
        (1 - PROGRESS, {"val_auc": 0.51}, "near that of guessing"),
    ],
)
def test_only_a_model_that_does_not_learn_is_named(loss, scores, expected):
    rows, column = build_history(loss=loss + NOISE, **scores), next(iter(scores), "val_dice")
    message = diagnose_learning(rows, 1000, column, "score")
    assert message is None if expected is None else expected in message
    assert diagnose_learning(rows[:30], 1000, column, "score") is None


def test_a_starved_device_is_named_but_not_the_start_of_the_loaders():
    assert "60% of the time" in diagnose_loader(build_history(waiting_fraction=0.6))
    assert diagnose_loader(build_history(waiting_fraction=np.where(PROGRESS < 0.3, 1, 0.05))) is None


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.93, 0.41), (0, 0), (5, 5), (0, 3e-4), (0, 250_000)])
def test_ticks_enclose_their_range(low, high):
    ticks = compute_ticks(low, high)
    assert 2 <= len(ticks) <= 8 and ticks[0] <= low and high <= ticks[-1] * (1 + 1e-9)


def test_a_chart_omits_missing_and_infinite_values():
    rows = [{"step": 1, "loss": 1.0}, {"step": 2}, {"step": 3, "loss": np.inf}, {"step": 4, "loss": 0.0}]
    assert build_chart("", "loss", {"0": rows, "1": []}).points_by_fold == {"0": [(70, 0), (280, 130)]}
    assert build_chart("", "val_dice", {"0": rows}) is None
