"""Normalisation and resampling of scans, and the cache of the results."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
import torch
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme

from nnattn_core import __version__
from nnattn_core.data.device_preprocessing import can_preprocess_on, normalise_on_device, to_host_array
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata
from nnattn_core.data.preprocessing import (
    compute_outside_mask,
    compute_resampled_shape,
    normalise_scan,
    require_resamplable,
    resample_image,
)
from nnattn_core.device import CPU
from nnattn_core.files import compute_digest
from nnattn_core.geometry import Grid
from nnattn_core.io.arrays import open_array, verify_array, write_array
from nnattn_core.io.caching import load_cached
from nnattn_core.progress import map_cases
from nndet_detr.pipeline.instance_maps import build_instance_map

SLAB_THICKNESS = 8


@dataclass(frozen=True)
class Channel:
    """`name` selects nnU-Net's normalisation; `masked` limits it to the non-zero region."""

    name: str
    masked: bool
    foreground: dict[str, float]

    @property
    def is_ct(self) -> bool:
        """Only CT is normalised by the data set's foreground, and so voxel by voxel."""
        return self.name.casefold() == "ct"


def _build_schemes(scan: np.ndarray, channels: Sequence[Channel]) -> tuple[list[Any], np.ndarray | None]:
    """Return each channel's normalisation scheme, and the mask that they take."""
    is_masked = any(channel.masked for channel in channels) and bool(scan.any())
    schemes = [
        get_normalization_scheme(channel.name)(channel.masked and is_masked, channel.foreground) for channel in channels
    ]
    return schemes, -compute_outside_mask(scan).astype(np.int8) if is_masked else None


def preprocess_scan(
    scan: np.ndarray, grid: Grid, channels: Sequence[Channel], spacing: Sequence[float], device: torch.device = CPU
) -> np.ndarray:
    """(C, i, j, k) as read to float32 (C, D, H, W) along the standard axes, normalised and resampled on `device`."""
    scan = grid.to_standard_array(scan)
    shape = compute_resampled_shape(grid.standard_shape, grid.standard_spacing, spacing).tolist()
    schemes, mask = _build_schemes(scan, channels)
    if can_preprocess_on(device, scan.shape, shape):
        return to_host_array(resample_image(normalise_on_device(scan, schemes, mask, device), shape))
    if not all(channel.is_ct for channel in channels):
        return resample_image(normalise_scan(scan, schemes, mask), shape)
    # CT scans are the large ones. Slab by slab, the only large float32 array is the one that becomes the result.
    slices, (depth, height, width) = scan.shape[1], shape
    image = np.empty((len(scan), max(slices, depth), height, width), np.float32)
    for slab in _split_into_slabs(slices):
        image[:, slab] = resample_image(
            normalise_scan(scan[:, slab], schemes, None), [slab.stop - slab.start, height, width]
        )
    for rows in _split_into_slabs(height):
        image[:, :depth, rows] = resample_image(image[:, :slices, rows], [depth, rows.stop - rows.start, width])
    return image[:, :depth]


def _split_into_slabs(length: int) -> list[slice]:
    return [slice(start, min(start + SLAB_THICKNESS, length)) for start in range(0, length, SLAB_THICKNESS)]


@dataclass(frozen=True)
class PreparedCase:
    """A cached array and its objects, in the array's voxels. `classes` and `unknown_classes` count from 0.

    `instance_path` is the cached result of `build_instance_map`, if training needs it.
    """

    id: str
    path: Path
    shape: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    outlines: list[np.ndarray]
    instance_path: Path | None = None
    has_ignore_label: bool = False
    unknown_classes: tuple[int, ...] = ()
    class_count: int = 0

    def open_image(self) -> blosc2.NDArray:
        return open_array(self.path)


def prepare_cases(
    metadata: DatasetMetadata,
    channels: Sequence[Channel],
    spacing: Sequence[float],
    cache_directory: Path,
    with_masks: bool = True,
) -> list[PreparedCase]:
    """Preprocess the cases that the cache lacks. Boxes are scaled, never resampled, so no object is lost."""
    rule, class_ids = metadata.dataset.rule, list(metadata.dataset.rule.classes)
    # Only CT normalisation uses foreground statistics, so other cached scans are valid for any label selection.
    normalisation_key = [asdict(c) if c.is_ct else (c.name, c.masked) for c in channels]

    def prepare_case(case: CaseMetadata) -> PreparedCase:
        grid, objects = case.grid, case.objects
        path = (
            cache_directory
            / "scans"
            / f"{compute_digest(__version__, case.scan_digest, normalisation_key, spacing)}.b2nd"
        )
        if load_cached(path, verify_array) is None:
            require_resamplable(case.source.images[0], grid.standard_shape, grid.standard_spacing, spacing)
            write_array(path, preprocess_scan(*case.read_scan(), channels, spacing))
        shape = compute_resampled_shape(grid.standard_shape, grid.standard_spacing, spacing)
        scale = shape / grid.standard_shape
        instance_path = None
        if case.source.has_mask and (with_masks or rule.ignore is not None):
            key = compute_digest(__version__, case.scan_digest, case.label_digest, asdict(rule), spacing)
            instance_path = cache_directory / "instances" / f"{key}.b2nd"
            if load_cached(instance_path, verify_array) is None:
                write_array(instance_path, build_instance_map(case, rule, shape.tolist()))
        return PreparedCase(
            case.id,
            path,
            shape,
            grid.to_standard_boxes(objects.boxes) * np.tile(scale, 2),
            np.array([class_ids.index(label) for label in objects.classes], int),
            [(grid.to_standard_points(outline) * scale).astype(np.float32) for outline in objects.outlines],
            instance_path,
            instance_path is not None and rule.ignore is not None,
            tuple(index for index, class_id in enumerate(class_ids) if class_id in case.source.unknown_classes),
            len(class_ids),
        )

    return map_cases("Preprocessing", prepare_case, metadata.cases)
