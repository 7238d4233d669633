"""nnU-Net's own sampling, augmentation and loss, one reproducible batch at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from nnattn_core.data.mirroring import limit_sided_rotation
from nnattn_core.data.regions import Region
from nnattn_core.data.unknown_classes import build_unknown_masks
from nnattn_core.training import ranks
from nnattn_core.training.device_data import DeferredAugmentationDataset
from nnattn_core.training.loop import seed_batch, seed_initialisation
from nnunet_ag.architectures import PAPER_CLASS_NAME
from nnunet_ag.partial_labels import mask_unknown_classes
from nnunet_ag.pipeline.device_augmentation import PADDING_LABEL, Crop, DeviceAugmenter, verify_device_augmentation
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.nnunet_internals import (
    LOSS_HOOK,
    TRANSFORMS_HOOK,
    derive_trainer_defaults,
    list_trainer_overrides,
)
from nnunet_ag.pipeline.preprocessing import PreparedCases

Batch = tuple[Any, ...]  # images, targets and, only if a case has unknown classes, `is_unknown` (B, outputs)


def _compute_masked_loss(loss: Any, logits: Tensor, target: Tensor) -> Tensor:
    """nnU-Net's Dice and cross-entropy `loss` with an ignore label, without its device-to-host synchronisation."""
    labelled = target != loss.ignore_label
    dice = loss.dc(logits, target * labelled, loss_mask=labelled)
    entropy = F.cross_entropy(logits, target[:, 0].long(), ignore_index=loss.ignore_label, reduction="sum")
    return loss.weight_dice * dice + loss.weight_ce * entropy / labelled.sum().clamp(min=1)


def _merge_batch_axis(_: nn.Module, tensors: tuple[Tensor, ...], keyword_tensors: dict[str, Tensor | None]) -> Any:
    """Reshape the batch to one sample, with equal batch Dice. nnU-Net's all-gather fails on unequal local batches."""

    def merge_batch(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.transpose(0, 1)[None]

    return tuple(map(merge_batch, tensors)), {name: merge_batch(tensor) for name, tensor in keyword_tensors.items()}


class CaseLoader(nnUNetDataLoader):
    """Exposes its `cases`, which the base class keeps private. If there are `unknown_masks`, it samples their cases."""

    def __init__(
        self, cases: PreparedCases, unknown_masks: dict[str, np.ndarray], *arguments: Any, **options: Any
    ) -> None:
        super().__init__(cases, *arguments, **options)
        self.cases, self.unknown_masks = cases, unknown_masks
        self.indices = list(unknown_masks) or cases.identifiers


class CustomTransformsLoader(CaseLoader):
    """Has the transforms of a user's trainer. A spawned worker cannot import those that a script defines."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"transforms": cloudpickle.dumps(self.transforms)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, transforms=cloudpickle.loads(state["transforms"]))


class TrainerAdapter:
    """The loss and the data loader that `nnUNetTrainer` would build for `model` on this rank."""

    def __init__(self, model: ModelSpec) -> None:
        self.model, configuration, is_distributed = model, model.configuration, ranks.state.world_size > 1
        ranks.validate_batch_size(configuration.batch_size)
        self.shard_weight = ranks.get_shard_weight(configuration.batch_size)
        is_paper = configuration.network_arch_class_name == PAPER_CLASS_NAME
        # nnU-Net gives the coarsest output no weight, which would leave two stages with no loss at all.
        self.enable_deep_supervision = not is_paper and len(configuration.pool_op_kernel_sizes) > 2
        self.defaults = derive_trainer_defaults(model, self.enable_deep_supervision, is_distributed)
        self.loss = self.defaults.loss
        self.overrides = list_trainer_overrides(model.load_trainer_type())
        if is_paper and LOSS_HOOK not in self.overrides:  # soft Dice alone, for each sample and with the background
            self.loss.weight_ce = 0
            self.loss.dc.do_bg, self.loss.dc.batch_dice, self.loss.dc.smooth = True, False, 0.01
        for module in self.loss.modules() if is_distributed and isinstance(self.loss, nn.Module) else ():
            if getattr(module, "batch_dice", False):
                module.register_forward_pre_hook(_merge_batch_axis, with_kwargs=True)
        self.gpu_loss = self.loss if LOSS_HOOK in self.overrides else self._build_sync_free_loss(self.loss)

    def _build_sync_free_loss(self, loss: Any) -> Any:
        if isinstance(loss, DeepSupervisionWrapper):
            return DeepSupervisionWrapper(self._build_sync_free_loss(loss.loss), loss.weight_factors)
        return loss if getattr(loss, "ignore_label", None) is None else partial(_compute_masked_loss, loss)

    def compute_losses(
        self, network: nn.Module, images: Tensor, targets: Any, is_unknown: Tensor | None = None
    ) -> dict[str, Tensor]:
        outputs = network(images)
        if LOSS_HOOK in self.overrides and isinstance(self.loss, nn.Module):
            self.loss.to(images.device)  # it may have class weights
        with torch.autocast(images.device.type, enabled=False):  # Dice sums too many voxels for 16-bit floats
            outputs = [output.float() for output in outputs] if self.enable_deep_supervision else outputs.float()
            if is_unknown is not None:
                has_regions = self.model.label_manager.has_regions
                outputs, targets = mask_unknown_classes(outputs, targets, is_unknown, has_regions=has_regions)
            return {
                "segmentation": self.shard_weight * (self.loss if images.is_cpu else self.gpu_loss)(outputs, targets)
            }

    def build_loader(self, cases: PreparedCases) -> CaseLoader:
        configuration, labels, defaults = self.model.configuration, self.model.label_manager, self.defaults
        rotation, axis_count = defaults.rotation_range, len(configuration.patch_size)
        if not {axis_count - 2, axis_count - 1} <= set(self.model.mirror_axes):  # a 180° rotation flips both axes
            rotation = limit_sided_rotation(rotation)
        transforms = self.model.load_trainer_type().get_training_transforms(
            configuration.patch_size,
            rotation,
            defaults.deep_supervision_scales,
            self.model.mirror_axes,
            defaults.is_augmented_by_slice,
            configuration.use_mask_for_norm,
            is_cascaded=configuration.previous_stage_name is not None,
            foreground_labels=labels.foreground_labels,
            regions=labels.foreground_regions if labels.has_regions else None,
            ignore_label=labels.ignore_label,
        )
        for transform in getattr(transforms, "transforms", ()):
            if hasattr(getattr(transform, "transform", None), "benchmark"):
                transform.transform.benchmark = False  # else the blur selects its algorithm by timing
        output_count = labels.num_segmentation_heads
        class_indices = range(0 if labels.has_regions else 1, output_count)
        return (CustomTransformsLoader if TRANSFORMS_HOOK in self.overrides else CaseLoader)(
            cases,
            build_unknown_masks(cases.unknown_outputs, class_indices, output_count),
            defaults.batch_size,
            defaults.region_size,
            configuration.patch_size,
            labels,
            defaults.foreground_fraction,
            transforms=transforms,
        )


class BatchDataset(Dataset[Batch]):
    """Batch n depends only on `seed` and n."""

    def __init__(self, loader: CaseLoader, seed: Sequence[int]) -> None:
        self.loader, self.seed, self.cases = loader, seed, loader.cases

    def __getitem__(self, step: int) -> Batch:
        seed_batch(self.seed, step)
        batch = self.loader.generate_train_batch()
        return _append_masks((batch["data"], batch["target"]), list(map(self._get_unknown_mask, batch["keys"])))

    def _get_unknown_mask(self, case: Any) -> Tensor | None:
        return torch.from_numpy(self.loader.unknown_masks[case]) if self.loader.unknown_masks else None

    def defer_augmentation(self, device: torch.device) -> DeferredAugmentationDataset | None:
        """Return batches that workers only crop and parameterise, or None if `device` cannot augment them."""
        # The augmentation of a cascade's coarse labels needs connected components.
        if self.cases.coarse_label_paths or isinstance(self.loader, CustomTransformsLoader):
            return None
        transforms = self.loader.transforms.transforms
        with seed_initialisation(self.seed):
            *_, (_, regions) = self._draw_regions()  # the last region contains foreground
        if not verify_device_augmentation(transforms, *regions, self._open_array, device):
            return None
        augmenter = DeviceAugmenter(transforms)
        keys = [(case, index) for case in self.loader.indices for index in range(2)]
        return DeferredAugmentationDataset(
            partial(self._draw_crops, augmenter), partial(_augment_batch, augmenter), self._open_array, keys
        )

    def _open_array(self, key: tuple[str, int]) -> Any:
        return self.cases.open_arrays(key[0])[key[1]]

    def _draw_crops(self, augmenter: DeviceAugmenter, step: int) -> list[Crop]:
        seed_batch(self.seed, step)
        return [
            augmenter.sample_crop(*regions, self._open_array)._replace(is_unknown=self._get_unknown_mask(case))
            for case, regions in self._draw_regions()
        ]

    def _draw_regions(self) -> Iterator[tuple[str, tuple[Region, Region]]]:
        """Yield each case, and the regions of its image and mask, that `generate_train_batch` would draw."""
        for index, case in enumerate(self.loader.get_indices()):
            has_foreground = self.loader.get_do_oversample(index)
            image, *_, properties = self.cases.load_case(case)
            start, stop = np.array(self.loader.get_bbox(image.shape[1:], has_foreground, properties["class_locations"]))
            yield case, (Region((case, 0), start, stop - start), Region((case, 1), start, stop - start, PADDING_LABEL))


def _append_masks(batch: Batch, unknown_masks: list[Any]) -> Batch:
    return batch if unknown_masks[0] is None else (*batch, torch.stack(unknown_masks))


def _augment_batch(augmenter: DeviceAugmenter, crops: Sequence[Crop]) -> Batch:
    images, targets = zip(*map(augmenter.augment_crop, crops))
    is_deep_supervision = isinstance(targets[0], list)
    stacked_targets = list(map(torch.stack, zip(*targets))) if is_deep_supervision else torch.stack(targets)
    return _append_masks((torch.stack(images), stacked_targets), [crop.is_unknown for crop in crops])
