"""Average precision on fixed patches of the held-out scans, while a detector trains."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import batched, cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.objects import CompressedMask, Objects
from nnattn_core.data.regions import crop_array
from nnattn_core.device import create_autocast
from nnattn_core.io.arrays import open_array
from nnattn_core.metrics.detection import sort_detections
from nnattn_core.metrics.matching import match_detections
from nnattn_core.training import ranks, validation
from nnattn_core.training.examples import Example
from nndet_detr.losses.targets import IGNORED
from nndet_detr.pipeline.augmentation import find_visible_objects
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.preprocessing import PreparedCase

RANDOM_PATCH_PERIOD = 4  # every fourth patch lies anywhere, so that false positives far from objects count
MIN_DETECTIONS = 20  # scored in each patch, or else twice its objects
SHOWN_SCORE = 0.3


class Patch(NamedTuple):
    case: PreparedCase
    image: torch.Tensor
    objects: Objects


class DetectionValidator:
    def __init__(self, detector: Detector, cases: Sequence[PreparedCase]) -> None:
        self.plan, self.cases, self.class_names = detector.plan, cases, list(detector.rule.classes.values())
        self.batch_size = len(ranks.get_local_shard(range(self.plan.batch_size)))  # a shape that training has tuned
        values_per_batch = self.batch_size * len(detector.channels) * math.prod(self.plan.patch_size)
        self.batch_count = validation.count_validation_batches(self.plan.steps, values_per_batch)

    @cached_property
    def patches(self) -> list[Patch]:
        groups: list[list[tuple[int, int]]] = [[] for _ in self.class_names]
        for case_index, case in enumerate(self.cases):
            for object_index, label in enumerate(case.classes):
                groups[label].append((case_index, object_index))
        count, generator, patches = self.batch_count * self.batch_size, np.random.default_rng(0), []
        targets = cycle(validation.draw_stratified(groups, count))
        for number in range(1, count + 1):
            if number % RANDOM_PATCH_PERIOD and (target := next(targets, None)):
                case = self.cases[target[0]]
                point = box.get_centres(case.boxes[target[1]])
            else:
                case, point = self.cases[int(generator.integers(len(self.cases)))], None
            size = np.array(self.plan.patch_size)
            patches.append(_read_patch(case, validation.draw_patch_start(generator, case.shape, size, point), size))
        return patches

    def score_network(self, network: Any, device: torch.device) -> validation.ValidationResult:
        detections: list[Detections] = []
        for batch in batched(self.patches, self.batch_size):  # noqa: B911  (`strict` needs Python 3.13)
            with create_autocast(device):
                scores, boxes = network.detect(torch.stack([patch.image for patch in batch]).to(device))[:2]
            outputs = (scores, boxes + network.label_shift.repeat(2))
            detections += map(_select_detections, batch, *(x.float().nan_to_num().cpu().numpy() for x in outputs))
        matches = match_detections(detections, [patch.objects for patch in self.patches])
        weights, labels = np.ones(matches.scans), np.unique(matches.objects.classes).tolist()
        rankings = [sort_detections(matches, label) for label in labels]
        loose, strict = ([item.compute_precisions(weights, level).mean() for item in rankings] for level in (0, -1))
        return validation.ValidationResult(
            {"ap_iou_0.1": np.mean(loose or np.nan), "ap_iou_0.5": np.mean(strict or np.nan)},
            {name: dict(zip(labels, loose)).get(label, np.nan) for label, name in enumerate(self.class_names)},
            list(map(self._build_example, self.patches[: validation.EXAMPLE_COUNT], detections)),
        )

    def _build_example(self, patch: Patch, detections: Detections) -> Example:
        references, predictions = patch.objects.boxes, detections.boxes[detections.scores >= SHOWN_SCORE]
        depths = np.arange(patch.image.shape[1]) + 0.5

        def find_crossed(boxes: np.ndarray) -> np.ndarray:
            return (boxes[:, :1] <= depths) & (depths <= boxes[:, 3:4])

        object_counts = find_crossed(references).sum(0)
        best_indices = np.flatnonzero(object_counts == object_counts.max())
        index = best_indices[len(best_indices) // 2]
        reference, prediction = (
            item[find_crossed(item)[:, index]][:, [1, 2, 4, 5]] for item in (references, predictions)
        )
        note = f"Boxes scoring {SHOWN_SCORE} or more. The best has {detections.scores.max(initial=0):.2f}."
        aspect = self.plan.spacing[1] / self.plan.spacing[2]
        return Example(patch.case.id, patch.image[0, index].numpy(), aspect, note, boxes=(reference, prediction))


def _read_patch(case: PreparedCase, start: np.ndarray, size: np.ndarray) -> Patch:
    boxes, indices = find_visible_objects(case, start + size / 2, np.eye(3), size)
    ignored = None
    if case.has_ignore_label and case.instance_path:
        ignored = CompressedMask.from_array(
            crop_array(open_array(case.instance_path), start, size)[0].numpy() == IGNORED
        )
    return Patch(case, crop_array(case.open_image(), start, size), Objects(boxes, case.classes[indices], [], ignored))


def _select_detections(patch: Patch, scores: np.ndarray, boxes: np.ndarray) -> Detections:
    """Return the best of the queries' `scores` (Q, classes), however low, so that early progress shows."""
    scores[:, list(patch.case.unknown_classes)] = 0
    order = np.argsort(-scores, axis=None, kind="stable")[: max(MIN_DETECTIONS, 2 * len(patch.objects))]
    queries, classes = np.unravel_index(order[scores.ravel()[order] > 0], scores.shape)
    clipped = box.intersect_boxes(boxes[queries].astype(float), box.from_shape(patch.image.shape[1:]))
    return Detections(clipped, classes, scores[queries, classes].astype(float))
