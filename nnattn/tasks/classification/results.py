"""A 2D system's result for one case, and its tables and maps."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from nnattn.engine.failures import Failure, list_summaries
from nnattn.engine.prediction import PredictionOptions, require_shared_files
from nnattn.engine.results import PredictionCase, Result, ResultWriter
from nnattn.tasks.classification.evaluation import get_scoring_properties
from nnattn_classify.data.classes import SEPARATOR
from nnattn_classify.highlights import Highlight
from nnattn_classify.outputs import (
    BOXES,
    HIGHLIGHTS,
    PREDICTIONS,
    REPORTS,
    Prediction,
    read_predictions,
    write_predictions,
)
from nnattn_classify.pipeline.system import System
from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest, write_bytes
from nnattn_core.io.tables import read_table
from nnattn_core.locks import lock_directory
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.summaries import SCANS, UNIDENTIFIED_CASE, UNRECORDED_WARNING, ScanSummary, write_scan_table
from nnattn_core.progress import print_status
from nnattn_core.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INCOMPLETE = "incomplete"  # the subdirectory for a partial result, if the directory contains another model's results
OPTIONAL_TABLES = BOXES, REPORTS, HIGHLIGHTS
BATCHING_TOLERANCE = 0.01  # by which a probability may depend on its batch and device


@dataclass(eq=False, repr=False, kw_only=True)
class ClassificationResult(Result):
    """The `content` of its case is the hash of a call's input."""

    build_row: Callable[[], Prediction]
    overlay: Image.Image | None
    render_preview: Callable[[], Image.Image] | None

    @cached_property
    def row(self) -> Prediction:
        """The content of the tables. It is built at the first access, since its box costs half of a small pass."""
        return self.build_row()

    @property
    def decision(self) -> str:
        return SEPARATOR.join(self.labels)

    @property
    def box(self) -> list[float] | None:
        """The attended region's left, top, right and bottom in pixels, if the system gives one."""
        return self.row.box

    @property
    def report(self) -> str | None:
        """The report, if the system generates one."""
        return self.row.report

    @property
    def highlights(self) -> list[Highlight]:
        """The words of the input or generated report that are evidence for each predicted finding."""
        return list(self.row.finding_words)

    def draw_figure(self) -> "Figure | None":
        from nnattn.report.plots import draw_image  # matplotlib is slow to import

        return draw_image(np.asarray(self.render_preview()))[0] if self.render_preview else None

    def _list_rows(self) -> list[dict[str, Any]]:
        ranking = sorted(self.probabilities.items(), key=lambda item: -item[1])
        return [{"class": name, "probability": round(probability, 4)} for name, probability in ranking]


@dataclass(frozen=True)
class Receipt:
    row: Prediction
    summary: ScanSummary
    source_hash: str


class ClassificationWriter(ResultWriter[ClassificationResult, Receipt]):
    """The maps are staged, and committed together with the tables.

    A command in which no input fails replaces the tables. Any other call adds its rows to those of the same model.
    """

    task = "classification"

    def __init__(self, source: Run, options: PredictionOptions, system: System, checksums: Sequence[str]) -> None:
        """`checksums` are those of the folds' weights."""
        super().__init__(source)
        self.options, self.classes, plan = options, system.classes, system.plan
        self.table_names = [PREDICTIONS, SCANS]
        self.table_names += [BOXES] * bool(plan.has_maps and plan.box_threshold)
        self.table_names += [REPORTS, HIGHLIGHTS] * plan.uses_reports
        self.model_id = compute_digest(list(checksums), options.tta)
        self.scoring_properties = get_scoring_properties(source)

    def prepare_output(self, output: OutputDirectory, cases: Sequence[PredictionCase]) -> None:
        output.require_replaceable([*self.table_names, *self._list_map_names(case.id for case in cases)])

    def write_result(self, result: ClassificationResult, output: OutputDirectory, staging: Path) -> Receipt:
        if result.overlay:
            map_name, overlay_name = self._list_map_names([result.case_id])
            Image.fromarray(result.attention["map"]).save(tiff := io.BytesIO(), "TIFF")
            result.overlay.save(png := io.BytesIO(), "PNG", compress_level=1)
            write_bytes(staging / map_name, tiff.getbuffer())
            write_bytes(staging / overlay_name, png.getbuffer())
        summary = self._summarise_row(result.row, result.warnings, result.fold_disagreement)
        return Receipt(result.row, summary, result.case.content)

    def finish_output(
        self, output: OutputDirectory, staging: Path, receipts: list[Receipt], failures: list[Failure]
    ) -> list[Path]:
        require_shared_files(output, staging, self._list_map_names(item.row.image for item in receipts))
        with lock_directory(output.record.path):  # calls may run concurrently
            properties, is_partial = output.record.read_properties(), bool(failures) or self.options.is_per_call
            obsolete, directory, sources = [], staging, {}
            rows, summaries = dict[str, Prediction](), dict[str, ScanSummary]()
            if not is_partial:
                obsolete = [path.relative_to(output.path).as_posix() for path in output.path.glob("attention/**/*")]
                obsolete += [*OPTIONAL_TABLES, *(f"{INCOMPLETE}/{n}" for n in (PREDICTIONS, SCANS, *OPTIONAL_TABLES))]
            elif output.is_replaceable(PREDICTIONS) and properties.get("model_id") == self.model_id:
                rows, summaries = self._read_tables(output)
                sources = properties.get("saved_sources", {})
                self._require_same_inputs(output, receipts, rows, sources)
            elif (output.path / PREDICTIONS).exists():  # a partial result must not replace a complete one
                directory = self._divert_files(output, staging)
            for receipt in receipts:
                case = receipt.row.image
                rows.pop(case, None)  # new rows follow the earlier ones
                rows[case], summaries[case], sources[case] = receipt.row, receipt.summary, receipt.source_hash
            if failures and len(rows) > len(receipts):
                count = len(rows) - len(receipts)
                print_status(f"Keeping {count} earlier row(s) of the same model, since some inputs failed.")
            table_paths = write_predictions(directory, self.classes, list(rows.values())) if receipts else []
            write_scan_table(directory, list_summaries(summaries, failures))
            output.commit_files(staging, obsolete, last=PREDICTIONS, task=self.task)
            if receipts and directory == staging:
                sources = {case: source for case, source in sources.items() if source}
                output.record.update_properties(
                    model_id=self.model_id, saved_sources=sources, **self.scoring_properties
                )
        if not self.options.is_per_call and (flagged := [item for item in receipts if item.summary.warnings]):
            example = f"{flagged[0].row.image}: {'; '.join(flagged[0].summary.warnings)}"
            print_status(f"Warning: {len(flagged)} image(s) have warnings in {SCANS}, such as {example}.")
        return [output.path / path.relative_to(staging) for path in table_paths]

    def _summarise_row(self, row: Prediction, warnings: Sequence[str], disagreement: float | None) -> ScanSummary:
        cells = {"max_probability": round(float(row.probabilities.max()), 6)}
        return ScanSummary(row.image, SEPARATOR.join(row.labels), cells, warnings, disagreement)

    def _read_tables(self, output: OutputDirectory) -> tuple[dict[str, Prediction], dict[str, ScanSummary]]:
        rows = {row.image: row for row in read_predictions(output.path / PREDICTIONS)[1]}
        summaries = {case: self._summarise_row(row, [UNRECORDED_WARNING], None) for case, row in rows.items()}
        for stored in read_table(output.path / SCANS)[1] if output.is_replaceable(SCANS) else ():
            case, cells = stored.cells["case"], stored.cells
            if case != UNIDENTIFIED_CASE:
                summaries[case] = replace(
                    summaries.get(case, ScanSummary(case)),
                    warnings=[cells["warnings"]],
                    fold_disagreement=float(cells["fold_disagreement"]) if cells["fold_disagreement"] else None,
                    error=cells["error"],
                )
        return rows, summaries

    def _require_same_inputs(
        self, output: OutputDirectory, receipts: list[Receipt], rows: dict[str, Prediction], sources: dict[str, str]
    ) -> None:
        """`p1/a.png` and `p2/a.png` have one id. The command stores no hash, so its rows are compared by value."""
        for receipt in receipts if self.options.is_per_call else ():
            if (case := receipt.row.image) in sources:
                is_same = sources[case] == receipt.source_hash
            else:
                earlier = rows.get(case, receipt.row)
                is_same = np.allclose(earlier.probabilities, receipt.row.probabilities, 0, BATCHING_TOLERANCE)
            if not is_same:
                cause = f"has the result of another input with the id '{case}', which would be replaced"
                raise InputError(output.path / PREDICTIONS, cause, "give another case_id or output directory")

    def _divert_files(self, output: OutputDirectory, staging: Path) -> Path:
        """Return the directory for a partial result beside another model's tables."""
        if self.options.is_per_call:
            raise InputError(output.path / PREDICTIONS, "has the results of another model", "choose another directory")
        (staging / INCOMPLETE).mkdir()
        if (staging / "attention").exists():
            (staging / "attention").rename(staging / INCOMPLETE / "attention")
        return staging / INCOMPLETE

    def _list_map_names(self, case_ids: Iterable[str]) -> list[str]:
        """Return each case's map and overlay, if the options request them."""
        names = []
        for case_id in case_ids if self.options.attention else ():
            parts = PurePosixPath(case_id.replace("\\", "/")).parts
            stem = "/".join("_" if part == ".." or part.endswith((":", "/")) else part for part in parts)
            names += [f"attention/{stem}.map.tif", f"attention/{stem}.overlay.png"]
        return names
