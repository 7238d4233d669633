"""Batch sampling and augmentation. Batch n depends only on the seed and n."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from nnattn_classify.data.text import PADDING
from nnattn_classify.models import Batch
from nnattn_classify.pipeline.preprocessing import ImageCache
from nnattn_classify.plans import Plan
from nnattn_core.data.names import normalize_name
from nnattn_core.training.loop import seed_batch

BATCHES_PER_BUCKET = 8  # reports of similar length are batched together, since the longest determines the cost


def compute_sampling_weights(targets: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Sample each class equally often, and `background` as often as all others. Cases use their rarest class."""
    weights = np.array([len(classes) - 1 if normalize_name(name) == "background" else 1 for name in classes])
    sampling_weights = (targets * weights / targets.sum(0).clip(min=1)).max(1).clip(min=1 / len(targets))
    return sampling_weights / sampling_weights.sum()


def augment_images(images: Tensor, plan: Plan) -> Tensor:
    """Apply flip, rotation, zoom, shift, gamma and gain to (B, C, H, W), with torch's global generator.

    Geometry and contrast each change in `plan.augmented_fraction` of the samples. The others are unchanged, so a class
    that depends on size, angle, brightness or the image's edge can still be learned.
    """
    amounts = 2 * torch.rand(7, len(images)) - 1
    has_geometry, has_contrast = torch.rand(2, len(images)) < plan.augmented_fraction
    amounts[1:5] *= has_geometry
    amounts[5:] *= has_contrast
    mirror, angle, zoom, shift_x, shift_y, gamma, gain = amounts
    angle, scale = angle * math.radians(plan.rotation_degrees), 1 / (1 + plan.zoom * zoom)
    cos, sin, flip = scale * angle.cos(), scale * angle.sin(), torch.where((mirror > 0) & plan.mirror, -1, 1)
    aspect = images.shape[2] / images.shape[3]  # the grid runs from -1 to 1 along both axes
    rows = [flip * cos, -sin * aspect, 2 * plan.shift * shift_x, flip * sin / aspect, cos, 2 * plan.shift * shift_y]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    gamma, gain = ((plan.contrast * amount).exp().view(-1, 1, 1, 1) for amount in (gamma, gain / 2))
    return warped.abs().pow_(gamma).copysign_(warped).mul_(gain)


def to_image_tensor(images: np.ndarray) -> Tensor:
    return torch.from_numpy(images).float().div_(255 if images.dtype == np.uint8 else 1)


def to_word_tensor(reports: Iterable[Sequence[int]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, reports)), batch_first=True, padding_value=PADDING)


class BatchDataset(Dataset):
    """`indices` are the training cases' rows in `image_cache`. `targets` and `reports` have a row for each."""

    def __init__(
        self,
        plan: Plan,
        classes: Sequence[str],
        image_cache: ImageCache | None,
        indices: Sequence[int],
        targets: np.ndarray,
        reports: Sequence[Sequence[int]],
        seed: Sequence[int],
    ) -> None:
        self.plan, self.image_cache, self.indices, self.seed = plan, image_cache, np.array(indices), list(seed)
        self.targets, self.reports, self.lengths = targets, reports, np.array(list(map(len, reports)))
        self.sampling_weights = compute_sampling_weights(targets, classes) if plan.sampling == "balanced" else None
        self.epoch: tuple[int, np.ndarray] | None = None

    def sample_indices(self, step: int) -> np.ndarray:
        count, size = len(self.indices), self.plan.batch_size
        epoch, batch_index = divmod(step, batch_count := math.ceil(count / size))
        if self.epoch is None or self.epoch[0] != epoch:
            generator = np.random.default_rng([*self.seed, epoch])
            if self.sampling_weights is None:
                order = np.resize(generator.permutation(count), batch_count * size)
            else:
                order = generator.choice(count, batch_count * size, p=self.sampling_weights)
            if self.reports and not self.image_cache:  # with images, batch norm needs unbiased batches
                order = order[np.lexsort((self.lengths[order], np.arange(len(order)) // (BATCHES_PER_BUCKET * size)))]
            self.epoch = epoch, generator.permutation(order.reshape(batch_count, size))
        return self.epoch[1][batch_index]

    def __getitem__(self, step: int) -> Batch:
        seed_batch(self.seed, step)
        indices, images, words = self.sample_indices(step), torch.empty(0), torch.empty(0)
        if self.image_cache:
            images = augment_images(to_image_tensor(self.image_cache[self.indices[indices]]), self.plan)
        if self.reports:
            words = to_word_tensor(self.reports[index] for index in indices)
        return Batch(images, words, torch.from_numpy(self.targets[indices]).float(), (step + 1) / self.plan.steps)
