"""Passing history rows to TensorBoard's event files and to the user's Lightning loggers."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnattn_core.process_state import preserve_rng_state
from nnattn_core.progress import print_status
from nnattn_core.training.history import Row

EVENT_SUFFIX = ".nnattn"


def to_metrics(row: Row, prefix: str = "") -> dict[str, float]:
    """Loggers restrict the characters of a key. The others are written as codes, so that no two classes collide."""

    def encode_character(match: re.Match[str]) -> str:
        return "_" if match[0] == " " else f"_{ord(match[0]):x}_"

    return {prefix + re.sub(r"[^\w./-]", encode_character, key): value for key, value in row.items() if key != "step"}


class EventFile:
    """The one TensorBoard event file of a fold. It replaces that of an earlier attempt, whose last steps may be lost.

    Fabric's `TensorBoardLogger` would write through a `multiprocessing.Queue`. That fixes the process's start method,
    starts a resource tracker, and leaks semaphores when a job is killed. This is the writer behind that queue.
    """

    def __init__(self, directory: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        for path in directory.glob(f"events.out.tfevents.*{EVENT_SUFFIX}"):
            path.unlink()
        self.writer = EventsWriter(str(directory.absolute() / "events"), EVENT_SUFFIX)
        self.last_step = 0.0

    def append_rows(self, rows: Sequence[Row]) -> None:
        """Write those of `rows` that follow the last call's. The last one is dated now."""
        from tensorboardX.proto.event_pb2 import Event

        start_time = time.time() - (rows[-1].get("seconds", 0) if rows else 0)
        for row in (row for row in rows if row["step"] > self.last_step):
            values = [{"tag": tag, "simple_value": value} for tag, value in to_metrics(row).items()]
            wall_time, self.last_step = start_time + row.get("seconds", 0), row["step"]
            self.writer.write_event(Event(wall_time=wall_time, step=row["step"], summary={"value": values}))
        self.writer.flush()

    def close(self) -> None:
        with suppress(OSError):  # `append_rows` has already raised it
            self.writer.close()


class LoggerGroup:
    """The user's loggers. One that raises is reported once, and does not stop the training."""

    def __init__(self, loggers: Sequence[Any]) -> None:
        self.loggers = loggers
        self.last_steps: dict[str, float] = {}
        self.failed_ids: set[int] = set()

    def skip_rows(self, fold: str, rows: Sequence[Row]) -> None:
        """Take `rows` as logged by an earlier call."""
        self.last_steps[fold] = rows[-1]["step"] if rows else 0

    def log_rows(self, fold: str, rows: Sequence[Row]) -> None:
        """Log those of `rows` that follow the last call's for `fold`."""
        if self.loggers and (rows := [row for row in rows if row["step"] > self.last_steps.get(fold, 0)]):
            for row in rows:
                self._call_loggers("log_metrics", to_metrics(row, f"fold_{fold}/"), row["step"])
            self._call_loggers("save")
            self.skip_rows(fold, rows)

    def _call_loggers(self, method: str, *arguments: Any) -> None:
        for logger in self.loggers:
            try:
                with preserve_rng_state(), suppress(NotImplementedError):  # CSVLogger has no hyperparameters
                    getattr(logger, method)(*arguments)
            except Exception as error:  # each service's client has its own exception types
                if id(logger) not in self.failed_ids:
                    self.failed_ids.add(id(logger))
                    print_status(f"Warning: {type(logger).__name__}.{method} raised {error!r}. Training continues.")

    @contextmanager
    def open_experiment(self, hyperparameters: Mapping[str, Any]) -> Iterator[None]:
        self._call_loggers("log_hyperparams", dict(hyperparameters))
        status = "failed"
        try:
            yield
            status = "success"
        finally:
            self._call_loggers("finalize", status)
