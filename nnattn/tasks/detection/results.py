"""A detector's result for one scan, and its files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.prediction import DEFAULT_MIN_SCORE, PredictionOptions
from nnattn.tasks.scan_results import MAX_PREVIEW_SLICES, ScanResult, ScanWriter
from nnattn_core.boxes import Detections, get_centres
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nnattn_core.io.detections import (
    PICKLE_SUFFIX,
    get_mask_name,
    parse_prediction,
    write_detection_files,
    write_detection_table,
    write_pickled_prediction,
)
from nnattn_core.io.scan_files import list_images
from nnattn_core.io.viewers import list_viewer_files, write_viewer_files
from nnattn_core.masks import Mask
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.legacy import DETECTION_KEYS, DETECTION_TABLE
from nnattn_core.outputs.summaries import VECTOR_COLUMNS, Finding, get_finding_box, summarise_findings
from nnattn_core.runs import Run
from nnattn_core.thresholds import DEFAULT_THRESHOLD, SCORE_DECIMALS, Thresholds


@dataclass(eq=False, repr=False, kw_only=True)
class DetectionResult(ScanResult):
    """`content` is that of `<case>.json`. `unrounded` has the same detections, with their whole masks."""

    content: dict[str, Any]
    unrounded: Detections

    @property
    def findings(self) -> list[Finding]:
        return [detection for detection in self.detections if detection["accepted"]]

    def select_preview_slices(self) -> list[int]:
        boxes = (self.grid.to_standard_boxes(get_finding_box(finding)) for finding in self.findings)
        last_index = int(self.grid.standard_shape[0]) - 1
        return list(dict.fromkeys(min(int(get_centres(box)[0]), last_index) for box in boxes))[:MAX_PREVIEW_SLICES]


class DetectionWriter(ScanWriter[DetectionResult]):
    task, file_suffix = "detection", ".json"
    finding_keys = ("detection_id", "class_id", "label", "score", "volume_ml", "diameter_mm", *VECTOR_COLUMNS)
    table_names = (*ScanWriter.table_names, DETECTION_TABLE)

    def __init__(
        self, source: Run, options: PredictionOptions, rule: ObjectRule, thresholds: Thresholds, has_masks: bool
    ) -> None:
        super().__init__(source, options, rule)
        self.has_masks = has_masks
        has_request = options.false_positives_per_scan is not None or options.sensitivity is not None
        # A requested threshold is the same for all classes.
        default = min(thresholds.by_class.values()) if has_request else DEFAULT_MIN_SCORE
        self.viewer_threshold = default if options.min_score is None else options.min_score

    def list_optional_outputs(self, directory: Path, case_id: str) -> dict[str, bool]:
        viewer_files = dict.fromkeys(list_viewer_files(case_id), self.options.viewers)
        mask_file = {get_mask_name(case_id): self.has_masks}
        return {case_id + PICKLE_SUFFIX: self.options.nndetection, **viewer_files, **mask_file}

    def prepare_directory(self, output: OutputDirectory) -> None:
        # A JSON file next to a label file changes how that label is read.
        if output.path.is_dir() and list_images(output.path):
            raise InputError(output.path, "contains scans or labels", "choose a separate directory for --out")
        if self.has_masks and _is_dataset_root(output):
            cause = "holds the scans and their labels, and predicted masks in masks/ would be read as labels"
            raise InputError(output.path, cause, "choose a separate directory for --out")

    def write_files(self, directory: Path, result: DetectionResult) -> dict[str, Any]:
        detections, case_id, grid = result.unrounded, result.case_id, result.grid
        if self.options.nndetection:
            write_pickled_prediction(directory, case_id, detections, grid, self.rule)
        if self.options.viewers:
            # The scores of <case>.json, from which a requested threshold was taken.
            rounded = replace(detections, scores=detections.scores.astype(float).round(SCORE_DECIMALS))
            write_viewer_files(directory, case_id, rounded, grid, self.rule, self.viewer_threshold)
        if self.options.dicom:
            self.write_dicom(directory, result, [(item, self._get_mask(result, item)) for item in result.findings])
        write_detection_files(
            directory, case_id, result.content | {"detections": result.detections}, result.labels, grid
        )
        return {}

    def _get_mask(self, result: DetectionResult, finding: Finding) -> Mask | None:
        """Return the voxels that the finding's volume counts: its own in `labels`, and those of inner classes."""
        if result.unrounded.masks is None:
            return None
        mask, depth = result.unrounded.masks[finding["detection_id"] - 1], self._count_values(finding)
        ids = [other["detection_id"] for other in result.findings if self._count_values(other) < depth]
        return Mask(mask.start, mask.values & np.isin(result.labels[mask.region], [finding["detection_id"], *ids]))

    def _count_values(self, finding: Finding) -> int:
        return len(self.rule.get_mask_values(finding["class_id"]))

    def read_findings(
        self, output: OutputDirectory, path: Path, stored: dict[str, Any]
    ) -> tuple[list[Finding], dict[str, Any]]:
        prediction = parse_prediction(path, content := read_json(path))
        if not prediction.grid or any(key not in entry for entry in content["detections"] for key in DETECTION_KEYS):
            raise InputError(path, "lacks keys that nnattn writes", "predict the case again")
        # nnattn 0.2.0 wrote neither `accepted` nor `detection_id`.
        findings = [
            {"detection_id": number} | entry
            for number, entry in enumerate(content["detections"], 1)
            if entry.get("accepted", entry["score"] >= DEFAULT_THRESHOLD)
        ]
        names = prediction.rule.classes.values() if prediction.rule else ()
        cells = summarise_findings(findings, names, has_volumes=prediction.mask_path is not None)
        max_score = max((entry["score"] for entry in content["detections"]), default=0)
        return findings, {"finding_count": len(findings), "max_score": max_score} | cells

    def write_tables(self, staging: Path, paths: list[Path]) -> None:
        write_detection_table(staging, paths)


def _is_dataset_root(output: OutputDirectory) -> bool:
    """Return whether the output directory holds both an input and, in masks/, an image that nnattn did not write."""
    root = output.path.resolve()
    if not (root / "masks").is_dir() or not any(Path(path).is_relative_to(root) for path in output.inputs):
        return False
    return not all(output.record.read_entry(f"masks/{path.name}") for path in list_images(root / "masks"))
