"""Keeping report.html current while a run trains.

Each process of the run writes its own status file, and renders the page from the files of all. So any of them may
be on another node, or be killed.
"""

import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from nnattn.report.pages import update_run_report
from nnattn.report.progress import Status, get_error_path, is_fresh, lock_report, read_statuses
from nnattn.report.thumbnails import render_example
from nnattn_core.errors import InputError
from nnattn_core.files import list_directory, write_json, write_text
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.directory import open_run_results
from nnattn_core.progress import describe_current_task, print_status
from nnattn_core.runs import JOB_DIRECTORY_NAME, Run
from nnattn_core.training.examples import Example

FIRST_UPDATE_SECONDS, MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 1, 5, 30
TIME_FRACTION = 0.005


class LiveReport:
    """The training thread sets `activity`, `folds`, `stage_count` and `examples`, and another thread shows them.

    Unless `is_enabled`, as on ranks other than 0, nothing is written.
    """

    def __init__(self, run: Run, evaluator: Any, dataset_name: str, model: str, is_enabled: bool = True) -> None:
        self.run, self.evaluator, self.is_enabled = Run(run.path.absolute()), evaluator, is_enabled
        self.heading = {"name": dataset_name, "model": model}
        self.status_path = self.run.progress_directory / f"status_{uuid.uuid4().hex}.json"
        self.activity, self.stage_count, self.has_warned, self.has_written = "Checking the data", 1, False, False
        self.folds: Sequence[str] = ()
        self.fold: str | None = None
        self.examples: Sequence[Example] = ()
        self.rendered: tuple[Sequence[Example], list[dict[str, Any]]] = ((), [])

    @contextmanager
    def keep_updated(self) -> Iterator[None]:
        """Update the page regularly. If the block ends before the run is created, leave no file behind."""
        if not self.is_enabled:
            yield
            return
        new_directories = [path for path in (self.run.path, *self.run.path.parents) if not path.exists()]
        stop_event = threading.Event()
        (thread := threading.Thread(target=self._update_regularly, args=[stop_event], daemon=True)).start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            with suppress(OSError, InputError):  # it must not hide the block's own error
                if self.has_written:
                    self._finish_page()
                for path in new_directories:
                    path.rmdir()  # only if it is empty

    @contextmanager
    def follow_fold(self, fold: str, stage_count: int) -> Iterator[None]:
        """The caller holds the fold's lock, so another status of this fold is that of a killed process."""
        self.fold, self.stage_count, self.activity = fold, stage_count, f"Preparing fold {fold}"
        if self.is_enabled:
            for path, status in read_statuses(self.run).items():
                if path != self.status_path and (status.fold == fold or not is_fresh(status)):
                    path.unlink(missing_ok=True)
            get_error_path(self.run, fold).unlink(missing_ok=True)
            self.update_page()
        try:
            yield
        except Exception as error:
            # Other messages may hold paths of the data, which can name patients.
            is_own = isinstance(error, InputError) and error.problems[0].where.endswith(f"fold_{fold}")
            cause = error.problems[0].cause if is_own and isinstance(error, InputError) else "see the terminal or log"
            if self.is_enabled:
                with suppress(OSError):
                    write_text(get_error_path(self.run, fold), f"It stopped with an error: {cause}.")
            raise
        self.folds, self.examples, self.activity = [name for name in self.folds if name != fold], (), "Scoring"

    def update_page(self) -> None:
        """A failure is reported once, and does not stop the training."""
        try:
            if (examples := self.examples) is not self.rendered[0]:
                self.rendered = examples, list(map(render_example, examples))
            activity = describe_current_task() or self.activity
            status = Status(time.time(), activity, self.folds, self.fold, self.stage_count, self.rendered[1])
            with lock_report(self.run):
                self.has_written = True
                write_json(self.status_path, status._asdict())
                self._write_page(status)
        except (OSError, InputError) as error:
            if not self.has_warned:
                self.has_warned = True
                print_status(f"Warning: the report is not updated. {error}")

    def _update_regularly(self, stop_event: threading.Event) -> None:
        interval: float = FIRST_UPDATE_SECONDS
        while not stop_event.wait(interval):
            start_time = time.thread_time()
            self.update_page()
            cost = time.thread_time() - start_time
            interval = min(max(cost / TIME_FRACTION, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)

    def _write_page(self, status: Status | None) -> None:
        output = OutputDirectory(self.run.path)
        if not output.record.read_properties().get("is_run"):
            output = open_run_results(self.run.path)
        with output.guard_writes():
            update_run_report(self.run, self.evaluator, status, **self.heading)

    def _finish_page(self) -> None:
        with lock_report(self.run):
            self.status_path.unlink(missing_ok=True)
            has_others = any(map(is_fresh, read_statuses(self.run).values()))
            if self.run.exists or has_others or (self.run.path / JOB_DIRECTORY_NAME).exists():
                return self._write_page(None)
            (output := OutputDirectory(self.run.path)).remove_files([self.run.report.name])
        if not list_directory(self.run.path):
            for directory in (output.record.path, self.run.progress_directory):
                shutil.rmtree(directory)
