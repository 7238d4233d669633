"""Writing the findings of one scan as a SEG, an RTSTRUCT and an SR in the study of its series."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nnattn_core.files import write_atomically
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.findings import DicomFinding as DicomFinding
from nnattn_core.io.dicom.findings import build_segments

if TYPE_CHECKING:
    from nnattn_core.io.dicom.series import Series

DICOM_FILE_NAMES = ("seg.dcm", "rtstruct.dcm", "sr.dcm")


def write_dicom_results(
    directory: Path,
    series: "Series",
    grid: Grid,
    findings: Sequence[DicomFinding],
    class_names: Sequence[str],
    model_name: str,
    merge_classes: bool = False,
) -> None:
    """Write `DICOM_FILE_NAMES` into `directory`, also if there are no `findings`, whose voxels are those of `grid`.

    Each finding is a segment and an ROI, or with `merge_classes`, each of `class_names` is.
    """
    # These modules import highdicom.
    from nnattn_core.io.dicom.result_headers import ResultContext
    from nnattn_core.io.dicom.rtstruct_writer import build_structure_set
    from nnattn_core.io.dicom.seg_writer import build_segmentation
    from nnattn_core.io.dicom.sr_writer import build_report

    context = ResultContext(series, model_name, [*class_names, *(finding.label for finding in findings)])
    segments = build_segments(findings, class_names, merge_classes, grid, context.stack)
    seg = build_segmentation(context, segments)
    instances = (seg, build_structure_set(context, segments), build_report(context, segments, grid, seg))
    for name, instance in zip(DICOM_FILE_NAMES, instances):
        with write_atomically(directory / name) as path:
            instance.save_as(path, enforce_file_format=True)
