"""Recognising and reading single DICOM files. pydicom is imported on first use."""

import io
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.files import list_directory
from nnattn_core.io.image_checks import translate_read_errors

if TYPE_CHECKING:
    from pydicom import Dataset

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NON_DICOM_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gz", ".nii", ".nrrd", ".mha", ".mhd", ".mgz"),
    *(".webp", ".gif", ".jp2", ".npy", ".npz", ".b2nd", ".pkl", ".json", ".csv", ".txt", ".xml"),
)
SIGNATURE_BYTES = 1024
UID_ROOT = b"1.2.840.10008."
FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of a file with no preamble, in either byte order
ANNOTATION_MODALITIES = ("RTDOSE", "SEG")  # these have pixels, but are not scans
MAX_PIXELS = 2**28
# pydicom parses a value on first access, so every access to a header needs this.
translate_dicom_errors = partial(translate_read_errors, format_name="DICOM")


class DicomImage(NamedTuple):
    """`pixels` has shape ([frames,] rows, columns[, 3]).

    Greyscale pixels are float32 after the modality LUT (Hounsfield units for CT), with MONOCHROME1 inverted and no
    window applied. If that LUT is the identity, 16-bit integers keep their type. Colour pixels are RGB in their stored
    type. `padding_mask` is True at PixelPaddingValue, or None.
    """

    pixels: np.ndarray
    padding_mask: np.ndarray | None
    header: "Dataset"


def is_dicom(path: Path) -> bool:
    """Recognise a DICOM file by its suffix, its preamble, or else its first group and a standard UID."""
    if not path.is_file() or not os.access(path, os.R_OK) or path.name.upper() == "DICOMDIR":
        return False
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    with path.open("rb") as file:
        return has_dicom_signature(file.read(SIGNATURE_BYTES))


def may_be_dicom(path: Path) -> bool:
    """Decide by the name alone. DICOM files have any name, often a UID with no extension."""
    return not path.name.lower().endswith(NON_DICOM_SUFFIXES)


def has_dicom_signature(start: bytes) -> bool:
    return b"DICM" in (start[128:132], start[:4]) or (start[:2] in FIRST_GROUPS and UID_ROOT in start)


def add_missing_preamble(file: BinaryIO) -> BinaryIO:
    """Return a stream at the start of `file`. pydicom needs both the preamble and the prefix, or neither."""
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    return io.BytesIO(bytes(128) + file.read()) if start[:4] == b"DICM" and start[4:] in FIRST_GROUPS else file


def read_dataset(path: Path, stop_before_pixels: bool) -> "Dataset":
    import pydicom

    with path.open("rb") as file:
        dataset = pydicom.dcmread(add_missing_preamble(file), stop_before_pixels=stop_before_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = pydicom.uid.ExplicitVRLittleEndian if is_little_endian else pydicom.uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


def read_dicom_header(path: Path) -> "Dataset":
    """Read all elements but the pixels. Raises `InputError` if the header is corrupt or truncated."""
    with translate_dicom_errors(path):
        header = read_dataset(path, stop_before_pixels=True)
        sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in header and (not sop_class or "Image Storage" in sop_class.name):
            raise ValueError("its header is incomplete")
        return header


def is_image_header(header: "Dataset") -> bool:
    """False for structure sets, plans, doses, segmentations, reports and vendors' private objects."""
    return "Rows" in header and "BitsAllocated" in header and header.get("Modality") not in ANNOTATION_MODALITIES


def is_dicom_image(path: Path) -> bool:
    """A corrupt DICOM file counts as an image, so that it is reported when read and not skipped."""
    try:
        return is_dicom(path) and is_image_header(read_dicom_header(path))
    except InputError:
        return True


def read_patient_id(path: Path) -> str | None:
    """Return the PatientID of a DICOM file, or of a series directory. None if it is absent or empty."""
    if path.is_dir():
        file = next((file for file in sorted(path.glob("[!.]*")) if is_dicom_image(file)), None)
        return read_patient_id(file) if file else None
    with translate_dicom_errors(path):
        return str(read_dicom_header(path).get("PatientID") or "").strip() or None


def read_dicom_image(path: Path) -> DicomImage:
    """Decode the pixels of one file in any standard transfer syntax but video."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    from nnattn_core.io.dicom import codecs  # noqa: F401  # registers the decoders

    with translate_dicom_errors(path):
        dataset = read_dataset(path, stop_before_pixels=False)
        if "Rows" not in dataset:
            raise ValueError(f"it contains no image; Modality is {dataset.get('Modality')}")
        shape = [int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns]
        if np.prod(shape, dtype=float) > MAX_PIXELS:
            cause = f"has shape {shape}, over the limit of {MAX_PIXELS:,} pixels"
            raise InputError(path, cause, "export it again if the header is corrupt; otherwise crop it")
        stored, photometric = dataset.pixel_array, dataset.PhotometricInterpretation
        if photometric == "PALETTE COLOR":
            return DicomImage(apply_color_lut(stored, dataset)[..., :3], None, dataset)
        if dataset.SamplesPerPixel > 1:
            return DicomImage(stored, None, dataset)
        padding_mask = _find_padding(stored, dataset)
        if photometric == "MONOCHROME1":
            stored = invert_pixels(stored, dataset.BitsStored)
        for keyword, default in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
            if dataset.get(keyword) is None:
                setattr(dataset, keyword, default)
        rescaling = _get_rescaling(dataset)
        is_identity = (rescaling.get("RescaleSlope"), rescaling.get("RescaleIntercept")) == (1, 0)
        if is_identity and stored.dtype in (np.uint16, np.int16) and not rescaling.get("ModalityLUTSequence"):
            return DicomImage(stored, padding_mask, dataset)
        return DicomImage(apply_modality_lut(stored, rescaling).astype(np.float32), padding_mask, dataset)


def invert_pixels(stored: np.ndarray, bits_stored: int) -> np.ndarray:
    """Invert MONOCHROME1 as ITK does."""
    return (-1 if stored.dtype.kind == "i" else 2**bits_stored - 1) - stored


def _get_rescaling(dataset: "Dataset") -> "Dataset":
    """Enhanced DICOM keeps the slope and the intercept in a functional group."""
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = dataset.get(keyword) or []
        if len(groups) == 1 and groups[0].get("PixelValueTransformationSequence"):
            return groups[0].PixelValueTransformationSequence[0]
    return dataset


def _find_padding(stored: np.ndarray, dataset: "Dataset") -> np.ndarray | None:
    limits = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # The cast wraps a negative value that was written with the value representation US.
    values = np.array([limit for limit in limits if isinstance(limit, int)]).astype(stored.dtype)
    return (stored >= values.min()) & (stored <= values.max()) if len(values) else None


def contains_dicom(path: Path) -> bool:
    """Whether `path` is a directory with a DICOM image. A structure set or a report alone is not a scan."""
    return path.is_dir() and os.access(path, os.R_OK) and any(map(is_dicom_image, list_directory(path)))
