"""Building an RT Structure Set whose contours follow the pixel edges of its source series."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydicom import Dataset, uid

from nnattn_core.io.dicom.findings import Segment
from nnattn_core.io.dicom.polygons import trace_outlines
from nnattn_core.io.dicom.result_headers import NOTICE, PRODUCT_NAME, ResultContext
from nnattn_core.io.dicom.sequences import build_item

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, which treatment planning systems expect here


def build_structure_set(context: ResultContext, segments: Sequence[Segment]) -> Dataset:
    # An explicit VR limits ContourData to 64 kB.
    rtstruct = context.create_instance(uid.RTStructureSetStorage, "RTSTRUCT", uid.ImplicitVRLittleEndian)
    context.add_frame_of_reference(rtstruct)
    series = build_item(SeriesInstanceUID=context.series_uid, ContourImageSequence=context.instance_references)
    study = build_item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=context.study_uid,
        RTReferencedSeriesSequence=[series],
    )
    rtstruct.update(
        build_item(
            OperatorsName=None,
            StructureSetLabel=f"{PRODUCT_NAME} research",
            StructureSetDescription=NOTICE,
            StructureSetDate=rtstruct.InstanceCreationDate,
            StructureSetTime=rtstruct.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                build_item(FrameOfReferenceUID=context.frame_of_reference_uid, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[
                build_item(
                    ROINumber=segment.number,
                    ROIName=segment.name,
                    ReferencedFrameOfReferenceUID=context.frame_of_reference_uid,
                    ROIGenerationAlgorithm="AUTOMATIC",
                    ROIGenerationDescription=context.algorithm_name,
                )
                for segment in segments
            ],
            ROIContourSequence=[_build_roi_contours(context, segment) for segment in segments],
            RTROIObservationsSequence=[
                build_item(
                    ObservationNumber=segment.number,
                    ReferencedROINumber=segment.number,
                    RTROIInterpretedType=None,
                    ROIInterpreter=None,
                )
                for segment in segments
            ],
        )
    )
    return rtstruct


def _build_roi_contours(context: ResultContext, segment: Segment) -> Dataset:
    item = build_item(ReferencedROINumber=segment.number, ROIDisplayColor=segment.colour)
    if contours := list(_iterate_contours(context, segment)):
        item.ContourSequence = contours
    return item


def _iterate_contours(context: ResultContext, segment: Segment) -> Iterator[Dataset]:
    if (mask := segment.mask) is None:
        return
    for index in segment.list_slices():
        reference = context.build_frame_reference(index)
        for outline in trace_outlines(mask.values[:, :, index - mask.start[2]]):
            pixels = outline + mask.start[:2]
            points = context.stack.to_world(np.insert(pixels, 2, index, axis=1))
            contour = build_item(
                ContourImageSequence=[reference],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            # The file has no VRs, so these bytes are read as DS. pydicom would create an object for each number.
            encoded = "\\".join(map("{:.5f}".format, points.ravel().tolist())).encode()
            contour.add_new("ContourData", "OB", encoded + b" " * (len(encoded) % 2))
            yield contour
