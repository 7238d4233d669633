"""nnU-Net's augmentation in two stages: workers sample parameters, and the device applies them without a sync."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnattn_core.data.regions import ArrayOpener, Region, read_regions
from nnattn_core.ops.augmentation import add_noise, build_sampling_grid, sample_region
from nnattn_core.ops.fast_paths import verify_fast_path
from nnattn_core.training.loop import seed_initialisation
from nnunet_ag.pipeline.nnunet_internals import build_blur_kernel

Data = dict[str, Any]  # batchgeneratorsv2's "image" and "segmentation"
PADDING_LABEL = -1


class AugmentationParameters:
    """The random parameters of one patch. A plain object stays on the host when its batch is moved to a device."""

    def __init__(self, affine: np.ndarray | None, labels: list[int], transforms: list[tuple[int, Data]]) -> None:
        self.affine, self.labels, self.transform_parameters = affine, labels, transforms


class Crop(NamedTuple):
    """The region (C, D, H, W) to warp, or the patch if there is no warp. Each is a `Region` until it is read.

    `is_unknown` (outputs,) marks the classes that were not drawn in the case. It is passed on to the loss.
    """

    image: Any
    segmentation: Any
    parameters: AugmentationParameters
    is_unknown: Tensor | None = None


def _warp_labels(segmentation: Tensor, grid: Tensor, labels: Sequence[int]) -> Tensor:
    """Select the label with the largest interpolation weight, and in a tie the nearest."""
    nearest = (sample_region(segmentation.float() - PADDING_LABEL, grid, "nearest") + PADDING_LABEL).to(
        segmentation.dtype
    )
    best_label, best_score = nearest.clone(), torch.full_like(nearest, -1, dtype=torch.float16)
    for label in labels:
        padding_score = 1000.0 * (label == PADDING_LABEL)
        # nnU-Net scales scores by 1,000 and rounds them to float16, which determines the ties.
        score = (sample_region(1000.0 * (segmentation == label) - padding_score, grid) + padding_score).half()
        best_label.masked_fill_((score > best_score) | (score == best_score) & (nearest == label), label)
        best_score = torch.maximum(best_score, score)
    return best_label


def _warp_crop(crop: Crop, affine: np.ndarray, patch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A plane is warped as a volume of one slice."""
    to_region, missing_axis_count = np.eye(3), 3 - len(patch)
    to_region[missing_axis_count:, missing_axis_count:] = affine
    image, segmentation = (region[:, None] if missing_axis_count else region for region in crop[:2])
    grid = build_sampling_grid(image, to_region, (1, *patch)[-3:])
    return sample_region(image, grid).view(-1, *patch), _warp_labels(segmentation, grid, crop.parameters.labels).view(
        -1, *patch
    )


def _apply_noise(transform: Any, data: Data, parameters: Data) -> None:
    if channels := [data["image"][index] for index in parameters["apply_idx"].tolist()]:
        add_noise(channels, np.broadcast_to(parameters["sigmas"], len(channels)).tolist(), parameters["seed"])


def _apply_blur(transform: Any, data: Data, parameters: Data) -> None:
    """Sum shifted copies: cuDNN would autotune a convolution for each kernel width, and round it to TF32."""
    for index, sigmas in zip(np.flatnonzero(parameters["apply_to_channel"].numpy()).tolist(), parameters["sigmas"]):
        channel = data["image"][index]
        for axis, sigma in enumerate(sigmas):
            weights = build_blur_kernel(sigma)
            margins = [len(weights) // 2 * (other == axis) for other in reversed(range(channel.dim())) for _ in "lr"]
            padded = F.pad(channel[None], margins, "reflect")[0]
            channel.zero_()
            for shift, weight in enumerate(weights):
                channel.add_(padded.narrow(axis, shift, channel.shape[axis]), alpha=weight)


def _apply_mask(transform: Any, data: Data, parameters: Data) -> None:
    for index in transform.apply_to_channels:
        data["image"][index].masked_fill_(
            data["segmentation"][transform.channel_idx_in_seg] < 0, transform.set_outside_to
        )


def _replace_label(transform: Any, data: Data, parameters: Data) -> None:
    data["segmentation"].masked_fill_(data["segmentation"] == transform.label_value, transform.set_to)


def _convert_to_regions(transform: Any, data: Data, parameters: Data) -> None:
    labels = data["segmentation"][transform.channel_in_seg]
    members = ([labels == int(value) for value in region.tolist()] for region in transform.regions)
    data["segmentation"] = torch.stack([reduce(torch.logical_or, masks) for masks in members])


# Replacements for the transforms that index by masks or mix host and device tensors. The others run unchanged.
DEVICE_TRANSFORMS: dict[str, Callable[[Any, Data, Data], None]] = {
    "GaussianNoiseTransform": _apply_noise,
    "GaussianBlurTransform": _apply_blur,
    "MaskImageTransform": _apply_mask,
    "RemoveLabelTransform": _replace_label,
    "RemoveLabelTansform": _replace_label,
    "ConvertSegmentationToRegionsTransform": _convert_to_regions,
}


def _unwrap_transform(transform: Any) -> Any:
    return getattr(transform, "transform", transform)


def _sample_transforms(transforms: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the transforms that apply. As in nnU-Net, each decision is sampled only when its transform is reached."""
    for transform_index, transform in enumerate(transforms):
        if transform is _unwrap_transform(transform) or transform.get_parameters()["apply_transform"]:
            yield transform_index, _unwrap_transform(transform)


def _convert_values(parameters: Data, kind: type, convert: Callable[[Any], Any]) -> Data:
    return {name: convert(value) if isinstance(value, kind) else value for name, value in parameters.items()}


class DeviceAugmenter:
    """Split the output of `nnUNetTrainer.get_training_transforms` in two stages. A cascade's are not supported."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.by_slice = type(transforms[0]).__name__ == "Convert3DTo2DTransform"
        self.spatial, self.transforms = (
            (transforms[1], transforms[3:]) if self.by_slice else (transforms[0], transforms[1:])
        )
        self.patch = [int(length) for length in self.spatial.patch_size]
        self.single_voxel_spatial = copy.copy(self.spatial)  # samples the same warps, with a grid of one voxel
        self.single_voxel_spatial.patch_size = [1] * len(self.patch)

    def _flatten_slices(self, region: Tensor) -> Tensor:
        """For in-plane warps, slices are folded into channels. A 2D model's region has one slice."""
        return region.flatten(0, 1) if len(self.patch) == 2 else region

    def sample_crop(self, image: Region, segmentation: Region, open_array: ArrayOpener) -> Crop:
        """Only the `segmentation` under a warp is read, to list its labels."""
        # The transforms draw their parameters from the shape alone.
        placeholder = torch.empty(()).expand(open_array(image.key).shape[0], *image.size.tolist())
        placeholder = placeholder[:, 0] if len(self.patch) == 2 and not self.by_slice else placeholder
        warp = self.single_voxel_spatial.get_parameters(image=placeholder[:, 0] if self.by_slice else placeholder)
        if warp["affine"] is None:
            size = np.array([image.size[0], *self.patch][-3:])
            start, labels = image.start + image.size // 2 - size // 2, []
            image, segmentation = (replace(region, start=start, size=size) for region in (image, segmentation))
        else:
            values = read_regions(segmentation, open_array)
            labels = sorted({PADDING_LABEL, *values.unique_consecutive().unique().tolist()})
        # Arrays are pickled by value, whereas each tensor from a worker would use a file descriptor.
        sampled = [
            (transform_index, _convert_values(transform.get_parameters(image=placeholder), Tensor, Tensor.numpy))
            for transform_index, transform in _sample_transforms(self.transforms)
        ]
        for transform_index, parameters in sampled:
            if (
                DEVICE_TRANSFORMS.get(type(_unwrap_transform(self.transforms[transform_index])).__name__)
                is _apply_noise
            ):
                parameters["seed"] = random.getrandbits(63)
        return Crop(image, segmentation, AugmentationParameters(warp["affine"], labels, sampled))

    def augment_crop(self, crop: Crop) -> tuple[Tensor, Any]:
        """Return the patch and its target, or its list of targets with deep supervision. `crop` is overwritten."""
        crop = Crop(
            self._flatten_slices(crop.image.float()), self._flatten_slices(crop.segmentation.short()), crop.parameters
        )
        image, segmentation = (
            crop[:2] if crop.parameters.affine is None else _warp_crop(crop, crop.parameters.affine, self.patch)
        )
        if self.by_slice:
            image, segmentation = image.unflatten(0, (-1, len(segmentation))), segmentation[None]
        data = {"image": image, "segmentation": segmentation}
        for transform_index, stored in crop.parameters.transform_parameters:
            transform, parameters = (
                _unwrap_transform(self.transforms[transform_index]),
                _convert_values(stored, np.ndarray, torch.from_numpy),
            )
            if device_transform := DEVICE_TRANSFORMS.get(type(transform).__name__):
                device_transform(transform, data, parameters)
            else:
                data = transform.apply(data, **parameters)
        return data["image"], data["segmentation"]


def _enable_all_transforms(transforms: Sequence[Any]) -> list[Any]:
    """Return copies that always apply. Their noise is negligible, since generators differ between devices."""
    transforms = list(copy.deepcopy(transforms))
    overrides = {"apply_probability": 1, "p_per_channel": 1, "p_rotation": 1, "p_scaling": 1, "noise_variance": 1e-7}
    for transform in (*transforms, *map(_unwrap_transform, transforms)):
        vars(transform).update({name: value for name, value in overrides.items() if hasattr(transform, name)})
    return transforms


def verify_device_augmentation(
    transforms: Sequence[Any], image: Region, segmentation: Region, open_array: ArrayOpener, device: torch.device
) -> bool:
    """Return whether augmentation on `device` matches nnU-Net's `transforms` on the CPU, with the same parameters."""
    transforms = _enable_all_transforms(transforms)
    augmenter = DeviceAugmenter(transforms)

    def list_tensors(patch: Tensor, targets: Any) -> list[Tensor]:
        return [patch, *(targets if isinstance(targets, list) else [targets])]

    def compute_actual() -> list[Tensor]:
        with seed_initialisation([0]):
            crop = read_regions(augmenter.sample_crop(image, segmentation, open_array), open_array)
        return list_tensors(
            *augmenter.augment_crop(Crop(crop.image.to(device), crop.segmentation.to(device), crop.parameters))
        )

    def compute_expected() -> list[Tensor]:
        voxels, labels = read_regions([image, segmentation], open_array)
        data = {"image": voxels.float(), "segmentation": labels.short()}
        if len(augmenter.patch) == 2 and not augmenter.by_slice:
            data = {name: region[:, 0] for name, region in data.items()}
        with seed_initialisation([0]):
            for _, transform in _sample_transforms(transforms):
                parameters = transform.get_parameters(**data)
                with torch.random.fork_rng(devices=[]):  # noise must not advance the generator
                    data = transform.apply(data, **parameters)
        return list_tensors(data["image"], data["segmentation"])

    # Positions in a patch of 512 voxels are themselves rounded by almost 1e-4.
    return verify_fast_path("augmentation", compute_actual, compute_expected, 1e-3, tie_fraction=1e-3)
