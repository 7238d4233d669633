"""Sliding-window detection on a scan."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.regions import crop_array
from nnattn_core.disagreement import FoldComparison
from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.passes import PassScheduler
from nnattn_core.screening import AirFilter
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.mask_decoding import decode_masks
from nndet_detr.pipeline.mask_joining import ForegroundMap, join_components
from nndet_detr.pipeline.mask_refinement import refine_detections
from nndet_detr.pipeline.merging import merge_tiles
from nndet_detr.pipeline.network_runner import DetectionNetwork, NetworkOutputs, NetworkRunner
from nndet_detr.pipeline.tile_screening import HeldOutScores, TileScreening
from nndet_detr.pipeline.tile_views import TileViews
from nndet_detr.pipeline.tiling import compute_tile_boxes


def to_file_detections(detector: Detector, detections: Detections, shape: Sequence[int], grid: Grid) -> Detections:
    """From the voxels of a preprocessed image of `shape` to those of its file, and to the user's class ids."""
    boxes = grid.to_file_boxes(detections.boxes * np.tile(grid.standard_shape / shape, 2))
    boxes = box.intersect_boxes(boxes, box.from_shape(grid.shape))
    classes = np.array(list(detector.rule.classes))[detections.classes]
    masks = detections.masks
    if masks is not None:
        masks = to_object_array([_to_file_mask(mask, grid) for mask in masks])
    return Detections(box.round_to_voxels(boxes) if detector.whole_voxels else boxes, classes, detections.scores, masks)


def _to_file_mask(mask: Mask, grid: Grid) -> Mask:
    bounds = grid.to_file_boxes(box.from_corners(mask.start, mask.stop))
    return Mask(bounds[:3], grid.to_file_array(mask.values[None])[0])


class ScanDetections(NamedTuple):
    """`disagreement` is that of the folds, or None for a single one."""

    detections: Detections
    disagreement: float | None


class Predictor:
    """Runs the networks on the tiles and their mirrorings, a few patches at a time. Threads may share it.

    Given the `held_out` scores, a tile gets no more passes once it cannot hold a detection that matters.
    """

    def __init__(
        self,
        detector: Detector,
        networks: Sequence[DetectionNetwork],
        device: torch.device,
        mirror: bool = True,
        held_out: HeldOutScores | None = None,
    ) -> None:
        self.networks = [network.to(device).eval() for network in networks]
        self.detector, self.plan, self.held_out = detector, detector.plan, held_out
        self.runner = NetworkRunner(self.plan)
        self.label_shifts = np.array([network.label_shift.detach().cpu().numpy() for network in self.networks])
        axes = [axis - 3 for axis in self.plan.mirror_axes if mirror]
        self.scheduler = PassScheduler(
            len(networks), axes, self.plan.patch_size, self.plan.batch_size, device, self.plan.strides[0]
        )
        statistics = [channel.foreground if channel.is_ct else None for channel in detector.channels]
        self.air_filter = AirFilter(statistics)

    def predict_on_grid(self, image: np.ndarray, grid: Grid) -> Detections:
        return self.predict_scan(image, grid).detections

    def predict_scan(self, image: np.ndarray, grid: Grid) -> ScanDetections:
        """Return detections along the file's own axes, with the user's class ids."""
        (detections, disagreement), shape = self.predict_image(image), np.array(image.shape[1:])
        if detections.masks is not None:
            shift = self.label_shifts.mean(0)
            detections = refine_detections(
                detections, shape, grid.standard_shape, shift, self.plan.mask_joining == "classes"
            )
            shape = grid.standard_shape
        return ScanDetections(to_file_detections(self.detector, detections, shape.tolist(), grid), disagreement)

    def predict_image(self, image: np.ndarray) -> ScanDetections:
        """Return detections in the voxels of a preprocessed (C, D, H, W) image. Masks are still logits."""
        tiles = compute_tile_boxes(image.shape[1:], self.plan.patch_size)
        shape, is_joined = image.shape[1:], self.plan.mask_channels and self.plan.mask_joining == "components"
        foreground = ForegroundMap(shape, tiles, self.plan.mask_channels) if is_joined else None
        per_tile, comparison = [], FoldComparison(prior_size=1)
        # The tiles overlap, and each object is to count about once.
        tile_weight = math.prod(np.maximum(np.divide(shape, self.plan.patch_size), 1).tolist()) / len(tiles)
        for tile, views in zip(tiles, self._predict_tiles(image, tiles)):
            comparison.add_moments(views.compute_moments(self.scheduler.compared_passes), tile_weight)
            detections, class_maps = views.merge_outputs()
            per_tile.append(detections if class_maps is None else decode_masks(detections, class_maps, tile, shape))
            if foreground and class_maps is not None:
                foreground.add_tile(class_maps, tile)
        detections = merge_tiles(per_tile, tiles, shape)
        return ScanDetections(
            join_components(detections, foreground) if foreground else detections,
            comparison.compute_disagreement() if self.scheduler.compared_passes else None,
        )

    def _predict_tiles(self, image: np.ndarray, tiles: np.ndarray) -> Iterator[TileViews]:
        size = np.array(self.plan.patch_size)
        screening = None if self.held_out is None else TileScreening(self.held_out, tiles)
        patches = (crop_array(image, tile[:3], size) for tile in tiles)
        all_views = (TileViews(patch, tile, self.label_shifts, screening) for patch, tile in zip(patches, tiles))
        return self.scheduler.run_passes(
            all_views, self._run_batch, self.plan.mask_channels, self.air_filter, exhaustive=screening is None
        )

    def _run_batch(self, network_index: int, patches: torch.Tensor) -> list[NetworkOutputs]:
        outputs = self.runner.run_network(self.networks[network_index], patches)
        parts: list[Any] = [[None] * len(patches) if part is None else part for part in outputs]
        return list(itertools.starmap(NetworkOutputs, zip(*parts)))
