"""The result of a 3D scan, and its files. A scan's files are replaced all together or not at all."""

import hashlib
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnattn.engine.failures import Failure, list_summaries, update_failures
from nnattn.engine.prediction import PredictionOptions, require_shared_files
from nnattn.engine.results import PredictionCase, Result, ResultWriter
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.source_table import update_source_table
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import compute_digest, list_directory
from nnattn_core.geometry import RAS_TO_LPS, Grid
from nnattn_core.io.dicom.results import DICOM_FILE_NAMES, DicomFinding, write_dicom_results
from nnattn_core.io.dicom.series import Series, UnresolvedStudy
from nnattn_core.io.images import ignore_message, read_scan
from nnattn_core.io.memory_scans import MemoryScan
from nnattn_core.locks import lock_directory
from nnattn_core.masks import Mask
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.summaries import (
    FINDINGS,
    SCANS,
    UNRECORDED_WARNING,
    Finding,
    ScanSummary,
    get_decision,
    get_finding_box,
    write_finding_table,
    write_scan_table,
)
from nnattn_core.progress import map_cases, print_status
from nnattn_core.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PREVIEW_SLICES = 4


class ScanHashes(NamedTuple):
    """The `content` of a result's case. Paths may contain patient names, so the record stores only their hash."""

    paths: str
    voxels: str


def hash_sources(case: PredictionCase) -> str:
    """Hash the paths of the case's files, or the content of those sources that are in memory."""
    digests = [source.digest for source in case.paths if isinstance(source, MemoryScan)]
    return compute_digest([*map(os.path.realpath, case.list_files()), *digests])


def hash_voxels(scan: np.ndarray, grid: Grid) -> str:
    """Hash the grid and a strided sample of the voxels. A copy in another file format has the same hash."""
    sample = scan[(slice(None), *(slice(None, None, 1 + length // 64) for length in scan.shape[1:]))]
    affine = grid.affine.astype(np.float32).round(2) + 0.0  # the addition turns -0.0 into 0.0
    return compute_digest(
        hashlib.sha256(np.ascontiguousarray(sample, np.float32).data).hexdigest(), grid.shape, affine.tolist()
    )


def require_dicom(cases: Sequence[PredictionCase]) -> None:
    if case_ids := [case.id for case in cases if not isinstance(case.paths[0], Series | UnresolvedStudy)]:
        cause = f"needs each scan's DICOM series, and these are not DICOM: {format_truncated_list(case_ids)}"
        raise InputError("--dicom", cause, "give the DICOM directories, or omit --dicom")


@dataclass(eq=False, repr=False, kw_only=True)
class ScanResult(Result):
    """`previews` has a few axial slices of the first channel, by their index along the standard axis."""

    grid: Grid
    previews: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def affine(self) -> np.ndarray:
        """nibabel's 4 x 4 matrix from the indices (i, j, k) of `labels` to RAS millimetres."""
        return RAS_TO_LPS @ self.grid.affine

    @property
    def decision(self) -> str:
        return get_decision(self.findings)

    @abstractmethod
    def select_preview_slices(self) -> list[int]:
        """Return the indices of up to `MAX_PREVIEW_SLICES` axial slices that show the findings."""

    def draw_figure(self) -> "Figure":
        from nnattn.tasks.result_figures import draw_slices  # matplotlib is slow to import

        return draw_slices(self.previews, self.grid, self.labels, [d for d in self.detections if d["accepted"]])

    def _format_summary(self) -> str:
        counts = Counter(finding["label"] for finding in self.findings)
        return ", ".join([self.decision, *(f"{count} x {name}" for name, count in counts.items())])

    def _list_rows(self) -> list[dict[str, Any]]:
        keys = ("detection_id", "component_id", "label", "score", "center_mm", "size_mm", "volume_ml", "diameter_mm")
        return [{key: finding[key] for key in keys if key in finding} for finding in self.findings]


class ScanWriter[TaskResult: ScanResult](ResultWriter[TaskResult, str]):
    """A receipt is the name of the case's main file, whose entry in the record holds the case's summary."""

    file_suffix: str
    finding_keys: tuple[str, ...]
    table_names: tuple[str, ...] = (FINDINGS, SCANS)

    def __init__(self, source: Run, options: PredictionOptions, rule: ObjectRule) -> None:
        super().__init__(source)
        self.options, self.rule = options, rule
        self.model_name = source.read()["model"] if source.exists else "unet"

    @abstractmethod
    def list_optional_outputs(self, directory: Path, case_id: str) -> dict[str, bool]:
        """Map the case's optional files to whether the options request them. The others become obsolete."""

    @abstractmethod
    def write_files(self, directory: Path, result: TaskResult) -> dict[str, Any]:
        """Return what `read_findings` needs from the record."""

    @abstractmethod
    def read_findings(
        self, output: OutputDirectory, path: Path, stored: dict[str, Any]
    ) -> tuple[list[Finding], dict[str, Any]]:
        """Return the findings of the main file at `path`, and its cells of scans.csv."""

    def write_tables(self, staging: Path, paths: list[Path]) -> None:
        """Write the task's other tables, from the main files of all cases."""

    def write_dicom(self, directory: Path, result: TaskResult, findings: Sequence[tuple[Finding, Mask | None]]) -> None:
        series, id_key = result.case.paths[0], self.finding_keys[0]
        assert isinstance(series, Series)
        converted = [
            DicomFinding(
                *(finding[id_key], finding["label"], get_finding_box(finding), mask),
                *map(finding.get, ("score", "volume_ml", "diameter_mm")),
            )
            for finding, mask in findings
        ]
        (directory := directory / "dicom" / result.case_id).mkdir(parents=True)
        names, has_components = list(self.rule.classes.values()), id_key == "component_id"
        write_dicom_results(directory, series, result.grid, converted, names, self.model_name, has_components)

    def _list_outputs(self, directory: Path, case_id: str) -> dict[str, bool]:
        dicom_files = {f"dicom/{case_id}/{name}": self.options.dicom for name in DICOM_FILE_NAMES}
        return {case_id + self.file_suffix: True, **self.list_optional_outputs(directory, case_id), **dicom_files}

    def prepare_output(self, output: OutputDirectory, cases: Sequence[PredictionCase]) -> None:
        if self.options.dicom:
            require_dicom(cases)
        problems = Problems()
        with problems.collect_errors():
            outputs = (item for case in cases for item in self._list_outputs(output.path, case.id).items())
            output.require_replaceable([*(name for name, is_requested in outputs if is_requested), *self.table_names])
        self._check_same_scans(output, cases, problems)
        problems.raise_any()
        self.prepare_directory(output)
        update_source_table(output, {case.id: case.paths for case in cases})

    @abstractmethod
    def prepare_directory(self, output: OutputDirectory) -> None:
        """Raise `InputError` if the directory's other content rules out this task's files."""

    def write_result(self, result: TaskResult, output: OutputDirectory, staging: Path) -> str:
        name = result.case_id + self.file_suffix
        summary = {"warnings": result.warnings, "fold_disagreement": result.fold_disagreement}
        metadata = {"source": result.case.content._asdict(), "summary": summary}
        with output.stage_files(self._list_outputs(output.path, result.case_id), name, **metadata) as directory:
            summary |= self.write_files(directory, result)
        return name

    def finish_output(
        self, output: OutputDirectory, staging: Path, receipts: list[str], failures: list[Failure]
    ) -> list[Path]:
        """Write the tables. They include the results of earlier calls, but no file of another tool."""
        require_shared_files(output, output.path, receipts)
        cases = [name.removesuffix(self.file_suffix) for name in receipts]
        for case in dict.fromkeys(failure.case_id for failure in failures):
            if case and (path := output.path / (case + self.file_suffix)).exists():
                print_status(f"Warning: {path} is unchanged. It is not a result of this command.")
        with lock_directory(output.record.path):  # commands may run concurrently
            summaries, findings, paths = {}, {}, []
            for path in list_directory(output.path):
                case = path.name.removesuffix(self.file_suffix)
                if case == path.name or not ((entry := output.record.read_entry(path.name)) or output.is_legacy):
                    continue
                stored = entry.get("summary", {})
                try:
                    findings[case], cells = self.read_findings(output, path, stored)
                except InputError as error:
                    print_status(f"Omitted from the tables: {path} {error.problems[0].cause}")
                    if entry:
                        summaries[case] = ScanSummary(case, error=f"its result {error.problems[0].cause}")
                    continue
                warnings, disagreement = stored.get("warnings", [UNRECORDED_WARNING]), stored.get("fold_disagreement")
                summaries[case] = ScanSummary(case, get_decision(findings[case]), cells, warnings, disagreement)
                paths.append(path)
            write_scan_table(staging, list_summaries(summaries, update_failures(output, cases, failures)))
            write_finding_table(staging, self.finding_keys, findings)
            self.write_tables(staging, paths)
            output.commit_files(staging, task=self.task)
        return [output.path / name for name in receipts]

    def _check_same_scans(self, output: OutputDirectory, cases: Sequence[PredictionCase], problems: Problems) -> None:
        """`p1/CT` and `p2/CT` have one case id. A result is replaced only for the same paths or the same voxels."""

        def get_source_hash(case: PredictionCase) -> str:
            return case.content.paths if isinstance(case.content, ScanHashes) else hash_sources(case)

        hashes = {case.id: output.record.read_entry(case.id + self.file_suffix).get("source", {}) for case in cases}
        cases = [
            case
            for case in cases
            if hashes[case.id] and (output.path / (case.id + self.file_suffix)).exists()
            if hashes[case.id]["paths"] != get_source_hash(case)
        ]

        def is_other_scan(case: PredictionCase) -> bool:
            if isinstance(case.content, ScanHashes):
                return case.content.voxels != hashes[case.id]["voxels"]
            try:
                return hash_voxels(*read_scan(case.paths, notify=ignore_message)) != hashes[case.id]["voxels"]
            except InputError:  # reported when the case is predicted
                return False

        for case, is_other in zip(cases, map_cases("Comparing scans", is_other_scan, cases) if cases else ()):
            if is_other:
                scan = case.paths[0] if case.paths else "this image"
                cause = f"is the result of another scan with the id '{case.id}', and {scan} would replace it"
                remedy = "choose another --out, rename the scan, or delete the earlier result"
                problems.add(output.path / (case.id + self.file_suffix), cause, remedy)
