"""Per-image metadata for planning and duplicate detection, read once and cached."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnattn_classify.data.decoding import decode_image
from nnattn_classify.data.images import JPEG_SUFFIXES, convert_to_pillow
from nnattn_classify.data.intensity import WHITE_LEVELS, IntensityStatistics, measure_intensity
from nnattn_core.errors import Problems
from nnattn_core.files import compute_digest, write_text
from nnattn_core.io.caching import load_cached
from nnattn_core.io.image_checks import inspect_in_threads

CACHE_VERSION = 2
REDUCED_SIZE = 256
MIN_LEVEL_COUNT = 16


class ImageMetadata(NamedTuple):
    """`content` is a hash of the pixel values. `fingerprint` is the same for a copy in another bit depth or colour
    mode, and empty for a blank image. `mean` is red, green and blue.
    """

    content: str
    size: list[int]
    coloured: bool
    mean: list[float]
    intensity: IntensityStatistics
    fingerprint: str = ""
    pixel_aspect: float = 1.0


def read_metadata(paths: list[Path], cache: Path | None, problems: Problems) -> list[ImageMetadata]:
    """Return the metadata, cached until a file changes, or an empty list if an image cannot be read."""
    signatures = [(p.absolute(), (s := p.stat()).st_size, s.st_ctime_ns) if os.path.isfile(p) else None for p in paths]
    cache_file = cache and cache / "pictures" / f"{compute_digest(CACHE_VERSION, signatures)}.json"
    if cache_file and (metadata := load_cached(cache_file, _read_cache_file)):
        return metadata
    # A reduced JPEG matches only another JPEG.
    has_other_formats = any(path.suffix.lower() not in JPEG_SUFFIXES for path in paths)
    metadata = inspect_in_threads(lambda path: _inspect_image(path, has_other_formats), paths, problems)
    if len(metadata) < len(paths):
        return []
    if cache_file:
        write_text(cache_file, json.dumps(metadata))
    return metadata


def _read_cache_file(path: Path) -> list[ImageMetadata]:
    rows = (ImageMetadata(*row) for row in json.loads(path.read_bytes()))
    return [row._replace(intensity=IntensityStatistics(*row.intensity)) for row in rows]


def _inspect_image(path: Path, needs_full_size: bool) -> ImageMetadata:
    image = decode_image(path, REDUCED_SIZE)
    content = _hash_arrays(np.asarray(convert_to_pillow(image)))  # it enters data_digest in run.json
    if needs_full_size and image.pixels.shape[1::-1] != image.size:
        image = decode_image(path)
    pixels, intensity = np.atleast_3d(image.pixels), measure_intensity(image)
    coloured = bool((pixels[..., 1:] != pixels[..., :1]).any())
    mean = compute_mean_colour(pixels)
    fingerprint = _compute_fingerprint(pixels if coloured else pixels[..., :1])
    return ImageMetadata(content, list(image.size), coloured, mean, intensity, fingerprint, image.pixel_aspect)


def compute_mean_colour(pixels: np.ndarray) -> list[float]:
    sample = np.atleast_3d(pixels)[:: -(-len(pixels) // 64), :: -(-pixels.shape[1] // 64)].astype(float)
    return np.broadcast_to(sample.mean((0, 1)), 3).tolist()


def _compute_fingerprint(pixels: np.ndarray) -> str:
    """Hash the order of neighbouring values, which no change of bit depth alters."""
    if (pixels == pixels[0, 0]).all():
        return ""
    values, shape = pixels.ravel(), np.array(pixels.shape)
    if len(np.unique(values[:: len(values) // 4096 | 1])) >= MIN_LEVEL_COUNT:
        return _hash_arrays(shape, np.packbits(pixels[1:] > pixels[:-1]), np.packbits(pixels[:, 1:] > pixels[:, :-1]))
    # Images with few grey levels can have the same order and differ in brightness, so hash their 8-bit values.
    high = float(values.max())
    white_level = next((level for level in WHITE_LEVELS if level >= high), high)
    return _hash_arrays(shape, np.rint(values * np.float32(255 / white_level)).astype(np.int64))


def _hash_arrays(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:24]
