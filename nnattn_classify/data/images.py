"""Find 2D image files, and convert them for display."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from nnattn_classify.data.decoding import DecodedImage, Size, decode_image
from nnattn_core.data.names import is_label_directory, strip_label_affix
from nnattn_core.io.dicom.files import is_dicom_image
from nnattn_core.io.scan_files import walk_files
from nnattn_core.outputs import exclude_outputs

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
SUFFIXES = (*JPEG_SUFFIXES, ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".j2k")


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or is_dicom_image(path)


def find_images(root: Path) -> list[Path]:
    """Find the images below `root`, excluding nnattn's own output files."""
    return exclude_outputs(sorted(filter(is_image_file, walk_files(root))))


def is_in_mask_directory(relative_path: Path) -> bool:
    """`mask` and `roi` may name a class or contain crops, so they are not mask directories."""
    return any(is_label_directory(p) and not re.fullmatch("mask|rois?", p.name.lower()) for p in relative_path.parents)


def exclude_masks(paths: list[Path]) -> list[Path]:
    """Drop `x_mask.png` and `x_mask_1.png` beside `x.png`, and then also such a mask whose image is missing."""
    stems = {(path.parent, path.stem) for path in paths}
    affixes: dict[Path, str] = {}
    paired_affixes = set()
    for path in paths:
        for name in (path.stem, re.sub(r"[ _-]?\d{1,2}$", "", path.stem)):
            if (plain_name := strip_label_affix(name)) != name:
                affixes[path] = name.replace(plain_name, "", 1).lower()
                if (path.parent, plain_name) in stems:
                    paired_affixes.add(affixes[path])
    return [path for path in paths if affixes.get(path) not in paired_affixes]


def read_image(path: Path, min_size: int | None = None) -> tuple[Image.Image, Size]:
    """Return an image of mode L, RGB or F, and its full size. A JPEG may be reduced, to no less than `min_size`."""
    image = decode_image(path, min_size)
    return convert_to_pillow(image), image.size


def convert_to_pillow(image: DecodedImage) -> Image.Image:
    """Pillow has no mode for colour of more than 8 bits, so that is rescaled to uint8."""
    if (pixels := image.pixels).dtype == np.uint8:
        return Image.fromarray(pixels)
    return Image.fromarray(rescale_to_uint8(pixels) if pixels.ndim == 3 else pixels.astype(np.float32, copy=False))


def rescale_to_uint8(array: np.ndarray) -> np.ndarray:
    """Min-max scale to 0 to 255, which makes the result independent of the bit depth."""
    array = array.astype(np.float32)
    low, high = array.min(), array.max()
    return ((array - low) * (255 / (high - low) if high > low else 0) + 0.5).astype(np.uint8)


def compute_crop_box(size: Size, crop: float) -> tuple[int, int, int, int]:
    """Return left, top, right and bottom of the centre crop that keeps the fraction `crop` of each axis."""
    left, top = (min(round(length * (1 - crop) / 2), (length - 1) // 2) for length in size)
    return left, top, size[0] - left, size[1] - top
