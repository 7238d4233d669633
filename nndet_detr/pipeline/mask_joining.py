"""Joining the parts of one object, where the labels define an object as a connected component.

The masks are logits in the preprocessed scan's voxels.
"""

from dataclasses import replace

import cc3d
import numpy as np
from scipy import ndimage

from nnattn_core.boxes import Detections
from nnattn_core.masks import Mask

FILL_LOGIT = 2.0  # of the voxels that a mask gains from its component; negated for those that no mask covers
MIN_COMPONENT_FRACTION = 0.3  # of a mask, which must lie in a component to claim it


def _add_component(mask: Mask, component: Mask) -> Mask:
    """The positive logits stay, since they place the boundary between voxels."""
    start, stop = np.minimum(mask.start, component.start), np.maximum(mask.stop, component.stop)
    extended = Mask(start, np.full(stop - start, -FILL_LOGIT, np.float32))
    extended.crop_values(mask.start, mask.stop)[:] = mask.values
    values = extended.crop_values(component.start, component.stop)
    values[component.values & (values <= 0)] = FILL_LOGIT
    return extended


class ForegroundMap:
    """The voxels of a scan where each class map is positive, as one bit a class."""

    def __init__(self, shape: tuple[int, ...], tiles: np.ndarray, channel_count: int) -> None:
        self.tiles, self.channel_count = tiles, channel_count
        self.bits = np.zeros((-(-channel_count // 8), *shape), np.uint8)

    def add_tile(self, class_maps: np.ndarray, tile: np.ndarray) -> None:
        """A tile is used up to the middle of each overlap, since a network is less accurate near its border."""
        start, stop = np.zeros(3, int), np.array(self.bits.shape[1:])
        for axis in range(3):
            lows, highs = np.unique(self.tiles[:, axis]), np.unique(self.tiles[:, axis + 3])
            borders = [start[axis], *(lows[1:] + highs[:-1]) // 2, stop[axis]]
            index = int(np.searchsorted(lows, tile[axis]))
            start[axis], stop[axis] = borders[index : index + 2]
        for class_index, class_map in enumerate(class_maps):
            is_foreground = Mask(tile[:3], class_map).crop_values(start, stop) > 0
            bits = self.bits[class_index // 8][Mask(start, is_foreground).region]
            bits |= is_foreground.view(np.uint8) << class_index % 8

    def label_components(self, class_index: int) -> np.ndarray:
        byte, bit = divmod(class_index % self.channel_count, 8)
        return cc3d.connected_components(self.bits[byte] & 1 << bit, connectivity=26)


def join_components(detections: Detections, foreground: ForegroundMap) -> Detections:
    """Extend one detection in each connected component of `foreground` to all of it, across windows and tiles.

    The other detections in that component get empty masks.
    """
    assert detections.masks is not None
    masks, scores = detections.masks.copy(), detections.scores.copy()
    for class_index in np.unique(detections.classes).tolist():
        components = foreground.label_components(class_index)
        regions, claims = ndimage.find_objects(components), dict[int, dict[int, float]]()
        for index in np.flatnonzero(detections.classes == class_index).tolist():
            component_ids = components[masks[index].region][masks[index].values > 0]
            counts = np.bincount(component_ids[component_ids > 0], minlength=1)
            if counts.max() > MIN_COMPONENT_FRACTION * len(component_ids):
                claims.setdefault(int(counts.argmax()), {})[index] = scores[index] * np.sqrt(counts.max())
        for component_id, strengths in claims.items():
            region, owner = regions[component_id - 1], max(strengths, key=strengths.__getitem__)
            component = Mask(np.array([axis.start for axis in region]), components[region] == component_id)
            owner_mask, scores[owner] = _add_component(masks[owner], component), scores[list(strengths)].max()
            for index in strengths:
                masks[index] = owner_mask if index == owner else Mask(component.start, np.zeros((0, 0, 0), np.float32))
    return replace(detections, scores=scores, masks=masks)
