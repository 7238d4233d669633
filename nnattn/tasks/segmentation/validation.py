"""Dice on fixed patches of the held-out scans, while a U-Net trains."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import batched, cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.regions import crop_array
from nnattn_core.device import create_autocast
from nnattn_core.training import ranks, validation
from nnattn_core.training.examples import Example
from nnunet_ag.pipeline.fitting import get_output_names
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.preprocessing import PreparedCases

MAX_CASES = 16  # each must be preprocessed, and a cascade's first stage must predict it


class Patch(NamedTuple):
    """`image` is (C, D, H, W) and `labels` is (D, H, W). D is 1 for a 2D network."""

    case: str
    image: Tensor
    labels: Tensor


def select_validation_cases(cases: Sequence[CaseMetadata], spec: ModelSpec, step_count: int) -> list[str]:
    """Return cases with objects. All ranks select the same ones, since they preprocess them together."""
    groups = defaultdict(list)
    for case in cases:
        for class_id in np.unique(case.objects.classes).tolist():
            groups[class_id].append(case.id)
    count = validation.count_validation_batches(step_count, 1) * spec.configuration.batch_size
    return validation.draw_stratified(list(groups.values()), min(count, MAX_CASES))


class SegmentationValidator:
    """A class's Dice is that of all patches together. Ignored voxels and a case's unknown classes are left out."""

    def __init__(self, spec: ModelSpec, cases: PreparedCases, step_count: int) -> None:
        self.spec, self.cases, self.label_manager = spec, cases, spec.label_manager
        self.batch_size = len(ranks.get_local_shard(range(spec.configuration.batch_size)))  # as training has tuned
        values_per_batch = self.batch_size * spec.network_input_count * math.prod(spec.configuration.patch_size)
        self.batch_count = validation.count_validation_batches(step_count, values_per_batch)
        self.is_2d = len(spec.configuration.patch_size) == 2

    @cached_property
    def patches(self) -> list[Patch]:
        loaded = {case: self.cases.load_case(case) for case in self.cases.identifiers}
        cases_by_class = defaultdict(list)
        for case, (*_, properties) in loaded.items():
            for key in (key for key, points in properties["class_locations"].items() if len(points)):
                cases_by_class[key].append(case)
        generator, patch_counts, patches = np.random.default_rng(0), dict.fromkeys(loaded, 0), []
        size = np.array([1, *self.spec.configuration.patch_size][-3:])
        groups = cases_by_class.items() or [(None, list(loaded))]
        for key, cases in islice(cycle(groups), self.batch_count * self.batch_size):
            case = min(cases, key=patch_counts.__getitem__)
            patch_counts[case] += 1
            image, mask, coarse, properties = loaded[case]
            point = None if key is None else generator.choice(properties["class_locations"][key])[1:] + 0.5
            start = validation.draw_patch_start(generator, np.array(image.shape[1:]), size, point)
            channels = [crop_array(image, start, size)]
            if coarse is not None:
                coarse_labels = crop_array(coarse[None], start, size)
                channels += [(coarse_labels == label).float() for label in self.label_manager.foreground_labels]
            patches.append(Patch(case, torch.cat(channels), crop_array(mask, start, size)[0].clamp(min=0)))
        return patches

    @cached_property
    def memberships(self) -> np.ndarray:
        """(outputs, labels): whether a label belongs to an output's class. The last label is the ignore label."""
        manager = self.label_manager
        classes = manager.foreground_regions if manager.has_regions else manager.all_labels
        label_count = 1 + (manager.ignore_label or 1 + max([*manager.all_labels, *(manager.regions_class_order or ())]))
        return np.array([np.isin(range(label_count), values) for values in classes], float)

    def _predict_labels(self, network: Any, batch: Sequence[Patch], device: torch.device) -> Tensor:
        images = torch.stack([patch.image for patch in batch]).to(device)
        with create_autocast(device):
            output = network(images[:, :, 0] if self.is_2d else images)
        logits = output if isinstance(output, Tensor) else output[0]  # the finest of the deep supervision
        if self.label_manager.has_regions:
            labels = torch.zeros_like(logits[:, 0], dtype=torch.long)
            for region_logits, label in zip(logits.unbind(1), self.label_manager.regions_class_order):
                labels.masked_fill_(region_logits > 0, label)
        else:
            labels = logits.max(1).indices  # `argmax` is several times slower on a CPU
        return labels[:, None] if self.is_2d else labels

    def score_network(self, network: Any, device: torch.device) -> validation.ValidationResult:
        members, examples = self.memberships, list[Example]()
        label_count, totals = members.shape[1], np.zeros((3, len(members)))
        for batch in batched(self.patches, self.batch_size):  # noqa: B911  (`strict` needs Python 3.13)
            for patch, prediction in zip(batch, self._predict_labels(network, batch, device)):
                pairs = patch.labels.to(device).long() * label_count + prediction
                confusion = pairs.flatten().bincount(minlength=label_count**2).view(label_count, -1).cpu().numpy()
                confusion[-1] = 0
                overlaps = ((members @ confusion) * members).sum(1)
                counts = np.stack([overlaps, members @ confusion.sum(1), members @ confusion.sum(0)])
                counts[:, list(self.cases.unknown_outputs[patch.case])] = 0
                totals += counts
                if len(examples) < validation.EXAMPLE_COUNT:
                    examples.append(self._build_example(patch, prediction))
        first = 0 if self.label_manager.has_regions else 1  # after the background
        overlaps, reference_counts, predicted_counts = totals[:, first:]
        dice = 2 * overlaps / np.where(reference_counts > 0, reference_counts + predicted_counts, np.nan)
        mean = np.nanmean(dice) if reference_counts.any() else np.nan
        return validation.ValidationResult(
            {"dice": mean}, dict(zip(get_output_names(self.spec)[first:], dice)), examples
        )

    def _build_example(self, patch: Patch, prediction: Tensor) -> Example:
        reference = patch.labels.masked_fill(patch.labels == self.memberships.shape[1] - 1, 0)
        index = int((reference > 0).sum((1, 2)).argmax())
        # Flipped from RAS to the orientation of the report's other examples.
        image, *labels = (item[index].flip(0, 1).cpu().numpy() for item in (patch.image[0], reference, prediction))
        *_, height, width = self.spec.configuration.spacing
        return Example(patch.case, image, height / width, labels=(labels[0], labels[1]))
