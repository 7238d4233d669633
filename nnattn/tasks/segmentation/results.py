"""A U-Net's result for one scan, and its files."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.prediction import PredictionOptions
from nnattn.tasks.scan_results import MAX_PREVIEW_SLICES, ScanResult, ScanWriter
from nnattn_core.components import describe_components
from nnattn_core.data.label_maps import to_label_map_rule
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.references import RULE_FILE, read_stored_rule
from nnattn_core.errors import InputError
from nnattn_core.files import write_json
from nnattn_core.io.images import read_mask, write_image
from nnattn_core.io.scan_files import list_images
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.legacy import is_legacy_image
from nnattn_core.outputs.summaries import VECTOR_COLUMNS, Finding, summarise_findings
from nnattn_core.runs import Run

GATE_FILE = re.compile(r"gate\d+[a-z]?\.nii\.gz")


def write_object_rule(directory: Path, rule: ObjectRule) -> None:
    write_json(directory / RULE_FILE, {"objects": asdict(rule)})


@dataclass(eq=False, repr=False, kw_only=True)
class SegmentationResult(ScanResult):
    @cached_property
    def findings(self) -> list[Finding]:
        """The connected components of `labels`, which are measured at the first access."""
        assert isinstance(self.writer, SegmentationWriter)
        return describe_components(self.labels, self.grid, self.writer.rule)

    def select_preview_slices(self) -> list[int]:
        indices = np.flatnonzero(self.grid.to_standard_array(self.labels[None])[0].any((1, 2)))
        return [int(part[len(part) // 2]) for part in np.array_split(indices, MAX_PREVIEW_SLICES) if len(part)]


class SegmentationWriter(ScanWriter[SegmentationResult]):
    """`rule` is in the values of the label map, and `stored_rule` is the data set's."""

    task, file_suffix = "segmentation", ".nii.gz"
    finding_keys = ("component_id", "class_id", "label", "volume_ml", "diameter_mm", *VECTOR_COLUMNS)

    def __init__(
        self, source: Run, options: PredictionOptions, rule: ObjectRule, probability_labels: Sequence[int]
    ) -> None:
        super().__init__(source, options, to_label_map_rule(rule))
        self.stored_rule, self.probability_labels = rule, probability_labels

    def list_optional_outputs(self, directory: Path, case_id: str) -> dict[str, bool]:
        gate_names = (path.name for path in (directory / "attention" / case_id).glob("gate*.nii.gz"))
        gates = {f"attention/{case_id}/{n}": self.options.attention for n in gate_names if GATE_FILE.fullmatch(n)}
        # All results in a directory have the same labels.
        names = (f"probabilities/{case_id}/{label}.nii.gz" for label in self.probability_labels)
        is_listed = self.options.probabilities or (directory / "probabilities" / case_id).exists()
        return gates | dict.fromkeys(names if is_listed else (), self.options.probabilities)

    def prepare_directory(self, output: OutputDirectory) -> None:
        stored_rule = read_stored_rule(output.path)
        if stored_rule is None:
            if output.path.is_dir() and list_images(output.path):
                cause = "contains scans or labels that nnattn did not write"
                raise InputError(output.path, cause, "choose a separate directory for --out")
            with output.stage_files() as staging:
                write_object_rule(staging, self.stored_rule)
        elif stored_rule != self.stored_rule:
            cause = "contains the predictions of a model with other labels"
            raise InputError(output.path, cause, "choose another directory for --out")

    def write_files(self, directory: Path, result: SegmentationResult) -> dict[str, Any]:
        case_id, grid = result.case_id, result.grid
        for name, values in result.attention.items():
            write_image(directory / "attention" / case_id / f"{name}.nii.gz", values, grid)
        for label in result.probabilities or ():  # each access decompresses one map
            write_image(directory / "probabilities" / case_id / f"{label}.nii.gz", result.probabilities[label], grid)
        write_image(directory / f"{case_id}.nii.gz", result.labels, grid)
        # Not `result.findings`, which is stale if the caller has edited `labels` since.
        findings = describe_components(result.labels, grid, self.rule, with_masks=self.options.dicom)
        if self.options.dicom:
            self.write_dicom(directory, result, [(finding, finding.pop("mask")) for finding in findings])
        return {"findings": findings}

    def read_findings(
        self, output: OutputDirectory, path: Path, stored: dict[str, Any]
    ) -> tuple[list[Finding], dict[str, Any]]:
        findings = stored["findings"] if "findings" in stored else self._measure_unrecorded(output, path)
        cells = summarise_findings(findings, self.rule.classes.values(), has_volumes=True)
        return findings, {"finding_count": len(findings)} | cells

    def _measure_unrecorded(self, output: OutputDirectory, path: Path) -> list[Finding]:
        """Read a label map of an earlier version once. An entry under its own name would make it replaceable."""
        if "findings" not in (entry := output.record.read_entry(key := f"/findings/{path.name}")):
            if not (output.record.read_entry(path.name) or is_legacy_image(output.path, path.name)):
                raise InputError(path, "is not a label map of this model", "move it")
            entry = {"findings": describe_components(*read_mask(path), self.rule)}
            output.record.write_entry(key, entry)
        return entry["findings"]
