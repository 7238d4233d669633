"""AUC on a fixed sample of the held-out cases, while a 2D system trains."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import Vocabulary
from nnattn_classify.pipeline.batches import to_image_tensor, to_word_tensor
from nnattn_classify.pipeline.preprocessing import ImageCache
from nnattn_classify.pipeline.system import System
from nnattn_core.device import create_autocast
from nnattn_core.metrics.classification import RocRanking
from nnattn_core.training import ranks, validation
from nnattn_core.training.examples import Example


class ClassificationValidator:
    """The sample is as balanced as the held-out cases allow. That changes no class's expected AUC against another."""

    def __init__(
        self,
        system: System,
        metadata: CollectionMetadata,
        case_ids: list[str],
        image_cache: ImageCache | None,
        vocabulary: Vocabulary,
    ) -> None:
        self.system, self.image_cache, plan = system, image_cache, system.plan
        self.batch_size = len(ranks.get_local_shard(range(plan.batch_size)))
        count = self.batch_size * validation.count_validation_batches(plan.steps, 1)  # images are read for each batch
        held_out, targets = np.array(metadata.get_indices(case_ids)), metadata.targets
        groups = [held_out[column > 0].tolist() for column in (*targets[held_out].T, targets[held_out].sum(1) == 0)]
        self.indices = np.array(validation.draw_stratified(groups, count))
        self.batch_count = math.ceil(len(self.indices) / self.batch_size)
        self.cases, self.targets = [metadata.dataset.cases[index] for index in self.indices], targets[self.indices] > 0
        self.reports = [vocabulary.encode_report(case.report if plan.requires_reports else "") for case in self.cases]

    def score_network(self, network: Any, device: torch.device) -> validation.ValidationResult:
        parts = []
        for start in range(0, len(self.indices), self.batch_size):
            rows = slice(start, start + self.batch_size)
            words = to_word_tensor(self.reports[rows])
            images = to_image_tensor(self.image_cache[self.indices[rows]]) if self.image_cache else torch.empty(0)
            with create_autocast(device):
                parts.append(network(images.to(device), words.to(device)).probabilities)
        probabilities = torch.cat(parts).float().nan_to_num().cpu().numpy()
        areas = RocRanking(self.targets, probabilities).compute_auc(np.ones(len(probabilities)))
        return validation.ValidationResult(
            {"auc": np.nanmean(areas) if np.isfinite(areas).any() else np.nan},
            dict(zip(self.system.classes, areas)) if len(areas) > 2 or self.system.multi_label else {},
            self._build_examples(probabilities),
        )

    def _build_examples(self, probabilities: np.ndarray) -> Sequence[Example]:
        images = self.image_cache[self.indices[: validation.EXAMPLE_COUNT]] if self.image_cache else ()
        examples = []
        for case, image, row in zip(self.cases, images, probabilities):
            note = f"True: {' | '.join(case.labels)}. Top: {self.system.classes[row.argmax()]}, {row.max():.2f}"
            examples.append(Example(case.id, image[0] if len(image) == 1 else np.moveaxis(image, 0, -1), note=note))
        return examples
