"""The classification task: 2D systems that label images, and may write or read reports."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from pydantic import create_model

from nnattn.engine.config import PlanSettings
from nnattn.engine.task import DatasetReader, Task
from nnattn_classify.data.examples import CollectionSettings
from nnattn_classify.data.layouts import is_collection
from nnattn_classify.data.partitioning import CollectionMetadata, partition_collection
from nnattn_classify.plans import PLANS
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.io.detections import contains_detections


class CollectionReader(DatasetReader):
    description = "2D images"
    settings_type = CollectionSettings
    can_identify = staticmethod(is_collection)
    read_dataset = staticmethod(partition_collection)

    def compute_case_digests(self, metadata: CollectionMetadata) -> dict[str, set[str]]:
        return {case.id: metadata.compute_case_digests(index) for index, case in enumerate(metadata.dataset.cases)}

    def summarise_dataset(self, dataset: PartitionedDataset[CollectionMetadata]) -> dict[str, Any]:
        metadata, collection = dataset.metadata, dataset.metadata.dataset
        sizes = np.array([image.size for image in metadata.image_metadata])
        partitions = Counter(case.partition for case in collection.cases if case.partition)
        return {
            "layout": collection.layout,
            "cases": len(collection.cases),
            "has": collection.channels,
            "classes": dict(zip(metadata.classes, metadata.targets.sum(0).tolist())),
            "multi_label": collection.multi_label,
            "pixels": [*sizes.min(0).tolist(), *sizes.max(0).tolist()] if len(sizes) else None,
            "partitions": {} if dataset.split_file else dict(partitions),
        }

    def format_summary(self, summary: Mapping[str, Any]) -> tuple[list[str], str]:
        inputs = " and ".join(summary["has"])
        lines = [
            f"Ready to train: {summary['cases']} cases in the layout '{summary['layout']}', with {inputs}",
            *(f"  Class {name}: {count} cases" for name, count in summary["classes"].items()),
            *["  A case may have several labels"] * summary["multi_label"],
            *(["  Images: {} x {} to {} x {} pixels".format(*summary["pixels"])] if summary["pixels"] else []),
        ]
        return lines, "the data set's own partitions" if summary["partitions"] else "a stratified split"


class ClassificationTask(Task):
    name = "classification"
    prediction_name = "predictions.csv"
    reader: DatasetReader = CollectionReader()
    parts = {  # noqa: RUF012
        "trainer": "training:ClassificationTrainer",
        "predictor": "prediction:ClassificationPredictor",
        "exporter": "export:export_classifier",
        "evaluator": "evaluation:ClassificationEvaluator",
        "comparator": "comparison:ClassificationComparator",
    }

    def can_evaluate(self, predictions: Path) -> bool:
        if predictions.is_dir():
            return (predictions / self.prediction_name).exists()
        return predictions.suffix.lower() in (".csv", ".tsv") and not contains_detections(predictions)

    def get_settings_type(self, model: str) -> type[PlanSettings]:
        """Each system has its own plan, whose annotations carry the constraints."""
        plan, annotations = PLANS[model], get_type_hints(PLANS[model], include_extras=True)
        fields: dict[str, Any] = {name: (annotations[name] | None, None) for name in plan.get_choice_names()}
        settings_type: Any = create_model(plan.__name__, __base__=(PlanSettings, CollectionSettings), **fields)
        settings_type.choices = plan.get_choice_names()
        return settings_type


TASK = ClassificationTask()
