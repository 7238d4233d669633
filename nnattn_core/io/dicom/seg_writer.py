"""Building a binary DICOM SEG on the slices of its source series.

`highdicom.seg.Segmentation` needs a dense volume for each of several overlapping segments, which is 80 MB a finding
on a CT scan. Here highdicom builds the header and the segment descriptions, and the frames come from cropped masks.
"""

import io
from collections.abc import Sequence

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from nnattn_core import __version__
from nnattn_core.errors import InputError
from nnattn_core.io.dicom.findings import Segment
from nnattn_core.io.dicom.result_headers import (
    ALGORITHM_FAMILY,
    NOTICE,
    ResultContext,
    build_class_code,
    format_decimals,
)
from nnattn_core.io.dicom.sequences import build_item

MAX_PIXEL_BYTES = 2**32 - 2
CATEGORY = Code("85756007", "SCT", "Tissue")
DERIVATION = Code("113076", "DCM", "Segmentation")
REFERENCE_PURPOSE = Code("121322", "DCM", "Source image for image processing operation")
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}


def build_segmentation(context: ResultContext, segments: Sequence[Segment]) -> Dataset:
    """An empty segment gets one empty frame, which tells it from a segment that was not drawn."""
    frames = [(segment, index) for segment in segments for index in segment.list_slices() or [0]]
    seg, stack = context.create_instance(uid.SegmentationStorage, "SEG"), context.stack
    context.add_frame_of_reference(seg)
    columns, rows = stack.plane_shape
    if len(frames) * rows * columns > 8 * MAX_PIXEL_BYTES:
        cause = f"has findings in {len(frames):,} frames, which exceed the 4 GB of a SEG"
        raise InputError(context.series, cause, "choose a higher threshold, or predict without --dicom")
    organization_uid = uid.generate_uid(None)
    seg.update(
        build_item(
            ImageType=["DERIVED", "PRIMARY"],
            ContentLabel="FINDINGS",
            ContentDescription=NOTICE,
            ContentCreatorName=None,
            SegmentationType="BINARY",
            SegmentsOverlap="YES" if _has_overlap(segments) else "NO",
            SegmentSequence=[_describe_segment(context, segment) for segment in segments],
            ReferencedSeriesSequence=[
                build_item(SeriesInstanceUID=context.series_uid, ReferencedInstanceSequence=context.instance_references)
            ],
            DimensionOrganizationSequence=[build_item(DimensionOrganizationUID=organization_uid)],
            DimensionIndexSequence=[
                build_item(
                    DimensionOrganizationUID=organization_uid,
                    DimensionIndexPointer=Tag(keyword),
                    FunctionalGroupPointer=Tag(group),
                    DimensionDescriptionLabel=keyword,
                )
                for keyword, group in DIMENSIONS.items()
            ],
            SharedFunctionalGroupsSequence=[_build_shared_groups(context)],
            PerFrameFunctionalGroupsSequence=_build_frame_groups(context, frames),
            NumberOfFrames=len(frames),
            Rows=rows,
            Columns=columns,
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            LossyImageCompression="01" if context.header.get("LossyImageCompression") == "01" else "00",
        )
    )
    seg.add_new("PixelData", "OB", _pack_frames(frames, stack.plane_shape))
    return seg


def _describe_segment(context: ResultContext, segment: Segment) -> Dataset:
    return highdicom.seg.SegmentDescription(
        segment_number=segment.number,
        segment_label=segment.name,
        segmented_property_category=CATEGORY,
        segmented_property_type=build_class_code(segment.class_name),
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            context.algorithm_name, ALGORITHM_FAMILY, __version__
        ),
        tracking_id=segment.tracking_id,
        tracking_uid=context.get_tracking_uid(segment.tracking_id),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )


def _has_overlap(segments: Sequence[Segment]) -> bool:
    masks = [segment.mask for segment in segments if segment.mask]
    starts, stops = np.array([mask.start for mask in masks]), np.array([mask.stop for mask in masks])
    for index, mask in enumerate(masks):
        lows, highs = np.maximum(starts[:index], mask.start), np.minimum(stops[:index], mask.stop)
        for other in np.flatnonzero((lows < highs).all(1)):
            if (
                mask.crop_values(lows[other], highs[other]) & masks[other].crop_values(lows[other], highs[other])
            ).any():
                return True
    return False


def _build_shared_groups(context: ResultContext) -> Dataset:
    stack = context.stack
    spacing, thickness = np.linalg.norm(stack.axes, axis=0), format_decimals([np.median(stack.thicknesses)])
    measures = build_item(PixelSpacing=format_decimals(spacing[::-1]), SliceThickness=thickness)
    if np.ptp(stack.thicknesses) < 0.1 * stack.thicknesses.min():
        measures.SpacingBetweenSlices = format_decimals([stack.thicknesses.mean()])
    orientation = build_item(ImageOrientationPatient=format_decimals((stack.axes / spacing).T.flat))
    return build_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _build_frame_groups(context: ResultContext, frames: Sequence[tuple[Segment, int]]) -> list[Dataset]:
    """The frames on one slice share its items."""
    derivation_code, purpose_code = map(highdicom.sr.CodedConcept.from_code, (DERIVATION, REFERENCE_PURPOSE))
    slice_items = {}
    for position_number, index in enumerate(sorted({index for _, index in frames}), 1):
        source = context.build_frame_reference(index)
        source.PurposeOfReferenceCodeSequence, source.SpatialLocationsPreserved = [purpose_code], "YES"
        derivation = build_item(DerivationCodeSequence=[derivation_code], SourceImageSequence=[source])
        position = build_item(ImagePositionPatient=format_decimals(context.stack.origins[index]))
        slice_items[index] = position_number, derivation, position
    groups = []
    for segment, index in frames:
        position_number, derivation, position = slice_items[index]
        groups.append(
            build_item(
                DerivationImageSequence=[derivation],
                FrameContentSequence=[build_item(DimensionIndexValues=[segment.number, position_number])],
                PlanePositionSequence=[position],
                SegmentIdentificationSequence=[build_item(ReferencedSegmentNumber=segment.number)],
            )
        )
    return groups


def _pack_frames(frames: Sequence[tuple[Segment, int]], plane_shape: Sequence[int]) -> io.BytesIO:
    """Frames follow each other with no padding, so eight of them always end at a byte."""
    buffer = io.BytesIO()
    for start in range(0, len(frames), 8):
        batch = frames[start : start + 8]
        pixels = np.zeros((len(batch), *plane_shape[::-1]), bool)
        for frame, (segment, index) in zip(pixels, batch):
            if mask := segment.mask:
                frame.T[mask.region[:2]] = mask.values[:, :, index - mask.start[2]]
        buffer.write(np.packbits(pixels, bitorder="little").tobytes())
    buffer.write(bytes(buffer.tell() % 2))
    buffer.seek(0)
    return buffer
