"""Segment a scan with nnU-Net's sliding window, batching tiles and flips, and restore the labels to its grid."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor

from nnattn_core.device import create_autocast
from nnattn_core.disagreement import FoldComparison
from nnattn_core.geometry import Grid
from nnattn_core.ops.fast_paths import verify_fast_path
from nnattn_core.passes import PassScheduler
from nnattn_core.screening import AirFilter
from nnunet_ag.gates import GridGate, resize_maps
from nnunet_ag.pipeline.attention import run_with_maps
from nnunet_ag.pipeline.blending import Tiling
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.postprocessing import RemovalStep, apply_postprocessing
from nnunet_ag.pipeline.probabilities import ProbabilityMaps
from nnunet_ag.pipeline.resampling import is_background_slice
from nnunet_ag.pipeline.tile_confidences import PRIOR_PATCH_FRACTION
from nnunet_ag.pipeline.tile_logits import MeasuredTileLogits, SettlingRule, TileLogits


class Segmentation(NamedTuple):
    """`labels` (i, j, k) has the network's values. `disagreement` is that of the folds, or None for a single one.

    The other fields are empty or None unless they were requested. `deficits` are for `choose_margin`.
    """

    labels: np.ndarray
    attention_maps: dict[str, np.ndarray]
    probabilities: ProbabilityMaps | None
    disagreement: float | None
    deficits: list[float]


@dataclass
class ScanState:
    """What the tiles of one scan report besides their logits. A list is None if it is not requested."""

    comparison: FoldComparison
    map_names: list[str] | None = None
    deficits: list[float] | None = None


def restore_label_map(
    model: ModelSpec, slices: Iterable[Tensor], properties: dict[str, Any], grid: Grid, with_probabilities: bool = False
) -> tuple[np.ndarray, list[np.ndarray], ProbabilityMaps | None]:
    """Return the labels (i, j, k), attention maps and probabilities on `grid`.

    Each of `slices` (H, W, n) holds logits followed by maps. The border that preprocessing cropped is background.
    """
    shape, order = properties["shape_after_cropping_and_before_resampling"], model.plans_manager.transpose_forward
    spacings = np.array(model.compute_target_spacing(grid))[order], model.get_reader_spacing(grid)[order]
    head_count, crop_slices = (
        model.label_manager.num_segmentation_heads,
        bounding_box_to_slice(properties["bbox_used_for_cropping"]),
    )
    labels = np.zeros(properties["shape_before_cropping"], np.min_scalar_type(max(model.label_ids)))
    maps: list[np.ndarray] = []
    probabilities = ProbabilityMaps(model, grid, crop_slices) if with_probabilities else None
    is_uniform = None if with_probabilities else partial(is_background_slice, model.label_manager)
    planes = model.configuration.resample_slices(slices, properties["shape"], shape, *spacings, is_uniform=is_uniform)
    for index, plane in enumerate(planes):
        labels[crop_slices][index] = _decode_labels(model, plane[..., :head_count])
        if probabilities is not None:
            probabilities.add_slice(index, plane[..., :head_count])
        maps = maps or [np.zeros(labels.shape, np.float32) for _ in range(head_count, plane.shape[-1])]
        for channel, gate_map in enumerate(maps, head_count):
            gate_map[crop_slices][index] = plane[..., channel].cpu().numpy()
    labels, *maps = (
        model.to_file_axes(a.transpose(model.plans_manager.transpose_backward)[None], grid)[0] for a in (labels, *maps)
    )
    return labels, maps, probabilities


def _decode_labels(model: ModelSpec, logits: Tensor) -> np.ndarray:
    if not logits.is_cpu and not model.label_manager.has_regions:
        return logits.argmax(-1).cpu().numpy()
    return model.label_manager.convert_logits_to_segmentation(logits.movedim(-1, 0)).cpu().numpy()


def verify_device_resampling(model: ModelSpec, device: torch.device) -> bool:
    """Return whether blending, resampling and decoding random tiles on `device` matches the CPU."""
    shape, patch, head_count = (6, 12, 14), (4, 8, 8), model.label_manager.num_segmentation_heads
    tiling = Tiling(shape, patch)
    generator = torch.Generator().manual_seed(0)
    tiles = torch.randn(len(tiling.starts), head_count, *patch, generator=generator).movedim(1, -1)

    def compute_outputs(target_device: torch.device) -> list[Tensor]:
        slices = tiling.blend_tiles(tiles.to(target_device))
        planes = list(model.configuration.resample_slices(slices, shape, (9, 21, 19), np.ones(3), np.ones(3)))
        return [torch.stack(planes), torch.from_numpy(np.stack([_decode_labels(model, plane) for plane in planes]))]

    return verify_fast_path(
        "resampling",
        lambda: compute_outputs(device),
        lambda: compute_outputs(torch.device("cpu")),
        1e-4,
        tie_fraction=1e-3,
    )


def _build_air_filter(model: ModelSpec) -> AirFilter:
    foreground = model.plans_manager.foreground_intensity_properties_per_channel
    schemes = enumerate(model.configuration.normalization_schemes)
    return AirFilter([foreground[str(channel)] if name == "CTNormalization" else None for channel, name in schemes])


class Segmenter:
    """Average the `folds` of a model. A cascade's previous stage runs first, with the same folds. Threads may share it.

    `directory` is a `ModelDirectory`. Another runtime overrides `_load_network`, `_run_network` and `has_gates`.
    With a `margin`, a tile gets no more passes once its labels are settled.
    """

    def __init__(
        self,
        directory: Any,
        model: ModelSpec,
        folds: Sequence[str],
        device: torch.device,
        mirror: bool = True,
        margin: float | None = None,
        postprocessing: Sequence[RemovalStep] = (),
    ) -> None:
        self.model, self.device, self.postprocessing = model, device, postprocessing
        self.networks = [self._load_network(directory, fold) for fold in folds]
        patch_size, labels = model.configuration.patch_size, model.label_manager
        axes = [axis - len(patch_size) for axis in model.mirror_axes if mirror]
        self.scheduler = PassScheduler(len(folds), axes, patch_size, model.configuration.batch_size, device)
        self.settling_rule = SettlingRule(
            labels.num_segmentation_heads, labels.has_regions, len(self.scheduler.passes), margin or math.inf
        )
        self.air_filter, self.is_exhaustive = _build_air_filter(model), margin is None
        self.blend_device = (
            device if device.type == "cpu" or verify_device_resampling(model, device) else torch.device("cpu")
        )
        self.previous_stage = None
        if len(model.stages) > 1:
            previous_directory = directory.get_stage_directory(model, model.stages[-2])
            self.previous_stage = type(self)(
                previous_directory, previous_directory.read(), folds, device, mirror, margin
            )

    def cancel_passes(self) -> None:
        self.scheduler.cancel_passes()
        if self.previous_stage:
            self.previous_stage.cancel_passes()

    def _load_network(self, directory: Any, fold: str) -> Any:
        return directory.load_into(self.model.build_network(), fold).to(self.device).eval()

    def _run_network(self, network: Any, images: Tensor, with_maps: bool) -> tuple[Tensor, dict[str, Tensor]]:
        with create_autocast(self.device):
            return run_with_maps(network, images) if with_maps else (network(images), {})

    @property
    def has_gates(self) -> bool:
        return any(isinstance(module, GridGate) for module in self.networks[0].modules())

    def segment_scan(
        self, scan: np.ndarray, grid: Grid, attention: bool = False, probabilities: bool = False, deficits: bool = False
    ) -> Segmentation:
        """Segment a scan (C, i, j, k). Each flag requests that part of the result."""
        model = self.model
        coarse = self.previous_stage.segment_scan(scan, grid).labels if self.previous_stage else None
        image, coarse, properties = model.preprocess_scan(scan, coarse, grid, self.device)
        if coarse is not None:
            image = np.concatenate(
                [image, convert_labelmap_to_one_hot(coarse[0], model.label_manager.foreground_labels)]
            )
        state = ScanState(
            FoldComparison(PRIOR_PATCH_FRACTION * self.scheduler.voxel_count),
            [] if attention else None,
            [] if deficits and len(self.scheduler.passes) > 1 else None,  # a single pass has no deviation to measure
        )
        # An all-zero scan has an empty normalisation mask, which gives NaN.
        slices = self._predict_slices(torch.from_numpy(image).float().nan_to_num_(0, 0, 0), state)
        with torch.inference_mode(), closing(slices):
            raw_labels, maps, probability_maps = restore_label_map(model, slices, properties, grid, probabilities)
        labels = apply_postprocessing(raw_labels, grid, self.postprocessing, model.label_ids)
        if probability_maps is not None and self.postprocessing:
            probability_maps.assign_background(labels != raw_labels)
        disagreement = state.comparison.compute_disagreement() if self.scheduler.compared_passes else None
        attention_maps = dict(zip(state.map_names or (), maps))
        return Segmentation(labels, attention_maps, probability_maps, disagreement, state.deficits or [])

    def _predict_slices(self, image: Tensor, state: ScanState) -> Generator[Tensor, None, None]:
        """Yield each slice's logits (H, W, n), followed by the attention maps if `state` requests them."""
        patch = (1, *self.model.configuration.patch_size)[-3:]  # a 2D model's tiles are one slice thick
        padded, (_, depth, *plane) = pad_nd_image(image, patch, "constant", {"value": 0}, True)
        tiling = Tiling(padded.shape[1:], patch)
        for index, logits in enumerate(tiling.blend_tiles(self._predict_tiles(padded, tiling, state))):
            if depth.start <= index < depth.stop:
                yield logits[tuple(plane)]

    def _predict_tiles(self, image: Tensor, tiling: Tiling, state: ScanState) -> Iterator[Tensor]:
        """Each tile's outputs (d, h, w, n), averaged over its passes."""
        rule, scheduler, run_batch = self.settling_rule, self.scheduler, partial(self._run_batch, state.map_names)
        tile_type = TileLogits if state.deficits is None else MeasuredTileLogits
        tiles = (tile_type(*parts, rule, scheduler.compared_passes) for parts in tiling.iterate_tiles(image))
        for tile in scheduler.run_passes(
            tiles, run_batch, rule.head_count, self.air_filter, exhaustive=self.is_exhaustive
        ):
            state.comparison.add_moments(tile.confidences.compute_moments())
            if state.deficits is not None and isinstance(tile, MeasuredTileLogits):
                state.deficits += tile.measure_deficits(tile.first_deficits)
            yield tile.pop_mean().to(self.blend_device).movedim(0, -1)

    def _run_batch(self, map_names: list[str] | None, network_index: int, images: Tensor) -> Sequence[Tensor]:
        """One fold's outputs (n, d, h, w) for each image."""
        inputs = images[:, :, 0] if len(self.model.configuration.patch_size) == 2 else images
        output, maps = self._run_network(self.networks[network_index], inputs, map_names is not None)
        output = output.float()
        if map_names is not None:
            map_names[:] = maps
            output = torch.cat([output, *(resize_maps(gate_map, inputs.shape[2:]) for gate_map in maps.values())], 1)
        return (output if inputs is images else output[:, :, None]).unbind()
