"""The foreground probabilities that each fold gives a tile, from which the folds' disagreement follows."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnattn_core.disagreement import Moments

SAMPLE_COUNT = 2**15  # a larger tile is sampled with a stride above 2
PRIOR_PATCH_FRACTION = 0.001  # the size of a small finding: 13^3 voxels in a patch of 128^3


class TileConfidences:
    """Sums over a strided sample of the voxels. `axis_weights` are the tile's weights in the blend."""

    def __init__(self, axis_weights: Sequence[Tensor], has_regions: bool) -> None:
        self.axis_weights, self.has_regions, self.fold_count = axis_weights, has_regions, 0
        self.stride = max(2, round((math.prod(map(len, axis_weights)) / SAMPLE_COUNT) ** (1 / 3)))
        self.sums = self.squares = torch.zeros(())

    def add_logits(self, logits: Tensor) -> None:
        """Add one fold's unmirrored `logits` (n, d, h, w)."""
        sample = logits[:, :: self.stride, :: self.stride, :: self.stride].contiguous()
        probabilities = sample.sigmoid() if self.has_regions else sample.softmax(0)[1:]
        self.sums, self.squares = self.sums + probabilities, self.squares + probabilities.square().sum(0)
        self.fold_count += 1

    def compute_moments(self) -> Moments:
        """Return the moments in voxels. Each sample has the weight of all the voxels that it stands for."""
        if self.fold_count < 2:
            return Moments(self.fold_count, 0, 0)
        # In numpy, since a parallel operation of torch would wait for the cores that run the passes of other scans.
        z, y, x = (np.bincount(np.arange(len(item)) // self.stride, item.numpy()) for item in self.axis_weights)
        squares, sums = self.squares.cpu().numpy(), self.sums.cpu().numpy()
        totals = np.stack([squares, np.square(sums).sum(0)]) @ x @ y @ z
        return Moments(self.fold_count, *totals.tolist())
