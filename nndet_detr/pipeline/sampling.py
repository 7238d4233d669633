"""Object-balanced batches of patches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from nnattn_core.data.regions import read_regions
from nnattn_core.data.unknown_classes import build_unknown_masks
from nnattn_core.io.arrays import open_array
from nnattn_core.training import ranks
from nnattn_core.training.device_data import DeferredAugmentationDataset
from nnattn_core.training.loop import seed_batch
from nndet_detr.losses.targets import Targets, pad_targets
from nndet_detr.pipeline.augmentation import Augmentation, Sample
from nndet_detr.pipeline.device_augmentation import Crop, apply_augmentation, verify_device_augmentation
from nndet_detr.pipeline.preprocessing import PreparedCase
from nndet_detr.planning.plan import Plan

IN_MEMORY_BYTES = 2**29
Batch = tuple[torch.Tensor, Targets, torch.Tensor]  # patches, targets and mirroring directions
CroppedBatch = tuple[Sequence[Crop], Targets, torch.Tensor]


class BatchDataset(Dataset[Batch]):
    """Batch n depends only on `seed` and n, so a resumed run has the same batches as an uninterrupted one.

    A fraction `plan.object_share` of the patches contains a chosen object, with all classes equally likely; the rest
    are uniformly random. Each rank draws only its shard of the batch.
    """

    def __init__(self, cases: Sequence[PreparedCase], plan: Plan, seed: Sequence[int]) -> None:
        class_count, unknown_by_case = cases[0].class_count, {case.id: case.unknown_classes for case in cases}
        self.unknown_masks = build_unknown_masks(unknown_by_case, range(class_count), class_count)
        cases = [case for case in cases if case.id in self.unknown_masks] or cases
        self.cases, self.plan, self.seed = cases, plan, ranks.derive_rank_seed(seed)
        self.local_indices = ranks.get_local_shard(range(plan.batch_size))
        objects = np.array([(n, i, label) for n, case in enumerate(cases) for i, label in enumerate(case.classes)])
        self.objects_by_class = (
            [objects[objects[:, 2] == label, :2] for label in np.unique(objects[:, 2:])] if len(objects) else []
        )
        channel_count = len(cases[0].open_image())
        self.fits_in_memory = 4 * channel_count * sum(case.shape.prod() for case in cases) < IN_MEMORY_BYTES
        self.uses_instances = bool(plan.mask_channels) or cases[0].has_ignore_label
        self.augment = Augmentation(plan, channel_count, self.uses_instances)
        self.array_cache: dict[Path, np.ndarray] = {}

    def __len__(self) -> int:
        return self.plan.steps

    def __getitem__(self, step: int) -> Batch:
        return self._augment_batch(read_regions(self._draw_batch(step), self._get_array))

    def defer_augmentation(self, device: torch.device) -> DeferredAugmentationDataset | None:
        """Return the same batches, with only the cropping and the boxes computed in the loader's workers."""
        if not verify_device_augmentation(device):
            return None
        paths = [case.path for case in self.cases]
        paths += [case.instance_path for case in self.cases if self.uses_instances and case.instance_path]
        return DeferredAugmentationDataset(self._draw_batch, self._augment_batch, self._get_array, paths)

    def _augment_batch(self, batch: CroppedBatch) -> Batch:
        crops, targets, directions = batch
        patches, instances = zip(*(apply_augmentation(crop, self.plan.patch_size) for crop in crops))
        if self.uses_instances:
            targets = targets._replace(instances=torch.stack(instances))
        return torch.stack(patches), targets, directions

    def _draw_batch(self, step: int) -> CroppedBatch:
        seed_batch(self.seed, step)
        sample_indices = [step * self.plan.batch_size + index for index in self.local_indices]
        object_fraction = self.plan.object_share
        cases, samples = zip(
            *(self._draw_sample(on_object=n * object_fraction % 1 < object_fraction) for n in sample_indices)
        )
        crops, boxes, classes, directions = zip(*samples)
        targets = pad_targets(list(map(torch.from_numpy, boxes)), list(map(torch.from_numpy, classes)))
        if self.unknown_masks:
            is_unknown = np.stack([self.unknown_masks[case.id] for case in cases])
            targets = targets._replace(is_unknown=torch.from_numpy(is_unknown))
        return crops, targets, torch.tensor(np.array(directions), dtype=torch.float32)

    def _draw_sample(self, on_object: bool) -> tuple[PreparedCase, Sample]:
        patch, target = np.array(self.plan.patch_size), None
        if on_object and self.objects_by_class:
            objects = self.objects_by_class[np.random.randint(len(self.objects_by_class))]
            case_index, index = objects[np.random.randint(len(objects))]
            target = self.cases[case_index].boxes[index]
        else:
            case_index = np.random.randint(len(self.cases))
        case = self.cases[case_index]
        if target is None:
            # Drawn from a larger range and clipped, so that borders are sampled as often as tiles cover them.
            start = np.random.uniform(-patch / 4, case.shape - 0.75 * patch)
        else:
            start = np.random.uniform(target[3:] - patch, target[:3])
        # The shift varies the alignment with the feature map's cells for a scan that is as large as its patch.
        excess, shift = case.shape - patch, np.random.uniform(-2, 2, 3)
        start = np.where(excess > 0, start.clip(0, np.abs(excess)), excess * np.random.random(3)) + shift
        return case, self.augment(case, start.round().astype(int))

    def _get_array(self, path: Path) -> Any:
        if not self.fits_in_memory:
            return open_array(path)
        if path not in self.array_cache:
            self.array_cache[path] = open_array(path)[:]
        return self.array_cache[path]
