"""A generated CT scan of 512 x 512 x 300 with a few lesions and air around the body, and small scans to train on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from nnunet_task import NAME, Labelled, build_ras_grid, write_task
from scipy import ndimage

from nnattn_core.data.phantom import NOISE, Phantom

BLOCK = Phantom(shape=(100, 128, 128), spacing=(1.0, 0.7, 0.7), sizes=(12, 36), lesions=12, vessels=1)
LAYOUT = (3, 4, 4)  # blocks along z, y and x
BODY_RADII = (0.36, 0.48)  # of an elliptic cylinder, as fractions of the scan's height and width
LESION_BLOCKS = ((0, 1, 1), (0, 2, 2), (1, 1, 2), (2, 2, 1), (2, 1, 1))  # inside the body; each has one lesion
EMPTY_BLOCK_COUNT, AIR_HU = 4, -1000
ORGAN_HU, LESION_HU = 60, 250  # added or subtracted


def _compute_air_mask() -> np.ndarray:
    y, x = (np.linspace(-0.5, 0.5, count * size) for count, size in zip(LAYOUT[1:], BLOCK.shape[1:]))
    return np.hypot(y[:, None] / BODY_RADII[0], x / BODY_RADII[1]) > 1


def _generate_block(
    generator: np.random.Generator, lesion_count: int, has_organs: bool
) -> tuple[np.ndarray, np.ndarray]:
    image, labels = replace(BLOCK, lesions=lesion_count).generate_scan(generator, empty=not lesion_count)
    if has_organs:
        field = ndimage.gaussian_filter(generator.standard_normal(BLOCK.shape, np.float32), 12, mode="wrap", truncate=3)
        image += np.select([labels == 1, labels == 2, field > 0], [LESION_HU, -LESION_HU, ORGAN_HU], -ORGAN_HU)
    return image, labels


def _add_air(image: np.ndarray, labels: np.ndarray, is_air: np.ndarray, generator: np.random.Generator) -> Labelled:
    noise = generator.standard_normal((len(image), is_air.sum()), np.float32)
    image[:, is_air], labels[:, is_air] = AIR_HU + NOISE / 2 * noise, 0
    return image.T[None], labels.T, build_ras_grid(image.shape[::-1], BLOCK.spacing[::-1])


def write_training_scans(work: Path, count: int = 15, has_organs: bool = False) -> Path:
    """Each scan is one block. Every third has no lesion, and every second crosses the body's surface.

    `has_organs` adds two tissues and makes the lesions clear. Without them, instance norm amplifies the faint texture
    of empty tiles, in which a briefly trained U-Net then finds lesions.
    """
    cases, is_air, size = [], _compute_air_mask(), BLOCK.shape[1]
    for index in range(count):
        generator = np.random.default_rng([0, index])
        crop = is_air[:size, size // 2 : 3 * size // 2] if index % 4 == 1 else is_air[size : 2 * size, :size]
        block = _generate_block(generator, 0 if index % 3 == 2 else 6, has_organs)
        cases.append(_add_air(*block, crop & (index % 2 == 1), generator))
    return write_task(work / "raw" / NAME, cases, ["CT"])


def write_large_scan(directory: Path, seed: int = 1, has_organs: bool = False) -> Path:
    """Write the scan and its labels in nnU-Net's layout. Its empty blocks are mirrored copies of a few."""
    generator = np.random.default_rng([seed, 0])
    empty_blocks = [_generate_block(generator, 0, has_organs) for _ in range(EMPTY_BLOCK_COUNT)]
    mosaic = np.empty((2, *np.multiply(LAYOUT, BLOCK.shape)), np.int16)
    for position in np.ndindex(LAYOUT):
        block = empty_blocks[generator.integers(EMPTY_BLOCK_COUNT)]
        while position in LESION_BLOCKS and not block[1].any():
            block = _generate_block(generator, 1, has_organs)
        z, y, x = (slice(index * size, (index + 1) * size) for index, size in zip(position, BLOCK.shape))
        mosaic[:, z, y, x] = np.flip(block, tuple(1 + np.flatnonzero(generator.integers(2, size=3))))
    case = _add_air(mosaic[0], mosaic[1].astype(np.uint8), _compute_air_mask(), generator)
    return write_task(directory, [case], ["CT"])
