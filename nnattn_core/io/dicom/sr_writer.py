"""Building a Structured Report by TID 1500, with a measurement group for each finding."""

from collections.abc import Iterable, Sequence
from typing import Any

from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from nnattn_core import __version__
from nnattn_core import boxes as box
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.findings import DicomFinding, Segment
from nnattn_core.io.dicom.result_headers import NOTICE, PRODUCT_NAME, ResultContext, build_class_code, derive_uid
from nnattn_core.io.dicom.sequences import build_item

MILLIMETRE, MILLILITRE, PERCENT = Code("mm", "UCUM", "mm"), Code("ml", "UCUM", "ml"), Code("%", "UCUM", "%")
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
BOX_SIZE_CODES = (codes.DCM.Height, codes.SCT.Depth, codes.SCT.Width)  # along the standard axes


def build_report(context: ResultContext, segments: Sequence[Segment], grid: Grid, seg: Dataset) -> Dataset:
    """`highdicom.sr.MeasurementReport` requires a measurement, so the root is assembled here from its parts."""
    members = sorted(
        ((finding, segment) for segment in segments for finding in segment.findings),
        key=lambda pair: pair[0].finding_id,
    )
    groups = [item for finding, segment in members for item in _build_group(context, finding, segment, grid, seg)]
    comment = sr.TextContentItem(codes.DCM.Comment, f"Accepted findings: {len(members)}. {NOTICE}.", "CONTAINS")
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid(PRODUCT_NAME), context.algorithm_name, PRODUCT_NAME)
    root = sr.ContainerContentItem(codes.DCM.ImagingMeasurementReport, is_content_continuous=False, template_id="1500")
    items = [
        *sr.LanguageOfContentItemAndDescendants(sr.CodedConcept("en", "RFC5646", "English")),
        *sr.ObserverContext(codes.DCM.Device, device),
        sr.CodeContentItem(codes.DCM.ProcedureReported, codes.SCT.ImagingProcedure, "HAS CONCEPT MOD"),
        *([_build_section(context, codes.DCM.ImagingMeasurements, groups)] if groups else []),
        _build_section(context, QUALITATIVE_EVALUATIONS, [comment]),
    ]
    root.ContentSequence = sr.ContentSequence(items)
    seg_reference = build_item(ReferencedSOPClassUID=seg.SOPClassUID, ReferencedSOPInstanceUID=seg.SOPInstanceUID)
    evidence = [
        build_item(SeriesInstanceUID=context.series_uid, ReferencedSOPSequence=context.instance_references),
        build_item(SeriesInstanceUID=seg.SeriesInstanceUID, ReferencedSOPSequence=[seg_reference]),
    ]
    report = context.create_instance(uid.Comprehensive3DSRStorage, "SR")
    report.update(root)
    report.update(
        build_item(
            CompletionFlag="COMPLETE",
            VerificationFlag="UNVERIFIED",
            PreliminaryFlag="PRELIMINARY",
            PerformedProcedureCodeSequence=[],
            ReferencedPerformedProcedureStepSequence=[],
            CurrentRequestedProcedureEvidenceSequence=[
                build_item(StudyInstanceUID=context.study_uid, ReferencedSeriesSequence=evidence)
            ],
        )
    )
    return report


def _build_section(context: ResultContext, name: Code, items: Iterable[sr.ContentItem]) -> sr.ContainerContentItem:
    section = sr.ContainerContentItem(name, is_content_continuous=False, relationship_type="CONTAINS")
    section.ContentSequence = sr.ContentSequence(
        [*sr.AlgorithmIdentification(context.algorithm_name, __version__), *items]
    )
    return section


def _build_group(
    context: ResultContext, finding: DicomFinding, segment: Segment, grid: Grid, seg: Dataset
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    """A finding refers to its segment, or to the centre of its box if the segment also shows other findings."""
    source = sr.SourceSeriesForSegmentation(context.series_uid)
    if len(segment.findings) == 1:
        location: dict[str, Any] = {
            "referenced_segment": sr.ReferencedSegment(
                seg.SOPClassUID, seg.SOPInstanceUID, segment.number, source_series=source
            )
        }
    else:
        centre = grid.to_world(box.get_centres(finding.box))[None]
        point = sr.VolumeSurface("POINT", centre, context.frame_of_reference_uid, source_series=source)
        location = {"referenced_volume_surface": point, "geometric_purpose": codes.DCM.Center}
    values = [
        (codes.SCT.Volume, finding.volume_ml, MILLILITRE),
        (codes.SCT.LongAxis, finding.diameter_mm, MILLIMETRE),
        (codes.DCM.CertaintyOfFinding, finding.score and round(100 * finding.score, 6), PERCENT),
    ]
    if finding.mask is None:
        sizes = box.get_sizes(grid.to_standard_boxes_mm(finding.box)).round(3)
        values += [(name, size, MILLIMETRE) for name, size in zip(BOX_SIZE_CODES, sizes)]
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(context.get_tracking_uid(finding.name), finding.name),
        finding_type=build_class_code(finding.label),
        measurements=[sr.Measurement(name, float(value), unit) for name, value, unit in values if value is not None],
        **location,
    )
