"""Writing a fold's history as it trains: to history.csv, TensorBoard's events, the user's loggers and the report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from nnattn.engine.config import TrainingConfig
from nnattn.engine.context import prepare_directories
from nnattn.report.live import LiveReport
from nnattn_core.errors import InputError
from nnattn_core.outputs import OutputDirectory
from nnattn_core.progress import print_status
from nnattn_core.runs import Fold, Run
from nnattn_core.training import ranks
from nnattn_core.training.examples import Example
from nnattn_core.training.history import CUMULATIVE_COLUMNS, Row, read_rows, write_rows
from nnattn_core.training.loggers import EventFile, LoggerGroup
from nnattn_core.training.monitoring import Publisher


@dataclass(frozen=True)
class Tracker:
    """On ranks other than 0, it writes nothing."""

    run: Run
    report: LiveReport
    loggers: LoggerGroup
    warnings: set[str] = field(default_factory=set)

    @contextmanager
    def track_stage(self, fold: Fold, index: int, stage_count: int, step_count: int) -> Iterator[Publisher | None]:
        """Yield the `publish` function of `fit`. A cascade's stage `index` continues the rows of the earlier ones."""
        if not ranks.is_rank_zero():
            yield None
            return
        first_step = index * step_count
        earlier_rows = [row for row in read_rows(fold.history_table) if row["step"] <= first_step] if index else []
        offsets = {column: row.get(column, 0) for row in earlier_rows[-1:] for column in CUMULATIVE_COLUMNS}
        offsets["step"] = first_step
        self.loggers.last_steps.pop(fold.name, None)

        def publish_rows(stage_rows: list[Row], examples: Sequence[Example]) -> None:
            stage = {"stage": index + 1} if stage_count > 1 else {}
            rows = earlier_rows + [
                row | {column: row[column] + offsets[column] for column in offsets.keys() & row.keys()} | stage
                for row in stage_rows
            ]
            self.report.examples = examples
            self._try_writing("history.csv", lambda: self._write_table(fold, rows))
            self._try_writing("TensorBoard's event file", lambda: events.append_rows(rows))
            if fold.name not in self.loggers.last_steps:  # the first call has the rows of the checkpoint
                self.loggers.skip_rows(fold.name, rows)
            self.loggers.log_rows(fold.name, rows)

        with closing(EventFile(fold.path)) as events:
            yield publish_rows

    def _write_table(self, fold: Fold, rows: list[Row]) -> None:
        with OutputDirectory(self.run.path).guard_writes():
            write_rows(fold.history_table, rows)

    def _try_writing(self, name: str, write_file: Callable[[], None]) -> None:
        """A file that the user has edited, or has open in a spreadsheet, must not end a day's training."""
        try:
            write_file()
        except (OSError, InputError) as error:
            if name not in self.warnings:
                self.warnings.add(name)
                print_status(f"Warning: {name} is not updated, and training continues. {error}")


@contextmanager
def follow_run(config: TrainingConfig) -> Iterator[LiveReport]:
    """Keep the report current. Enter this before the data set is read, which can take long."""
    prepare_directories(config, run := Run(config.out))
    name = config.dataset.resolve().name
    report = LiveReport(run, config.task.get_evaluator(), name, config.model, ranks.is_rank_zero())
    report.folds = config.folds or ()
    with report.keep_updated():
        yield report


@contextmanager
def track_run(config: TrainingConfig) -> Iterator[Tracker]:
    loggers = LoggerGroup(config.logger if ranks.is_rank_zero() else ())
    with follow_run(config) as report, loggers.open_experiment(config.stored_request):
        yield Tracker(Run(config.out), report, loggers)


@contextmanager
def forward_rows(config: TrainingConfig) -> Iterator[Callable[[], None]]:
    """Yield a function that passes the rows which jobs have added to history.csv to this process's loggers."""
    run, loggers, versions = Run(config.out), LoggerGroup(config.logger), dict[str, tuple[int, int]]()

    def visit_changed_tables(handle_rows: Callable[[str, list[Row]], None]) -> None:
        for fold in run.list_folds() if config.logger else ():
            with suppress(FileNotFoundError):
                stat = fold.history_table.stat()
                if versions.get(fold.name) != (version := (stat.st_mtime_ns, stat.st_size)):
                    versions[fold.name] = version
                    handle_rows(fold.name, read_rows(fold.history_table))

    visit_changed_tables(loggers.skip_rows)
    with loggers.open_experiment(config.stored_request):
        yield partial(visit_changed_tables, loggers.log_rows)
