"""nnU-Net's default resampling, with the same results, by one matrix product an axis or slice by slice."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from nnattn_core.data.preprocessing import apply_weights


@lru_cache(64)
def _compute_spline_weights(old: int, new: int, order: int) -> np.ndarray:
    """Return the (new, old) matrix of scipy's spline interpolation of this `order` along one axis."""
    if order == 0:
        return np.eye(old, dtype=np.float32)[((np.arange(new) + 0.5) * (old / new)).astype(int).clip(max=old - 1)]
    rows = [ndimage.zoom(row, new / old, order=order, mode="nearest", grid_mode=True) for row in np.eye(old)]
    # The far tails would be denormal in 32 bits, which processors multiply very slowly.
    return np.where(np.abs(rows) > 1e-9, rows, 0).T.astype(np.float32, order="C")


def _compute_axis_weights(
    old: Sequence[int], new: Sequence[int], spacings: Sequence[Any], options: dict[str, Any]
) -> tuple[list[np.ndarray | None], int | None]:
    """Return each axis's weights, or None if unchanged, and the anisotropic axis, which uses nearest neighbours."""
    anisotropic_axis = determine_do_sep_z_and_axis(options.get("force_separate_z", False), *spacings)[1]
    orders = [0 if axis == anisotropic_axis else options.get("order", 3) for axis in range(3)]
    weights = [None if a == b else _compute_spline_weights(int(a), int(b), n) for a, b, n in zip(old, new, orders)]
    return weights, anisotropic_axis


def resample_image[Image: (np.ndarray, Tensor)](
    image: Image, shape: Sequence[int], *spacings: Any, **options: Any
) -> Image:
    weights, anisotropic_axis = _compute_axis_weights(image.shape[1:], shape, spacings, options)
    if all(matrix is None for matrix in weights):
        return image
    # A spline's overshoot is clipped to the range of the scan, or of each thick slice.
    within = tuple(axis + 1 for axis in range(3) if axis != anisotropic_axis)
    smooth = apply_weights(image, [None if axis == anisotropic_axis else matrix for axis, matrix in enumerate(weights)])
    library: Any = np if isinstance(image, np.ndarray) else torch
    low, high = (reduce(image, axis=within, keepdims=True) for reduce in (library.amin, library.amax))
    library.clip(smooth, low, high, out=smooth)
    return apply_weights(smooth, [matrix if axis == anisotropic_axis else None for axis, matrix in enumerate(weights)])


def _find_neighbours(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two source indices of each output voxel and their weights, both (2, new)."""
    first, last = (weights > 0).argmax(1), weights.shape[1] - 1 - (weights[:, ::-1] > 0).argmax(1)
    weight = weights[np.arange(len(weights)), first]
    return np.stack([first, last]), np.stack([weight, 1 - weight])


def resample_labels(mask: np.ndarray, shape: Sequence[int], *spacings: Any, **options: Any) -> np.ndarray:
    """Resample `mask` (1, D, H, W) to the label with the largest weight, and in a tie the nearest.

    Only voxels at label boundaries are evaluated, so the time is independent of the number of labels.
    """
    weights, _ = _compute_axis_weights(mask.shape[1:], shape, spacings, options)
    if all(matrix is None for matrix in weights):
        return mask
    nearest_indices = [
        _compute_spline_weights(int(old), int(new), 0).argmax(1) for old, new in zip(mask.shape[1:], shape)
    ]
    matrices = [np.eye(new, dtype=np.float32) if matrix is None else matrix for matrix, new in zip(weights, shape)]
    (slices, lines, columns), (depth_weights, row_weights, column_weights) = zip(*map(_find_neighbours, matrices))
    labels = np.empty(shape, mask.dtype)
    for index, plane in enumerate(labels):
        plane[:] = mask[0, nearest_indices[0][index]].take(nearest_indices[1], 0).take(nearest_indices[2], 1)
        near, far = pair = mask[0, slices[:, index]]
        mixed = near != far  # and then, whether the 2 x 2 x 2 voxels from each one on differ
        mixed[:, :-1] |= mixed[:, 1:] | (near[:, 1:] != near[:, :-1])
        mixed[:-1] |= mixed[1:] | (near[1:] != near[:-1])
        y, x = np.divmod(np.flatnonzero(mixed.take(lines[0], 0).take(columns[0], 1)), plane.shape[1])
        corner_indices = lines.take(y, 1)[:, None] * near.shape[1] + columns.take(x, 1)
        corners = pair.reshape(2, -1).take(corner_indices, 1).reshape(8, len(y))
        corner_weights = (
            depth_weights[:, index, None, None, None] * row_weights.take(y, 1)[:, None] * column_weights.take(x, 1)
        ).reshape(8, len(y))
        votes = np.float32(1e-5) * (corners == plane[y, x])
        for corner, weight in zip(corners, corner_weights):
            votes += weight * (corners == corner)
        plane[y, x] = corners[votes.argmax(0), np.arange(len(y))]
    return labels[None]


def is_background_slice(label_manager: Any, logits: Tensor) -> bool:
    """Return whether all of `logits` (H, W, n) decode to 0, and so every linear interpolation between them."""
    if logits.shape[-1] > label_manager.num_segmentation_heads:  # attention maps are needed at every voxel
        return False
    if label_manager.has_regions:
        return bool(logits.max() < 0)
    return bool((logits[..., :1] >= logits[..., 1:]).all())


def resample_slices(
    slices: Iterable[Tensor],
    old: Sequence[int],
    new: Sequence[int],
    *spacings: Any,
    is_uniform: Callable[[Tensor], bool] | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Linear resampling of a stream of slices (H, W, C), on their device. It holds two of them at a time.

    A slice for which `is_uniform` holds is yielded as one voxel (1, 1, C), for the caller to broadcast.
    """
    weights, anisotropic_axis = _compute_axis_weights(old, new, spacings, options)
    stream, buffered, size = enumerate(slices), dict[int, Tensor](), tuple(map(int, new[1:]))
    for row in np.eye(old[0]) if weights[0] is None else weights[0]:
        first, last = np.flatnonzero(row)[[0, -1]].tolist()
        while last not in buffered:
            buffered = {n: plane for n, plane in (*buffered.items(), next(stream)) if n >= first}
        plane = buffered[first] if first == last else buffered[first].lerp(buffered[last], float(row[last]))
        if is_uniform and is_uniform(plane):
            yield plane[:1, :1]
            continue
        if anisotropic_axis and (matrix := weights[anisotropic_axis]) is not None:  # an in-plane axis
            plane = plane.index_select(anisotropic_axis - 1, torch.as_tensor(matrix.argmax(1), device=plane.device))
        if plane.shape[:2] != size:
            plane = F.interpolate(plane.contiguous()[None].movedim(-1, 1), size, mode="bilinear")[0].movedim(0, -1)
        yield plane


class FastConfiguration(ConfigurationManager):
    """Use the functions above when the plans' resampling options are ones that they reproduce."""

    def _get_supported_options(self, kind: str, orders: Sequence[int]) -> dict[str, Any] | None:
        options = self.configuration[f"resampling_fn_{kind}_kwargs"]
        is_supported = (
            self.configuration[f"resampling_fn_{kind}"] == "resample_data_or_seg_to_shape"
            and options.keys() <= {"is_seg", "order", "order_z", "force_separate_z"}
            and not options.get("order_z")
            and options.get("order", 3) in orders
            and options.get("is_seg", False) == (kind == "seg")
        )
        return options if is_supported else None

    @property
    def can_resample_tensors(self) -> bool:
        """Whether `resampling_fn_data` takes a tensor on any device."""
        return bool(self._get_supported_options("data", (1, 3)))

    @property
    def resampling_fn_data(self) -> Any:
        options = self._get_supported_options("data", (1, 3))
        return partial(resample_image, **options) if options else super().resampling_fn_data

    @property
    def resampling_fn_seg(self) -> Any:
        options = self._get_supported_options("seg", (1,))
        return partial(resample_labels, **options) if options else super().resampling_fn_seg

    def resample_slices(
        self,
        slices: Iterable[Tensor],
        old: Sequence[int],
        new: Sequence[int],
        *spacings: Any,
        is_uniform: Callable[[Tensor], bool] | None = None,
    ) -> Iterable[Tensor]:
        if options := self._get_supported_options("probabilities", (1,)):
            return resample_slices(slices, old, new, *spacings, is_uniform=is_uniform, **options)
        volume = torch.stack([plane.cpu() for plane in slices]).movedim(-1, 0)
        return torch.as_tensor(self.resampling_fn_probabilities(volume, new, *spacings)).movedim(0, -1)
