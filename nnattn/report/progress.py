"""The state of a run's training, from the files of all its processes, as the context of training.html."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from nnattn.report.curves import Chart, build_chart, get_fold_colour
from nnattn.report.diagnosis import diagnose_learning, diagnose_loader
from nnattn_core.errors import InputError
from nnattn_core.files import read_json, read_text
from nnattn_core.locks import lock_directory
from nnattn_core.runs import Fold, Run
from nnattn_core.training.history import VALIDATION_PREFIX, Row, build_rows, get_loss_column, read_rows

STALE_SECONDS = 90
MAX_PLOTTED_ROWS = 150


class Status(NamedTuple):
    """The heartbeat of one process. It is training `fold`, if any, and has yet to finish `folds`."""

    time: float
    activity: str
    folds: Sequence[str] = ()
    fold: str | None = None
    stage_count: int = 1
    examples: Sequence[dict[str, Any]] = ()


class FoldProgress(NamedTuple):
    """`state` is one of running, waiting, trained and stopped."""

    name: str
    state: str
    rows: list[Row]
    step_count: int
    warnings: list[str]

    @property
    def colour(self) -> str:
        return get_fold_colour(self.name)

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    def get_latest(self, column: str) -> float | None:
        return next((row[column] for row in reversed(self.rows) if column in row), None)

    def measure_step_seconds(self) -> float | None:
        """Return the time of a step in the later half of the rows, validation included."""
        if len(rows := [row for row in self.rows if "seconds" in row]) < 2:
            return None
        middle, last = rows[(len(rows) - 1) // 2], rows[-1]
        return (last["seconds"] - middle["seconds"]) / max(last["step"] - middle["step"], 1)


def lock_report(run: Run) -> AbstractContextManager[None]:
    """Lock report.html and its checksum. `Run.lock` would not do, since planning and scoring hold it for minutes."""
    run.progress_directory.mkdir(parents=True, exist_ok=True)
    return lock_directory(run.progress_directory)


def get_error_path(run: Run, fold: str) -> Path:
    return run.progress_directory / f"error_{fold}.txt"


def read_statuses(run: Run) -> dict[Path, Status]:
    statuses = {}
    for path in sorted(run.progress_directory.glob("status_*.json")):
        with suppress(InputError, TypeError):  # its process has just ended, or is of another version
            statuses[path] = Status(**read_json(path))
    return statuses


def is_fresh(status: Status) -> bool:
    return time.time() - status.time < STALE_SECONDS


def _is_trained(fold: Fold) -> bool:
    return fold.history.exists() or fold.weights.exists() or fold.predictions.exists()


def describe_training(run: Run, evaluator: Any, own_status: Status | None = None) -> dict[str, Any]:
    """`evaluator` is the task's `TaskEvaluator`, which has the titles. `own_status` is that of the calling process."""

    def has_work(status: Status) -> bool:  # otherwise it may be of a process that was killed before this one began
        return bool(status.fold) or any(not _is_trained(run.get_fold(name)) for name in status.folds)

    statuses = list(filter(has_work, filter(is_fresh, read_statuses(run).values())))
    statuses = statuses or ([own_status] if own_status else [])
    content = run.read() if run.exists else {}
    plan_steps = content["plan"]["steps"]["value"] if content else 0
    metric, title = next(iter(evaluator.metric_titles.items()))
    names = {fold.name for fold in run.list_folds()}.union(*(status.folds for status in statuses))
    folds = [
        _describe_fold(run, run.get_fold(name), statuses, plan_steps, VALIDATION_PREFIX + metric, title)
        for name in sorted(names, key=lambda name: (not name.isdecimal(), len(name), name))
    ]
    active = sorted((status for status in statuses if status.fold), key=lambda status: status.fold or "")
    return {
        "activities": list(dict.fromkeys(status.activity for status in active or statuses)),
        "time": time.time(),
        "time_text": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "stale_seconds": STALE_SECONDS,
        "seconds_left": _estimate_seconds_left(folds, content.get("request", {}).get("seconds")),
        "folds": folds if content else [],
        "score_column": VALIDATION_PREFIX + metric,
        "score_title": title,
        "class_scores": _collect_class_scores(folds, f"{VALIDATION_PREFIX}{metric}/"),
        "charts": _build_charts({fold.name: fold.rows for fold in folds}, evaluator),
        "example_status": next((status for status in active if status.examples), None),
    }


def _describe_fold(
    run: Run, fold: Fold, statuses: Sequence[Status], plan_steps: int, column: str, title: str
) -> FoldProgress:
    rows = read_rows(fold.history_table, MAX_PLOTTED_ROWS)
    if not rows and fold.history.exists():  # trained by nnattn 0.2.0
        history = read_json(fold.history)
        rows = build_rows(history | {"measurements": [{"step": plan_steps, "seconds": history["seconds"]}]})
    state = "trained" if _is_trained(fold) else "stopped"
    if any(status.fold == fold.name for status in statuses):
        state = "running"
    elif state == "stopped" and any(fold.name in status.folds for status in statuses):
        state = "waiting"
    stage = int(rows[-1].get("stage", 1)) if rows else 1
    # Each stage of a cascade starts from new weights.
    stage_rows = [
        row | {"step": row["step"] - (stage - 1) * plan_steps} for row in rows if row.get("stage", 1) == stage
    ]
    warnings = [diagnose_loader(stage_rows), diagnose_learning(stage_rows, plan_steps, column, title)]
    with suppress(InputError):
        warnings.append(read_text(get_error_path(run, fold.name)))
    stage_count = max([stage, *(status.stage_count for status in statuses)])
    return FoldProgress(fold.name, state, rows, stage_count * plan_steps, list(filter(None, warnings)))


def _estimate_seconds_left(folds: Sequence[FoldProgress], fold_seconds: float | None) -> float | None:
    """The waiting folds are divided among as many processes as are running now. `fold_seconds` is that of --time."""
    rates = {fold.name: rate for fold in folds if (rate := fold.measure_step_seconds())}
    pending = [fold for fold in folds if fold.state in ("running", "waiting") and fold.step < fold.step_count]
    if not pending or not (rates or fold_seconds):
        return None
    default_rate = fmean(rates.values()) if rates else (fold_seconds or math.nan) / pending[0].step_count
    loads: dict[str, list[float]] = {"running": [], "waiting": []}
    for fold in pending:
        loads[fold.state].append((fold.step_count - fold.step) * rates.get(fold.name, default_rate))
    end_times = loads["running"] + [0.0] * (
        max(1, sum(fold.state == "running" for fold in folds)) - len(loads["running"])
    )
    for seconds in loads["waiting"]:
        end_times[end_times.index(min(end_times))] += seconds
    return max(end_times)


def _collect_class_scores(folds: Sequence[FoldProgress], prefix: str) -> dict[str, float]:
    """Return each class's latest score, as a mean over the folds whose sample has the class."""
    columns = dict.fromkeys(
        column for fold in folds for row in fold.rows for column in row if column.startswith(prefix)
    )
    return {
        column.removeprefix(prefix): fmean(value for fold in folds if (value := fold.get_latest(column)) is not None)
        for column in columns
    }


def _build_charts(rows_by_fold: dict[str, list[Row]], evaluator: Any) -> list[Chart]:
    specifications = [
        *((f"Validation {title}", VALIDATION_PREFIX + key, (0, 1)) for key, title in evaluator.metric_titles.items()),
        *((f"{title} loss", get_loss_column(term), ()) for term, title in evaluator.loss_titles.items()),
        ("Learning rate", "learning_rate", (0,)),
        ("Steps per second", "steps_per_second", (0,)),
        ("Fraction of time waiting for data", "waiting_fraction", (0, 1)),
    ]
    charts = (build_chart(title, column, rows_by_fold, included) for title, column, included in specifications)
    return list(filter(None, charts))
