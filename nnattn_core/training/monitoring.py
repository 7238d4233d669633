"""The callbacks between training steps: history, validation, divergence checks, checkpoints and signals."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nnattn_core.errors import InputError
from nnattn_core.io.checkpoints import read_tensors, write_tensors
from nnattn_core.training import ranks
from nnattn_core.training.examples import Example
from nnattn_core.training.history import Row, build_rows
from nnattn_core.training.optimizers import compute_learning_rate_factor
from nnattn_core.training.validation import ValidationSchedule, Validator

if TYPE_CHECKING:
    from nnattn_core.training.loop import LossTerms, StepModule

HISTORY_ROWS = 100
PUBLISH_INTERVAL_SECONDS, PUBLISH_TIME_FRACTION = 2, 0.005
SNAPSHOT_FRACTIONS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 1)
MAX_CONSECUTIVE_OVERFLOWS = 50  # by then the loss scale has been halved to almost 0
TERMINATED_STATUS = 128 + signal.SIGTERM
Publisher = Callable[[list[Row], Sequence[Example]], None]


class IdleTimer:
    """Measures how long the device waits for a batch. It also keeps the host at most one step ahead of a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.request_time = self.record_time()

    def record_time(self) -> Any:
        if self.on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return perf_counter()

    def measure_idle_seconds(self, arrival_time: Any) -> float:
        """Return the time from `request_time` to the batch's arrival. Call it once the step is queued."""
        if not self.on_gpu:
            return arrival_time - self.request_time
        arrival_time.synchronize()
        return self.request_time.elapsed_time(arrival_time) / 1000


class TrainingHooks(NamedTuple):
    """`probe(network)` is stored in the history at a few steps.

    `publish` receives all rows so far and the latest examples: before the first step, and then as rows are added.
    """

    probe: Callable[[torch.nn.Module], Any] | None = None
    validator: Validator | None = None
    publish: Publisher | None = None


class Monitor:
    """Records the history, and saves a checkpoint every `interval_seconds` and on SIGINT or SIGTERM.

    `history["losses"]` depends only on the steps. `history["measurements"]` has their times and validation scores.
    """

    def __init__(self, module: "StepModule", checkpoint: Path, interval_seconds: float, hooks: TrainingHooks) -> None:
        self.module, self.step_count, self.checkpoint, self.hooks = module, module.config.steps, checkpoint, hooks
        self.history: dict[str, Any] = {"seconds": 0.0, "waiting_seconds": 0.0, "losses": [], "snapshots": []}
        self.interval_seconds, self.interrupted, self.terminated = interval_seconds, False, False
        self.validation = ValidationSchedule(hooks.validator if ranks.is_rank_zero() else None, self.step_count)
        self.pending_losses: list[LossTerms] = []
        self.overflow_count, self.score_note = 0, ""
        self.logging_seconds, self.next_publish_time, self.has_new_rows = 0.0, 0.0, False
        self.step_end_time = self.save_time = perf_counter()

    def record_step(self, losses: "LossTerms", idle_seconds: float) -> bool:
        """Return whether any rank has received a stop signal."""
        if ranks.state.world_size > 1:
            losses = dict(zip(losses, ranks.all_reduce_mean(torch.stack([loss.float() for loss in losses.values()]))))
        self.pending_losses.append(losses)
        self.history["waiting_seconds"] += idle_seconds
        # A signal reaches each rank at a different time, and all must stop after the same step.
        interrupted, terminated = ranks.all_reduce_max(self.interrupted, self.terminated)
        step, should_stop = self.module.steps_done, bool(interrupted or terminated)
        interval = min(max(self.step_count // HISTORY_ROWS, 1), 500)
        # Powers of two give a long run its first rows early.
        if step % interval == 0 or step == self.step_count or (step < interval and step.bit_count() == 1):
            self._record_row(may_validate=True)
        self.record_snapshot()
        self._advance_clock()
        if should_stop or perf_counter() - self.save_time > self.interval_seconds:
            self.save_checkpoint()
        if self.has_new_rows and (should_stop or step == self.step_count or perf_counter() > self.next_publish_time):
            self._publish_history()
        self.interrupted |= bool(interrupted)
        self.terminated |= bool(terminated)
        return should_stop

    def describe_progress(self) -> str:
        loss = f"loss {self.history['losses'][-1]['loss']:.2f}, " if self.history["losses"] else ""
        return (
            f"{loss}{self.score_note}{self.history['waiting_seconds'] / self.history['seconds']:.0%} waiting for data"
        )

    def record_snapshot(self) -> None:
        step, probe = self.module.steps_done, self.hooks.probe
        if probe and step in (0, *(round(fraction * self.step_count) for fraction in SNAPSHOT_FRACTIONS)):
            self.history["snapshots"].append({"step": step, "maps": probe(self.module.network)})

    def _advance_clock(self) -> None:
        previous_time, self.step_end_time = self.step_end_time, perf_counter()
        self.history["seconds"] += self.step_end_time - previous_time

    def _start_row(self) -> None:
        self.row_start = self.history["seconds"], self.history["waiting_seconds"]

    def _record_row(self, may_validate: bool) -> None:
        if not (row_steps := len(self.pending_losses)):
            return
        module, history, scores = self.module, self.history, {}
        self._record_losses()
        self._advance_clock()
        row_seconds = max(history["seconds"] - self.row_start[0], 1e-9)
        if may_validate and self.validation.is_due(module.steps_done, history["seconds"]):
            scores = self.validation.validate_network(module.network, module.device)
            self.score_note = "".join(f"{name} {value:.2f}, " for name, value in list(scores.items())[:1])
            self._advance_clock()
        factor = compute_learning_rate_factor(module.config, module.steps_done - 1)
        measurement = {
            "step": module.steps_done,
            "learning_rate": module.config.learning_rate * factor,
            "steps_per_second": row_steps / row_seconds,
            "waiting_fraction": min((history["waiting_seconds"] - self.row_start[1]) / row_seconds, 1.0),
            "seconds": history["seconds"],
            "validation_seconds": self.validation.seconds,
            "logging_seconds": self.logging_seconds,
        }
        history["measurements"].append(measurement | scores)
        self.has_new_rows = True
        self._start_row()

    def _publish_history(self) -> None:
        start_time, self.has_new_rows = perf_counter(), False
        if self.hooks.publish and ranks.is_rank_zero():
            self.hooks.publish(build_rows(self.history), self.validation.examples)
        cost = perf_counter() - start_time
        self.logging_seconds += cost
        self.next_publish_time = start_time + min(max(PUBLISH_INTERVAL_SECONDS, cost / PUBLISH_TIME_FRACTION), 120)

    def _record_losses(self) -> None:
        """Losses are read in bulk, because each read synchronises the host with the device."""
        module, names = self.module, list(self.pending_losses[0])
        values = torch.stack([row[name].float() for row in self.pending_losses for name in names])
        # Queued before the first read, so that a GPU is still busy with the step during these many launches.
        weights_finite = torch.stack([weight.isfinite().all() for weight in module.network.parameters()]).all()
        rows = values.view(-1, len(names)).cpu()
        self.pending_losses.clear()
        is_finite = rows[:, 0].isfinite()
        diverged = not is_finite.all()
        if module.scaler.is_enabled():  # the scaler has skipped each step that overflowed
            for finite in is_finite.tolist():
                self.overflow_count = 0 if finite else self.overflow_count + 1
            diverged = self.overflow_count >= min(MAX_CONSECUTIVE_OVERFLOWS, self.step_count)
        if diverged or not weights_finite:
            loss = rows[:, 0].mean().item() if weights_finite else "nan"
            cause = f"the loss became {loss} by step {module.steps_done}"
            cause += "; its checkpoint holds the last good weights" * self.checkpoint.exists()
            raise InputError(self.checkpoint.parent, cause, "start a new run with a lower --set learning_rate")
        if is_finite.any():
            means = dict(zip(names, rows[is_finite].mean(0).tolist()))
            self.history["losses"].append({"step": module.steps_done, **means})

    def save_checkpoint(self) -> None:
        self._record_row(may_validate=False)
        if ranks.is_rank_zero():
            write_tensors(self.checkpoint, self.module.state_dict() | {"history": self.history})
        self.save_time = perf_counter()

    def restore_checkpoint(self) -> None:
        remedy = "delete it to train this fold from the start"
        state = ranks.broadcast_from_rank_zero(
            lambda: read_tensors(self.checkpoint, remedy) if self.checkpoint.exists() else None
        )
        if state is None:
            self.record_snapshot()
        else:
            self.module.load_state_dict(state)
            self.history = state["history"]
        for row in self.history.setdefault("measurements", [])[-1:]:
            self.validation.seconds, self.logging_seconds = row["validation_seconds"], row["logging_seconds"]
        self._start_row()
        self._publish_history()  # which drops the rows that a killed process wrote after its checkpoint
        self.step_end_time = self.save_time = perf_counter()


@contextmanager
def defer_stop_signals(monitor: Monitor) -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the step ends and is saved. A second SIGINT takes effect immediately."""

    def handle_signal(number: int, _: object) -> None:
        if number == signal.SIGINT:
            monitor.interrupted = True
            signal.signal(number, previous_handlers[number])
        else:
            monitor.terminated = True

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread can set a handler
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if monitor.terminated:
        raise SystemExit(TERMINATED_STATUS)
    if monitor.interrupted:
        raise KeyboardInterrupt
