"""Synthetic datasets in the Decathlon layout: low-contrast lesions among vessels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnattn_core import boxes as box
from nnattn_core.files import write_atomically, write_json

NOISE = 20.0
CONTRAST = {1: 2.5 * NOISE, 2: -2.5 * NOISE}


@dataclass(frozen=True)
class Phantom:
    """`shape` and `spacing` are (z, y, x). A lesion's width in voxels is log-uniform within `sizes`."""

    shape: tuple[int, int, int] = (24, 64, 64)
    spacing: tuple[float, float, float] = (2.0, 1.0, 1.0)
    sizes: tuple[float, float] = (3, 15)
    lesions: int = 6
    vessels: int = 5

    def write(self, directory: Path, training: int, test: int = 0, seed: int = 0) -> None:
        """Write `training` and `test` scans with their labels. Every fifth scan has no lesion."""
        names = [f"phantom_{index:03d}.nii.gz" for index in range(training + test)]
        for index, name in enumerate(names):
            arrays = self.generate_scan(np.random.default_rng([seed, index]), empty=index % 5 == 4)
            for kind, array in zip(("images", "labels"), arrays):
                image = sitk.GetImageFromArray(array)
                image.SetSpacing(self.spacing[::-1])
                with write_atomically(directory / f"{kind}{'Tr' if index < training else 'Ts'}" / name) as partial:
                    sitk.WriteImage(image, str(partial))
        description = {
            "name": "Phantom",
            "tensorImageSize": "3D",
            "modality": {"0": "synthetic"},
            "labels": {"0": "background", "1": "bright lesion", "2": "dark lesion"},
            "numTraining": training,
            "numTest": test,
            "training": [{"image": f"./imagesTr/{name}", "label": f"./labelsTr/{name}"} for name in names[:training]],
            "test": [f"./imagesTs/{name}" for name in names[training:]],
        }
        write_json(directory / "dataset.json", description)

    def generate_scan(self, rng: np.random.Generator, empty: bool = False) -> tuple[np.ndarray, np.ndarray]:
        labels = self._draw_lesions(rng, 0 if empty else int(rng.integers(self.lesions // 2, self.lesions + 1)))
        signal = self._draw_vessels(rng) * CONTRAST[1]
        for label, contrast in CONTRAST.items():
            signal[labels == label] = contrast
        axis_scales = self.spacing[2] / np.array(self.spacing)
        tissue = ndimage.gaussian_filter(rng.standard_normal(self.shape), 5 * axis_scales, mode="wrap")
        image = ndimage.gaussian_filter(signal, 0.4 * axis_scales) + 0.5 * NOISE * tissue / tissue.std()
        return (300 + image + rng.normal(0, NOISE, self.shape)).round().astype(np.int16), labels

    def _draw_lesions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        labels, occupied_boxes = np.zeros(self.shape, np.uint8), np.zeros((0, 6))
        axis_scales = self.spacing[2] / np.array(self.spacing)
        widths = np.exp(rng.uniform(np.log(self.sizes[0]), np.log(self.sizes[1]), count))
        for width in np.sort(widths)[::-1]:  # largest first, while there is free space
            size = (width * rng.uniform(0.8, 1.2, 3)).clip(*self.sizes) * axis_scales
            size = size.round().clip(2, np.array(self.shape) - 2).astype(int)
            starts = rng.integers(1, np.array(self.shape) - size, (50, 3))
            candidates = box.from_corners(starts, starts + size)
            free_boxes = candidates[
                ~(box.compute_volumes(box.intersect_boxes(candidates[:, None], occupied_boxes[None])) > 0).any(1)
            ]
            if len(free_boxes):
                offsets = (np.indices(size.tolist()).T + 0.5 - size / 2) / (size / 2)
                region = labels[tuple(map(slice, free_boxes[0, :3], free_boxes[0, 3:]))]
                region[(offsets**2).sum(-1).T <= 1] = rng.choice(list(CONTRAST))
                occupied_boxes = np.vstack([occupied_boxes, free_boxes[0] + [-2, -2, -2, 2, 2, 2]])
        return labels

    def _draw_vessels(self, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of curved tubes. In a single slice they resemble a bright lesion."""
        tubes = np.zeros(self.shape)
        for _ in range(self.vessels):
            centreline = draw_centreline(rng, self.shape, self.spacing)
            offsets = (np.indices((5, 5, 5)).T - 2) * self.spacing
            ball = rng.uniform(1, 2.2) * self.spacing[2] >= np.linalg.norm(offsets, axis=-1).T
            tubes[ndimage.binary_dilation(centreline, ball)] = 1
        return tubes


def draw_centreline(rng: np.random.Generator, shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray:
    """Return the mask of a smooth random curve, one voxel wide."""
    extent = np.multiply(shape, spacing)
    step_count = int(4 * extent.max())
    directions = rng.standard_normal(3) + 5 * ndimage.gaussian_filter1d(rng.standard_normal((step_count, 3)), 25, 0)
    path = np.cumsum(0.7 * directions / np.linalg.norm(directions, axis=1, keepdims=True), 0)
    voxels = np.floor((path - path[step_count // 2] + rng.uniform(0, extent)) / spacing).astype(int)
    centreline = np.zeros(shape, bool)
    centreline[tuple(voxels[((voxels >= 0) & (voxels < shape)).all(1)].T)] = True
    return centreline
