"""The part of a DICOM header that the index stores: UIDs, geometry and pixel encoding. It has no patient field."""

import io
import math
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.tag import Tag
from pydicom.values import convert_value

from nnattn_core.io.dicom.files import DICOM_SUFFIXES, SIGNATURE_BYTES, add_missing_preamble, has_dicom_signature

SLICE, LABEL, DAMAGED, NOT_DICOM = "slice", "label", "damaged", "not DICOM"
NO_GEOMETRY = "image(s) without a position, orientation or pixel spacing"
LABEL_CLASSES = (uid.RTStructureSetStorage, uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # label maps
KINDS_BY_MODALITY = {"RTSTRUCT": LABEL, "SEG": LABEL, "RTDOSE": "RT dose(s)", "RTPLAN": "RT plan(s)", "SR": "report(s)"}
# The attributes that distinguish the volumes of one series, with their functional groups in enhanced DICOM.
VOLUME_ATTRIBUTES = {
    "TemporalPositionIdentifier": "",
    "TemporalPositionIndex": "FrameContentSequence",
    "EchoTime": "",
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TriggerTime": "",
    "AcquisitionNumber": "",
}
KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "Modality"),
    *("ImageType", "InstanceNumber", "NumberOfFrames", "Rows", "Columns", "SamplesPerPixel", "BitsAllocated"),
    *("BitsStored", "PixelRepresentation", "PhotometricInterpretation", "RescaleSlope", "RescaleIntercept"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
    *("ModalityLUTSequence", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *VOLUME_ATTRIBUTES,
)
TAGS: list[Any] = [int(Tag(keyword)) for keyword in KEYWORDS]
START_BYTES = 2**15
TEXT_VRS = {"UI", "CS", "DS", "IS"}
ROWS_TAG, FLOAT_PIXELS_TAG, PIXELS_TAG = (int(Tag(name)) for name in ("Rows", "FloatPixelData", "PixelData"))
# These start the long part of a DICOMDIR and of a SEG, which the index does not need.
STOP_TAGS = {int(Tag("DirectoryRecordSequence")), int(Tag("SegmentSequence"))}
Elements = dict[int, Any]


class Plane(NamedTuple):
    """One frame. `spacing` is along a row, along a column and across. `volume_keys` differ between echoes or phases."""

    position: Sequence[float]
    orientation: Sequence[float]
    spacing: Sequence[float]
    slope: float
    intercept: float
    volume_keys: Sequence[float]


class Header(NamedTuple):
    """`kind` is one of this module's constants, or describes an unused object in the plural.

    `pixel_format` is BitsAllocated, BitsStored and PixelRepresentation. `pixel_offset` is the position of the pixel
    data in the file, or 0 if decoding needs the whole data set.
    """

    kind: str
    series_uid: str = ""
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    sop_class_uid: str = ""
    sop_instance_uid: str = ""
    modality: str = ""
    instance_number: float = 0
    shape: Sequence[int] = ()
    transfer_syntax: str = ""
    photometric: str = ""
    pixel_format: Sequence[int] = ()
    pixel_offset: int = 0
    file_size: int = 0
    planes: Sequence[Plane] = ()

    @staticmethod
    def from_json(stored: list[Any]) -> "Header":
        return Header._make([*stored[:-1], list(map(Plane._make, stored[-1]))])


def _index_elements(dataset: Dataset) -> Elements:
    """Return the elements unconverted. pydicom's own look-up and conversion take longer than its parsing."""
    return {int(tag): element for tag, element in dataset.items()}


def _get_values(dataset: Elements, keyword: str) -> list[Any]:
    """Return an element's values. Those of a sequence are the `Elements` of its items."""
    if (element := dataset.get(tag := tag_for_keyword(keyword) or 0)) is None:
        return []
    vr, value = dictionary_VR(tag) if element.VR in (None, "UN") else element.VR, element.value
    if isinstance(element, RawDataElement):
        if vr in TEXT_VRS:
            text = (element.value or b"").decode("latin-1").strip("\0 ")
            return [part.strip() for part in text.split("\\")] if text else []
        value = convert_value(vr, element)
    if vr == "SQ":
        return list(map(_index_elements, value or ()))
    is_multiple = isinstance(value, Sequence) and not isinstance(value, str)
    return list(value) if is_multiple else [] if value is None else [value]


def _get_text(dataset: Elements, keyword: str) -> str:
    return "".join(_get_values(dataset, keyword)[:1])


def _get_numbers(dataset: Elements, keyword: str) -> list[float]:
    """Return [] for an optional element that is malformed."""
    try:
        numbers = list(map(float, _get_values(dataset, keyword)))
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _parse_plane(dataset: Elements, groups: list[Elements]) -> Plane | None:
    """`groups` are a frame's own and the shared functional groups. Return None if the geometry is incomplete."""

    def find_item(sequence: str) -> Elements:
        return next((item for group in groups if sequence for item in _get_values(group, sequence)), dataset)

    measures, rescaling = find_item("PixelMeasuresSequence"), find_item("PixelValueTransformationSequence")
    position = _get_numbers(find_item("PlanePositionSequence"), "ImagePositionPatient")
    orientation = _get_numbers(find_item("PlaneOrientationSequence"), "ImageOrientationPatient")
    spacing = _get_numbers(measures, "PixelSpacing")
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2) or min(spacing) <= 0:
        return None
    row, column = orientation[:3], orientation[3:]
    if max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1), abs(math.sumprod(row, column))) > 0.02:
        return None
    thicknesses = [*_get_numbers(measures, "SpacingBetweenSlices"), *_get_numbers(measures, "SliceThickness"), 1]
    slope, intercept = (
        float(_get_text(rescaling, keyword) or default)
        for keyword, default in (("RescaleSlope", 1), ("RescaleIntercept", 0))
    )
    keys = [sum(_get_numbers(find_item(group), keyword)) for keyword, group in VOLUME_ATTRIBUTES.items()]
    keys.append(zlib.crc32(" ".join(_get_values(dataset, "ImageType")).encode()))
    keys += _get_numbers(find_item("FrameContentSequence"), "DimensionIndexValues") if groups else []
    thickness = abs(next(filter(None, thicknesses)))
    return Plane(position, orientation, (spacing[1], spacing[0], thickness), slope, intercept, keys)


def _classify_object(dataset: Elements, header: Header, has_pixels: bool) -> str:
    if header.sop_class_uid in LABEL_CLASSES:
        return LABEL
    if header.modality in KINDS_BY_MODALITY:
        return KINDS_BY_MODALITY[header.modality]
    if header.sop_class_uid == uid.MediaStorageDirectoryStorage:
        return "index file(s)"
    if not has_pixels:
        is_image = not header.sop_class_uid or "Image Storage" in uid.UID(header.sop_class_uid, 0).name
        return DAMAGED if is_image else "object(s) without an image"
    image_type = _get_values(dataset, "ImageType")
    if "LOCALIZER" in image_type:
        return "localizer(s)"
    if "MOSAIC" in image_type:
        return "mosaic(s), which dcm2niix converts"
    is_colour = _get_values(dataset, "SamplesPerPixel") > [1]
    return "colour image(s)" if is_colour or header.photometric == "PALETTE COLOR" else SLICE


def _parse_stream(stream: BinaryIO, file_size: int, has_file_offsets: bool) -> Header:
    has_rows, pixel_tag, pixel_offset = False, 0, 0

    def is_end(tag: Any, vr: str | None, length: int) -> bool:
        nonlocal has_rows, pixel_tag, pixel_offset
        number = int(tag)  # comparing pydicom's tags is slow
        if number < ROWS_TAG:
            return number in STOP_TAGS
        has_rows |= number == ROWS_TAG
        if has_rows and FLOAT_PIXELS_TAG <= number <= PIXELS_TAG:
            pixel_tag, pixel_offset = number, stream.tell()
        return not has_rows or number >= FLOAT_PIXELS_TAG or number in STOP_TAGS

    parsed = read_partial(stream, is_end, force=True, specific_tags=TAGS)
    dataset = _index_elements(parsed) | _index_elements(parsed.file_meta)
    header = Header(
        SLICE,
        series_uid=_get_text(dataset, "SeriesInstanceUID"),
        study_uid=_get_text(dataset, "StudyInstanceUID"),
        frame_of_reference_uid=_get_text(dataset, "FrameOfReferenceUID"),
        sop_class_uid=_get_text(dataset, "SOPClassUID") or _get_text(dataset, "MediaStorageSOPClassUID"),
        sop_instance_uid=_get_text(dataset, "SOPInstanceUID"),
        modality=_get_text(dataset, "Modality"),
        photometric=_get_text(dataset, "PhotometricInterpretation"),
    )
    if (kind := _classify_object(dataset, header, bool(pixel_tag))) != SLICE:
        return header._replace(kind=kind)
    shared = _get_values(dataset, "SharedFunctionalGroupsSequence")
    groups = [[group, *shared] for group in _get_values(dataset, "PerFrameFunctionalGroupsSequence")] or [shared]
    planes = [plane for frame_groups in groups if (plane := _parse_plane(dataset, frame_groups))]
    if len(planes) != max([1, *_get_numbers(dataset, "NumberOfFrames")]):
        return header._replace(kind=NO_GEOMETRY)
    syntax = _get_text(dataset, "TransferSyntaxUID")
    has_lut = bool(_get_values(dataset, "ModalityLUTSequence"))
    is_direct = has_file_offsets and pixel_tag == PIXELS_TAG and not has_lut
    is_direct &= syntax not in ("", uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
    return header._replace(
        instance_number=sum(_get_numbers(dataset, "InstanceNumber")),
        shape=[_get_values(dataset, keyword)[0] for keyword in ("Columns", "Rows")],
        transfer_syntax=syntax,
        pixel_format=[sum(_get_values(dataset, key)) for key in ("BitsAllocated", "BitsStored", "PixelRepresentation")],
        pixel_offset=pixel_offset * is_direct,
        file_size=file_size,
        planes=[plane._replace(slope=1, intercept=0) for plane in planes] if has_lut else planes,
    )


def parse_header(path: str) -> Header | None:
    """Return None if the file cannot be opened. That may be temporary, so it must not be cached."""
    try:
        with open(path, "rb") as file:
            start, file_size = file.read(START_BYTES), os.fstat(file.fileno()).st_size
            if not has_dicom_signature(start[:SIGNATURE_BYTES]):
                return Header(DAMAGED if path.lower().endswith(DICOM_SUFFIXES) else NOT_DICOM)
            # pydicom calls `tell` for each element, which is a system call on a file. Most headers lie within `start`.
            with suppress(Exception):
                stream = add_missing_preamble(buffer := io.BytesIO(start))
                header = _parse_stream(stream, file_size, stream is buffer)
                if header.kind == SLICE and stream.tell() < len(start):
                    return header
            stream = add_missing_preamble(file)
            return _parse_stream(stream, file_size, stream is file)
    except OSError as error:
        return None if error.errno else Header(DAMAGED)  # pydicom raises OSError for a truncated sequence
    except Exception:  # pydicom has no common type for a corrupt file
        return Header(DAMAGED)


def parse_headers(paths: Sequence[str]) -> list[Header | None]:
    return list(map(parse_header, paths))
