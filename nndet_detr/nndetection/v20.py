"""The module for nnDetection 2.0."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from nndet.io.load import load_pickle
from nndet.ptmodule import MODULE_REGISTRY
from nndet.ptmodule.mixins.evaluation.boxes import BoxEvalMixin
from nndet.ptmodule.mixins.model.base import ModelMixin
from nndet.ptmodule.mixins.prediction.boxes import BoxPredictionMixinV2
from nndet.ptmodule.mixins.prepare.boxes import BoxesPrepareMixin
from nndet.ptmodule.module import LightningBaseModule

from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nndet_detr.nndetection.wrapper import HostedModule, register_detectors, restrict_mirroring


class Module(HostedModule, LightningBaseModule, BoxesPrepareMixin, BoxEvalMixin, ModelMixin, BoxPredictionMixinV2):
    def __init__(self, model_cfg: Any, trainer_cfg: Any, plan: dict[str, Any], **options: Any) -> None:
        if "nnattn" not in plan["architecture"]:  # a new model; at prediction, `model_cfg.task` does not resolve
            # Not a config resolver as in 0.1: `nndet_consolidate` resolves the config before it imports the plug-in.
            uses_gpu = torch.cuda.is_available() and options.get("accelerator_cfg", {}).get("accelerator") != "cpu"
            model_cfg = {**model_cfg, "nnattn": {"gpus": int(uses_gpu), **model_cfg["nnattn"]}}
        super().__init__(model_cfg, trainer_cfg, plan, **options)

    @staticmethod
    def read_dataset_properties(model_cfg: Any, plan: Mapping[str, Any]) -> Mapping[str, Any]:
        # This version's plan omits the per-case properties.
        task_directory = Path(os.environ["det_data"], model_cfg["task"])  # noqa: SIM112
        path = task_directory / "preprocessed/properties/dataset_properties.pkl"
        if not path.is_file():
            raise InputError(path, "does not exist", "copy the task's whole preprocessed directory, or run nndet_prep")
        return load_pickle(path)

    @staticmethod
    def read_resumed_plan(model_cfg: Any) -> dict[str, Any] | None:
        # This option of `nndet_train` does not reach the config.
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("-ct", "--continue_training", action="store_true")
        return read_json(Path("plan.json")) if parser.parse_known_args()[0].continue_training else None

    def get_pre_transforms(self, plan: dict[str, Any]) -> list[torch.nn.Module]:
        return [*super().get_pre_transforms(plan=plan), *self.build_mask_transforms()]

    @classmethod
    def get_predictor(
        cls, plan: dict[str, Any], models: Sequence[Any], num_tta_transforms: int | None = None, **options: Any
    ) -> Any:
        options.setdefault("device", "cuda:0" if torch.cuda.is_available() else "cpu")
        predictor = super().get_predictor(plan, models, num_tta_transforms, **options)
        restrict_mirroring(predictor, plan)
        return predictor


register_detectors(Module, MODULE_REGISTRY.register)
