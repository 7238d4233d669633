"""The result of one case in memory, and the protocol through which `predict` and `save_outputs` write it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html import escape
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnattn.engine.failures import Failure
from nnattn_core.errors import InputError
from nnattn_core.io.sources import Scan, list_source_files
from nnattn_core.outputs import OutputDirectory, require_outside_runs
from nnattn_core.outputs.summaries import SCANS
from nnattn_core.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_REPR_LENGTH, MAX_HTML_ROWS = 80, 10
_prepare_lock = Lock()  # another thread's first files would otherwise appear between two checks of `prepare_output`


class PredictionCase(NamedTuple):
    """`paths` are the sources that the case is read from. `content` is any picklable data of the task."""

    id: str
    paths: Sequence[Scan]
    content: Any = None

    def list_files(self) -> list[Path]:
        """Return the files of `paths`. One that cannot be listed is reported when the case is read."""
        with suppress(OSError):
            return [file for source in self.paths for file in list_source_files(source)]
        return []


@dataclass(eq=False, repr=False, kw_only=True)
class Result:
    """What `nnattn predict` writes for one case. It holds neither the networks nor the scan.

    Attributes:
        detections: A detector's entries of `<case>.json`, accepted or not, by descending score.
        labels: A U-Net's label map or a detector's mask image, as (i, j, k); a 2D system's class names; else None.
        probabilities: A 2D system's probability by class name. On request, a U-Net's (i, j, k) map by label value.
        attention: The attention maps by name, on request.
        warnings: The ways in which the input is unlike the training data.
        fold_disagreement: From 0 to 1, or None with one fold.
    """

    case: PredictionCase
    writer: "ResultWriter[Any, Any]"
    detections: list[dict[str, Any]] = field(default_factory=list)
    labels: Any = None
    probabilities: Any = None
    attention: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    fold_disagreement: float | None = None

    @property
    def case_id(self) -> str:
        """The name of the case in files and tables."""
        return self.case.id

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The rows of findings.csv: the accepted detections, or the connected components of a U-Net's labels."""
        return []

    @property
    def decision(self) -> str:
        """The decision in scans.csv: `positive` or `negative` for a 3D scan, and the labels for a 2D system."""
        return ""

    def save_outputs(self, output_directory: str | Path) -> list[Path]:
        """Write what `nnattn predict` would, and add the case to the directory's tables. Return the main files.

        Raises `InputError` instead of replacing a file that nnattn did not write, or the result of another scan.
        """
        require_outside_runs(Path(output_directory))
        with self.writer.open_output(Path(output_directory), [self.case]) as (output, staging):
            return self.writer.finish_output(output, staging, [self.writer.write_result(self, output, staging)], [])

    def draw_figure(self) -> "Figure | None":
        """Return a matplotlib figure of the result on its input, or None if there is no image."""
        return None

    def _format_summary(self) -> str:
        return self.decision

    def _list_rows(self) -> list[dict[str, Any]]:
        """Return the rows of the notebook's table, most relevant first."""
        return []

    def __repr__(self) -> str:
        summary = self._format_summary()
        summary = summary if len(summary) <= MAX_REPR_LENGTH else summary[: MAX_REPR_LENGTH - 3] + "..."
        return f"<{type(self).__name__} {self.case_id!r}: {summary}; {len(self.warnings)} warning(s)>"

    def _repr_html_(self) -> str:
        from nnattn.report.plots import to_data_uri  # matplotlib is slow to import

        parts = [f"<p><b>{escape(self.case_id)}</b>: {escape(self._format_summary())}</p>"]
        parts += [f"<p><b>Warning:</b> {escape(warning)}</p>" for warning in self.warnings]
        if figure := self.draw_figure():
            parts.append(f'<img alt="The result on its input" style="max-width:100%" src="{to_data_uri(figure)}">')
        if rows := self._list_rows():
            lines = [("th", list(rows[0])), *(("td", list(row.values())) for row in rows[:MAX_HTML_ROWS])]
            cells = ("".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in line) for tag, line in lines)
            parts.append(f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>")
            parts += [f"<p>{len(rows) - MAX_HTML_ROWS} more row(s)</p>"] * (len(rows) > MAX_HTML_ROWS)
        return "\n".join(parts)


class ResultWriter[TaskResult: Result, Receipt](ABC):
    """Writes the results of the model `source`. It is picklable, and reads that model only in its constructor.

    `write_result` runs on every rank, in several threads. The other methods run on rank zero.
    """

    task = ""  # stored with scans.csv, which covers one task

    def __init__(self, source: Run) -> None:
        self.patient_pattern = source.read().get("request", {}).get("patient_pattern") if source.exists else None

    @contextmanager
    def open_output(
        self, directory: Path, cases: Sequence[PredictionCase], inputs: Iterable[Path] = ()
    ) -> Iterator[tuple[OutputDirectory, Path]]:
        """Yield the checked `directory` and a staging directory. The files of `cases` and `inputs` are protected."""
        output = OutputDirectory(directory, chain(inputs, *(case.list_files() for case in cases)))
        with _prepare_lock:
            if output.record.read_entry(SCANS).get("task", self.task) != self.task and (directory / SCANS).exists():
                cause = f"summarises the results of another task than {self.task}, and would lose their rows"
                raise InputError(directory / SCANS, cause, "choose another --out")
            self.prepare_output(output, cases)
        output.remove_partials()
        with output.create_staging_directory() as staging:
            # `evaluate` then groups the cases into patients as the run's folds did.
            patterns = output.record.read_properties().get("patient_patterns", [])
            if self.patient_pattern is not None and self.patient_pattern not in patterns:
                output.record.update_properties(patient_patterns=[*patterns, self.patient_pattern])
            yield output, staging

    @abstractmethod
    def prepare_output(self, output: OutputDirectory, cases: Sequence[PredictionCase]) -> None:
        """Raise `InputError` for every conflict in `output`, before the first case is predicted."""

    @abstractmethod
    def write_result(self, result: TaskResult, output: OutputDirectory, staging: Path) -> Receipt:
        """Write a case's files through `output.stage_files`, or into `staging`. Return what `finish_output` needs."""

    @abstractmethod
    def finish_output(
        self, output: OutputDirectory, staging: Path, receipts: list[Receipt], failures: list[Failure]
    ) -> list[Path]:
        """Write the files that cover all cases, from the receipts of all ranks. Return the value of `predict`."""
