"""A box around the whole object: the attention maps locate it, and the strongest closed edge around them bounds it.

Attention covers only the part that identifies a class, which may lie at the object's rim. The edge is searched among
ellipses by Daugman's operator, the mean outward derivative along a contour. Each level of a pyramid holds one size.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from scipy import fft, ndimage
from scipy.special import softmax

from nnattn_classify.boxes import resize_map

GRID_SIZE = 32  # edge length of the grid on which the attended region is measured
MAP_THRESHOLD = 0.15  # as a fraction of the maximum
RADIUS_PER_SIGMA = 3.0

LOG_SIZES = np.linspace(-1.5, 1.0, 20)  # of each level's ellipses, relative to the attended region
RADIUS, KERNEL_RADIUS, MAX_OFFSET = 8, 10, 7  # in cells of a level
MIN_RADIUS_PIXELS = 5  # smaller ellipses would fit noise
GRADIENT_SIZE = 2 * (KERNEL_RADIUS + MAX_OFFSET) + 1
SHAPES = [(1.0, 0.0), *product((1.2, 1.45), np.arange(4) * math.pi / 4)]  # axis ratio and rotation
SATURATION = 0.6  # times the RMS gradient, so that a complete edge outscores a short bright one
BLACK_LEVEL, BLACK_WEIGHT = 0.01, 0.3  # the border of the field of view is a closed edge too, and counts less
MIN_SCORE = 0.45  # about the highest score of white noise
OFFSET_PENALTY, SIZE_PENALTY = 0.02, 0.1
TEMPERATURE = 0.025
# Where the outside is brighter, the edge may be the inner one of a wall, such as a skull.
DARK_MARGIN, BRIGHT_MARGIN = 1.18, 1.03


@cache
def _build_kernels() -> tuple[np.ndarray, np.ndarray]:
    """Return the spectrum of each shape's outward normals along its contour, and its half width and height."""
    kernels, extents, cells = [], [], np.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1)
    points = np.stack(np.meshgrid(cells, cells), -1)
    for ratio, angle in SHAPES:
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        axes = rotation * RADIUS * np.array([ratio**0.5, ratio**-0.5])
        unit_points = points @ (inverse := np.linalg.inv(axes)).T
        normals = unit_points @ inverse
        weights = (1 - RADIUS * np.abs(np.linalg.norm(unit_points, axis=2) - 1)).clip(min=0)
        kernels.append(np.moveaxis(normals, 2, 0) / (np.linalg.norm(normals, axis=2) + 1e-9) * weights / weights.sum())
        extents.append(np.linalg.norm(axes, axis=1))
    return fft.rfft2(np.array(kernels, np.float32), (GRADIENT_SIZE + 1,) * 2).conj(), np.array(extents)


def _measure_attended_region(maps: Sequence[np.ndarray], size: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the centre (x, y) and the radius, in pixels, of the component with the most attention."""
    resized = [resize_map(values, (GRID_SIZE, GRID_SIZE)) + np.float32(1e-20) for values in maps]
    attention = np.sum([values / values.max() for values in resized], 0)
    weights = (attention - MAP_THRESHOLD * attention.max()).clip(min=0)
    components = ndimage.label(weights)[0]
    rows, columns = np.nonzero(components == np.bincount(components.ravel(), weights.ravel()).argmax())
    cell, weights = size / GRID_SIZE, weights[rows, columns]
    points, weights = (np.stack([columns, rows], 1) + 0.5) * cell, weights / weights.sum()
    variances = weights @ np.square(points - (centre := weights @ points)) + cell**2 / 12
    return centre, RADIUS_PER_SIGMA * math.sqrt(variances.mean())


def _build_pyramid(image: np.ndarray, centre: np.ndarray, cell_sizes: np.ndarray) -> np.ndarray:
    """Return a square around `centre` for each cell size. Cells outside the image repeat its border."""
    radius, cell_sizes = KERNEL_RADIUS + MAX_OFFSET + 1, cell_sizes.astype(np.float32)[:, None, None]
    offsets = cell_sizes * np.arange(-radius, radius + 1, dtype=np.float32)[:, None]

    def compute_weights(middle: float, length: int) -> np.ndarray:
        distances = np.abs((offsets + (middle - 0.5)).clip(0, length - 1) - np.arange(length, dtype=np.float32))
        weights = np.maximum(np.maximum(0.6 * cell_sizes, 1) - distances, 0)
        return weights / weights.sum(2, keepdims=True)

    columns, rows = map(compute_weights, centre.tolist(), image.shape[::-1])
    return rows @ image @ columns.swapaxes(1, 2)


def _score_ellipses(pyramid: np.ndarray) -> np.ndarray:
    """Return (levels, shapes, y offsets, x offsets). A score is positive if the outside is brighter."""
    neighbours = pyramid[:, 1:-1, 2:], pyramid[:, 1:-1, :-2], pyramid[:, 2:, 1:-1], pyramid[:, :-2, 1:-1]
    gradients = np.stack([neighbours[0] - neighbours[1], neighbours[2] - neighbours[3]], 1)
    is_inside = np.min(neighbours, 0) > BLACK_LEVEL
    energies = np.square(gradients).sum(1)
    limits = SATURATION**2 * (energies * is_inside).mean((1, 2), keepdims=True) + 1e-8
    gradients *= (np.maximum(is_inside, np.float32(BLACK_WEIGHT)) / np.sqrt(energies + limits))[:, None]
    spectra, kernels, count = fft.rfft2(gradients, (GRADIENT_SIZE + 1,) * 2), _build_kernels()[0], 2 * MAX_OFFSET + 1
    products = spectra[:, None, 0] * kernels[:, 0] + spectra[:, None, 1] * kernels[:, 1]
    return fft.irfft(fft.ifft(products, axis=2, overwrite_x=True)[:, :, :count])[..., :count]


@cache
def _build_penalties() -> np.ndarray:
    squares = np.square(np.arange(-MAX_OFFSET, MAX_OFFSET + 1) / RADIUS)
    offset_terms = OFFSET_PENALTY * np.square(squares[:, None] + squares)
    return (SIZE_PENALTY * np.square(LOG_SIZES)[:, None, None, None] + offset_terms).astype(np.float32)


def find_contour_box(pixels: np.ndarray, maps: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return left, top, right and bottom as fractions of `pixels` (channels, height, width), which `maps` cover.

    Return None if no closed edge is near the attended region.
    """
    image = pixels.mean(0, np.float32) / (255 if pixels.dtype == np.uint8 else 1)
    centre, radius = _measure_attended_region(maps, size := np.array(image.shape[::-1]))
    first_level = min(np.searchsorted(LOG_SIZES, math.log(MIN_RADIUS_PIXELS / radius)), len(LOG_SIZES) - 1)
    cell_sizes = radius / RADIUS * np.exp(LOG_SIZES[first_level:])
    scores = np.abs(signed_scores := _score_ellipses(_build_pyramid(image, centre, cell_sizes)))
    if scores.max() <= MIN_SCORE:
        return None
    # The best candidates are averaged, which interpolates between the centres and sizes of the search.
    logits = (scores - _build_penalties()[first_level:]).ravel() / TEMPERATURE
    candidates = np.flatnonzero(logits > logits.max() - 4)
    levels, shapes, rows, columns = np.unravel_index(candidates, scores.shape)
    weights = softmax(logits[candidates]) * cell_sizes[levels]
    middle = centre + (np.array([columns, rows]) - MAX_OFFSET) @ weights
    extent = (
        np.where(signed_scores.ravel()[candidates] > 0, DARK_MARGIN, BRIGHT_MARGIN)
        * weights
        @ _build_kernels()[1][shapes]
    )
    return (np.array([middle - extent, middle + extent]) / size).ravel().clip(0, 1)
