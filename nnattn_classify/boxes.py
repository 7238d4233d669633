"""Weakly supervised localisation: a bounding box from attention maps, without box labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from nnattn_classify.data.decoding import Size
from nnattn_classify.data.images import compute_crop_box

BLUR_SIGMA = 0.02  # Gaussian sigma, as a fraction of the image width
GRID_SIZE = 96  # edge length of the grid that the maps are resized to


def resize_map(values: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))


def extract_box(maps: Sequence[np.ndarray], size: Size, crop: float, threshold: float = 0.5) -> list[float]:
    """Return left, top, right and bottom in the pixels of an image of `size`, whose centre `crop` the maps cover.

    Of the connected components above `threshold` times the maximum where all maps overlap, the box encloses the one
    with the largest summed attention.
    """
    left, top, right, bottom = compute_crop_box(size, crop)
    sigma = BLUR_SIGMA * GRID_SIZE * np.array([(right - left) / (bottom - top), 1])
    blurred = np.stack(
        [ndimage.gaussian_filter(resize_map(item, (GRID_SIZE, GRID_SIZE)), sigma.clip(max=GRID_SIZE)) for item in maps]
    )
    peaks = blurred.max((1, 2), keepdims=True)
    masks = blurred >= threshold * peaks
    regions, count = ndimage.label(masks.any(0))
    mass = np.bincount(regions.ravel(), (blurred / peaks.clip(min=1e-20)).sum(0).ravel())
    candidates = np.unique(regions[masks.all(0)]) if masks.all(0).any() else np.arange(1, count + 1)
    rows, columns = ndimage.find_objects(regions)[candidates[mass[candidates].argmax()] - 1]
    return to_pixel_box(np.array([columns.start, rows.start, columns.stop, rows.stop]) / GRID_SIZE, size, crop)


def to_pixel_box(fractions: np.ndarray, size: Size, crop: float) -> list[float]:
    """Convert a box from fractions of the centre `crop` to pixels of an image of `size`."""
    left, top, right, bottom = compute_crop_box(size, crop)
    return ([left, top] * 2 + fractions * ([right - left, bottom - top] * 2)).round(1).tolist()


def compute_paired_iou(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    low, high = np.maximum(boxes, other_boxes)[:, :2], np.minimum(boxes, other_boxes)[:, 2:]
    intersection = (high - low).clip(min=0).prod(1)
    return intersection / (sum((item[:, 2:] - item[:, :2]).prod(1) for item in (boxes, other_boxes)) - intersection)
