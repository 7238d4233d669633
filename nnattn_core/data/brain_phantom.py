"""A hard synthetic dataset, modelled on skull-stripped FLAIR scans with multiple-sclerosis lesions.

The cortex, the vessels and the ventricles' rims are as bright as the lesions, so only context separates them.
Faint spots are unlabelled, and the ragged border of a lesion leaves fragments of a few voxels.
"""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnattn_core.data.phantom import draw_centreline
from nnattn_core.files import write_atomically, write_json

SHAPE = (80, 96, 80)  # (z, y, x), in voxels of 1 mm
LESION_COUNTS = (10, 80)
# Intensities are relative to white matter, before the blur that models partial volume.
FLUID, CORTEX, RIM, VESSEL = 0.3, 1.25, 1.5, 1.65
LESION_CONTRASTS = (0.2, 0.55)
LESION_WIDTHS, LARGE_LESION_WIDTHS, LARGE_LESION_FRACTION = (2, 6), (6, 24), 0.04
# Unlabelled spots in the white matter, of the small lesions' widths.
SPOT_COUNT, SPOT_CONTRASTS = 40, (0.1, 0.25)


def write_brain_phantom(directory: Path, scan_count: int, seed: int = 0) -> list[str]:
    """Write an nnU-Net dataset, and return its case ids."""
    case_ids = [f"brain_{index:03d}" for index in range(scan_count)]
    for index, case_id in enumerate(case_ids):
        arrays = generate_brain_scan(np.random.default_rng([seed, index]))
        for name, array in zip((f"imagesTr/{case_id}_0000", f"labelsTr/{case_id}"), arrays):
            with write_atomically(directory / f"{name}.nii.gz") as partial:
                sitk.WriteImage(sitk.GetImageFromArray(array), str(partial))
    description = {
        "channel_names": {"0": "FLAIR"},
        "labels": {"background": 0, "lesion": 1},
        "numTraining": scan_count,
        "file_ending": ".nii.gz",
    }
    write_json(directory / "dataset.json", description)
    return case_ids


def generate_brain_scan(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the image, which is 0 exactly outside the head, and the binary labels."""
    tissue, head, white_matter = _draw_anatomy(rng)
    contrast, labels = _draw_lesions(rng, white_matter)
    texture = rng.uniform(0.03, 0.05) * _draw_field(rng, 1.5) + 0.03 * _draw_field(rng, 4)
    signal = ndimage.gaussian_filter(tissue * (1 + texture) + contrast, 0.6)
    bias = np.exp(rng.uniform(0.02, 0.05) * _draw_field(rng, 16))
    image = rng.uniform(200, 600) * (signal * bias + rng.normal(0, rng.uniform(0.04, 0.07), SHAPE))
    return (image.round().clip(min=1) * head).astype(np.int16), labels.astype(np.uint8)


def _draw_field(rng: np.random.Generator, sigma: float, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    """Return smooth noise with mean 0 and standard deviation 1."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma, mode="wrap", truncate=3)
    return (field - field.mean()) / field.std()


def _draw_anatomy(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the intensities, the head's mask and the white matter's mask."""
    half_shape = np.array(SHAPE) / 2
    coordinates = np.moveaxis(np.indices(SHAPE), 0, -1) + 0.5 - half_shape - rng.uniform(-1, 1, 3)
    radius = np.linalg.norm(coordinates / (half_shape * rng.uniform(0.88, 0.95, 3)), axis=-1)
    depth = (1 - radius) * half_shape.min() + 0.5 * _draw_field(rng, 6)
    # Sulci follow the zero level of a smooth field, from the surface inwards.
    sulci = (np.abs(_draw_field(rng, 4)) < 0.1) & (depth < 6 + 2 * _draw_field(rng, 5))
    surface_distance = ndimage.distance_transform_edt(~sulci & (depth > 1))
    lateral = np.abs(coordinates[..., 2]) - 6 - 0.012 * coordinates[..., 1] ** 2
    offsets = np.stack([coordinates[..., 0] + 0.01 * coordinates[..., 1] ** 2, coordinates[..., 1], lateral], -1)
    ventricle_radius = np.linalg.norm(offsets / (np.array([6, 19, 3.5]) * rng.uniform(0.8, 1.2)), axis=-1)
    ventricle_distance = ndimage.distance_transform_edt(ventricle_radius > 1 + 0.08 * _draw_field(rng, 3))
    tissue = np.select(
        [(surface_distance == 0) | (ventricle_distance == 0), surface_distance < 2.5, ventricle_distance < 1.5],
        [FLUID, CORTEX + 0.05 * _draw_field(rng, 2), RIM + 0.12 * _draw_field(rng, 2.5)],
        1.0,
    )
    white_matter = (surface_distance >= 2.5) & (ventricle_distance >= 1)
    for _ in range(rng.integers(8, 16)):
        vessel = draw_centreline(rng, SHAPE, (1, 1, 1)) & (ventricle_distance > 0)
        tissue[vessel] = VESSEL * rng.uniform(0.9, 1.2)
    return tissue, depth > 0, white_matter


def _draw_lesions(rng: np.random.Generator, white_matter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the contrast of the lesions and the unlabelled spots, and the lesions' mask."""
    contrast, labels, centres = np.zeros(SHAPE), np.zeros(SHAPE, bool), np.argwhere(white_matter)
    lesion_count = round(_draw_log_uniform(rng, LESION_COUNTS))
    for index in range(lesion_count + SPOT_COUNT):
        is_lesion = index < lesion_count
        is_large = is_lesion and rng.random() < LARGE_LESION_FRACTION
        width = _draw_log_uniform(rng, LARGE_LESION_WIDTHS if is_large else LESION_WIDTHS)
        margin = int(0.75 * width) + 2
        centre = rng.choice(centres).clip(margin, np.array(SHAPE) - margin - 1)
        region = tuple(map(slice, centre - margin, centre + margin + 1))
        fraction = _draw_lesion_fraction(rng, width, margin) * white_matter[region]
        peak = rng.uniform(*(LESION_CONTRASTS if is_lesion else SPOT_CONTRASTS))
        contrast[region] = np.maximum(contrast[region], peak * fraction)
        labels[region] |= is_lesion & (fraction >= 0.5)
    return contrast, labels


def _draw_log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _draw_lesion_fraction(rng: np.random.Generator, width: float, margin: int) -> np.ndarray:
    """Return the fraction of each voxel inside a rotated, ragged ellipsoid, in a cube of `2 * margin + 1` voxels."""
    shape = (2 * margin + 1,) * 3
    offsets = np.moveaxis(np.indices(shape), 0, -1) - margin + rng.uniform(-0.5, 0.5, 3)
    rotation, _ = np.linalg.qr(rng.standard_normal((3, 3)))
    distance = np.linalg.norm(offsets @ rotation / rng.uniform(0.6, 1.4, 3), axis=-1)
    return (width / 2 * (1 + 0.35 * _draw_field(rng, 1.2, shape)) - distance + 0.5).clip(0, 1)
