"""What the comparators of the tasks on 3D scans share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnattn.engine.evaluation import TaskComparator
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata


class ScanComparator(TaskComparator):
    example_legend = "Axial slices of the first channel. Blue is the reference. Orange is the prediction."

    def compute_label_digest(self, metadata: DatasetMetadata) -> str:
        return replace(metadata, dataset=replace(metadata.dataset, channels=[])).digest

    def list_class_names(self, metadata: DatasetMetadata, class_ids: Sequence[int]) -> list[str]:
        return [
            name for class_id, name in metadata.dataset.rule.classes.items() if not class_ids or class_id in class_ids
        ]

    def get_case_classes(self, metadata: DatasetMetadata) -> dict[str, list[int]]:
        return {case.id: case.objects.classes.tolist() for case in metadata.cases}

    def list_dataset_notes(self, name: str, metadata: DatasetMetadata) -> list[str]:
        rule = metadata.dataset.rule
        return [f"On {name}, only these labels count: {', '.join(rule.classes.values())}."] if rule.skipped else []


def read_axial_slice(case: CaseMetadata, index: int) -> tuple[np.ndarray, float]:
    """Return a slice of the first channel, and the aspect ratio of its pixels."""
    image, spacing = case.grid.to_standard_array(case.read_scan()[0])[0], case.grid.standard_spacing
    return image[index], spacing[1] / spacing[2]
