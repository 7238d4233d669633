"""A training directory of nnDetection 0.1 or 2.0."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nnattn.tasks.hosts.fold import HostFold
from nnattn_core import boxes as box
from nnattn_core.data.class_matching import build_mismatch_error, has_class_names, match_classes
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.files import read_json, read_text
from nnattn_core.io.detections import Prediction, list_pickle_files

# Version 0.1's plan.pkl holds objects that the restricted unpickler refuses.
PLAN_NAMES = ("plan.json", "plan_debug.json")
CONSOLIDATED_NAME, COPY_REMEDY = "consolidated", "copy it again, as nnDetection wrote it"


class NndetectionFold(HostFold):
    """`rule`, `match_classes` and `correct_boxes` also work on the `consolidated` directory."""

    tool, task_model, prefix, predictions_name = "nnDetection", "nndetr", "fold", "val_predictions"
    marker_patterns = ("model_*.ckpt", "splits.pkl", "splits.json")
    validation_command = "`nndet_sweep`"

    @staticmethod
    def list_predictions(directory: Path) -> dict[str, Path]:
        return list_pickle_files(directory)

    @property
    def splits_path(self) -> Path:
        return path if (path := self.path / "splits.pkl").exists() else self.path / "splits.json"

    @property
    def plan_path(self) -> Path | None:
        directories = [self.path, *([self.path.with_name("fold0")] if self.path.name == CONSOLIDATED_NAME else [])]
        return next(filter(Path.exists, (directory / name for directory in directories for name in PLAN_NAMES)), None)

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.path / "config.yaml"
        try:
            return dict(yaml.safe_load(read_text(path))) if path.exists() else {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(path, "is not a YAML mapping", COPY_REMEDY) from error

    @cached_property
    def rule(self) -> ObjectRule | None:
        try:
            classes = {int(key): str(name) for key, name in self.config.get("data", {}).get("labels", {}).items()}
        except (AttributeError, ValueError) as error:
            raise InputError(self.path / "config.yaml", "has invalid data.labels", COPY_REMEDY) from error
        return ObjectRule(dict(sorted(classes.items()))) if classes else None

    @cached_property
    def target_spacing(self) -> np.ndarray | None:
        """The spacing that the network saw, along the image file's axes."""
        if self.plan_path is None:
            return None
        try:
            value = read_json(self.plan_path)["target_spacing"]  # version 0.1 writes the array's `str`
            spacing = np.array(value.strip("[]").split() if isinstance(value, str) else value, float).reshape(3)
            if not (np.isfinite(spacing) & (spacing > 0)).all():
                raise ValueError("a spacing is not positive")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(self.plan_path, "has no target_spacing of three positive numbers", COPY_REMEDY) from error
        return spacing[::-1]

    def match_classes(self, location: object, reference: ObjectRule) -> dict[int, int] | None:
        """Return the id in `reference` of each predicted class, by name. None unless both name their classes."""
        if not (self.rule and has_class_names(self.rule.classes) and has_class_names(reference.declared)):
            return None
        pairs = match_classes(location, self.rule.classes, reference.declared)
        if not reference.classes.keys() <= set(pairs.values()):
            raise build_mismatch_error(location, self.rule.classes, reference.classes)
        return pairs

    def correct_boxes(self, prediction: Prediction) -> Prediction:
        """A predicted box starts one resampled voxel early, but reading it has removed one voxel of the scan."""
        if (
            self.target_spacing is None
            or prediction.grid is None
            or prediction.rule
            or not prediction.has_class_indices
        ):
            return prediction
        boxes = prediction.detections.boxes
        minima = np.minimum(boxes[:, :3] + self.target_spacing / prediction.grid.spacing - 1, boxes[:, 3:])
        return replace(
            prediction, detections=replace(prediction.detections, boxes=box.from_corners(minima, boxes[:, 3:]))
        )

    def list_metadata_files(self) -> list[Path]:
        return [self.path / "config.yaml", *filter(None, [self.plan_path])]

    def list_notes(self) -> list[str]:
        notes = ["nnDetection's sweep chose each fold's post-processing on the scored cases, which favours its scores."]
        if self.plan_path is None:
            notes.append(f"{self.path.parent.name} has no plan file, so its boxes are not corrected for resampling.")
        return notes

    def read_cost(self) -> dict[str, float | None]:
        """The config does not determine the step count: modules add or derive epochs. Only 2.0 records the time."""
        run_info = read_json(path) if (path := self.path / "run_info.json").exists() else {}
        return {
            "steps": None,
            "seconds_per_fold": run_info.get("train_s"),
            "training_cases": len(self.split["train"]) if self.split else None,
        }


def open_training_directory(predictions: Path) -> NndetectionFold | None:
    """Return the fold or `consolidated` directory in which nnDetection wrote the directory `predictions`."""
    location = predictions.resolve()
    directory = NndetectionFold(location.parent)
    is_training_directory = directory.exists or directory.path.name == CONSOLIDATED_NAME
    return directory if is_training_directory and location.name in ("val_predictions", "test_predictions") else None
