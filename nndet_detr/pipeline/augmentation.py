"""The host side of augmentation: random parameters, the crop that they need, and tight boxes."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from nnattn_core import boxes as box
from nnattn_core.data.regions import Region
from nndet_detr.losses.targets import IGNORED
from nndet_detr.pipeline.device_augmentation import Crop, IntensityParameters
from nndet_detr.pipeline.preprocessing import PreparedCase
from nndet_detr.planning.plan import Plan

ROTATION_PROBABILITY = 0.7  # of the patches that are warped


def draw_intensity(channels: int) -> IntensityParameters:
    def draw_with_probability(probability: float, low: float, high: float) -> np.ndarray:
        return np.random.uniform(low, high, channels * (np.random.random() < probability))

    noise, brightness, contrast = (
        draw_with_probability(0.1, 0, 0.1),
        draw_with_probability(0.3, 0.75, 1.25),
        draw_with_probability(0.3, 0.75, 1.25),
    )
    gamma = draw_with_probability(0.3, 0.7, 1.5)
    gamma[np.random.random(len(gamma)) < 0.25] *= -1
    return IntensityParameters(
        noise.tolist(), brightness.tolist(), contrast.tolist(), gamma.tolist(), np.random.randint(2**31 - 1)
    )


class Sample(NamedTuple):
    """`directions` (3,) is -1 on an axis that the patch reverses, 1 on the others, and 0 on those never mirrored."""

    crop: Crop
    boxes: np.ndarray
    classes: np.ndarray
    directions: np.ndarray


class Augmentation:
    """Draws from numpy's global generator. `apply_augmentation` transforms the voxels, possibly on another device."""

    def __init__(self, plan: Plan, channel_count: int, uses_instances: bool = False) -> None:
        self.channel_count, self.uses_instances = channel_count, uses_instances
        self.patch = np.array(plan.patch_size)
        self.limits, self.scaling = np.radians(plan.rotation_degrees), plan.scaling
        self.mirrored = np.isin(range(3), plan.mirror_axes)
        self.warp_probability = plan.warp_probability
        self.intensity = draw_intensity

    def _draw_warp(self) -> np.ndarray:
        """(3, 3), from the patch to the scan. Half the scalings are the same on all axes."""
        angles = np.random.uniform(-self.limits, self.limits) * (np.random.random() < ROTATION_PROBABILITY)
        scales = np.random.uniform(self.scaling[0], self.scaling[1], 1 if np.random.random() < 0.5 else 3)
        return Rotation.from_euler("xyz", angles).as_matrix() * scales

    def __call__(self, case: PreparedCase, start: np.ndarray) -> Sample:
        """Return the unread crop, boxes and classes of the patch whose corner is `start` before warping."""
        signs = np.where(self.mirrored & (np.random.random(3) < 0.5), -1, 1)
        if np.random.random() < self.warp_probability:
            # The warp is drawn first, so that only the region under it is read. It does the mirroring too.
            to_scan = self._draw_warp() * signs
            margin = np.ceil((np.abs(to_scan) @ self.patch - self.patch) / 2).astype(int) + 1
        else:
            to_scan, margin = np.diag(signs), np.zeros(3, int)
        region = Region(case.path, start - margin, self.patch + 2 * margin)
        boxes, indices = find_visible_objects(case, start + self.patch / 2, np.linalg.inv(to_scan), self.patch)
        crop = Crop(region, to_scan.tolist(), self.intensity(self.channel_count))
        if self.uses_instances and case.instance_path:
            # An object of which too little is visible is ignored. The last entry serves the index IGNORED.
            patch_ids = np.full(len(case.classes) + 2, IGNORED, np.int16)
            patch_ids[0], patch_ids[indices + 1] = 0, np.arange(len(indices)) + 1
            instances = Region(case.instance_path, region.start, region.size)
            crop = crop._replace(instances=instances, patch_ids=torch.from_numpy(patch_ids))
        return Sample(crop, boxes, case.classes[indices], np.sign(to_scan.diagonal()) * self.mirrored)


def find_visible_objects(
    case: PreparedCase, centre: np.ndarray, to_patch: np.ndarray, patch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounding box of each object's part within a patch, and the objects' indices.

    `to_patch` (3, 3) maps offsets from the patch's `centre`. Outlines are transformed instead of corners, which
    would inflate a rotated box, or masks, which lose thin objects.
    """
    enclosing_boxes = box.from_centres(
        (box.get_centres(case.boxes) - centre) @ to_patch.T, box.get_sizes(case.boxes) @ np.abs(to_patch).T
    )
    candidates = np.flatnonzero(
        box.compute_volumes(box.intersect_boxes(enclosing_boxes, box.from_centres(np.zeros(3), patch))) > 0
    )
    if not len(candidates):
        return np.zeros((0, 6)), np.zeros(0, int)
    counts = [len(case.outlines[index]) for index in candidates]
    starts = np.cumsum([0, *counts[:-1]])
    points = np.concatenate([case.outlines[index] for index in candidates]).T.copy()

    def compute_bounds(points: np.ndarray) -> np.ndarray:
        return box.from_corners(np.fmin.reduceat(points, starts, 1).T, np.fmax.reduceat(points, starts, 1).T)

    # Points are voxel centres, so the object extends half a source voxel further.
    margin = (box.get_sizes(case.boxes[candidates]) - box.get_sizes(compute_bounds(points))) / 2
    margin = np.sqrt(margin**2 @ (to_patch**2).T)
    points = to_patch @ (points - centre[:, None]) + patch[:, None] / 2
    full_boxes = compute_bounds(points) + box.from_corners(-margin, margin)
    inside = ((points >= 0) & (points <= patch[:, None])).all(0)
    visible_boxes = compute_bounds(np.where(inside, points, np.nan)) + box.from_corners(-margin, margin)
    clipped = box.intersect_boxes(full_boxes, box.from_shape(patch.tolist()))
    boxes = np.where(clipped != full_boxes, clipped, visible_boxes)
    # Drop objects of which too little is inside the patch to be recognised.
    is_large_enough = (box.get_sizes(boxes) >= np.minimum(box.get_sizes(full_boxes) / 2, 2)).all(1)
    is_large_enough &= np.isfinite(visible_boxes).all(1)
    keep = is_large_enough | (clipped == box.from_shape(patch.tolist())).all(1)
    return boxes[keep], candidates[keep]
