"""The detection planner: nnU-Net's fingerprint, spacing and normalisation, then `make_plan`'s rules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.plans import Budget, validate_constraints
from nnattn_core.progress import print_status
from nnattn_planners.fingerprint import compute_object_statistics, load_fingerprint
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.preprocessing import Channel
from nndet_detr.planning.rules import make_plan
from nnunet_ag.pipeline.nnunet_internals import plan_preprocessing


class DetectionPlanner:
    def __init__(self, metadata: DatasetMetadata, cache_directory: Path) -> None:
        self.metadata, self.fingerprint = metadata, load_fingerprint(metadata, cache_directory)
        self.target_spacing, self.use_masks = plan_preprocessing(self.fingerprint, metadata.dataset.channels)

    def plan_channels(self) -> list[Channel]:
        foreground = self.fingerprint["foreground_intensity_properties_per_channel"]
        return list(map(Channel, self.metadata.dataset.channels, self.use_masks, foreground.values()))

    def plan_detector(
        self, budget: Budget, overrides: Mapping[str, Any], model: str = "nndetr", preset: str | None = None
    ) -> Detector:
        statistics = compute_object_statistics(self.metadata, self.target_spacing.round(6))
        plan = make_plan(statistics, budget, overrides, model, preset)
        validate_constraints(
            {"'mask_channels' must be 0, since the labels are boxes": statistics.has_masks or not plan.mask_channels}
        )
        all_statistics = compute_object_statistics(self.metadata, statistics.spacing, with_outliers=True)
        max_objects = all_statistics.count_objects_per_patch(np.multiply(plan.patch_size, plan.spacing)).max()
        if max_objects > plan.queries:
            print_status(
                f"Warning: a patch holds up to {max_objects} objects, and {plan.queries} queries cannot find them all."
            )
        has_integer_boxes = not any((case.objects.boxes % 1).any() for case in self.metadata.cases)
        return Detector(
            plan, self.plan_channels(), self.metadata.dataset.rule, has_integer_boxes, self.metadata.numbered_ids
        )
