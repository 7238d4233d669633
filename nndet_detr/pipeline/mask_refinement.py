"""A scan's final masks at its file's resolution, and the boxes and scores that they refine."""

import cc3d
import numpy as np
from scipy import ndimage
from scipy.special import expit

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.masks import Mask
from nndet_detr.pipeline.mask_decoding import OUTSIDE_LOGIT, transform_axes
from nndet_detr.pipeline.merging import MIN_SCORE

MIN_FRAGMENT_FRACTION = 0.1  # of a mask's largest connected component
SCORE_WEIGHT = 4.0  # of the log score beside the logit, where two masks claim a voxel
DUPLICATE_FACTOR = 0.3  # on the score of a detection whose voxels all belong to others
PRIORITY_OFFSET = 1000  # keeps priorities positive
CONFIDENCE_EXPONENT = 0.5  # of a mask's mean probability, which multiplies the score
# A box is set by the outermost of many uncertain voxels, so it includes less likely ones than the mask does.
BOX_LOGIT = -1.0


def resample_logits(mask: Mask, scale: np.ndarray, shift: np.ndarray, shape: np.ndarray) -> Mask:
    """Move `mask` by `shift` voxels, and interpolate it on a grid of `shape` that is `scale` times as fine."""
    start = np.floor(mask.start * scale).astype(int).clip(0, shape)
    stop = np.ceil(mask.stop * scale).astype(int).clip(0, shape)
    if not mask.values.size or (stop <= start).any():
        return Mask(start, np.zeros((0, 0, 0), np.float32))
    matrices = []
    for axis, length in enumerate(mask.values.shape):
        positions = (np.arange(start[axis], stop[axis]) + 0.5) / scale[axis] - shift[axis] - 0.5 - mask.start[axis]
        matrices.append((1 - np.abs(positions.clip(0, length - 1)[:, None] - np.arange(length))).clip(min=0))
    return Mask(start, transform_axes(mask.values, matrices))


def _choose_threshold(logits: np.ndarray, threshold: float) -> float:
    """A detection whose logits are all low still gets its most likely voxels."""
    return min(threshold, logits.max(initial=OUTSIDE_LOGIT) - 1)


def _assign_voxels(logits: list[Mask], scores: np.ndarray, best: np.ndarray) -> list[np.ndarray]:
    """Return disjoint boolean arrays. `best` is a buffer of zeros in the scan's shape, and is zero again on return."""
    priorities = []
    for mask, score in zip(logits, scores):
        is_inside = mask.values > _choose_threshold(mask.values, BOX_LOGIT)
        priorities.append(is_inside * (mask.values + np.float32(SCORE_WEIGHT * np.log(score) + PRIORITY_OFFSET)))
        region = best[mask.region]
        np.maximum(region, priorities[-1], out=region)
    assigned = []
    for mask, priority in zip(logits, priorities):
        assigned.append((priority > 0) & (priority == best[mask.region]))
        best[mask.region][assigned[-1]] = 0  # so that a tie goes to the first
    return assigned


def _remove_fragments(mask: np.ndarray, min_fraction: float) -> np.ndarray:
    components, count = cc3d.connected_components(mask.view(np.uint8), connectivity=26, return_N=True)
    if count == 1:
        return mask
    sizes = np.bincount(components[mask])
    return (sizes >= min_fraction * sizes.max())[components]


def refine_detections(
    detections: Detections, shape: np.ndarray, new_shape: np.ndarray, shift: np.ndarray, keep_parts: bool
) -> Detections:
    """Turn mask logits on a grid of `shape` into boolean masks on one of `new_shape`, and give each its mask's box.

    The masks of one class are disjoint. A box encloses one connected component, unless `keep_parts`. `shift` is the
    networks' `label_shift`.
    """
    assert detections.masks is not None
    scale, best = new_shape / shape, np.zeros(new_shape, np.float32)
    boxes, scores, masks = detections.boxes * np.tile(scale, 2), detections.scores.copy(), detections.masks.copy()
    for class_index in np.unique(detections.classes):
        indices = np.flatnonzero(detections.classes == class_index)
        all_logits = [resample_logits(mask, scale, shift, new_shape) for mask in masks[indices]]
        for index, logits, is_inside in zip(indices, all_logits, _assign_voxels(all_logits, scores[indices], best)):
            if not is_inside.any():
                scores[index] *= DUPLICATE_FACTOR
                masks[index] = Mask(logits.start, np.zeros((0, 0, 0), bool))
                continue
            extent = _remove_fragments(is_inside, MIN_FRAGMENT_FRACTION if keep_parts else 1)
            [region] = ndimage.find_objects(extent.view(np.uint8))
            values = np.where(extent[region], logits.values[region], -np.inf)
            start = logits.start + np.array([axis.start for axis in region])
            masks[index] = mask = Mask(start, values > _choose_threshold(values, 0))
            boxes[index] = box.from_corners(mask.start, mask.stop)
            scores[index] *= expit(values[mask.values]).mean() ** CONFIDENCE_EXPONENT
    return Detections(boxes, detections.classes, scores, masks)[scores >= MIN_SCORE].sort_by_score()
