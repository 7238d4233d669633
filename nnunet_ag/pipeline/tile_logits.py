"""A tile's logits, summed over the passes so far, and the test of whether its labels are settled."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cc3d
import numpy as np
import torch
from torch import Tensor

from nnattn_core.passes import Pass
from nnattn_core.screening import shrink_margin
from nnunet_ag.pipeline.tile_confidences import TileConfidences

# In logits: how far below a voxel's label one pass may put a class that the ensemble then chooses.
DEFAULT_MARGIN, MIN_MARGIN = 5.0, 3.0
MARGIN_RESERVE, MARGIN_QUANTILE, MIN_OBJECT_COUNT = 1.0, 0.99, 20
MIN_WEIGHT = 0.05  # in the blend; other tiles decide the voxels below it
MEASURED_WEIGHT = 0.3
# The labels that the remaining passes are expected to change, as a fraction of each object and of the tile.
OBJECT_TOLERANCE, TILE_TOLERANCE = 0.03, 0.0008


def choose_margin(deficits: Sequence[float]) -> float:
    """Return the margin for the results of `measure_deficits` on held-out cases."""
    if len(deficits) < MIN_OBJECT_COUNT:
        return max([DEFAULT_MARGIN, *(deficit + MARGIN_RESERVE for deficit in deficits)])
    return max(MIN_MARGIN, float(np.quantile(deficits, MARGIN_QUANTILE, method="higher")) + MARGIN_RESERVE)


class SettlingRule(NamedTuple):
    """The first `head_count` output channels are logits: of regions if `has_regions`, else of all labels."""

    head_count: int
    has_regions: bool
    total_pass_count: int
    margin: float


class Components(NamedTuple):
    """The voxels of a mask: their `coordinates`, their component's index from 0, and their weight in the blend."""

    coordinates: tuple[np.ndarray, ...]
    indices: np.ndarray
    weights: np.ndarray

    def compute_maxima(self, values: np.ndarray) -> np.ndarray:
        maxima = np.full(self.indices.max() + 1, -np.inf, np.float32)
        np.maximum.at(maxima, self.indices, values)
        return maxima


class TileLogits:
    """`axis_weights` are the tile's weights in the blend, along each axis. `compared_passes` enter `confidences`."""

    def __init__(
        self, patch: Tensor, axis_weights: Sequence[Tensor], rule: SettlingRule, compared_passes: Sequence[Pass] = ()
    ) -> None:
        self.compared_passes, self.confidences = compared_passes, TileConfidences(axis_weights, rule.has_regions)
        self.patch, self.axis_weights, self.rule = patch, [weights.numpy() for weights in axis_weights], rule
        self.pass_count = 0
        self.total, self.previous = torch.empty(0), (0, torch.empty(0))  # the last check's pass count and labels

    def add_output(self, output: Tensor, ensemble_pass: Pass) -> None:
        output = output.flip(ensemble_pass.flip)  # a copy, even without axes
        if ensemble_pass in self.compared_passes:
            self.confidences.add_logits(output[: self.rule.head_count])
        self.total = self.total.add_(output) if self.pass_count else output
        self.pass_count += 1

    def pop_mean(self) -> Tensor:
        """Return the mean output (n, d, h, w), and release it."""
        total, self.total = self.total, torch.empty(0)
        return total.div_(self.pass_count)

    def compute_deficits(self) -> Tensor:
        """Return (classes, d, h, w): how far each class's mean logit is below labelling the voxel; 0 where it does."""
        logits = self.total[: self.rule.head_count]
        deficits = logits.neg().clamp_(min=0) if self.rule.has_regions else logits.amax(0) - logits
        return deficits.div_(self.pass_count)

    def is_settled(self) -> bool:
        """A class's candidates are the voxels within the margin. One pass settles a tile only if it has one label.

        Later, the labels that changed since the last check estimate how many the remaining passes would change.
        """
        deficits = self.compute_deficits()
        labels, candidates = deficits == 0, deficits < shrink_margin(self.rule.margin, self.pass_count)
        (previous_count, previous_labels), self.previous = self.previous, (self.pass_count, labels)
        if self.pass_count == 1:
            return sum(self._find_core_classes(candidates)) == (0 if self.rule.has_regions else 1)
        # Label changes are proportional to the standard deviation of the difference between two nested means.
        variances = 1 / self.pass_count - 1 / self.rule.total_pass_count, 1 / previous_count - 1 / self.pass_count
        remaining_fraction = math.sqrt(variances[0] / variances[1])
        changed = labels != previous_labels
        z, y, x = (torch.from_numpy(weights).to(changed.device) for weights in self.axis_weights)
        if remaining_fraction * (changed.any(0).float() @ x @ y @ z) > TILE_TOLERANCE * z.sum() * y.sum() * x.sum():
            return False
        for class_index, components in self._iterate_components(candidates):
            is_labelled, is_changed = (_gather_voxels(masks[class_index], components) for masks in (labels, changed))
            peak_weights = components.compute_maxima(components.weights)
            # One more change is assumed, so a small object, or a candidate with no voxel yet, never settles.
            changes = np.bincount(components.indices, components.weights * is_changed) * remaining_fraction
            sizes = np.bincount(components.indices, components.weights * is_labelled)  # the tiles share the tolerance
            is_open = changes + peak_weights > OBJECT_TOLERANCE * sizes
            if (is_open & (peak_weights >= MIN_WEIGHT)).any():
                return False
        return True

    def measure_deficits(self, first_deficits: Tensor) -> list[float]:
        """Return, for each object that all passes find, the least of its voxels' deficits in the first pass."""
        results: list[float] = []
        for class_index, components in self._iterate_components(self.compute_deficits() == 0):
            least = -components.compute_maxima(-_gather_voxels(first_deficits[class_index], components))
            results += least[components.compute_maxima(components.weights) >= MEASURED_WEIGHT].tolist()
        return results

    def _find_core_classes(self, masks: Tensor) -> list[bool]:
        """Return whether each class's mask reaches the part of the tile that has a weight in the blend."""
        ranges = (np.flatnonzero(weights >= MIN_WEIGHT) for weights in self.axis_weights)
        z, y, x = (slice(indices[0], indices[-1] + 1) for indices in ranges)
        return masks[:, z, y, x].flatten(1).any(1).tolist()

    def _iterate_components(self, masks: Tensor) -> Iterator[tuple[int, Components]]:
        """Yield the connected components of each foreground class that reaches the tile's core."""
        is_present = self._find_core_classes(masks)
        for class_index in range(0 if self.rule.has_regions else 1, len(masks)):
            if is_present[class_index]:
                mask = masks[class_index].cpu().numpy().view(np.uint8)  # cc3d fails on some boolean rows
                coordinates = np.unravel_index(np.flatnonzero(mask), mask.shape)
                indices = cc3d.connected_components(mask, connectivity=26)[coordinates].astype(np.intp) - 1
                z, y, x = (weights[positions] for weights, positions in zip(self.axis_weights, coordinates))
                yield class_index, Components(coordinates, indices, z * y * x)


class MeasuredTileLogits(TileLogits):
    """Keeps the first pass's deficits, from which the margin is derived."""

    def add_output(self, output: Tensor, ensemble_pass: Pass) -> None:
        super().add_output(output, ensemble_pass)
        if self.pass_count == 1:
            self.first_deficits = self.compute_deficits()


def _gather_voxels(volume: Tensor, components: Components) -> np.ndarray:
    return volume.cpu().numpy()[components.coordinates]
