"""Decode a 2D image file into its pixel values: upright, at full bit depth, with white as the highest value."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from nnattn_core.errors import InputError
from nnattn_core.io.dicom.files import is_dicom, read_dicom_header, read_dicom_image, translate_dicom_errors
from nnattn_core.io.image_checks import translate_read_errors

FORMATS = "PNG, JPEG, JPEG 2000, TIFF, BMP, WebP, GIF or DICOM"
PILLOW_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "WEBP", "GIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ORIENTATION_CHUNK = re.compile(rb"eXIf|(tEX|zTX|iTX)t[^\0]{0,79}(exif|xmp)")  # a type, and a text chunk's keyword
SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio")  # each is (vertical, horizontal)
MAX_PIXELS = 80_000_000
BYTE_ENCODING = "uint8"
Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class DecodedImage:
    """`pixels` is (height, width) or (height, width, 3). It is smaller than `size` if a JPEG was decoded reduced.

    Its type is uint8, float32 or, for grey pixels, a 16-bit integer. Images of one `encoding` share a unit.
    The other fields come from DICOM: the display `window` as (low, high), the highest value that BitsStored allows, the
    mask of the padding, and a pixel's width divided by its height.
    """

    pixels: np.ndarray
    size: Size
    encoding: str
    window: tuple[float, float] | None = None
    white_level: float | None = None
    padding_mask: np.ndarray | None = None
    pixel_aspect: float = 1.0


def decode_image(path: Path, min_size: int | None = None) -> DecodedImage:
    """With `min_size`, a JPEG may be decoded at a reduced size whose width and height are at least `min_size`."""
    if not path.is_file():
        raise InputError(path, "does not exist", "correct its name in the table; names are relative to the table")
    with translate_read_errors(path, remedy=f"copy it again, or save it as {FORMATS}"):
        with path.open("rb") as file:
            is_tiff = file.read(4) in TIFF_SIGNATURES
        if is_dicom(path):
            image = _decode_dicom(path)
        else:
            image = _decode_tiff(path) if is_tiff else _decode_with_pillow(path, min_size)
    return _require_finite(path, image)


def convert_pixels(location: object, pixels: np.ndarray | Image.Image) -> DecodedImage:
    """Validate an image in memory like a file. An array has the shape (height, width) or (height, width, channels)."""
    orientation = 1
    if isinstance(pixels, Image.Image):
        frame_count = 1 if pixels.format == "MPO" else getattr(pixels, "n_frames", 1)
        _validate_dimensions(location, *pixels.size, frame_count)
        orientation = pixels.getexif().get(ExifTags.Base.Orientation, 1)
        pixels = _convert_to_array(pixels)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        cause = f"has shape {list(pixels.shape)} and type {pixels.dtype}"
        raise InputError(location, cause, "give real numbers as (height, width) or (height, width, channels)")
    _validate_dimensions(location, *(size := (pixels.shape[1], pixels.shape[0])), 1)
    return _require_finite(location, _build_image(location, pixels, size, orientation))


def _require_finite(path: object, image: DecodedImage) -> DecodedImage:
    if image.pixels.dtype.kind == "f" and not np.isfinite(image.pixels).all():
        raise InputError(path, "has NaN or infinite pixels", "replace them with the background's value")
    return image


def _validate_dimensions(path: object, width: int, height: int, frame_count: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(path, f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}", "shrink it")
    if frame_count > 1:
        raise InputError(path, f"contains {frame_count} frames", "save each frame as a separate image")


def _decode_with_pillow(path: Path, min_size: int | None) -> DecodedImage:
    with Image.open(path, formats=PILLOW_FORMATS) as file:
        # The further frames of an MPO file are a camera's previews.
        _validate_dimensions(path, *file.size, 1 if file.format == "MPO" else getattr(file, "n_frames", 1))
        is_deep_png = file.format == "PNG" and ";16" in str(file.tile[0][3])
        if file.format == "PNG":
            with Image.open(path, formats=PILLOW_FORMATS) as copy:
                copy.verify()  # decoding skips its checksums
        size = file.size
        # Pillow reduces 16-bit colour to 8 bits, and shifts JPEG 2000 samples to fill their container.
        if file.format == "JPEG2000":
            pixels = imagecodecs.jpeg2k_decode(path.read_bytes())
        elif is_deep_png:
            pixels = imagecodecs.png_decode(content := path.read_bytes())
        else:
            if min_size:
                file.draft(None, (min_size, min_size))
            pixels = _convert_to_array(file)
        has_exif = file.format != "JPEG2000" and (not is_deep_png or _may_contain_exif(content))
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    return _build_image(path, pixels, size, orientation)


def _may_contain_exif(png: bytes) -> bool:
    """Pillow decodes all pixels to reach the later chunks, so it is asked only if one may hold an orientation."""
    offset = len(PNG_SIGNATURE)
    while offset < len(png):
        if ORIENTATION_CHUNK.match(png, offset + 4):
            return True
        offset += int.from_bytes(png[offset : offset + 4]) + 12
    return False


def _convert_to_array(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", "LA", "RGB", "RGBA") or image.mode[0] in "IF":
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _decode_tiff(path: Path) -> DecodedImage:
    photometric = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as file:
        areas = [series.keyframe.imagewidth * series.keyframe.imagelength for series in file.series]
        # Smaller series are thumbnails or labels.
        largest = [series for series, area in zip(file.series, areas) if area == max(areas)]
        series: Any = largest[0]
        page, lengths = series.keyframe, dict(zip(series.axes, series.shape))
        size, sample_count = (page.imagewidth, page.imagelength), page.samplesperpixel
        frame_count = sum(math.prod(item.shape) for item in largest) // (max(areas) * sample_count)
        _validate_dimensions(path, *size, frame_count)
        if sample_count > 4:
            raise InputError(path, f"has {sample_count} channels", "save it with 1 or 3 channels")
        pixels = series.asarray()
        if "S" in lengths:
            pixels = np.moveaxis(pixels, series.axes.index("S"), -1)
        pixels = pixels.reshape(size[1], size[0], sample_count)
        orientation = int(page.tags.valueof("Orientation", 1))
        if page.photometric == photometric.PALETTE:
            palette = page.colormap if page.colormap.max() < 256 else page.colormap >> 8
            pixels = palette.T.astype(np.uint8)[pixels[..., 0].astype(np.uint16)]
        elif page.photometric not in (photometric.MINISBLACK, photometric.MINISWHITE, photometric.RGB):
            with Image.open(path, formats=("TIFF",)) as converted:  # CMYK, YCbCr or CIELAB; Pillow also orients it
                pixels = np.asarray(converted.convert("RGB"))
            return _build_image(path, pixels, (pixels.shape[1], pixels.shape[0]), 1)
        elif sample_count in (2, 4) and not any(page.extrasamples) and np.ptp(pixels[..., -1].astype(np.float32)):
            cause = f"has {sample_count} channels, and the last is not marked as alpha"
            raise InputError(path, cause, "save it with 1 or 3 channels")
        elif page.bitspersample < 8:
            pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        if page.photometric == photometric.MINISWHITE:
            is_unsigned = pixels.dtype.kind == "u"
            pixels = 2 ** max(page.bitspersample, 8) - 1 - pixels if is_unsigned else -pixels.astype(np.float32)
    return _build_image(path, pixels, size, orientation)


def _build_image(path: object, pixels: np.ndarray, size: Size, orientation: int) -> DecodedImage:
    """Drop the alpha channel and apply the EXIF `orientation`."""
    pixels = np.atleast_3d(pixels)
    if pixels.dtype.kind == "c" or pixels.shape[2] > 4:
        raise InputError(path, "has complex pixels or more than 4 channels", "save it with 1 or 3 real channels")
    if pixels.shape[2] in (2, 4):
        colour, alpha = pixels[..., :-1], pixels[..., -1:]
        is_drawn_in_alpha = (alpha != alpha[0, 0]).any() and (colour == colour[0, 0]).all()
        pixels = alpha if is_drawn_in_alpha else colour
    if orientation in (5, 6, 7, 8):
        pixels, size = pixels.swapaxes(0, 1), (size[1], size[0])
    pixels = pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if pixels.dtype == np.uint8:
        return DecodedImage(pixels, size, BYTE_ENCODING)
    if pixels.dtype in (np.uint16, np.int16) and pixels.ndim == 2:
        return DecodedImage(pixels, size, "integer")
    with np.errstate(over="ignore"):  # decode_image rejects the infinities
        return DecodedImage(pixels.astype(np.float32), size, "float" if pixels.dtype.kind == "f" else "integer")


def _decode_dicom(path: Path) -> DecodedImage:
    header = read_dicom_header(path)
    with translate_dicom_errors(path):
        frame_count = int(header.get("NumberOfFrames") or 1)
        _validate_dimensions(path, header.get("Columns", 0), header.get("Rows", 0), frame_count)
        pixels, padding_mask, header = read_dicom_image(path)
        image = DecodedImage(pixels, (header.Columns, header.Rows), BYTE_ENCODING, pixel_aspect=_read_aspect(header))
        if pixels.ndim == 3:
            is_uint8 = pixels.dtype == np.uint8
            return image if is_uint8 else replace(image, pixels=pixels.astype(np.float32), encoding="integer")
        bit_count = header.get("BitsStored") or header.BitsAllocated
        slope, intercept = float(header.get("RescaleSlope", 1)), float(header.get("RescaleIntercept", 0))
        stored_limits = np.array([0, 2**bit_count - 1]) - 2 ** (bit_count - 1) * header.get("PixelRepresentation", 0)
        low, high = (slope * stored_limits + intercept).tolist()
        if (low, high) == (0, 255) and "ModalityLUTSequence" not in header:
            return replace(image, pixels=pixels.astype(np.float32))  # the type enters data_digest in run.json
        window = _read_first_window(header)
        if window and header.PhotometricInterpretation == "MONOCHROME1":
            window = low + high - window[1], low + high - window[0]
        # Hounsfield units do not depend on the bit depth.
        encoding = "dicom-ct" if header.get("Modality") == "CT" else f"dicom-{bit_count}-bit"
        white_level = high if low == 0 and 0 < high < 2**16 - 1 else None
        return replace(image, encoding=encoding, window=window, white_level=white_level, padding_mask=padding_mask)


def _read_numbers(header: Any, keyword: str) -> list[float]:
    """Return an empty list if the element is absent or malformed, since these elements are optional."""
    try:
        values = np.array(header.get(keyword), float).ravel()
    except ValueError:
        return []
    return values.tolist() if np.isfinite(values).all() else []


def _read_first_window(header: Any) -> tuple[float, float] | None:
    centres, widths = _read_numbers(header, "WindowCenter"), _read_numbers(header, "WindowWidth")
    return (centres[0] - widths[0] / 2, centres[0] + widths[0] / 2) if centres and widths and widths[0] > 0 else None


def _read_aspect(header: Any) -> float:
    spacings = (_read_numbers(header, keyword) for keyword in SPACING_KEYWORDS)
    return next((pair[1] / pair[0] for pair in spacings if len(pair) == 2 and min(pair) > 0), 1.0)
