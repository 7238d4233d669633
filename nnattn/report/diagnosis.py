"""Warnings about a fold's training, from the rows of its history."""

from collections.abc import Sequence
from statistics import fmean, stdev

from nnattn_core.training.history import Row

STARVED_FRACTION, MIN_STARVED_SECONDS = 1 / 3, 10
MIN_STEPS, MIN_PROGRESS, PROGRESS_STEP_LIMIT = 50, 1 / 3, 10_000
MIN_LOSS_DECREASE = 0.02  # relative to the first losses
MIN_SCORE_GAIN = 0.05


def diagnose_loader(rows: Sequence[Row]) -> str | None:
    """Only the later half of the time counts, since the first steps wait for the loaders to start."""
    rows = [row for row in rows if "waiting_fraction" in row and "seconds" in row]
    if not rows or rows[-1]["seconds"] < MIN_STARVED_SECONDS or len(rows) < 4:
        return None
    if (fraction := fmean(row["waiting_fraction"] for row in _select_recent(rows, 0.5))) < STARVED_FRACTION:
        return None
    return (
        f"The data loader starves the device, which waits for data {fraction:.0%} of the time. Give the job more CPU "
        "cores, raise NNATTN_LOADERS, or put --cache on a local disk."
    )


def diagnose_learning(rows: Sequence[Row], step_count: int, column: str, title: str) -> str | None:
    """`column` holds the primary validation score, which has `title`. Both signs need a third of the schedule."""
    if not rows or (step := rows[-1]["step"]) < max(MIN_STEPS, min(MIN_PROGRESS * step_count, PROGRESS_STEP_LIMIT)):
        return None
    scores, chance = [row[column] for row in rows if column in row], 0.5 * column.endswith("auc")
    recent_score = fmean(scores[-3:]) if scores else chance
    # A model that was good from the start, as with --init, need not improve.
    has_progress = bool(scores) and recent_score > min(scores[0] + MIN_SCORE_GAIN, (1 + chance) / 2)
    if len(scores) >= 3 and max(scores[-3:]) < chance + MIN_SCORE_GAIN:
        cause = f"its {title} on held-out data is {scores[-1]:.2f} at step {step:,}, near that of guessing"
    elif not has_progress and _is_loss_flat([row for row in rows if "loss" in row]):
        cause = f"its loss has not decreased in {step:,} steps"
    else:
        return None
    return f"The model is not learning: {cause}. Check the labels and the learning rate, or train for longer."


def _is_loss_flat(rows: Sequence[Row]) -> bool:
    """Compare the first tenth of the steps with the last half, allowing for the noise between rows."""
    if len(rows) < 8:
        return False
    early = [row["loss"] for row in rows if row["step"] <= max(rows[-1]["step"] / 10, rows[0]["step"])]
    if len(late := [row["loss"] for row in _select_recent(rows, 0.5)]) < 2:
        return False
    # Rows of the last half differ by their trend too, so the noise is taken from successive differences.
    noise = stdev([0, *(second - first for first, second in zip(late, late[1:]))]) / 2**0.5  # noqa: RUF007
    margin = max(MIN_LOSS_DECREASE * abs(fmean(early)), 2 * noise * (1 / len(early) + 1 / len(late)) ** 0.5)
    return fmean(early) - fmean(late) < margin


def _select_recent(rows: Sequence[Row], fraction: float) -> list[Row]:
    return [row for row in rows if row["step"] >= (1 - fraction) * rows[-1]["step"]]
