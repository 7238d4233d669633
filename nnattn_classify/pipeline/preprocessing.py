"""Conversion of images to network inputs, and their memory-mapped cache."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from nnattn_classify.boxes import resize_map
from nnattn_classify.data.decoding import BYTE_ENCODING, DecodedImage, Size, decode_image
from nnattn_classify.data.images import compute_crop_box, convert_to_pillow, rescale_to_uint8
from nnattn_classify.data.intensity import fill_padding, map_intensity, select_value_range
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.plans import Plan
from nnattn_core.files import compute_digest, write_atomically
from nnattn_core.io.caching import load_cached
from nnattn_core.progress import iterate_case_results

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
BLOCK_ROW_COUNT = 32
Box = tuple[int, int, int, int]  # left, top, right, bottom


class NetworkInput(NamedTuple):
    """`pixels` has the plan's shape, and is padding outside `content_box`. `size` and `encoding` are the file's."""

    pixels: np.ndarray
    size: Size
    content_box: Box
    encoding: str

    @property
    def content(self) -> np.ndarray:
        left, top, right, bottom = self.content_box
        return self.pixels[:, top:bottom, left:right]


def get_input_dtype(plan: Plan) -> type:
    """Return uint8, which halves the cache, unless the plan maps images of more than 8 bits."""
    return np.float16 if plan.intensity == "dataset" and plan.value_ranges else np.uint8


def compute_decoding_size(plan: Plan) -> int:
    """Return the edge length down to which a JPEG may be decoded reduced."""
    return round(2 * max(plan.size) / plan.crop)


def read_input(path: Path, plan: Plan) -> NetworkInput:
    return preprocess_image(decode_image(path, compute_decoding_size(plan)), plan)


def preprocess_image(image: DecodedImage, plan: Plan) -> NetworkInput:
    left, top, right, bottom = box = _compute_content_box(image, plan)
    pixels: np.ndarray = np.zeros(plan.shape, get_input_dtype(plan))
    content = resample_image(image, plan, (right - left, bottom - top), plan.crop, plan.channels)
    pixels[:, top:bottom, left:right] = content
    return NetworkInput(pixels, image.size, box, image.encoding)


def _compute_content_box(image: DecodedImage, plan: Plan) -> Box:
    height, width = plan.size
    if plan.resize == "stretch":
        return 0, 0, width, height
    extent = np.array([image.size[0] * image.pixel_aspect, image.size[1]])
    content_width, content_height = (max(1, round(length)) for length in extent * min([width, height] / extent))
    left, top = (width - content_width) // 2, (height - content_height) // 2
    return left, top, left + content_width, top + content_height


def resample_image(image: DecodedImage, plan: Plan, size: Size, crop: float, channel_count: int) -> np.ndarray:
    """Return the centre `crop` as (1 or 3, height, width) in the plan's input dtype. Other pixels have no effect."""

    def resize_crop(source: Image.Image) -> Image.Image:
        resized = source.crop(compute_crop_box(source.size, crop)).resize(size, Image.Resampling.BILINEAR)
        return resized.convert("L") if resized.mode == "RGB" and channel_count == 1 else resized

    if plan.intensity == "per-image":
        return np.moveaxis(np.atleast_3d(rescale_to_uint8(np.asarray(resize_crop(convert_to_pillow(image))))), -1, 0)
    if image.encoding == BYTE_ENCODING:
        resized = np.asarray(resize_crop(Image.fromarray(image.pixels.astype(np.uint8, copy=False))))
        lookup_table = _build_lookup_table(np.dtype(np.uint8), (0, 255), tuple(plan.intensity_levels))
        values = lookup_table.take(np.moveaxis(np.atleast_3d(resized), -1, 0))
    elif image.pixels.itemsize == 2:  # mapped before resizing, which would spread a hot pixel over its neighbours
        value_range = select_value_range(image, plan.value_ranges)
        lookup_table = _build_lookup_table(image.pixels.dtype, tuple(value_range), tuple(plan.intensity_levels))
        left, top, right, bottom = compute_crop_box(image.size, crop)
        rows = _map_and_resize_rows(fill_padding(image)[top:bottom, left:right], lookup_table, size[1])
        values = resize_map(rows, size)[None]
    else:
        value_range, pixels = select_value_range(image, plan.value_ranges), np.atleast_3d(fill_padding(image))
        if pixels.shape[2] > channel_count:
            pixels = pixels @ LUMA_WEIGHTS[:, None]
        planes = (map_intensity(plane, value_range, plan.intensity_levels) for plane in np.moveaxis(pixels, -1, 0))
        values = np.stack([np.asarray(resize_crop(Image.fromarray(plane))) for plane in planes])
    return (255 * values.clip(0, 1) + 0.5).astype(np.uint8) if get_input_dtype(plan) is np.uint8 else values


@lru_cache(maxsize=8)
def _build_lookup_table(dtype: np.dtype, value_range: tuple[float, ...], levels: tuple[float, ...]) -> np.ndarray:
    """Return the mapped value of each integer, at the index that its bits have as an unsigned integer."""
    return map_intensity(np.arange(256**dtype.itemsize).astype(dtype), value_range, levels)


def _map_and_resize_rows(pixels: np.ndarray, lookup_table: np.ndarray, height: int) -> np.ndarray:
    """Resize `lookup_table[pixels]` to `height` rows with Pillow's bilinear filter, in blocks that stay in cache."""
    scale, centres = len(pixels) / height, np.arange(len(pixels)) + 0.5
    radius, resized_centres = max(scale, 1), scale * (np.arange(height) + 0.5)
    sums, weight_sums = np.zeros((height, pixels.shape[1]), np.float32), np.zeros(height, np.float32)
    for start in range(0, len(pixels), BLOCK_ROW_COUNT):
        block = slice(start, start + BLOCK_ROW_COUNT)
        rows = slice(*resized_centres.searchsorted([start - radius, block.stop + radius]))
        weights = (1 - np.abs(centres[block] - resized_centres[rows, None]) / radius).clip(min=0).astype(np.float32)
        sums[rows] += weights @ lookup_table.take(pixels[block].view(np.uint16), mode="clip")
        weight_sums[rows] += weights.sum(1)
    return sums / weight_sums[:, None]


def crop_map(values: np.ndarray, content_box: Box, plan: Plan) -> np.ndarray:
    left, top, right, bottom = content_box
    if [bottom - top, right - left] == plan.size:
        return values
    return resize_map(values, (plan.size[1], plan.size[0]))[top:bottom, left:right]


@dataclass(frozen=True)
class ImageCache:
    """The network inputs of all cases in one file. It is mapped on access, so that pickling copies no pixels."""

    path: Path
    shape: tuple[int, ...]
    dtype: type

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=self.shape)[indices])


def build_image_cache(metadata: CollectionMetadata, plan: Plan, cache: Path) -> ImageCache:
    parameters = plan.shape, plan.crop, plan.resize, plan.intensity, plan.value_ranges, plan.intensity_levels
    path = cache / "pictures" / f"{compute_digest(metadata.image_metadata, parameters)}.bytes"
    paths = [case.image for case in metadata.dataset.cases if case.image]
    image_cache = ImageCache(path, (len(paths), *plan.shape), get_input_dtype(plan))
    if load_cached(path, lambda _: image_cache[np.array([0])]) is None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(iterate_case_results("Resizing", lambda p: read_input(p, plan).pixels.tobytes(), paths))
    return image_cache
