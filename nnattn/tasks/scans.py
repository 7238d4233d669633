"""The reader, settings and base class that the tasks on 3D scans share."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from nnattn.engine.config import PlanSettings, PositiveFloat
from nnattn.engine.task import DatasetReader, Task
from nnattn.tasks.structure_tables import format_structures, summarise_structures
from nnattn_core import boxes as box_ops
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.partitioning import PartitionedDataset, partition_dataset
from nnattn_core.files import compute_digest

type Triple[Item] = Annotated[list[Item], Field(min_length=3, max_length=3)]
Stride = Annotated[int, Field(ge=1, le=2)]
KernelSize = Annotated[int, Field(ge=1, le=7)]


class ScanSettings(PlanSettings, DataSettings):
    """The data settings, the memory limit, and the choices that every plan for scans has."""

    memory_gb: Annotated[float, Field(ge=2)] | None = None
    spacing: Triple[PositiveFloat] | None = None
    batch_size: PositiveInt | None = None
    channels: list[PositiveInt] | None = None
    mirror_axes: list[Annotated[int, Field(ge=0, le=2)]] | None = None
    learning_rate: PositiveFloat | None = None
    weight_decay: Annotated[float, Field(ge=0, le=1)] | None = None
    gradient_clip: PositiveFloat | None = None
    steps: NonNegativeInt | None = None

    @field_validator("mirror_axes", mode="before")
    @classmethod
    def _wrap_single_axis(cls, value: object) -> object:
        return [value] if isinstance(value, int) else value


class ScanReader(DatasetReader):
    # The layouts are too varied to identify, so this is the registry's default reader.
    description = "3D scans"
    settings_type = DataSettings
    read_dataset = staticmethod(partition_dataset)

    def compute_case_digests(self, metadata: DatasetMetadata) -> dict[str, list[str]]:
        """A case is recognised by its voxels under any id, or by its id and boxes if its voxels were changed."""
        digests = {case.id: [case.content] for case in metadata.cases}
        for case in metadata.cases:
            if boxes := sorted(case.objects.boxes.round(3).tolist()):
                digests[case.id].append(compute_digest(case.id, boxes))
        return digests

    def summarise_dataset(self, dataset: PartitionedDataset[DatasetMetadata]) -> dict[str, Any]:
        description, cases = dataset.metadata.dataset, dataset.metadata.cases
        class_ids = np.concatenate([case.objects.classes for case in cases])
        longest_edges = box_ops.get_sizes(np.concatenate([case.objects.boxes for case in cases])).max(1)
        spacings = [case.grid.standard_spacing for case in cases]
        return {
            "layout": description.layout,
            "cases": len(cases),
            "empty_cases": sum(not len(case.objects) for case in cases),
            "cases_with_ignored_voxels": sum(case.objects.ignored is not None for case in cases),
            "names": {case.id: [path.name for path in case.source.images] for case in cases},
            "channels": description.channels,
            "classes": {
                class_id: {"label": label, "objects": int(np.sum(class_ids == class_id))}
                for class_id, label in description.rule.classes.items()
            },
            "object_voxels": np.percentile(longest_edges, [0, 100, 50]).round(1).tolist(),
            "spacing_mm": np.median(spacings, 0).round(3).tolist(),
            "spacing_range_mm": np.percentile(spacings, [0, 100], 0).round(3).tolist(),
        } | summarise_structures(dataset.metadata)

    def format_summary(self, summary: Mapping[str, Any]) -> tuple[list[str], str]:
        names, classes, empty_count = list(summary["names"].items()), summary["classes"], summary["empty_cases"]
        lines = [
            f"Ready to train: {summary['cases']} cases in the layout '{summary['layout']}', {empty_count} empty",
            *(f"  Case {case}: {', '.join(files)}" for case, files in (names[:2] + names[2:][-1:])),
            f"  Channels: {', '.join(summary['channels'])}",
            *(f"  Class {class_id} ({row['label']}): {row['objects']} objects" for class_id, row in classes.items()),
            "  Longest side of an object: {:g} to {:g} voxels, median {:g}".format(*summary["object_voxels"]),
            "  Spacing (superior, posterior, left): median {} mm, from {} to {}".format(
                summary["spacing_mm"], *summary["spacing_range_mm"]
            ),
        ]
        if ignored_count := summary["cases_with_ignored_voxels"]:
            lines.append(f"  Ignore label: in {ignored_count} case(s); those voxels are neither learned nor scored")
        lines += format_structures(summary)
        return lines, "nnU-Net's seeded split"


class ScanTask(Task):
    reader: DatasetReader = ScanReader()
    nnunet_roles: tuple[str, ...] = ("trainer",)  # the parts whose imports an unsupported nnU-Net would break

    def load_part(self, role: str) -> Any:
        if role in self.nnunet_roles:
            from nnunet_ag.architectures import require_supported_nnunet

            require_supported_nnunet()
        return super().load_part(role)
